"""Fourier transforms, their windows and the mel filter bank."""

import math
from collections.abc import Sequence

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dims import Size
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, check_axis, known_shape, require_rank
from opforge.readers.nodes import traced
from opforge.readers.onnx.fourier import fourier
from opforge.readers.onnx.site import Converter, Site, as_scalar, fixed_ints, sizes
from opforge.readers.onnx.tensors import element_type


def _size(what: str, tensor: Value, least: int = 1) -> Size:
    (size,) = sizes(what, as_scalar(tensor))
    require_at_least(size, least, lambda: f"{what} must be at least {least}, got {size}")
    return size


def _dft(site: Site, x: Value, length_input: Value | None, axis_input: Value | None = None) -> Tensor:
    shape = known_shape("the input", x)
    (axis,) = [site.attrs.get("axis", -2)] if axis_input is None else fixed_ints("axis", as_scalar(axis_input))
    axis = check_axis("axis", axis, len(shape))
    if axis == len(shape) - 1:
        raise ModelError("the last axis holds the real and imaginary parts, so it cannot be transformed")
    inverse, onesided = site.attrs.choice("inverse", 0, 1), site.attrs.choice("onesided", 0, 1)
    length = 2 * (shape[axis] - 1) if inverse and onesided else shape[axis]
    length = length if length_input is None else _size("dft_length", length_input)
    signal = _fitted(ops.moveaxis(x, axis, -2), length // 2 + 1 if inverse and onesided else length)
    if not inverse:
        return ops.moveaxis(fourier(signal, onesided=bool(onesided)), -2, axis)
    if onesided:
        # A real signal's spectrum continues with the conjugates of its first half, backwards.
        places = ops.arange(length, like=traced())
        signal = ops.gather(signal, ops.minimum(places, length - places), -2)
        signal = ops.where(ops.expand_dims(places > length // 2, 1), _conjugate(signal), signal)
    result = fourier(signal, inverse=True)
    return ops.moveaxis(ops.slice(result, 0, 1, axis=-1) if onesided else result, -2, axis)


def _conjugate(x: Tensor) -> Tensor:
    return x if x.shape[-1] == 1 else x * np.array([1, -1], x.dtype)


def _fitted(x: Tensor, length: Size) -> Tensor:
    """Cut, or padded with zeros, along the axis before the last."""
    *rest, size, parts = x.shape
    if size == length:
        return x
    missing = dims.maximum(length - size, 0)
    longer = x if missing == 0 else ops.pad(x, [(0, 0)] * len(rest) + [(0, missing), (0, 0)])
    return ops.reshape(ops.slice(longer, 0, length, axis=-2), (*rest, length, parts), allowzero=True)


def _stft(site: Site, signal: Value, step_input: Value, window: Value | None, length_input: Value | None) -> Tensor:
    # PyTorch leaves out the last axis of a real signal, which ONNX Runtime accepts.
    signal = ops.expand_dims(signal, 2) if signal.ndim == 2 else signal
    total, step = require_rank("signal", signal.type, 3)[1], _size("frame_step", step_input)
    length = total if length_input is None else _size("frame_length", length_input)
    if window is not None:
        (width,) = require_rank("window", window.type, 1)
        wanted = width if length_input is None else length
        length = require_equal(width, wanted, lambda: f"window has {width} entries, but frame_length is {wanted}")
    require_at_least(total, length, lambda: f"the signal is shorter than one frame of {length}")
    starts = ops.arange((total - length) // step + 1, like=traced()) * step
    frames = ops.gather(signal, ops.expand_dims(starts, 1) + ops.arange(length, like=traced()), 1)
    frames = frames if window is None else frames * ops.expand_dims(window, 1)
    return fourier(frames, onesided=bool(site.attrs.choice("onesided", 1, 0)))


def _cosine_window(site: Site, size_input: Value, coefficients: Sequence[float]) -> Tensor:
    dtype, size = element_type("the window", site.attrs["output_datatype"]), _size("size", size_input, 0)
    period = size if site.attrs.choice("periodic", 1, 0) else size - 1
    wide = "float64" if dtype == np.float64 else "float32"
    angles = ops.astype(ops.arange(size, like=traced()), wide) * math.tau / period
    constant, *others = coefficients
    return ops.astype(sum((c * ops.cos(angles * k) for k, c in enumerate(others, 1)), constant), dtype)


def _hamming(site: Site, size: Value) -> Tensor:
    return _cosine_window(site, size, (site.attrs.get("alpha", 25 / 46), -site.attrs.get("beta", 21 / 46)))


def _mel_weights(site: Site, bands_input: Value, length_input: Value, *frequencies: Value) -> Tensor:
    """Triangles between whole bins. As in ONNX's reference and runtime, the last ends short of the upper edge."""
    bands, length = _size("num_mel_bins", bands_input, 0), _size("dft_length", length_input, 0)
    rate, *edges = (ops.astype(as_scalar(x), "float64") for x in frequencies)
    low, high = (ops.log(1 + edge / 700) for edge in edges)
    pitches = ops.astype(ops.arange(bands + 2, like=traced()), "float64") * ((high - low) / (bands + 2)) + low
    corners = ops.floor((ops.exp(pitches) - 1) * 700 * (length + 1) / rate)
    left, peak, right = (ops.gather(corners, ops.arange(bands, like=traced()) + shift) for shift in range(3))
    bins = ops.expand_dims(ops.astype(ops.arange(length // 2 + 1, like=traced()), "float64"), 1)
    sides = ops.where(
        bins < peak, (bins - left) / ops.maximum(peak - left, 1), (right - bins) / ops.maximum(right - peak, 1)
    )
    weights = ops.where(bins == peak, 1, ops.maximum(sides, 0))
    return ops.astype(weights, element_type("the matrix", site.attrs["output_datatype"]))


CONVERTERS: dict[str, Converter] = {
    "BlackmanWindow": lambda site, size: _cosine_window(site, size, (0.42, -0.5, 0.08)),
    "DFT": _dft,
    "HammingWindow": _hamming,
    "HannWindow": lambda site, size: _cosine_window(site, size, (0.5, -0.5)),
    "MelWeightMatrix": _mel_weights,
    "STFT": _stft,
}
