"""A frame's nests, cut into small functions, and the places of its buffers in one arena.

LLVM's time grows faster than a function's length. Small functions also repeat, since a model repeats its layers, and
are then compiled once.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opforge.compiler.frames.program import Branch, Control, FrameProgram, Loop, walk
from opforge.compiler.ir.nodes import SMALL_BUFFER, Apply, Buffer, Element, Expression, Nest, Phase, Statement
from opforge.compiler.ir.verifying import verify_nests, verify_statement
from opforge.compiler.schedule.arena import LINE, first_fit, in_lines
from opforge.compiler.schedule.blocking import Blocking, Machine, blocking
from opforge.compiler.schedule.fusion import mark_private, nests_of
from opforge.compiler.schedule.phases import is_product

# A statement joins only one of the last few nests, so that each layer's stay together.
_REACH = 3
# In statements: a function of nests without loops, and a loop over steps that is one function.
_STRAIGHT_LENGTH, _LOOP_LENGTH = 24, 200
# A product of so many terms, which comes so many times, is worth a function of its own.
_SHARED_TERMS, _SHARED_COUNT = 256, 16


@dataclass(eq=False)
class Section(Control):
    """A function of its one block. LLVM turns the buffers on its `stack` into registers."""

    stack: list[Buffer] = field(default_factory=list)


@dataclass
class FrameSchedule:
    """Offsets are in bytes. The arena's first line holds the fault."""

    program: FrameProgram
    items: list[Any]
    blockings: dict[Nest, Blocking]
    arena: dict[Buffer, int]
    arena_bytes: int
    weights: dict[Buffer, int]
    weight_bytes: int


def schedule(program: FrameProgram, machine: Machine) -> FrameSchedule:
    _verify(program.statements, {}, {program.fault, *program.inputs, *program.weights})
    items = _nested(program.statements)
    nests = [item for item in walk(items) if isinstance(item, Nest)]
    conditions = _conditions(items)
    mark_private(nests, [program.fault, *program.outputs, *conditions])
    verify_nests(nests)
    blockings = {nest: blocking(nest, machine, _across_results(nest)) for nest in nests}
    straight = {nest for nest, own in blockings.items() if not own.loops(nest.axes)}
    items = _in_sections(items, straight - _repeated_products(nests))
    outside = {program.fault, *program.inputs, *program.outputs, *program.weights}
    _fill_stacks(items, straight, {*outside, *conditions})
    lives = _lives(items)
    arena, end = first_fit([(x, *span) for x, span in lives.items() if x not in outside], LINE)
    used = [x for x in lives if x in program.weights]
    ends = list(itertools.accumulate([int(in_lines(x.nbytes)) for x in used], initial=0))
    weights = dict(zip(used, ends, strict=False))
    return FrameSchedule(program, items, blockings, arena | {program.fault: 0}, end, weights, ends[-1])


def elements_of(items: Sequence[Any]) -> Iterator[tuple[Nest, Element]]:
    """Those in memory."""
    for nest in [item for item in walk(items) if isinstance(item, Nest)]:
        for own in nest.statements:
            yield from ((nest, x) for x in (*own.loads, own.target) if x.buffer not in nest.private)


def form_of(section: Section, blockings: dict[Nest, Blocking]) -> tuple[object, dict[Buffer, int]]:
    """All that shapes a section's code, and the first offset that it uses in each buffer that it is passed.

    Sections of one form differ only in those offsets, as the steps of an unrolled loop do.
    """
    numbers, firsts = dict[Buffer, int](), dict[Buffer, int]()

    def form(x: Expression | None, nest: Nest) -> object:
        if isinstance(x, Apply):
            return x.op, x.dtype, *[form(own, nest) for own in x.operands]
        if not isinstance(x, Element):
            return x
        place = "register" if x.buffer in nest.private else "stack" if x.buffer in section.stack else "memory"
        first = firsts.setdefault(x.buffer, int(x.at.constant)) if place == "memory" else 0
        buffer = numbers.setdefault(x.buffer, len(numbers)), x.dtype, x.buffer.size, place
        return buffer, x.at.terms, x.at.constant - first, form(x.shift, nest)

    found: list[object] = []
    for item in walk(section.blocks[0]):
        if isinstance(item, Loop):
            found.append((item.axis, item.steps, *map(len, item.blocks)))
        else:
            own = [
                (form(s.target, item), form(s.value, item), s.combine, s.continues, s.serial) for s in item.statements
            ]
            found.append((item.axes, repr(blockings[item]), *own))
    return tuple(found), firsts


