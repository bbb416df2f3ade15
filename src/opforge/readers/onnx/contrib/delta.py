"""ONNX Runtime's forms of linear attention. The letters for sizes are those of `linear_attention`."""

import math
from typing import Any

from opforge import ops
from opforge.core import dims
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dims import Size
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, known_shape, require_rank
from opforge.ops.operands import widened_tensor
from opforge.ops.reshape import with_shape
from opforge.readers.onnx.declarations import declared
from opforge.readers.onnx.heads import merged_heads, scale_of
from opforge.readers.onnx.linear_attention import (
    RULES,
    Steps,
    check_gates,
    first_state,
    for_each_state,
    run_steps,
    unpacked,
)
from opforge.readers.onnx.site import Site, as_scalar, require_shape
from opforge.readers.onnx.slots import SLOTS, fitted, newest_slot

_SHARED: dict[str, Any] = {"update_rule": "gated_delta", "scale": 0.0, "chunk_size": 64}
# ONNX Runtime adds it to a sum of squares. Its specification does not name it.
_NORM_EPSILON = 1e-12


@declared(
    "LinearAttention",
    "query:H key:H value:H past_state?:H1 decay?:H beta?:H -> output:H present_state:H1",
    **_SHARED,
    q_num_heads=int,
    kv_num_heads=int,
    state_window=0,
)
def _linear_attention(site: Site, q: Value, k: Value, v: Value, past: Value | None, *gates: Value | None) -> Any:
    """Unlike ONNX's, it passes over a gate that its rule lacks, and the width of `key` says how many heads that has."""
    rule, window = site.attrs.choice("update_rule", *RULES), site.attrs.choice("state_window", *SLOTS)
    decay, beta = (gate if word in rule else None for gate, word in zip(gates, ("gated", "delta"), strict=True))
    query_width, key_width = (require_rank(name, x.type, 3)[2] for name, x in (("query", q), ("key", k)))
    require_at_least(query_width, 1, "a head cannot be empty")
    key_heads = key_width * site.attrs["q_num_heads"] // query_width
    steps = unpacked(site, q, k, v, decay, beta, site.attrs["kv_num_heads"], key_heads)
    state = first_state(newest_slot(past, window), steps)
    output, state = _with_window(state, steps, window) if window else run_steps(state, steps)[1::-1]
    return [ops.astype(merged_heads(output), q.dtype), ops.astype(state, (q if past is None else past).dtype)]


def _with_window(state: Tensor, steps: Steps, window: int) -> tuple[Tensor, Tensor]:
    """The output, and the states after the last steps. Those run by themselves, so that no other state is kept."""
    count = steps.key.shape[1]
    late = dims.minimum(count, window)
    parts = [(None, None) if x is None else ops.split(x, (count - late, late), 1) for x in steps]
    early = run_steps(state, Steps(*[part[0] for part in parts]))
    last = run_steps(early.state, Steps(*[part[1] for part in parts]), keep_states=True)
    output = with_shape(ops.concat([early.output, last.output], 1), (state.shape[0], count, *last.output.shape[2:]))
    return output, fitted(ops.moveaxis(last.states, 1, 0), window, 0, at_end=True)


@declared("LinearAttentionGate", "a:H dt_bias:F decay_scale:F b?:H -> decay:H beta?:H")
def _gate(site: Site, a: Value, bias: Value, scale: Value, b: Value | None) -> Any:
    shape = known_shape("a", a)
    for name, x in (("dt_bias", bias), ("decay_scale", scale)):
        require_shape(name, x, shape[-1:])
    decay = ops.astype(scale * ops.softplus(widened_tensor(a) + bias), a.dtype)
    if b is None:
        return [decay]
    require_shape("b", b, shape)
    return [decay, ops.sigmoid(b)]


