"""`CausalConvWithState`: a depthwise convolution over time, whose state is the last inputs of the call before."""

from typing import Any

from opforge import ops
from opforge.core import dims
from opforge.core.conditions import require_at_least
from opforge.core.dims import Size
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, known_shape, require_rank
from opforge.ops.operands import widened_tensor
from opforge.ops.reshape import with_shape
from opforge.readers.formulas import cropped
from opforge.readers.onnx.declarations import declared
from opforge.readers.onnx.site import Converter, Site, require_shape
from opforge.readers.onnx.slots import SLOTS, fitted, newest_slot

# ONNX Runtime's extended form is in use where one of these differs from its default.
_EXTENDED: dict[str, Any] = {
    "input_channel_offset": 0,
    "input_channels": 0,
    "state_channels_last": -1,
    "state_length": 0,
    "state_update_capacity": 0,
}


def _reach(site: Site, w: Value) -> Size:
    """How many steps before its own a result reads."""
    taps, dilation = require_rank("weight", w.type, 3)[2], site.attrs.get("dilation", 1)
    require_at_least(taps, 1, "weight must have a tap")
    require_at_least(dilation, 1, f"dilation must be positive, got {dilation}")
    reach: Size = (taps - 1) * dilation
    return reach


def _after_past(x: Tensor, past: Tensor | None, kept: Size) -> Tensor:
    """[B, C, kept + T]"""
    rows, channels, _ = require_rank("input", x.type, 3)
    if past is None:
        return ops.pad(x, [(0, 0), (0, 0), (kept, 0)])
    require_shape("past_state", past, (rows, channels, kept))
    return ops.concat([with_shape(past, (rows, channels, kept)), x], 2)


def _last(x: Tensor, count: Size) -> Tensor:
    return with_shape(cropped(x, [(0, 0), (0, 0), (x.shape[2] - count, 0)]), (*x.shape[:2], count))


def _convolved(site: Site, history: Tensor, count: Size, w: Tensor, bias: Value | None) -> Tensor:
    """The results of the last `count` steps."""
    rows, channels, _ = history.shape
    require_shape("weight", w, (channels, 1, None))
    if bias is not None:
        require_shape("bias", bias, (channels,))
    # A convolution needs a window, so a call of no steps gets one step that is dropped.
    extra = dims.maximum(1 - count, 0)
    x = widened_tensor(_last(history, count + _reach(site, w)))
    x = x if extra == 0 else ops.pad(x, [(0, 0), (0, 0), (0, extra)])
    operands = [widened_tensor(each) for each in (w, bias) if each is not None]
    y = ops.conv(x, *operands, dilations=(site.attrs.get("dilation", 1),), groups=w.shape[0])
    y = y if site.attrs.choice("activation", "none", "silu", "swish") == "none" else ops.silu(y)
    return ops.astype(with_shape(cropped(y, [(0, 0), (0, 0), (0, extra)]), (rows, channels, count)), history.dtype)


def _causal_conv(site: Site, x: Tensor, w: Value, bias: Value | None, past: Value | None) -> Any:
    kept = _reach(site, w)
    history = _after_past(x, past, kept)
    return [_convolved(site, history, x.shape[2], w, bias), _last(history, kept)]


def _channels_first(x: Tensor) -> Tensor:
    return ops.matrix_transpose(with_shape(x, (*x.shape[:2], dims.product(x.shape[2:]))))


def _channels_last(x: Tensor, channels: tuple[Size, ...]) -> Tensor:
    return with_shape(ops.matrix_transpose(x), (*x.shape[:-2], x.shape[-1], *channels))


def _last_states(history: Tensor, kept: Size, window: int) -> Tensor:
    """[window, B, C, kept]: the state after each of the last steps, and zeros where the call had no such step."""
    done = ops.arange(window, like=history) + (history.shape[2] - kept - window + 1)
    places = ops.expand_dims(ops.maximum(done, 0), 1) + ops.arange(kept, like=history)
    return ops.where(ops.expand_dims(done > 0, (1, 2, 3)), ops.moveaxis(ops.gather(history, places, 2), 2, 0), 0)


@declared(
    "CausalConvWithState",
    "input:H weight:H bias?:H past_state?:H -> output:H present_state:H state_update?:H",
    **_EXTENDED,
    activation="none",
    channels_last=0,
    dilation=1,
    ndim=1,
    state_window=0,
)
def _contrib_causal_conv(site: Site, x: Tensor, w: Value, bias: Value | None, past: Value | None) -> Any:
    attrs, shape = site.attrs, known_shape("input", x)
    # For more axes, ONNX Runtime specifies neither the padding nor the state, and has no kernel.
    attrs.choice("ndim", 1)
    is_last, window = attrs.choice("channels_last", 0, 1), attrs.choice("state_window", *SLOTS)
    if len(shape) < 3:
        raise ModelError(f"input must have rank 3 or more, got {x.type}")
    if [name for name, default in _EXTENDED.items() if attrs[name] != default]:
        if not is_last or window or len(shape) != 3:
            raise ModelError("the extended attributes need channels_last=1, state_window=0 and an input of rank 3")
        start = attrs["input_channel_offset"]
        size = attrs["input_channels"] or shape[2]
        for margin in (start, size, shape[2] - start - size):
            require_at_least(margin, 0, f"{size} channels from {start} on are not within the input, {x.type}")
        x = cropped(x, [(0, 0), (0, 0), (start, shape[2] - start - size)])
    kept, channels = attrs["state_length"] or _reach(site, w), x.shape[2:]
    require_at_least(kept, _reach(site, w), f"state_length={kept} is less than the steps that a result reads")
    layout = attrs.choice("state_channels_last", -1, 0, 1)
    state_is_last, past = is_last if layout < 0 else layout, newest_slot(past, window)
    if past is not None and state_is_last:
        require_shape("past_state", past, (shape[0], kept, *channels))
        past = _channels_first(past)
    history = _after_past(_channels_first(x) if is_last else x, past, kept)
    y = _convolved(site, history, shape[1 if is_last else 2], w, bias)
    state = _last_states(history, kept, window) if window else _last(history, kept)
    results = [
        _channels_last(y, channels) if is_last else y,
        _channels_last(state, channels) if state_is_last else state,
    ]
    capacity = attrs.choice("state_update_capacity", *SLOTS)
    return [*results, fitted(x, capacity, 1)] if capacity else results


CONVERTERS: dict[str, Converter] = {"CausalConvWithState": _causal_conv}
