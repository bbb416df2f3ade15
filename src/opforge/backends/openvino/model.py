"""Lowered calls as an OpenVINO model, and that model as IR files."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.backends.common.calls import Lowered, TargetCall
from opforge.backends.common.foreign import runtime_errors
from opforge.backends.common.lowering import lower, shape_of
from opforge.backends.common.ranks import ranked
from opforge.backends.common.sharing import with_private_steps
from opforge.backends.common.storage import dim_name, require_metadata, require_names, with_half_weights
from opforge.backends.common.unfolding import unfolded
from opforge.backends.openvino.folding import with_scaled_filters
from opforge.backends.openvino.precision import keep_precision
from opforge.backends.openvino.recurrent import is_sequence_node
from opforge.backends.openvino.rules import EXACT_DIVISION, OPENVINO, OPSET
from opforge.core.dtypes import DType, name_of
from opforge.core.extras import without_usage_reports
from opforge.core.files import explaining_failure, writing
from opforge.core.graph import Graph, Value
from opforge.transforms.simplify import simplify

with without_usage_reports():
    import openvino as ov
    from openvino.utils.node_factory import NodeFactory

_NOT_IN_XML = "\0"
_LAYOUT = ("Transpose", "Squeeze", "Unsqueeze")


def save_graph(graph: Graph, path: str | os.PathLike[str], half_weights: bool, runtime_precision: bool) -> None:
    graph = ranked(simplify(graph), tells_ranks=False).graph
    lowered = unfolded(lower(graph, OPENVINO), OPENVINO)
    require_names(graph, lowered, "OpenVINO IR")
    require_metadata(graph, "OpenVINO IR", forbidden=_NOT_IN_XML)
    if half_weights:
        # Scaled filters span a wider range, and would lose more in float16.
        lowered = with_half_weights(lowered, "Convert", "destination_type")
    elif not runtime_precision:
        lowered = with_scaled_filters(lowered)
    with runtime_errors("OpenVINO cannot write this graph"), writing(path) as draft:
        model = build_model(lowered)
        if not runtime_precision:
            keep_precision(model)
        for port, value in zip((*model.inputs, *model.outputs), (*graph.inputs, *graph.outputs), strict=True):
            port.get_tensor().set_names({value.name})
            port.get_node().set_friendly_name(value.name)
        # IR has no place for the names of dims but the model's own notes.
        for role, values in (("inputs", graph.inputs), ("outputs", graph.outputs)):
            shapes = [[size if isinstance(size, int) else dim_name(size) for size in shape_of(v)] for v in values]
            model.set_rt_info(json.dumps(shapes), ["opforge", role])
        # Where OpenVINO's own converter puts ONNX's metadata.
        for key, text in graph.metadata.items():
            model.set_rt_info(text, ["framework", key])
        size = sum(node.get_byte_size() for node in model.get_ops() if node.get_type_name() == "Constant")
        with explaining_failure(draft.with_suffix(".bin"), size):
            # OpenVINO insists on a lower-case extension.
            ov.save_model(model, draft.with_suffix(".xml"), compress_to_fp16=False)
        draft.with_suffix(".xml").replace(draft)


def build_model(lowered: Lowered, *, is_branch: bool = False) -> Any:
    factory = NodeFactory(OPSET)
    parameters = [
        ov.op.Parameter(_element_type(x.dtype), ov.PartialShape([n if isinstance(n, int) else -1 for n in shape_of(x)]))
        for x in lowered.inputs
    ]
    ports = {x: parameter.output(0) for x, parameter in zip(lowered.inputs, parameters, strict=True)}

    def port(value: Any) -> Any:
        if value not in ports:
            ports[value] = _constant(value)
        return ports[value]

    calls = with_private_steps(lowered, "Select").calls
    # A branch may be inlined, and then anything may read its outputs.
    computed_with = _read_by_computations(calls, lowered.outputs if is_branch else ())
    for call in calls:
        inputs = [port(value) for value in call.inputs]
        if any(map(is_sequence_node, Lowered([], [], [call]).walk())):
            inputs = [_with_known_sizes(factory, *pair) for pair in zip(inputs, call.inputs, strict=True)]
        if call.op_type == "If":
            outputs = _conditional(call, inputs)
        elif call.op_type == "Loop":
            outputs = _loop(inputs, **call.attributes)
        else:
            attributes = {key: _attribute(setting) for key, setting in call.attributes.items()}
            exact = attributes.pop(EXACT_DIVISION, False)
            node = factory.create(call.op_type, inputs, attributes)
            if exact:
                node.get_rt_info()[EXACT_DIVISION] = ""
            outputs = node.outputs()
        for value, output in zip(call.outputs, outputs, strict=True):
            if value in computed_with and len(shape_of(value)) < len(shape_of(call.outputs[0])):
                # OpenVINO 2026.5 moves arithmetic up to a node's result, and shapes its constant for the first result,
                # which adds axes to one of lower rank. It moves nothing past this node.
                output = factory.create("LogicalOr" if value.dtype == bool else "Maximum", [output, output]).output(0)
            ports[value] = output
    results, taken = [], set(lowered.inputs)
    for value in lowered.outputs:
        source = port(value)
        if value in taken:
            # A tensor of its own, which can have a name of its own. Where an input is itself an output, OpenVINO
            # 2026.5 writes later results into the arrays of earlier calls. It removes casts, but keeps this node.
            same = ov.op.Constant(np.zeros(len(shape_of(value)), np.int64)).output(0)
            source = factory.create("Reshape", [source, same], {"special_zero": True}).output(0)
        taken.add(value)
        results.append(ov.op.Result(source))
    return ov.Model(results, parameters, "opforge")


def _with_known_sizes(factory: Any, port: Any, value: Any) -> Any:
    """`port` with the fixed sizes of `value`. OpenVINO cannot compile a recurrent node unless it knows the features.

    It forgets every size at a Pad or a Reshape whose operand it cannot bound, and some at an If or a Loop.
    """
    shape, seen = shape_of(value), port.get_partial_shape()
    if not any(isinstance(size, int) and seen[axis].is_dynamic for axis, size in enumerate(shape)):
        return port
    pattern = ov.op.Constant(np.array([size if isinstance(size, int) else 0 for size in shape], np.int64))
    return factory.create("Reshape", [port, pattern.output(0)], {"special_zero": True}).output(0)


def _read_by_computations(calls: Sequence[TargetCall], known: Sequence[Value]) -> set[Value | None]:
    """The values that do more than reach an output, as they are or in another layout."""
    found: set[Value | None] = set(known)
    for call in reversed(calls):
        if call.op_type not in _LAYOUT or not found.isdisjoint(call.outputs):
            found.update(call.inputs)
    return found


def _conditional(call: TargetCall, inputs: list[Any]) -> list[Any]:
    node = ov.op.if_op(inputs[0])
    if_true, if_false = (build_model(call.attributes[key], is_branch=True) for key in ("then_branch", "else_branch"))
    node.set_then_body(if_true)
    node.set_else_body(if_false)
    pairs = [(p, None) for p in if_true.get_parameters()] + [(None, p) for p in if_false.get_parameters()]
    for source, pair in zip(inputs[1:], pairs, strict=True):
        node.set_input(source, *pair)
    return [node.set_output(*pair) for pair in zip(if_true.get_results(), if_false.get_results(), strict=True)]


def _loop(inputs: list[Any], body: Lowered, carries: int) -> list[Any]:
    # OpenVINO has no flag among a body's inputs.
    node, model = ov.op.loop(*inputs[:2]), build_model(body._replace(inputs=[body.inputs[0], *body.inputs[2:]]))
    node.set_function(model)
    node.set_special_body_ports([0, 0])
    parameters, results = model.get_parameters()[1:], [result.output(0) for result in model.get_results()[1:]]
    for position, (parameter, source) in enumerate(zip(parameters, inputs[2:], strict=True)):
        if position < carries:
            node.set_merged_input(parameter, source, results[position])
        else:
            node.set_invariant_input(parameter, source)
    outputs = [node.get_iter_value(result, -1) for result in results[:carries]]
    outputs += [node.get_concatenated_slices(result, 0, 1, 1, -1, 0) for result in results[carries:]]
    node.validate_and_infer_types()
    return outputs


def _element_type(dtype: DType) -> Any:
    return ov.Type.bf16 if name_of(dtype) == "bfloat16" else ov.Type(dtype)


def _attribute(setting: Any) -> Any:
    return _element_type(setting).get_type_name() if isinstance(setting, np.dtype) else setting


def _constant(value: Value) -> Any:
    assert value.constant is not None
    tensor = ov.Tensor(_element_type(value.dtype), list(value.constant.shape))
    tensor.data.view(value.dtype)[...] = value.constant
    return ov.op.Constant(tensor, shared_memory=True).output(0)
