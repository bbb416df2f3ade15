"""`scan`: its arguments, and tracing its step."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import mapped_aval

from opforge.arrays.jax import control, devices, meshes
from opforge.arrays.jax.linear import Tensors, picked, replaced
from opforge.core.dims import holds_jax_size
from opforge.core.errors import ArgumentError
from opforge.core.plans import PlanCache
from opforge.jax import padding
from opforge.jax.fingerprints import fingerprint
from opforge.jax.loops import Loop
from opforge.jax.primitives import run, run_plain
from opforge.jax.programs import Program, avals_of, example
from opforge.transforms.refusals import Blame, Unfusable

_MISSING: Any = object()
_loops = PlanCache(64)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]] = _MISSING,
    carry: Any = _MISSING,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    lengths: Any = None,
    resets: Any = None,
    f: Any = _MISSING,
    init: Any = _MISSING,
) -> tuple[Any, Any]:
    """`jax.lax.scan`, as one fused kernel on a CPU. Returns the last carry and the stacked outputs.

    `step(carry, x)` gives the next carry and an output, all of them trees of arrays. What it closes over gets
    gradients. `f` and `init` are JAX's names for `step` and `carry`. A step that cannot be fused runs in `lax.scan`,
    with one warning that names the cause, and only there does `unroll` matter.

    With `lengths` [B] or `resets` [T, B], rows are the first axis of every carry, x and y of a step. A row keeps its
    carry after its length, and its outputs there are 0. Its carry is set to 0 before a step that `resets` marks.

    >>> total, sums = scan(lambda total, x: (total + x,) * 2, jnp.zeros(2), jnp.ones((3, 2)), lengths=[3, 1])
    >>> total.tolist(), sums.T.tolist()
    ([3.0, 1.0], [[1.0, 2.0, 3.0], [1.0, 0.0, 0.0]])
    """
    step, carry = _either("step", step, "f", f), _either("carry", carry, "init", init)
    return run_scan(step, carry, xs, length, reverse, unroll, lengths, resets, Blame.of("scan", step))


def _either(name: str, value: Any, alias: str, other: Any) -> Any:
    if (value is _MISSING) == (other is _MISSING):
        raise TypeError(f"scan() needs exactly one of the arguments {name!r} and {alias!r}")
    return other if value is _MISSING else value


def run_scan(
    step: Any,
    carry: Any,
    xs: Any,
    length: Any,
    reverse: bool,
    unroll: Any,
    lengths: Any,
    resets: Any,
    blame: Blame,
) -> tuple[Any, Any]:
    """`scan`, for a caller that says who is to be warned."""
    has_marks = lengths is not None or resets is not None
    is_usual = isinstance(unroll, int) and unroll >= 0 and (has_marks or not jax.config.jax_disable_jit)  # type: ignore[attr-defined]
    traced = _trace(step, carry, xs, length) if is_usual else None
    if traced is None:
        # It has the errors that a user of JAX knows.
        results: tuple[Any, Any] = lax.scan(step, carry, xs, length, reverse, unroll)
        if has_marks:
            raise ArgumentError("scan: with lengths or resets, the step must take, read and return arrays alone")
        if is_usual:
            blame.warn(
                Unfusable("it uses a reference, or another value that is no array", "carry its data as an array")
            )
        return results
    program, states, sequences, constants, steps, layout = traced
    rows = avals_of([*program.inputs[: len(states) + len(sequences)], *program.outputs])
    marks = padding.checked(lengths, resets, steps, rows)
    sequences = sequences or [jnp.zeros((steps, *(rows[0].shape[:1] if marks else ())), bool)]
    # A carry that is only passed on, such as the weights, is a constant.
    changes = [bool(marks) or y is not x for x, y in zip(program.inputs[: len(states)], program.outputs, strict=False)]
    still = picked(states, [not flag for flag in changes])
    operands = [*picked(states, changes), *sequences, *constants, *still, *marks.values()]
    # Only a traced call can be differentiated.
    is_traced = not all(map(_is_data, operands)) or control.is_staging()
    options = steps, bool(reverse), unroll, tuple(marks), blame
    key = fingerprint(program, is_traced), is_traced, len(states), len(constants), jax.threefry_partitionable.value
    if (loop := _loops.get((*key, *options))) is None:
        slices = [mapped_aval(steps, 0, jax.typeof(x)) for x in sequences]
        loop = Loop(_arranged(program, changes, slices, len(constants)), sum(changes), len(sequences), *options)
        _loops.keep((*key, *options), loop)
    flat = functools.partial(_flat_step, step, jax.tree.structure(carry), jax.tree.structure(xs))
    if (
        "lengths" in marks
        and steps != 0
        and rows[0].shape[0] != 0
        and loop.kept("mixes rows", lambda: loop.mixes_rows(flat))
    ):
        found = padding.run_on_live_rows(flat, states, sequences, marks, reverse, loop.results)
        blame.warn(padding.MIXES_ROWS)
    else:
        found = (run if _suits_a_kernel(loop, operands) else run_plain)(loop, *operands)
    finals = [jnp.asarray(x) for x in replaced(states, changes, found[: loop.states])]
    last, ys = jax.tree.unflatten(layout, [*finals, *found[loop.states :]])
    return last, ys


def _flat_step(step: Any, carry_layout: Any, xs_layout: Any, states: Tensors, slices: Tensors) -> Tensors:
    return jax.tree.leaves(step(carry_layout.unflatten(states), xs_layout.unflatten(slices[: xs_layout.num_leaves])))


def _is_data(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer)


def _suits_a_kernel(loop: Loop, operands: Tensors) -> bool:
    shapes = tuple([aval.shape for aval in (*map(jax.typeof, operands), *loop.results)])
    is_empty = not loop.results or holds_jax_size(shapes) or any(0 in shape for shape in shapes)
    return not is_empty and devices.on_cpu(operands) and not meshes.spread_out(operands)


def _arranged(program: Program, changes: Sequence[bool], slices: Sequence[Any], constants: int) -> Program:
    """The step with at least one sequence, and with the states that do not change among its constants."""
    states, rest = program.inputs[: len(changes)], program.inputs[len(changes) :]
    if len(rest) == constants:
        rest = [jax.make_jaxpr(lambda x: None)(example(slices[0])).jaxpr.invars[0], *rest]
    inputs = [*picked(states, changes), *rest, *picked(states, [not flag for flag in changes])]
    outputs = [*picked(program.outputs[: len(changes)], changes), *program.outputs[len(changes) :]]
    return Program(inputs, program.equations, outputs)


class _Traced(NamedTuple):
    program: Program
    states: Tensors
    sequences: Tensors
    constants: Tensors
    steps: Any
    # Of the pair of the carry and y.
    layout: Any


def _trace(step: Any, carry: Any, xs: Any, length: Any) -> _Traced | None:
    """None for arguments that `lax.scan` refuses, and for those that are not arrays."""
    layout: Any
    (states, layout), (sequences, xs_layout) = jax.tree.flatten(carry), jax.tree.flatten(xs)
    try:
        counts = {x.shape[0] for x in sequences}
        counts |= set() if length is None else {length if holds_jax_size(length) else operator.index(length)}
        (steps,), types = counts, list(map(jax.typeof, (*states, *sequences)))
    except (AttributeError, IndexError, TypeError, ValueError):
        return None
    if not (callable(step) and _are_arrays(types)) or steps < 0 or any(meshes.spec_of(x)[0] for x in sequences):
        return None
    slices = jax.tree.unflatten(xs_layout, [example(mapped_aval(steps, 0, aval)) for aval in types[len(states) :]])
    for _ in range(2):
        given = list(map(jax.typeof, states))
        jaxpr, result = jax.make_jaxpr(step, return_shape=True)(layout.unflatten(map(example, given)), slices)
        if not isinstance(result, tuple | list) or len(result) != 2 or jax.tree.structure(result[0]) != layout:
            return None
        program, constants = Program.of(jaxpr)
        if not _are_arrays(avals_of([*program.inputs, *program.outputs])):
            return None
        pairs = list(zip(given, avals_of(program.outputs), strict=False))
        if all(_same_type(a, b) for a, b in pairs):
            return _Traced(program, states, sequences, constants, steps, jax.tree.structure(result))
        # A Python number takes the dtype that the step gives it.
        states = [
            lax.convert_element_type(x, jnp.result_type(x, b.dtype)) if a.weak_type and a.dtype != b.dtype else x
            for x, (a, b) in zip(states, pairs, strict=True)
        ]
    return None


def _are_arrays(avals: Sequence[Any]) -> bool:
    return all(type(aval) is jax.core.ShapedArray for aval in avals)


def _same_type(a: Any, b: Any) -> bool:
    return bool(a.update(weak_type=False) == b.update(weak_type=False))
