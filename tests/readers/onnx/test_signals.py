"""Fourier transforms on every backend, and the operators whose result follows from positions."""

import numpy as np
import pytest

import opforge as of
from opforge.ops.sampling import ints, values
from opforge.readers.onnx.fourier import FOURIER
from opforge.testing import check_op
from tests.readers.onnx.building import BACKENDS, assert_runs_like_onnx_runtime, load, parsed, saved


def test_the_transform_as_an_operator():
    check_op(FOURIER)


def assert_close_to_spectrum(actual, expected):
    parts = np.stack([expected.real, expected.imag], -1)[..., : actual.shape[-1]]
    assert actual.shape[:-1] == expected.shape
    np.testing.assert_allclose(actual, parts, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("declared", "lengths"), [("N", (1, 97, 3001)), (1031, (1031,))])
def test_long_and_unknown_lengths_need_no_square_matrix(tmp_path, backend, declared, lengths):
    text = f"""(float[B, {declared}, 1] x) => (half, back, cut) {{
        half = DFT<onesided=1>(x)
        back = DFT<onesided=1, inverse=1>(half, five)
        cut = DFT<inverse=1>(half, five)
    }}"""
    program = of.compile(load(tmp_path, text, five=ints(5)), backend)
    for length in lengths:
        x = values(2, length, 1)
        half = np.fft.rfft(x[..., 0].astype(np.float64))
        for actual, expected in zip(program(x), (half, np.fft.irfft(half, 5), np.fft.ifft(half, 5)), strict=True):
            assert_close_to_spectrum(actual, expected)


@pytest.mark.parametrize("signal", ["[B, T]", "[B, T, 1]"])
def test_a_mel_spectrogram(tmp_path, signal):
    text = f"""(float{signal} x) => (y, hamming, blackman) {{
        window = HannWindow(size)
        spectrum = STFT(x, step, window, size)
        power = ReduceSumSquare<axes=[-1], keepdims=0>(spectrum)
        bank = MelWeightMatrix(bands, size, rate, low, high)
        y = MatMul(power, bank)
        hamming = HammingWindow<periodic=0>(size)
        blackman = BlackmanWindow(bands)
    }}"""
    given = {"size": ints(32), "step": ints(5), "bands": ints(9), "rate": ints(8000)}
    path = saved(tmp_path, parsed(text, 17, **given, low=np.float32(20), high=np.float32(3800)))
    cases = [[values(2, length, *[1] * signal.count("1"))] for length in (32, 61)]
    graph = assert_runs_like_onnx_runtime(path, *cases, backends=BACKENDS)
    with pytest.raises(of.ShapeError, match="shorter than one frame"):
        of.compile(graph)(cases[0][0][:, :31])


def test_triangles_one_hot_vectors_and_blocks_on_every_backend(tmp_path):
    text = """(float[N, 8, H, W] x, int64[N, K] labels, int64 k) => (a, b, c, d, e, f) {
        a = Trilu(x, k)
        b = Trilu<upper=0>(labels)
        c = OneHot<axis=1>(labels, depth, off_on)
        d = DepthToSpace<blocksize=2>(x)
        e = DepthToSpace<blocksize=2, mode="CRD">(x)
        f = SpaceToDepth<blocksize=2>(e)
    }"""
    path = saved(tmp_path, parsed(text, 17, depth=ints(4), off_on=np.array([-1, 3], np.float32)))
    cases = [[values(2, 8, 3, 5), ints([[0, -1, 4], [3, -4, -5]]), ints(k)] for k in (-1, 0, 9)]
    assert_runs_like_onnx_runtime(path, *cases, backends=BACKENDS)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("DepthToSpace<blocksize=2>(x)", "3 channels"),
        ("DepthToSpace<blocksize=0>(x)", "positive"),
        ("SpaceToDepth<blocksize=2>(x)", "does not divide"),
        ("DFT<axis=-1>(x)", "last axis"),
        ("DFT(x)", "axis of size 1"),
    ],
)
def test_bad_shapes_are_refused(tmp_path, node, message):
    with pytest.raises(of.ModelError, match=message):
        load(tmp_path, f"(float[1, 3, 4, 5] x) => (y) {{ y = {node} }}", 17)


def test_a_constant_frame_has_a_phase_in_every_bin(tmp_path):
    """Vocoders divide the parts of bins that hold only rounding noise, which ONNX Runtime never makes 0 / 0."""
    text = """(float[N, 20, 1] x) => (y) {
        bins = STFT(x, step, window) real, imag = Split<axis=3, num_outputs=2>(bins) y = Div(imag, real) }"""
    graph = load(tmp_path, text, step=np.int64(5), window=np.hanning(21)[:20].astype(np.float32))
    assert not np.isnan(of.compile(graph)(values(200, 1, 1).repeat(20, 1))[0]).any()
