"""A trace of Dynamo's for one step, outside `torch.compile`."""

import builtins
import contextlib
import itertools
import logging
import math
import random
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from opforge.arrays.torch import internals
from opforge.arrays.torch.internals import assume, comptime
from opforge.torch.capture import proof, substitutes, written
from opforge.torch.capture.effects import FOREIGN_DRAW
from opforge.torch.capture.guards import Guarded, add_guards, conditions_on_sizes, finder
from opforge.torch.capture.outcomes import COUNTER_SOURCE, READS_ITS_LIST, SIZES_SOURCE, Refusal, Signature
from opforge.torch.capture.proof import Proof, Prover
from opforge.transforms.refusals import AS_A_STATE, MOVE_OUT, USE_WHERE, Unfusable, users_place

# These override the user's settings for `torch.compile`. A setting that skips guards would miss an edit, such as a new
# hook.
_SETTINGS = {
    "allow_rnn": True,
    "allow_unspec_int_on_nn_module": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "caching_precompile": False,
    # With symbolic sizes, this cache costs more than it saves.
    "fake_tensor_cache_enabled": False,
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
_traces = itertools.count()


def _traced(
    adapter: Any, target: Any, layout: Any, scalars: Any, shapes: Any, count: Any, sizes: Any, job: Any
) -> None:
    comptime(_open)
    for size in sizes:
        if size > 1:
            assume(size > 1)
    inputs = [
        scalar.squeeze(0).expand([size if place is None else sizes[place] for size, place in shape]).contiguous()
        for scalar, shape in zip(scalars, shapes, strict=True)
    ]
    if count is None:
        written.follow(adapter(target, layout), inputs)
    else:
        proof.follow(adapter(target, layout), inputs[:count], inputs[count:])
    comptime(_close)


class _Done(Exception):
    """Ends the trace. Dynamo would go on to write bytecode and to call a compiler."""


class _Job:
    def __init__(self, changing: Mapping[str, Any], signature: Signature) -> None:
        self.changing, self.signature = changing, signature
        self.prover: Prover | None = None


def _open(context: Any) -> None:
    translator = internals.translator_of(context)
    job, output = translator.f_locals["job"], translator.output
    signature, kind = job.signature, written.WrittenProver if job.signature.purpose.is_written else Prover
    job.prover = kind(output, signature.purpose, signature.sequences, signature.is_autocasting)
    if isinstance(job.prover, written.WrittenProver):
        job.prover.flat = signature.adapter(translator.f_locals["target"], signature.layout)
        job.changing = {**job.changing, **dict.fromkeys(job.prover.flat.float_sources(), math.inf)}
    proof.provers(context).append(job.prover)
    substitutes.install(output, job.changing)
    # The guards are built once the trace has ended, from what this would clear.
    output.cleanup = lambda: None
    # A float becomes data once Dynamo has met it with two values.
    for name, value in job.changing.items():
        if type(value) is float:
            internals.note_value(translator, name, internals.NotedValue.make_scalar(value))


def _close(context: Any) -> None:
    raise _Done


def capture(
    target: Any, signature: Signature, sizes: Sequence[int], changing: Mapping[str, Any], keep: bool
) -> Guarded:
    """Trace the step. The numbers and sizes in `changing` become data. Without `keep`, no guards are built.

    It needs a thread that no mode, transform or tracer is watching, and the caller must hold Dynamo's lock.
    """
    # Rows are expected to change. A size of 0 or 1 is never a symbol, since it broadcasts otherwise.
    places = {f"{SIZES_SOURCE}[{place}]": size for place, size in enumerate(sizes)}
    expected = {*changing, *list(places)[: signature.purpose.has_rows], COUNTER_SOURCE}
    dynamic = ",".join(
        [f"{re.escape(name)}$" for name in sorted(expected) if "," not in name and places.get(name, 2) > 1]
    )
    job, is_mistake = _Job(changing, signature), False
    # Dynamo remembers by the name of a function which sizes it has seen change.
    code = _traced.__code__.replace(co_name=f"step_{next(_traces)}")
    with _like_the_caller(signature), _for_dynamo(dynamic):
        guarded, state = Guarded(), random.getstate()
        # Dynamo would take one without axes for a number, and guard on its value.
        scalars = [
            torch.zeros(1, dtype=dtype, device=device, requires_grad=wants_gradient)
            for _, dtype, device, wants_gradient in signature.inputs
        ]
        shapes, count = _shapes(signature), None if signature.purpose.is_written else signature.sequences
        values = (signature.adapter, target, signature.layout, scalars, shapes, count, sizes, job)
        names, scope = dict(zip(code.co_varnames, values, strict=False)), dict(globals())
        try:
            with internals.function_modes_for_dynamo, substitutes.in_effect():
                internals.compile_frame(code, scope, names, vars(builtins), (), None, True, set())
        except Exception as error:
            if job.prover is None:
                raise
            guarded.outcome = job.prover.outcome or _refusal(error, job.prover)
            is_mistake = type(error).__name__ == "TorchRuntimeError" and not job.prover.has_seen_effects
        assert job.prover is not None
        output = job.prover.output
        if output.random_calls:
            # Dynamo really draws, to learn the type of the result.
            random.setstate(state)
        guarded.scope = {**internals.guard_globals(), "G": scope, "___layout": signature.layout}
        if isinstance(guarded.outcome, Proof) and guarded.outcome.fills:
            guarded.outcome = Refusal(None, settles=True, fills=True)
        if isinstance(found := guarded.outcome, Proof):
            guarded.find = finder(found, output, guarded.scope)
            guarded.outcome = found._replace(leaves=(), symbols=())
        if isinstance(job.prover, written.WrittenProver) and isinstance(guarded.outcome, Proof):
            guarded.owners = job.prover.flat.owner_sources()
        guarded.conditions = conditions_on_sizes(output)
        if keep:
            add_guards(guarded, code, output, {"target": target, "sizes": sizes}, is_mistake)
        type(output).cleanup(output)
    return guarded


def _shapes(signature: Signature) -> list[list[tuple[int | None, int | None]]]:
    """For each axis of each input, either its size or the place of its size among those that may change."""
    purpose, shapes = signature.purpose, []
    places = itertools.count(purpose.has_rows)
    for position, (shape, *_) in enumerate(signature.inputs):
        has_rows = purpose.has_rows and position - signature.sequences not in purpose.numbers
        shapes.append([*[(None, 0)] * has_rows, *[(size, next(places) if size is None else None) for size in shape]])
    return shapes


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
        warnings.catch_warnings(),
        # It logs a mismatch of shapes with a traceback, and the real step raises that error again.
        mock.patch.object(logging.getLogger(internals.FAKE_TENSOR_LOGGER), "disabled", True),
    ):
        # Such warnings are either about compiling, or the real step gives them too.
        warnings.filterwarnings("ignore", module=r"(opforge|torch)\b")
        yield


def _refusal(error: Exception, prover: Prover) -> Refusal:
    """For a step that Dynamo could not follow to its end."""
    frames = getattr(error, "real_stack", None) or prover.output.tracing_context.frame_summary_stack
    place = users_place([(frame.filename, frame.lineno) for frame in frames])
    explanation = _explanation(error)
    if prover.effects.others:
        reason = prover.effects.others[0]
    elif isinstance(error, Unfusable):
        reason = error
    elif re.search("data.dependent", f"{getattr(error, 'gb_type', '')} {explanation}", re.IGNORECASE):
        reason = Unfusable("its control flow depends on the data", USE_WHERE)
    elif re.search(r"random|Generator\b", explanation) or "(Generator)" in str(error):
        reason = FOREIGN_DRAW
    elif "UserDefinedObjectVariable(Collector)" in str(error):
        reason = READS_ITS_LIST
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
