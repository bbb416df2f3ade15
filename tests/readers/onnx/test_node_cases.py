"""ONNX's own node tests, natively, at their own tolerances. The counts are those in docs/reference/onnx.md."""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import opforge as of
from opforge.readers.onnx import OPERATORS, random
from opforge.testing import assert_matches
from tests.readers.onnx.building import saved

HEADLINE = {"ReverseSequence", "Reshape", "GRU", "LSTM", "RNN"}
# Bernoulli's tests expect one particular draw.
CHECKED = {name for name in OPERATORS if name not in random.CONVERTERS}
# No node test reaches these. They have tests of their own.
WITHOUT_NODE_TESTS = {*random.CONVERTERS, "Optional"}
WITHOUT_NODE_TESTS |= {"ConcatFromSequence", "SequenceAt", "SequenceEmpty", "SequenceErase", "SequenceLength"}
# Each release of onnx adds tests, so exact counts hold for this one only.
COUNTED_WITH = "1.24"
OUTCOMES = ("passed", "passed with constant axes", "passed with tensors for sequences", "refused")
COUNTS = dict(zip(OUTCOMES, (931, 104, 15, 141), strict=True))
EXPANDED_COUNTS = dict(zip(OUTCOMES, (509, 41, 6, 48), strict=True))
ONLY_TO_ROUNDING = 19


def operators_of(graph):
    for node in graph.node:
        yield f"{node.domain}{node.op_type}"
        for attribute in node.attribute:
            yield from operators_of(attribute.g)


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def assert_within_case_tolerance(case, results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, wanted)
        else:
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(actual.astype(np.float64), wanted.astype(np.float64), rtol, case.atol)


def run(model, inputs, folder):
    try:
        graph = of.load(saved(folder, model))
    except of.ModelError as error:
        assert "damaged or unsupported" not in str(error), "a refusal must give its reason"
        return None
    return of.compile(graph)(*map(as_array, inputs))


def with_constant_axes(model, inputs):
    """The tests pass axes, steps and flags as inputs of the model, where exporters write constants."""
    frozen, remaining = onnx.ModelProto.FromString(model.SerializeToString()), []
    for position, (info, x) in enumerate(zip(model.graph.input, inputs, strict=True)):
        if position and isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "ib" and x.ndim < 2:
            frozen.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), info.name))
        else:
            remaining.append(x)
    return frozen, remaining


def with_tensors_for_sequences(model, inputs, outputs):
    """A sequence input is built from tensors inside the model, and a sequence output is its length and its elements."""
    graph, make = model.graph, onnx.helper
    before, after, taken, given, arrays, expected = [], [], [], [], [], []
    for info, x in zip(graph.input, inputs, strict=True):
        if info.type.HasField("sequence_type"):
            names = [f"{info.name} {i}" for i in range(len(x))]
            dtype = info.type.sequence_type.elem_type.tensor_type.elem_type
            taken += [make.make_tensor_value_info(n, dtype, e.shape) for n, e in zip(names, x, strict=True)]
            node = ("SequenceConstruct", {}) if x else ("SequenceEmpty", {"dtype": dtype})
            before.append(make.make_node(node[0], names, [info.name], **node[1]))
            arrays += x
        else:
            taken.append(info)
            arrays.append(x)
    for info, y in zip(graph.output, outputs, strict=True):
        names, results = [info.name], [y]
        if info.type.HasField("sequence_type"):
            names, results = [f"{info.name} {i}" for i in range(len(y) + 1)], [*y, np.int64(len(y))]
            for i, name in enumerate(names[:-1]):
                after.append(
                    make.make_node("Constant", [], [f"{name} at"], value=onnx.numpy_helper.from_array(np.array(i)))
                )
                after.append(make.make_node("SequenceAt", [info.name, f"{name} at"], [name]))
            after.append(make.make_node("SequenceLength", [info.name], names[-1:]))
        given += map(make.make_empty_tensor_value_info, names)
        expected += results
    wrapped = make.make_graph([*before, *graph.node, *after], graph.name, taken, given, graph.initializer)
    return make.make_model(wrapped, opset_imports=model.opset_import), arrays, expected


def variants(case):
    ((inputs, outputs),) = case.data_sets
    yield "passed", case.model, inputs, outputs
    if any(info.type.HasField("sequence_type") for info in (*case.model.graph.input, *case.model.graph.output)):
        yield "passed with tensors for sequences", *with_tensors_for_sequences(case.model, inputs, outputs)
    else:
        yield "passed with constant axes", *with_constant_axes(case.model, inputs), outputs


def outcome(case, folder, compare=assert_within_case_tolerance):
    for label, model, inputs, outputs in variants(case):
        results = run(model, inputs, folder)
        if results is not None:
            try:
                compare(case, results, [as_array(y) for y in outputs])
            except AssertionError as error:
                error.add_note(f"in {case.name}")
                raise
            return label
    return "refused"


# One test, because building the cases takes longer than running them, and every worker would do it again.
def test_every_node_test_of_a_claimed_operator_passes_or_is_refused(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if set(operators_of(case.model.graph)) <= CHECKED]
    if onnx.__version__.startswith("1.23"):
        # These expected results that do not align the corners. onnx 1.24 corrected them.
        cases = [case for case in cases if not re.search("downsample_scales_.*_align_corners", case.name)]
    own = [case for case in cases if "_expanded" not in case.name]
    outcomes = {case.name: outcome(case, tmp_path) for case in own}

    headline = [case.name for case in own if set(operators_of(case.model.graph)) <= HEADLINE]
    assert len(headline) >= 31
    assert {outcomes[name] for name in headline} == {"passed"}
    working = {name for case in own if outcomes[case.name] != "refused" for name in operators_of(case.model.graph)}
    assert working == set(filter(onnx.defs.has, OPERATORS)) - WITHOUT_NODE_TESTS

    # These spell out one operator in simpler ones but expect its unrounded result, which a few cannot reach.
    def to_rounding(case, results, expected):
        try:
            assert_within_case_tolerance(case, results, expected)
        except AssertionError:
            assert_matches(results, expected)
            rounded.append(case.name)

    rounded = []
    expanded = Counter(outcome(case, tmp_path, to_rounding) for case in cases if "_expanded" in case.name)
    if not onnx.__version__.startswith(COUNTED_WITH):
        pytest.skip(f"no test gave a wrong answer, but the counts are those of onnx {COUNTED_WITH}")
    assert (Counter(outcomes.values()), len(headline)) == (COUNTS, 31)
    assert (expanded, len(rounded)) == (EXPANDED_COUNTS, ONLY_TO_ROUNDING)


def test_the_manual_lists_the_operators():
    manual = (Path(__file__).parents[3] / "docs/reference/onnx.md").read_text(encoding="utf-8")
    listed = []
    for heading, domain in (("| Family |", ""), ("| Kind |", "com.microsoft.")):
        table = manual.partition(heading)[2].partition("\n\n")[0]
        listed += [domain + name.strip() for line in table.splitlines()[2:] for name in line.split("|")[2].split(",")]
    assert sorted(listed) == sorted(OPERATORS)
