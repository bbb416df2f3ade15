"""The discrete Fourier transform, on real tensors whose last axis holds the real and imaginary parts."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require_at_least
from opforge.core.dims import Size
from opforge.core.dispatch import apply
from opforge.core.errors import ShapeError
from opforge.core.kinds import dtype_of
from opforge.core.operator import Operator, Sample
from opforge.core.types import Array, Tensor, TensorType
from opforge.ops.operands import scalar, widened
from opforge.ops.sampling import strided, values

# Up to this length the decomposition is a product with the transform's whole matrix.
_LONGEST_DIRECT = 1024
# Vocoders take the phase of each bin of a short, real frame as `atan(imag / real)`. ONNX Runtime leaves rounding noise
# where an FFT may give exactly 0, so up to this length such a bin gets the noise of that product in float64.
_LONGEST_SHORT = 64


def fourier(x: Tensor, *, inverse: bool = False, onesided: bool = False) -> Tensor:
    """The transform of `x`, [..., N, 1] if it is real or else [..., N, 2], as [..., N, 2].

    `onesided` keeps the first `N // 2 + 1` frequencies. `inverse` turns the other way and divides by N.
    """
    return apply(FOURIER, (x,), {"inverse": bool(inverse), "onesided": bool(onesided)})


def _infer(x: TensorType, *, inverse: bool, onesided: bool) -> TensorType:
    dtypes.require_dtype("x", x.dtype, dtypes.FLOAT)
    if x.shape is None:
        return x
    if len(x.shape) < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError("the signal must end in an axis of size 1, or of size 2 if it is complex")
    *rest, length, _ = x.shape
    require_at_least(length, 1, lambda: "the signal cannot be empty")
    return TensorType(x.dtype, (*rest, length // 2 + 1 if onesided else length, 2))


def _reference(x: Array, *, inverse: bool, onesided: bool) -> Array:
    wide = np.ascontiguousarray(widened(x))
    if onesided and x.shape[-1] == 1 and not inverse:
        spectrum = np.fft.rfft(wide[..., 0])
        if x.shape[-2] <= _LONGEST_SHORT and not spectrum.all():
            direct = _decompose(x.astype(np.float64), inverse=False, onesided=True)
            spectrum = np.where(spectrum == 0, direct[..., 0] + 1j * direct[..., 1], spectrum)
    else:
        signal = wide if x.shape[-1] == 1 else wide.view(np.result_type(wide, 1j))
        spectrum = (np.fft.ifft if inverse else np.fft.fft)(signal[..., 0])
        spectrum = spectrum[..., : x.shape[-2] // 2 + 1] if onesided else spectrum
    return np.stack([spectrum.real, spectrum.imag], -1, dtype=x.dtype, casting="unsafe")


class _Complex(NamedTuple):
    """Runtimes have no complex arithmetic. `imag` is None for a real tensor."""

    real: Tensor
    imag: Tensor

    def each(self, function: Callable[[Tensor], Tensor]) -> "_Complex":
        return _Complex(function(self.real), None if self.imag is None else function(self.imag))

    def conjugate(self) -> "_Complex":
        return self if self.imag is None else _Complex(self.real, -self.imag)

    def times(self, other: "_Complex", product: Callable[[Tensor, Tensor], Tensor] | None = None) -> "_Complex":
        product = product or ops.multiply
        real, imag = product(self.real, other.real), product(self.real, other.imag)
        if self.imag is None:
            return _Complex(real, imag)
        return _Complex(real - product(self.imag, other.imag), imag + product(self.imag, other.real))


def _roots(powers: Tensor, order: Size, like: Tensor) -> _Complex:
    """`exp(-2 pi i powers / order)`. Whole turns are removed among integers, where that is exact."""
    dtype = dtype_of(like)
    angles = ops.astype(ops.remainder(powers, order), dtype) / scalar("fourier", order, dtype, like) * -math.tau
    return _Complex(ops.cos(angles), ops.sin(angles))


def _matrix(rows: Size, columns: Size, order: Size, like: Tensor) -> _Complex:
    return _roots(ops.expand_dims(ops.arange(rows, like=like), 1) * ops.arange(columns, like=like), order, like)


def _by_convolution(x: _Complex, bins: Size) -> _Complex:
    """Bluestein's algorithm, for a length that is large or not known yet.

    The circular convolution has length `side**2`, so that its transforms are products of square matrices.
    """
    like = x.real
    length = like.shape[-1]
    side: Size
    if isinstance(length, int):
        side = math.isqrt(2 * length) + 1
    else:
        side = ops.to_dim(ops.astype(ops.sqrt(scalar("fourier", 2 * length, np.dtype(np.float32), like)), "int64") + 1)
    total = side * side
    matrix, twiddles = _matrix(side, side, side, like), _matrix(side, side, total, like)

    def chirp(n: Tensor) -> _Complex:
        # n * n in two parts, which OpenVINO's 32 bits hold for lengths up to 2**19.
        return _roots(ops.remainder(n * (n // 1024), 2 * length) * 1024 + n * (n % 1024), 2 * length, like)

    def transformed(v: _Complex) -> _Complex:
        square = v.each(lambda part: ops.reshape(part, (*part.shape[:-1], side, side), allowzero=True))
        return matrix.times(square, ops.matmul).times(twiddles).times(matrix, ops.matmul)

    places, widths = ops.arange(total, like=like), [(0, 0)] * (like.ndim - 1) + [(0, dims.maximum(total - length, 0))]
    signal = x.times(chirp(ops.arange(length, like=like))).each(lambda part: ops.pad(part, widths))
    kernel = chirp(ops.minimum(places, ops.subtract(total, places))).conjugate()
    product = transformed(signal).times(transformed(kernel).each(lambda part: ops.divide(part, total)))
    back = matrix.conjugate().times(
        product.times(matrix.conjugate(), ops.matmul).times(twiddles.conjugate()), ops.matmul
    )
    first = ops.arange(bins, like=like)
    flat = back.each(lambda part: ops.reshape(part, (*like.shape[:-1], total), allowzero=True))
    return flat.each(lambda part: ops.gather(part, first, -1)).times(chirp(first))


def _decompose(x: Tensor, *, inverse: bool, onesided: bool) -> Tensor:
    if x.shape is None:
        return NotImplemented
    dtype, length = dtype_of(x), x.shape[-2]
    real, *imag = ops.unstack(ops.astype(x, "float32") if dtypes.is_half(dtype) else x, -1)
    signal, bins = _Complex(real, imag[0] if imag else None), length // 2 + 1 if onesided else length
    signal = signal.conjugate() if inverse else signal
    if isinstance(length, int) and length <= _LONGEST_DIRECT:
        spectrum = signal.times(_matrix(length, bins, length, real), ops.matmul)
    else:
        spectrum = _by_convolution(signal, bins)
    if inverse:
        spectrum = spectrum.conjugate().each(lambda part: ops.divide(part, length))
    return ops.astype(ops.stack(list(spectrum), -1), dtype)


def _samples() -> Iterator[Sample]:
    yield Sample(values(3, 8, 1), onesided=True)
    yield Sample(strided(values(2, 7, 2)))
    yield Sample(values(2, 6, 2), inverse=True)
    yield Sample(values(2, 70, 1), onesided=True)
    yield Sample(values(1, 1), inverse=True)
    yield Sample(values(0, 4, 2))
    yield Sample(values(0, 1), error=ShapeError, match="cannot be empty")
    yield Sample(values(4, 3), error=ShapeError, match="axis of size 1")


FOURIER = Operator(
    "fourier", _infer, _reference, inputs=("x",), decompose=_decompose, samples=_samples, function=fourier
)
