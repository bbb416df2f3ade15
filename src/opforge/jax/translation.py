"""Running a jaxpr on opforge's traced values. Work on constants alone stays with JAX, before the loop.

    step(h, x):                              before the loop:  a = exp(w)
        return tanh(h @ exp(w) + x)          the body:         tanh(h @ a + x)

Only first derivatives in reverse mode are ever taken of the result. All others are taken of the jaxpr itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from opforge import ops
from opforge.arrays.jax.gradients import is_float
from opforge.arrays.jax.linear import partial_vjp, picked, replaced
from opforge.core.errors import OpforgeError
from opforge.core.subgraphs import Subgraph
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType
from opforge.jax.programs import (
    Program,
    avals_of,
    bind,
    is_in_function_of_jax,
    is_key,
    library_function,
    place_of_equation,
)
from opforge.jax.rules import axes, bits, elementwise, indexing, keys, products
from opforge.jax.rules.sites import Key, Rule, Site, cut, held_dtype, joined, known, shaped, unsupported, whole
from opforge.ops.annotating import with_gradient
from opforge.transforms.refusals import Unfusable

_LAZY_RULES = {**elementwise.RULES, **bits.RULES, **axes.LAZY_RULES, **keys.RULES}
_RULES = {**_LAZY_RULES, **axes.RULES, **indexing.RULES, **products.RULES}
# A constant is moved inside the body, where that is free, so that a broadcast weight is not copied for each row.
_FREE = ("broadcast_in_dim", "transpose", "squeeze")
# For each primitive that only calls a jaxpr, the parameter that holds it.
CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr", "custom_vmap_call": "call"}
CUSTOM = ("custom_jvp_call", "custom_vjp_call")
# Their gradient is JAX's own rule, translated. That of our formula would differ, as at ties.
_OWN_GRADIENT = {*CUSTOM, "custom_linear_solve", "cholesky", "clamp", "cummax", "cummin", "cumlogsumexp"}
_MOST_EQUATIONS = 4000
_MOST_INNER_STEPS = 64
# A longer loop of our own is the one over time, and the loop around it, as over layers, needs no warning.
_MOST_NESTED_STEPS = 8
HOLDS_A_KERNEL = Unfusable("it calls a fused loop", "nothing is needed")
# Larger results are computed by XLA, even if they are the same in every call.
_MOST_KNOWN = 2**20
# Under `lax.cond`, the gradient of a constant has to be masked at each step.
_MOST_MASKED = 2**12


class Constant:
    """A value that no step changes. `array` is JAX's, and `inside()` gives it in the body."""

    def __init__(self, array: Tensor, inside: Callable[[], Any], is_known: bool = False) -> None:
        self.array, self.inside, self.is_known = array, functools.cache(inside), is_known


