"""A trace of Dynamo's for one step, outside `torch.compile`, and the guards under which its outcome holds."""

import builtins
import contextlib
import itertools
import random
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.comptime import comptime

from opforge.arrays.torch import internals
from opforge.torch.capture import proof, substitutes
from opforge.torch.capture.outcomes import Captured, Refusal, Signature
from opforge.torch.capture.proof import Proof, Prover
from opforge.transforms.refusals import AS_A_STATE, DRAW_BEFORE, MOVE_OUT, USE_WHERE, Unfusable, users_place

# Whatever the user has set for `torch.compile`. Those that skip guards would miss an edit, such as a new hook.
_SETTINGS = {
    "allow_rnn": True,
    "allow_unspec_int_on_nn_module": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "caching_precompile": False,
    "force_nn_module_property_static_shapes": False,
    "guard_nn_modules": True,
    "install_free_tensors": False,
    "reorderable_logging_functions": set(),
    "skip_guards_on_constant_func_defaults": False,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "specialize_float": False,
    "specialize_int": False,
    "use_recursive_dict_tags_for_guards": False,
}
_ROWS = "L['rows']"
_STEADY = (bool, str, type(None), Tensor)
_traces = itertools.count()


class Guarded:
    """An outcome, and a test of whether it holds for a target. It keeps neither the target nor its tensors alive.

    `seen` has the numbers that the step read and the shapes of its tensors, by their expressions in Dynamo's terms.
    """

    def __init__(self) -> None:
        self.outcome: Proof | Refusal
        self.seen: dict[str, Any] = {}
        self.conditions: list[tuple[str, str]] = []
        self.is_compared = False
        self.check: Callable[[Any], bool] = _never
        self.scope: dict[str, Any] = {}
        self.find: Callable[[Any], Sequence[Any]] = tuple
        # Guards depend on the dispatcher's settings for the thread, which autocast and the like change.
        self.keys = internals.included_keys(), internals.excluded_keys()
        self.watched: list[Any] = []

    def outcome_for(self, target: Any, rows: int) -> Captured | Refusal | None:
        """None unless the guards hold."""
        names = {"target": target, "rows": rows}
        with internals.forcing_keys(*self.keys):
            return self.unchecked(names) if self.check(names) else None

    def unchecked(self, names: Mapping[str, Any]) -> Captured | Refusal:
        outcome = self.outcome
        if isinstance(outcome, Refusal):
            return outcome
        return Captured(outcome.translation, self.find(names), outcome.assigns)

    def changes(self, target: Any) -> dict[str, Any]:
        """Those of `seen` that now have another value of the same type."""
        now = {name: _summary(self._value(name, target)) for name in self.seen}
        return {name: old for name, old in self.seen.items() if type(now[name]) is type(old) and now[name] != old}

    def _value(self, name: str, target: Any) -> Any:
        try:
            return eval(name, self.scope, {"L": {"target": target}})
        except Exception:
            return ...


def _never(names: Any) -> bool:
    return False


def _summary(value: Any) -> Any:
    return value.shape if isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter) else value


def _traced(adapter: Any, target: Any, layout: Any, scalars: Any, shapes: Any, count: int, rows: int, job: Any) -> None:
    comptime(_open)
    if rows > 1:
        torch._check(rows > 1)  # type: ignore[no-untyped-call]
    inputs = [scalar.expand(rows, *shape).contiguous() for scalar, shape in zip(scalars, shapes, strict=True)]
    proof.follow(adapter(target, layout), inputs[:count], inputs[count:])
    comptime(_close)


class _Done(Exception):
    """Ends the trace. Dynamo would go on to write bytecode and to call a compiler."""


class _Job:
    def __init__(self, changing: Mapping[str, Any]) -> None:
        self.changing = changing
        self.prover: Prover | None = None


def _open(context: Any) -> None:
    translator = proof.translator_of(context)
    job, output = translator.f_locals["job"], translator.output
    job.prover = Prover(output)
    proof.provers(context).append(job.prover)
    substitutes.install(output)
    # The guards are built once the trace has ended, from what this would clear.
    output.cleanup = lambda: None
    # A float becomes data once Dynamo has met it with two values.
    for name, value in job.changing.items():
        if type(value) is float:
            internals.note_value(translator, name, internals.NotedValue.make_scalar(value))


