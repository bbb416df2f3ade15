"""Checking a written file: it and a reference run on the same inputs, each in a process of its own."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opforge.checking import departures, randomness, references, runtimes
from opforge.checking.adapters import Adapter, InChunks, InFloat64, adapted
from opforge.checking.differences import largest_gap, without_added_axes
from opforge.checking.judging import Evidence, Finding, Judge, Outputs
from opforge.checking.references import Reference
from opforge.checking.requests import Request
from opforge.checking.samples import REALISTIC, Case, Sample, admitted, generate_groups, varied
from opforge.checking.workers import Crashed, Stopped, TimedOut, Worker
from opforge.core import dims, dtypes
from opforge.core.errors import ArgumentError, ModelError, OpforgeError, ShapeError
from opforge.core.graph import Graph, Node, Value
from opforge.core.replay import rebuild
from opforge.ops.control import branch_operands
from opforge.readers.formats import MINDIR, ONNX, Model
from opforge.transforms.streaming import Chunked

DEFAULT_SECONDS = 60
# Each group has cases of one size, whose outputs show whether the model responds.
_LEAST_GROUPS, _CASES_PER_GROUP = 2, 2
# A fault changes few tags or classes, so a model that returns nothing else gets more rows.
_CROWDED = (REALISTIC[0]._replace(rows=32, height=32), *REALISTIC[1:])


class Target(NamedTuple):
    """`load` uses the runtime's default settings. Where those may mean less than float32, `load_float32` does not."""

    runtime: str
    package: str
    load: Callable[[Path], runtimes.Runner]
    load_float32: Callable[[Path], runtimes.Runner] | None = None


TARGETS = {
    ".onnx": Target("ONNX Runtime", "onnxruntime", runtimes.in_onnxruntime),
    ".xml": Target(
        "OpenVINO", "openvino", functools.partial(runtimes.in_openvino, float32=False), runtimes.in_openvino
    ),
}


class Settings(NamedTuple):
    samples: Sequence[Sample] = ()
    tolerance: float | None = None
    seconds: float = DEFAULT_SECONDS
    half_weights: bool = False
    runtime_precision: bool = False
    strict: bool = False
    # What the file was made from, where that is not the source's own graph.
    float32: bool = False
    chunks: Chunked | None = None
    int8: bool = False
    # For a file that takes chunks of only this length, and for one whose name does not say what runs it.
    chunk_length: int | None = None
    target: Target | None = None


class Rejected(ModelError):
    """The written file is wrong, or its runtime cannot run it."""


class _CannotCheck(Exception):
    pass


class _NoValidInputs(_CannotCheck):
    """The reference refused every input that was generated, so the written file may refuse them too."""


class _SourceFailed(Exception):
    pass


def check_file(
    request: Request, model: Model, path: Path, settings: Settings, announce: Callable[[str], None] = lambda stage: None
) -> dict[str, Any]:
    """The verdict, for JSON. It has `checked` and `notes`, and a `reason` if any output is left unchecked."""
    with contextlib.ExitStack() as workers:
        check = _Check(request, model, settings, announce, workers)
        try:
            verdict = check.run(path)
        except _CannotCheck as error:
            verdict = {"checked": False, "reason": str(error)}
    return verdict | {"notes": check.notes}


