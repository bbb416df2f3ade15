"""The elementwise functions of generated code, against the operators' references in higher precision."""

import math

import numpy as np
import pytest

from opforge import ops
from opforge.compiler.vectors.builder import Builder, module_text
from opforge.compiler.vectors.functions import COSTS, ELEMENTWISE
from opforge.kernels.cpu.runtime import cache
from opforge.kernels.cpu.runtime.launch import kernel

pytestmark = pytest.mark.arm

COMPARISONS = "equal not_equal less less_equal greater greater_equal".split()  # noqa: SIM905
EXACT_UNARY = "negative abs sign floor ceil round relu".split()  # noqa: SIM905
EXACT_BINARY = "add subtract multiply floor_divide remainder maximum minimum".split()  # noqa: SIM905
BITWISE = [f"bitwise_{name}" for name in ("and", "or", "xor", "left_shift", "right_shift")]
LOGICAL = ["logical_and", "logical_or", "logical_xor"]
# Each takes long doubles, which are wider than float64 on x86 and on ARM's Linux.
ROUNDED = {
    **{name: getattr(np, name) for name in "exp expm1 log log1p log2 log10 sin cos tan sinh cosh tanh".split()},  # noqa: SIM905
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "erf": lambda x: np.array([math.erf(item) for item in x]),
}
FLOATS = ["float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.fixture
def kernels_required():
    """In place of the usual check: these tests launch machine code themselves, so no reference can stand in."""


def run(names, *operands, lanes=8):
    """The result of each function. A Python number is written into the code."""
    arrays = [x for x in operands if isinstance(x, np.ndarray)]
    size, dtype = len(arrays[0]), arrays[-1].dtype.name
    padded = [np.resize(x, size + -size % lanes) for x in arrays]
    builder, outputs = Builder("work", ["ptr", "int64", "int64"], set()), []

    def address(position, index, dtype):
        return builder.at(builder.load(builder.at(builder.parameters[0], position, "ptr"), "ptr"), index, dtype)

    with builder.loop(0, size, lanes) as index:
        loaded = iter(
            [builder.load(address(k, index, x.dtype.name), x.dtype.name, lanes) for k, x in enumerate(arrays)]
        )
        registers = [next(loaded) if isinstance(x, np.ndarray) else builder.number(x, dtype, lanes) for x in operands]
        for name in names:
            result = ELEMENTWISE[name](*registers)
            builder.store(address(len(arrays) + len(outputs), index, result.dtype), result)
            outputs.append(np.empty(len(padded[0]), result.dtype))
    kernel(cache.GENERATED, module_text([builder.finish()], builder.declarations)).serial((*padded, *outputs))
    return {name: output[:size] for name, output in zip(names, outputs, strict=True)}


def landmarks(dtype):
    sizes = np.array([0, 1e-30, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 2**23 + 1, 2**24, 1e30, np.finfo(dtype).max, np.inf])
    return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)


