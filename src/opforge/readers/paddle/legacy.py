"""Parsing the protobuf programs of Paddle 1 and 2: `.pdmodel`, and `__model__` in a fluid folder."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from opforge.core import dims
from opforge.core.errors import ModelError
from opforge.core.types import TensorType
from opforge.readers import files
from opforge.readers.limits import check_nesting, check_node_count
from opforge.readers.paddle.messages import ProgramMessage
from opforge.readers.paddle.program import (
    LEGACY,
    WHILE,
    Operation,
    Program,
    Release,
    declared_type,
    dtype_of_code,
    lengths_name,
    ragged_error,
    with_blocks,
)
from opforge.readers.schemas import parse

GENERATION = LEGACY
# Operators that describe the program and compute nothing.
STRUCTURAL = ("feed", "fetch")

_DENSE, _ARRAY = 7, 13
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
    check_node_count(sum(len(block.operations) for block in message.blocks))
    blocks = _Blocks(message.blocks)
    operations = blocks.read(0, 0)
    # A nested block may declare parameters too.
    declared = [v for index, block in enumerate(message.blocks) for v in block.variables if v.persistable or not index]
    dense = {variable.name: variable for variable in reversed(declared) if variable.type.kind == _DENSE}
    everywhere = [v for block in message.blocks for v in block.variables if v.type.kind == _DENSE]
    nested = [variable.name for variable in everywhere if variable.type.dense.lod_level > 1]
    if nested:
        raise ragged_error("tensors of several levels", nested)
    ragged = frozenset(variable.name for variable in everywhere if variable.type.dense.lod_level == 1)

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
        _input_types({name: type_of(name) for name in inputs}, ragged, dense),
        parameters,
        outputs,
        {name: name for name in (*inputs, *parameters, *written)},
        frozenset(variable.name for variable in everywhere if variable.type.dense.tensor.dims == [1]),
        ragged,
    )


def _input_types(
    declared: Mapping[str, TensorType], ragged: Container[str], taken: Container[str]
) -> dict[str, TensorType]:
    """A ragged input becomes a padded one and its lengths. Paddle lets each have rows and steps of its own."""
    types, count = {}, 0
    for name, type in declared.items():
        types[name] = type
        if name in ragged:
            if lengths_name(name) in taken:
                raise ModelError(f"the lengths of {name!r} need the name {lengths_name(name)!r}, which is taken")
            count += 1
            rows, steps = (dims.symbol(f"{letter}{count if count > 1 else ''}") for letter in "BT")
            types[name] = TensorType(type.dtype, (rows, steps, *(type.shape or ())[1:]))
            types[lengths_name(name)] = TensorType("int64", (rows,))
    return types


class _Blocks:
    """A program lists its blocks side by side, and an operator names its own by number."""

    def __init__(self, messages: Sequence[Any]) -> None:
        self._messages, self._unused = messages, set(range(len(messages)))
        self._arrays = {v.name for block in messages for v in block.variables if v.type.kind == _ARRAY}

    def read(self, index: int, depth: int) -> list[Operation]:
        check_nesting(depth)
        if index not in self._unused:
            raise ModelError(f"an operator names the block {index}, which is missing or belongs to another")
        self._unused.remove(index)
        block = self._messages[index]
        # An array starts empty where it is declared.
        arrays = [variable.name for variable in block.variables if variable.type.kind == _ARRAY]
        creations = [Operation("create_array", {}, {"Out": [name]}, {}) for name in arrays]
        return creations + [self._completed(*_operation(message), depth) for message in block.operations]

    def _completed(self, operation: Operation, indices: Sequence[int], depth: int) -> Operation:
        """The operation with what the file leaves implicit."""
        if operation.type == "write_to_array":
            return operation._replace(inputs={**operation.inputs, "Array": operation.writes})
        if operation.type == "slice" and not self._arrays.isdisjoint(operation.inputs.get("Input", ())):
            return operation._replace(
                type="slice_array_dense" if self._arrays.isdisjoint(operation.writes) else "slice_array"
            )
        if not indices:
            return operation
        blocks = [self.read(index, depth + 1) for index in indices]
        local = {v.name for index in indices for v in self._messages[index].variables if not v.persistable}
        if operation.type in (WHILE, "conditional_block"):
            # What these declare to read and write is loose, so their blocks are asked.
            condition = operation.inputs.get("Condition") or operation.inputs.get("Cond", [])
            operation = operation._replace(inputs={"Condition": condition}, outputs={})
            blocks += [[]] * (operation.type != WHILE)
        return with_blocks(operation, blocks, local)


def _release(number: int) -> Release:
    """2.6.2 is written 2006002. Builds from source write 0, and are taken for the last release of this format."""
    return divmod(number // 1000, 1000) if number > 0 else (2, 6)


def _columns(operations: Sequence[Operation], type: str) -> list[str]:
    """The variables that are fed or fetched, in the caller's order, which need not be that of the operators."""
    found = sorted((op for op in operations if op.type == type), key=lambda op: op.attrs.get("col", 0))
    return [name for op in found for name in (op.writes if type == "feed" else op.reads)]


def _operation(message: Any) -> tuple[Operation, list[int]]:
    """An operation, and the numbers of its blocks."""
    inputs, outputs = (
        {slot.name: list(slot.variables) for slot in slots if slot.variables}
        for slots in (message.inputs, message.outputs)
    )
    attrs, blocks = {}, []
    for attr in message.attrs:
        if attr.name in _PROVENANCE:
            continue
        if attr.kind not in _ATTRIBUTE_FIELDS:
            raise ModelError(f"the attribute {attr.name} of a {message.type} operator has the unknown kind {attr.kind}")
        field = _ATTRIBUTE_FIELDS[attr.kind]
        items = list(getattr(attr, field)) if field.endswith("s") else [getattr(attr, field)]
        blocks += items if field.startswith("block") else []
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
    return Operation(message.type, inputs, outputs, attrs), blocks
