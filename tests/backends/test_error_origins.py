"""An error inside a branch or a loop names the inputs that the caller passed."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.ops.sampling import values

TYPES = of.TensorType("float32", ("T", "B")), of.TensorType("float32", ("N",)), of.TensorType("bool", ())


def failure(function, backend="native", types=TYPES, arrays=None):
    program = of.compile(of.trace(function, *types), backend)
    with pytest.raises(of.OpforgeError) as error:
        program(*arrays or (values(4, 3), values(2), np.array(True)))
    assert "%" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize("backend", ["native", "onnxruntime", "openvino"])
def test_in_nested_branches(backend):
    def function(audio, state, wide):
        return ops.cond(wide, lambda: ops.cond(wide, lambda: audio @ state, lambda: state), lambda: state)

    message = failure(function, backend)
    assert "B = 3 from axis 1 of input 'audio' and N = 2 from axis 0 of input 'state'" in message


def test_through_values_that_keep_a_size():
    def function(audio, state, wide):
        x, h = ops.transpose(audio * 2), ops.tanh(state)
        return ops.cond(wide, lambda: h @ x, lambda: h)

    assert "B = 3 from axis 1 of input 'audio' and N = 2 from axis 0 of input 'state'" in failure(function)


def test_a_size_that_depends_on_data():
    def function(audio, state, wide):
        picked = ops.astype(ops.nonzero(state + 9)[0], "float32")
        return ops.cond(wide, lambda: audio @ picked, lambda: state)

    assert "of a value computed from input 'state' and B = 3" in failure(function)


def test_in_a_branch_in_a_loop():
    def function(audio, state, wide):
        return ops.scan(lambda _, x: (None, ops.cond(wide, lambda: x @ state, lambda: ops.sum(x))[0]), None, audio)[1]

    assert "B = 3 from axis 1 of input 'audio' and N = 2 from axis 0 of input 'state'" in failure(function)


def test_in_a_while_loop():
    def function(audio, state, wide):
        return ops.while_loop(lambda h: ops.sum(h) < 99, lambda h: h + 50 + ops.sum(audio @ h), state)

    assert "B = 3 from axis 1 of input 'audio' and N = 2 from axis 0 of input 'state'" in failure(function)


def test_lengths_in_a_branch():
    def function(audio, counts, wide):
        return ops.cond(wide, lambda: ops.reverse_sequence(audio, counts, seq_axis=0, batch_axis=1), lambda: audio)

    types = TYPES[0], of.TensorType("int64", ("B",)), TYPES[2]
    assert "input 'counts'" in failure(function, types=types, arrays=(values(4, 3), [1, 5, 2], True))