class _Rows:
    """How `GatedDeltaNet`'s tokens, which have one axis or two, are dealt into rows of equal length."""

    def __init__(self, tokens: tuple[Size, ...], rows: Size | None) -> None:
        if len(tokens) == 1:
            if rows is None:
                raise ModelError("without cu_seqlens, initial_state is needed to tell the number of rows")
            require_at_least(rows, 1, "initial_state must have a row")
            require_equal(tokens[0] % rows, 0, f"{tokens[0]} tokens do not divide into {rows} rows")
        self.tokens, self.shape = tokens, tokens if rows is None or len(tokens) == 2 else (rows, tokens[0] // rows)

    def as_rows(self, x: Tensor, padding: float = 0) -> Tensor:
        return with_shape(x, (*self.shape, *x.shape[len(self.tokens) :]))

    def as_tokens(self, x: Tensor) -> Tensor:
        return with_shape(x, (*self.tokens, *x.shape[2:]))

    def lengths(self) -> Tensor:
        return ops.from_dims([self.shape[1]])


class _RaggedRows:
    """The same for rows that start at `offsets`. They are padded with steps that leave a state as it is."""

    def __init__(self, tokens: tuple[Size, ...], offsets: Value) -> None:
        if len(tokens) != 1:
            raise ModelError("with cu_seqlens, the tokens must have one axis")
        (count,), rows = tokens, require_rank("cu_seqlens", offsets.type, 1)[0] - 1
        require_at_least(rows, 1, "cu_seqlens must have two entries or more")
        offsets = ops.astype(offsets, "int64")
        starts, ends = ops.split(offsets, (rows, 1))[0], ops.split(offsets, (1, rows))[1]
        self._lengths, self._count = ends - starts, count
        is_bad = (offsets[0] != 0) | (offsets[-1] != count) | ops.any(ends < starts)
        longest = ops.to_dim(ops.where(is_bad, 0, ops.max(self._lengths)))
        require_at_least(longest, dims.minimum(count, 1), "cu_seqlens must rise from 0 to the number of tokens")
        self.shape = (rows, longest)
        places = ops.expand_dims(starts, 1) + ops.arange(self.shape[1], like=offsets)
        self._places = ops.where(places < ops.expand_dims(ends, 1), places, count)
        token = ops.arange(count, like=offsets)
        row = ops.sum(ops.astype(ops.expand_dims(token, 1) >= ends, "int64"), 1)
        self._sources = row * self.shape[1] + token - ops.gather(offsets, row)

    def as_rows(self, x: Tensor, padding: float = 0) -> Tensor:
        return ops.gather(ops.pad(x, [(0, 1)] + [(0, 0)] * (x.ndim - 1), value=padding), self._places)

    def as_tokens(self, x: Tensor) -> Tensor:
        return ops.gather(with_shape(x, (dims.product(self.shape), *x.shape[2:])), self._sources)

    def lengths(self) -> Tensor:
        return self._lengths


def _separate(q: Tensor, k: Tensor | None, v: Tensor | None, state: Value | None) -> list[Tensor]:
    """Queries, keys and values as [*tokens, heads, width], if need be from one tensor that holds them side by side."""
    if k is not None and v is not None:
        if len(known_shape("query", q)) not in (3, 4):
            raise ModelError(f"query must have rank 3 or 4, got {q.type}")
        require_shape("key", k, q.shape)
        require_shape("value", v, (*q.shape[:-2], None, None))
        return [q, with_shape(k, q.shape), with_shape(v, (*q.shape[:-2], *v.shape[-2:]))]
    if k is not None or v is not None or state is None:
        raise ModelError("key and value must be given together, or else be packed into query beside an initial_state")
    if len(known_shape("query", q)) not in (2, 3):
        raise ModelError(f"a packed query must have rank 2 or 3, got {q.type}")
    (*tokens, total), (_, heads, value_width, width) = q.shape, require_rank("initial_state", state.type, 4)
    require_at_least(width, 1, "a head cannot be empty")
    own = (total - heads * value_width) // (2 * width)
    message = f"the last size of the packed query, {total}, does not fit initial_state, {state.type}"
    require_at_least(own, 1, message)
    require_equal(total, 2 * own * width + heads * value_width, message)
    shapes = [(own, width), (own, width), (heads, value_width)]
    parts = ops.split(q, list(map(dims.product, shapes)), -1)
    return [with_shape(part, (*tokens, *shape)) for part, shape in zip(parts, shapes, strict=True)]


def _decay(site: Site, given: Value | None, a_log: Value | None, bias: Value | None, shape: Any, width: Size) -> Any:
    """The factors, as [*tokens, H, 1 or K], where `shape` is [*tokens, H]."""
    activation = site.attrs.choice("gate_activation", "none", "softplus", "qwen", "sigmoid", "kda")
    bound, heads = site.attrs["gate_lower_bound"], shape[-1]
    if {a_log is None, bias is None} != {activation == "none"}:
        raise ModelError("a_log and dt_bias must be given with a gate_activation, and only then")
    if given is None:
        return None
    is_per_key = len(known_shape("decay", given)) > len(shape)
    require_shape("decay", given, (*shape, width) if is_per_key else shape)
    decay = with_shape(widened_tensor(given), (*shape, width if is_per_key else 1))
    if a_log is None or bias is None:
        return ops.exp(decay)
    require_shape("a_log", a_log, (heads,))
    columns = 1 if known_shape("dt_bias", bias) == (heads,) else decay.shape[-1]
    require_shape("dt_bias", bias, (heads, columns) if bias.ndim == 2 else (heads * columns,))
    shifted, rate = decay + with_shape(bias, (heads, columns)), ops.expand_dims(ops.exp(a_log), 1)
    if activation in ("softplus", "qwen"):
        return ops.exp(-rate * ops.softplus(shifted))
    if not -math.inf < bound < 0:
        raise ModelError(f"gate_lower_bound must be finite and negative, got {bound}")
    return ops.exp(bound * ops.sigmoid(rate * shifted))


def _captured(factors: list[Tensor], capacity: int, counts: Tensor) -> Tensor:
    """The first `counts` steps of each factor [B, T, heads, width], in `capacity` slots, one factor after another."""
    is_kept = ops.expand_dims(ops.arange(capacity, like=counts) < ops.expand_dims(counts, 1), (2, 3))
    parts = [ops.where(is_kept, fitted(x, capacity, 1), 0) for x in factors]
    return ops.concat([with_shape(x, (x.shape[0], dims.product(x.shape[1:]))) for x in parts], 1)


@declared(
    "GatedDeltaNet",
    "query:H key?:H value?:H cu_seqlens?:I decay?:H1 beta?:H1 initial_state?:F a_log?:F dt_bias?:F capture_count?:I"
    " state_update_active?:I -> output:H final_state?:F state_update?:F",
    **_SHARED,
    gate_activation="none",
    gate_lower_bound=-5.0,
    beta_activation="none",
    qk_l2_norm=0,
    state_update_capacity=0,
)
def _gated_delta_net(site: Site, q: Value, k: Value | None, v: Value | None, *inputs: Any) -> Any:
    """Its states are [B, H, V, K]."""
    offsets, decay, beta, state, a_log, bias, counts, active = inputs
    check_gates(site, decay, beta)
    capacity = site.attrs.choice("state_update_capacity", *SLOTS)
    if (counts is None) != (capacity == 0):
        raise ModelError("capture_count must be given with a state_update_capacity, and only then")
    query, key, value = map(widened_tensor, _separate(q, k, v, state))
    tokens, heads, width = value.shape[:-2], value.shape[-2], key.shape[-1]
    if site.attrs.choice("qk_l2_norm", 0, 1):
        query, key = (x / ops.sqrt(ops.sum(x * x, -1, keepdims=True) + _NORM_EPSILON) for x in (query, key))
    decay = _decay(site, decay, a_log, bias, (*tokens, heads), width)
    is_raw = site.attrs.choice("beta_activation", "none", "sigmoid") == "sigmoid"
    if beta is not None:
        require_shape("beta", beta, (*tokens, heads))
        beta = with_shape(widened_tensor(beta), (*tokens, heads))
        beta = ops.sigmoid(beta) if is_raw else beta

    batch = None if state is None else require_rank("initial_state", state.type, 4)[0]
    rows = _Rows(tokens, batch) if offsets is None else _RaggedRows(tokens, offsets)
    key = rows.as_rows(key)
    steps = Steps(
        ops.expand_dims(for_each_state("query", rows.as_rows(query * scale_of(site, width)), heads), 3),
        for_each_state("key", key, heads),
        rows.as_rows(value),
        None if decay is None else rows.as_rows(decay, 1),
        None if beta is None else rows.as_rows(beta),
    )
    if state is not None:
        require_shape("initial_state", state, (rows.shape[0], heads, value.shape[-1], width))
    captures = capacity > 0 and any(site.wanted[2:])
    run = run_steps(
        first_state(None if state is None else ops.matrix_transpose(state), steps), steps, keep_updates=captures
    )
    results = [ops.astype(rows.as_tokens(run.output), q.dtype), ops.matrix_transpose(run.state)]
    if not captures:
        return [*results, ops.zeros((rows.shape[0], 0), dtype="float32", like=key)]
    require_shape("capture_count", counts, rows.shape[:1])
    counts = ops.minimum(ops.astype(counts, "int64"), rows.lengths())
    counts = counts if active is None else ops.where(as_scalar(active) != 0, counts, 0)
    factors = ops.ones((*rows.shape, heads, 1), dtype="float32", like=key) if decay is None else steps.decay
    return [*results, _captured([factors, key, run.updates], capacity, counts)]
