"""The outcome of a trace of our own, with the guards under which it holds."""

import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.torch.capture.outcomes import SIZES_SOURCE, Captured, Refusal
from opforge.torch.capture.proof import Proof
from opforge.transforms.refusals import MOVE_OUT, Unfusable

# These globals need no guards: they are our own code around the step, which does not change.
_OURS = re.compile(
    r"G\['(_close|_open|proof|written|__import_opforge_dot_torch_dot_(capture_dot_\w+|loops_dot_\w+))'\]"
)
_STEADY = (bool, str, type(None), Tensor)


class Guarded:
    """An outcome, and a test of whether it holds for a target. It keeps neither the target nor its tensors alive.

    `seen` has the numbers that the step read and the shapes of its tensors, by their expressions in Dynamo's terms.
    """

    def __init__(self) -> None:
        self.outcome: Proof | Refusal
        self.seen: dict[str, Any] = {}
        self.conditions: list[tuple[dict[str, str], str]] = []
        self.is_compared = False
        self.check: Callable[[Any], bool] = _never
        self.scope: dict[str, Any] = {}
        self.find: Callable[[Any], Sequence[Any]] = tuple
        # Guards depend on the dispatcher's settings for the thread, which autocast and the like change.
        self.keys = internals.included_keys(), internals.excluded_keys()
        self.watched: list[Any] = []
        # Expressions for the objects that the steps change.
        self.owners: Sequence[str] = ()

    def outcome_for(self, target: Any, sizes: Sequence[int]) -> Captured | Refusal | None:
        """None unless the guards hold."""
        names = {"target": target, "sizes": sizes}
        with internals.forcing_keys(*self.keys):
            return self.unchecked(names) if self.check(names) else None

    def unchecked(self, names: Mapping[str, Any]) -> Captured | Refusal:
        outcome = self.outcome
        if isinstance(outcome, Refusal):
            return outcome
        return Captured(outcome.translation, self.find(names), outcome.layout, outcome.assigns)

    def changes(self, names: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of `seen` that now differ, with a number's old value or a tensor's set of changed axes."""
        found = {}
        for name, old in self.seen.items():
            new = _summary(self.value(name, names))
            if type(new) is not type(old) or new == old:
                continue
            if type(old) is not torch.Size:
                found[name] = old
            elif len(old) == len(new):
                found[name] = {axis for axis, size in enumerate(old) if size != new[axis]}
        return found

    def value(self, name: str, names: Mapping[str, Any]) -> Any:
        try:
            return eval(name, self.scope, {"L": names})
        except Exception:
            return ...


def _never(names: Any) -> bool:
    return False


def _summary(value: Any) -> Any:
    return value.shape if isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter) else value


def finder(found: Proof, output: Any, scope: dict[str, Any]) -> Any:
    """A function that takes the trace's arguments by name, and gives the leaves, then the values of the symbols."""
    sources = [node.meta["grapharg"].source for node in found.leaves]
    sources += [output.shape_env.var_to_sources[symbol][0] for symbol in found.symbols]
    # Dynamo evaluates the same expressions in its guards, and quotes whatever text of the user's they hold.
    return eval(f"lambda L: ({''.join(f'{source.name},' for source in sources)})", scope)


def conditions_on_sizes(output: Any) -> list[tuple[dict[str, str], str]]:
    """What the step assumed of symbolic sizes: the source of each symbol, and a Python expression in the symbols."""
    sources = {symbol: found[0].name for symbol, found in output.shape_env.var_to_sources.items() if found}
    guards = [guard.expr for guard in output.shape_env.guards if guard.expr.free_symbols <= sources.keys()]
    printed = internals.PythonPrinter().doprint
    return [({str(symbol): sources[symbol] for symbol in guard.free_symbols}, printed(guard)) for guard in guards]


def add_guards(guarded: Guarded, code: Any, output: Any, names: Mapping[str, Any], is_mistake: bool) -> None:
    """Build the guards on the target, the sizes and the globals. The signature already covers everything else.

    `is_mistake` says that the step has an error of its own, such as shapes that do not match. Any change may mend that,
    so all its guards are kept.
    """
    outcome, reference = guarded.outcome, weakref.ref(guarded)
    # A step that counts its calls would fail its own guards every time, and be traced again in vain. So a refusal that
    # may come from an effect is loose: it keeps no guards on numbers and containers.
    is_loose = isinstance(outcome, Refusal) and outcome.has_effects is not False and not outcome.settles
    is_loose &= not is_mistake
    values = {guard.name: guarded.value(guard.name, names) for guard in output.guards if guard.name}

    def is_needed(guard: Any) -> bool:
        if not guard.name:
            return guard.create_fn_name() == "SHAPE_ENV" and not is_loose
        # `substitutes` has switched the distributions' checks off for the trace, so a guard on them would fail.
        if _OURS.match(guard.name) or (internals.CHECKS_OF_DISTRIBUTIONS in guard.name and "L[" not in guard.name):
            return False
        if "L[" in guard.name and "L['target']" not in guard.name and SIZES_SOURCE not in guard.name:
            return False
        value = values[guard.name]
        is_steady = isinstance(value, _STEADY) or callable(value) or guard.name.endswith(internals.HOOKS_SUFFIX)
        return is_steady or SIZES_SOURCE in guard.name or not is_loose

    def forget(_: Any) -> None:
        if (alive := reference()) is not None:
            alive.check = _never

    class Manager(internals.CheckFunctionManager):  # type: ignore[misc]
        def id_ref(self, item: object, description: str) -> int:
            """A guard on an object's address must not outlive the object."""
            try:
                guarded.watched.append(weakref.ref(item, forget))
            except TypeError:
                guarded.watched.append(item)
            return id(item)

    guards = output.guards
    guards.inner = type(guards.inner)(filter(is_needed, guards.inner))
    summaries = {name: _summary(value) for name, value in values.items()}
    guarded.seen = {name: value for name, value in summaries.items() if type(value) in (int, float, torch.Size)}
    variables = {source.name: variable for source, variable in output.variable_tracker_cache.items()}
    read = {name: variable for name, variable in variables.items() if name in values and "L['target']" in name}

    def is_as_traced() -> bool:
        is_refused = isinstance(outcome, Refusal)
        return is_refused or all(_is_as_read(guarded.value(name, names), variable) for name, variable in read.items())

    # Guards hold the values of the moment when they are built. Another thread may have changed one since it was traced.
    try:
        check = _checker(Manager, code, output, guarded.scope, _aliasing(guarded, values, names))
        if is_as_traced() and check(names) and is_as_traced():
            guarded.check = check
    except Exception as error:
        if isinstance(outcome, Proof) and is_as_traced() and "same frame" not in str(error):
            guarded.outcome = Refusal(Unfusable("it reads an object whose changes Dynamo cannot notice", MOVE_OUT))
    if guarded.check is _never and isinstance(guarded.outcome, Refusal) and not guarded.outcome.settles:
        guarded.check = lambda names: True


def _aliasing(guarded: Guarded, values: Mapping[str, Any], names: Mapping[str, Any]) -> list[str]:
    """A guard that distinct objects stay distinct, which Dynamo lacks. It matters where the steps change one."""
    kinds = {type(guarded.value(source, names)) for source in guarded.owners}
    others = [
        name for name, value in values.items() if type(value) in kinds and ("L[" not in name or "L['target']" in name)
    ]
    if len(sources := list(dict.fromkeys([*guarded.owners, *others]))) < 2:
        return []
    guarded.scope["___aliases"] = _aliases
    text = f"___aliases({len(guarded.owners)}, {', '.join(sources)})"
    return [f"{text} == {guarded.value(text, names)!r}"]


def _aliases(owners: int, *objects: Any) -> list[list[int]]:
    return [[position for position, other in enumerate(objects) if other is own] for own in objects[:owners]]


def _checker(manager: type, code: Any, output: Any, scope: dict[str, Any], others: list[str]) -> Callable[[Any], bool]:
    """The test of all guards. Python calls those on sizes, since a Ctrl-C would be lost if Dynamo's C++ did."""
    parts = list(others)

    def take(builder: Any, code_parts: list[str], verbose: Any, closure_vars: Any = None, is_epilogue: Any = 0) -> None:
        parts.extend(code_parts)
        scope.update(closure_vars or {})

    with (
        mock.patch.object(internals.GuardBuilder, "add_python_lambda_leaf_guard_to_root", take),
        # Dynamo times the guards for its logs, and first flushes the processor's caches, which takes 30 ms.
        mock.patch(internals.TIMING_OF_GUARDS, lambda *_: 0.0, create=True),
    ):
        scope["___check"] = manager(code, output).guard_manager.root.check
    conditions = "".join(f" and ({part})" for part in dict.fromkeys(parts))
    # A class in the signature's layout may also be one that the step names, so a guard may compare the two.
    conditions = conditions.replace("L['layout']", "___layout")
    check: Callable[[Any], bool] = eval(f"lambda L: ___check({{**L, 'layout': ___layout}}){conditions}", scope)
    return check


def _is_as_read(value: Any, variable: Any) -> bool:
    if not variable.is_realized():
        return True
    if isinstance(variable := variable.realize(), internals.ConstantVariable):
        return repr(value.item() if isinstance(value, np.generic) else value) == repr(variable.value)
    items = vars(variable).get("items")
    return not (isinstance(value, list | dict) and isinstance(items, list | dict)) or len(value) == len(items)
