"""Lowered calls as an ONNX model."""

import itertools
import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opforge.backends.common.calls import Lowered, TargetCall
from opforge.backends.common.lowering import lower, shape_of
from opforge.backends.common.ranks import ranked
from opforge.backends.common.sharing import with_private_steps
from opforge.backends.common.storage import dim_name, require_metadata, require_names, with_half_weights
from opforge.backends.common.unfolding import unfolded
from opforge.backends.onnx.casts import with_early_casts
from opforge.backends.onnx.own_ranks import with_own_ranks
from opforge.backends.onnx.rules import ONNX
from opforge.core.errors import ArgumentError
from opforge.core.files import writing
from opforge.core.graph import Graph, Value
from opforge.core.types import Array
from opforge.transforms.simplify import simplify

# Protobuf stops at 2 GiB. The rest is left for the nodes.
MAX_INLINE_BYTES = 2**31 - 2**27
# Shape inference cannot read external tensors, so small ones stay in the model.
_MIN_EXTERNAL_BYTES = 1024
_MIN_SHARED_BYTES = 1024
# Offsets that are multiples of a page let a runtime map the file.
_ALIGNMENT = 4096
# The first with LayerNormalization.
OLDEST_OPSET = 17


def save_graph(graph: Graph, path: str | os.PathLike[str], opset: int, half_weights: bool) -> None:
    newest = _newest_opset()
    if not OLDEST_OPSET <= opset <= newest:
        raise ArgumentError(f"save: opset must be from {OLDEST_OPSET} to {newest}, got {opset}")
    graph = simplify(graph)
    target, padded = ONNX._replace(opset=opset), ranked(graph)
    lowered, outputs = with_own_ranks(unfolded(lower(padded.graph, target), target), padded)
    require_names(graph, lowered, "ONNX")
    require_metadata(graph, "ONNX")
    if half_weights:
        lowered = with_half_weights(lowered, "Cast", "to")
    writer = Writer(lowered, graph.inputs, outputs, opset, graph.metadata)
    with writing(path) as draft:
        writer.write(draft)


def _newest_opset() -> int:
    """That of the installed release of `onnx`, which may also know a later one that is not final."""
    return int(helper.VERSION_TABLE[-1][2])


