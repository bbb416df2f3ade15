"""A frame as one function, `work`, which calls its sections.

Its first parameter points to the addresses of the weights, the arena, the inputs and the outputs.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opforge.compiler.frames.program import Branch, Loop
from opforge.compiler.frames.schedule import FrameSchedule, Section, form_of
from opforge.compiler.ir.nodes import Buffer
from opforge.compiler.llvm.nests import Scope, write_nest
from opforge.compiler.vectors.builder import Builder, Register, module_text


def frame_text(schedule: FrameSchedule, attributes: str) -> str:
    return _FrameWriter(schedule, attributes).text()


class _FrameWriter:
    def __init__(self, schedule: FrameSchedule, attributes: str) -> None:
        self.schedule, self.attributes, self.declarations = schedule, attributes, set[str]()
        self.builder = Builder("work", ["ptr", "int64", "int64"], self.declarations, attributes)
        # Each section's name, by its text.
        self.sections: dict[str, str] = {}
        # For each form, its section's name and the offsets that it was written for.
        self.forms: dict[object, tuple[str, list[int]]] = {}

    def text(self) -> str:
        b = self.builder
        b.store(self._address(self.schedule.program.fault), b.number(0, "int32"))
        self._write(self.schedule.items, Scope(b, {}, {}, {}))
        functions = [text.replace("@section(", f"@{name}(", 1) for text, name in self.sections.items()]
        return module_text([*functions, b.finish()], self.declarations)

    def _address(self, buffer: Buffer) -> Register:
        """Computed anew for each use, since there are no registers to keep hundreds in."""
        b, schedule, program = self.builder, self.schedule, self.schedule.program
        if buffer in schedule.weights or buffer in schedule.arena:
            position, offset = (
                (0, schedule.weights[buffer]) if buffer in schedule.weights else (1, schedule.arena[buffer])
            )
        else:
            position, offset = 2 + [*program.inputs, *program.outputs].index(buffer), 0
        return b.at(b.load(b.at(b.parameters[0], position, "ptr"), "ptr"), offset)

    def _write(self, items: Sequence[Any], scope: Scope) -> None:
        b = scope.builder
        for item in items:
            if isinstance(item, Section):
                self._call(item, scope.outer)
            elif isinstance(item, Loop):
                self._write(item.blocks[0], scope)
                with b.loop(0, item.steps) as step:
                    self._write(item.blocks[1], replace(scope, outer=scope.outer | {item.axis: step.opaque()}))
                self._write(item.blocks[2], scope)
            elif isinstance(item, Branch):
                holds = b.load(b.at(self._address(item.condition.buffer), int(item.condition.at.constant)), "bool")
                for condition, block in zip((holds, ~holds), item.blocks, strict=True):
                    with b.when(condition):
                        self._write(block, scope)
            else:
                write_nest(scope, item, self.schedule.blockings[item])

    def _call(self, section: Section, outer: dict[str, Register]) -> None:
        form, firsts = form_of(section, self.schedule.blockings)
        if (key := (form, *outer)) not in self.forms:
            self.forms[key] = self._function(section, list(firsts), list(outer)), list(firsts.values())
        name, written = self.forms[key]
        pairs = zip(firsts.items(), written, strict=True)
        addresses = [self.builder.at(self._address(x), first - own, x.dtype) for (x, first), own in pairs]
        self.builder.run(name, *addresses, *outer.values())

    def _function(self, section: Section, buffers: Sequence[Buffer], outer: Sequence[str]) -> str:
        b = Builder("section", ["ptr"] * len(buffers) + ["int64"] * len(outer), self.declarations, self.attributes)
        addresses = dict(zip(buffers, b.parameters, strict=False)) | {x: b.zeroed(int(x.nbytes)) for x in section.stack}
        counters = dict(zip(outer, b.parameters[len(buffers) :], strict=True))
        self._write(section.blocks[0], Scope(b, addresses, {}, counters, as_numpy=True))
        return self.sections.setdefault(b.finish(), f"section{len(self.sections)}")