class _Check:
    def __init__(
        self,
        request: Request,
        model: Model,
        settings: Settings,
        announce: Callable[[str], None],
        workers: contextlib.ExitStack,
    ) -> None:
        self.notes: list[str] = []
        self._request, self._model, self._graph, self._settings = request, model, model.graph, settings
        self._announce, self._workers = announce, workers
        self._judge = Judge(
            model.graph, settings.tolerance, half_weights=settings.half_weights, float32=settings.float32
        )
        self._samples = [admitted(model.graph, sample) for sample in settings.samples]
        if not all(array.size for sample in self._samples for array in sample.values()):
            raise ArgumentError("--input: an empty array cannot check a conversion")
        self._adapters: list[Adapter] = []
        # For each symbol of time, the steps that a generated signal needs beyond the usual ones.
        self._more_steps: dict[str, int] = {}
        if (chunks := settings.chunks) is not None:
            self._adapters.append(cutter := InChunks.of(chunks, settings.chunk_length))
            if any(cutter.steps_of(sample) < 2 for sample in self._samples):
                raise ArgumentError("--input: a signal of one step cannot check --streaming")
            if (length := settings.chunk_length) and any(cutter.steps_of(own) % length for own in self._samples):
                raise ArgumentError(f"--input: a signal must be a whole number of chunks, of {length} steps each")
            sizes = [
                (x.shape or ())[chunks.input_axes[x.name]] for x in model.graph.inputs if x.name in chunks.input_axes
            ]
            self._more_steps = dict.fromkeys(dims.symbols_of(tuple(sizes)), chunks.history)
            kind = "chunk by chunk" if length else "on chunks of unequal lengths"
            self.notes.append(f"the file ran {kind}, and the reference on the whole signal")
        self._adapters += [InFloat64.of(model.graph)] if settings.float32 else []
        self._crashed_on_source: str | None = None
        self._sides: list[set[bool]] = [set() for _ in _predicates(model.graph)]

    def run(self, path: Path) -> dict[str, Any]:
        target = self._settings.target or TARGETS[path.suffix.lower()]
        if find_spec(target.package) is None:
            raise _CannotCheck(f"{target.runtime} is not installed: pip install 'opforge[{target.package}]'")
        if self._settings.runtime_precision and target.load_float32 is not None:
            target = target._replace(load=target.load_float32, load_float32=None)
            self.notes.append(f"the check ran in float32, and the file lets {target.runtime} compute in less")
        written = self._start(functools.partial(adapted, target.load, self._adapters, path))
        try:
            reference, groups = self._consult()
        except _CannotCheck as error:
            self._run_alone(written, target, error)
            raise
        cases = [group[0] for group in groups] if self._samples else [case for group in groups for case in group]
        shake = functools.cache(functools.partial(self._shaken_outputs, reference, cases))
        second_opinion = functools.cache(functools.partial(self._second_opinion, cases))

        def compare(worker: Worker) -> list[Finding]:
            results = self._results(worker, target, cases)
            return self._judge.findings(Evidence(cases, results, groups, shake, second_opinion))

        findings, doubts = compare(written), []
        largest = max((finding.largest for finding in findings if finding.largest is not None), default=None)
        if (lost := _first_fault(findings)) and target.load_float32 is not None:
            findings = compare(self._start(functools.partial(adapted, target.load_float32, self._adapters, path)))
            doubts.append(
                f"with {target.runtime}'s default precision on this processor {lost}. "
                'In float32 it agrees, so compile it with {"INFERENCE_PRECISION_HINT": "f32"}'
            )
        if fault := _first_fault(findings):
            compared = f"compared with {reference.label} on {'given' if self._samples else 'generated'} inputs"
            raise Rejected(f"in {target.runtime} the converted model's {fault}, {compared}")
        doubts += [f"{finding.output!r} {finding.doubt}" for finding in findings if finding.doubt]
        if not self._takes_both_sides():
            doubts.append("the inputs take only one side of a branch in the model")
        self._note_silence(cases)
        self._note_rounding(cases)
        verdict = {
            "checked": not doubts,
            "runtime": target.runtime,
            "reference": reference.label,
            "samples": len(cases),
            "generated": not self._samples,
            "largest_difference": largest,
            "agreeing_outputs": [] if lost else [finding.output for finding in findings if not finding.doubt],
        }
        more = f" (and {len(doubts) - 3} more)" if len(doubts) > 3 else ""
        return verdict | {"reason": "; ".join(doubts[:3]) + more} if doubts else verdict

    def _start(self, load: Callable[[], runtimes.Runner]) -> Worker:
        return self._workers.enter_context(Worker(load, self._settings.seconds))

    def _consult(self) -> tuple[Reference, list[list[Case]]]:
        """The best reference that runs, and its results."""
        source = None if self._settings.int8 else references.source_reference(self._request, self._model)
        if source is not None and self._has_empty_row():
            self.notes.append(f"a sample has a row of length 0, so {source.label} is not the reference")
        elif source is not None:
            try:
                return source, self._groups(source)
            except _SourceFailed as error:
                self.notes.append(f"{source.label} is not the reference, because it {error}")
        native = references.native_reference(self._request, int8=self._settings.int8)
        return native, self._groups(native)

    def _groups(self, reference: Reference) -> list[list[Case]]:
        self._announce(f"running {reference.label}")
        self._sides = [set() for _ in self._sides]
        try:
            with self._start(reference.load) as worker:
                worker.wait_until_loaded()
                run = functools.partial(self._outputs, worker)
                return list(self._given_groups(run) if self._samples else self._generated_groups(run))
        except TimedOut as error:
            has_loop = any(node.op in ("loop", "while_loop") for node in self._graph.walk())
            cause = "; a loop in it may never end on these inputs" if has_loop else ""
            raise _CannotCheck(f"{reference.label} {error} (--timeout gives it longer){cause}") from None
        except Crashed as error:
            if reference.runtime is None:
                raise _CannotCheck(f"{reference.label} {error}") from None
            self._crashed_on_source = reference.runtime
            raise _SourceFailed(error) from None
        except OpforgeError as error:
            if reference.runtime is not None:
                raise _SourceFailed(f"failed ({error})") from None
            if self._samples:
                raise
            raise _NoValidInputs(error) from None

    def _given_groups(self, run: Callable[[Sample], Outputs]) -> Iterator[list[Case]]:
        for sample in self._samples:
            group = [Case(sample, run(sample))]
            self._watch_branches(group)
            other = varied(self._graph, sample)
            with contextlib.suppress(OpforgeError):
                group.append(Case(other, run(admitted(self._graph, other))))
            yield group

    def _generated_groups(self, run: Callable[[Sample], Outputs]) -> list[list[Case]]:
        groups = []
        scales = REALISTIC if any(dtypes.is_inexact(value.dtype) for value in self._graph.outputs) else _CROWDED
        for group in generate_groups(self._graph, run, _CASES_PER_GROUP, scales, self._more_steps):
            groups.append(group)
            self._watch_branches(group)
            if len(groups) >= _LEAST_GROUPS and self._takes_both_sides() and not self._judge.unresponsive(groups):
                break
        return groups

    def _outputs(self, worker: Worker, sample: Sample, *, is_reference: bool = True) -> Outputs:
        arrays, values = list(map(np.asarray, worker(sample))), self._graph.outputs
        if len(arrays) != len(values):
            raise ModelError(f"it returns {len(arrays)} outputs in place of {len(values)}")
        # Paddle and MindSpore may return a scalar as a vector.
        is_scalar = [is_reference and x.ndim == 0 and y.size == 1 for x, y in zip(values, arrays, strict=True)]
        return {x.name: y.reshape(()) if flat else y for x, y, flat in zip(values, arrays, is_scalar, strict=True)}

    def _results(self, worker: Worker, target: Target, cases: Sequence[Case]) -> list[Outputs]:
        self._announce(f"running the written file in {target.runtime}")
        with worker, self._rejecting_failures(target):
            results = [self._outputs(worker, case.inputs, is_reference=False) for case in cases]
        padded = [y.name for y in self._graph.outputs if y.shape is None and target.package == "openvino"]
        return [
            {**result, **{name: without_added_axes(result[name], case.outputs[name]) for name in padded}}
            for result, case in zip(results, cases, strict=True)
        ]

    def _run_alone(self, worker: Worker, target: Target, obstacle: _CannotCheck) -> None:
        """With no reference to compare it with, the written file must still load, and run on valid inputs."""
        self._announce(f"running the written file in {target.runtime}")
        run = functools.partial(self._outputs, worker, is_reference=False)
        with worker, self._rejecting_failures(target):
            try:
                worker.wait_until_loaded()
                if isinstance(obstacle, _NoValidInputs):
                    self.notes.append(f"{target.runtime} loads the written file")
                    return
                for sample in self._samples:
                    run(sample)
                if not self._samples:
                    self._run_on_generated(run)
                self.notes.append(f"{target.runtime} loads and runs the written file")
            except TimedOut as error:
                # The reference may have been as slow.
                self.notes.append(f"on the written file, {target.runtime} {error}")

    def _run_on_generated(self, run: Callable[[Sample], Outputs]) -> None:
        refusals: list[OpforgeError] = []

        def attempt(sample: Sample) -> Outputs:
            try:
                return run(sample)
            except OpforgeError as error:
                refusals.append(error)
                raise

        try:
            next(generate_groups(self._graph, attempt, 1, more_steps=self._more_steps))
        except OpforgeError as error:
            raise (refusals[0] if refusals else _CannotCheck(error)) from None

    @contextlib.contextmanager
    def _rejecting_failures(self, target: Target) -> Iterator[None]:
        try:
            yield
        except Stopped as error:
            if isinstance(error, Crashed) and self._crashed_on_source == target.runtime:
                raise _CannotCheck(f"{target.runtime} {error} on the written file, as on the source") from None
            hint = " (--timeout gives it longer)" if isinstance(error, TimedOut) else ""
            raise Rejected(f"{target.runtime} {error} on the converted model{hint}") from None
        except OpforgeError as error:
            raise Rejected(f"{target.runtime} cannot run the converted model: {error}") from None

    def _shaken_outputs(self, reference: Reference, cases: Sequence[Case], share: float) -> list[Outputs]:
        self._announce("measuring how much rounding moves the outputs")
        random = np.random.default_rng(0)
        samples = [{name: references.shaken(x, share, random) for name, x in case.inputs.items()} for case in cases]
        with contextlib.suppress(OpforgeError, Stopped):
            if reference.runtime is None or self._model.format is ONNX:
                with self._start(functools.partial(reference.load_shaken, share)) as worker:
                    return [self._outputs(worker, sample) for sample in samples]
        return []

    def _second_opinion(self, cases: Sequence[Case]) -> list[Outputs]:
        if self._model.format is MINDIR or self._request.outputs or find_spec("openvino") is None:
            return []
        self._announce("running the source in OpenVINO")
        load = functools.partial(runtimes.in_openvino, self._model.path)
        with contextlib.suppress(OpforgeError, Stopped), self._start(load) as worker:
            return [self._outputs(worker, case.inputs) for case in cases]
        return []

    @functools.cached_property
    def _branches(self) -> Worker:
        return self._start(functools.partial(references.watching, self._request, _predicates))

    def _watch_branches(self, cases: Sequence[Case]) -> None:
        for case in cases if self._sides else ():
            try:
                taken = self._branches(case.inputs)
            except OpforgeError:
                continue
            except Stopped as error:
                raise _CannotCheck(f"the native program {error}") from None
            for sides, predicate in zip(self._sides, taken, strict=True):
                sides.add(bool(predicate.item()))

    def _takes_both_sides(self) -> bool:
        return all(len(sides) == 2 for sides in self._sides)

    def _has_empty_row(self) -> bool:
        """Whether a given sample meets the rule for empty rows, in which we depart from ONNX Runtime."""
        choose = departures.lengths_of_kept_states
        if not self._samples or self._model.format is not ONNX or not choose(self._graph):
            return False
        watch = functools.partial(references.watching, self._request, choose)
        with contextlib.suppress(Stopped), self._start(watch) as worker:
            return any(not lengths.all() for sample in self._samples for lengths in worker(sample))
        return False

    def _note_rounding(self, cases: Sequence[Case]) -> None:
        if not self._settings.int8:
            return
        with contextlib.suppress(Stopped), self._start(references.native_reference(self._request).load) as worker:
            pairs = [(self._outputs(worker, case.inputs), case.outputs) for case in cases]
            gap = max(largest_gap(rounded[name], y) for exact, rounded in pairs for name, y in exact.items())
            self.notes.append(f"the reference has the same int8 weights, which move the outputs by up to {gap:.3g}")

    def _note_silence(self, cases: Sequence[Case]) -> None:
        volumes = randomness.volumes(self._graph)
        silent = [x for x in volumes if not any(case.inputs[x.input].flat[list(x.positions)].any() for case in cases)]
        if silent:
            entries = ", ".join(sorted({f"{each.input}{list(each.positions)}" for each in silent}))
            self.notes.append(f"0 in {entries} silences the model's random numbers, so their part is not checked")


def _first_fault(findings: Sequence[Finding]) -> str:
    return next((f"{finding.output!r} {finding.fault}" for finding in findings if finding.fault), "")


def _predicates(graph: Graph) -> list[Value]:
    """What decides each branch that has weights. Exporters add many without, to guard against odd shapes."""

    def has_weights(branch: object) -> bool:
        constants = [x.constant for node in branch.walk() for x in node.inputs] if isinstance(branch, Graph) else []
        return any(x is not None and x.size > 1 and dtypes.is_inexact(x.dtype) for x in constants)

    conditionals = [node for node in graph.nodes if node.op == "cond" and any(map(has_weights, node.attrs.values()))]
    return list(dict.fromkeys(node.inputs[0] for node in conditionals if _may_take_either(node)))


def _may_take_either(node: Node) -> bool:
    """`--shape` may leave only one branch that takes its operands."""
    branches = node.attrs["if_true"], node.attrs["if_false"]
    try:
        for branch, operands in zip(branches, branch_operands(node.inputs[1:], branches[0]), strict=True):
            if not any(x.shape is None or dims.symbols_of(x.shape) for x in operands):
                rebuild(branch, types=[x.type for x in operands])
    except ShapeError:
        return False
    return True
