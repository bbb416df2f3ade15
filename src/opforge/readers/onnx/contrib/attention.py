"""Softmax attention, as ONNX Runtime's optimiser joins it for its CPU kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.conditions import require, require_equal
from opforge.core.dims import Size
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, known_shape, require_rank
from opforge.ops.operands import widened_tensor
from opforge.readers.nodes import traced
from opforge.readers.onnx.contrib.fused import with_bias
from opforge.readers.onnx.contrib.integers import real_product
from opforge.readers.onnx.declarations import declared
from opforge.readers.onnx.heads import merged_heads, scale_of, split_heads
from opforge.readers.onnx.site import Site, require_shape

_SHARED: dict[str, Any] = {"num_heads": int, "unidirectional": 0, "mask_filter_value": -10000.0, "scale": 0.0}
# ONNX Runtime has no CPU kernel for other values of these.
_NOT_ON_CPU: dict[str, Any] = {"do_rotary": 0, "past_present_share_buffer": 0}


def _heads(site: Site, name: str, x: Tensor) -> Tensor:
    """[B, T, H * D] as [B, H, T, D]."""
    return ops.transpose(split_heads(name, x, site.attrs["num_heads"]), (0, 2, 1, 3))


def _visible(mask: Value, rows: Size, keys: Size) -> Tensor:
    """Which keys each query sees, to broadcast against [B, H, queries, keys]."""
    shape = known_shape("the mask", mask)
    if len(shape) in (2, 3):
        return ops.expand_dims(ops.greater(mask, 0), (1, 2) if len(shape) == 2 else 1)
    if len(shape) != 1:
        raise ModelError(f"the mask must have rank 1, 2 or 3, got {mask.type}")
    # The end of each row's keys, and then perhaps the start of each.
    require(
        (shape[0] - rows) * (shape[0] - 2 * rows), True, "a mask of rank 1 must have one or two entries for each row"
    )
    bounds = ops.pad(ops.astype(mask, "int64"), [(0, dims.maximum(2 * rows - shape[0], 0))])
    ends, starts = ops.unstack(ops.reshape(bounds, (2, rows, 1, 1, 1), allowzero=True))
    positions = ops.arange(keys, like=traced())
    return (positions >= starts) & (positions < ends)


def _attend(
    site: Site, q: Tensor, k: Tensor, v: Tensor, past: Sequence[Tensor], mask: Value | None, bias: Value | None
) -> list[Tensor]:
    """The result, all the keys and all the values. The operands are [B, H, T, D], and `past` is two of them or none."""
    dtype, (rows, heads, queries, width) = q.dtype, q.shape
    require_shape("the keys", k, (rows, heads, None, width))
    require_shape("the values", v, (rows, heads, k.shape[2], None))
    new = k.shape[2]
    if past:
        k, v = (ops.concat(pair, 2) for pair in zip(past, (k, v), strict=True))
    keys, hidden = k.shape[2], site.attrs["mask_filter_value"]
    scores = ops.matmul(widened_tensor(q), ops.matrix_transpose(widened_tensor(k))) * scale_of(site, width)
    shape = scores.shape
    if bias is not None:
        require_shape("attention_bias", bias, (None, None, queries, keys))
        scores = scores + widened_tensor(bias)
    if mask is not None:
        scores = scores + ops.astype(ops.logical_not(_visible(mask, rows, keys)), scores.dtype) * hidden
    if site.attrs["unidirectional"] and queries != 1:
        ahead = ops.arange(keys, like=traced()) - ops.expand_dims(ops.arange(queries, like=traced()), 1)
        # As in ONNX Runtime, a single query sees every key.
        reach = keys - new + keys * dims.maximum(2 - queries, 0)
        scores = ops.where(ahead > reach, np.finfo(np.float32).min, scores)
    require_shape("the scores, with their mask and bias,", scores, shape)
    y = ops.matmul(ops.softmax(scores), widened_tensor(v))
    return [ops.astype(merged_heads(ops.transpose(y, (0, 2, 1, 3))), dtype), k, v]


def _self_attention(site: Site, joined: Tensor, past: Value | None, mask: Value | None, bias: Value | None) -> Any:
    """`joined` holds the queries, keys and values side by side."""
    for name, off in _NOT_ON_CPU.items():
        site.attrs.choice(name, off)
    # It concerns only `do_rotary`.
    site.attrs.ignore("rotary_embedding_dim")
    require_rank("the input", joined.type, 3)
    sizes = site.attrs.get("qkv_hidden_sizes")
    require_equal(len(sizes or "qkv"), 3, "qkv_hidden_sizes must have 3 entries")
    q, k, v = (_heads(site, "the product", part) for part in ops.split(joined, sizes or 3, 2))
    if past is not None:
        require_shape("past", past, (2, *k.shape[:2], None, k.shape[3]))
    y, k, v = _attend(site, q, k, v, () if past is None else [ops.gather(past, 0), ops.gather(past, 1)], mask, bias)
    return [y, ops.stack([k, v])] if any(site.wanted[1:]) else [y]


def _refuse_gpu_inputs(**inputs: Value | None) -> None:
    for name, given in inputs.items():
        if given is not None:
            raise ModelError(f"the input {name}, for a cache of fixed size, is not supported")


@declared(
    "Attention",
    "input weights bias? mask_index?:I past? attention_bias? past_sequence_length?:I -> output present?",
    **_SHARED,
    **_NOT_ON_CPU,
    qkv_hidden_sizes=list[int],
    rotary_embedding_dim=int,
)
def _attention(site: Site, x: Value, w: Value, bias: Value | None, *inputs: Value | None) -> Any:
    mask, past, attention_bias, length = inputs
    _refuse_gpu_inputs(past_sequence_length=length)
    return _self_attention(site, with_bias(ops.matmul(x, w), bias), past, mask, attention_bias)


@declared(
    "QAttention",
    "input:Q1 weight:Q2 bias input_scale weight_scale mask_index?:I input_zero_point?:Q1 weight_zero_point?:Q2 past?"
    " -> output present?",
    **_SHARED,
    **_NOT_ON_CPU,
)
def _integer_attention(site: Site, *inputs: Any) -> Any:
    x, w, bias, x_scale, w_scale, mask, x_zero_point, w_zero_point, past = inputs
    joined = real_product(site, x, w, x_scale, w_scale, x_zero_point, w_zero_point, bias)
    return _self_attention(site, joined, past, mask, None)


@declared(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask?:I attention_bias? past_key? past_value? past_sequence_length?:I"
    " cache_indirection?:I -> output present_key? present_value? qk?",
    **_SHARED,
)
def _multi_head(site: Site, q: Value, k: Value | None, v: Value | None, bias: Value | None, *inputs: Any) -> Any:
    mask, attention_bias, *past, length, indirection = inputs
    _refuse_gpu_inputs(past_sequence_length=length, cache_indirection=indirection)
    if k is None or v is None:
        raise ModelError("queries, keys and values that are packed into one input are not supported")
    if (past[0] is None) != (past[1] is None):
        raise ModelError("past_key and past_value must be given together")
    # Keys and values of rank 4 are already split into heads, and have had their bias.
    given = {"query": q, "key": k, "value": v}
    shapes = [known_shape(name, x) for name, x in given.items()]
    widths = [shape[-1] * (shape[1] if len(shape) == 4 else 1) for shape in shapes]
    biases = [None] * 3 if bias is None else ops.split(bias, widths)
    parts = [
        x if name != "query" and x.ndim == 4 else _heads(site, name, with_bias(x, own))
        for (name, x), own in zip(given.items(), biases, strict=True)
    ]
    return _attend(site, parts[0], parts[1], parts[2], () if past[0] is None else past, mask, attention_bias)
