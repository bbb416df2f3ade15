"""A program that compiles frames for some shapes, and interprets the rest.

A call's route is settled when its shapes first come, so that the same inputs always give the same bits.
"""

import contextlib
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

# With open shapes, so many are compiled for on trust. Calls that repeat their shapes this often in a row earn one more
# compilation, and the next takes some times as many.
_TRUSTED, _FIRST_STREAK, _PATIENCE = 2, 3, 4
# Further shapes are interpreted.
_MOST_ROUTES = 4096


class CompiledProgram(NativeProgram):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._is_known = not any(x.shape is None or dims.symbols_of(x.shape) for x in graph.inputs)
        self._credit, self._needed, self._streak, self._last = _TRUSTED, _FIRST_STREAK, 0, Shapes()
        # A frame, or a program with frames in it. None where compiling gains nothing.
        self._runners: dict[Shapes, Runner | None] = {}
        self._routes: dict[Shapes, Runner | None] = {}
        self.usual = UsualShapes(graph)

    def stream(
        self, states: Mapping[str, str] | None = None, *, shapes: Mapping[str, Sequence[int]] | None = None
    ) -> Stream:
        return NativeStream(self, states, shapes)

    def runner_for(self, shapes: Shapes, streak: int | None = None) -> Runner | None:
        """For checked shapes that a stream has had `streak` times in a row. Without that, it compiles now."""
        if shapes not in self._runners and (streak is None or streak >= self._needed):
            # Threads that compile at once then share one copy of the weights.
            self._runners.setdefault(shapes, self._compiled(shapes))
            self._needed *= 1 if streak is None else _PATIENCE
        return self._runners.get(shapes)

    def has_compiled(self, shapes: Shapes) -> bool:
        return shapes in self._runners

    def _compiled(self, shapes: Shapes, only_short: bool = False) -> Runner | None:
        try:
            graph = with_frames(with_shapes(self.graph, shapes), only_short=only_short)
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
        run = self._routes[shapes] if shapes in self._routes else self._new_route(shapes)
        self._streak, self._last = self._streak * (shapes == self._last) + 1, shapes
        if self._streak >= self._needed and run is not None and not self._credit:
            self._credit, self._needed = 1, self._needed * _PATIENCE
        if run is not None:
            try:
                return run(*inputs)  # type: ignore[no-any-return]
            except OpforgeError:
                # The interpreter knows the node, and the value that is wrong.
                pass
        return super()._execute(inputs, state)

    def call_by(self, run: Runner | None, inputs: list[Array]) -> tuple[Array, ...]:
        """For checked inputs, with a runner for their shapes."""
        if run is not None:
            with contextlib.suppress(OpforgeError):
                return run(*inputs)  # type: ignore[no-any-return]
        shapes = tuple([x.shape for x in inputs])
        if len(self._routes) < _MOST_ROUTES:
            # A stream decides for itself what is compiled.
            self._routes.setdefault(shapes, run)
        return self(*inputs)

    def _new_route(self, shapes: Shapes) -> Runner | None:
        if len(self._routes) >= _MOST_ROUTES:
            return None
        if self._is_known:
            self.runner_for(shapes)
        elif self._credit > 0 and shapes not in self._runners:
            self._credit = max(self._credit - 1, 0)
            if (run := self._compiled(shapes, only_short=True)) is not None:
                self._runners.setdefault(shapes, run)
        return self._routes.setdefault(shapes, self._runners.get(shapes))
