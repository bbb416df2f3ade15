"""`rnn`: a stack of GRU, LSTM or plain layers over time-major input. Paddle's gate order is ours."""

from collections.abc import Sequence
from typing import Literal

from opforge import ops
from opforge.core.conditions import require_equal
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Shape, Tensor, known_shape
from opforge.ops.recurrent.signature import Operands
from opforge.readers.paddle.arguments import Data, DataList, Operand, Unused
from opforge.readers.paddle.table import reads


@reads(
    "rnn",
    results="Out DropoutState State Reserve",
    gradient="x states weights lengths Out DropoutState Reserve Out@GRAD State@GRAD",
    x="Input",
    states="PreState",
    weights="WeightList",
    lengths="SequenceLength",
    dropout_state="DropoutState",
)
def rnn(
    x: Data,
    states: DataList,
    weights: DataList,
    lengths: Operand = None,
    dropout_state: Unused = None,
    *,
    dropout_prob: float = 0,
    is_bidirec: bool = False,
    input_size: Unused,
    hidden_size: int,
    num_layers: int = 1,
    mode: Literal["GRU", "LSTM", "RNN_TANH", "RNN_RELU"] = "RNN_TANH",
    seed: Unused,
    is_test: bool = False,
) -> tuple[Tensor, None, list[Tensor]]:
    """`weights` are an (input, hidden) pair of matrices for each layer and direction, then the biases likewise."""
    if dropout_prob and not is_test and num_layers > 1:
        raise ModelError("random dropout between layers is not supported; export the model in eval mode")
    directions, state_count = 1 + is_bidirec, 2 if mode == "LSTM" else 1
    cells = num_layers * directions
    if (len(weights), len(states)) != (4 * cells, state_count):
        raise ModelError(
            f"{cells} {mode} cell(s) need {4 * cells} weights and {state_count} state(s), "
            f"got {len(weights)} and {len(states)}"
        )
    require_equal(known_shape("rnn", weights[1])[-1], hidden_size, lambda: "hidden_size does not match the weights")
    by_role = weights[: 2 * cells : 2], weights[1 : 2 * cells : 2], weights[2 * cells :: 2], weights[2 * cells + 1 :: 2]
    shape = cells, known_shape("rnn", x)[1], hidden_size
    initial = [
        [None] * num_layers if _is_zeros(state, shape) else ops.split(state, [directions] * num_layers)
        for state in states
    ]
    finals = []
    for layer, layer_states in enumerate(zip(*initial, strict=True)):
        stacked = [ops.stack(role[layer * directions : (layer + 1) * directions]) for role in by_role]
        x, *final = _layer(mode, Operands(x, lengths, *stacked, *layer_states))
        finals.append(final)
    return x, None, [ops.concat(parts) if num_layers > 1 else parts[0] for parts in zip(*finals, strict=True)]


def _is_zeros(state: Tensor, shape: Shape) -> bool:
    """Exporters spell out the default state. Left out, it costs no nodes at run time."""
    node = state.producer if isinstance(state, Value) and state.shape == shape else None
    fill = node.inputs[0].constant if node is not None and node.op == "full" else None
    return fill is not None and not fill.any()


def _layer(mode: str, operands: Operands) -> Sequence[Tensor]:
    if mode == "LSTM":
        return ops.lstm(*operands, seq_axis=0)
    if mode == "GRU":
        return ops.gru(*operands[:-1], seq_axis=0)
    return ops.rnn(*operands[:-1], seq_axis=0, activation=mode.removeprefix("RNN_").lower())
