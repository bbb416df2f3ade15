"""An exemption from Dynamo's refusal to trace instances of `torch.nn.RNN`, `GRU` and `LSTM`.

Its own switch, `allow_rnn`, would also make it unroll `torch.nn`'s layers, which compiles slowly. So the switch is on
only while Dynamo looks at one of ours.
"""

import functools
from types import ModuleType
from typing import Any

from opforge.arrays.on_import import when_imported
from opforge.arrays.torch import internals


def let_dynamo_trace(layers: type) -> None:
    when_imported(internals.DYNAMO_BUILDER, functools.partial(_exempt, layers))


def _exempt(layers: type, module: ModuleType) -> None:
    builder: Any = getattr(module, "VariableBuilder", None)
    wrap = getattr(builder, "wrap_module", None)
    if wrap is None:
        # Dynamo then breaks the graph at our layers as at PyTorch's, and its message names the switch.
        return

    @functools.wraps(wrap)
    def wrap_module(self: Any, value: Any, *arguments: Any, **keywords: Any) -> Any:
        if not (isinstance(value, layers) and hasattr(internals.dynamo_config, "allow_rnn")):
            return wrap(self, value, *arguments, **keywords)
        with internals.dynamo_config.patch(allow_rnn=True):
            return wrap(self, value, *arguments, **keywords)

    builder.wrap_module = wrap_module
