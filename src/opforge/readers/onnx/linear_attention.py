"""Linear attention: each head keeps a matrix, which every step decays, writes a value into and reads with a query.

It is one `scan`, which the native backend fuses. B counts rows, T steps and H states; K and V are a key's and a value's
widths.
"""

from typing import Any, NamedTuple

from opforge import ops
from opforge.core.conditions import require, require_at_least, require_equal
from opforge.core.dims import Size
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor
from opforge.ops.operands import widened_tensor
from opforge.ops.reshape import with_shape
from opforge.readers.onnx.heads import merged_heads, scale_of, split_heads
from opforge.readers.onnx.site import Converter, Site, require_shape

RULES = ("gated_delta", "linear", "gated", "delta")


class Steps(NamedTuple):
    """What the steps read, in float32. Without a `decay` the state stays, and without a `beta` values are added."""

    query: Tensor  # [B, T, H, queries for each state, K], already scaled
    key: Tensor  # [B, T, H, K]
    value: Tensor  # [B, T, H, V]
    decay: Tensor | None  # [B, T, H, 1 or K], as a factor
    beta: Tensor | None  # [B, T, 1 or H]


class Run(NamedTuple):
    state: Tensor  # [B, H, K, V]
    output: Tensor  # [B, T, heads of the output, V]
    # These are there on request: the state after each step, and the value that each step wrote.
    states: Tensor | None
    updates: Tensor | None


def run_steps(state: Tensor, steps: Steps, *, keep_states: bool = False, keep_updates: bool = False) -> Run:
    def step(state: Tensor, inputs: Any) -> Any:
        query, key, update, decay, beta = inputs
        if decay is not None:
            state = state * ops.expand_dims(decay, -1)
        if beta is not None:
            update = (update - ops.squeeze(ops.expand_dims(key, 2) @ state, 2)) * ops.expand_dims(beta, -1)
        state = state + ops.expand_dims(key, -1) * ops.expand_dims(update, 2)
        return state, (query @ state, state if keep_states else None, update if keep_updates else None)

    state, stacked = ops.scan(step, state, _swapped(steps))
    output, states, updates = _swapped(stacked)
    rows, count, heads, queries, width = output.shape
    return Run(state, with_shape(output, (rows, count, heads * queries, width)), states, updates)


def _swapped(tensors: Any) -> tuple[Any, ...]:
    return tuple([None if x is None else ops.moveaxis(x, 0, 1) for x in tensors])


def for_each_state(name: str, x: Tensor, heads: Size) -> Tensor:
    """[B, T, own heads, D] as [B, T, H, D], where neighbouring states share one of the heads."""
    rows, count, own, width = x.shape
    if own == heads:
        return x
    require_at_least(own, 1, f"{name} must have a head")
    require_equal(heads % own, 0, f"the {heads} heads of value are no multiple of the {own} of {name}")
    spread = ops.broadcast_to(ops.expand_dims(x, 3), (rows, count, own, heads // own, width))
    return with_shape(spread, (rows, count, heads, width))


def check_gates(site: Site, decay: Value | None, beta: Value | None) -> None:
    rule = site.attrs.choice("update_rule", *RULES)
    for name, given, word in (("decay", decay, "gated"), ("beta", beta, "delta")):
        if (given is not None) != (word in rule):
            raise ModelError(f"update_rule={rule!r} {'needs' if given is None else 'cannot take'} the input {name}")
    site.attrs.ignore("chunk_size")


def _require_either(name: str, size: Size, first: Size, second: Size) -> None:
    message = f"the last size of {name} must be {first} or {second}, got {size}"
    require((size - first) * (size - second), True, message)


def unpacked(
    site: Site, q: Value, k: Value, v: Value, decay: Value | None, beta: Value | None, heads: int, key_heads: Size
) -> Steps:
    """From operands that hold their heads side by side, as [B, T, heads * width]."""
    check_gates(site, decay, beta)
    query = split_heads("query", widened_tensor(q), site.attrs["q_num_heads"])
    rows, count, query_heads, width = query.shape

    def each_step(name: str, x: Tensor, size: Size | None = None) -> Tensor:
        require_shape(name, x, (rows, count, size))
        return with_shape(widened_tensor(x), (rows, count, x.shape[2] if size is None else size))

    key = split_heads("key", each_step("key", k, key_heads * width), key_heads)
    value = split_heads("value", each_step("value", v), heads)
    for size in (width, value.shape[3]):
        require_at_least(size, 1, "a head cannot be empty")
    query = for_each_state("query", query * scale_of(site, width), max(heads, query_heads))
    require_equal(query.shape[2] % heads, 0, f"the {query_heads} heads of query are no multiple of the {heads} states")
    query = with_shape(query, (rows, count, heads, query.shape[2] // heads, width))
    if decay is not None:
        decay = each_step("decay", decay)
        _require_either("decay", decay.shape[2], heads, heads * width)
        decay = ops.exp(split_heads("decay", decay, heads))
    if beta is not None:
        beta = each_step("beta", beta)
        _require_either("beta", beta.shape[2], heads, 1)
    return Steps(query, for_each_state("key", key, heads), value, decay, beta)


def first_state(past: Value | None, steps: Steps) -> Tensor:
    rows, _, heads, width = steps.key.shape
    shape = (rows, heads, width, steps.value.shape[3])
    if past is None:
        return ops.zeros(shape, dtype="float32", like=steps.key)
    require_shape("past_state", past, shape)
    return with_shape(widened_tensor(past), shape)


def _linear_attention(site: Site, q: Value, k: Value, v: Value, past: Value | None, *gates: Value | None) -> Any:
    query_heads, key_heads, own = (
        site.attrs["q_num_heads"],
        site.attrs["kv_num_heads"],
        site.attrs.get("v_num_heads", 0),
    )
    if key_heads < 1 or query_heads % key_heads:
        raise ModelError(f"q_num_heads, {query_heads}, must be a positive multiple of kv_num_heads, {key_heads}")
    if own and query_heads != key_heads:
        raise ModelError("with v_num_heads, q_num_heads and kv_num_heads must be equal")
    steps = unpacked(site, q, k, v, gates[0], gates[1], own or key_heads, key_heads)
    run = run_steps(first_state(past, steps), steps, keep_states=any(site.wanted[2:]))
    states = [ops.astype(x, (q if past is None else past).dtype) for x in (run.state, run.states) if x is not None]
    return [ops.astype(merged_heads(run.output), q.dtype), *states]


CONVERTERS: dict[str, Converter] = {"LinearAttention": _linear_attention}
