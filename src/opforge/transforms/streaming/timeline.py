"""A tensor of the whole signal as it is held for one chunk, and the states that keep such tensors in line."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.graph import Value
from opforge.core.operator import Trait
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType, replace_axis

FIXED_LAYOUT = "works along an axis in which time is merged with another"


class Obstacle(Exception):
    """Why a node cannot run in chunks. The message continues the node's name."""


class Timed(NamedTuple):
    """Along `axis`, a signal of T steps gives a tensor `lead + rate * T + trail` entries, `outer` times over.

    The `body` has the `rate` entries that each step of this chunk makes known. `lead` entries come before those of the
    first step, as padding does, and the `head` holds them. A negative `lead` says that the first entries of the body
    are no part of the tensor, which is thus known late. `trail` counts entries at the signal's end, which no chunk
    reaches. A `uniform` tensor is the same at all entries.
    """

    body: Tensor
    axis: int
    rate: Size = 1
    outer: Size = 1
    lead: int = 0
    trail: int = 0
    head: Tensor = None
    uniform: bool = False

    def require_plain(self) -> int:
        """The rate, which must be known, of an axis that holds nothing but time."""
        if self.outer != 1 or isinstance(self.rate, Dim):
            raise Obstacle(FIXED_LAYOUT)
        return self.rate

    def filled(self, count: int, value: Tensor = 0) -> Tensor:
        """So many entries of one value."""
        shape = replace_axis(self.body.shape, self.axis, count)
        return ops.full(shape, value, dtype=self.body.dtype, like=self.body)

    def part(self, x: Tensor, start: Size | None, stop: Size | None) -> Tensor:
        return ops.slice(x, start, stop, axis=self.axis)

    def cut(self, first: int, last: int) -> "Timed":
        """Without so many entries at each end."""
        head = self.part(self.head, first, None) if self.lead > first else None
        return self._replace(lead=self.lead - first, trail=self.trail - last, head=head)


class State(NamedTuple):
    """`value` is the state's input, or its initial value until the first step."""

    input: Value
    value: Tensor


