"""A program that compiles frames for the shapes that it keeps being given, and interprets the rest."""

from collections.abc import Mapping, Sequence
from typing import Any

from opforge.backends.native.program import NativeProgram
from opforge.backends.native.splitting import FRAME, with_frames
from opforge.backends.native.streams import NativeStream, Shapes
from opforge.backends.native.usual_shapes import UsualShapes
from opforge.compiler.frames.specializing import with_shapes
from opforge.core import dims
from opforge.core.errors import OpforgeError
from opforge.core.graph import Graph
from opforge.core.plans import Runner
from opforge.core.streams import Stream
from opforge.core.types import Array

# Open shapes are compiled for once they have come so many times in a row. Each compilation multiplies that.
_FIRST_STREAK, _PATIENCE = 3, 4


class CompiledProgram(NativeProgram):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        is_known = not any(x.shape is None or dims.symbols_of(x.shape) for x in graph.inputs)
        self._needed, self._streak, self._last = 1 if is_known else _FIRST_STREAK, 0, Shapes()
        # A frame, or a program with frames in it. None where compiling gains nothing.
        self._runners: dict[Shapes, Runner | None] = {}
        self.usual = UsualShapes(graph)

    def stream(
        self, states: Mapping[str, str] | None = None, *, shapes: Mapping[str, Sequence[int]] | None = None
    ) -> Stream:
        return NativeStream(self, states, shapes)

    def runner_for(self, shapes: Shapes, streak: int | None = None) -> Runner | None:
        """For checked shapes that have come `streak` times in a row. Without that, it compiles now."""
        if shapes not in self._runners and (streak is None or streak >= self._needed):
            # Threads that compile at once then share one copy of the weights.
            self._runners.setdefault(shapes, self._compiled(shapes))
            self._needed *= 1 if streak is None else _PATIENCE
        return self._runners.get(shapes)

    def has_compiled(self, shapes: Shapes) -> bool:
        return shapes in self._runners

    def _compiled(self, shapes: Shapes) -> Runner | None:
        try:
            graph = with_frames(with_shapes(self.graph, shapes))
        except OpforgeError:
            # The interpreter reports it, and only if a call gets that far.
            return None
        if graph is None:
            return None
        (first, *others) = graph.nodes
        # `==` on values would trace a comparison.
        places = [list(map(id, (*own.inputs, *own.outputs))) for own in (first, graph)]
        is_whole = first.operator is FRAME and not others and places[0] == places[1]
        return first.attrs["frame"] if is_whole else NativeProgram(graph)

    def _execute(self, inputs: list[Array], state: Any) -> tuple[Array, ...]:
        shapes = tuple([x.shape for x in inputs])
        if (run := self._runners.get(shapes)) is None:
            self._streak, self._last = self._streak * (shapes == self._last) + 1, shapes
            run = self.runner_for(shapes, self._streak)
        if run is not None:
            try:
                return run(*inputs)  # type: ignore[no-any-return]
            except OpforgeError:
                # The interpreter knows the node, and the value that is wrong.
                pass
        return super()._execute(inputs, state)
