"""Checking a node against its operator's schema, which also supplies the defaults of attributes."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from onnx import AttributeProto, NodeProto, defs, helper

from opforge.core.errors import ModelError
from opforge.readers.limits import check_result_count
from opforge.readers.nodes import Attributes
from opforge.readers.onnx.declarations import SCHEMAS
from opforge.readers.onnx.sequence import Item, TensorSequence
from opforge.readers.onnx.structure import operator_name
from opforge.readers.onnx.tensors import Storage, type_string

# Before it, broadcasting and several attributes had other rules.
_OLDEST_OPSET = 7
_OPTIONAL = defs.OpSchema.FormalParameterOption.Optional
_VARIADIC = defs.OpSchema.FormalParameterOption.Variadic
# By operator, the attributes of which ONNX allows more values than are implemented. The default comes first.
_IMPLEMENTED: dict[str, dict[str, tuple[Any, ...]]] = {
    "BatchNormalization": {"spatial": (1,), "training_mode": (0,)},
    **{
        name: {"stash_type": (1,)}
        for name in ("LayerNormalization", "Range", "RMSNormalization", "SimplifiedLayerNormalization")
    },
    **{name: {"reduction": ("none", "add", "mul", "max", "min")} for name in ("ScatterElements", "ScatterND")},
}


class _Formal(NamedTuple):
    name: str
    # Inputs with the same type variable have the same dtype.
    variable: str
    types: frozenset[str]
    optional: bool
    homogeneous: bool


class Signature:
    def __init__(self, schema: defs.OpSchema) -> None:
        self._inputs = [
            _Formal(f.name, f.type_str, frozenset(f.types), f.option == _OPTIONAL, f.is_homogeneous)
            for f in schema.inputs
        ]
        self._named_inputs = sum(formal.option != _VARIADIC for formal in schema.inputs)
        self._input_counts = range(schema.min_input, schema.max_input + 1)
        self._output_counts = range(schema.min_output, schema.max_output + 1)
        self._kinds = {name: int(spec.type) for name, spec in schema.attributes.items()}  # type: ignore[call-overload]
        defaults = {name: attribute.default_value for name, attribute in schema.attributes.items()}
        self._defaults = {name: _decoded(default) for name, default in defaults.items() if default.type}

    def operands(self, node: NodeProto, inputs: Sequence[Item | None]) -> list[Item | None]:
        """The node's inputs, checked, with None for each optional one that it leaves out."""
        if len(inputs) not in self._input_counts or len(node.output) not in self._output_counts:
            raise ModelError(f"the operator cannot have {len(inputs)} input(s) and {len(node.output)} output(s)")
        check_result_count(len(node.output))
        operands = [*inputs, *[None] * (self._named_inputs - len(inputs))]
        bound: dict[str, Item] = {}
        for position, value in enumerate(operands):
            formal = self._inputs[min(position, len(self._inputs) - 1)]
            if value is None:
                if not formal.optional:
                    raise ModelError(f"the input {formal.name} is missing")
            elif isinstance(value, TensorSequence):
                kind, noun = ("optional", "an optional") if value.is_optional else ("seq", "a sequence of")
                if f"{kind}({type_string(value.dtype)})" not in formal.types:
                    raise ModelError(f"the input {formal.name} cannot be {noun} {value.dtype} at this opset")
            elif type_string(value.dtype) not in formal.types:
                raise ModelError(f"the input {formal.name} cannot be {value.dtype} at this opset")
            elif formal.homogeneous and (first := bound.setdefault(formal.variable, value)).dtype != value.dtype:
                raise ModelError(f"the input {formal.name} must be {first.dtype} like the others, got {value.dtype}")
        return operands

    def attributes(self, node: NodeProto, storage: Storage) -> Attributes:
        given = {}
        for attribute in node.attribute:
            name = attribute.name
            if name not in self._kinds:
                raise ModelError(f"the operator has no attribute {name!r} at this opset")
            if name in given or attribute.type != self._kinds[name]:
                raise ModelError(f"the attribute {name} is repeated or has the wrong type")
            given[name] = storage.array(attribute.t) if attribute.type == AttributeProto.TENSOR else _decoded(attribute)
        attributes = Attributes(self._defaults | given, ignored=self._defaults.keys() - given.keys())
        # `unsupported_attributes` has not seen those that the call of a function passes in.
        for name, allowed in _IMPLEMENTED.get(operator_name(node), {}).items():
            attributes.choice(name, *allowed)
        return attributes


def unsupported_attributes(nodes: Iterable[NodeProto]) -> Iterator[tuple[str, str, Any]]:
    """The operator, name and value of each attribute whose value is not implemented."""
    for node in nodes:
        implemented = _IMPLEMENTED.get(operator_name(node), {})
        for attribute in node.attribute if implemented else ():
            is_limited = attribute.name in implemented and not attribute.ref_attr_name
            if is_limited and _decoded(attribute) not in implemented[attribute.name]:
                yield node.op_type, attribute.name, _decoded(attribute)


@functools.lru_cache(maxsize=1024)
def signature(op_type: str, opset: int) -> Signature:
    if op_type in SCHEMAS:
        return Signature(SCHEMAS[op_type])
    if op_type == "LayerNormalization":
        # ONNX Runtime had it before ONNX did, and its optimiser writes it at any opset.
        opset = max(opset, 17)
    try:
        schema = defs.get_schema(op_type, opset)
    except defs.SchemaError:
        raise ModelError(f"the operator does not exist at opset {opset}") from None
    if opset < _OLDEST_OPSET and schema.since_version != defs.get_schema(op_type, _OLDEST_OPSET).since_version:
        raise ModelError(f"the operator's form at opset {opset} is not supported, only from opset {_OLDEST_OPSET} on")
    return Signature(schema)


def _decoded(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode() for item in value]
    return value.decode() if attribute.type == AttributeProto.STRING else value
