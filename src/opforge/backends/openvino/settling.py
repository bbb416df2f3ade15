"""Writing layers in forms that OpenVINO 2026.5 does not rewrite while it compiles.

A node that it replaces loses the mark that keeps it in float32, and an unmarked layer runs in bfloat16 where the
processor has it. Most of these rewrites are OpenVINO's own, made early. The others put a shield in its way. Attention
is left alone: its fused kernel ignores marks, and preventing that fusion would slow it on every processor.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.backends.openvino.rules import OPSET
from opforge.core.extras import without_usage_reports

with without_usage_reports():
    import openvino as ov
    from openvino.utils.node_factory import NodeFactory

_SCALING = ("Multiply", "Divide")
_AFFINE = ("Add", "Subtract", *_SCALING)
_PASSABLE = ("Convert", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_DERIVING = (*_AFFINE, *_PASSABLE, "Broadcast", "Concat", "Slice")

_factory = functools.cache(NodeFactory)


def settle(model: Any) -> None:
    """Nested models are left to the caller."""
    for node in model.get_ordered_ops():
        if (rewrite := _REWRITES.get(node.get_type_name())) and node.get_input_element_type(0) == ov.Type.f32:
            rewrite(node)


def _recurrent(node: Any) -> None:
    """One node for each direction."""
    attributes = node.get_attributes()
    if attributes["direction"] != "bidirectional":
        return
    x, *states, lengths, w_ih, w_hh, bias = node.input_values()
    operands = [(x, x), *[_halves(state, 1) for state in states], (lengths, lengths)]
    operands += [_halves(weights, 0) for weights in (w_ih, w_hh, bias)]
    parts = [
        _make(node.get_type_name(), inputs, attributes | {"direction": direction})
        for direction, inputs in zip(("forward", "reverse"), zip(*operands, strict=True), strict=True)
    ]
    for output, pair in zip(node.outputs(), zip(*parts, strict=True), strict=True):
        output.replace(*_make("Concat", pair, {"axis": 1}))


def _product(node: Any) -> None:
    """Transposed operands become flags, ranks are made equal, and a bias or a scale stays a node of its own."""
    (result,), operands, flags = node.outputs(), node.input_values(), node.get_attributes()
    for position, flag in enumerate(("transpose_a", "transpose_b")):
        if _swaps_last_axes(source := operands[position].get_node()):
            operands[position], flags[flag] = source.input_value(0), True
    ranks = [len(x.get_partial_shape()) for x in operands]
    has_weights = _is_fixed(operands[1])
    if not has_weights and min(ranks) > 1:
        operands = [_with_rank(x, max(ranks)) for x in operands]
    (y,) = _make("MatMul", operands, flags)
    result.replace(_shielded(y) if has_weights and _leads_to(result, _AFFINE) else y)


def _convolution(node: Any) -> None:
    """Zeros around the input become its padding, and a scale stays a node of its own."""
    (x, w), attributes = node.input_values(), node.get_attributes()
    while "Backprop" not in node.get_type_name() and (widths := _zero_padding(x.get_node())):
        x = x.get_node().input_value(0)
        for key, added in zip(("pads_begin", "pads_end"), widths, strict=True):
            attributes[key] = np.add(attributes[key], added).tolist()
    x = _shielded(x) if len(x.get_target_inputs()) == 1 and _applies(x.get_node(), _SCALING) else x
    (y,) = _make(node.get_type_name(), [x, w], attributes)
    node.output(0).replace(_shielded(y) if _leads_to(node.output(0), _SCALING) else y)


def _resize(node: Any) -> None:
    """The older node, which takes both sizes and scales, and reads one of them."""
    (x, amounts, axes), attributes = node.input_values(), node.get_attributes()
    ones = np.ones(axes.get_shape()[0], np.int64)
    by_sizes = attributes["shape_calculation_mode"] == "sizes"
    both = (amounts, ones.astype(np.float32)) if by_sizes else (ones, amounts)
    node.output(0).replace(*_make("Interpolate", [x, *both, axes], attributes, "opset4"))


def _shielded(x: Any) -> Any:
    """`x` through a leaky ReLU of slope 1. No rewrite sees through it, and the plugin fuses it with the node before."""
    return _make("PRelu", [x, np.ones(1, np.float32)], {})[0]


def _make(op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], opset: str = OPSET) -> Any:
    ports = [ov.op.Constant(x).output(0) if isinstance(x, np.ndarray) else x for x in inputs]
    return _factory(opset).create(op_type, ports, attributes).outputs()


def _halves(x: Any, axis: int) -> Any:
    return _make("Split", [x, np.array(axis, np.int64)], {"num_splits": 2})


def _with_rank(x: Any, rank: int) -> Any:
    missing = np.arange(rank - len(x.get_partial_shape()), dtype=np.int64)
    return _make("Unsqueeze", [x, missing], {})[0] if missing.size else x


def _data(x: Any) -> Any:
    """The values of a constant, or None."""
    return x.get_node().get_data() if x.get_node().get_type_name() == "Constant" else None


def _is_fixed(x: Any) -> bool:
    """Whether this is a constant, or weights that are widened, dequantised or rearranged from one."""
    node = x.get_node()
    is_derived = node.get_type_name() in _DERIVING and node.get_output_partial_shape(0).is_static
    return all(map(_is_fixed, node.input_values()[::-1])) if is_derived else node.get_type_name() == "Constant"


def _applies(node: Any, op_types: Sequence[str]) -> bool:
    """Whether this is one of these operators, with a fixed operand."""
    return node.get_type_name() in op_types and any(map(_is_fixed, node.input_values()))


def _leads_to(x: Any, op_types: Sequence[str]) -> bool:
    """Whether such an operator alone reads `x`, after any nodes that OpenVINO can move it across."""
    while len(readers := list(x.get_target_inputs())) == 1:
        node = readers[0].get_node()
        if _applies(node, op_types):
            return True
        if node.get_type_name() not in _PASSABLE and not _applies(node, _AFFINE):
            break
        x = node.output(0)
    return False


def _swaps_last_axes(node: Any) -> bool:
    order = _data(node.input_value(1)) if node.get_type_name() == "Transpose" else None
    return order is not None and order.tolist() == [*range(len(order) - 2), len(order) - 1, len(order) - 2]


def _zero_padding(node: Any) -> tuple[Any, Any] | None:
    """The widths before and after, if this node puts a fixed number of zeros around spatial axes alone."""
    if node.get_type_name() != "Pad" or node.get_attributes()["pad_mode"] != "constant":
        return None
    before, after, value = map(_data, node.input_values()[1:])
    if any(data is None for data in (before, after, value)) or value.any() or before[:2].any() or after[:2].any():
        return None
    return before[2:], after[2:]


_REWRITES = {
    **dict.fromkeys(("RNNSequence", "GRUSequence", "LSTMSequence"), _recurrent),
    **dict.fromkeys(("Convolution", "GroupConvolution"), _convolution),
    **dict.fromkeys(("ConvolutionBackpropData", "GroupConvolutionBackpropData"), _convolution),
    "MatMul": _product,
    "Interpolate": _resize,
}
