"""Parsing the protobuf programs of Paddle 1 and 2: `.pdmodel`, and `__model__` in a fluid folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opforge.core.errors import ModelError
from opforge.core.types import TensorType
from opforge.readers import files
from opforge.readers.limits import check_node_count
from opforge.readers.paddle.messages import ProgramMessage
from opforge.readers.paddle.program import (
    LEGACY,
    Operation,
    Program,
    Release,
    declared_type,
    dtype_of_code,
    ragged_error,
)
from opforge.readers.schemas import parse

GENERATION = LEGACY
# Operators that describe the program and compute nothing.
STRUCTURAL = ("feed", "fetch")

_DENSE = 7
# The field that holds an attribute's value, by the number of its kind.
_ATTRIBUTE_FIELDS = dict(
    enumerate(
        (
            *("int", "float", "text", "ints", "floats", "texts", "bool", "bools", "block", "long", "blocks", "longs"),
            *("doubles", "variable", "variables", "double", "scalar", "scalars"),
        )
    )
)
_SCALAR_FIELDS = {1: "bool", 2: "long", 3: "double"}
# Left undecoded: tracebacks are most of a typical file.
_PROVENANCE = frozenset({"op_callstack", "op_device", "op_namescope", "op_role", "op_role_var"})


def read_program(path: Path) -> Program:
    message = parse(ProgramMessage, files.read_program(path), "a Paddle program")
    if not message.blocks:
        raise ModelError("this is not a Paddle program: it has no blocks")
    block = message.blocks[0]
    check_node_count(len(block.operations))
    dense = {variable.name: variable for variable in block.variables if variable.type.kind == _DENSE}
    operations = [_operation(operation) for operation in block.operations]
    ragged = [name for name, variable in dense.items() if variable.type.dense.lod_level > 0]
    if ragged:
        raise ragged_error(ragged)

    def type_of(name: str) -> TensorType:
        if name not in dense:
            raise ModelError(f"the variable {name!r} is read, but is not declared as a dense tensor")
        tensor = dense[name].type.dense.tensor
        return declared_type(name, dtype_of_code(tensor.dtype), list(tensor.dims))

    parameters = {name: type_of(name) for name, variable in dense.items() if variable.persistable}
    inputs, outputs = _columns(operations, "feed"), _columns(operations, "fetch")
    operations = [operation for operation in operations if operation.type not in STRUCTURAL]
    written = {name: None for operation in operations for name in operation.writes}
    if not inputs:
        # A training program has no feed operators.
        reads = (name for operation in operations for name in operation.reads)
        inputs = [name for name in reads if name in dense and name not in written and name not in parameters]
    return Program(
        GENERATION,
        _release(message.version.number),
        operations,
        {name: type_of(name) for name in inputs},
        parameters,
        outputs,
        {name: name for name in (*inputs, *parameters, *written)},
        frozenset(name for name, variable in dense.items() if variable.type.dense.tensor.dims == [1]),
    )


def _release(number: int) -> Release:
    """2.6.2 is written 2006002. Builds from source write 0, and are taken for the last release of this format."""
    return divmod(number // 1000, 1000) if number > 0 else (2, 6)


def _columns(operations: Sequence[Operation], type: str) -> list[str]:
    """The variables that are fed or fetched, in the caller's order, which need not be that of the operators."""
    found = sorted((op for op in operations if op.type == type), key=lambda op: op.attrs.get("col", 0))
    return [name for op in found for name in (op.writes if type == "feed" else op.reads)]


def _operation(message: Any) -> Operation:
    inputs, outputs = (
        {slot.name: list(slot.variables) for slot in slots if slot.variables}
        for slots in (message.inputs, message.outputs)
    )
    attrs, has_blocks = {}, False
    for attr in message.attrs:
        if attr.name in _PROVENANCE:
            continue
        if attr.kind not in _ATTRIBUTE_FIELDS:
            raise ModelError(f"the attribute {attr.name} of a {message.type} operator has the unknown kind {attr.kind}")
        field = _ATTRIBUTE_FIELDS[attr.kind]
        items = list(getattr(attr, field)) if field.endswith("s") else [getattr(attr, field)]
        has_blocks |= field.startswith("block")
        if field.startswith("variable"):
            # An attribute that is computed at run time is an operand in all but name.
            inputs[attr.name] = items
            continue
        if field.startswith("text"):
            items = [item.decode(errors="replace") for item in items]
        elif field.startswith("scalar"):
            items = [
                getattr(item, _SCALAR_FIELDS[item.kind]) if item.kind in _SCALAR_FIELDS else item for item in items
            ]
        attrs[attr.name] = items if field.endswith("s") else items[0]
    return Operation(message.type, inputs, outputs, attrs, has_blocks=has_blocks)
