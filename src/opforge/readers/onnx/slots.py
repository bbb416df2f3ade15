"""A fixed number of slots for the first or last steps of a call, from which a speculative decoder rolls back."""

from opforge import ops
from opforge.core import dims
from opforge.core.conditions import require_equal
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, known_shape, replace_axis
from opforge.ops.reshape import with_shape

# The numbers of slots that ONNX Runtime allows.
SLOTS = range(9)


def newest_slot(past: Value | None, window: int) -> Value | None:
    """The state to start from. With a window, states have a first axis of slots."""
    if past is None or not window:
        return past
    shape = known_shape("past_state", past)
    if not shape:
        raise ModelError("past_state cannot be a scalar")
    require_equal(shape[0], window, f"past_state must have state_window={window} slots, got {past.type}")
    newest: Value = ops.gather(past, window - 1)
    return newest


def fitted(x: Tensor, slots: int, axis: int, *, at_end: bool = False) -> Tensor:
    """The first `slots` steps along `axis` and zeros after them or, `at_end`, the last steps and zeros before them."""
    size = x.shape[axis]
    kept = dims.minimum(size, slots)
    order = -1 if at_end else 1
    part = ops.split(x, (kept, size - kept)[::order], axis)[at_end]
    widths = [(0, slots - kept)[::order] if other == axis else (0, 0) for other in range(x.ndim)]
    return with_shape(ops.pad(part, widths), replace_axis(x.shape, axis, slots))
