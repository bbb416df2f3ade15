"""Derivatives that a layer's own backward pass does not give, from further cells that the same kernels run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opforge import ops
from opforge.compiler.staged.hoisting import MOVES, expanded
from opforge.core.dispatch import apply
from opforge.core.dtypes import is_inexact
from opforge.core.graph import Node, Value
from opforge.core.operator import Attrs
from opforge.core.replay import rebuild, replay
from opforge.core.tape import linearize
from opforge.core.types import Tensor, TensorType
from opforge.ops.recurrent.cell import Cell, States
from opforge.ops.recurrent.custom import ROWS, run_cell
from opforge.ops.recurrent.layer import Layer
from opforge.ops.recurrent.signature import MARKS, Named, direction_count, named
from opforge.transforms.prune import prune

_LINEAR = MOVES | {"mean", "sum"}


def tangents(layer: Layer, operands: Named, moving: Named, attrs: Attrs) -> list[Tensor]:
    """How a layer's results change as the operands named in `moving` do. One cell carries both, step by step."""
    cell = layer.cell(operands, attrs)
    operands = _with_states(cell, operands, attrs)
    given = {**operands, **{_dot(cell, name): moving[name] for name in cell.weights if name in moving}}
    for name in cell.states:
        given[_dot(cell, name)] = moving[name] if name in moving else ops.zeros_like(operands[name])
    if "x" in moving:
        given["x"] = ops.concat([operands["x"], moving["x"]], 2)
    derived = _tangent_cell(cell, frozenset(moving) - frozenset(cell.states))
    y, *finals = _run(derived, given, attrs, attrs["reverse"])
    return [y, *finals[cell.carries :]]


def gradient_of_backward(
    layer: Layer, inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], wanted: Sequence[bool], attrs: Attrs
) -> list[Tensor | None]:
    """The gradient rule of a layer's backward operator. A cotangent of None is zero, and costs nothing.

    That operator gives `J^T v`. Its product with cotangents `u` is that of `v` with the tangents `J u`.
    """
    given = attrs["given"]
    count, names = len(given), [name for name in given if name not in MARKS]
    moving = {name: u for name, u in zip(names, cotangents, strict=True) if u is not None}
    pushed, pullback = linearize(
        lambda *operands: tangents(layer, named(operands, given), moving, attrs), inputs[:count], wanted[:count]
    )
    return [*pullback(inputs[count + 1 :]), None, *pushed]


def backward_by_example(
    cell: Cell,
    operands: Named,
    cotangents: Sequence[Tensor],
    attrs: Attrs,
    mapped: Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]],
    concat: Callable[[list[Tensor], int], Tensor],
) -> Named:
    """A backward pass over the rows of many examples, in which each example gets its own gradients of the weights.

    `mapped(weights, [x, *met])` is `weight_gradients` for each example, along a first axis. Like `concat`, it is
    written in the array library's own calls.
    """
    directions = []
    for d in range(len(cotangents[1])):
        found, met = _backward_with_steps(cell, operands, cotangents, attrs, d)
        if cell.weights:
            parts = mapped([operands[name][d] for name in cell.weights], [operands["x"], *met])
            found |= {name: part[:, None] for name, part in zip(cell.weights, parts, strict=True)}
        directions.append(found)
    if len(directions) == 1:
        return directions[0]
    first, second = directions
    joined = {name: concat([first[name], second[name]], int(name in cell.weights)) for name in first if name != "x"}
    return {"x": first["x"] + second["x"], **joined}


