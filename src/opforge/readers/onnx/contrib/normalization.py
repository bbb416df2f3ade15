"""Normalisation that ONNX Runtime's optimiser has joined with the sum or the look-ups before it."""

from collections.abc import Callable, Sequence
from typing import Any

from opforge import ops
from opforge.core.conditions import require_at_least
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, known_shape, require_rank
from opforge.ops.operands import widened_tensor
from opforge.ops.quantized.linear import dequantize
from opforge.readers.onnx import layers
from opforge.readers.onnx.contrib.fused import with_bias
from opforge.readers.onnx.declarations import declared
from opforge.readers.onnx.site import Site, as_scalar, require_shape

_SKIP_OUTPUTS = "output mean?:F inv_std_var?:F input_skip_bias_sum?"
_EMBEDDED = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")


@declared(
    "SimplifiedLayerNormalization", "X scale:T1 -> Y:T1 inv_std_var?:F", domain="", axis=-1, epsilon=1e-5, stash_type=1
)
def _rms_norm(site: Site, x: Value, scale: Value) -> list[Tensor]:
    y, inverse = layers.rms_norm(x, scale, site.attrs["axis"], site.attrs["epsilon"])
    return [y, ops.astype(inverse, "float32")]


def _summed(x: Value, skip: Value, bias: Value | None, **vectors: Value | None) -> Tensor:
    """In float32 or wider. `skip` may be shared by the rows."""
    shape = known_shape("the input", x)
    for name, vector in vectors.items():
        if vector is not None:
            require_shape(name, vector, shape[-1:])
    total = widened_tensor(x) + ops.broadcast_to(widened_tensor(skip), shape)
    return with_bias(total, None if bias is None else widened_tensor(bias))


@declared("SkipLayerNormalization", f"input skip gamma beta? bias? -> {_SKIP_OUTPUTS}", epsilon=1e-12)
def _skip_layer_norm(site: Site, x: Value, skip: Value, gamma: Value, beta: Value | None, bias: Value | None) -> Any:
    total, epsilon = _summed(x, skip, bias, gamma=gamma, beta=beta), site.attrs["epsilon"]
    y = ops.layer_norm(total, gamma, beta, epsilon=epsilon)
    return [ops.astype(y, x.dtype), *layers.layer_statistics(total, -1, epsilon), ops.astype(total, x.dtype)]


@declared("SkipSimplifiedLayerNormalization", f"input skip gamma bias? -> {_SKIP_OUTPUTS}", epsilon=1e-12)
def _skip_rms_norm(site: Site, x: Value, skip: Value, gamma: Value, bias: Value | None) -> list[Tensor]:
    total = _summed(x, skip, bias, gamma=gamma)
    y, inverse = layers.rms_norm(total, gamma, -1, site.attrs["epsilon"])
    inverse = ops.astype(inverse, "float32")
    return [y, ops.zeros_like(inverse), inverse, ops.astype(total, x.dtype)]


def _embedded(
    site: Site,
    ids: Sequence[Value | None],
    stored: Sequence[Value | None],
    mask: Value | None,
    real: Callable[[int, Tensor], Tensor],
) -> list[Tensor]:
    """`ids` are of words, positions and segments, and `stored` follows `_EMBEDDED`.

    `real(position, part)` gives the floats that a part of the stored tensor at that position stands for.
    """
    words, positions, segments = ids
    assert words is not None and stored[0] is not None and stored[1] is not None
    rows, steps = require_rank("input_ids", words.type, 2)
    width = require_rank(_EMBEDDED[0], stored[0].type, 2)[1]
    if (segments is None) != (stored[2] is None):
        raise ModelError("segment_ids and segment_embedding must be given together")
    for name, x in (("segment_ids", segments), ("mask", mask)):
        if x is not None:
            require_shape(name, x, (rows, steps))
    for position, (name, x) in enumerate(zip(_EMBEDDED, stored, strict=True)):
        if x is not None:
            require_shape(name, x, (None, width) if position < 3 else (width,))
    if positions is None:
        require_at_least(known_shape(_EMBEDDED[1], stored[1])[0], steps, "there are more tokens than positions")
        placed = ops.slice(stored[1], 0, steps)
    else:
        placed = ops.gather(stored[1], ops.broadcast_to(positions, (rows, steps)))
    total = real(0, ops.gather(stored[0], words)) + real(1, placed)
    total = total if segments is None else total + real(2, ops.gather(stored[2], segments))
    y = ops.layer_norm(total, real(3, stored[3]), real(4, stored[4]), epsilon=site.attrs["epsilon"])
    counted = ops.zeros((rows, 1), dtype="bool", like=words) if mask is None else ops.equal(mask, 1)
    return [y, ops.astype(ops.sum(ops.astype(counted, "int32"), 1), "int32"), total]


@declared(
    "EmbedLayerNormalization",
    "input_ids:I segment_ids?:I word_embedding position_embedding segment_embedding? gamma beta mask?:I position_ids?:I"
    " -> output mask_index?:I embedding_sum?",
    epsilon=1e-12,
    mask_index_type=int,
)
def _embed(site: Site, words: Value, segments: Value | None, *inputs: Value | None) -> list[Tensor]:
    # It only tells ONNX Runtime's shape inference whether the second output is used.
    site.attrs.ignore("mask_index_type")
    *stored, mask, positions = inputs
    return _embedded(site, (words, positions, segments), stored, mask, lambda position, part: part)


@declared(
    "QEmbedLayerNormalization",
    "input_ids:I segment_ids?:I word_embedding_quant:Q position_embedding_quant:Q segment_embedding?:Q gamma_quant:Q"
    " beta_quant:Q mask?:I word_embedding_scale:F position_embedding_scale:F segment_embedding_scale?:F gamma_scale:F"
    " beta_scale:F word_embedding_zero_point:Q position_embedding_zero_point:Q segment_embedding_zero_point?:Q"
    " gamma_zero_point:Q beta_zero_point:Q -> layernorm_out:F mask_index_out:I",
    epsilon=1e-12,
)
def _embed_integers(site: Site, words: Value, segments: Value | None, *inputs: Value | None) -> list[Tensor]:
    stored, mask, scales, zero_points = inputs[:5], inputs[5], inputs[6:11], inputs[11:]

    def real(position: int, part: Tensor) -> Tensor:
        if scales[position] is None or zero_points[position] is None:
            raise ModelError(f"{_EMBEDDED[position]} needs a scale and a zero point")
        return dequantize(part, as_scalar(scales[position]), as_scalar(zero_points[position]))

    return _embedded(site, (words, None, segments), stored, mask, real)[:2]
