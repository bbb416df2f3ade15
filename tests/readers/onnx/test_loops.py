"""Loop, Scan and the sequences around them, beside ONNX Runtime."""

import warnings

import numpy as np
import pytest
import torch

import opforge as of
from opforge.ops.sampling import ints, values
from opforge.testing import assert_matches
from tests.readers.onnx.building import BACKENDS, assert_runs_like_onnx_runtime, load, parsed, saved

CONSTANTS = {
    "zero": ints(0),
    "one": ints(1),
    "two": ints(2),
    "last": ints(-1),
    "yes": np.array(True),
    "first": ints([0]),
}

# As tf2onnx writes Keras' masked layers: no trip count, an int32 counter compared as a float, and weights carried.
KERAS = """(float[T, B, 3] x, bool[T, B, 1] mask, float[B, 3] h0) => (h, ys) <int32 start = {0}, int32 stride = {1}> {
    shape = Shape(x)
    narrow = Cast<to=6>(shape)
    steps = Gather(narrow, zero)
    bound = Cast<to=1>(steps)
    none = Cast<to=1>(start)
    any = Less(none, bound)
    t_out, h, steps_out, r_out, ys = Loop(, any, start, h0, steps, r) <
        body = step (int64 i, bool go, int32 t, float[B, 3] h_in, int32 n, float[3, 3] w)
        => (again, next, h_out, n, w, y) {
            x_t = Gather(x, t)
            real = Gather(mask, t)
            carried = MatMul(h_in, w)
            rows = Slice(carried, first, end, first)
            total = Add(x_t, rows)
            new = Tanh(total)
            h_out = Where(real, new, h_in)
            y = Identity(h_out)
            next = Add(t, stride)
            a = Cast<to=1>(next)
            b = Cast<to=1>(n)
            again = Less(a, b)
        }>
}"""


def model_path(folder, text, opset=20, **initializers):
    return saved(folder, parsed(text, opset, **CONSTANTS, **initializers))


def operators(graph):
    return [node.op for node in graph.walk()]


def test_a_keras_loop_is_a_scan_with_a_gradient(tmp_path):
    r = values(3, 3)
    cases = [[values(steps, 2, 3), values(steps, 2, 1, dtype="bool"), values(2, 3)] for steps in (5, 1)]
    path = model_path(tmp_path, KERAS, r=r, end=ints([2**31 - 1]))
    graph = assert_runs_like_onnx_runtime(path, *cases, backends=BACKENDS)
    assert [value.shape for value in graph.outputs] == [("B", 3), ("T", "B", 3)]
    assert (operators(graph).count("scan"), operators(graph).count("loop")) == (1, 0)

    x, mask, h0 = cases[0]
    for backend in BACKENDS:
        assert_matches(of.compile(graph, backend)(x[:0], mask[:0], h0), [h0, x[:0]])

    text = KERAS.replace("=> (h, ys)", "=> (loss)").rstrip("}") + "loss = ReduceSumSquare<keepdims=0>(ys) }"
    training = of.value_and_grad(of.load(model_path(tmp_path, text, r=r, end=ints([2**31 - 1]))), wrt=["x"])
    inputs, h, loss = torch.tensor(x, requires_grad=True), torch.tensor(h0), 0
    for x_t, real in zip(inputs, torch.tensor(mask), strict=True):
        h = torch.where(real, torch.tanh(x_t + h @ torch.tensor(r)), h)
        loss = loss + h.square().sum()
    loss.backward()
    assert_matches(of.compile(training)(x, mask, h0), [loss.detach().numpy(), inputs.grad.numpy()])


