"""From a step that indexes tensors by its number to one that takes slices and states, and returns what it wrote.

    out[t] = out[t - 1] * a[t] + x[t + 1]      ->      state, y = state * a + x

A tensor that is only read gives a sequence for each index. In one that is written, the entry furthest ahead is a
sequence, those behind it are states, and the last that is written is an output. A tensor that is changed in place as a
whole is a state. An index into an elementwise result stays where it is, as data.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy  # type: ignore[import-untyped]
import torch

from opforge.arrays.torch import internals
from opforge.core import dims
from opforge.torch.capture.purpose import Purpose
from opforge.torch.capture.rolled import NOTHING_VARIES, Access, Counting, Rolled, Source
from opforge.torch.capture.step import AtenCall, Ref, Step
from opforge.torch.capture.translation import Translation, check, translate
from opforge.torch.capture.views import OUT_OF_PLACE
from opforge.transforms.refusals import AS_A_STATE, Unfusable

_aten = torch.ops.aten
# Each entry between the first and the last that a step touches is a state.
_MOST_LAG = 32
# A tensor that is written at uneven places is carried whole.
_LONGEST_RING = 64
_ON_ANY_STRIDES = ("alias", "detach", "expand", "permute", "select", "slice", "squeeze", "t", "transpose", "unsqueeze")
_SUMS = ("add", "add_", "mul", "mul_", "sub", "sub_")


class Ends(NamedTuple):
    """The roles of the step's inputs and outputs, by their positions.

    `carried` maps an input to the output that replaces it. The first input only stands for the device. The `collected`
    outputs are wanted from every step, and the others only from the last. The first `results` outputs are real ones;
    any further output is a value that the step must not write to.
    """

    carried: Mapping[int, int]
    collected: frozenset[int]
    results: int


class _Index(NamedTuple):
    """An `Access` whose `start` is still a SymPy expression."""

    base: Ref
    axis: int
    start: Any
    stride: int | None
    width: int | None

    def access(self, lag: int = 0) -> Access:
        start = internals.PythonPrinter().doprint(self.start - lag * (self.stride or 0))
        return Access(self.base, self.axis, start, self.stride, self.width)


class Rolling:
    """Rolls one step. `expressions` gives each number of the step in Dynamo's symbols.

    From step to step, the symbol `counter` grows by `period`, and the symbols in `floats` change too.
    """

    def __init__(
        self, step: Step, ends: Ends, expressions: Mapping[Ref, Any], counter: Any, floats: set[Any], period: int
    ) -> None:
        self.ends, self.expressions, self.counter, self.period = ends, expressions, counter, period
        self._floats = floats
        self.step = step = _without_idle_views(step)
        self.roots = step.roots()
        self.makers = {ref: call for call in step.calls if not call.is_in_place for ref in call.results}
        self.counted = {
            ref for ref, value in expressions.items() if not value.free_symbols.isdisjoint({counter, *floats})
        }
        self.following = {
            step.inputs[a]: step.outputs[b] for a, b in ends.carried.items() if step.inputs[a] != step.outputs[b]
        }
        self.given = (*step.inputs, *step.leaves)
        self.written = {ref: call for ref, call in step.written().items() if ref in self.given}
        drawn = [ref for call in step.draws for ref in call.results]
        self.varying = step.depending_on([*self.following, *self.counted, *step.written(), *drawn])
        self._numbers = itertools.count(-1, -1)
        self.sequences: dict[Ref, Access | Counting | None] = {}
        self.states: dict[Ref, tuple[Any, Ref]] = {}
        self.stacked: list[Ref] = []
        self.writes: list[tuple[Access, Source, Ref]] = []
        self.replaced: dict[AtenCall, list[AtenCall]] = {}

    def finish(self, purpose: Purpose, as_cell: bool) -> tuple[Translation, Rolled]:
        """The loop's translation, and how to call it. Raises `Unfusable` for a step that cannot be rolled."""
        step, outputs = self.step, self.step.outputs[: self.ends.results]
        for ref in step.outputs[self.ends.results :]:
            if (call := step.written().get(self._root(ref))) is not None:
                raise Unfusable("it changes in place a slice of what was computed before it", OUT_OF_PLACE, call.place)
        indices = {call: index for call in step.calls if (index := self._index_of(call)) is not None}
        self._take_reads({call: index for call, index in indices.items() if index.base not in self.varying})
        changed = [root for root in self.written if root not in self.following and not self._take_buffer(root, indices)]
        calls = [own for call in step.calls for own in self.replaced.get(call, [call])]
        read = {*outputs, *[ref for call in calls for ref in call.operands]}
        self.sequences |= {ref: Counting(text) for ref, text in step.numbers if ref in self.counted and ref in read}
        self.states |= {old: (old, new) for old, new in self.following.items() if old in read}
        self.states |= {ref: (ref, ref) for ref in changed}
        self.writes += [(Access(ref, 0, "", None, None), Source.FINAL, ref) for ref in changed]
        self._check_writes_to_states(changed)
        results = [self._source(ref, position in self.ends.collected) for position, ref in enumerate(outputs)]
        if not self.states and not self.stacked:
            raise NOTHING_VARIES.at("")

        self.sequences = self.sequences or {self._new((), torch.bool): None}
        renamed = {ref: self._new(ref.shape, ref.dtype) for ref in self.states if ref in self.given}
        rolled = step._replace(
            inputs=(*self.sequences, *self.states),
            calls=tuple(calls),
            outputs=(*[new for _, new in self.states.values()], *self.stacked),
            sequences=len(self.sequences),
        )
        rolled = rolled.with_refs(renamed)._replace(leaves=self.given)
        check(rolled)
        translation = translate(rolled, purpose, as_cell)
        return translation, self._rolled(translation, results, calls)

    def _root(self, ref: Ref) -> Ref:
        return self.roots.get(ref, ref)

    def _new(self, shape: Sequence[Any], dtype: torch.dtype) -> Ref:
        return Ref(next(self._numbers), tuple(shape), dtype)

    def _index_of(self, call: AtenCall) -> _Index | None:
        if call.name not in ("select", "slice") or self.counted.isdisjoint(call.operands):
            return None
        base, axis, start = call.arguments[:3]
        axis, width = axis % len(base.shape), None
        if call.name == "slice":
            width = call.results[0].shape[axis]
            if (
                start not in self.counted
                or not isinstance(width, int)
                or not width
                or call.argument("step") not in (None, 1)
            ):
                return None
        start = self.expressions[start]
        stride = sympy.expand(start.subs(self.counter, self.counter + self.period) - start)
        index = _Index(
            base,
            axis,
            start,
            int(stride) if stride.is_Integer and stride and self._floats.isdisjoint(start.free_symbols) else None,
            None if width == 1 else width,
        )
        return index if index.stride or index.width is None else None

    def _shape_of(self, index: _Index) -> tuple[Any, ...]:
        shape, axis = index.base.shape, index.axis
        return (*shape[:axis], *([] if index.width is None else [index.width]), *shape[axis + 1 :])

    def _as_view(self, call: AtenCall, entry: Ref) -> AtenCall:
        """A view of `entry` that replaces the indexing `call`. It stays a call, because it may be under `no_grad`."""
        if len(entry.shape) == len(call.results[0].shape):
            return call._replace(function=_aten.alias.default, arguments=(entry,), keywords=())
        axis = call.arguments[1] % len(call.results[0].shape)
        return call._replace(function=_aten.unsqueeze.default, arguments=(entry, axis), keywords=())

    def _take_reads(self, indices: Mapping[AtenCall, _Index]) -> None:
        entries = {index: self._new(self._shape_of(index), index.base.dtype) for index in indices.values()}
        self.sequences |= {entry: index.access() for index, entry in entries.items()}
        self.replaced |= {call: [self._as_view(call, entries[index])] for call, index in indices.items()}

    def _take_buffer(self, root: Ref, indices: Mapping[AtenCall, _Index]) -> bool:
        """Turn the entries of a written tensor into sequences and states. False if it must be carried whole."""
        own = {call: index for call, index in indices.items() if self._root(index.base) == root}
        own = {
            call: index
            for call, index in own.items()
            if not any(view in indices for view in self._views_to(index.base))
        }
        place = self.written[root].place
        if all(index.stride is None for index in own.values()):
            if any(dims.bounds(index.base.shape[index.axis])[1] > _LONGEST_RING for index in own.values()):
                raise Unfusable(
                    "it writes to a long tensor at uneven places", "append to a list, and stack that", place
                )
            return False
        between = {view for index in own.values() for view in self._views_to(index.base)}
        whole = {root, *[view.results[0] for view in between]}
        users = [call for call in self.step.calls if not whole.isdisjoint(call.operands)]
        is_given_back = self.step.outputs.count(root) <= (root in self.step.inputs)
        lifted = {call: self._lifted(index) for call, index in own.items()}
        kinds = {(index.axis, index.stride, index.width) for index in lifted.values() if index}
        (_, stride, width), first = next(iter(kinds), (0, None, None)), next(iter(lifted.values()))
        is_even = len(kinds) == 1 and all(lifted.values()) and stride and (width or 1) <= abs(stride)
        offsets = {call: sympy.expand(index.start - first.start) for call, index in lifted.items() if index and first}
        is_even = is_even and all(
            offset.is_Integer and (width is None or offset % stride == 0) for offset in offsets.values()
        )
        if not (
            is_even
            and is_given_back
            and set(users) <= between | own.keys()
            and whole.isdisjoint(set(self.step.outputs) - {root})
        ):
            raise Unfusable("it reads other steps' entries of a tensor that it writes to", AS_A_STATE, place)
        assert stride is not None
        self.replaced |= {view: [] for view in between}
        for rest in sorted({offset % stride for offset in offsets.values()}):
            steps = {call: int(offset // stride) for call, offset in offsets.items() if offset % stride == rest}
            lead = max(steps, key=steps.__getitem__)
            self._take_entries(lifted[lead], {call: steps[lead] - at for call, at in steps.items()}, own)  # type: ignore[arg-type]
        return True

    def _views_to(self, ref: Ref) -> list[AtenCall]:
        """The calls that make the view `ref` from the tensor that owns its memory, in order."""
        return [*self._views_to(self.makers[ref].arguments[0]), self.makers[ref]] if ref in self.roots else []

    def _lifted(self, index: _Index) -> _Index | None:
        """The same index into the root, if only fixed indices into other axes come before it."""
        for view in reversed(self._views_to(index.base)):
            if view.name not in ("select", "slice") or len(view.operands) > 1:
                return None
            base = view.arguments[0]
            axis = (view.argument("dim") or 0) % len(base.shape)
            if view.name == "slice" and axis == index.axis:
                return None
            index = index._replace(base=base, axis=index.axis + (view.name == "select" and index.axis >= axis))
        return index

    def _take_entries(self, lead: _Index, lags: Mapping[AtenCall, int], indices: Mapping[AtenCall, _Index]) -> None:
        place = self.written[lead.base].place
        if max(lags.values()) > _MOST_LAG:
            raise Unfusable(f"it reads what it wrote over {_MOST_LAG} steps earlier", "loop over whole blocks", place)
        entries = [self._new(self._shape_of(lead), lead.base.dtype) for _ in range(max(lags.values()) + 1)]
        self.sequences[entries[0]] = lead.access()
        self.states |= {entry: (lead.access(lag), entries[lag - 1]) for lag, entry in enumerate(entries) if lag}
        for call, lag in lags.items():
            entry, axis, calls = entries[lag], lead.axis, []
            for view in self._views_to(indices[call].base):
                cut, shape = (view.argument("dim") or 0) % len(view.arguments[0].shape), view.results[0].shape
                dim, axis = cut - (lead.width is None and cut > axis), axis - (view.name == "select" and cut < axis)
                part = self._new(
                    self._shape_of(lead._replace(base=entry._replace(shape=shape), axis=axis)), entry.dtype
                )
                calls.append(view._replace(arguments=(entry, dim, *view.arguments[2:]), results=(part,)))
                entry = part
            self.replaced[call] = [*calls, self._as_view(call, entry)]

        def lag_of(ref: Ref) -> int | None:
            return next((lags[view] for view in self._views_to(ref) if view in lags), None)

        changed = [lag_of(ref) for call in self.step.calls if call.is_in_place for ref in call.results]
        last = max([lag for lag in changed if lag is not None], default=-1)
        if any((own := lag_of(ref)) is not None and own < last for ref in self.step.outputs):
            raise Unfusable("it keeps a view of an entry that a later step writes to", "keep a clone of it", place)
        if last >= 0:
            self.stacked.append(entries[last])
            self.writes.append((lead.access(last), Source.STACKED, entries[last]))
            self.writes += [(lead.access(lag), Source.FINAL, entries[lag]) for lag in range(1, last + 1)]

    def _check_writes_to_states(self, changed: Sequence[Ref]) -> None:
        """Refuse a state that is written in place and also kept elsewhere: the next step would overwrite both."""
        carried = {b: self.step.inputs[a] for a, b in self.ends.carried.items()}
        for old in [ref for ref in self.written if ref in self.following or ref in changed]:
            root = self._root(self.following.get(old, old))
            is_foreign = root != old and (root in self.given or root not in self.varying)
            keepers = [
                position
                for position, ref in enumerate(self.step.outputs[: self.ends.results])
                if self._root(ref) == root and carried.get(position) != old
                if position in self.ends.collected
                or carried.get(position) in self.states
                or (ref != old and old in changed)
            ]
            if is_foreign or keepers:
                cause = "it changes in place a tensor that it also keeps elsewhere"
                raise Unfusable(cause, OUT_OF_PLACE, self.written[old].place)

    def _source(self, ref: Ref, is_collected: bool) -> tuple[Source, Ref]:
        if is_collected:
            self.stacked += [ref] if ref not in self.stacked else []
            return Source.STACKED, ref
        if ref not in self.varying or (ref in self.given and ref not in self.following):
            return Source.VALUE, ref
        state = next((old for old, (_, new) in self.states.items() if new == ref), None)
        if state is None:
            self.states[state := self._new(ref.shape, ref.dtype)] = None, ref
        return Source.FINAL, state

    def _rolled(
        self, translation: Translation, results: Sequence[tuple[Source, Ref]], calls: Sequence[AtenCall]
    ) -> Rolled:
        def placed(source: Source, ref: Ref) -> tuple[Source, Any]:
            if source is Source.STACKED:
                return source, len(self.states) + self.stacked.index(ref)
            return source, list(self.states).index(ref) if source is Source.FINAL else ref

        is_read = dict.fromkeys((*self.states, *self.sequences), True)
        if (body := translation.body) is not None:
            used = {*body.graph.outputs, *[x for node in body.graph.nodes for x in node.inputs]}
            is_read = {ref: x in used for ref, x in zip(is_read, body.graph.inputs, strict=False)}
        sequences = tuple([source if is_read[ref] else None for ref, source in self.sequences.items()])
        states = tuple([source if is_read[ref] else None for ref, (source, _) in self.states.items()])
        accesses = [x for x in (*sequences, *states, *[target for target, *_ in self.writes]) if isinstance(x, Access)]
        values = [*[x.base for x in accesses], *[x for x in states if isinstance(x, Ref)]]
        values += [
            x.base
            for x in (*self.sequences.values(), *[own for own, _ in self.states.values()])
            if isinstance(x, Access)
        ]
        values = list(dict.fromkeys(values + [ref for source, ref in results if source is Source.VALUE]))
        before_loop = self.step._replace(inputs=(), leaves=self.given, sequences=0).only_for(values)
        outputs = [*[new for _, new in self.states.values()], *self.stacked]
        makers = {ref: call for call in calls if call.is_view for ref in call.results}
        feeding = {self._root(ref) for call in calls if not call.is_view for ref in call.operands}
        feeding |= {self._root(new) for source, new in self.states.values() if source is not None}
        return Rolled(
            before_loop=Translation(
                None, None, before_loop, tuple(values), None, sizes=tuple(before_loop.named_sizes().items())
            ),
            sequences=sequences,
            states=states,
            writes=tuple([(target, placed(source, ref)) for target, source, ref in self.writes]),
            results=tuple([placed(*result) for result in results]),
            reverse=sum((access.stride or 0) < 0 for access in accesses) * 2 > len(accesses),
            written=frozenset(self.written),
            used=frozenset(
                [ref for call in self.step.calls for ref in call.operands if ref in self.given]
                + [x for x in states if isinstance(x, Ref)]
            ),
            lent=frozenset(self.following.keys() - self.written.keys()),
            takes_numbers=frozenset(
                [at for at, ref in enumerate(self.step.inputs) if self._takes_a_number(ref, calls)]
            ),
            views={at: view for at, ref in enumerate(outputs) if (view := self._view_of(ref, makers)) is not None},
            feeding=frozenset([at for at, ref in enumerate(outputs) if self._root(ref) in feeding]),
            calls=sum(not call.is_view for call in calls),
            runs_first=not self.following.keys().isdisjoint(self.written),
        )

    def _view_of(self, ref: Ref, makers: Mapping[Ref, AtenCall]) -> tuple[Access, tuple[AtenCall, ...]] | None:
        chain: list[AtenCall] = []
        while (call := makers.get(ref)) is not None and call.name in _ON_ANY_STRIDES and len(call.operands) == 1:
            chain, ref = [call, *chain], call.arguments[0]
        access = self.sequences.get(ref) or self.states.get(ref, (None,))[0]
        return (access, tuple(chain)) if chain and isinstance(access, Access) else None

    def _takes_a_number(self, ref: Ref, calls: Sequence[AtenCall]) -> bool:
        """Whether a Python number may stand for `ref`, because the other operand always decides the result's type."""
        first = next((call for call in calls if call.is_in_place and call.results == (ref,)), None)
        users = [call for call in calls[: calls.index(first) + 1 if first else None] if ref in call.operands]

        def is_decided(call: AtenCall) -> bool:
            types = [(x.shape, x.dtype) for x in call.operands if x != ref and x not in self.expressions]
            return call.name in _SUMS and types == [(ref.shape, ref.dtype)] and call.results[0].shape == ref.shape

        return bool(users) and all(map(is_decided, users)) and ref.dtype in (torch.float32, torch.float64)


def _without_idle_views(step: Step) -> Step:
    """Drop slices of everything, such as the `:` of `x[:, t]`. Their backward pass would copy the whole gradient."""
    same: dict[Ref, Ref] = {}
    for call in step.calls:
        if call.name in ("alias", "slice") and call.has_gradient and len(call.operands) == 1:
            base, (result,) = call.arguments[0], call.results
            if result.shape == base.shape and result not in step.outputs:
                same[result] = same.get(base, base)
    return step._replace(
        calls=tuple([call for call in step.calls if call.is_in_place or same.keys().isdisjoint(call.results)])
    ).with_refs(same)