def whole_range(dtype, count=3000):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    overflows = math.log(info.max)
    sizes = np.concatenate(
        [
            np.exp(rng.uniform(math.log(info.smallest_normal) + 3, overflows, count)),
            np.exp(rng.uniform(-20, 30, count)),
            rng.uniform(0, 1, count),
            rng.uniform(0, 8, count),
            rng.uniform(0, overflows, count),
            rng.uniform(overflows - 3, overflows + 2, count // 4),
            1 + np.outer([-1, 1], np.geomspace(info.eps, 0.5, count // 8)).ravel(),
            rng.integers(1, 80000, count // 4) * (np.pi / 2),
        ]
    )
    return np.concatenate([landmarks(dtype), sizes.astype(dtype), -sizes.astype(dtype)])


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def assert_near(name, have, exact, units, operands):
    """Within `units` times epsilon, with the same NaN, infinities and signs of zero. Denormals may be 0."""
    info = np.finfo(have.dtype)
    with np.errstate(all="ignore"):
        want = exact.astype(have.dtype)
        is_near = np.abs(have - exact) <= units * info.eps * np.abs(exact) + 2 * info.smallest_normal
    is_right = np.where(np.isfinite(want), is_near, have == want) & (np.signbit(have) == np.signbit(want))
    wrong = np.flatnonzero(np.where(np.isnan(want), ~np.isnan(have), ~is_right))[:5]
    assert not len(wrong), f"{name}{[x[wrong] for x in operands]} is {have[wrong]}, not {want[wrong]}"


def test_every_function_is_tested_and_has_a_cost():
    others = ["divide", "sqrt", "pow", "atan2", "isnan", "where", "logical_not", "bitwise_invert"]
    tested = {*COMPARISONS, *EXACT_UNARY, *EXACT_BINARY, *BITWISE, *LOGICAL, *ROUNDED, *others}
    assert tested == set(ELEMENTWISE) == set(COSTS)


@pytest.mark.parametrize("lanes", [1, 3, 16])
@pytest.mark.parametrize("dtype", FLOATS)
def test_rounded_functions_over_their_whole_range(dtype, lanes):
    x = whole_range(dtype, 3000 if lanes == 16 else 200)
    for name, have in run(list(ROUNDED), x, lanes=lanes).items():
        with np.errstate(all="ignore"):
            exact = ROUNDED[name](x.astype(np.longdouble))
        # Sigmoid's error in its lower tail is that of rounding its argument.
        assert_near(name, have, exact, 3 + np.clip(-np.nan_to_num(x), 0, 800) * (name == "sigmoid"), [x])


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_are_exact_at_their_fixed_points_and_stay_in_range(dtype):
    x = whole_range(dtype)
    results = run(["exp", "cos", "cosh", "sigmoid", "sin", "tanh", "erf"], x)
    assert [results[name][0] for name in ("exp", "cos", "cosh", "sigmoid")] == [1, 1, 1, 0.5]
    assert [np.nanmax(np.abs(results[name])) for name in ("sin", "cos", "tanh", "sigmoid", "erf")] == [1] * 5
    powers = np.arange(-120, 120).astype(dtype)
    np.testing.assert_array_equal(run(["log2"], 2**powers)["log2"], powers)
    np.testing.assert_array_equal(run(["pow"], np.full_like(powers, 2), powers)["pow"], 2**powers)


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", FLOATS)
def test_pow_and_atan2(dtype, lanes):
    rng, x = np.random.default_rng(1), whole_range(dtype, 1000)
    with np.errstate(all="ignore"):
        # Exponents that spread the results over the whole range, and past it.
        spread = rng.uniform(-1.05, 1.05, len(x)) * math.log(np.finfo(dtype).max) / np.log(np.abs(x))
        others = [rng.permutation(x), spread, np.round(spread), rng.uniform(-3, 3, len(x))]
        first, second = pairs(landmarks(dtype))
        a, b = np.concatenate([first, *[x] * len(others)]), np.concatenate([second, *others]).astype(dtype)
        results, wide = run(["pow", "atan2"], a, b, lanes=lanes), (a.astype(np.longdouble), b.astype(np.longdouble))
        assert_near("pow", results["pow"], np.power(*wide), 2 + np.fmin(np.abs(b), 3000) / 100, [a, b])
        assert_near("atan2", results["atan2"], np.arctan2(*wide), 3, [a, b])


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 5, 0.5, -0.5, -1, -2, 1.7])
def test_pow_with_a_literal_exponent(exponent):
    x = whole_range("float32", 100)
    with np.errstate(all="ignore"):
        exact = np.power(x.astype(np.longdouble), np.full(len(x), np.float32(exponent), np.longdouble))
    assert_near("pow", run(["pow"], x, exponent)["pow"], exact, 2, [x])


def assert_as_references(names, *operands, lanes=8):
    for name, have in run(names, *operands, lanes=lanes).items():
        arrays = [x if isinstance(x, np.ndarray) else np.full_like(operands[0], x) for x in operands]
        with np.errstate(all="ignore"):
            want = getattr(ops, name)(*arrays)
        assert have.dtype == want.dtype, name
        if have.dtype.kind != "f" or name in ("maximum", "minimum", "relu"):  # NumPy's choice of two zeros varies.
            np.testing.assert_array_equal(have, want, name)
        else:
            assert_near(name, have, want, 0, arrays)


@pytest.mark.parametrize("lanes", [1, 5, 8])
@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_functions_of_floats(dtype, lanes):
    rng, x = np.random.default_rng(2), whole_range(dtype, 500)
    assert_as_references([*EXACT_UNARY, "sqrt", "isnan"], x, lanes=lanes)
    x = x[~(np.abs(x) < 1e-20)]  # Where a quotient is a denormal, its sign decides the floor.
    divisors = rng.uniform(-3, 3, 2000).astype(dtype)
    multiples = divisors * rng.integers(-1000, 1000, 2000).astype(dtype)
    first, second = pairs(landmarks(dtype))
    a, b = np.concatenate([first, x, multiples]), np.concatenate([second, rng.permutation(x), divisors])
    assert_as_references([*EXACT_BINARY, *COMPARISONS, "divide"], a, b, lanes=lanes)
    assert_as_references(["where"], a > 1, a, b, lanes=lanes)


@pytest.mark.parametrize("bound", [0.0, -1.5, math.nan])
def test_a_literal_bound_keeps_nan(bound):
    assert_as_references(["maximum", "minimum"], landmarks("float32"), bound)


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_functions_of_integers(dtype, lanes):
    info = np.iinfo(dtype)
    edges = [info.min, info.min + 1, info.max - 1, info.max, info.bits - 1, info.bits, info.bits + 1]
    drawn = np.random.default_rng(3).integers(info.min, info.max, 30, dtype)
    x = np.concatenate([np.array(edges, dtype), np.arange(-7, 8).astype(dtype), drawn])
    a, b = pairs(x)
    assert_as_references([*EXACT_UNARY, "bitwise_invert"], x, lanes=lanes)
    assert_as_references([*EXACT_BINARY, *COMPARISONS, *BITWISE], a, b, lanes=lanes)
    assert_as_references(["floor_divide", "remainder", "pow"], x, 3, lanes=lanes)
    truncated = np.where(np.abs(a) == 1, np.power(a, b & 1), 0)
    want = np.where(b < 0, truncated, np.power(a, np.maximum(b, 0)))
    np.testing.assert_array_equal(run(["pow"], a, b, lanes=lanes)["pow"], want)


@pytest.mark.parametrize("lanes", [1, 8])
def test_functions_of_bools(lanes):
    a, b = pairs(np.array([False, True]))
    assert_as_references([*LOGICAL, "equal", "not_equal"], a, b, lanes=lanes)
    assert_as_references(["logical_not"], a, lanes=lanes)
    assert_as_references(["where"], a, b, ~b, lanes=lanes)
