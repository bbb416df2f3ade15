"""Finding out which parameters a cell multiplies by, when no input is at hand.

A capture tells without running the cell, but needs the widths of `x` and the states. Those of earlier calls are tried,
then those that the parameters suggest. A wrong guess fails to trace, and so costs only time.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from opforge.compiler.staged.hoisting import MOVES
from opforge.core.dims import Dim
from opforge.ops.recurrent.custom import ROWS
from opforge.ops.recurrent.quantized import multiplied_weights
from opforge.torch.capture import cache
from opforge.torch.capture.forms import flat_cell
from opforge.torch.capture.outcomes import Captured, Refusal, Signature
from opforge.torch.capture.purpose import Purpose

# A failed trace takes some 50 ms.
_MOST_GUESSES = 48
_MOST_GATES, _ROWS = 8, 3
_AS_CELL = Purpose(as_cell=True, as_body=False, has_rows=True)
# By ATen's names and by ours.
_COPIES = ("_to_copy", "astype", "cat", "clone", "identity", "stack")
_PRODUCTS = ("addmm", "matmul", "mm")


class _Widths(NamedTuple):
    """Of `x`, then of each state. `layout` is the type that holds the states, or None for a single tensor."""

    layout: type | None
    widths: tuple[int, ...]


class Probe(NamedTuple):
    """A capture of the cell as it runs in inference."""

    cell: Module
    signature: Signature
    captured: Captured

    def uses(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that reach a product as its matrix, and those that are read in another way. One may be both."""
        translation = self.captured.translation
        step, hoisted = translation.step, translation.hoisted
        assert hoisted is not None
        # For each tensor that is only moved on its way into the cell, the positions of the leaves that it comes from.
        sources: dict[object, set[int]] = {ref: {position} for position, ref in enumerate(step.leaves)}
        multiplied, otherwise = set[int](), set[int]()

        def follow(operands: Sequence[Any], results: Sequence[Any], name: str, moves: bool) -> None:
            if name in _PRODUCTS and len(results[0].shape) == 2 and isinstance(results[0].shape[0], Dim):
                # The rows of the batch are multiplied by it, although they are the same at each step.
                *operands, matrix = operands
                multiplied.update(sources.get(matrix, ()))
            found = {position for operand in operands for position in sources.get(operand, ())}
            if moves:
                sources.update(dict.fromkeys(results, found))
            else:
                otherwise.update(found)

        for call in step.calls:
            follow(call.operands, call.results, call.name, call.is_view or call.name in _COPIES)
        for ref, value in zip(translation.weights, hoisted.prelude.inputs[2:], strict=True):
            sources[value] = sources.get(ref, set())
        for node in hoisted.prelude.nodes:
            follow(node.inputs, node.outputs, node.op, node.op in MOVES or node.op in _COPIES)
        matrices = multiplied_weights(hoisted.cell)
        for value, name in itertools.zip_longest(hoisted.prelude.outputs, hoisted.cell.weights):
            (multiplied if name in matrices else otherwise).update(sources.get(value, ()))
        leaves = self.captured.leaves
        return [leaves[position] for position in multiplied], [leaves[position] for position in otherwise]

    def still_holds(self, now: Callable[[Tensor], Tensor]) -> bool:
        """Whether the cell makes the same step after an edit, on what each tensor that it read has `now` become.

        One that loops over `parameters()` does not, once some of them are buffers.
        """
        old, leaves = self.captured, self.captured.leaves
        expected = old._replace(found=[*map(now, leaves), *old.found[len(leaves) :]])
        new = _outcome(self.cell, self.signature)
        numbering = _Numbering()
        return isinstance(new, Captured) and self._results(new, numbering) == self._results(expected, numbering)

    @torch.no_grad()
    def _results(self, captured: Captured, numbering: "_Numbering") -> list[Any]:
        """Cells cannot simply be compared: a rounded matrix is a new weight each time that it is read."""
        (shape, dtype, device, _), translation = self.signature.inputs[0], captured.translation
        x = torch.zeros(1, _ROWS, *shape, dtype=torch.promote_types(dtype, torch.float32), device=device)
        assert translation.hoisted is not None
        operands = translation.hoisted.operands(x, translation.weights_from(captured.found, x, {ROWS: _ROWS}), 0)
        joined, *weights = map(numbering.of_tensor, operands)
        cell = translation.hoisted.cell
        values, (_, nodes, outputs) = [joined, *cell.states, *weights], cell.description

        def read(references: Sequence[Any]) -> list[Any]:
            return [values[each] if isinstance(each, int) else each for each in references]

        for (op, inputs, attrs), node in zip(nodes, cell.graph.nodes, strict=True):
            values += [numbering.of_expression((op, attrs, k, *read(inputs))) for k in range(len(node.outputs))]
        return read(outputs)


