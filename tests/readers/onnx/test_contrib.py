"""ONNX Runtime's own operators, against ONNX Runtime: one by one, and as its optimiser and quantiser write them."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import opforge as of
from opforge.ops.sampling import ints, values
from opforge.readers.onnx.declarations import SCHEMAS
from opforge.testing import assert_matches
from tests.ops.test_sorting import compiled
from tests.readers.onnx.building import (
    BACKENDS,
    Stored,
    assert_runs_like_onnx_runtime,
    by_onnx_runtime,
    one_node,
)
from tests.readers.onnx.test_quantized import Calibration, standard, stored

MS = "com.microsoft."
# Releases add operators and operands.
RELEASE = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
needs_recent = pytest.mark.skipif(RELEASE < (1, 32), reason="older releases of ONNX Runtime lack parts of it")


def weights(*shape, seed=1):
    return Stored(values(*shape, seed=seed) / 2)


def scale(number):
    return Stored(np.float32(number))


def zero(number, dtype="uint8"):
    return Stored(ints(number, dtype))


def check(folder, name, operands, backends=("native",), **keywords):
    path, inputs = one_node(folder, name, operands, **keywords)
    return assert_runs_like_onnx_runtime(path, inputs, backends=backends)


def check_levels(folder, name, operands, **keywords):
    """A last bit may move an integer result to the next level."""
    path, inputs = one_node(folder, MS + name, operands, **keywords)
    (expected,), (found,) = by_onnx_runtime(path, inputs), of.compile(of.load(path))(*inputs)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    errors = abs(found.astype(int) - expected)
    assert errors.max() <= 1 and errors.mean() < 0.03 and np.ptp(expected.astype(int)) > 20


@needs_recent
def test_the_signatures_are_onnx_runtimes():
    theirs = {(schema.domain, schema.name): schema for schema in get_all_operator_schema()}
    for name, ours in SCHEMAS.items():
        other = theirs[ours.domain, ours.name]
        assert ours.attributes.keys() == other.attributes.keys(), name
        for side in ("inputs", "outputs"):
            assert len(getattr(ours, side)) == len(getattr(other, side)), name
        for key, attribute in ours.attributes.items():
            assert int(attribute.type) == int(other.attributes[key].type), (name, key)
            default = onnx.AttributeProto.FromString(other.attributes[key]._default_value)
            if default.type:
                found = map(onnx.helper.get_attribute_value, (attribute.default_value, default))
                assert next(found) == next(found), (name, key)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.2]),
        ("Clip", [-0.5, 1.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_convolution(tmp_path, activation, parameters):
    attributes = {"activation": activation} | ({"activation_params": parameters} if parameters else {})
    operands = [values(2, 4, 7, 5), weights(6, 2, 3, 2), weights(6), values(2, 6, 4, 3)]
    check(
        tmp_path, MS + "FusedConv", operands, group=2, strides=[2, 1], pads=[1, 0, 1, 0], dilations=[1, 2], **attributes
    )
    check(tmp_path, MS + "FusedConv", [values(2, 4, 7), weights(3, 4, 2)], auto_pad="SAME_LOWER", **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *[(name, "") for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")],
        *[(name, "alpha") for name in ("Elu", "LeakyRelu", "ThresholdedRelu")],
        *[(name, "alpha beta") for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")],
        ("Selu", "alpha gamma"),
    ],
)
def test_gemm(tmp_path, activation, parameters):
    attributes = {f"activation_{name}": number for name, number in zip(parameters.split(), (0.3, 0.7), strict=False)}
    attributes |= {"activation": activation, "alpha": 0.5, "beta": -2.0, "transA": 1, "transB": 1}
    check(tmp_path, MS + "FusedGemm", [values(4, 3), weights(5, 4), weights(5)], **attributes)


def test_matmul(tmp_path):
    for flags in itertools.product((0, 1), repeat=4):
        a, b = values(2, 3, 4, 5), values(2, 3, 5, 6)
        a, b = (x.swapaxes(2, 3) if flag else x for x, flag in zip((a, b), flags, strict=False))
        operands = [np.moveaxis(x, 2, 0) if flag else x for x, flag in zip((a, b), flags[2:], strict=True)]
        attributes = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
        check(tmp_path, MS + "FusedMatMul", operands, alpha=0.25, **attributes)
    check(tmp_path, MS + "FusedMatMul", [values(4), values(3, 5, 4)], transA=1, transB=1)
    check(tmp_path, MS + "TransposeMatMul", [values(2, 4, 3), values(4, 5)], transA=1, alpha=2.0)
    # ONNX Runtime 1.32 does not transpose a matrix that meets a vector.
    path, (a, b) = one_node(tmp_path, MS + "FusedMatMul", [values(2, 4, 3), values(4)], transA=1, transB=1)
    assert_matches(of.compile(of.load(path))(a, b), [a.swapaxes(1, 2) @ b])


X, VECTOR = values(2, 3, 8), weights(8)
IDS, SEGMENTS = ints([[1, 5, 0], [9, 9, 2]], "int32"), ints([[0, 0, 1], [1, 0, 1]], "int32")
MASK = ints([[1, 1, 0], [1, 0, 0]], "int32")
TABLES = [weights(10, 8), weights(4, 8), weights(2, 8), VECTOR, weights(8, seed=2)]
BYTE_TABLES = [Stored(stored("uint8", *table.array.shape)) for table in TABLES]
PER_TABLE = [*[scale(n / 200) for n in range(1, 6)], *[zero(120 + n) for n in range(5)]]
# 7-bit weights, because ONNX Runtime saturates its sums on processors without VNNI.
SIGNED, BYTES, SCALES = Stored(stored("int8", 8, 24) // 2), stored("uint8", 2, 3, 8), Stored(values(24, low=0.5) / 400)
PROJECTION = [X, weights(8, 24), weights(24)]
QKV = [X, values(2, 5, 8), values(2, 5, 12)]
PAST, HEADS = values(2, 2, 2, 4, 4), {"num_heads": 2}
CASES = {
    "Gelu": ([X], {}),
    "BiasGelu": ([X, VECTOR], {}),
    "FastGelu": ([X], {}),
    "FastGelu, bias": ([X, VECTOR], {}),
    "QuickGelu": ([X], {}),
    "QuickGelu, as SiLU": ([X], {"alpha": 1.0}),
    "SkipLayerNormalization": ([X, X[::-1] * 2, VECTOR], {}),
    "SkipLayerNormalization, all": ([X, X[0], *TABLES[3:], weights(8, seed=3)], {"outputs": 4, "epsilon": 0.1}),
    "SkipLayerNormalization, half": ([x.astype("float16") for x in (X, X[:1], VECTOR.array)], {}),
    "SkipSimplifiedLayerNormalization": ([X[0], X[1], VECTOR], {}),
    "SkipSimplifiedLayerNormalization, all": ([X, X[:1], *TABLES[3:]], {"outputs": 4, "epsilon": 0.1}),
    "EmbedLayerNormalization": ([IDS, SEGMENTS, *TABLES, MASK], {"outputs": 3}),
    "EmbedLayerNormalization, positions": (
        [IDS, None, *TABLES[:2], None, *TABLES[3:], None, ints([[3, 0, 2]], "int32")],
        {"outputs": 2, "epsilon": 0.1},
    ),
    "QEmbedLayerNormalization": ([IDS, SEGMENTS, *BYTE_TABLES, MASK, *PER_TABLE], {"outputs": 2}),
    "DynamicQuantizeMatMul": ([X, SIGNED, scale(0.01)], {}),
    "DynamicQuantizeMatMul, columns": ([X, SIGNED, SCALES, Stored(stored("int8", 24) // 32), weights(24)], {}),
    "MatMulIntegerToFloat": ([BYTES, SIGNED, scale(0.02), SCALES, zero(130), zero(3, "int8"), weights(24)], {}),
    "MatMulIntegerToFloat, batches": ([BYTES, stored("uint8", 2, 8, 4), values(2, 3, 1), values(2, 1, 4)], {}),
    "QGemm, to floats": (
        [
            BYTES[0].T,
            scale(0.02),
            zero(99),
            SIGNED,
            SCALES,
            zero([0] * 24, "int8"),
            Stored(values(24, dtype="int32") * 99),
        ],
        {"transA": 1, "alpha": 0.5},
    ),
    "QuantizeLinear": ([X, scale(0.001), zero(7, "int16")], {}),
    "DequantizeLinear": ([BYTES, Stored(values(3, low=0.5)), zero([1, 2, 3])], {"axis": 1}),
    "NhwcMaxPool": ([stored("int8", 2, 5, 6, 3)], {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1}),
    "Attention": (PROJECTION, HEADS | {"outputs": 2}),
    "Attention, lengths": ([*PROJECTION, ints([3, 1], "int32")], HEADS | {"scale": 0.3}),
    "Attention, ends and starts": ([*PROJECTION, ints([3, 2, 1, 0], "int32")], HEADS | {"mask_filter_value": -2.0}),
    "Attention, mask and bias": ([*PROJECTION, MASK, None, values(1, 2, 3, 3)], HEADS | {"unidirectional": 1}),
    "Attention, mask for each query": ([*PROJECTION, np.int32(values(2, 3, 3) > -1) | np.eye(3, dtype="int32")], HEADS),
    "Attention, past": ([*PROJECTION, None, PAST], HEADS | {"unidirectional": 1, "outputs": 2}),
    "Attention, sizes": (PROJECTION, HEADS | {"qkv_hidden_sizes": [6, 6, 12]}),
    "QAttention": (
        [BYTES, SIGNED, weights(24), scale(0.01), SCALES, MASK, zero(128), zero([0] * 24, "int8")],
        HEADS,
    ),
    "QAttention, past": (
        [BYTES, SIGNED, weights(24), scale(0.01), scale(0.002), None, zero(128), None, PAST],
        HEADS | {"unidirectional": 1, "outputs": 2},
    ),
    "MultiHeadAttention": ([*QKV, weights(28), ints([5, 2], "int32"), values(2, 1, 3, 5)], HEADS),
    "MultiHeadAttention, causal": ([X, X * 2, X[::-1], None, MASK], HEADS | {"unidirectional": 1, "outputs": 3}),
    "MultiHeadAttention, past": ([X, X * 2, X[::-1], *[None] * 3, *PAST], HEADS | {"unidirectional": 1, "outputs": 3}),
    "MultiHeadAttention, heads": ([X, *PAST, weights(24)], HEADS),
}
ON_EVERY_BACKEND = ("SkipLayerNormalization, all", "EmbedLayerNormalization", "Attention, ends and starts")
ON_EVERY_BACKEND += ("MultiHeadAttention, past", "DynamicQuantizeMatMul, columns")


@needs_recent
@pytest.mark.parametrize("case", CASES)
def test_operator(tmp_path, case):
    operands, keywords = CASES[case]
    backends = BACKENDS if case in ON_EVERY_BACKEND else ("native",)
    check(tmp_path, MS + case.partition(",")[0], operands, backends, free=2, **keywords)


def test_normalisation_that_is_written_among_the_standard_operators(tmp_path):
    check(tmp_path, "SimplifiedLayerNormalization", [X, weights(3, 8)], axis=1, epsilon=0.1, outputs=2)
    check(tmp_path, "LayerNormalization", [X, *TABLES[3:]], version=11, outputs=3)


@needs_recent
@pytest.mark.parametrize(("bits", "zero_points"), [*itertools.product((2, 4, 8), (None, "packed")), (4, "floats")])
def test_weights_packed_in_blocks(tmp_path, bits, zero_points):
    given = {"packed": Stored(stored("uint8", 5, -(-3 * bits // 8))), "floats": weights(5, 3)}.get(zero_points)
    operands = [
        values(2, 3, 40),
        Stored(stored("uint8", 5, 3, 2 * bits)),
        weights(5, 3, seed=2),
        given,
        None,
        weights(5),
    ]
    attributes = {"K": 40, "N": 5, "bits": bits, "block_size": 16}
    check(tmp_path, MS + "MatMulNBits", operands, BACKENDS if bits == 4 else ("native",), **attributes)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_operators_on_levels(tmp_path, dtype):
    middle = 128 * (dtype == "uint8")
    x, y = stored(dtype, 3, 4, 6, 5), stored(dtype, 4, 1, 5)
    first, second, result = (
        [scale(step), zero(middle + shift, dtype)] for step, shift in ((0.031, 3), (0.017, -9), (0.043, 5))
    )
    fine, unit = [scale(0.0111), first[1]], [scale(1 / 256), zero(middle - 128, dtype)]
    window = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 2]}
    for name, operands, attributes in (
        ("QLinearAdd", [x, *first, y, *second, *result], {}),
        ("QLinearMul", [x, *first, y, *second, scale(0.13), result[1]], {}),
        ("QLinearLeakyRelu", [x, first[0], None, *result], {"alpha": 0.3}),
        ("QLinearSigmoid", [x, *first, *unit], {}),
        ("QLinearSoftmax", [x, *first, *unit], {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", [x, *first, *unit], {"axis": 2, "opset": 12}),
        ("QLinearGlobalAveragePool", [x, *first, *fine], {}),
        ("QLinearGlobalAveragePool", [x, *first, *fine], {"channels_last": 1}),
        ("QLinearAveragePool", [x, *first, *result], window | {"count_include_pad": 1}),
        ("QLinearAveragePool", [x, *first, *result], window | {"channels_last": 1}),
        ("QLinearConcat", [*result, x, *first, x[:, :2], *second], {"axis": 1}),
        ("QLinearWhere", [values(3, 1, 6, 1, dtype="bool"), x, *first, y, *second, *result], {}),
        (
            "QGemm",
            [x[0, 0], *first, Stored(SIGNED.array.T[:, :5]), SCALES, zero([0] * 24, "int8"), None, *result],
            {"transB": 1},
        ),
        (
            "QLinearConv",
            [x, *first, Stored(stored("int8", 2, 5, 3, 2) // 2), scale(0.004), zero(0, "int8"), *result],
            window | {"channels_last": 1},
        ),
    ):
        check_levels(tmp_path, name, operands, **attributes)


@pytest.mark.parametrize(
    ("name", "operands", "attributes", "message"),
    [
        ("FusedConv", [X, weights(2, 3, 1)], {"activation": "Gelu"}, "activation='Gelu' is not supported"),
        ("FusedConv", [X, weights(2, 3, 1)], {"activation": "Clip"}, "activation_params must have 2 entries"),
        ("FusedConv", [X, weights(2, 3, 1), None, X], {}, r"Z must have shape \[.*, 2, 8\]"),
        ("FusedGemm", [X[0], weights(8, 2)], {"activation": "Elu"}, "activation_alpha is missing"),
        ("FusedGemm", [X[0], weights(8, 2)], {"activation_beta": 1.0}, "unsupported attribute activation_beta"),
        ("FusedMatMul", [X, weights(8, 2)], {"transBatchA": 1}, "two inputs of one rank"),
        ("BiasGelu", [X, weights(1)], {}, r"the bias must have shape \[8\]"),
        ("Attention", PROJECTION, HEADS | {"do_rotary": 1}, "do_rotary=1 is not supported"),
        ("Attention", PROJECTION, {"num_heads": 3}, "does not divide into 3 heads"),
        ("MultiHeadAttention", [values(2, 3, 2, 3, 4)], HEADS, "packed into one input"),
        ("nchwc.ReorderInput", [X], {}, "ORT_ENABLE_EXTENDED"),
    ],
)
def test_refusals(tmp_path, name, operands, attributes, message):
    with pytest.raises(of.ModelError, match=message):
        of.load(one_node(tmp_path, MS + name, operands, **attributes)[0])


NETWORK = """(float[N, 4, 6, 6] x) => (float[N, 8] y) {
    c = Conv<pads=[1, 1, 1, 1]>(x, filters, shift) r = LeakyRelu(c) gate = Sigmoid(r) swish = Mul(r, gate)
    pooled = AveragePool<kernel_shape=[3, 3], strides=[3, 3]>(swish) tokens = Reshape(pooled, shape)
    turned = Transpose<perm=[0, 2, 1]>(tokens) product = MatMul(turned, w) biased = Add(product, offset)
    scaled = Div(biased, root) error = Erf(scaled) lifted = Add(error, one) times = Mul(biased, lifted)
    gelu = Mul(times, half) again = MatMul(gelu, w) total = Add(again, gelu)
    normal = LayerNormalization(total, gain, gain)
    both = Concat<axis=1>(normal, gelu) flat = Flatten(both) last = Gemm(flat, head, final) y = Tanh(last) }"""
WEIGHTS = {"filters": values(8, 4, 3, 3) / 6, "shift": values(8), "w": values(8, 8) / 3, "head": values(64, 8) / 16}
WEIGHTS |= {name: values(8, seed=seed) for seed, name in enumerate(("offset", "gain", "final"), 1)}
WEIGHTS |= {"shape": ints([0, 8, 4]), "root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}


@pytest.mark.parametrize(
    ("method", "written"),
    [
        (None, {"FusedConv", "QuickGelu", "FusedMatMul", "BiasGelu", "SkipLayerNormalization", "FusedGemm"}),
        ("dynamic", {"DynamicQuantizeMatMul"}),
        ("QOperator", {"QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearAveragePool", "QGemm"}),
    ],
)
def test_what_the_optimiser_and_the_quantiser_write(tmp_path, method, written):
    path, x = standard(tmp_path, NETWORK, opset=17, **WEIGHTS), values(3, 4, 6, 6)
    if method == "dynamic":
        quantization.quantize_dynamic(path, path, reduce_range=True)
    elif method:
        quantization.quantize_static(path, path, Calibration(x), quantization.QuantFormat[method], reduce_range=True)
    options, optimised = onnxruntime.SessionOptions(), tmp_path / "optimised.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(optimised)
    onnxruntime.InferenceSession(path, options)
    assert written <= {node.op_type for node in onnx.load(optimised).graph.node}
    graph, expected = of.load(optimised), by_onnx_runtime(optimised, [x])
    for route in ("native", "onnx", "xml"):
        found = compiled(graph, route)(x)
        if method is None:
            assert_matches(found, expected)
        else:
            errors = abs(found[0] - expected[0])
            assert np.median(errors) < 1e-5 and errors.max() < np.ptp(expected[0]) / 100, route
