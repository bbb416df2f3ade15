"""Arrays as people hold them, `out=`, and bad arguments."""

import collections

import numpy as np
import pytest

import opforge as of
from opforge.core import dtypes
from opforge.ops.recurrent.cells import LSTM_CELL
from opforge.ops.recurrent.samples import random_operands
from opforge.ops.sampling import strided, values
from opforge.testing import assert_matches

X, LENGTHS = values(3, 4, 3, dtype="float64"), np.array([4, 0, 2])
WEIGHTS = random_operands(LSTM_CELL, [4, 0, 2], dtype="float64")[2:]
CALLS = {
    "reverse": lambda hold: of.reverse(hold(X), (0, 2)),
    "reverse_sequence": lambda hold: of.reverse_sequence(hold(X), hold(LENGTHS)),
    "cross": lambda hold: of.cross(hold(X), hold(X[::-1].copy())),
    "reshape": lambda hold: of.reshape(hold(X), hold(np.array([0, -1]))),
    "lstm": lambda hold: of.lstm(hold(X), hold(LENGTHS), *map(hold, WEIGHTS)),
}


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def record_field(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("holder", ["fortran", "strided", "unaligned", "field", "big-endian", "mapped", "lists"])
def test_same_result_as_a_clean_array(call, holder, tmp_path):
    def mapped(x):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, x)
        return np.load(path, mmap_mode="r")

    hold = {
        "fortran": np.asfortranarray,
        "strided": strided,
        "unaligned": unaligned,
        "field": record_field,
        "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
        "mapped": mapped,
        "lists": np.ndarray.tolist,
    }[holder]
    assert_matches(CALLS[call](hold), CALLS[call](lambda x: x), exact=True)


def test_zero_strides():
    x = np.broadcast_to(X[:1, :, :1], (3, 4, 3))
    assert_matches(of.reverse_sequence(x, np.broadcast_to(3, 3)), of.reverse_sequence(x.copy(), [3, 3, 3]), exact=True)
    assert_matches(of.cross(x, X), np.cross(x, X), exact=True)
    assert of.reverse(x, 1).flags.c_contiguous


def test_reshape_is_a_view_where_it_can_be():
    assert np.shares_memory(of.reshape(X, (0, -1)), X)
    assert of.reshape(X, [np.int32(2), np.array(-1), np.array([3])]).shape == (2, 6, 3)


@pytest.mark.parametrize("shift", [-5, 1, 12])
def test_overlapping_out(shift):
    memory = np.arange(100.0)
    x, out = (memory[start : start + 36].reshape(3, 4, 3) for start in (20, 20 + shift))
    expected = of.reverse_sequence(x, LENGTHS)
    assert_matches(of.reverse_sequence(x, LENGTHS, out=out), expected)
    expected = of.cross(X, x)
    assert_matches(of.cross(X, x, out=out), expected)


def test_out_that_is_an_input():
    a, b = X.copy(), X[::-1].copy()
    assert_matches(of.cross(a, b, out=a), np.cross(X, b))
    x = np.array([[3, 2, 1], [2, 9, 8], [1, 7, 6]])
    assert of.reverse_sequence(x, x[:, 0], out=x).tolist() == [[1, 2, 3], [9, 2, 8], [1, 7, 6]]


@pytest.mark.parametrize(
    ("out", "error", "match"),
    [
        (np.zeros((3, 4, 2)), of.ShapeError, "out must be float64"),
        (np.zeros((3, 4, 3), np.float32), of.DTypeError, "out must be float64"),
        (strided(X), of.ArgumentError, "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(12), (3, 4, 3), (0, 24, 8)), of.ArgumentError, "overlap"),
        (X.tolist(), of.DTypeError, "out must be an array"),
    ],
)
def test_bad_out(out, error, match):
    with pytest.raises(error, match=f"reverse_sequence: .*{match}"):
        of.reverse_sequence(X, LENGTHS, out=out)


@pytest.mark.parametrize("rows", [3, 100])
@pytest.mark.parametrize("bad", [5, -1, 2**32 + 2, 2**70, np.uint64(2**63 + 2)])
def test_bad_length_names_its_row_and_writes_nothing(rows, bad):
    x = values(rows, 4)
    lengths = [2] * (rows - 1) + [bad]
    with pytest.raises(of.LengthError, match=f"is {bad}, .*row {rows - 1}"):
        of.reverse_sequence(x, np.array(lengths, np.uint64) if isinstance(bad, np.uint64) else lengths, out=x)
    assert_matches(x, values(rows, 4), exact=True)


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: of.reverse(X, 1.0), of.DTypeError, "reverse: axis must be an integer, got 1.0"),
        (lambda: of.reverse(X, True), of.DTypeError, "axis must be an integer"),
        (lambda: of.reverse(np.array(["a"]), 0), of.DTypeError, "reverse: x: dtype '<U1' is not supported"),
        (lambda: of.reverse(None, 0), of.DTypeError, "reverse: x"),
        (lambda: of.reverse([[1], [1, 2]], 0), of.ShapeError, "reverse: x: nested sequences must be rectangular"),
        (lambda: of.reverse_sequence(X, [True, False, True]), of.DTypeError, "lengths must be an integer"),
        (lambda: of.reverse_sequence(X, [1.0, 2, 3]), of.DTypeError, "lengths must be an integer"),
        (lambda: of.reshape(X, (2.0, -1)), of.DTypeError, "reshape: each entry of shape"),
        (lambda: of.gru(X, None, None, X), of.DTypeError, "gru: w_ih must be an array"),
    ],
)
def test_bad_arguments(call, error, match):
    with pytest.raises(error, match=match):
        call()


MASKED = np.ma.masked_array([1, -999, 3], [0, 1, 0])


class Variable:
    """As netCDF's is."""

    def __array__(self, dtype=None, copy=None):
        return MASKED


@pytest.mark.parametrize(
    "x",
    [
        MASKED,
        [MASKED, MASKED],
        ([[1, 2, 3]], [MASKED]),
        collections.deque([MASKED.data, MASKED]),
        list(MASKED),
        [True, np.ma.masked_array(True, True)],
        Variable(),
        [Variable()],
    ],
)
def test_a_mask_is_never_dropped(x):
    program = of.compile(of.trace(lambda x: x + 1, of.TensorType("int64", None)))
    for call in (lambda x: of.reverse(x, 0), lambda x: of.ops.add(1, x), program):
        with pytest.raises(of.DTypeError, match="would lose its mask"):
            call(x)


def test_a_list_that_holds_itself():
    x = []
    x += [x, x]
    with pytest.raises(of.ShapeError, match="nested"):
        of.reverse(x, 0)


@pytest.mark.parametrize("dtype", dtypes.HALF)
def test_half_precision_cross_is_rounded_once(dtype):
    a, b = values(500, 3, dtype=dtype), values(500, 3, dtype=dtype, seed=1)
    expected = np.cross(a.astype(np.float32), b.astype(np.float32)).astype(a.dtype)
    assert_matches(of.cross(a, b), expected, exact=True)
    assert of.cross(np.float16([300, 300, 300]), np.float16([300, 301, 300])).tolist() == [-300, 0, 300]


def test_cross_wraps_integers_and_cancels_exactly():
    a, b = np.random.default_rng(0).integers(-(2**62), 2**62, (2, 50, 3))
    for dtype in dtypes.INTEGER:
        assert_matches(of.cross(a.astype(dtype), b.astype(dtype)), np.cross(a.astype(dtype), b.astype(dtype)))
    assert not of.cross(values(99, 3), values(99, 3)).any()
