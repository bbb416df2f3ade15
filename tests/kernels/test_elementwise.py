"""A cell's loops reach every elementwise operator. `test_functions.py` has the accuracy of each."""

import numpy as np
import pytest

import opforge as of
from opforge.compiler.staged import memory
from opforge.kernels.cpu import layouts
from tests.kernels.every_function import NAMES, apply_all, operands


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.arm), "float64"])
def test_a_cell_takes_every_elementwise_operator(dtype):
    a, b = operands(dtype)
    y, _ = of.recurrent(lambda x, b, _: (apply_all(x, b), b), a[None], None, b, ())
    with np.errstate(all="ignore"):
        expected = apply_all(a, b)
    for name, have, want in zip(NAMES, y.reshape(len(NAMES), -1), expected.reshape(len(NAMES), -1), strict=True):
        np.testing.assert_allclose(have, want, 100 * np.finfo(dtype).eps, 1e-36, err_msg=name)


def test_the_drivers_lay_out_a_frame_as_the_loops_read_it():
    words = {name: word for name, word in vars(memory).items() if name.startswith("FRAME_")}
    for name, word in (words | memory.Place.__members__).items():
        assert getattr(layouts, name) == word
    assert memory.FRAME_PLACES + 2 * len(memory.Place) == layouts.FRAME_FETCH
