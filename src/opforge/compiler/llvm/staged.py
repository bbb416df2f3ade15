"""How each target spells the operators, and a cell's loops as Numba source.

The source holds only names and numbers of our own making, and no size.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from opforge.compiler.staged.blocks import REDUCING, Block, value_of
from opforge.compiler.staged.memory import Spot
from opforge.compiler.staged.program import Program
from opforge.compiler.staged.stages import Loop, Store

_CALLED = """
    ceil cos equal erf exp floor floor_divide less less_equal log maximum minimum not_equal remainder sigmoid sign sin
    softplus sqrt tanh where
"""
# The functions are those of `cpu.source.elementwise`. `{}` stands for all arguments.
NUMBA = {
    **{name: name + "({})" for name in _CALLED.split()},
    "abs": "absolute({0})",
    "add": "{0} + {1}",
    "divide": "{0} / {1}",
    "greater": "less({1}, {0})",
    "greater_equal": "less_equal({1}, {0})",
    "isnan": "not_equal({0}, {0})",
    "logical_and": "{0} * {1}",
    "logical_not": "1.0 - {0}",
    "logical_or": "maximum({0}, {1})",
    "logical_xor": "not_equal({0}, {1})",
    "multiply": "{0} * {1}",
    "negative": "negative({0})",
    "pow": "power({0}, {1})",
    "relu": "at_least({0}, 0.0)",
    "round": "nearest({0})",
    "spread": "{0}",
    "stop_gradient": "{0}",
    "subtract": "{0} - {1}",
    "with_gradient_of": "{0}",
}
# The functions that are not Triton's own are those of `gpu.cell_functions`.
_RELATIONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
TRITON = {
    **NUMBA,
    **{name: f"tl.{name}({{0}})" for name in ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "sin")},
    **{name: f"truth({{0}} {relation} {{1}})" for name, relation in _RELATIONS.items()},
    "isnan": "truth({0} != {0})",
    "logical_xor": "truth({0} != {1})",
    "negative": "-{0}",
    "relu": "tl.where({0} < 0.0, 0.0, {0})",
    "sqrt": "tl.sqrt_rn({0})",
    "where": "tl.where({0} != 0.0, {1}, {2})",
}
# A reduction's value for no units, and how it takes in more.
_REDUCTIONS = {"sum": ("0.0", "{0} + {1}"), "max": ("-inf", "maximum({0}, {1})")}


class Source(NamedTuple):
    """`text` defines a function for each loop. Its table `n` holds a range of units, then the offsets in `tables`."""

    text: str
    tables: list[list[int]]


def spelled(spellings: Mapping[str, str], block: Block, names: Mapping[Block, str]) -> str:
    spelling, arguments = spellings[block.op], [names[arg] for arg in block.args]
    return spelling.format(", ".join(arguments)) if "{}" in spelling else spelling.format(*arguments)


def numba_source(program: Program, backward: bool) -> Source:
    writers = [_NumbaLoop(loop, program.numbers) for loop in program.loops(backward)]
    functions = ["\n".join(writer.lines(f"loop_{position}")) for position, writer in enumerate(writers)]
    return Source("\n\n".join(functions) + "\n", [writer.table for writer in writers])


class _NumbaLoop:
    """Numbers per row come first, then the loop over units, then the results of its reductions."""

    def __init__(self, loop: Loop, numbers: Mapping[Block, Spot]) -> None:
        self.loop, self.loads = loop, {**numbers, **loop.loads}
        self.names = {block: f"{'v' if block.width else 's'}{position}" for position, block in enumerate(loop.blocks)}
        self.table = [0, loop.width]
        self.places: dict[str, int] = {}

    def lines(self, name: str) -> Iterator[str]:
        before, inside, after = list[str](), list[str](), list[str]()
        for block in self.loop.blocks:
            own = self.names[block]
            if block.op in REDUCING and block not in self.loads:
                neutral, combine = _REDUCTIONS[block.op]
                before.append(f"{own} = constant({neutral})")
                inside.append(
                    f"{own} = " + combine.format(own, f"within({self.names[block.args[0]]}, n[1] - j, {neutral})")
                )
                after += [f"{own} = {block.op}_of_lanes({own})", *self._stores(block)]
            else:
                (inside if block.width else before).extend([f"{own} = {self._value(block)}", *self._stores(block)])
        yield f"def {name}(frame, n, first, last):"
        yield "    for row in range(first, last):"
        yield from (f"        {place} = line_of(frame, {number}, row)" for place, number in self.places.items())
        yield from (f"        {line}" for line in before)
        yield "        for j in range(n[0], n[1], lanes):"
        yield from (f"            {line}" for line in inside)
        yield from (f"        {line}" for line in after)

    def _value(self, block: Block) -> str:
        if block in self.loads:
            return (
                f"read({self._at(self.loads[block])}, j)" if block.width else f"read_one({self._at(self.loads[block])})"
            )
        return f"constant({value_of(block)!r})" if block.op == "number" else spelled(NUMBA, block, self.names)

    def _stores(self, block: Block) -> Iterator[str]:
        for store in self.loop.stores.get(block, ()):
            yield ("if is_training(frame): " if store.only_training else "") + self._store(block, store)

    def _store(self, block: Block, store: Store) -> str:
        at, value = self._at(store.spot), self.names[block]
        if block.width is None:
            return f"write_one({at}, {value})"
        value = f"read({at}, j) + {value}" if store.adds else value
        return f"{'write_exactly' if store.exact else 'write'}({at}, j, {value})"

    def _at(self, spot: Spot) -> str:
        self.places[spot.place.name.lower()] = int(spot.place)
        self.table.append(spot.offset)
        return f"{spot.place.name.lower()}, n, {len(self.table) - 1}"
