"""How tensors reach the CPU kernels: memory, `out=`, threads, and what is refused."""

import concurrent.futures

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import opforge as of


def test_the_kernel_works_on_the_tensors_own_memory_and_torchs_threads():
    seen = {}

    def reference(x):
        result = np.ones(x.shape, x.dtype)
        seen.update(source=x.ctypes.data, strides=x.strides, result=result.ctypes.data, threads=of.get_num_threads())
        return result

    op, before = of.Operator("probe", lambda x: x, reference), (torch.get_num_threads(), of.get_num_threads())
    torch.set_num_threads(3)
    try:
        for dtype in (torch.float16, torch.bfloat16):
            x = torch.ones(4, 6, dtype=dtype)[1:, ::2].T
            y = op(x)
            assert seen == {"source": x.data_ptr(), "strides": (4, 12), "result": y.data_ptr(), "threads": 3}
        of.reverse(torch.ones(1024, 1024), 0)
        assert (torch.get_num_threads(), of.get_num_threads()) == (3, before[1])
    finally:
        torch.set_num_threads(before[0])


def test_lazy_conjugates_and_negations_are_honoured():
    z = torch.randn(4, 3, dtype=torch.complex64)
    for x in (z.conj(), z.conj().imag):
        assert_close(of.reverse(x, 0), x.flip(0))
    out = torch.empty_like(z).conj()
    assert_close(of.cross(z.conj(), z, out=out), torch.linalg.cross(z.conj(), z))


def test_out_works_in_place():
    x = torch.arange(6.0).reshape(2, 3)
    assert of.reverse_sequence(x, [3, 2], out=x) is x
    assert x.tolist() == [[2, 1, 0], [4, 3, 5]]


def test_out_is_noticed_by_autograd():
    x, w = torch.ones(2, 3), torch.ones(2, 3, requires_grad=True)
    y = (x * w).sum()
    of.reverse_sequence(x, [3, 2], out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_out_is_differentiable():
    def function(a, b):
        a = a.clone()
        return of.cross(a, b, out=a)

    assert torch.autograd.gradcheck(
        function, [torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in "ab"]
    )


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_unsigned_types_that_torch_barely_supports(dtype):
    a, b = np.array([np.iinfo(dtype).max, 7, 0], dtype), np.array([3, np.iinfo(dtype).max, 5], dtype)
    for function in (of.ops.add, of.ops.multiply, of.ops.less, of.ops.greater, of.ops.maximum, of.ops.floor_divide):
        np.testing.assert_array_equal(function(torch.from_numpy(a), torch.from_numpy(b)), function(a, b), strict=True)


def test_numpy_data_takes_lengths_as_a_tensor():
    assert of.reverse_sequence(np.arange(3)[None], torch.tensor([2])).tolist() == [[1, 0, 2]]


def test_threads_may_call_at_once():
    x, lengths = torch.randn(8, 64, 256, requires_grad=True), torch.randint(65, (8,))

    def step(_):
        return torch.autograd.grad(of.reverse_sequence(x, lengths), x, x.detach())

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(step, range(16))), [step(0)] * 16)


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: of.cross(X, X.numpy()), of.DTypeError, "one array library"),
        (lambda: of.cross(X, X.to("meta")), of.ArgumentError, "a is on cpu and b is on meta"),
        (lambda: of.reverse_sequence(X, torch.ones(2, dtype=int, device="meta")), of.ArgumentError, "one device"),
        (lambda: of.reverse(X.to_sparse(), 0), of.DTypeError, "must be dense"),
        (lambda: of.reverse(X.to(torch.float8_e5m2), 0), of.DTypeError, "reverse: x: .* not supported"),
        (lambda: of.reverse_sequence(X, ["a", "b"]), of.DTypeError, "reverse_sequence: lengths"),
        (lambda: of.cross(X, X, out=torch.ones(3)), of.ShapeError, "out must be"),
        (lambda: of.cross(X, X, out=torch.ones(3).expand(2, 3)), of.ArgumentError, "overlap each other"),
        (lambda: of.cross(X, X, out=X.double().requires_grad_() + 1), of.DTypeError, "out must be"),
        (lambda: of.ops.to_dim(torch.tensor(3, device="meta")), of.TracingError, "needs the values"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()
