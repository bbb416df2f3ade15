"""Finding the constants of a step that have an entry for each row, such as an attention memory and its mask.

    scores = where(mask[B, S], einsum("bsd,bd->bs", memory[B, S, D], h[B, D] @ w[D, D]), -inf)

`mask` and `memory` have the rows on their first axis, and `w` has none, even if D equals B. The compiler finds this in
its own graph. Here it is found in the jaxpr, since a step that runs as `lax.scan` may have no such graph.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opforge.compiler.analysis.axes import Place
from opforge.jax.programs import Program
from opforge.jax.rules import bits, elementwise, keys
from opforge.jax.translation import CALLS, CUSTOM

# For some operands and results of an equation, by position, a dimension that one index runs through in all of them.
Link = dict[int, int]

# Their dimensions correspond by position wherever the sizes agree.
_BY_POSITION = {*elementwise.RULES, *bits.RULES, *keys.RULES, "complex", "conj", "imag", "real"}
_BY_POSITION |= {"concatenate", "dynamic_slice", "dynamic_update_slice", "slice", "split"}
# So do these, but for the dimensions that the parameter names.
_ALONG = {"sort": "dimension", "rev": "dimensions", "top_k": "axis"}
_ALONG |= dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis")
_ON_MATRICES = ("cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve")
# Their results lack the dimensions that the parameter names.
_DROPPING = {"squeeze": "dimensions", "argmax": "axes", "argmin": "axes", "unstack": "axis"}
_DROPPING |= {f"reduce_{name}": "axes" for name in ("and", "max", "min", "or", "prod", "sum", "xor")}


@dataclass(eq=False)
class _Value:
    shape: Sequence[Any]
    # The equations that read or give it, each with its position there.
    uses: list[tuple["_Use", int]] = field(default_factory=list)


class _Use(NamedTuple):
    """An equation. `values` are its `inputs` operands and then its results. A reshape has None for `links`."""

    values: Sequence[_Value]
    inputs: int
    links: Sequence[Link] | None

    def follow(self, position: int, place: Place, rows: Any) -> dict[int, Place]:
        """Where the other values have the axis. Nothing, unless each result has it."""
        if self.links is None:
            stride = place.inner * math.prod(self.values[position].shape[place.dim + 1 :])
            shape = self.values[1 - position].shape
            for dim, size in enumerate(shape):
                after = math.prod(shape[dim + 1 :])
                if 0 not in shape and stride % after == 0 and after * size % (stride * rows) == 0:
                    return {position: place, 1 - position: Place(dim, stride // after)}
        for link in self.links or ():
            if link.get(position) == place.dim and link.keys() >= set(range(self.inputs, len(self.values))):
                return {k: Place(dim, place.inner) for k, dim in link.items()}
        return {}


def row_axes(step: Program, varying: int) -> dict[int, int]:
    """The axis of rows of each constant that has one, by its position among the constants.

    The first `varying` inputs and all outputs have the rows first. A constant counts only if each of its rows is seen
    to reach that row of the batch and no other. So an unknown primitive can hide a constant, but never adds one.
    """
    inputs = [_Value(x.aval.shape) for x in step.inputs]
    outputs = _connected(step, inputs)
    ends = [_Value(y.shape) for y in outputs]
    _pass_on(outputs, ends)
    rows, changing = inputs[0].shape[0], _descendants([*inputs[:varying], *ends])
    found = {(x, Place(0)) for x in (*inputs[:varying], *ends)}
    pending = list(found)
    while pending:
        x, place = pending.pop()
        for use, position in x.uses:
            linked = {(use.values[k], own) for k, own in use.follow(position, place, rows).items()}
            pending += (new := [item for item in linked - found if item[0] in changing])
            found.update(new)

    def stays_in_its_row(constant: _Value, axis: int) -> bool:
        pending, seen = [(constant, Place(axis))], set()
        while pending:
            x, place = item = pending.pop()
            if x in changing and item not in found:
                return False
            if x not in changing and item not in seen:
                for use, position in [(use, position) for use, position in x.uses if position < use.inputs]:
                    if not (places := use.follow(position, place, rows)):
                        return False
                    pending += [(use.values[k], own) for k, own in places.items() if k >= use.inputs]
            seen.add(item)
        return True

    candidates = [(k, x, axis) for k, x in enumerate(inputs[varying:]) for axis, n in enumerate(x.shape) if n == rows]
    return {k: axis for k, x, axis in candidates if stays_in_its_row(x, axis)}


def _descendants(roots: Sequence[_Value]) -> set[_Value]:
    found, pending = set(roots), list(roots)
    while pending:
        for use, position in pending.pop().uses:
            new = set(use.values[use.inputs :]) - found if position < use.inputs else set()
            found |= new
            pending += new
    return found


def _add_use(inputs: Sequence[_Value], outputs: Sequence[_Value], links: Sequence[Link] | None) -> None:
    use = _Use([*inputs, *outputs], len(inputs), links)
    for position, x in enumerate(use.values):
        x.uses.append((use, position))


def _pass_on(sources: Sequence[_Value], targets: Sequence[_Value]) -> None:
    """Each target is its source, but for a first axis of an inner loop's steps that only one of them may have."""
    for x, y in zip(sources, targets, strict=True):
        pairs = zip(reversed(range(len(x.shape))), reversed(range(len(y.shape))), strict=False)
        _add_use([x], [y], [{0: a, 1: b} for a, b in pairs])