def _across_results(nest: Nest) -> list[str]:
    """A product was laid out for its vectors, so they do not run along the other axes of its result."""
    first = nest.statements[0]
    is_laid_out = is_product(first) and not first.continues
    return [axis for axis, stride in first.target.at.terms if stride != 1] if is_laid_out else []


def _verify(items: Sequence[Any], outer: dict[str, Any], written: set[Buffer]) -> None:
    for item in items:
        if isinstance(item, Statement):
            verify_statement(item, outer, written)
        for position, block in enumerate(item.blocks if isinstance(item, Control) else ()):
            _verify(
                block, outer | ({item.axis: item.steps} if isinstance(item, Loop) and position == 1 else {}), written
            )


def _nested(items: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    for is_control, own in itertools.groupby(items, lambda item: isinstance(item, Control)):
        if is_control:
            found += [replace(item, blocks=list(map(_nested, item.blocks))) for item in own]
        else:
            found += nests_of(Phase.STEP, [replace(statement, phase=Phase.STEP) for statement in own], _REACH)
    return found


def _repeated_products(nests: Sequence[Nest]) -> set[Nest]:
    """Those of an unrolled loop."""
    products = [
        nest
        for nest in nests
        if is_product(nest.statements[0]) and math.prod(int(size) for _, size in nest.axes) >= _SHARED_TERMS
    ]
    counts = Counter(nest.axes for nest in products)
    return {nest for nest in products if counts[nest.axes] >= _SHARED_COUNT}


def _conditions(items: Sequence[Any]) -> list[Buffer]:
    return [item.condition.buffer for item in walk(items) if isinstance(item, Branch)]


def _length(items: Sequence[Any]) -> int:
    return sum(len(item.statements) for item in walk(items) if isinstance(item, Nest))


def _in_sections(items: Sequence[Any], straight: set[Nest]) -> list[Any]:
    found: list[Any] = []
    for item in items:
        last = found[-1].blocks[0] if found and isinstance(found[-1], Section) else []
        if item in straight and last and last[-1] in straight and _length(last) < _STRAIGHT_LENGTH:
            last.append(item)
        elif isinstance(item, Nest) or (_length([item]) <= _LOOP_LENGTH and not _conditions([item])):
            found.append(Section([[item]]))
        else:
            found.append(replace(item, blocks=[_in_sections(block, straight) for block in item.blocks]))
    return found


def _fill_stacks(items: Sequence[Any], straight: set[Nest], excluded: set[Buffer]) -> None:
    homes: dict[Buffer, set[Section | None]] = defaultdict(set)
    for section in [item for item in walk(items) if isinstance(item, Section)]:
        for nest, x in elements_of([section]):
            is_fixed = (
                nest in straight and x.shift is None and {axis for axis, _ in x.at.terms} <= dict(nest.axes).keys()
            )
            homes[x.buffer].add(section if is_fixed and int(x.buffer.size) <= SMALL_BUFFER else None)
    for buffer, (home, *others) in homes.items():
        if home is not None and not others and buffer not in excluded:
            home.stack.append(buffer)


def _lives(items: Sequence[Any]) -> dict[Buffer, tuple[int, int]]:
    """Each buffer's first and last use. All of a loop counts as one use."""
    lives: dict[Buffer, tuple[int, int]] = {}

    def uses(items: Sequence[Any]) -> Iterator[list[Buffer]]:
        for item in items:
            if isinstance(item, Branch):
                yield [item.condition.buffer]
                yield from uses([*item.blocks[0], *item.blocks[1]])
            else:
                stacks = {x for own in walk([item]) if isinstance(own, Section) for x in own.stack}
                yield [x.buffer for _, x in elements_of([item]) if x.buffer not in stacks] + _conditions([item])

    for time, buffers in enumerate(uses(items)):
        lives |= {x: (lives.get(x, (time,))[0], time) for x in buffers}
    return lives