class Chunks:
    """The states of the graph that is being traced, whose chunks have `given` steps.

    A window does not fit an empty chunk. Where there is one, the graph is `filled`: it computes on at least one step,
    and after an empty chunk drops the results and keeps its states.
    """

    def __init__(self, trace: Trace, given: Dim, names: Collection[str], filled: bool) -> None:
        self.given, self.steps = given, dims.maximum(given, 1) if filled else given
        self.needs_a_step, self.history = False, 0
        self._trace, self._filled = trace, filled
        numbered = ((f"state_{number}", f"next_state_{number}") for number in itertools.count())
        self._names = (pair for pair in numbered if not any(name in names for name in pair))
        # For each state's input, its output's name and value.
        self._outputs: dict[Value, tuple[str, Tensor]] = {}
        self._seen: Value | None = None
        self._most_seen = 0

    def enter(self, x: Value, axis: int) -> Timed:
        widths = replace_axis(((0, 0),) * len(x.shape or ()), axis, (0, self.steps - self.given))  # type: ignore[arg-type]
        return Timed(ops.pad(x, widths) if self._filled else x, axis)  # type: ignore[arg-type]

    def leave(self, x: Timed) -> Tensor:
        """The entries that belong to this chunk's steps."""
        body = self.delayed(x, x.lead).body
        return x.part(body, 0, x.rate * self.given) if self._filled else body

    def outputs(self) -> dict[str, Tensor]:
        if self._seen is not None:
            total = self._seen + ops.astype(ops.from_dims(self.given), np.float32)
            self._outputs[self._seen] = self._outputs[self._seen][0], ops.minimum(total, self._most_seen)
        return dict(self._outputs.values())

    def resume(self, initial: Tensor) -> State:
        """A new state. Its input starts as zeros, whatever its `initial` value."""
        initial = self._trace.lift(initial)
        if any(self._trace.source_of(name).producer is not None for name in dims.symbols_of(initial.shape)):
            raise Obstacle("needs a state whose size depends on data")
        held = self._input(initial.type)
        return State(held, held if _is_zero(initial) else ops.where(self._steps_seen(1) > 0, held, initial))

    def keep(self, state: State, new: Tensor) -> Tensor:
        """Make `new` the state for the next chunk, and return it."""
        new = ops.where(ops.from_dims(self.given) > 0, new, state.value) if self._filled else new
        self._outputs[state.input] = self._outputs[state.input][0], new
        return new

    def with_history(self, x: Timed, count: int) -> Tensor:
        """The body, after the `count` entries that precede it."""
        if not count:
            return x.body
        self.history += -(-count // x.require_plain())
        known = min(max(x.lead, 0), count)
        parts = [x.filled(count - known)] if known < count else []
        state = self.resume(ops.concat([*parts, x.part(x.head, -known, None)] if known else parts, x.axis))
        joined = ops.concat([state.value, x.body], x.axis)
        self.keep(state, x.part(joined, -count, None))
        return joined

    def delayed(self, x: Timed, count: int) -> Timed:
        """The same tensor, with each entry made known `count` entries later."""
        if not count:
            return x
        body = x.part(self.with_history(x, count), 0, x.rate * self.steps)
        head = x.part(x.head, 0, x.lead - count) if x.lead > count else None
        return x._replace(body=body, lead=x.lead - count, trail=x.trail + count, head=head)

    def extended(self, x: Timed, prefix: Tensor, after: int) -> Timed:
        """With a `prefix` that is the same for all chunks, or None, and with `after` entries at the end."""
        rate, count = x.require_plain(), 0 if prefix is None else prefix.shape[x.axis]
        x = x._replace(uniform=False)
        if count and x.lead >= 0:
            x = x._replace(lead=x.lead + count, head=ops.concat([prefix, x.head], x.axis) if x.lead else prefix)
        elif count:
            # The prefix takes the place of the first entries of the body, which may span several chunks.
            lead, seen = x.lead + count, ops.astype(self._steps_seen(-x.lead), np.int64)
            places = ops.arange(rate * self.steps, like=seen) + seen * rate
            early = ops.expand_dims(places < -x.lead, range(1, x.body.ndim - x.axis))
            body = ops.where(early, ops.gather(prefix, ops.clip(places + lead, 0, count - 1), x.axis), x.body)
            x = x._replace(body=body, lead=lead, head=x.part(prefix, 0, lead) if lead > 0 else None)
        # Entries that the body has made known must not be replaced.
        x = self.delayed(x, -x.trail) if after and x.trail < 0 else x
        return x._replace(trail=x.trail + after)

    def spread(self, single: Tensor, axis: int, like: Timed) -> Timed:
        """A tensor of one entry along `axis`, repeated for each entry of `like`."""

        def repeated(count: Size) -> Tensor:
            return ops.broadcast_to(single, replace_axis(single.shape, axis, like.outer * count))

        head = repeated(like.lead) if like.lead > 0 else None
        return like._replace(body=repeated(like.rate * self.steps), axis=axis, head=head, uniform=True)

    def aligned(self, xs: Sequence[Timed]) -> list[Timed]:
        """Tensors of one length, with each entry made known when all of them have it."""
        varying = [x for x in xs if not x.uniform] or xs
        like = min(varying, key=lambda x: x.lead)
        if any((x.rate, x.outer, x.lead + x.trail) != (like.rate, like.outer, like.lead + like.trail) for x in varying):
            raise Obstacle("combines tensors whose steps do not line up")

        def in_line(x: Timed) -> Timed:
            if not x.uniform:
                return self.delayed(x, x.lead - like.lead)
            if x.lead == like.lead == 0 and x.rate * x.outer == like.rate * like.outer:
                return like._replace(body=x.body, axis=x.axis, uniform=True)
            self.needs_a_step = True
            return self.spread(x.part(x.body, 0, 1), x.axis, like)

        return list(map(in_line, xs))

    def mapped(
        self, function: Callable[[list[Tensor], Size], Sequence[Tensor]], xs: Sequence[Tensor], axes: Sequence[int]
    ) -> list[Timed]:
        """The results, with these time axes, of a function that treats each entry by itself.

        It is given the operands for a number of entries, and that number. The `Timed` among `xs` are aligned.
        """
        timed = [x for x in xs if isinstance(x, Timed)]
        like = timed[0]._replace(uniform=all(x.uniform for x in timed))
        bodies = function([x.body if isinstance(x, Timed) else x for x in xs], like.rate * self.steps)
        heads: Sequence[Tensor] = [None] * len(bodies)
        if like.lead > 0:
            heads = function([x.head if isinstance(x, Timed) else x for x in xs], like.lead)
        return [like._replace(body=y, head=head, axis=axis) for y, head, axis in zip(bodies, heads, axes, strict=True)]

    def _input(self, type: TensorType) -> Value:
        name, output = next(self._names)
        held = self._trace.input(name, type)
        self._outputs[held] = output, held
        return held

    def _steps_seen(self, most: int) -> Tensor:
        """The steps before this chunk, counted up to `most` at least. It is a float, as most states are."""
        self._seen = self._input(TensorType(np.float32, (1,))) if self._seen is None else self._seen
        self._most_seen = max(self._most_seen, most)
        return ops.reshape(self._seen, ())


def _is_zero(x: Value) -> bool:
    if x.constant is not None:
        return not x.constant.any()
    node = x.producer
    return (
        node is not None
        and (node.op == "full" or Trait.MOVES in node.operator.traits)
        and all(map(_is_zero, node.inputs))
    )