class Writer:
    """The model's inputs and outputs take their names and types from `inputs` and `outputs`."""

    def __init__(
        self,
        lowered: Lowered,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        opset: int = ONNX.opset,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self._names = {own: value.name for own, value in zip(lowered.inputs, inputs, strict=True)}
        self._taken = {value.name for value in (*inputs, *outputs)}
        self._numbers = itertools.count()
        self._tensors: list[tuple[onnx.TensorProto, Array]] = []
        versions = [helper.make_opsetid("", opset)]
        self._model = onnx.ModelProto(
            ir_version=helper.find_min_ir_version_for(versions), producer_name="opforge", opset_import=versions
        )
        helper.set_model_props(self._model, dict(metadata or {}))
        # The weights that several graphs read, with their names once they are stored, in the outermost graph.
        self._shared: dict[Hashable, str] = {key: "" for key, count in Counter(_weights(lowered)).items() if count > 1}
        graph = self._model.graph
        graph.input.extend(map(_declaration, inputs))
        graph.output.extend(map(_declaration, outputs))
        self._fill(graph, lowered, [value.name for value in outputs])

    @property
    def is_large(self) -> bool:
        return sum(array.nbytes for _, array in self._tensors) > MAX_INLINE_BYTES

    def serialize(self) -> bytes:
        for tensor, array in self._tensors:
            tensor.raw_data = _little_endian(array).tobytes()
        return self._model.SerializeToString()

    def write(self, path: Path) -> None:
        """Write the model, and past protobuf's limit its weights beside it, under its name plus ".data"."""
        if self.is_large:
            self._move_out(path.with_name(path.name + ".data"))
        path.write_bytes(self.serialize())

    def _move_out(self, path: Path) -> None:
        large = [entry for entry in self._tensors if entry[1].nbytes >= _MIN_EXTERNAL_BYTES]
        self._tensors = [entry for entry in self._tensors if entry[1].nbytes < _MIN_EXTERNAL_BYTES]
        with path.open("wb") as stream:
            for tensor, array in large:
                stream.write(bytes(-stream.tell() % _ALIGNMENT))
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, entry in (("location", path.name), ("offset", stream.tell()), ("length", array.nbytes)):
                    tensor.external_data.add(key=key, value=str(entry))
                stream.write(_little_endian(array).data)

    def _fill(self, graph: onnx.GraphProto, lowered: Lowered, output_names: Sequence[str]) -> None:
        graph.name = self._fresh("graph")
        for value, name in zip(lowered.outputs, output_names, strict=True):
            if value.constant is None:
                self._names.setdefault(value, name)
        for call in with_private_steps(with_early_casts(lowered), "Where").calls:
            self._add_call(graph, call)
        for value, name in zip(lowered.outputs, output_names, strict=True):
            if self._name(graph, value) != name:
                graph.node.add(
                    op_type="Identity", name=self._fresh("Identity"), input=[self._names[value]], output=[name]
                )

    def _add_call(self, graph: onnx.GraphProto, call: TargetCall) -> None:
        shaped = call.op_type in ("Reshape", "Expand")
        inputs = ["" if x is None else self._name(graph, x, shaped and i == 1) for i, x in enumerate(call.inputs)]
        while not inputs[-1]:
            inputs.pop()
        outputs = [self._name(graph, value) for value in call.outputs]
        domain, _, op_type = call.op_type.rpartition(".")
        node = graph.node.add(op_type=op_type, name=self._fresh(op_type), output=outputs)
        if domain:
            node.domain = domain
            if all(known.domain != domain for known in self._model.opset_import):
                self._model.opset_import.append(helper.make_opsetid(domain, 1))
        if op_type == "Loop":
            node.input.extend(self._add_body(node, inputs, **call.attributes))
            return
        for key, setting in call.attributes.items():
            if isinstance(setting, Lowered):
                # A branch has no inputs: it reads the enclosing graph's values by name.
                self._names.update((value, inputs.pop(1)) for value in setting.inputs)
                branch = node.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g
                names = [self._fresh("result") for _ in setting.outputs]
                for value, name in zip(setting.outputs, names, strict=True):
                    branch.output.append(helper.make_tensor_value_info(name, _element_type(value.dtype), None))
                self._fill(branch, setting, names)
            else:
                setting = _element_type(setting) if isinstance(setting, np.dtype) else setting
                node.attribute.append(helper.make_attribute(key, setting))
        node.input.extend(inputs)

    def _add_body(self, node: onnx.NodeProto, inputs: list[str], body: Lowered, carries: int) -> list[str]:
        """Returns the inputs that the node keeps. Its body reads the others by name."""
        graph, own = node.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g, 2 + carries
        self._names.update(zip(body.inputs[own:], inputs[own:], strict=True))
        names = [self._fresh("result") for _ in body.outputs]
        graph.input.extend(_inner_declaration(x, self._name(graph, x)) for x in body.inputs[:own])
        # A carry that starts at a known size may go on at another.
        declared = [body.outputs[0], *body.inputs[2:own], *body.outputs[1 + carries :]]
        graph.output.extend(map(_inner_declaration, declared, names))
        self._fill(graph, body, names)
        return inputs[:own]

    def _name(self, graph: onnx.GraphProto, value: Value, is_shape: bool = False) -> str:
        if value not in self._names:
            name = self._names[value] = self._fresh("value" if value.constant is None else "constant")
            if value.constant is not None and not value.constant.size and not is_shape:
                self._add_empty(graph, value, name)
            elif value.constant is not None:
                if (key := _identity(value.constant)) in self._shared:
                    if stored := self._shared[key]:
                        self._names[value] = stored
                        return stored
                    graph, self._shared[key] = self._model.graph, name
                tensor = graph.initializer.add(
                    name=name, data_type=_element_type(value.dtype), dims=value.constant.shape
                )
                self._tensors.append((tensor, value.constant))
        return self._names[value]

    def _add_empty(self, graph: onnx.GraphProto, value: Value, name: str) -> None:
        """OpenVINO 2026.5 reads an initializer without elements as a scalar, unless it is a shape."""
        shape, zeros = self._fresh("constant"), self._fresh("value")
        graph.initializer.append(numpy_helper.from_array(np.array(shape_of(value), np.int64), shape))
        graph.node.append(helper.make_node("ConstantOfShape", [shape], [zeros], self._fresh("ConstantOfShape")))
        graph.node.append(helper.make_node("Cast", [zeros], [name], self._fresh("Cast"), to=_element_type(value.dtype)))

    def _fresh(self, stem: str) -> str:
        return next(name for number in self._numbers if (name := f"{stem}_{number}") not in self._taken)


def _weights(lowered: Lowered) -> Iterator[Hashable]:
    """The `_identity` of each large constant, once for each graph that reads it."""
    read = {x for x in (*[x for call in lowered.calls for x in call.inputs], *lowered.outputs) if x is not None}
    yield from (
        _identity(x.constant) for x in read if x.constant is not None and x.constant.nbytes >= _MIN_SHARED_BYTES
    )
    for call in lowered.calls:
        for setting in call.attributes.values():
            if isinstance(setting, Lowered):
                yield from _weights(setting)


def _identity(data: Array) -> Hashable:
    return data.ctypes.data, data.shape, data.strides, data.dtype


def _element_type(dtype: Any) -> int:
    return onnx.TensorProto.BFLOAT16 if dtype.name == "bfloat16" else helper.np_dtype_to_tensor_dtype(dtype)


def _little_endian(array: Array) -> Array:
    return array.reshape(-1).view(f"u{array.itemsize}").astype(f"<u{array.itemsize}", copy=False)


def _inner_declaration(value: Value, name: str) -> onnx.ValueInfoProto:
    """Without names of dims, which would promise a runtime one size for the whole run."""
    shape = [size if isinstance(size, int) else None for size in shape_of(value)]
    return helper.make_tensor_value_info(name, _element_type(value.dtype), shape)


def _declaration(value: Value) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else dim_name(size) for size in shape_of(value)]
    return helper.make_tensor_value_info(value.name, _element_type(value.dtype), shape)
