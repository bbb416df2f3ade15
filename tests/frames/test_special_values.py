"""Zeros of both signs, infinities, NaN and the ends of each dtype, in frames and in NumPy."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.compiler.vectors.functions import ELEMENTWISE
from tests.frames.guarded_frames import as_frame

DTYPES = ("float32", "float64", "bool", "int8", "uint8", "int32", "uint32", "int64", "uint64")
REDUCTIONS = ("sum", "prod", "mean", "max", "min", "argmax", "argmin", "any", "softmax", "cumulative_sum")


def special(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype[0] == "f":
        sizes = [0, np.finfo(dtype).tiny, 1e-20, 1e-6, 0.5, 1, 2.5, 3, 88.5, 104, 710, 2**31, 1e15, 1e25, np.inf]
        return np.array([*sizes, *[-float(size) for size in sizes], np.nan], dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([n for n in (0, 1, 2, 7, 8, 32, 64, -1, -3, low, low + 1, high) if low <= n <= high], dtype)


def pairs(dtype):
    return np.stack(np.meshgrid(*[special(dtype)] * 2), -1).reshape(-1, 2)


@np.errstate(all="ignore")
def results(functions, x):
    """For each function that takes `x`, what a frame gives and what the interpreter does."""
    type, kept = of.TensorType(x.dtype, x.shape), {}
    for name, function in functions.items():
        try:
            kept[name] = function, of.compile(of.trace(function, type), interpret=True)(x)[0]
        except of.OpforgeError:
            continue
    found = as_frame(of.trace(lambda x: [function(x) for function, _ in kept.values()], type), [x])
    return [(name, have, want) for (name, (_, want)), have in zip(kept.items(), found, strict=True)]


def assert_same(functions, x):
    for name, have, want in results(functions, x):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(have, want, 2e-5, 4 * np.finfo(want.dtype).tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(have, want, name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_elementwise_operators_and_reductions(dtype):
    functions = {name: lambda x, name=name: getattr(ops, name)(x, 1) for name in REDUCTIONS}
    for name in (*ELEMENTWISE, "elu") if dtype[0] == "f" else ELEMENTWISE.keys() - {"where"}:
        count = len(of.core.operator.registry[name].inputs)
        if count == 2 or (count == 1 and dtype[0] == "f"):
            functions[name] = lambda x, name=name, count=count: getattr(ops, name)(*[x[:, at] for at in range(count)])
    assert_same(functions, pairs(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts(dtype):
    # A float that no int32 holds has no defined result.
    x = special(dtype)[np.abs(special(dtype)) < 1000] if dtype[0] == "f" else special(dtype)
    assert_same({name: lambda x, name=name: ops.astype(x, name) for name in DTYPES}, x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_are_rounded_as_they_are_written(dtype):
    functions = {
        "equal squares": lambda x: ops.sqrt(x[:, 0] * x[:, 0] - x[:, 1] ** 2),
        "scaled terms": lambda x: ops.sum(ops.abs(x) * x[:, :1] * ops.abs(x), 1),
    }
    assert_same(functions, pairs(dtype))


def test_a_sum_of_negative_zeros_is_positive():
    functions = {"sum": lambda x: x.sum(1), "matmul": lambda x: x @ np.full((5, 3), 3, np.float32)}
    for name, have, want in results(functions, np.full((4, 5), -0.0, np.float32)):
        assert have.tobytes() == want.tobytes(), name


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint64"])
def test_top_k_keeps_the_order_of_ties_and_of_nan(dtype):
    x = np.random.default_rng(0).choice(special(dtype)[[0, 1, -1, -2, len(special(dtype)) // 2]], (40, 6))
    functions = {
        (k, axis, largest): lambda x, own=(k, axis), largest=largest: ops.top_k(x, *own, largest=largest)[1]
        for k, axis in ((6, 1), (3, 0))
        for largest in (True, False)
    }
    assert_same(functions | {"sort": ops.sort}, x)