def _backward_with_steps(
    cell: Cell, operands: Named, cotangents: Sequence[Tensor], attrs: Attrs, d: int
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Direction `d` of a backward pass: the gradients of `x` and the initial states, and what each step met.

    That is the states before the step, the cotangent of its `y`, and those of the states after it, all laid out as `x`.
    """
    operands, widths = _with_states(cell, operands, attrs), _widths(cell)
    x, shown = operands["x"], _width(cell.graph.outputs[0])
    own = {name: v if name in ("x", *MARKS) else ops.slice(v, d, d + 1) for name, v in operands.items()}

    def run(joined: Tensor, *states: Tensor) -> Sequence[Tensor]:
        given = {**own, "x": joined, **named(states, cell.states)}
        return _run(_exposing_cell(cell), given, attrs, attrs["reverse"] or d == 1)

    room = (0, 0), (0, 0), (0, sum(widths))
    leaves = [ops.pad(x, room), *[own[name] for name in cell.states]]
    (exposed, *_), pullback = linearize(run, leaves, [True] * len(leaves))
    dy = ops.slice(cotangents[0], d * shown, (d + 1) * shown, axis=2)
    joined, *initial = pullback([ops.pad(dy, room), *[ops.slice(g, d, d + 1) for g in cotangents[1:]]])
    dx, *after = ops.split(joined, [x.shape[2], *widths], 2)
    _, *before = ops.split(exposed, [shown, *widths], 2)
    return {"x": dx, **named(initial, cell.states)}, [*before, dy, *after]


def weight_gradients(cell: Cell, weights: Sequence[Tensor], x: Tensor, met: Sequence[Tensor]) -> list[Any]:
    """The gradients of one direction's weights from any steps, as rows. `met` is from `_backward_with_steps`."""
    _, pullback = linearize(
        lambda *own: replay(cell.graph, [x, *met[: cell.carries], *own]), weights, [True] * len(weights)
    )
    return pullback(met[cell.carries :])


def _run(cell: Cell, operands: Named, attrs: Attrs, reverse: bool) -> Sequence[Tensor]:
    precision = {"products": attrs["products"]} if "products" in attrs else {}
    return run_cell(cell, operands, seq_axis=attrs["seq_axis"], reverse=reverse, **precision)


def _with_states(cell: Cell, operands: Named, attrs: Attrs) -> Named:
    x, complete = operands["x"], dict(operands)
    for name, value in zip(cell.states, cell.graph.inputs[1:], strict=False):
        if name not in operands:
            leading = direction_count("recurrent", operands[cell.weights[0]]), x.shape[1 - attrs["seq_axis"]]
            complete[name] = ops.zeros((*leading, _width(value)), dtype=value.dtype, like=x)
    return complete


@functools.lru_cache(maxsize=64)
def _exposing_cell(cell: Cell) -> Cell:
    """`cell` with the states appended to `y`, and further columns of `x` added to the next states.

    Those columns are zeros, and their gradients are the states' cotangents.
    """
    x, *others = cell.graph.inputs

    def step(joined: Tensor, states: States, weights: Mapping[str, Tensor]) -> tuple[Tensor, States]:
        own, *probes = ops.split(joined, [_width(x), *_widths(cell)], 1)
        y, *new = replay(cell.graph, [own, *states, *weights.values()])
        return ops.concat([y, *states], 1), tuple(map(ops.add, new, probes))

    types = [(value.name, value.type) for value in others]
    joined = TensorType(x.dtype, (ROWS, _width(x) + sum(_widths(cell))))
    return Cell.trace(step, joined, dict(types[: cell.carries]), dict(types[cell.carries :]))


@functools.lru_cache(maxsize=64)
def _tangent_cell(cell: Cell, moving: frozenset[str]) -> Cell:
    """Its states are those of `cell` and then their tangents, and its `y` is a tangent. A moving `x` is a pair."""
    graph = expanded(cell.graph)
    x, *others = graph.inputs

    def step(joined: Tensor, states: States, weights: Mapping[str, Tensor]) -> tuple[Tensor, States]:
        given = {**weights, **named(states, [*cell.states, *[_dot(cell, name) for name in cell.states]])}
        given |= named(ops.split(joined, 2, 1) if "x" in moving else [joined], ["x", _dot(cell, "x")])
        values = {value: given[value.name] for value in graph.inputs}
        dots = {value: given[_dot(cell, value.name)] for value in graph.inputs if _dot(cell, value.name) in given}
        for node in graph.nodes:
            inputs = [values.get(value, value.constant) for value in node.inputs]
            values[node.outputs[0]], dot = _pushed(node, inputs, [dots.get(value) for value in node.inputs])
            if dot is not None:
                dots[node.outputs[0]] = dot
        y, *new = (dots[value] if value in dots else ops.zeros_like(values[value]) for value in graph.outputs)
        return y, (*[values[value] for value in graph.outputs[1:]], *new)

    states, weights = (
        {value.name: value.type for value in part} for part in (others[: cell.carries], others[cell.carries :])
    )
    derived = Cell.trace(
        step,
        TensorType(x.dtype, (ROWS, _width(x) * (1 + ("x" in moving)))),
        states | {_dot(cell, name): type for name, type in states.items()},
        weights | {_dot(cell, name): type for name, type in weights.items() if name in moving},
    )
    return Cell(rebuild(prune(derived.graph, keep_checks=False)), derived.carries)


def _pushed(node: Node, inputs: Sequence[Tensor], dots: Sequence[Tensor | None]) -> tuple[Tensor, Tensor | None]:
    """A node's result, and its tangent or None."""

    def call(*operands: Tensor) -> list[Tensor]:
        return [apply(node.operator, operands, node.attrs)]

    moves = [dot is not None for dot in dots]
    if not any(moves) or not is_inexact(node.outputs[0].dtype):
        return call(*inputs)[0], None
    if node.op == "matmul":
        terms = [
            call(*pair)[0] for pair, on in zip(((dots[0], inputs[1]), (inputs[0], dots[1])), moves, strict=True) if on
        ]
        return call(*inputs)[0], functools.reduce(ops.add, terms)
    if node.op in _LINEAR:
        still = [
            ops.zeros_like(x) if not on and is_inexact(x.dtype) else x for x, on in zip(inputs, moves, strict=True)
        ]
        return call(*inputs)[0], call(*[x if dot is None else dot for x, dot in zip(still, dots, strict=True)])[0]
    # A gradient rule is linear in its cotangent, so the rule's own gradient pushes tangents forwards.
    (result,), pullback = linearize(call, inputs, moves)
    _, push = linearize(lambda g: [part for part in pullback([g]) if part is not None], [result], [True])
    return result, push([dot for dot in dots if dot is not None])[0]


def _dot(cell: Cell, name: str) -> str:
    """The name of a tangent. `cell` may hold tangents of its own, under a smaller number."""
    return f"tangent{cell.carries}_{name}"


def _width(value: Value) -> Any:
    return (value.shape or ())[1]


def _widths(cell: Cell) -> list[Any]:
    return [_width(value) for value in cell.graph.inputs[1 : 1 + cell.carries]]
