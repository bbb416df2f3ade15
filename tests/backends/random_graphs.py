"""Seeded random programs, as Python source, so that a failure prints as something to paste and run."""

import random
import string
from typing import NamedTuple

import numpy as np

import opforge as of
from opforge import ops
from opforge.core.tracing import Trace, as_outputs
from opforge.ops.loops import loop

INPUTS = {
    "x": ("float32", ("B", "T", 3)),
    "m": ("float32", ("B", "T")),
    "w": ("float32", (3, 4)),
    "ids": ("int64", ("B", "T")),
    "k": ("int32", ("T",)),
    "lengths": ("int64", ("B",)),
    "count": ("int64", ()),
}
# Steps are tried out at these sizes. No fixed size equals them, so axes that agree here mostly agree elsewhere.
TRIAL = {"B": 5, "T": 7}
_MOST_ELEMENTS = 4000

# What a step does to rounding. A value is exact while its depth is below ROUNDED, and only exact values reach a step
# that jumps, such as a comparison, where an error in the last bit would change the result altogether.
MOVES, COMPUTES, ROUNDED = 0, 1, 3

# {a} is a value, {b} one of its dtype and {c} one of any dtype. `Blanks` explains the others.
_ANY = {
    "{a}": MOVES,
    "ops.copy({a})": MOVES,
    "ops.slice({a}, {bound}, {bound}, {step}, axis={axis})": MOVES,
    "ops.slice({a}, {n}, axis={axis})": MOVES,
    "ops.slice({a}, None, {size}, axis={axis})": MOVES,
    "ops.slice({a}, {n}, {n}, axis={axis})": MOVES,
    "ops.reverse({a}, {axis})": MOVES,
    "ops.transpose({a}, {order})": MOVES,
    "ops.expand_dims({a}, {axis})": MOVES,
    "ops.reshape({a}, (-1,))": MOVES,
    "ops.reshape({a}, ({a}.shape[0] * {a}.shape[1], *{a}.shape[2:]), allowzero=True)": MOVES,
    "ops.reshape({a}, {a}.shape[::-1], allowzero=True)": MOVES,
    "ops.reshape({a}, (count, -1))": MOVES,
    "ops.reshape({a}, ops.stack([count - count, count - count - 1]))": MOVES,
    "ops.concat([{a}, {b}], {axis})": MOVES,
    "ops.concat([{a}, ops.slice({a}, {n}, axis={axis0}), {a}], {axis0})": MOVES,
    "ops.stack([{a}, {b}], {axis})": MOVES,
    "ops.split({a}, [1, {a}.shape[{axis0}] - 1], {axis0})": MOVES,
    "ops.pad({a}, {widths}, value={bit})": MOVES,
    "ops.pad({a}, {widths}, mode={mode})": MOVES,
    "ops.broadcast_to({a}, ({size}, *{a}.shape))": MOVES,
    "ops.broadcast_to({a}, {c}.shape)": MOVES,
    "ops.full_like({a}, {bit})": MOVES,
    "ops.gather({a}, {index}, {axis})": MOVES,
    "ops.gather({a}, ids % {a}.shape[{axis0}], {axis0})": MOVES,
    "ops.gather({a}, ops.arange({a}.shape[{axis0}] // 2, like={a}) * 2, {axis0})": MOVES,
    "ops.take_along_axis({a}, ops.zeros_like({a}, dtype='int64'), {axis})": MOVES,
    "ops.scatter_nd({a}, np.array([[{index}]]), {a}[:1])": MOVES,
    "ops.gather_nd({a}, np.array([[0, {index}], [{index}, 0]]))": MOVES,
    "ops.unstack({a}, -1)": MOVES,
    "ops.reverse_sequence({a}, lengths)": MOVES,
    "ops.reverse_sequence({a}, lengths, seq_axis={axis}, batch_axis={axis})": MOVES,
    "ops.where({mask}, {a}, {b})": MOVES,
    "ops.arange({size}, like={a})": MOVES,
    "ops.shape_of({a})": MOVES,
    "ops.cond(count > {n}, lambda: {a}, lambda: {b})": MOVES,
    "ops.cond(count > {n}, lambda: {a}[1:], lambda: ops.reverse({a}, 0))": MOVES,
    "ops.scan(lambda c, s: (s, c), ops.ones({a}.shape[1:], dtype={a}.dtype, like={a}), {a}, reverse={flag})": MOVES,
    "ops.scan(lambda c, _: (c[::-1], c[0]), ({a}, {b}), None, length={size})": MOVES,
    "ops.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, ops.reverse(c[1], {axis})), (0, {a}))": MOVES,
    "loop(lambda i, c: (i < {bit}, [ops.concat([c[0], {a}], {axis})], [{c}]), [{a}], limit=count)": MOVES,
    "loop(lambda i, c: (None, [c[0][1:], c[1]], [i]), [{a}, {c}], limit={n}, proceed=count > 0)": MOVES,
}
_NUMBERS = {
    "{a} + {b}": COMPUTES,
    "{a} - {b}": COMPUTES,
    "{a} * {b}": COMPUTES,
    "{a} + {n}": COMPUTES,
    "{n} - {a}": COMPUTES,
    "{a} * {n}": COMPUTES,
    "{a} ** 2": COMPUTES,
    "ops.ones_like({a}) * 2": COMPUTES,
    "-{a}": MOVES,
    "abs({a})": MOVES,
    "ops.relu({a})": MOVES,
    "ops.maximum({a}, {b})": MOVES,
    "ops.minimum({a}, {b})": MOVES,
    "ops.clip({a}, -1, {n})": MOVES,
    "ops.max({a}, {axes}, keepdims={flag})": MOVES,
    "ops.min({a}, {axes}, keepdims={flag})": MOVES,
    "ops.sum({a}, {axes}, keepdims={flag})": COMPUTES,
    "ops.cumulative_sum({a}, {axis})": COMPUTES,
    "{a} @ {b}": COMPUTES,
    "{a} @ ops.matrix_transpose({a})": COMPUTES,
    "ops.cross({a}, {b})": COMPUTES,
    "ops.scatter_add({a}, np.array([0, {index}]), ops.concat([{a}[:1], {a}[-1:]]))": COMPUTES,
    "ops.cond(count > {n}, lambda: {a} * 2, lambda: {a} - 1)": COMPUTES,
    "ops.cond(count > 1, lambda: ops.cond(count > 2, lambda: ({a} + 1, {b}), lambda: ({a}, -{b})), "
    "lambda: ({a} * 2, {b}))": COMPUTES,
    "ops.scan(lambda c, s: (c + s, c - s), ops.sum({a}, 0, dtype={a}.dtype), {a}, reverse={flag})": COMPUTES,
    "ops.scan(lambda c, i: (ops.cond(i > count, lambda: c + {a}, lambda: -c)[0], c), {a}, k)": COMPUTES,
    "ops.cond(count > {bit}, lambda: ops.scan(lambda _, s: (None, s * 2), None, {a})[1], lambda: {a})": COMPUTES,
    "ops.scan(lambda _, s: (None, ops.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, c[1] + s), (1, s))), "
    "None, {a})[1]": COMPUTES,
}
_FLOATS = {
    "{a} @ weights({a}.shape[-1], 4) + weights(4)": COMPUTES,
    "ops.conv(ops.matrix_transpose({a}), weights(4, {a}.shape[-1], 3), pads={bit}, strides={stride})": COMPUTES,
    "ops.conv({a}[:, None], weights(2, 1, 2, 2), weights(2), pads=1, dilations={stride})": COMPUTES,
    "ops.conv_transpose(ops.matrix_transpose({a}), weights({a}.shape[-1], 2, 3), strides={stride})": COMPUTES,
    "ops.max_pool({a}, 2, pads={bit}, ceil_mode={flag})": MOVES,
    "ops.avg_pool({a}, 2, pads={bit}, ceil_mode={flag}, count_pads={flag})": ROUNDED,
    "ops.adaptive_avg_pool({a}, 1)": ROUNDED,
    "ops.batch_norm({a}, *abs(weights(4, {a}.shape[1])) + 1)": ROUNDED,
    "ops.{activation}({a})": ROUNDED,
    "of.vjp(lambda v: ops.sum(v[1:] * v[:-1], {axis0}), {a})[1](ops.sum({a}[1:], {axis0}))": ROUNDED,
    "{a} / (abs({b}) + 1)": ROUNDED,
    "ops.sqrt(abs({a}) + 1)": ROUNDED,
    "ops.log(abs({a}) + 1)": ROUNDED,
    "ops.mean({a}, {axes}, keepdims={flag})": ROUNDED,
    "ops.softmax({a}, {axis})": ROUNDED,
    "ops.log_softmax({a}, {axis})": ROUNDED,
    "of.gru({a}, {lengths}, *layer({a}, 3, {stride}))": ROUNDED,
    "of.lstm({a}, {lengths}, *layer({a}, 4, {stride}))": ROUNDED,
    "of.gru({a}, {lengths}, *layer({a}, 3, {stride}), resets=m > 0)": ROUNDED,
    "of.lstm({a}, None, *layer({a}, 4, 1), seq_axis=0, reverse={flag})": ROUNDED,
    "of.gru({a}, {lengths}, *(part * w[0, 0] for part in layer({a}, 3, {stride})))": ROUNDED,
}
_EXACT = {
    "{a} {relation} {b}": MOVES,
    "{a} {relation} {bit}": MOVES,
    "ops.astype({a}, {dtype})": MOVES,
    "ops.astype(ops.reverse(ops.astype(ops.clip({a}, 0, 9), {narrow}), {axis}), {a}.dtype)": MOVES,
    "ops.sign({a})": MOVES,
    "{a} // {divisor}": MOVES,
    "{a} % {divisor}": MOVES,
    "ops.argmax({a}, {axis}, keepdims={flag})": MOVES,
    "ops.argmin({a}, {axis}, keepdims={flag})": MOVES,
    "ops.prod(ops.sign({a}), {axes})": MOVES,
    "ops.cond(ops.sum({a}) > 0, lambda: {a} * 2, lambda: {a} * 3)": COMPUTES,
    "ops.slice({a}, ops.to_dim(count), axis={axis})": MOVES,
    "ops.zeros((ops.to_dim(count), 2), dtype={dtype}, like={a})": MOVES,
}
_EXACT_FLOATS = {
    "ops.{rounding}({a})": MOVES,
    "ops.floor({a} * 41 / 41)": COMPUTES,
    "ops.layer_norm({a}, epsilon=0.1)": ROUNDED,
    "ops.exp(-abs({a}))": ROUNDED,
    "ops.sin(ops.clip({a}, -9, 9))": ROUNDED,
    "ops.log(ops.sigmoid(ops.clip({a} * 9, -40, 40)))": ROUNDED,
    "ops.max(ops.where({a} > 1, {a}, -np.inf), {axes})": ROUNDED,
    "ops.min(ops.where({a} > 1, {a}, np.inf), {axes})": ROUNDED,
    "ops.softmax(ops.where({a} > -2, {a}, -np.inf), {axis})": ROUNDED,
}
_FLAGS = {
    "~{a}": MOVES,
    "{a} & {b}": MOVES,
    "{a} | {b}": MOVES,
    "{a} ^ {b}": MOVES,
    "ops.any({a}, {axes})": MOVES,
    "ops.all({a}, {axes}, keepdims={flag})": MOVES,
    "ops.astype({a}, {dtype})": MOVES,
}
# Each table with the kinds of dtype that it takes, and whether it needs exact values.
_TABLES = [
    (_ANY, "fib", False),
    (_NUMBERS, "fi", False),
    (_FLOATS, "f", False),
    (_EXACT, "fi", True),
    (_EXACT_FLOATS, "f", True),
    (_FLAGS, "b", False),
]
_STEPS = [(text, cost, kinds, exact) for table, kinds, exact in _TABLES for text, cost in table.items()]
_CHOICES = {
    "n": range(6),
    "bit": (0, 1),
    "flag": (False, True),
    "index": (0, 0, -1, 1),
    "step": (1, 1, 2, -1, -2),
    "stride": (1, 2),
    "divisor": (2, 3, -2, 41),
    "mode": ("'edge'", "'reflect'"),
    "lengths": ("None", "lengths"),
    "dtype": ("'float32'", "'int32'", "'int64'", "'bool'"),
    "narrow": ("'uint8'", "'int8'", "'int16'", "'uint32'", "'float16'"),
    "relation": ("<", "<=", "==", "!=", ">", ">="),
    "rounding": ("floor", "ceil", "round"),
    "activation": ("tanh", "sigmoid", "erf", "gelu", "silu", "softplus", "hard_swish", "elu", "leaky_relu"),
}


