"""Proving, inside a trace of Dynamo's, that all steps of a loop are alike.

A step is a function of tensors and of Python objects. Say it changes no such object, and returns states of the kind
that it was given. Then the next step meets all that it met, and so makes the same calls. Say it assigns attributes, and
the next step assigns the same values and makes the same calls. Then the objects no longer change, and the same follows.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opforge.arrays.torch import internals
from opforge.arrays.torch.internals import comptime, local_variable, translator_of
from opforge.core.dims import Dim
from opforge.torch.capture import effects, selecting
from opforge.torch.capture.caching import Nodes, only_fills_a_cache
from opforge.torch.capture.effects import Effects
from opforge.torch.capture.lowering import Lowered, Lowering, autocast_to_float32, example_of
from opforge.torch.capture.missing_guards import add_missing_guards, users_code
from opforge.torch.capture.naming import Freedom
from opforge.torch.capture.outcomes import Refusal
from opforge.torch.capture.purpose import Purpose
from opforge.torch.capture.step import Step
from opforge.torch.capture.translation import Translation, check, suits_a_cell, translate
from opforge.transforms.refusals import AS_A_STATE, Unfusable

# Further steps that a proof may follow: a first step that differs, and one to compare with.
_SPARE_STEPS = 2
_OF_AUTOCAST = {"get_autocast_dtype", "is_autocast_enabled"}
_ONLY_CELLS = "this device has kernels only for steps on matrices [B, width]"


class Proof(NamedTuple):
    """A proved step. `leaves` and `symbols` are Dynamo's nodes and symbols for those of the translation.

    A step that `assigns` attributes must really run once. So must a step that `fills` a cache; some of its leaves are
    then the nodes that made the cache.
    """

    translation: Translation
    leaves: tuple[Node, ...]
    symbols: tuple[Any, ...]
    layout: Any
    assigns: bool
    fills: bool = False


def follow(step: Callable[..., Any], sequences: list[Tensor], states: list[Tensor]) -> Any:
    """Code for Dynamo to trace. `step` is flat, as a `Signature` describes, and the caller has a `Prover`.

    Nothing here may reach the real results: the tensors are examples, and whatever is computed from them is dropped.
    """
    done: list[bool] = []
    while not done:
        # The calls behind a product or a reshape depend on strides, which a step may change.
        inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in (*sequences, *states)]
        comptime(_begin)
        states, outputs, layout = step(*inputs)  # noqa: RUF059
        comptime(_end)
    return layout


def _begin(context: Any) -> None:
    provers(context)[-1].begin(local_variable(context, "inputs").items)


def _end(context: Any) -> None:
    states, outputs = (local_variable(context, name).items for name in ("states", "outputs"))
    if provers(context)[-1].end(states, outputs, local_variable(context, "layout").as_python_constant()):
        local_variable(context, "done").items.append(internals.ConstantVariable.create(True))


def provers(context: Any) -> list["Prover"]:
    """The provers at work in this trace. There may be several, since a step may hold a loop of its own."""
    found: list[Prover] = vars(translator_of(context).output).setdefault("opforge_provers", [])
    return found


class _Seen(NamedTuple):
    """A step that Dynamo has followed. `gradients` says which states want one, before and after."""

    nodes: Nodes
    lowering: Lowering
    effects: Effects
    gradients: tuple[list[bool], list[bool]]
    layout: Any


class Prover:
    """Judges the steps that `follow` shows it, until it has an `outcome`."""

    def __init__(self, output: Any, purpose: Purpose, sequences: int, is_autocasting: bool) -> None:
        self.output, self.purpose, self.sequences, self.is_autocasting = output, purpose, sequences, is_autocasting
        self.outcome: Proof | Refusal | None = None
        self.effects = Effects()
        self._seen: list[_Seen] = []
        # Steps that gave a Python number its type.
        self._widening: list[_Seen] = []
        self._watch = contextlib.ExitStack()
        # The trace may end in the middle of a step.
        output.add_cleanup_hook(self._watch.close)

    @property
    def has_seen_effects(self) -> bool:
        return bool(self.effects) or any(seen.effects for seen in (*self._widening, *self._seen))

    def begin(self, inputs: Sequence[Any]) -> None:
        self._inputs = [variable.as_proxy().node for variable in inputs]
        self._wants_gradient = [example_of(node).requires_grad for node in self._inputs]
        self._before = set(self.output.graph.nodes)
        examples = list(map(example_of, self._inputs))
        self._widens = self.is_autocasting and all(x.dtype not in (torch.float16, torch.bfloat16) for x in examples)
        if self.is_autocasting:
            self._watch.enter_context(autocast_to_float32(examples[0].device.type, self._widens))
        self._watch.enter_context(selecting.followed(self.output))
        self.effects = self._watch.enter_context(effects.watching(self.output))

    def end(self, states: Sequence[Any], outputs: Sequence[Any], layout: Any) -> bool:
        self._watch.close()
        count, given = len(states), self._inputs[self.sequences :]
        is_whole = count == len(given) and all(variable.is_tensor() for variable in (*states, *outputs))
        changed = {k for k in range(count) if not has_type_of(states[k], given[k])} if is_whole else {-1}
        if not changed <= set(self.purpose.numbers) or len(self._widening) > count:
            self.outcome = Refusal(Unfusable("it returns other states than it was given", "keep their types"))
            return True
        nodes = [node for node in self.output.graph.nodes if node not in self._before and node.op != "placeholder"]
        stored = [store.value for store in self.effects.stores if store.value.is_tensor()]
        results = [variable.as_proxy().node for variable in (*states, *outputs, *stored)]
        gradients = self._wants_gradient[self.sequences :], [example_of(node).requires_grad for node in results[:count]]
        lowering = Lowering(self.output, self._inputs, nodes, results, self.sequences, self._widens)
        own = Nodes(self._inputs, nodes, results[: count + len(outputs)])
        (self._widening if changed else self._seen).append(_Seen(own, lowering, self.effects, gradients, layout))
        self.outcome = None if changed else self._judge(count, count + len(outputs))
        if isinstance(self.outcome, Proof):
            add_missing_guards(self.output)
        return self.outcome is not None

    def _judge(self, states: int, results: int) -> Proof | Refusal | None:
        """The outcome from the steps seen so far, or None where another step has to be seen."""
        seen, last = self._seen, self._seen[-1]
        steps = [each.lowering.finish(self.purpose.numbers) for each in seen]
        if len(seen) == 1 and last.effects:
            return None
        try:
            check_effects(last.effects, steps[-1], self.output, self.is_autocasting)
            _check_alone(steps[-1].step, last.effects, results)
            repeats = len(seen) > 1 and _are_alike(steps[-2], steps[-1], seen[-2], last)
            if last.gradients[0] != last.gradients[1] or (last.effects and not repeats):
                # The need for a gradient may pass to one more state at each step. Assignments must repeat at once.
                if len(seen) < (states if not last.effects or repeats else 1) + _SPARE_STEPS:
                    return None
                raise last.effects.stores[-1].reason if last.effects else _GRADIENTS_VARY
            lowered, translation = translated(
                functools.partial(last.lowering.finish, self.purpose.numbers),
                lambda own, as_cell: translate(
                    own.step._replace(outputs=own.step.outputs[:results]), self.purpose, as_cell
                ),
                steps[-1],
                self.purpose,
            )
        except Unfusable as reason:
            return self._refusal(reason, steps)
        widening = [each.lowering.finish(self.purpose.numbers) for each in self._widening]
        pairs = zip(widening, self._widening, strict=True)
        if not all(_only_broadcasts(step, steps[-1], each, last) for step, each in pairs):
            remedy = "pass tensors of the shapes that the step returns"
            return self._refusal(Unfusable("a number in its carry changes its shape", remedy), steps, settles=True)
        for each in (*widening, *steps, lowered):
            each.guard()
        alike = [_are_alike(step, steps[-1], each, last) for step, each in zip(steps, seen, strict=True)]
        if all(alike):
            return Proof(translation, lowered.leaves, lowered.symbols, last.layout, bool(last.effects))
        both, may_fill = (steps[0].step, steps[-1].step), all(alike[1:]) and not steps[0].obstacle
        if may_fill and only_fills_a_cache(seen[0].nodes, last.nodes, both, seen[0].effects):
            return Proof(translation, lowered.leaves, lowered.symbols, last.layout, assigns=True, fills=True)
        first = [*seen[0].effects.others, *[store.reason for store in seen[0].effects.stores], _GRADIENTS_VARY][0]
        differs = Unfusable("its first step differs from the others", "fill its caches before the loop", first.place)
        return self._refusal(differs, steps, settles=True)

    def _refusal(self, reason: Unfusable, steps: Sequence[Lowered], settles: bool = False) -> Refusal:
        writes = any(not lowered.step.written().keys().isdisjoint(lowered.step.leaves) for lowered in steps)
        has_effects = self.has_seen_effects or writes
        if not self.purpose.has_rows:
            return Refusal(reason.at(""), False, False, has_effects, settles)
        rows, crossing = steps[-1].step.inputs[0].shape[0], steps[-1].step.across_rows()
        # A parameter may have a size in common with the batch by chance.
        shapes = [
            ref.shape
            for lowered in steps
            for ref, node in zip(lowered.step.leaves, lowered.leaves, strict=True)
            if not isinstance(example_of(node), torch.nn.Parameter)
        ]
        holds_rows = any(rows in shape if isinstance(rows, Dim) else shape[:1] == (rows,) for shape in shapes)
        reason = reason.at(crossing.place if crossing else "")
        return Refusal(reason, crossing is not None, holds_rows, has_effects, settles)


_GRADIENTS_VARY = Unfusable("its states keep changing in whether they need a gradient", AS_A_STATE)


def translated(
    lower: Callable[[Freedom], Lowered],
    translate: Callable[[Lowered, bool], Translation],
    free: Lowered,
    purpose: Purpose,
) -> tuple[Lowered, Translation]:
    """Translate the step as a cell or a body, whichever takes it first, with the fewest sizes and numbers fixed.

    Some sizes cannot be symbols, such as the order of a matrix. Some numbers cannot be data, such as the order of a
    norm.
    """
    cells = [(True, Freedom(others=False, numbers=numbers)) for numbers in (True, False)] * purpose.as_cell
    sizes = [(True, True), (True, False)] + [(False, False)] * (not purpose.has_rows)
    bodies = [(False, Freedom(*own, numbers)) for numbers in (True, False) for own in sizes] * purpose.as_body
    tried: list[tuple[bool, Step]] = []
    reasons: dict[bool, Unfusable] = {}
    unwieldy = None
    for as_cell, freedom in cells + bodies if cells and bodies and suits_a_cell(free.step) else bodies + cells:
        step = (lowered := lower(freedom)).step
        if (as_cell and unwieldy) or any(form == as_cell and step.is_like(other) for form, other in tried):
            continue
        tried.append((as_cell, step))
        try:
            translation = translate(lowered, as_cell)
        except Unfusable as reason:
            reasons[as_cell] = reason.at("")
            continue
        if not (as_cell and bodies and translation.is_unwieldy):
            return lowered, translation
        unwieldy = lowered, translation
    if unwieldy is None:
        last = reasons[not bodies]
        raise last if bodies else Unfusable(f"{_ONLY_CELLS}, and {last.cause}", last.remedy, last.place)
    return unwieldy


def has_type_of(variable: Any, node: Node) -> bool:
    new, old = example_of(variable.as_proxy().node), example_of(node)
    return bool((new.dtype, new.device, new.dim()) == (old.dtype, old.device, old.dim()) and new.shape == old.shape)


def check_effects(changes: Effects, lowered: Lowered, output: Any, is_autocasting: bool) -> None:
    """Raise `Unfusable` for what the step's calls do not show."""
    for reason in filter(None, (*changes.others, lowered.obstacle)):
        raise reason
    if changes.lost_track:
        raise Unfusable("it calls a function whose effects cannot be followed", "call that function directly")
    if is_autocasting and any(_OF_AUTOCAST & set(code.co_names) for code in users_code(output)):
        # The trace would give another answer than the caller's autocast, since a fused step is computed in the dtype of
        # its states.
        raise Unfusable("it asks whether autocast is on", "switch autocast off around the loop")


