"""What programs on another runtime share: empty inputs, failed checks, and the runtime's own exceptions."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import numpy as np

from opforge.backends.common.calls import Lowered
from opforge.backends.common.lowering import Target, lower
from opforge.backends.common.ranks import ranked
from opforge.backends.native import NativeProgram
from opforge.core.errors import ModelError, OpforgeError
from opforge.core.graph import Graph
from opforge.core.program import Program
from opforge.core.types import Array, printable

# Runs a lowered model on aligned, contiguous arrays, and returns new ones. Several threads may call it at once.
Runner = Callable[[list[Array]], Sequence[Array]]

_LONGEST_MESSAGE = 400


@contextlib.contextmanager
def runtime_errors(action: str) -> Iterator[None]:
    """Raise what a runtime raises as `ModelError`. ONNX Runtime's exceptions have no base class of their own."""
    try:
        yield
    except (OpforgeError, OSError, MemoryError):
        raise
    except Exception as error:
        raise ModelError(f"{action}: {_last_words(error)}") from error


def _last_words(error: Exception) -> str:
    """The cause comes last, after the places in the runtime's source that it passed through."""
    return printable(" ".join(str(error).split())[-_LONGEST_MESSAGE:])


class ForeignProgram(Program):
    """A simplified graph on the runtime `name`, which `load` prepares."""

    def __init__(self, graph: Graph, target: Target, name: str, load: Callable[[Lowered], Runner]) -> None:
        super().__init__(graph)
        self._ranked = ranked(graph)
        lowered = lower(self._ranked.graph, target, for_program=True)
        self._name, self._checks = name, lowered.checks
        self._passed_as = [value.dtype for value in lowered.inputs]
        self._result_dtypes = [value.dtype for value in self._ranked.graph.outputs]
        with runtime_errors(f"{name} cannot compile this graph"):
            self._run = load(lowered)

    @functools.cached_property
    def _native(self) -> Program:
        return NativeProgram(self.graph)

    def _execute(self, inputs: list[Array], state: object) -> tuple[Array, ...]:
        if not all(x.size for x in inputs):
            # Runtimes treat empty tensors unevenly, down to aborting the process, and there is little to compute.
            return self._native(*inputs)
        arrays = [np.require(x, dtype, ("C", "A")) for x, dtype in zip(inputs, self._passed_as, strict=True)]
        try:
            results = self._run(arrays)
        except MemoryError:
            raise
        except Exception as error:
            self._explain(inputs, _last_words(error))
        if self._checks and results[-1]:
            self._explain(inputs, self._checks[int(results[-1]) - 1])
        outputs = [y.astype(dtype, copy=False) for y, dtype in zip(results, self._result_dtypes, strict=False)]
        return self._ranked.restored(outputs) if self._ranked.patterns else tuple(outputs)

    def _explain(self, inputs: list[Array], problem: str) -> NoReturn:
        """If the inputs are at fault, the native program raises the error that every backend gives for them."""
        try:
            self._native(*inputs)
        except OpforgeError as error:
            raise error from None
        except ValueError:
            pass  # NumPy refuses them too, and `problem` says why.
        raise ModelError(f"{self._name} cannot run this graph on these inputs: {problem}")