def test_the_gradient_of_what_a_loop_gathers_takes_one_slice_a_step(tmp_path):
    text = """(float[2, T] x, float[2] h0) => (loss) {
        shape = Shape(x)
        size = Gather(shape, one)
        steps = Sub(size, one)
        h = Loop(steps, yes, h0) <body = step (int64 i, bool go, float[2] a) => (go, b) {
            ahead = Add(i, one)
            behind = Sub(steps, i)
            u = Gather<axis=1>(x, ahead)
            v = Gather<axis=-1>(x, behind)
            scaled = Mul(a, u)
            b = Add(scaled, v)
        }>
        loss = ReduceSum<keepdims=0>(h)
    }"""
    training = of.value_and_grad(of.load(model_path(tmp_path, text)), wrt=["x", "h0"])
    bodies = [node.attrs["body"] for node in training.walk() if node.op == "scan"]
    assert {"take", "scatter_add"}.isdisjoint(node.op for body in bodies for node in body.walk())
    for steps in (5, 1):
        arrays = values(2, steps), values(2)
        x, h0 = (torch.tensor(array, requires_grad=True) for array in arrays)
        h = h0 + 0 * x.sum()
        for i in range(steps - 1):
            h = h * x[:, i + 1] + x[:, steps - 1 - i]
        expected = [h.sum().detach(), *torch.autograd.grad(h.sum(), (x, h0))]
        for backend in BACKENDS:
            assert_matches(of.compile(training, backend)(*arrays), [y.numpy() for y in expected])


def test_a_decoder_that_stops_on_its_data_and_grows_its_carry(tmp_path):
    text = """(float[B, 1] x, int64 limit, bool start) => (all, ys) <float ceiling = {40}> {
        all, axes_out, ys = Loop(limit, start, x, second) <
            body = step (int64 i, bool go, float[B, N] so_far, int64[1] axes) => (again, longer, axes, new) {
                new = ReduceSum(so_far, axes)
                longer = Concat<axis=1>(so_far, new)
                top = ReduceMax<keepdims=0>(new)
                again = Less(top, ceiling)
            }>
    }"""
    x = np.array([[1], [3]], np.float32)
    cases = [[x, ints(limit), np.array(True)] for limit in (2, 100)]
    graph = assert_runs_like_onnx_runtime(model_path(tmp_path, text, second=ints([1])), *cases, backends=BACKENDS)
    for backend in BACKENDS:
        for limit, start in ((0, True), (-3, True), (5, False)):
            results = of.compile(graph, backend)(x, ints(limit), np.array(start))
            assert_matches(results, [x, np.zeros((0, 2, 1), np.float32)])


def test_nested_loops_read_outer_values(tmp_path):
    text = """(float[N] x, int64 n) => (y) {
        y = Loop(n, , x) <body = outer (int64 i, bool go, float[N] a) => (go, b) {
            b = Loop(i, yes, a) <body = inner (int64[1] j, bool on, float[N] c) => (on, d) {
                factor = Cast<to=1>(j)
                scaled = Mul(factor, x)
                d = Add(c, scaled)
            }>
        }>
    }"""
    assert_runs_like_onnx_runtime(
        model_path(tmp_path, text), [values(3), ints(5)], [values(2), ints(0)], backends=BACKENDS
    )


def test_a_loop_that_never_ends_loads(tmp_path):
    text = "() => (y) { y = Loop(, yes, one) <body = step (int64 i, bool go, int64 a) => (go, b) { b = Add(a, i) }> }"
    assert "loop" in operators(of.load(model_path(tmp_path, text)))


def test_nested_bodies_are_not_written_out_without_bound(tmp_path):
    body = "b8 = Identity(a8)"
    for level in reversed(range(8)):
        each = f"each (a{level + 1}) => (b{level + 1}) {{ {body} }}"
        body = f"m{level} = SequenceMap(s) <body = {each}> b{level} = SequenceAt(m{level}, zero)"
    with pytest.raises(of.ModelError, match="too many times"):
        load(tmp_path, f"(float[N] x) => (b0) {{ s = SequenceConstruct({', '.join('x' * 20)}) {body} }}", **CONSTANTS)


def exported(folder, module, **inputs):
    axes = {name: dict(enumerate("BT"[: x.ndim])) for name, x in inputs.items()}
    with warnings.catch_warnings(action="ignore"):
        options = {"dynamo": False, "input_names": list(inputs), "dynamic_axes": axes}
        torch.onnx.export(torch.jit.script(module), tuple(inputs.values()), folder / "model.onnx", **options)
    return of.load(folder / "model.onnx")


