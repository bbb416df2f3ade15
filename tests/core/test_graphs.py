"""Tracing, passes and the native program."""

import sys
import tracemalloc

import numpy as np
import pytest

import opforge as of
from opforge import TensorType, ops
from opforge.ops.sampling import values
from opforge.testing import assert_matches

BATCH, LENGTHS = TensorType("float32", ("B", "T", 3)), TensorType("int64", ("B",))


def shape_of(function, *shapes):
    return of.trace(function, *[TensorType("float32", shape) for shape in shapes]).outputs[0].shape


def operators(graph):
    return [node.op for node in graph.nodes]


def loss(x, lengths, w):
    flipped = of.reverse_sequence(x, lengths)
    real = ops.arange(x.shape[1])[None, :, None] < lengths[:, None, None]
    turned = of.cross(flipped, of.reverse(x, 1)) @ w
    return ops.sum(of.reshape(ops.where(real, ops.tanh(turned), 0), (-1, 2)) ** 2)


@pytest.mark.parametrize(("rows", "steps"), [(1, 1), (3, 5), (7, 2), (0, 4), (2, 0)])
def test_traced_differentiated_and_decomposed_forms_agree(rows, steps):
    import torch

    graph = of.trace(loss, BATCH, LENGTHS, TensorType("float32", (3, 4)))
    gradient = of.value_and_grad(graph, wrt=["x", "w"])
    primitive = of.decompose(gradient)
    assert not {"reverse", "reverse_sequence", "cross"} & set(operators(primitive))
    assert [value.shape for value in gradient.outputs] == [(), ("B", "T", 3), (3, 4)]
    inputs = values(rows, steps, 3), np.arange(rows) * 2 % (steps + 1), values(3, 4)

    x, w = (torch.tensor(array, requires_grad=True) for array in inputs[::2])
    rows_of = [torch.linalg.cross(row[:n].flip(0), row.flip(0)[:n]) for row, n in zip(x, inputs[1], strict=True)]
    total = sum(((row @ w).tanh() ** 2).sum() for row in rows_of) + 0 * (x.sum() + w.sum())
    expected = [t.detach().numpy() for t in (total, *torch.autograd.grad(total, [x, w]))]
    assert_matches(of.compile(graph)(*inputs), expected[:1])
    assert_matches(of.compile(gradient)(*inputs), expected)
    assert_matches(of.compile(primitive)(*inputs), expected)


def test_dims_simplify():
    assert shape_of(lambda x: of.reshape(x, (0, 0, -1)), ("a", "b", 2, 3)) == ("a", "b", 6)
    assert str(shape_of(lambda x: of.reshape(x, (-1, 8)), ("B", "T", 8))) == "(B*T, 8)"
    assert shape_of(lambda x: x[1:] - x[:-1], ("T",)) == shape_of(lambda x: x[1:], ("T",))
    assert shape_of(lambda x: of.reshape(x, ops.shape_of(x)[::-1]), ("B", 4)) == (4, "B")


def test_unknown_sizes_and_ranks():
    assert shape_of(lambda x: of.reverse(x, 5), None) is None
    first, second = TensorType("bool", (None, None)).shape
    assert first != second
    unranked = TensorType("float32", None)
    with pytest.raises(of.ShapeError, match="different axes"):
        of.trace(lambda x, n: of.reverse_sequence(x, n, seq_axis=0), unranked, LENGTHS)
    with pytest.raises(of.ShapeError, match="lengths must have rank 1"):
        of.trace(of.reverse_sequence, unranked, TensorType("int64", (2, 2)))
    graph = of.trace(of.reshape, unranked, TensorType("int64", (3,)))
    assert len(graph.outputs[0].shape) == 3
    assert of.compile(graph)(values(2, 6), [0, -1, 2])[0].shape == (2, 3, 2)


