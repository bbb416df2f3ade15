"""A stream that calls its program's frame directly, with the states left where the frame reads them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy import ndarray

from opforge.backends.native.program import NativeProgram
from opforge.core import first_use
from opforge.core.errors import OpforgeError
from opforge.core.inputs import as_input
from opforge.core.streams import Stream
from opforge.core.types import Array

if TYPE_CHECKING:
    from opforge.backends.native.compiled import CompiledProgram

Shapes = tuple[tuple[int, ...], ...]


class _Bound(NamedTuple):
    """`turns` are the frame's arrays for this call and the next. `given` and `shown` are their open places."""

    frame: Any
    turns: list[list[Any]]
    given: list[tuple[int, tuple[int, ...], Any]]
    shown: list[tuple[int, Any]]


class NativeStream(Stream):
    """A call reads one copy of the states and writes the other, so one that fails has changed nothing."""

    _program: CompiledProgram
    _bound: _Bound | None = None
    _streak, _last = 0, Shapes()

    def __call__(self, *inputs: Any) -> tuple[Array, ...]:
        if (bound := self._bound) is None or len(inputs) != len(bound.given):
            return self._through_program(inputs)
        frame, turns, given, shown = bound
        arrays, results = turns[0].copy(), []
        for x, (position, shape, dtype) in zip(inputs, given):  # noqa: B905
            if type(x) is not ndarray or x.dtype is not dtype or not x.flags.c_contiguous:
                x = np.asarray(as_input(self._program.graph.inputs[position], x), order="C")
            if x.shape != shape:
                return self._through_program(inputs)
            arrays[position] = x
        for position, allocate in shown:
            arrays[position] = y = allocate()
            results.append(y)
        try:
            frame.fill(arrays)
        except OpforgeError:
            return self._through_program(inputs)
        turns.reverse()
        self._is_new = False
        return tuple(results)

    def reset(self, initial: Mapping[str, Any] | None = None) -> None:
        super().reset(initial)
        self._bound = None if initial else self._bound
        for position, _ in self._feeds if self._bound else ():
            self._bound.turns[0][position].fill(0)  # type: ignore[union-attr]

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _bound=copy.deepcopy(self._bound))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def _start(self, shapes: Mapping[str, Sequence[int]] | None) -> None:
        if (silence := self._silence(shapes)) is not None:
            if shapes is not None:
                self._note(silence)
            self._prepare(silence)
            return
        # Where the guess is wrong, the first call at least has nothing to import.
        with contextlib.suppress(OpforgeError):
            first_use.module("opforge.kernels.cpu.frames")
            names = [self._program.graph.inputs[position].name for position in self._given]
            super()._start({name: self._program.usual.shapes.get(name) for name in names})  # type: ignore[misc]

    def _note(self, inputs: Sequence[Array]) -> None:
        self._program.usual.note({x.name: y.shape for x, y in zip(self._program.graph.inputs, inputs, strict=True)})

    def _prepare(self, silence: list[Array]) -> None:
        self._bind(silence, None)
        if self._bound is None:
            super()._prepare(silence)
            return
        # One call maps the pages of the code. If zeros are wrong for the model, no kernel is loaded to say why.
        frame, turns, _, shown = self._bound
        results = {position: allocate() for position, allocate in shown}
        own = dict(enumerate(silence)) | results
        with contextlib.suppress(OpforgeError):
            frame.fill([own[position] if x is None else x for position, x in enumerate(turns[0])])

    def _through_program(self, inputs: Sequence[Any]) -> tuple[Array, ...]:
        """For other shapes than the frame's, and for what is wrong, which the program explains."""
        if self._bound is not None and not self._is_new:
            self._held = [x if x is None else x.copy() for x in self._bound.turns[0][: len(self._held)]]
        self._bound = None
        return super().__call__(*inputs)

    def _run(self, arrays: Sequence[Any]) -> Sequence[Array]:
        inputs = [as_input(x, array) for x, array in zip(self._program.graph.inputs, arrays, strict=True)]
        self._program.check_shapes(shapes := tuple([x.shape for x in inputs]))
        self._streak, self._last = self._streak * (shapes == self._last) + 1, shapes
        # A pause is better at the start of the first signal than in its midst.
        streak = None if self._is_new and not self._program.usual.are_seen else self._streak
        is_unknown = not self._program.has_compiled(shapes)
        run = self._program.runner_for(shapes, streak)
        if is_unknown and self._program.has_compiled(shapes):
            self._note(inputs)
        results = self._program.call_by(run, inputs)
        if all(results[source].shape == shapes[position] for position, source in self._feeds):
            for position, source in self._feeds:
                inputs[position] = results[source]
            self._bind(inputs, streak)
        return results

    def _bind(self, inputs: Sequence[Array], streak: int | None) -> None:
        """Prepare the next calls for inputs like these, and starting from these states."""
        frame: Any = self._program.runner_for(tuple([x.shape for x in inputs]), streak)
        if (
            frame is None
            or isinstance(frame, NativeProgram)
            or len(self._shown) + len(self._feeds) != len(frame.allocators)
        ):
            return
        turns: list[list[Any]] = [[None] * (len(inputs) + len(frame.allocators)) for _ in range(2)]
        for position, source in self._feeds:
            now, following = (frame.allocators[source]() for _ in turns)
            if now.shape != inputs[position].shape:
                return
            now[...] = following[...] = inputs[position]
            turns[0][position] = turns[1][len(inputs) + source] = now
            turns[1][position] = turns[0][len(inputs) + source] = following
        given = [
            (position, inputs[position].shape, self._program.graph.inputs[position].dtype) for position in self._given
        ]
        self._bound = _Bound(frame, turns, given, [(len(inputs) + at, frame.allocators[at]) for at in self._shown])
