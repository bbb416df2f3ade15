"""Parsing the JSON programs of Paddle 3. A value is the variable `%ID`, and a list of values is a slot of several."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opforge.core.dtypes import as_dtype
from opforge.core.errors import ModelError
from opforge.core.types import TensorType
from opforge.readers import files
from opforge.readers.limits import check_nesting, check_node_count, check_result_count
from opforge.readers.paddle.program import (
    ABSENT,
    MOVE,
    PIR,
    WHILE,
    Operation,
    Program,
    Release,
    declared_type,
    ragged_error,
    with_blocks,
)
from opforge.readers.paddle.table import TABLES

GENERATION = PIR
# Operators that describe the program and compute nothing.
STRUCTURAL = ("combine", "data", "feed", "fetch", "p", "split", "assign_out_", "yield")

_ELEMENT_TYPES = {
    "0.t_bool": "bool",
    "0.t_ui8": "uint8",
    "0.t_i8": "int8",
    "0.t_i16": "int16",
    "0.t_i32": "int32",
    "0.t_i64": "int64",
    "0.t_bf16": "bfloat16",
    "0.t_f16": "float16",
    "0.t_f32": "float32",
    "0.t_f64": "float64",
    "0.t_c64": "complex64",
    "0.t_c128": "complex128",
}
_NOT_FINITE = {"INF": math.inf, "-INF": -math.inf, "NaN": math.nan}


def read_program(path: Path) -> Program:
    try:
        document = json.loads(files.read_program(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"this is not JSON, or it is truncated or damaged ({error})") from None
    if not isinstance(document, dict) or document.get("base_code", {}).get("magic") != "pir":
        raise ModelError("this is not a Paddle program: its base_code does not say 'pir'")
    entries = document["program"]["regions"][0]["blocks"][0]["ops"]
    parser = _Parser()
    parser.add_all(entries)
    # The format's version has risen by one with each release: 3.0 writes 1, and 3.3 writes 4.
    return parser.finish((3, max(document["base_code"].get("version", 1) - 1, 0)))


class _Parser:
    def __init__(self) -> None:
        self._operations: list[Operation] = []
        self._inputs: dict[str, TensorType] = {}
        self._parameters: dict[str, TensorType] = {}
        self._fetched: list[tuple[int, str, str]] = []
        # The variables of each value by its id, where 0 is an absent operand.
        self._variables: dict[int, list[str]] = {0: []}
        self._count = self._depth = 0
        # The variables that the current block defines.
        self._local: set[str] = set()

    def add_all(self, entries: Sequence[dict[str, Any]]) -> None:
        self._count += len(entries)
        check_node_count(self._count)
        for entry in entries:
            self._add(entry)

    def _add(self, entry: dict[str, Any]) -> None:
        name = entry["#"]
        if name == "p":
            # The first flag is `persistable`. Without it there is no record: so for a recurrent layer's dropout state.
            if entry.get("OA", [True])[0]:
                self._declare(self._parameters, entry["A"][3], entry["O"])
            else:
                self._define(entry["O"], [_text(entry["A"][3])])
            return
        operands = [self._operand(name, operand["%"]) for operand in entry.get("I", ())]
        results = entry.get("O", ())
        attrs = {attr["N"]: _attribute(attr["AT"], 0) for attr in entry.get("A", ())}
        if name in ("1.data", "1.feed"):
            self._declare(self._inputs, attrs["name"], results[0])
        elif name == "1.fetch":
            self._fetched.append((attrs["col"], _text(attrs["name"]), _only(operands[0])))
        elif name == "0.combine":
            self._define(results[0], [_only(operand or [ABSENT]) for operand in operands], is_new=False)
        elif name == "0.split":
            for result, variable in zip(results, operands[0], strict=True):
                self._define(result, [variable], is_new=False)
        elif name == "0.slice":
            self._define(results[0], [operands[0][attrs["index"]]], is_new=False)
        elif name == "1.assign_out_":
            self._move(operands[:1], [self._define(results[0], operands[1], is_new=False)])
        elif entry.get("regions"):
            self._add_control(name.removeprefix("1."), entry["regions"], operands, results, attrs)
        else:
            self._add_operation(name.removeprefix("1."), operands, results, attrs)

    def _add_operation(self, type: str, operands: list[list[str]], results: Any, attrs: dict[str, Any]) -> None:
        # batch_norm_ is in place only for its running statistics, which nothing after it reads.
        in_place = (type.endswith("_") and type != "batch_norm_") or type == "array_pop"
        outputs = [self._define(result, operands[0], is_new=False) for result in results[:in_place]]
        outputs += [self._define(result, _new_variables(result)) for result in results[len(outputs) :]]
        if in_place and type not in TABLES[PIR]:
            # There is no telling which operands it changes.
            outputs += operands
        self._operations.append(Operation(type, dict(enumerate(operands)), dict(enumerate(outputs)), attrs))

    def _add_control(
        self, type: str, regions: Any, operands: list[list[str]], results: Any, attrs: dict[str, Any]
    ) -> None:
        """A block's arguments and what it yields become variables that are written again, as in a legacy program."""
        messages = [block for region in regions for block in region["blocks"]]
        outputs = [self._define(result, _new_variables(result)) for result in results]
        arguments = [self._define({**a, "%": a["#"]}, [f"%{a['#']}"]) for m in messages for a in m.get("args", ())]
        inputs, yielded = {"Condition": [name for operand in operands for name in operand]}, outputs
        if type == WHILE:
            self._count += 1
            inputs["Condition"] = [f"%condition {self._count}"]
            yielded = [inputs["Condition"], *arguments]
            self._local.update(inputs["Condition"])
            self._move(operands, yielded)
        local: set[str] = set()
        blocks = [
            self._block(message["ops"], yielded if type in (WHILE, "if") else None, local) for message in messages
        ]
        declared = {} if type == WHILE else dict(enumerate(outputs))
        self._operations.append(with_blocks(Operation(type, inputs, declared, attrs), blocks, local))
        if type == WHILE:
            self._move(arguments, outputs)

    def _block(self, entries: Any, yielded: list[list[str]] | None, local: set[str]) -> list[Operation]:
        outer = self._operations, self._local
        block: list[Operation] = []
        self._operations, self._local = block, local
        self._depth += 1
        check_nesting(self._depth)
        ends = entries[-1:] if entries and entries[-1]["#"] == "2.yield" else []
        self.add_all(entries[: len(entries) - len(ends)])
        if yielded is not None:
            self._move([self._operand("yield", value["%"]) for end in ends for value in end.get("I", ())], yielded)
        self._depth -= 1
        self._operations, self._local = outer
        return block

    def _move(self, sources: Sequence[list[str]], targets: Sequence[list[str]]) -> None:
        pairs = [(_only(a or [ABSENT]), _only(b)) for a, b in zip(sources, targets, strict=True) if b != [ABSENT]]
        self._operations.append(Operation(MOVE, {0: [a for a, _ in pairs]}, {0: [b for _, b in pairs]}, {}))

    def finish(self, release: Release) -> Program:
        names = {f"%{id}": found[0] for id, found in self._variables.items() if len(found) == 1 and found != [ABSENT]}
        names |= {name: name for name in (*self._inputs, *self._parameters)}
        fetched: dict[str, str] = {}
        for _, name, variable in self._fetched:
            if fetched.setdefault(name, variable) != variable:
                raise ModelError(f"two different outputs are named {name!r}")
        outputs = [name for _, name, _ in sorted(self._fetched)]
        return Program(GENERATION, release, self._operations, self._inputs, self._parameters, outputs, names | fetched)

    def _operand(self, reader: str, id: int) -> list[str]:
        if id not in self._variables:
            raise ModelError(f"a {reader} operator reads the value %{id}, which nothing before it defines")
        return self._variables[id]

    def _define(self, result: dict[str, Any], variables: list[str], *, is_new: bool = True) -> list[str]:
        if result["%"] in self._variables:
            raise ModelError(f"the value %{result['%']} is defined twice")
        self._variables[result["%"]] = variables
        if is_new:
            self._local.update(variables)
        return variables

    def _declare(self, declared: dict[str, TensorType], name: str, result: dict[str, Any]) -> None:
        if result["TT"]["#"] != "0.t_dtensor":
            raise ModelError(f"{name!r} is a {result['TT']['#']}, but only dense tensors are supported")
        element, shape, _, lod, *_ = result["TT"]["D"]
        if any(lod):
            raise ragged_error("tensors in PIR", [name])
        if element["#"] not in _ELEMENT_TYPES:
            raise ModelError(f"{name!r} has the element type {element['#']}, which is not supported")
        # A parameter that several layers share may be listed once for each.
        if _text(name).startswith("%") or name in self._inputs or (name in self._parameters and name not in declared):
            raise ModelError(f"two values are named {name!r}")
        declared[name] = declared_type(name, as_dtype(_ELEMENT_TYPES[element["#"]]), shape)
        self._define(result, [name], is_new=False)


def _new_variables(result: dict[str, Any]) -> list[str]:
    name, type = f"%{result['%']}", result["TT"]
    if type["#"] == "0.t_vec":
        check_result_count(len(type["D"]))
        return [f"{name}[{position}]" for position in range(len(type["D"]))]
    return [ABSENT if type["#"] == "NULL" else name]


def _only(variables: list[str]) -> str:
    if len(variables) != 1:
        raise ModelError(f"an operand holds {len(variables)} tensors where one is needed")
    return variables[0]


def _text(name: Any) -> str:
    if not isinstance(name, str):
        raise ModelError(f"a name must be text, got {type(name).__name__}")
    return name


def _attribute(tagged: dict[str, Any], depth: int) -> Any:
    check_nesting(depth)
    if "VD" in tagged:
        return _NOT_FINITE[tagged["VD"]]
    if tagged["#"] == "0.a_array":
        return [_attribute(item, depth + 1) for item in tagged["D"]]
    return tagged.get("D")