class Translator:
    """`capture` turns an array of JAX's into an input of the body. With `trains`, gradient rules are translated too."""

    def __init__(self, capture: Callable[[Tensor], Any], trains: bool) -> None:
        self._capture, self._trains, self._equations = capture, trains, 0
        self._follows_rules = trains

    def constant(self, array: Tensor) -> Constant:
        return Constant(array, lambda: self._capture(array))

    def run(self, program: Program, inputs: Sequence[Any], closed: Sequence[Tensor] = ()) -> list[Any]:
        values = dict(zip(program.inputs, [*inputs, *map(self._closed, closed)], strict=True))

        def read(atom: Any) -> Any:
            return self._closed(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for equation in program.pruned().equations:
            try:
                results = self._equation(equation, list(map(read, equation.invars)))
            except OpforgeError as error:
                cause = f"opforge has no form for this use of JAX's primitive {equation.primitive} ({error})"
                raise Unfusable(cause, unsupported("it").remedy, place_of_equation(equation)) from None
            except Unfusable as reason:
                # JAX keeps the jaxpr of a library's function, with the place of whichever call came first.
                place = "" if library_function(equation) else reason.place
                raise Unfusable(reason.cause, reason.remedy, place or place_of_equation(equation)) from None
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, program.outputs))

    def _closed(self, array: Tensor, aval: Any = None) -> Constant:
        aval = jax.typeof(array) if aval is None else aval
        if isinstance(array, jax.core.Tracer) or is_key(aval) or aval.size > _MOST_KNOWN:
            return self.constant(array)
        return Constant(array, lambda: np.asarray(array, aval.dtype).astype(held_dtype(aval)), is_known=True)

    def _call(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        program, closed = Program.of(jaxpr)
        return self.run(program, inputs, closed)

    def _equation(self, equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        site = Site(params, avals_of(equation.invars), avals_of(equation.outvars), self._trains)
        if name in CALLS:
            return self._call(params[CALLS[name]], inputs)
        if all(isinstance(x, Constant) for x in inputs):
            return self._before_loop(equation, site, inputs)
        self._equations += 1
        if self._equations > _MOST_EQUATIONS:
            raise Unfusable(f"it has over {_MOST_EQUATIONS} operations", "split it into several loops")
        if name == "custom_jvp_call" and (short := _activation(library_function(equation), site, inputs)) is not None:
            return [short]
        if name in _OWN_GRADIENT and self._follows_rules and any(map(is_float, site.outputs)):
            return self._with_own_gradient(equation, site, inputs)
        if name in CUSTOM:
            return self._call(params["call_jaxpr"], inputs)
        if name == "custom_linear_solve":
            counts = params["const_lengths"]
            first = counts.matvec + counts.vecmat
            return self._call(params["jaxprs"].solve, [*inputs[first : first + counts.solve], *inputs[sum(counts) :]])
        if name == "scan":
            return self._unrolled(site, inputs)
        if name == "opforge_scan" and not params["loop"].marks and params["loop"].length <= _MOST_NESTED_STEPS:
            program, closed = Program.trace(params["loop"].plain, site.inputs)
            return self.run(program, inputs, closed)
        if name.startswith("opforge"):
            raise HOLDS_A_KERNEL.at("")
        if name == "cond":
            return self._branches(site, inputs)
        if name == "while":
            raise Unfusable("it has a while loop", "use a fori_loop or scan with a fixed, small number of steps")
        is_of_float = any(map(is_float, (*site.inputs, *site.outputs)))
        if name == "bitcast_convert_type" and is_of_float and not is_in_function_of_jax(equation):
            raise unsupported("a bitcast between floats and integers")
        if name not in _RULES:
            # A dtype that no rule takes is the deeper cause.
            list(map(held_dtype, site.outputs))
            raise unsupported(f"JAX's primitive {name}")
        return _apply(_RULES[name], site, inputs, name in _LAZY_RULES)

    def _before_loop(self, equation: Any, site: Site, inputs: Sequence[Constant]) -> list[Constant]:
        name, arrays = equation.primitive.name, bind(equation, [x.array for x in inputs])
        if name in _RULES and all(x.is_known for x in inputs) and all(y.size <= _MOST_KNOWN for y in site.outputs):
            try:
                found = _apply(_RULES[name], site, inputs, name in _LAZY_RULES)
            except Unfusable:
                return list(map(self.constant, arrays))
            return [Constant(y, functools.partial(_same, data), True) for y, data in zip(arrays, found, strict=True)]
        if name in _FREE:
            return [Constant(arrays[0], lambda: _apply(_RULES[name], site, inputs, is_lazy=True)[0])]
        return list(map(self.constant, arrays))

    def _with_own_gradient(self, equation: Any, site: Site, inputs: Sequence[Any]) -> list[Any]:
        """The results of the forward rule, with the backward rule as their gradient."""
        moving = [is_float(aval) and not _is_known(x) for x, aval in zip(inputs, site.inputs, strict=True)]
        if any(moving[: site.params.get("num_consts", 0)]):
            raise Unfusable("a function with a custom derivative closes over a traced array", "pass it as an argument")
        floats = list(map(is_float, site.outputs))
        forward, backward = _split_rule(equation, moving, floats)
        self._follows_rules = False
        results = self.run(forward[0], inputs, forward[1])
        self._follows_rules = True
        outputs, kept = results[: len(floats)], results[len(floats) :]
        if not any(moving):
            return outputs
        saved = [inside(x) for x in kept if not _is_known(x)]
        if any(isinstance(x, Key) for x in saved):
            raise Unfusable("the backward rule of a custom derivative reads a random key", "draw in its forward rule")
        ys = _whole(picked(outputs, floats), picked(site.outputs, floats))
        with Trace() as trace:
            types = [TensorType(x.dtype, x.shape) for x in (*saved, *ys)]
            given = iter([trace.input(f"input_{position}", type) for position, type in enumerate(types)])
            operands = [*[x if _is_known(x) else next(given) for x in kept], *given]
            parts = Translator(_as_literal, trains=False).run(backward[0], operands, backward[1])
            graph = trace.finish(_whole(parts, picked(site.inputs, moving)))
        xs = _whole(picked(inputs, moving), picked(site.inputs, moving))
        return replaced(outputs, floats, with_gradient(ys, xs, saved, Subgraph(graph)))

    def _unrolled(self, site: Site, inputs: Sequence[Any]) -> list[Any]:
        """An inner scan. Its sequences and stacked results are those with one more axis than in its step."""
        steps, (program, closed) = site.params["length"], Program.of(site.params["jaxpr"])
        if not 0 < steps <= _MOST_INNER_STEPS:
            cause = f"it has an inner loop of {steps} steps, and only those of 1 to {_MOST_INNER_STEPS} are unrolled"
            raise Unfusable(cause, "use opforge.jax.scan for the inner loop, and lax.scan for the outer one")
        carries = sum(a.ndim == b.aval.ndim for a, b in zip(site.outputs, program.outputs, strict=True))
        first = sum(a.ndim == b.aval.ndim for a, b in zip(site.inputs, program.inputs, strict=False))
        shared, carried, ys = inputs[: first - carries], inputs[first - carries : first], []
        order = -1 if site.params["reverse"] else 1
        for step in range(steps)[::order]:
            slices = [self._step_of(x, aval, step) for x, aval in zip(inputs[first:], site.inputs[first:], strict=True)]
            results = self.run(program, [*shared, *carried, *slices], closed)
            carried = results[:carries]
            ys.append(results[carries:])

        def stacked(shape: Sequence[int], *parts: Tensor) -> Tensor:
            return joined([shaped(whole(part, shape), (1, *shape)) for part in parts], 0)

        columns = zip(site.outputs[carries:], zip(*ys[::order], strict=True), strict=True)
        return [*carried, *[_by_word(functools.partial(stacked, y.shape[1:]), *map(inside, c)) for y, c in columns]]

    def _step_of(self, x: Any, aval: Any, step: int) -> Any:
        def taken(x: Tensor) -> Tensor:
            return shaped(cut(whole(x, aval.shape), 0, step, step + 1), aval.shape[1:])

        if not isinstance(x, Constant):
            return _by_word(taken, x)
        array = jax.lax.index_in_dim(x.array, step, keepdims=False)
        return Constant(array, lambda: _by_word(taken, x.inside()), True) if x.is_known else self.constant(array)

    def _branches(self, site: Site, inputs: Sequence[Any]) -> list[Any]:
        """All branches are computed. One that is not taken must not send NaN back to its inputs."""
        which, branches = inside(inputs[0]), site.params["branches"]
        if (data := known(which)) is not None:
            return self._call(branches[int(data.item())], inputs[1:])

        def masked(x: Any, aval: Any, number: int) -> Any:
            if not self._trains or not is_float(aval) or _is_known(x):
                return x
            if isinstance(x, Constant) and aval.size > _MOST_MASKED:
                cause = f"it is differentiated, and a branch of lax.cond reads a constant of {aval.size} elements"
                raise Unfusable(cause, "compute both sides and choose with jnp.where")
            return ops.where(which == number, inside(x), ops.stop_gradient(inside(x)))

        results = []
        for number, branch in enumerate(branches):
            operands = [masked(x, aval, number) for x, aval in zip(inputs[1:], site.inputs[1:], strict=True)]
            results.append(map(inside, self._call(branch, operands)))
        return [_by_word(elementwise.select, which, *cases) for cases in zip(*results, strict=True)]


def inside(x: Any) -> Any:
    return x.inside() if isinstance(x, Constant) else x


def _whole(values: Sequence[Any], avals: Sequence[Any]) -> list[Tensor]:
    return [whole(inside(x), aval.shape) for x, aval in zip(values, avals, strict=True)]


def _same(x: Any) -> Any:
    return x


def _is_known(x: Any) -> bool:
    return isinstance(x, Constant) and x.is_known


def _activation(function: str, site: Site, inputs: Sequence[Any]) -> Tensor | None:
    """Ours have the same gradients as these functions of JAX's, and are cheaper than their rules."""
    if function == "nn/functions.py:relu" and len(inputs) == 1 and inputs[0].dtype.kind == "f":
        return ops.relu(inputs[0])
    if function == "lax/other.py:logaddexp" and len(inputs) == 2 and not site.inputs[1].shape and _is_known(inputs[1]):
        return None if inputs[1].inside() else ops.softplus(inputs[0])
    return None


def _by_word(function: Callable[..., Any], *inputs: Any) -> Any:
    """A function that moves elements, applied to each word of the keys among its inputs."""
    if not any(isinstance(x, Key) for x in inputs):
        return function(*inputs)
    high, low = (function(*[x[word] if isinstance(x, Key) else x for x in inputs]) for word in (0, 1))
    return list(map(Key, high, low)) if isinstance(high, list | tuple) else Key(high, low)


def _apply(rule: Rule, site: Site, inputs: Sequence[Any], is_lazy: bool = False) -> list[Any]:
    dtypes = list(map(held_dtype, site.outputs))
    values = list(map(inside, inputs)) if is_lazy else _whole(inputs, site.inputs)
    if rule not in keys.RULES.values() and any(map(is_key, site.inputs)) and not all(map(is_key, site.outputs)):
        raise unsupported("a comparison of random keys")
    with np.errstate(all="ignore"):
        found = rule(site, *values) if rule in keys.RULES.values() else _by_word(functools.partial(rule, site), *values)
        results = found if isinstance(found, list | tuple) and not isinstance(found, Key) else [found]
        return [y if isinstance(y, Key) else ops.astype(y, dtype) for y, dtype in zip(results, dtypes, strict=True)]


def _split_rule(equation: Any, moving: Sequence[bool], floats: Sequence[bool]) -> tuple[Any, Any]:
    """Two programs: from the inputs to the results and residuals, and from those and the cotangents to gradients."""
    layouts, count = [], sum(floats)

    def forward(*inputs: Tensor) -> list[Tensor]:
        pullback, results = partial_vjp(lambda *arrays: bind(equation, arrays), inputs, moving, floats)
        residuals, layout = jax.tree.flatten(pullback)
        layouts.append(layout)
        return [*results, *residuals]

    def backward(*operands: Tensor) -> list[Tensor]:
        return list(jax.tree.unflatten(layouts[0], operands[:-count])(list(operands[-count:])))

    first = Program.trace(forward, avals_of(equation.invars))
    avals = avals_of(first[0].outputs)
    return first, Program.trace(backward, [*avals[len(floats) :], *picked(avals[: len(floats)], floats)])


def _as_literal(array: Tensor) -> Tensor:
    raise Unfusable("the backward rule of a custom derivative closes over an array", "return it among the residuals")
