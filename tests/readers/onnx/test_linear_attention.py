"""Linear attention and its causal convolution, against ONNX Runtime and ONNX's reference."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import opforge as of
from opforge.compiler.fusion import fuse_loops
from opforge.ops.sampling import ints, values
from opforge.testing import assert_matches
from tests.ops.test_sorting import compiled
from tests.readers.onnx.building import by_onnx_runtime, one_node
from tests.readers.onnx.test_contrib import MS, needs_recent

pytestmark = [needs_recent, pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs opset 29")]

ROUTES = ("native", "onnx", "xml")
RULES = ("linear", "gated", "delta", "gated_delta")
# The widths of a key and of a value.
K, V = 3, 5


def given(operands):
    return [x for x in operands if x is not None]


def gates(rule, decay_shape, beta_shape):
    decay, beta = values(*decay_shape, seed=4, low=-1, high=0), values(*beta_shape, seed=5, low=0, high=1)
    return [decay if "gated" in rule else None, beta if "delta" in rule else None]


def attention(rows, count, heads, rule="gated_delta", per_key=False, one_beta=False):
    """Operands, where `heads` are those of the queries, the keys and the values."""
    widths = (heads[0] * K, heads[1] * K, heads[2] * V)
    operands = [values(rows, count, width, seed=seed) / 4 for seed, width in enumerate(widths)]
    shapes = (rows, count, heads[2] * (K if per_key else 1)), (rows, count, 1 if one_beta else heads[2])
    return [*operands, values(rows, heads[2], K, V, seed=3), *gates(rule, *shapes)]


def check(folder, name, operands, routes=("native",), outputs=2, **keywords):
    path, inputs = one_node(folder, MS + name, operands, outputs, **keywords)
    graph, expected = of.load(path), by_onnx_runtime(path, inputs)
    for route in routes:
        assert_matches(compiled(graph, route)(*inputs), expected)
    return graph


def is_fused(graph):
    operators = {node.op for node in fuse_loops(graph).walk()}
    return "time_loop" in operators and "scan" not in operators


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("heads", [(4, 2, 2), (2, 2, 6)])
def test_onnx_attention_of_any_length(tmp_path, route, heads):
    counts = {"q_num_heads": heads[0], "kv_num_heads": heads[1], "v_num_heads": 6 * (heads[2] == 6)}
    path, _ = one_node(tmp_path, "LinearAttention", attention(1, 1, heads, per_key=True), 3, 29, free=2, **counts)
    graph = of.load(path)
    program, reference = compiled(graph, route), ReferenceEvaluator(str(path))
    assert is_fused(graph)
    for rows, count in ((2, 7), (1, 1), (3, 0)):
        inputs = attention(rows, count, heads, per_key=True)
        assert_matches(program(*inputs), reference.run(None, {f"x{i}": x for i, x in enumerate(inputs)}))


@pytest.mark.parametrize(
    ("rule", "heads"), list(zip(RULES, [(1, 4, 4), (2, 2, 4), (8, 1, 4), (2, 2, 2)], strict=True)), ids=str
)
def test_onnx_runtimes_attention(tmp_path, rule, heads):
    operands = attention(2, 6, heads, rule, one_beta=rule == "delta")
    counts = {"q_num_heads": heads[0], "kv_num_heads": heads[2]}
    assert is_fused(check(tmp_path, "LinearAttention", operands, update_rule=rule, scale=0.7, **counts))


def last_states(states, window):
    return np.stack(([np.zeros_like(states[0])] * window + states)[-window:])


@pytest.mark.parametrize("route", ROUTES)
def test_a_window_holds_the_states_after_the_last_steps(tmp_path, route):
    # ONNX Runtime has windows only on a GPU, so it runs each start of the sequence.
    counts, (q, k, v, past, *rest) = {"q_num_heads": 2, "kv_num_heads": 2}, attention(2, 5, (2, 2, 2))
    starts = [[*[x[:, :count] for x in (q, k, v)], past, *[x[:, :count] for x in rest]] for count in range(1, 6)]
    path, _ = one_node(tmp_path, MS + "LinearAttention", starts[0], 2, free=2, **counts)
    outputs, states = map(list, zip(*[by_onnx_runtime(path, inputs) for inputs in starts], strict=True))
    for inputs in starts:
        inputs[3] = np.stack([past * np.nan, past * np.nan, past])
    path, _ = one_node(tmp_path, MS + "LinearAttention", starts[0], 2, free=2, state_window=3, **counts)
    program = compiled(of.load(path), route)
    for count in (1, 3, 5):
        assert_matches(program(*starts[count - 1]), [outputs[count - 1], last_states(states[:count], 3)])


def test_the_gate(tmp_path):
    operands = [values(2, 3, 4) * 20, values(4), -abs(values(4, seed=1)), values(2, 3, 4, seed=2)]
    check(tmp_path, "LinearAttentionGate", operands)
    check(tmp_path, "LinearAttentionGate", operands[:3], outputs=1)


def delta_net(tokens, rows, rule="gated_delta", per_key=False, offsets=None, heads=(2, 4)):
    shapes = [(heads[0], K), (heads[0], K), (heads[1], V)]
    operands = [values(*tokens, *shape, seed=seed) / 4 for seed, shape in enumerate(shapes)]
    both = gates(rule, (*tokens, heads[1], *[K] * per_key), (*tokens, heads[1]))
    return [*operands, offsets and ints(offsets, "int32"), *both, values(rows, heads[1], V, K, seed=3)]


def packed(operands):
    joined = np.concatenate([x.reshape(*x.shape[:-2], -1) for x in operands[:3]], -1)
    return [joined, None, None, *operands[3:]]


@pytest.mark.parametrize("seed", range(12))
def test_gated_delta_net_in_random_forms(tmp_path, seed):
    def choice(*options):
        return options[random.integers(len(options))]

    random, rule = np.random.default_rng(seed), RULES[seed % 4]
    tokens, offsets = [((3, 4), None), ((12,), None), ((12,), [0, 7, 7, 12])][seed % 3]
    per_key, capacity = choice(False, True), choice(0, 2, 6)
    operands = delta_net(tokens, 3, rule, per_key, offsets, choice((2, 4), (1, 1), (3, 3)))
    heads, activation = operands[2].shape[-2], choice("softplus", "qwen", "sigmoid", "kda")
    if choice(False, True):
        operands = packed(operands)
    elif seed % 3 != 1 and choice(False, True):
        operands[6] = None
    bias = values(*choice((heads,), (heads, K), (heads * K,)) if per_key else (heads,))
    activation = activation if "gated" in rule and seed > 3 else "none"
    operands += [None, None] if activation == "none" else [values(heads, seed=1), bias]
    operands += [ints([1, 9, -1 if seed % 2 else 3], "int32"), choice(None, ints([seed % 5], "int32"))] * bool(capacity)
    attributes = {"gate_activation": activation, "gate_lower_bound": -2.0, "beta_activation": choice("none", "sigmoid")}
    attributes |= {"qk_l2_norm": choice(0, 1), "scale": choice(0.0, 0.5), "state_update_capacity": capacity}
    check(tmp_path, "GatedDeltaNet", operands, outputs=3, free=0, update_rule=rule, **attributes)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_gated_delta_net_of_any_rows(tmp_path, route, is_ragged):
    def operands(offsets):
        rows = len(offsets) - 1
        found = delta_net(offsets[-1:], rows, offsets=offsets if is_ragged else None)
        return [*found, None, None, ints([2, 9, 1][:rows], "int32")]

    path, _ = one_node(tmp_path, MS + "GatedDeltaNet", operands([0, 1]), 3, qk_l2_norm=1, state_update_capacity=3)
    graph = of.load(path)
    program = compiled(graph, route)
    assert is_fused(graph)
    for inputs in map(given, map(operands, ([0, 2, 2, 12], [0, 1], [0, 3, 4]))):
        assert_matches(program(*inputs), by_onnx_runtime(path, inputs))


def test_gated_delta_net_in_half_precision_keeps_a_float_state(tmp_path):
    operands = delta_net((2, 5), 2)
    operands[:3] = [x.astype(np.float16) for x in operands[:3]]
    operands[1][0, 0] = 0
    check(tmp_path, "GatedDeltaNet", operands, qk_l2_norm=1)


@pytest.mark.parametrize("offsets", [[0, 2, 5], [1, 2, 6], [0, 7, 6], [0, 2, 7]])
def test_offsets_must_rise_from_0_to_the_number_of_tokens(tmp_path, offsets):
    path, inputs = one_node(tmp_path, MS + "GatedDeltaNet", delta_net((6,), 2, offsets=offsets))
    with pytest.raises(of.OpforgeError, match="cu_seqlens"):
        of.compile(of.load(path))(*inputs)


def convolution(count, dilation=1, taps=3):
    return [values(2, 4, count), values(4, 1, taps, seed=1), values(4, seed=2), values(2, 4, (taps - 1) * dilation)]


def load_convolution(folder, name, operands, outputs=2, time_axis=2, **keywords):
    """With a free number of steps."""
    path, _ = one_node(folder, name, operands, outputs, free=0, **keywords)
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[time_axis].dim_param = "T"
    onnx.save(model, path)
    return path, of.load(path)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("taps", "dilation"), [(1, 1), (3, 2)])
def test_causal_convolutions_of_any_length(tmp_path, route, taps, dilation):
    how = {"activation": "silu", "dilation": dilation}
    _, graph = load_convolution(tmp_path, "CausalConvWithState", convolution(1, dilation, taps), version=29, **how)
    path, contrib = load_convolution(tmp_path, MS + "CausalConvWithState", convolution(1, dilation, taps), **how)
    for program, count in itertools.product([compiled(each, route) for each in (graph, contrib)], (7, 1, 0)):
        inputs = convolution(count, dilation, taps)
        assert_matches(program(*inputs), by_onnx_runtime(path, inputs))


def test_causal_convolutions_with_channels_last(tmp_path):
    x, w, bias, past = values(2, 5, 2, 3), values(6, 1, 3), values(6), values(2, 4, 2, 3, seed=1)
    check(tmp_path, "CausalConvWithState", [x, w, bias, past], ROUTES, free=0, channels_last=1, dilation=2)
    check(tmp_path, "CausalConvWithState", [x, w], free=0, channels_last=1, activation="swish")


@pytest.mark.parametrize("is_last", [0, 1])
def test_a_window_of_a_convolutions_states(tmp_path, is_last):
    (x, w, bias, past), axis = convolution(4), 2 - is_last
    x, past = (each.swapaxes(2, axis) for each in (x, past))
    starts = [x.take(range(count), axis) for count in range(1, 5)]
    name, how = MS + "CausalConvWithState", {"time_axis": axis, "channels_last": is_last}
    path, _ = load_convolution(tmp_path, name, [x, w, bias, past], **how)
    outputs, states = map(list, zip(*[by_onnx_runtime(path, [start, w, bias, past]) for start in starts], strict=True))
    slots = np.stack([past * np.nan, past * np.nan, past])
    program = of.compile(load_convolution(tmp_path, name, [x, w, bias, slots], state_window=3, **how)[1])
    for count in (1, 4):
        assert_matches(program(starts[count - 1], w, bias, slots), [outputs[count - 1], last_states(states[:count], 3)])


@pytest.mark.parametrize("count", [1, 6])
def test_the_extended_form_of_a_convolution(tmp_path, count):
    # ONNX Runtime has it only on a GPU, so it convolves the chosen channels.
    x, w, bias, past = values(2, count, 7), values(4, 1, 3), values(4), values(2, 4, 5, seed=1)
    own = x[:, :, 2:6]
    y, _ = by_onnx_runtime(*one_node(tmp_path, MS + "CausalConvWithState", [own.mT, w, bias, past[..., 3:]], 2))
    how = {"channels_last": 1, "input_channel_offset": 2, "input_channels": 4, "state_channels_last": 0}
    how |= {"state_length": 5, "state_update_capacity": 3}
    _, graph = load_convolution(tmp_path, MS + "CausalConvWithState", [x, w, bias, past], 3, 1, **how)
    expected = [y.mT, np.concatenate([past, own.mT], 2)[..., -5:], np.pad(own, [(0, 0), (0, 3), (0, 0)])[:, :3]]
    assert_matches(of.compile(graph)(x, w, bias, past), expected)


HEADS = {"q_num_heads": 2, "kv_num_heads": 2, "version": 29}


@pytest.mark.parametrize(
    ("name", "operands", "attributes", "message"),
    [
        ("LinearAttention", attention(1, 2, (2, 2, 2), "gated"), HEADS, "needs the input beta"),
        (
            "LinearAttention",
            attention(1, 2, (2, 2, 2)),
            HEADS | {"update_rule": "delta"},
            "cannot take the input decay",
        ),
        ("LinearAttention", attention(1, 2, (2, 1, 2)), HEADS, "key must have shape"),
        ("LinearAttention", attention(1, 2, (2, 2, 3)), HEADS | {"v_num_heads": 3}, "3 heads of value are no multiple"),
        ("LinearAttention", attention(1, 2, (2, 2, 2)), HEADS | {"kv_num_heads": 0}, "positive multiple"),
        ("LinearAttention", [*attention(1, 2, (2, 2, 2))[:5], values(1, 2, 3)], HEADS, "beta must be 2 or 1"),
        (MS + "GatedDeltaNet", delta_net((5,), 2), {}, "5 tokens do not divide into 2 rows"),
        (MS + "GatedDeltaNet", delta_net((4,), 2)[:6], {}, "initial_state is needed"),
        (MS + "GatedDeltaNet", delta_net((1, 4), 2), {}, "initial_state must have shape"),
        (MS + "GatedDeltaNet", delta_net((4,), 2), {"gate_activation": "kda"}, "a_log and dt_bias must be given"),
        (MS + "GatedDeltaNet", delta_net((4,), 2), {"state_update_capacity": 2}, "capture_count must be given"),
        (MS + "CausalConvWithState", convolution(2), {"ndim": 2}, "ndim=2 is not supported"),
        (MS + "CausalConvWithState", convolution(2), {"dilation": 2}, "past_state must have shape"),
        (MS + "CausalConvWithState", convolution(2), {"state_length": 2}, "need channels_last=1"),
    ],
)
def test_what_breaks_the_specification_is_refused(tmp_path, name, operands, attributes, message):
    with pytest.raises(of.ModelError, match=message):
        of.load(one_node(tmp_path, name, operands, 2, free=0, **attributes)[0])