def _check_alone(step: Step, changes: Effects, results: int) -> None:
    """Raise `Unfusable` for what no later step could make up for."""
    check(step)
    varying = step.varying()
    for store, ref in zip([s for s in changes.stores if s.value.is_tensor()], step.outputs[results:], strict=True):
        if ref in varying:
            raise store.reason


def _are_alike(a: Lowered, b: Lowered, seen_a: _Seen, seen_b: _Seen) -> bool:
    def stores(changes: Effects) -> list[Any]:
        values = [
            None if store.value.is_tensor() else repr(store.value.as_python_constant()) for store in changes.stores
        ]
        return [(id(store.owner), store.name, value) for store, value in zip(changes.stores, values, strict=True)]

    of_a, of_b = seen_a.effects, seen_b.effects
    if of_a.others or of_a.lost_track or a.obstacle or a.leaves != b.leaves or seen_a.layout != seen_b.layout:
        return False
    return stores(of_a) == stores(of_b) and a.step.is_like(b.step)


def _only_broadcasts(early: Lowered, late: Lowered, seen_early: _Seen, seen_late: _Seen) -> bool:
    """Whether a step that was given a number does what a later one would do with a tensor that is filled with it."""
    if len(early.step.calls) != len(late.step.calls) or len(early.step.inputs) != len(late.step.inputs):
        return False
    pairs = list(zip(early.step.inputs, late.step.inputs, strict=True))
    for a, b in zip(early.step.calls, late.step.calls, strict=True):
        is_same = [ref.shape for ref in a.operands] == [ref.shape for ref in b.operands]
        if len(a.results) != len(b.results) or not (is_same or torch.Tag.pointwise in a.function.tags):
            return False
        pairs += zip(a.results, b.results, strict=True)
    if not all(torch.can_cast(a.dtype, b.dtype) for a, b in pairs):
        return False
    return _are_alike(early._replace(step=early.step.with_refs(dict(pairs))), late, seen_early, seen_late)