def _close(context: Any) -> None:
    raise _Done


def capture(target: Any, signature: Signature, rows: int, changing: Mapping[str, Any], keep: bool) -> Guarded:
    """Trace the step. The numbers and sizes in `changing` become data. Without `keep`, no guards are built.

    It needs a thread that no mode, transform or tracer is watching, and the caller must hold Dynamo's lock.
    """
    job, guarded_rows = _Job(changing), [_ROWS] * (rows > 1)
    dynamic = ",".join([f"{re.escape(name)}$" for name in (*guarded_rows, *changing) if "," not in name])
    # Dynamo remembers by the name of a function which sizes it has seen change.
    code = _traced.__code__.replace(co_name=f"step_{next(_traces)}")
    with _like_the_caller(signature), _for_dynamo(dynamic):
        guarded, state = Guarded(), random.getstate()
        scalars = [
            torch.zeros(1, dtype=dtype, device=device, requires_grad=wants_gradient)
            for _, dtype, device, wants_gradient in signature.inputs
        ]
        shapes = tuple([tuple(shape) for shape, *_ in signature.inputs])
        values = (signature.adapter, target, signature.layout, scalars, shapes, signature.sequences, rows, job)
        names, scope = dict(zip(code.co_varnames, values, strict=False)), dict(globals())
        try:
            with internals.function_modes_for_dynamo, substitutes.in_effect():
                internals.compile_frame(code, scope, names, vars(builtins), (), None, True, set())
        except Exception as error:
            if job.prover is None:
                raise
            guarded.outcome = job.prover.outcome or _refusal(error, job.prover)
        assert job.prover is not None
        output = job.prover.output
        if output.random_calls:
            # Dynamo really draws, to learn the type of the result.
            random.setstate(state)
        guarded.scope = {**internals.guard_globals(), "G": scope}
        if isinstance(found := guarded.outcome, Proof):
            guarded.find = _finder(found, output, guarded.scope)
            guarded.outcome = found._replace(leaves=(), symbols=())
        guarded.conditions = _conditions_on_rows(output)
        if keep:
            _add_guards(guarded, code, output, target, rows)
        type(output).cleanup(output)
    return guarded


@contextlib.contextmanager
def _like_the_caller(signature: Signature) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(signature.is_inference))
        stack.enter_context(torch.set_grad_enabled(signature.has_gradient))
        if signature.default_device is not None:
            stack.enter_context(signature.default_device)
        yield


