"""The caches of plans and types: what their keys tell apart, and how much they keep."""

import dataclasses
import gc
import tracemalloc
import weakref

import array_api_strict
import jax
import numpy as np
import pytest
import torch

import opforge as of
from opforge import ops
from opforge.core import plans
from opforge.core.dispatch import apply_into

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float


NUMBERS = [
    1,
    1.0,
    True,
    np.float32(1),
    0.0,
    -0.0,
    (2,),
    (2.0,),
    frozenset([2]),
    frozenset([2.0]),
    Options(2),
    Options(2.0),
]


def into(convert):
    return lambda op, **attrs: apply_into(op, [convert(X)], attrs, convert(X.copy()))


ROUTES = {
    "numpy": lambda op, **attrs: op(X, **attrs),
    "numpy, out": into(np.asarray),
    "torch": lambda op, **attrs: op(torch.from_numpy(X), **attrs),
    "torch, out": into(torch.from_numpy),
    "array API": lambda op, **attrs: op(array_api_strict.asarray(X), **attrs),
    "jax": lambda op, **attrs: op(jax.numpy.asarray(X), **attrs),
    "jit": lambda op, **attrs: jax.jit(lambda x: op(x, **attrs))(X),
}


def spelling(n):
    return sum(map(ord, repr(n)))


def spell():
    return of.Operator("spell", lambda x, n: x, lambda x, n: np.full_like(x, spelling(n)), inputs=("x",))


@pytest.mark.parametrize("route", ROUTES)
def test_equal_attributes_of_different_types_do_not_share_a_plan(route):
    op = spell()
    for n in NUMBERS * 2:
        assert float(ROUTES[route](op, n=n)[0, 0]) == spelling(n)


def test_equal_attributes_of_different_types_do_not_share_a_node():
    op = spell()
    program = of.compile(of.trace(lambda x: [op(x, n=n) for n in NUMBERS], of.TensorType("float32", (2, "T"))))
    assert [y[0, 0] for y in program(X)] == list(map(spelling, NUMBERS))
    with pytest.raises(of.DTypeError, match="n must be hashable"):
        op(X, n=[1])


@pytest.mark.parametrize("route", ROUTES)
def test_inference_sees_an_attribute_that_equals_an_earlier_one(route):
    def infer(x, *, n):
        if type(n) is not int:
            raise of.DTypeError("n must be an int")
        return x

    op = of.Operator("scale", infer, lambda x, n: x * n, decompose=lambda x, n: ops.multiply(x, n))
    assert float(ROUTES[route](op, n=2)[0, 1]) == 2
    with pytest.raises(of.DTypeError, match="n must be an int"):
        ROUTES[route](op, n=2.0)


tables = []


def plan_hoard(call):
    """A planner that keeps a MiB for each element of its input."""
    table = np.empty(call.inputs[0].size << 20, np.uint8)
    tables.append(weakref.ref(table))

    def run(x, out=None):
        return np.add(x, len(table) >> 20, out)

    return plans.keeping(table.nbytes, run)


def kept():
    return sum(table().nbytes for table in tables if table() is not None)


@pytest.fixture
def hoard():
    tables.clear()
    return of.Operator("hoard", lambda x: x, np.copy, check_values=lambda x: None, kernel=f"{__name__}:plan_hoard")


def test_all_caches_together_keep_a_bounded_number_of_bytes(hoard):
    programs = [of.compile(of.trace(hoard, of.TensorType("float32", ("N",)))) for _ in range(8)]
    calls = [hoard, lambda x: hoard(x.astype(">f4")), lambda x: apply_into(hoard, [x], {}, np.empty_like(x))]
    for size in range(1, 40):
        for call in (*calls, *programs):
            assert np.all(np.equal(call(np.zeros(size, np.float32)), size))
            assert kept() <= plans.MAX_PLAN_BYTES


def test_a_plan_that_fits_is_made_once(hoard):
    for _ in range(3):
        hoard(np.zeros(8, np.float32))
    assert len(tables) == 1


def test_large_attributes_count_too():
    op = of.Operator("tagged", lambda x, tag: x, lambda x, tag: x.copy())
    tracemalloc.start()
    try:
        for number in range(200):
            op(X, tag=bytes([number]) * (1 << 20))
        assert tracemalloc.get_traced_memory()[0] < 1.1 * plans.MAX_PLAN_BYTES
    finally:
        tracemalloc.stop()


def test_the_steps_that_a_program_binds_to_sizes_count_too(monkeypatch):
    def chain(x):
        for _ in range(200):
            x = ops.pad(x, [(1, 0)])
        return x

    monkeypatch.setattr(plans, "MAX_PLAN_BYTES", 1 << 20)
    program = of.compile(of.trace(chain, of.TensorType("float32", ("N",))))
    # A first call imports the compilers.
    program(np.ones(50, np.float32))
    tracemalloc.start()
    try:
        for size in range(50):
            assert program(np.ones(size, np.float32))[0].sum() == size
        # This empties Python's lists of free tuples, which would count as ours.
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 2 * plans.MAX_PLAN_BYTES
    finally:
        tracemalloc.stop()