def _connected(program: Program, inputs: Sequence[_Value]) -> list[_Value]:
    """The program's outputs, once each of its equations has been noted among the uses of its values."""
    values = {id(atom): x for atom, x in zip(program.inputs, inputs, strict=False)}

    def of(atoms: Sequence[Any]) -> list[_Value]:
        return [values.setdefault(id(atom), _Value(getattr(atom.aval, "shape", ()))) for atom in atoms]

    for equation in program.pruned().equations:
        _connect(equation.primitive.name, equation.params, of(equation.invars), of(equation.outvars))
    return of(program.outputs)


def _connect(name: str, params: Any, inputs: list[_Value], outputs: list[_Value]) -> None:
    if name in CALLS or name in CUSTOM:
        _pass_on(_connected(Program.of(params[CALLS.get(name, "call_jaxpr")])[0], inputs), outputs)
    elif name == "cond":
        for branch in params["branches"]:
            _pass_on(_connected(Program.of(branch)[0], inputs[1:]), outputs)
    elif name == "while":
        first, carried = params["cond_nconsts"], len(inputs) - len(outputs)
        _pass_on(inputs[carried:], outputs)
        _connected(Program.of(params["cond_jaxpr"])[0], [*inputs[:first], *outputs])
        _pass_on(_connected(Program.of(params["body_jaxpr"])[0], [*inputs[first:carried], *outputs]), outputs)
    elif name == "scan":
        program = Program.of(params["jaxpr"])[0]
        given = [_Value(x.aval.shape) for x in program.inputs[: len(inputs)]]
        _pass_on(inputs, given)
        _pass_on(results := _connected(program, given), outputs)
        # Sequences and stacked results have one more axis than in the step.
        carries = sum(len(a.shape) == len(b.shape) for a, b in zip(outputs, results, strict=True))
        first = sum(len(a.shape) == len(b.shape) for a, b in zip(inputs, given, strict=True))
        _pass_on(results[:carries], given[first - carries : first])
    elif name in ("optimization_barrier", "device_put"):
        _pass_on(inputs, outputs)
    elif name == "reshape" and params["dimensions"] is None:
        _add_use(inputs[:1], outputs, None)
    elif outputs:
        shapes = [x.shape for x in (*inputs, *outputs)]
        links = []
        for link in _links(name, params, shapes, len(inputs)):
            sizes = {k: shapes[k][dim] for k, dim in link.items() if dim < len(shapes[k])}
            links.append({k: link[k] for k, size in sizes.items() if size == sizes.get(len(inputs))})
        _add_use(inputs, outputs, links)


def _links(name: str, params: Any, shapes: Sequence[Sequence[Any]], result: int) -> Iterator[Link]:
    """`result` is the position of the first result. A dimension of another size than that one's is dropped later."""

    def dims(position: int, *without: Any) -> list[int]:
        named = [dim for part in without for dim in ([part] if isinstance(part, int) else part)]
        return [dim for dim in range(len(shapes[position])) if dim not in named]

    def by_position(*without: Any) -> list[Link]:
        return [dict.fromkeys(range(len(shapes)), dim) for dim in dims(result, *without)]

    if name in _BY_POSITION:
        yield from by_position()
    elif name in _ALONG:
        yield from by_position(params.get(_ALONG[name], len(shapes[0]) - 1))
    elif name in _ON_MATRICES or name == "fft":
        yield from by_position(dims(0)[-len(params.get("fft_lengths", range(2))) :])
    elif name == "pad":
        yield from by_position([dim for dim, widths in enumerate(params["padding_config"]) if widths != (0, 0, 0)])
    elif name in _DROPPING:
        for own, dim in enumerate(dims(0, params[_DROPPING[name]])):
            yield {0: dim} | dict.fromkeys(range(result, len(shapes)), own)
    elif name == "stack":
        for own, dim in enumerate(dims(result, params["axis"])):
            yield dict.fromkeys(range(result), own) | {result: dim}
    elif name == "broadcast_in_dim":
        yield from ({0: own, result: dim} for own, dim in enumerate(params["broadcast_dimensions"]))
    elif name == "transpose":
        yield from ({0: dim, 1: own} for own, dim in enumerate(params["permutation"]))
    elif name == "dot_general":
        summed, batch = params["dimension_numbers"]
        links = [{0: a, 1: b} for a, b in zip(*batch, strict=True)]
        links += [{k: dim} for k in (0, 1) for dim in dims(k, summed[k], batch[k])]
        yield from (link | {result: own} for own, link in enumerate(links))
    elif name == "conv_general_dilated" and params["batch_group_count"] == 1:
        yield {0: params["dimension_numbers"].lhs_spec[0], result: params["dimension_numbers"].out_spec[0]}
    elif name == "gather":
        numbers = params["dimension_numbers"]
        batch = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
        for own, dim in enumerate(dims(result, numbers.offset_dims)):
            yield {1: own, result: dim} | ({0: batch[own]} if own in batch else {})
        sliced = dims(0, numbers.collapsed_slice_dims, numbers.operand_batching_dims)
        yield from ({0: own, result: dim} for own, dim in zip(sliced, numbers.offset_dims, strict=True))
    elif name.startswith("scatter"):
        yield from ({0: dim, result: dim} for dim in dims(0))