@contextlib.contextmanager
def _for_dynamo(dynamic: str) -> Iterator[None]:
    config = internals.dynamo_config
    with (
        config.patch({name: value for name, value in _SETTINGS.items() if hasattr(config, name)}),
        torch.compiler.config.patch(dynamic_sources=dynamic),  # type: ignore[attr-defined]
        internals.compile_context(internals.CompileContext(internals.new_compile_id({}))),
        internals.metrics_context(),
        internals.dynamo_timed("opforge.capture", log_pt2_compile_event=True),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _refusal(error: Exception, prover: Prover) -> Refusal:
    """For a step that Dynamo could not follow to its end."""
    place = users_place([(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()])
    explanation = _explanation(error)
    if prover.effects.others:
        reason = prover.effects.others[0]
    elif re.search("data.dependent", f"{getattr(error, 'gb_type', '')} {explanation}", re.IGNORECASE):
        reason = Unfusable("its control flow depends on the data", USE_WHERE)
    elif re.search(r"random|Generator\b", explanation):
        reason = Unfusable("it draws random numbers", DRAW_BEFORE)
    elif "Script" in explanation:
        reason = Unfusable("it is TorchScript, whose code Dynamo cannot follow", "pass the module unscripted")
    elif "__setattr__" in explanation:
        reason = Unfusable("each step changes an attribute", AS_A_STATE)
    else:
        reason = Unfusable(f"it cannot be traced ({explanation})", MOVE_OUT)
    return Refusal(reason.at(place), has_effects=prover.has_seen_effects or None)


def _explanation(error: Exception) -> str:
    """The first sentence that says what Dynamo met."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    line = next((line for line in lines if line.startswith("Explanation: ")), lines[0]).removeprefix("Explanation: ")
    return re.split(r"(?<=[.`]) (?=[A-Z][a-z]+ )", line)[0].rstrip(".")[:200]


def _finder(found: Proof, output: Any, scope: dict[str, Any]) -> Any:
    """A function of the guards' names that gives the leaves, then the values of the symbols."""
    sources = [node.meta["grapharg"].source for node in found.leaves]
    sources += [output.shape_env.var_to_sources[symbol][0] for symbol in found.symbols]
    # Dynamo evaluates the same expressions in its guards, and quotes whatever text of the user's they hold.
    return eval(f"lambda L: ({''.join(f'{source.name},' for source in sources)})", scope)


def _conditions_on_rows(output: Any) -> list[tuple[str, str]]:
    """What the step assumed of the number of rows: the name of its symbol, and a Python expression."""
    env = output.shape_env
    symbols = [symbol for symbol, sources in env.var_to_sources.items() if sources and sources[0].name == _ROWS]
    guards = [guard.expr for guard in env.guards if symbols and guard.expr.free_symbols == {symbols[0]}]
    return [(str(symbols[0]), internals.PythonPrinter().doprint(guard)) for guard in guards]


def _add_guards(guarded: Guarded, code: Any, output: Any, target: Any, rows: int) -> None:
    """The signature stands for the guards on all but the target, the rows and globals."""
    outcome, reference = guarded.outcome, weakref.ref(guarded)
    # A step that counts its calls would fail its own guards every time, and be traced again in vain.
    is_loose = isinstance(outcome, Refusal) and outcome.has_effects is not False and not outcome.settles
    values = {guard.name: guarded._value(guard.name, target) for guard in output.guards if guard.name}

    def is_needed(guard: Any) -> bool:
        if not guard.name:
            return guard.create_fn_name() == "SHAPE_ENV" and not is_loose
        if "L[" in guard.name and "L['target']" not in guard.name and _ROWS not in guard.name:
            return False
        value = values[guard.name]
        return not is_loose or isinstance(value, _STEADY) or callable(value) or guard.name.endswith("_hooks")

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
        return is_refused or all(_is_as_read(guarded._value(name, target), variable) for name, variable in read.items())

    if isinstance(outcome, Refusal) and not outcome.settles:
        # Dynamo may have stopped at an object for which it has no guard either.
        guarded.check = lambda names: True
    # Guards hold the values of the moment when they are built. Another thread may have changed one since it was traced.
    with contextlib.suppress(Exception):
        check = _checker(Manager, code, output, guarded.scope)
        if is_as_traced() and check({"target": target, "rows": rows}) and is_as_traced():
            guarded.check = check


def _checker(manager: type, code: Any, output: Any, scope: dict[str, Any]) -> Callable[[Any], bool]:
    """Dynamo calls its guards on sizes from C++, where a Ctrl-C would be lost. Here Python calls them."""
    parts: list[str] = []

    def take(builder: Any, code_parts: list[str], verbose: Any, closure_vars: Any = None, is_epilogue: Any = 0) -> None:
        parts.extend(code_parts)
        scope.update(closure_vars or {})

    with mock.patch.object(internals.GuardBuilder, "add_python_lambda_leaf_guard_to_root", take):
        scope["___check"] = manager(code, output).guard_manager.root.check
    conditions = "".join(f" and ({part})" for part in dict.fromkeys(parts))
    check: Callable[[Any], bool] = eval(f"lambda L: ___check(L){conditions}", scope)
    return check


def _is_as_read(value: Any, variable: Any) -> bool:
    if type(variable) is internals.ConstantVariable:
        return repr(value.item() if isinstance(value, np.generic) else value) == repr(variable.value)
    items = vars(variable).get("items")
    return not (isinstance(value, list | dict) and isinstance(items, list | dict)) or len(value) == len(items)