def weights(*shape):
    return (np.random.default_rng(shape).integers(-2, 3, shape) / 2).astype(np.float32)


def layer(x, gates, directions):
    return weights(directions, gates * 2, x.shape[-1]) / 2, weights(directions, gates * 2, 2) / 2


def make_inputs(sizes, rng):
    """Halves and small integers, on which sums and products are exact."""
    arrays = {}
    for name, (dtype, shape) in INPUTS.items():
        low, high = {"lengths": (0, sizes["T"]), "count": (0, 4)}.get(name, (-6, 6))
        data = rng.integers(low, high + 1, [sizes.get(size, size) for size in shape])
        arrays[name] = np.array(data / 2 if dtype == "float32" else data, dtype)
    return arrays


def _scope(inputs):
    return {"np": np, "of": of, "ops": ops, "loop": loop, "weights": weights, "layer": layer, **inputs}


class RandomProgram(NamedTuple):
    """`steps` holds the names that each expression defines, and the expression."""

    inputs: list[str]
    steps: list[tuple[list[str], str]]
    outputs: list[str]

    def values(self, *inputs):
        """Every value by name, for arrays or traced values."""
        found = dict(zip(self.inputs, inputs, strict=True))
        for names, expression in self.steps:
            found.update(zip(names, as_outputs(eval(expression, _scope(found))), strict=True))
        return found

    def __call__(self, *inputs):
        found = self.values(*inputs)
        return [found[name] for name in self.outputs]

    def __str__(self):
        body = [f"{', '.join(names)} = {expression}" for names, expression in self.steps]
        return "\n    ".join([f"def program({', '.join(self.inputs)}):", *body, f"return {', '.join(self.outputs)}"])