class Decoders(torch.nn.Module):
    """What scripts do with lists."""

    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(3, 3)

    def forward(self, x):
        h, outputs, history, prefixes = x[:, 0], [x[:, 0]], [x[:, 0]], []
        for t in range(x.shape[1]):
            h = torch.tanh(self.cell(h) + x[:, t])
            outputs.append(h)
            outputs.append(-h)
        for t in range(x.shape[1]):
            if bool(x[0, t, 0] > 0):
                history.append(history[-1] + torch.stack(history).mean(0))
            prefixes.append(x[:, : t + 1])
        total = x[:, :1]
        for chunk in x.split(2, 1):
            total = total + chunk.sum(1, keepdim=True) * chunk.shape[1]
        return torch.stack(outputs, 1), torch.cat(history, -1), torch.cat(prefixes, 1), total


@pytest.mark.torchscript
def test_lists_in_a_script_exported_by_pytorch(tmp_path):
    torch.manual_seed(0)
    model = Decoders().eval()
    graph = exported(tmp_path, model, x=torch.ones(2, 4, 3))
    assert graph.outputs[0].shape == ("B", "2*T + 1", 3)
    for backend in BACKENDS:
        program = of.compile(graph, backend)
        for x in (values(2, 5, 3), values(1, 1, 3)):
            assert_matches(program(x), [y.detach().numpy() for y in model(torch.tensor(x))])


class Filler(torch.nn.Module):
    """Iterating over a tensor, writing into one, a state that starts as None, and an operator exported as a loop."""

    def forward(self, x, counts):
        filled = torch.zeros_like(x)
        previous: torch.Tensor | None = None
        for t, x_t in enumerate(x.unbind(1)):
            h = x_t if previous is None else torch.tanh(previous + x_t)
            filled[:, t] = h
            previous = h
        return filled, torch.repeat_interleave(x[:, 0], counts, 0)


@pytest.mark.torchscript
def test_other_loops_of_scripts(tmp_path):
    graph = exported(tmp_path, Filler(), x=torch.ones(2, 4, 3), counts=torch.tensor([1, 2]))
    x, counts = values(3, 5, 3), ints([2, 0, 3])
    for backend in BACKENDS:
        expected = Filler()(torch.tensor(x), torch.tensor(counts))
        assert_matches(of.compile(graph, backend)(x, counts), [y.numpy() for y in expected])


class Ranges(torch.nn.Module):
    def forward(self, x):
        h = x[:, 0]
        for t in range(1, x.shape[1], 2):
            h = h * 2 + x[:, t]
        for t in range(x.shape[1] - 2, -1, -1):
            h = h * x[:, t]
        return h


@pytest.mark.torchscript
def test_a_range_with_a_start_and_a_step_is_a_scan(tmp_path):
    graph = exported(tmp_path, Ranges(), x=torch.ones(2, 4))
    assert (operators(graph).count("scan"), operators(graph).count("loop")) == (2, 0)
    for backend in BACKENDS:
        program = of.compile(graph, backend)
        for x in (values(2, 1), values(2, 4), values(2, 5)):
            assert_matches(program(x), [Ranges()(torch.tensor(x)).numpy()])


def test_sequences_at_positions_and_sizes_known_only_at_run_time(tmp_path):
    text = """(float[2, T] x, int64[K] sizes, int64 at) => (picked, joined, count, mapped, columns) {
        parts = SplitToSequence<axis=1>(x, sizes)
        picked = SequenceAt(parts, at)
        fewer = SequenceErase(parts, at)
        more = SequenceInsert(fewer, x, at)
        shorter = SequenceErase(more)
        joined = ConcatFromSequence<axis=-1>(shorter)
        count = SequenceLength(more)
        doubled = SequenceMap(more, picked) <body = each (float[2, N] part, float[2, M] other) => (float[2, L] result) {
            result = Concat<axis=1>(part, other)
        }>
        mapped = ConcatFromSequence<axis=1>(doubled)
        single = SplitToSequence<axis=1, keepdims=0>(x)
        listed = SequenceInsert(single, pair, zero)
        columns = ConcatFromSequence<axis=-1, new_axis=1>(listed)
    }"""
    cases = [[values(2, 7), ints([2, 0, 4, 1]), ints(at)] for at in (0, 2, -2)]
    graph = assert_runs_like_onnx_runtime(model_path(tmp_path, text, pair=values(2)), *cases, backends=BACKENDS)
    with pytest.raises(of.OpforgeError, match="index 4"):
        of.compile(graph)(values(2, 7), ints([2, 0, 4, 1]), ints(4))
    with pytest.raises(of.ShapeError):
        of.compile(graph)(values(2, 7), ints([2, 4]), ints(0))