def test_sizes_that_depend_on_data():
    def function(x, n):
        y = of.reshape(x, (n, 0, -1))
        return ops.sum(of.reverse(y, 0) * ops.arange(y.shape[0], dtype="float32")[:, None, None])

    graph = of.value_and_grad(of.trace(function, BATCH, TensorType("int32", ())), wrt="x")
    for form in (graph, of.decompose(graph)):
        assert of.compile(form)(values(2, 1, 3), 3)[1].ravel().tolist() == [2, 2, 1, 1, 0, 0]


def test_a_symbolic_size_stays_a_size_at_zero():
    graph = of.trace(lambda x: of.reshape(x, (3, x.shape[1], x.shape[0])), BATCH)
    assert of.compile(graph)(values(2, 0, 3))[0].shape == (3, 0, 2)


def test_default_cross_axis_is_settled_at_run_time():
    graph = of.trace(lambda a, b: ops.sum(of.cross(a, b, axis=None) ** 3), *[TensorType("float32", ("B", 2, 3))] * 2)
    gradient = of.value_and_grad(graph, wrt=["a", "b"])
    for rows, axis in ((3, 0), (2, 2), (0, 2)):
        a, b = values(rows, 2, 3), values(rows, 2, 3, seed=1)
        value, pullback = of.vjp(lambda a, b, axis=axis: ops.sum(of.cross(a, b, axis=axis) ** 3), a, b)
        for form in (gradient, of.decompose(gradient)):
            assert_matches(of.compile(form)(a, b), (value, *pullback(1.0)))


def test_symbolic_broadcasting_is_real_broadcasting():
    graph = of.trace(lambda a, b: ops.sum(a * b), TensorType("float32", ("M",)), TensorType("float32", ("N",)))
    program = of.compile(of.value_and_grad(graph, wrt=["a", "b"]))
    assert [x.tolist() for x in program([2], [1, 2, 3])] == [12, [6], [2, 2, 2]]
    assert [x.tolist() for x in program([2, 3], [1, 2])] == [8, [1, 2], [2, 3]]
    with pytest.raises(of.ShapeError, match=r"do not broadcast.*M = 2 from axis 0 of input 'a'"):
        program([1, 2], [1, 2, 3])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1],
        lambda x: x[-1, ::-1, None, 1:3],
        lambda x: x[..., None, -2],
        lambda x: x[None, :, 0, ...],
        lambda x: x[:, [2, 0]],
        lambda x: (2 - x) * x / 3 + x**2 - abs(-x) // 1 % 2,
        lambda x: ((x > 0) & (x <= 1) | ~(x != x)) ^ (x >= 0.5),
        lambda x: np.ones((2, 3), np.float32) @ x + np.float64(1),
        lambda x: (x * (x > 0)).sum(axis=1).T.reshape(-1) / x.shape[0],
    ],
)
def test_python_syntax_means_what_it_does_in_numpy(function):
    x = values(2, 3, 4)
    assert_matches(of.compile(of.trace(function, TensorType("float32", ("B", "T", 4))))(x)[0], function(x))


@pytest.mark.parametrize("misuse", [lambda x: x if x.sum() > 0 else -x, np.asarray, lambda x: float(x.sum())])
def test_traced_values_are_not_data(misuse):
    with pytest.raises(of.TracingError):
        of.trace(misuse, BATCH)


def test_listing():
    graph = of.trace(lambda x, n: (of.reverse_sequence(x, n) * 2, x), BATCH, TensorType("int32", (4,)))
    assert str(graph).splitlines() == [
        "graph(x: float32[B, T, 3], n: int32[4]):",
        "  require B - 4 == 0",
        "  %1: float32[4, T, 3] = reverse_sequence(x, n, seq_axis=1, batch_axis=0)",
        "  output_0: float32[4, T, 3] = multiply(%1, 2.0)",
        "  output_1: float32[B, T, 3] = identity(x)",
        "  return output_0, output_1",
    ]