class Blanks(string.Formatter):
    """Fills in one step. The blanks in `fixed` keep their value; the others are drawn each time."""

    def __init__(self, rng, values, names, a):
        self.rng, self.values, self.rank = rng, values, values[a].ndim
        alike = [name for name in names if values[name].dtype == values[a].dtype]
        self.fixed = {"a": a, "b": rng.choice(alike), "c": rng.choice(list(values)), "axis0": self.axis()}

    def get_value(self, key, args, kwargs):
        if key in self.fixed:
            return self.fixed[key]
        return self.rng.choice(_CHOICES[key]) if key in _CHOICES else getattr(self, key)()

    def axis(self):
        return self.rng.randrange(-self.rank, max(self.rank, 1))

    def axes(self):
        return self.rng.choice([None, self.axis(), self.axis(), tuple(self.order()[:2])])

    def order(self):
        return self.rng.sample(range(self.rank), self.rank)

    def size(self):
        name = self.rng.choice([name for name, value in self.values.items() if value.ndim])
        return f"{name}.shape[{self.rng.randrange(self.values[name].ndim)}]{self.rng.choice(['', '', ' // 2'])}"

    def bound(self):
        return self.rng.choice([None, None, self.rng.randint(-4, 4), self.size(), f"-({self.size()})"])

    def widths(self):
        return [(self.rng.choice([0, 0, 1]), self.rng.choice([0, 0, 2])) for _ in range(self.rank)]

    def mask(self):
        flags = [name for name, value in self.values.items() if value.dtype == bool]
        return self.rng.choice([*flags, "m > 0", "x > 0", "k > 0", "count > 1"])