class _Numbering:
    """Equal tensors get one number, and so do equal expressions."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._expressions: dict[Any, int] = {}

    def of_expression(self, expression: Any) -> int:
        return self._expressions.setdefault(expression, len(self._expressions))

    def of_tensor(self, x: Tensor) -> int:
        def is_same(other: Tensor) -> bool:
            return other.shape == x.shape and (x.is_meta or torch.allclose(other, x, 0, 0, equal_nan=True))

        self._tensors.append(x)
        return self.of_expression(next(position for position, other in enumerate(self._tensors) if is_same(other)))


def probe(cell: Module) -> Probe | None:
    """None if the cell cannot be fused, or its widths were not found."""
    like = next(weight for weight in cell.parameters() if weight.is_floating_point() and weight.dim() == 2)
    own, sizes = _seen(cell), _sizes(cell)
    # A model is often copied before it is quantised.
    related = [seen for seen in _seen(type(cell)) if any(size % max(seen.widths[1], 1) == 0 for size in sizes)]
    guessed = [*_guessed(cell)[:_MOST_GUESSES], *_shaped_like_a_table(cell)[: _MOST_GUESSES // 4]]
    for layout, widths in dict.fromkeys([*own, *related, *guessed]):
        inputs = tuple([((width,), like.dtype, like.device, False) for width in widths])
        signature = Signature(
            flat_cell,
            layout,
            _AS_CELL,
            sequences=1,
            inputs=inputs,
            has_gradient=False,
            is_inference=False,
            default_dtype=torch.get_default_dtype(),
            default_device=None,
        )
        outcome = _outcome(cell, signature)
        if isinstance(outcome, Captured):
            return Probe(cell, signature, outcome)
        if outcome.mixes_rows is not None and (layout, widths) in own:
            # The widths were right, so no others will do better.
            break
    return None


def _outcome(cell: Module, signature: Signature) -> Captured | Refusal:
    with _for_inference(cell):
        return cache.once(cell, signature, (_ROWS,))


@contextlib.contextmanager
def _for_inference(cell: Module) -> Iterator[None]:
    """`eval` is not called, since a module may do more in it."""
    training = [module for module in cell.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _seen(owner: object) -> list[_Widths]:
    signatures = [each for each in cache.signatures_of(owner) if each.adapter is flat_cell]
    flat = [each for each in signatures if all(len(shape) == 1 for shape, *_ in each.inputs)]
    return [_Widths(each.layout, tuple([shape[0] for shape, *_ in each.inputs])) for each in flat]


def _sizes(cell: Module) -> list[int]:
    return [size for tensor in (*cell.parameters(), *cell.buffers()) for size in tensor.shape if size > 1]


def _guessed(cell: Module) -> list[_Widths]:
    """The likeliest first: widths that the cell names, then those that explain the most sizes of its tensors."""
    sizes = _sizes(cell)
    hiddens = {size // gates for size in sizes for gates in range(1, _MOST_GATES + 1) if size % gates == 0}
    pairs = {(x, h) for h in hiddens for size in sizes for x in (size, size - h, h, 1) if x > 0}

    def cost(x: int, h: int) -> int:
        def of_size(size: int) -> int:
            if size in (h, x):
                return 0
            return 1 if size == x + h or (size % h == 0 and size <= _MOST_GATES * h) else 4

        # Each width is usually the depth of a product, alone or joined to the other.
        return sum(map(of_size, set(sizes))) + sum(3 for width in (x, h) if not {width, x + h} & set(sizes))

    costs = {pair: cost(*pair) for pair in pairs}
    for module in cell.modules():
        x, h = getattr(module, "input_size", None), getattr(module, "hidden_size", None)
        if type(x) is int and type(h) is int:
            costs[x, h] = -100
    guesses = []
    for (x, h), own in costs.items():
        # The states, and how unusual they are. The last may be the previous input.
        for states, rarity in {(h, x): 2, (h, h, x): 3, (h,): 0, (h, h): 0, (h, h, h): 2, (h, h, h, h): 4}.items():
            guesses.append((own + rarity, len(states), -h, (x, *states)))
    return [_Widths(None if count == 1 else tuple, widths) for _, count, _, widths in sorted(guesses)]


def _shaped_like_a_table(cell: Module) -> list[_Widths]:
    """A state space model keeps a flattened [D, N] state, beside a table of that shape."""
    tables = sorted({weight.numel() for weight in cell.parameters() if weight.dim() == 2})
    return [_Widths(None, (x, h)) for h in tables for x in dict.fromkeys(_sizes(cell))]
