"""A call of `recurrent`: its checked arguments, and its step as a function of flat arrays or as a graph."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from opforge import ops
from opforge.core import dims, dtypes, trees
from opforge.core.bodies import Body, fixed_type
from opforge.core.conditions import require_equal
from opforge.core.dispatch import constant, innermost
from opforge.core.errors import ArgumentError, DTypeError, OpforgeError, ShapeError, TracingError
from opforge.core.graph import Graph, Value
from opforge.core.kinds import as_tensor, dtype_of, kind_of, type_of
from opforge.core.types import Tensor, TensorType, as_int, as_size, known_shape
from opforge.ops.lengths import as_lengths
from opforge.ops.loops import Carried, as_pair
from opforge.ops.recurrent.cell import States
from opforge.ops.recurrent.custom import ROWS
from opforge.ops.recurrent.layer import precision_of
from opforge.ops.recurrent.signature import Named, check_marks, check_seq_axis

_NUMBERS = (bool, int, float)


class StepCall(NamedTuple):
    step: Callable[..., Any]
    carried: Carried
    layout: Any
    weights: Sequence[Tensor]
    operands: Named
    seq_axis: int
    reverse: bool
    precision: Mapping[str, str]
    # The weights as a real step gets them: in the caller's own containers, unless one had to be converted.
    tree: Any

    @classmethod
    def checked(
        cls, step: Any, x: Tensor, lengths: Any, state: Any, weights: Any, seq_axis: int, reverse: bool, resets: Any
    ) -> Self:
        if not callable(step):
            raise DTypeError(f"recurrent: step must be a function, got {type(step).__name__}")
        marks = {"lengths": as_lengths("recurrent", lengths), "resets": resets}
        operands = {name: as_tensor(operand) for name, operand in {"x": x, **marks}.items() if operand is not None}
        carried = Carried.of("recurrent", "state", state, [operands["x"]])
        seq_axis = _check_call(operands, carried, as_int("recurrent", "seq_axis", seq_axis))
        leaves: list[Tensor] = []
        layout = trees.flatten(weights, leaves)
        tree = weights if all(map(operator.is_, leaves, _leaves_as_given(weights))) else trees.unflatten(layout, leaves)
        return cls(step, carried, layout, leaves, operands, seq_axis, bool(reverse), precision_of(operands["x"]), tree)

    @property
    def is_half(self) -> bool:
        dtype = dtype_of(self.operands["x"])
        return dtypes.is_half(dtype) and all(dtype_of(leaf) == dtype for leaf in self.carried.leaves)

    def widened(self) -> Self:
        """Half precision is computed in float32."""

        def wide(x: Tensor) -> Tensor:
            return ops.astype(x, "float32") if type(x) not in _NUMBERS and dtypes.is_half(dtype_of(x)) else x

        if not self.is_half:
            return self
        weights = [wide(leaf) for leaf in self.weights]
        return self._replace(
            carried=self.carried._replace(leaves=[wide(leaf) for leaf in self.carried.leaves]),
            weights=weights,
            tree=trees.unflatten(self.layout, weights),
            operands={**self.operands, "x": wide(self.operands["x"])},
        )

    @property
    def x(self) -> Tensor:
        return self.operands["x"]

    @property
    def rows(self) -> Any:
        rows = as_size("recurrent", "rows", self.x.shape[1 - self.seq_axis])
        return ROWS if dims.is_foreign(rows) else rows

    @property
    def library(self) -> Any:
        """The adapter of the arrays, or None."""
        return kind_of(innermost(self.x))

    @property
    def is_staged(self) -> bool:
        """Whether the call becomes part of a graph or of a program of JAX's, where a step can be written only once."""
        return isinstance(innermost(self.x), Value) or bool(getattr(self.library, "is_staging", bool)())

    def beside_x(self, others: Sequence[Tensor]) -> list[Tensor]:
        """What the step closes over, in the library of `x`."""
        return [constant(other, self.x) if type(other) is np.ndarray else other for other in others]

    def flat_step(self, x: Tensor, states: States, weights: Any) -> tuple[Tensor, list[Tensor]]:
        return self._checked(states, self.step(x, self.carried.tree(states), weights))

    def run_steps(self, xs: Sequence[Tensor], states: States) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Each `y`, and the last states. Between the first step and the last, it is the plain loop itself."""
        y, following = self.flat_step(xs[0], states, self.tree)
        if len(xs) == 1:
            return [y], following
        step, weights, state, outputs = self.step, self.tree, self.carried.tree(following), [y]
        for x in xs[1:-1]:
            y, state = step(x, state, weights)
            outputs.append(y)
        y, following = self._checked(states, step(xs[-1], state, weights))
        return [*outputs, y], following

    def _checked(self, states: States, result: Any) -> tuple[Tensor, list[Tensor]]:
        y, state = as_pair("recurrent", "(y, state)", result)
        if y is None or isinstance(y, tuple | list | dict):
            raise DTypeError(f"recurrent: y must be one array, got {type(y).__name__}; join its parts with ops.concat")
        return as_tensor(y), self.carried.following(states, state)

    def traced(self, rows: Any) -> tuple[Graph, list[Tensor]]:
        """The step's graph, and what to pass for its inputs after the states."""
        with Body(captures_data=True) as body:

            def with_rows(name: str, tensor: Tensor, skip: int) -> Value:
                return body.input(name, TensorType(dtype_of(tensor), (rows, *(fixed_type(tensor, skip).shape or ()))))

            x_t = with_rows("x", self.x, 2)
            states = tuple([with_rows(f"state_{i}", leaf, 1) for i, leaf in enumerate(self.carried.leaves)])
            weights = [w if type(w) in _NUMBERS else body.capture(w) for w in self.weights]
            y, new = self.flat_step(x_t, states, trees.unflatten(self.layout, weights))
            if body.needed_data:
                raise TracingError("the step catches the error from using a traced value as data")
            return body.finish([y, *new]), body.operands


def _leaves_as_given(tree: Any) -> list[Any]:
    if not isinstance(tree, dict | tuple | list):
        return [] if tree is None else [tree]
    return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in _leaves_as_given(part)]


def _check_call(operands: Named, carried: Carried, seq_axis: int) -> int:
    """Check what does not depend on the step, and return `seq_axis` as 0 or 1."""
    try:
        seq_axis, shape = check_seq_axis(seq_axis), known_shape("x", operands["x"])
        if len(shape) < 2:
            raise ShapeError(f"x must have axes for rows and steps, got {type_of(operands['x'])}")
        rows = check_marks({name: type_of(operand) for name, operand in operands.items()}, shape, seq_axis)
        if not carried.leaves:
            raise ArgumentError("state must hold at least one array")
        for name, leaf in zip(carried.names, carried.leaves, strict=True):
            message = f"{name} must have a row for each of the {rows} rows of x, got {type_of(leaf)}"
            if not known_shape(name, leaf):
                raise ShapeError(message)
            require_equal(leaf.shape[0], rows, message)
    except OpforgeError as error:
        raise type(error)(f"recurrent: {error}") from None
    return seq_axis