def _mentioned(expression):
    code = compile(expression, "<step>", "eval")
    nested = [code]
    for code in nested:
        nested += [part for part in code.co_consts if hasattr(part, "co_names")]
    return {name for code in nested for name in code.co_names}


def trace(program, fixed=None):
    """The program's graph, with the sizes in `fixed` known and the others symbolic."""
    types = [
        of.TensorType(dtype, [(fixed or {}).get(size, size) for size in shape])
        for dtype, shape in map(INPUTS.get, program.inputs)
    ]
    return of.trace(program, *types)


def _try_out(expression, values, symbolic):
    """The step's results on arrays and on traced values, or None if it does not apply to these operands."""
    try:
        results = [np.asarray(y) for y in as_outputs(eval(expression, _scope(values)))]
        with Trace() as builder:
            inputs = {name: builder.input(name, type) for name, type in symbolic.items()}
            types = [builder.lift(y).type for y in as_outputs(eval(expression, _scope(inputs)))]
    except (of.OpforgeError, IndexError, TypeError, ValueError):
        return None
    fits = results and all(y.size <= _MOST_ELEMENTS and y.ndim <= 5 for y in results)
    return (results, types) if fits and all(type.shape is not None for type in types) else None


@np.errstate(all="ignore")
def random_program(seed):
    rng = random.Random(seed)
    values = make_inputs(TRIAL, np.random.default_rng(seed))
    types = {name: of.TensorType(*type) for name, type in INPUTS.items()}
    depths, steps, read, wanted = dict.fromkeys(values, 0), [], set(), rng.randint(2, 10)
    while len(steps) < wanted:
        text, cost, kinds, exact = rng.choice(_STEPS)
        names = [name for name, value in values.items() if value.dtype.kind in kinds]
        names = [name for name in names if depths[name] < ROUNDED or not exact]
        if not names:
            continue
        # Mostly the latest values, so that steps form chains.
        a = rng.choice(rng.choice([names[-1:], names[-2:], names, names[:1]]))
        expression = Blanks(rng, values, names, a).format(text)
        used = _mentioned(expression) & values.keys()
        depth, tried = cost + max(depths[name] for name in used), _try_out(expression, values, types)
        # Integers must stay within what every backend computes exactly.
        if tried is None or (depth >= ROUNDED and any(y.dtype.kind != "f" for y in tried[0])):
            continue
        defined = [f"v{len(values) + position - len(INPUTS)}" for position in range(len(tried[0]))]
        for name, result, type in zip(defined, *tried, strict=True):
            values[name], types[name], depths[name] = result, type, depth
        steps.append((defined, expression))
        read |= used
    outputs = [name for name in values if name not in INPUTS and (name not in read or rng.random() < 0.1)]
    return RandomProgram([name for name in INPUTS if name in read], steps, outputs)
