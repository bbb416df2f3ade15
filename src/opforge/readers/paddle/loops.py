"""`while`, as `ops.loops.loop`, which makes a scan of it where sizes decide the number of steps.

The step is traced once to learn the types of variables that start without a value, and what it does with each array.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.bodies import Body
from opforge.core.errors import ModelError
from opforge.core.folding import entries_of
from opforge.core.graph import Value
from opforge.core.types import Tensor, TensorType
from opforge.ops.loops import loop
from opforge.readers.nodes import Attributes
from opforge.readers.paddle.arrays import Part, Position, Tail, TensorArray, Uses
from opforge.readers.paddle.program import Operation
from opforge.readers.paddle.variables import Item, RunBlock, as_dense, handed_on, is_array, stand_in

# What is carried for a variable: its "value", or the "length" and the "previous" element of an array.
_Key: TypeAlias = tuple[str, str]


class While:
    def __init__(self, operation: Operation, outer: Mapping[str, Item], run: RunBlock) -> None:
        """`outer` has the condition, and each variable that the loop writes, as they are before it."""
        (self._condition,), (self._block,) = operation.inputs["Condition"], operation.blocks
        self._wanted, self._run = operation.outputs["Out"], run
        self._names = list(dict.fromkeys([*operation.outputs["Carried"], *self._wanted]))
        self._before = {name: x.whole() if isinstance(x, Tail) else x for name, x in outer.items()}
        self._is_read = set(operation.outputs["Carried"])
        # The arrays that need no carry of all their elements, and those that do.
        self._tails: dict[str, Uses] = {}
        self._stacks: set[str] = set()
        self._initial: dict[_Key, Tensor] = {}

    def results(self) -> dict[str, Item]:
        first = _truth(as_dense(self._condition, self._before[self._condition]))
        if first.constant is not None and not first.constant:
            return {}
        self._plan()
        keys, counts = list(self._initial), dict[str, int]()

        def step(index: Tensor, carry: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
            given = dict(zip(keys, carry, strict=True))
            entering = self._entering(given, {name: Uses() for name in self._tails})
            after = self._step(entering)
            appended = {name: _appended(entering[name], after[name], after, given) for name in self._tails}
            if None in appended.values():
                raise ModelError("the loop uses a tensor array in a way that is not supported")
            ys = {name: elements or () for name, elements in appended.items() if name in self._wanted}
            counts.update({name: len(elements) for name, elements in ys.items()})
            following = [self._following(key, old, after[key[0]]) for key, old in given.items()]
            more = _truth(as_dense(self._condition, after[self._condition]))
            return more, following, [y for elements in ys.values() for y in elements]

        carry, ys = loop(step, list(self._initial.values()), proceed=first)
        last, stacks = dict(zip(keys, carry, strict=True)), iter(ys)
        found = self._entering(last, {})
        for name, count in counts.items():
            found[name] = self._extended(name, [next(stacks) for _ in range(count)], last)
        return {name: found[name] for name in self._wanted if name in found}

    def _plan(self) -> None:
        arrays = {name: x for name in self._names if isinstance(x := self._before[name], TensorArray)}
        starts = {(n, "value"): handed_on(n, self._before[n]) for n in self._names if n not in arrays}
        for name, array in arrays.items():
            starts[name, "length"] = array.length()
            starts[name, "previous"] = array.read(ops.from_dims(-1)) if dims.bounds(array.count)[0] > 0 else None
        uses = {name: Uses() for name in arrays}
        with Body() as trace:
            given = {key: trace.input(str(key), x.type) for key, x in starts.items() if x is not None}
            entering = self._entering(given, uses)
            after = self._step(entering)
            others = [n for n in self._names if n not in uses or _appended(entering[n], after[n], after, given) is None]
            # Taking one variable whole can take another array whole too, if it was moved there.
            tensors = {name: handed_on(name, after[name]) for name in others}
            tensors |= {n: handed_on(n, after[n]) for n in uses if n not in tensors and not uses[n].is_at_end}
        self._tails = {name: use for name, use in uses.items() if name not in tensors}
        for name, use in self._tails.items():
            for role, is_needed in (("length", use.reads_length), ("previous", use.reads_previous)):
                if is_needed:
                    self._initial[name, role] = starts[name, role]
        for name, new in tensors.items():
            if is_array(after[name]):
                self._stacks.add(name)
            if new is not None:
                self._initial[name, "value"] = self._first_value(name, new.type)

    def _first_value(self, name: str, later: TensorType) -> Tensor:
        first = handed_on(name, self._before[name])
        if first is None:
            return stand_in(later, is_stack=name in self._stacks)
        if is_array(self._before[name]) != (name in self._stacks):
            raise ModelError(f"the loop changes whether the variable {name!r} is a tensor array")
        if (first.dtype, first.ndim) == (later.dtype, later.ndim) or first.shape not in ((), (1,)):
            return first
        if first.dtype == later.dtype and later.shape in ((), (1,)):
            return ops.reshape(first, later.shape)
        # Exporters start a variable that only the loop defines as a constant of any type.
        return stand_in(later) if first.constant is not None and name not in self._is_read else first

    def _entering(self, given: Mapping[_Key, Tensor], uses: Mapping[str, Uses]) -> dict[str, Item]:
        """The variables that a carry stands for."""
        items: dict[str, Item] = {}
        counters = {}
        for (name, role), x in given.items():
            if role == "value":
                items[name] = TensorArray((Part(x, True),)) if name in self._stacks else x
                known = entries_of(self._before[name])
                if known is not None and known.size == 1 and dtypes.is_integer(x.dtype):
                    counters[id(x)] = name, known.item()
        for name, use in uses.items():
            array = self._before[name]
            assert isinstance(array, TensorArray)
            items[name] = Tail(array, given.get((name, "length")), given.get((name, "previous")), counters, use)
        return items

    def _step(self, entering: Mapping[str, Item]) -> dict[str, Item]:
        names = [self._condition, *self._names]
        return dict(zip(names, self._run(self._block, entering, names), strict=True))

    def _following(self, key: _Key, old: Tensor, item: Item) -> Tensor:
        name, role = key
        if role == "value":
            new: Tensor = handed_on(name, item)
            return ops.reshape(new, old.shape) if {new.shape, old.shape} == {(), (1,)} else new
        assert isinstance(item, Tail)
        return item.length() if role == "length" else (old, *item.appended)[-1]

    def _extended(self, name: str, stacks: Sequence[Tensor], last: Mapping[_Key, Tensor]) -> TensorArray:
        """An array after the loop, from a stack of the first element that each step appended, one of the second..."""
        array = self._before[name]
        assert isinstance(array, TensorArray)
        if not stacks:
            return array
        steps, *element = stacks[0].shape
        new = stacks[0]
        if len(stacks) > 1:
            new = ops.reshape(ops.stack(stacks, 1), (steps * len(stacks), *element), allowzero=True)
        ends = []
        for counter, distance in self._tails[name].counters.items():
            root, offset = Position.of(last[counter, "value"])
            ends.append(Position(root, offset - distance - 1))
        return TensorArray((*array.parts, Part(new, True)), last.get((name, "previous")), tuple(ends))


def _truth(condition: Tensor) -> Value:
    truth: Value = ops.reshape(ops.astype(condition, "bool"), ())
    return truth


def _appended(
    old: Item, new: Item, after: Mapping[str, Item], given: Mapping[_Key, Tensor]
) -> tuple[Tensor, ...] | None:
    """What a step appended to an array, or None if it did more, or if a counter did not keep pace."""
    if not (isinstance(old, Tail) and isinstance(new, Tail) and new.uses is old.uses and new.uses.is_at_end):
        return None
    for name in new.uses.counters:
        counter, expected = after[name], Position(given[name, "value"], len(new.appended))
        if not isinstance(counter, Value) or counter.size != 1 or not Position.of(counter).is_at(expected):
            return None
    return new.appended


def static_rnn(
    operation: Operation, read: Callable[[str], Tensor], run: RunBlock, attributes: Attributes
) -> dict[str, Item]:
    """`recurrent`, a scan. Within its block, a sequence's name stands for one step of it."""
    sequences, initial = (operation.inputs.get(slot, ()) for slot in ("inputs", "initial_states"))
    before, after, wanted = attributes.get("ex_states", []), attributes.get("states", []), operation.outputs["Out"]
    attributes.ignore("has_states", "is_train")

    def step(states: Sequence[Tensor], xs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        given, names = dict(zip((*before, *sequences), (*states, *xs), strict=True)), [*after, *wanted]
        found = tuple(map(as_dense, names, run(operation.blocks[0], given, names)))
        return found[: len(after)], found[len(after) :]

    reverse = attributes.get("reverse", False)
    _, ys = ops.scan(step, tuple(map(read, initial)), tuple(map(read, sequences)), reverse=reverse)
    return dict(zip(wanted, ys, strict=True))
