"""Proving, inside a trace of Dynamo's, that all steps of a loop are alike.

A step is a function of tensors and of Python objects. Say it changes no such object, and returns states of the kind
that it was given. Then the next step meets all that it met, and so makes the same calls. Say it assigns attributes, and
the next step assigns the same values and makes the same calls. Then the objects no longer change, and the same follows.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch.fx import Node

from opforge.arrays.torch import internals
from opforge.core.dims import Dim
from opforge.torch.capture import effects
from opforge.torch.capture.caching import Nodes, only_fills_a_cache
from opforge.torch.capture.effects import Effects
from opforge.torch.capture.lowering import Lowered, Lowering, example_of
from opforge.torch.capture.missing_guards import add_missing_guards, users_code
from opforge.torch.capture.outcomes import Refusal
from opforge.torch.capture.translation import Translation, check, translate
from opforge.transforms.refusals import AS_A_STATE, Unfusable

# A first step that differs, and one to compare with.
_SPARE_STEPS = 2


class Proof(NamedTuple):
    """`leaves` and `symbols` are Dynamo's, for those of the translation.

    A step that `assigns` must really run once. So must one that `fills` a cache, and some of its leaves are then the
    nodes that made the cache.
    """

    translation: Translation
    leaves: tuple[Node, ...]
    symbols: tuple[Any, ...]
    assigns: bool
    fills: bool = False


def follow(step: Callable[..., Sequence[Any]], sequences: list[Tensor], states: list[Tensor]) -> None:
    """Code for Dynamo to trace. `step(*sequences, *states)` returns the next states, and its caller has a `Prover`.

    Nothing here may reach the real results: the tensors are examples, and whatever is computed from them is dropped.
    """
    done: list[bool] = []
    while not done:
        inputs = [tensor.clone() for tensor in (*sequences, *states)]
        comptime(_begin)
        states = list(step(*inputs))
        comptime(_end)


def _begin(context: Any) -> None:
    provers(context)[-1].begin(local(context, "inputs").items)


def _end(context: Any) -> None:
    if provers(context)[-1].end(local(context, "states").items):
        local(context, "done").items.append(internals.ConstantVariable.create(True))


def translator_of(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def local(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()


def provers(context: Any) -> list["Prover"]:
    """Those that are at work in this trace. A step may hold a loop of its own."""
    found: list[Prover] = vars(translator_of(context).output).setdefault("opforge_provers", [])
    return found


class _Seen(NamedTuple):
    """A step that Dynamo has followed. `gradients` says which states want one, before and after."""

    nodes: Nodes
    lowering: Lowering
    effects: Effects
    gradients: tuple[list[bool], list[bool]]


class Prover:
    """Judges the steps that `follow` shows it, until it has an `outcome`."""

    def __init__(self, output: Any, is_autocasting: bool) -> None:
        self.output, self.is_autocasting = output, is_autocasting
        self.outcome: Proof | Refusal | None = None
        self.effects = Effects()
        self._seen: list[_Seen] = []
        self._watch = contextlib.ExitStack()
        # The trace may end in the middle of a step.
        output.add_cleanup_hook(self._watch.close)

    @property
    def has_seen_effects(self) -> bool:
        return bool(self.effects) or any(seen.effects for seen in self._seen)

    def begin(self, inputs: Sequence[Any]) -> None:
        self._inputs = [variable.as_proxy().node for variable in inputs]
        self._wants_gradient = [example_of(node).requires_grad for node in self._inputs]
        self._before = set(self.output.graph.nodes)
        self.effects = self._watch.enter_context(effects.watching(self.output))

    def end(self, results: Sequence[Any]) -> bool:
        self._watch.close()
        count = len(results)
        if not count or not all(map(_has_type_of, results, self._inputs[-count:])):
            self.outcome = Refusal(Unfusable("it returns other states than it was given", "keep their types"))
            return True
        nodes = [node for node in self.output.graph.nodes if node not in self._before and node.op != "placeholder"]
        stored = [store.value for store in self.effects.stores if store.value.is_tensor()]
        outputs = [variable.as_proxy().node for variable in (*results, *stored)]
        gradients = self._wants_gradient[-count:], [example_of(node).requires_grad for node in outputs[:count]]
        lowering = Lowering(self.output.fake_mode, self._inputs, nodes, outputs)
        self._seen.append(_Seen(Nodes(self._inputs, nodes, outputs[:count]), lowering, self.effects, gradients))
        self.outcome = self._judge(count)
        if isinstance(self.outcome, Proof):
            add_missing_guards(self.output)
        return self.outcome is not None

    def _judge(self, states: int) -> Proof | Refusal | None:
        """None where another step has to be seen."""
        seen, last = self._seen, self._seen[-1]
        steps = [each.lowering.finish() for each in seen]
        if len(seen) == 1 and last.effects:
            return None
        try:
            _check_alone(steps[-1], last.effects, states)
            if self.is_autocasting and any("is_autocast_enabled" in code.co_names for code in users_code(self.output)):
                # It is followed with autocast off, since a fused step is computed in the dtype of its states.
                raise Unfusable("it asks whether autocast is on", "switch autocast off around the layer")
            repeats = len(seen) > 1 and _are_alike(steps[-2], steps[-1], seen[-2].effects, last.effects)
            if last.gradients[0] != last.gradients[1] or (last.effects and not repeats):
                # The need for a gradient may pass to one more state at each step. Assignments must repeat at once.
                if len(seen) < (states if not last.effects or repeats else 1) + _SPARE_STEPS:
                    return None
                raise last.effects.stores[-1].reason if last.effects else _GRADIENTS_VARY
            lowered, translation = _translated(last.lowering, steps[-1], states)
        except Unfusable as reason:
            return self._refusal(reason, steps)
        alike = [
            _are_alike(step, steps[-1], each.effects, last.effects) for step, each in zip(steps, seen, strict=True)
        ]
        if all(alike):
            return Proof(translation, lowered.leaves, lowered.symbols, bool(last.effects))
        both, may_fill = (steps[0].step, steps[-1].step), all(alike[1:]) and not steps[0].obstacle
        if may_fill and only_fills_a_cache(seen[0].nodes, last.nodes, both, seen[0].effects):
            return Proof(translation, lowered.leaves, lowered.symbols, assigns=True, fills=True)
        first = [*seen[0].effects.others, *[store.reason for store in seen[0].effects.stores], _GRADIENTS_VARY][0]
        differs = Unfusable("its first step differs from the others", "fill its caches before the loop", first.place)
        return self._refusal(differs, steps)._replace(settles=True)

    def _refusal(self, reason: Unfusable, steps: Sequence[Lowered]) -> Refusal:
        rows, crossing = steps[-1].step.inputs[0].shape[0], steps[-1].step.across_rows()
        # A parameter may have a size in common with the batch by chance.
        shapes = [
            ref.shape
            for lowered in steps
            for ref, node in zip(lowered.step.leaves, lowered.leaves, strict=True)
            if not isinstance(example_of(node), torch.nn.Parameter)
        ]
        holds_rows = any(rows in shape if isinstance(rows, Dim) else shape[:1] == (rows,) for shape in shapes)
        writes = any(not lowered.step.written().keys().isdisjoint(lowered.step.leaves) for lowered in steps)
        reason = reason.at(crossing.place if crossing else "")
        return Refusal(reason, crossing is not None, holds_rows, self.has_seen_effects or writes)


_GRADIENTS_VARY = Unfusable("its states keep changing in whether they need a gradient", AS_A_STATE)


def _translated(lowering: Lowering, lowered: Lowered, states: int) -> tuple[Lowered, Translation]:
    try:
        return lowered, translate(lowered.step._replace(outputs=lowered.step.outputs[:states]))
    except Unfusable:
        if not lowered.step.numbers:
            raise
    # Some numbers cannot be data, such as the order of a norm.
    return _translated(lowering, lowering.finish(fixes_numbers=True), states)


def _has_type_of(variable: Any, node: Node) -> bool:
    if not variable.is_tensor():
        return False
    new, old = example_of(variable.as_proxy().node), example_of(node)
    return bool((new.dtype, new.device, new.dim()) == (old.dtype, old.device, old.dim()) and new.shape == old.shape)


def _check_alone(lowered: Lowered, changes: Effects, states: int) -> None:
    """Raise `Unfusable` for what no later step could make up for."""
    step = lowered.step
    for reason in filter(None, (*changes.others, lowered.obstacle)):
        raise reason
    if changes.lost_track:
        raise Unfusable("it calls a function whose effects cannot be followed", "call that function directly")
    check(step)
    varying = step.depending_on([*step.inputs, *step.written()])
    for store, ref in zip([s for s in changes.stores if s.value.is_tensor()], step.outputs[states:], strict=True):
        if ref in varying:
            raise store.reason


def _are_alike(a: Lowered, b: Lowered, of_a: Effects, of_b: Effects) -> bool:
    def stores(changes: Effects) -> list[Any]:
        values = [
            None if store.value.is_tensor() else repr(store.value.as_python_constant()) for store in changes.stores
        ]
        return [(id(store.owner), store.name, value) for store, value in zip(changes.stores, values, strict=True)]

    if of_a.others or of_a.lost_track or a.obstacle or a.leaves != b.leaves:
        return False
    return stores(of_a) == stores(of_b) and a.step.is_like(b.step)