def test_unequal_elements_cannot_be_stacked(tmp_path):
    text = "(float[T] x) => (y) { parts = SplitToSequence(x, two) y = ConcatFromSequence<axis=0, new_axis=1>(parts) }"
    graph = assert_runs_like_onnx_runtime(model_path(tmp_path, text), [values(6)], [values(1)])
    with pytest.raises(of.ShapeError):
        of.compile(graph)(values(5))


SCAN_BODY = """body = step (float[2] h, float[2] a, float[2] b) => (float[2] next, float[2] y, float[2] z) {
    scaled = Mul(h, a)
    next = Add(scaled, b)
    y = Identity(next)
    z = Neg(h)
}"""


@pytest.mark.parametrize("directions", ["0, 0", "1, 1", "0, 1"])
def test_scan_along_any_axis_in_any_direction(tmp_path, directions):
    text = f"""(float[2] h0, float[T, 2] xs, float[2, T] ws) => (h, ys, zs) {{
        h, ys, zs = Scan<num_scan_inputs=2, scan_input_axes=[0, -1], scan_input_directions=[{directions}],
            scan_output_axes=[1, 0], scan_output_directions=[1, 0], {SCAN_BODY}>(h0, xs, ws)
    }}"""
    assert_runs_like_onnx_runtime(
        model_path(tmp_path, text), [values(2), values(4, 2), values(2, 4, seed=1)], backends=BACKENDS
    )


def test_scan_of_opset_8_has_rows_of_their_own_lengths(tmp_path):
    text = f"""(int64[3] lengths, float[3, 2] h0, float[3, T, 2] xs, float[3, T, 2] ws) => (h, ys, zs) {{
        h, ys, zs = Scan<num_scan_inputs=2, directions=[0, 1], {SCAN_BODY}>(lengths, h0, xs, ws)
    }}"""
    assert_runs_like_onnx_runtime(
        model_path(tmp_path, text, 8), [ints([4, 1, 3]), values(3, 2), values(3, 4, 2), values(3, 4, 2, seed=1)]
    )


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = SequenceConstruct(x)", "outputs must be tensors"),
        ("s = SequenceConstruct(x) y = Neg(s)", "cannot be a sequence"),
        ("y = SequenceLength(x)", "cannot be float32"),
        ("s = SequenceConstruct(x) y = SequenceAt(s, two)", "outside a sequence of 1"),
        ("s = SequenceEmpty() y = ConcatFromSequence<axis=0>(s)", "is empty"),
        ("s = SequenceEmpty() t = SequenceInsert(s, one) y = SequenceLength(t)", "cannot take int64"),
        ("y = Loop(two, yes, x) <body = b (i, go) => (go, i) {}>", "must have 3 inputs"),
        ("y = Loop(two, yes, x) <body = b (i, go, a) => (go, i) {}>", "from float32"),
        ("y = Loop(two, yes, x) <body = b (i, go, a) => (go, s) { s = SequenceConstruct(a) }>", "tensor on one path"),
        ("y = Scan<num_scan_inputs=2, body = b (a) => (a) {}>(x)", "num_scan_inputs=2"),
    ],
)
def test_refusals_give_their_reason(tmp_path, nodes, message):
    with pytest.raises(of.ModelError, match=message):
        load(tmp_path, f"(float[N] x) => (y) {{ {nodes} }}", **CONSTANTS)


def test_slice_bounds_that_are_cut_out_of_other_data(tmp_path):
    """Keras' TimeDistributed is a loop over rows of bounds."""
    text = """(float[T, 2] x, int64[N] bounds, int64[1] at) => (y, z)
    <int64[1] next = {1}, int64[1] far = {1000000000}> {
        after = Add(at, next)
        start = Slice(bounds, at, after)
        end = Add(start, next)
        y = Slice(x, start, end, first)
        z = Slice(x, start, far, first, far)
    }"""
    assert_runs_like_onnx_runtime(
        model_path(tmp_path, text), [values(5, 2), ints([0, 3]), ints([1])], backends=BACKENDS
    )