@pytest.mark.parametrize(
    ("inputs", "error", "match"),
    [
        ((values(2, 4, 3), [1, 2, 3]), of.ShapeError, "input 'lengths' .* B = 2 from axis 0 of input 'x'"),
        ((values(2, 4, 2), [1, 2]), of.ShapeError, r"input 'x' must be float32\[B, T, 3\], got shape \[2, 4, 2\]"),
        ((values(2, 4), [1, 2]), of.ShapeError, "input 'x'"),
        ((values(2, 4, 3, dtype="float64"), [1, 2]), of.DTypeError, "input 'x' .* float64"),
        ((values(2, 4, 3), [1.5, 2]), of.DTypeError, "input 'lengths'"),
        ((values(2, 4, 3), [1, 5]), of.LengthError, "'lengths'.*row 1"),
        ((values(2, 4, 3),), of.ArgumentError, "takes 2 inputs"),
    ],
)
@pytest.mark.parametrize("form", ["plain", "cancelled", "dead", "decomposed"])
def test_inputs_are_checked_whatever_the_passes_remove(form, inputs, error, match):
    def function(x, lengths):
        once = of.reverse_sequence(x, lengths)
        return {"cancelled": of.reverse_sequence(once, lengths), "dead": x}.get(form, once)

    graph = of.trace(function, BATCH, LENGTHS)
    with pytest.raises(error, match=match):
        of.compile(of.decompose(graph) if form == "decomposed" else graph)(*inputs)


def test_run_by_name():
    program = of.compile(of.trace(lambda a, b: (b - a, a), *[TensorType("int64", ())] * 2))
    assert list(program.run({"b": 5, "a": 2}).items()) == [("output_0", 3), ("output_1", 2)]
    with pytest.raises(of.ArgumentError, match=r"missing \['b'\], unknown \['c'\]"):
        program.run({"a": 1, "c": 2})


def test_compiling_simplifies():
    def function(x, lengths):
        ops.exp(x)
        x = of.reverse_sequence(of.reverse_sequence(of.reverse(of.reverse(x, 1), -2), lengths), lengths)
        x = of.reshape(of.reshape(x, (-1, 3)), (-1,))
        return ops.tanh(x) * ops.tanh(x)

    program = of.compile(of.trace(function, BATCH, LENGTHS))
    assert operators(program.graph) == ["bound_lengths", "reshape", "tanh", "multiply"]


def test_results_belong_to_the_caller():
    table = np.arange(3.0)

    def function(x):
        y = x + 1
        return x, of.reshape(x, (1, -1)), table, y, y, y[::-1], ops.broadcast_to(y[0], (2,))

    program, x = of.compile(of.trace(function, TensorType("float64", (3,)))), np.ones(3)
    expected = [np.array(result) for result in function(x)]
    table += 1
    results = program(x)
    for result, want in zip(results, expected, strict=True):
        assert_matches(result, want)
        result[...] = -1
    assert_matches(program(x), expected)


def chain(x, steps):
    for _ in range(steps):
        x = ops.tanh(x) + 1
    return x


def test_intermediates_are_freed():
    program, x = of.compile(of.trace(lambda x: chain(x, 20), TensorType("float32", ("N",)))), values(250_000)
    tracemalloc.start()
    program(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.5 * x.nbytes


def test_graphs_deeper_than_the_recursion_limit():
    steps = 2 * sys.getrecursionlimit()
    graph = of.trace(lambda x: chain(x, steps), TensorType("float64", ()))
    assert_matches(of.compile(of.decompose(of.value_and_grad(graph, wrt="x")))(0.5)[0], chain(np.array(0.5), steps))


def test_decomposition_indexes_with_integers_past_2_to_the_24():
    steps = 2**24 + 5
    x = np.arange(steps, dtype=np.int32)[None]
    graph = of.decompose(of.trace(of.reverse_sequence, TensorType("int32", ("B", "T")), LENGTHS))
    assert of.compile(graph)(x, [steps - 1])[0][0, [0, 1, -2, -1]].tolist() == [steps - 2, steps - 3, 0, steps - 1]
