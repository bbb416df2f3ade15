"""`opforge convert`. The files are written aside and checked there, so a result that is wrong never lands."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opforge import api
from opforge.backends.foreign import runtime_errors
from opforge.cli import saved_files, terminal
from opforge.cli.array_files import Sample, read_samples
from opforge.cli.differences import Difference, difference
from opforge.cli.inspect import describe_values, print_values
from opforge.cli.models import require_no_overwrite
from opforge.cli.samples import Case, generate_cases
from opforge.core.errors import ArgumentError, MissingExtraError, ModelError
from opforge.core.files import writing
from opforge.core.graph import Graph
from opforge.readers.formats import Model

_GENERATED_CASES = 2
_UNCHECKED = "nothing was written; --no-check writes it unchecked"


class _Target(NamedTuple):
    runtime: str
    open: Callable[[Path], saved_files.Runner]


_TARGETS = {
    ".onnx": _Target("ONNX Runtime", saved_files.in_onnxruntime),
    ".xml": _Target("OpenVINO", saved_files.in_openvino),
}


class _CannotCheck(Exception):
    pass


def require_target(destination: Path) -> _Target:
    if destination.suffix.lower() not in _TARGETS:
        raise ArgumentError(f"{destination}: the result must end in .onnx, or in .xml for OpenVINO IR")
    return _TARGETS[destination.suffix.lower()]


def convert_model(
    model: Model, destination: Path, inputs: Sequence[str], check: bool, tolerance: float | None, *, as_json: bool
) -> None:
    graph, target = model.graph, require_target(destination)
    samples, sample_files = read_samples(graph, inputs)
    sources = [*model.files, *sample_files]
    require_no_overwrite([destination], sources)
    verdict: dict[str, Any] = {"checked": False, "reason": "--no-check was given"}
    with writing(destination) as staged:
        with terminal.working(f"Writing {destination}"):
            api.save(graph, staged)
        companions = sorted(file.name for file in staged.parent.iterdir() if file != staged)
        written = [destination, *[destination.with_name(name) for name in companions]]
        require_no_overwrite(written, sources)
        if check:
            with terminal.working(f"Checking it in {target.runtime}"):
                verdict = _check(graph, staged, target, samples, tolerance)
    if as_json:
        terminal.print_json({"files": [str(file) for file in written], **describe_values(graph), "check": verdict})
        return
    print_values(graph)
    terminal.say(f"Wrote {' and '.join(map(str, written))}")
    if verdict["checked"]:
        count = verdict["samples"]
        terminal.say(
            f"Checked in {target.runtime} on {count} {'given' if samples else 'generated'} sample{'s' * (count > 1)}: "
            f"the largest difference from the native program is {verdict['largest_difference']:.3g}",
            "green",
        )
    else:
        terminal.say(f"Could not check it: {verdict['reason']}" if check else "Not checked", "yellow")


def _check(graph: Graph, path: Path, target: _Target, samples: list[Sample], tolerance: float | None) -> dict[str, Any]:
    try:
        cases = _cases(graph, samples)
        differences = _differences(graph, path, target, cases, tolerance)
    except (_CannotCheck, MissingExtraError) as error:
        return {"checked": False, "reason": str(error)}
    except ModelError as error:
        raise ModelError(f"{error}; {_UNCHECKED}") from error
    for found in differences:
        if not found.acceptable:
            problem = found.mismatch or f"is off by {found.largest:.3g}, where --tolerance allows {found.allowed:.3g}"
            raise ModelError(f"in {target.runtime} the converted model's {found.output!r} {problem}; {_UNCHECKED}")
    return {
        "checked": True,
        "runtime": target.runtime,
        "samples": len(cases),
        "generated": not samples,
        "largest_difference": max(found.largest for found in differences),
    }


def _cases(graph: Graph, samples: list[Sample]) -> list[Case]:
    native = api.compile(graph)
    if samples:
        cases = [Case(sample, native.run(sample)) for sample in samples]
        if not all(array.size for sample in samples for array in sample.values()):
            # ONNX Runtime aborts the process on some.
            raise ArgumentError("--input: an empty array cannot check a conversion")
        return cases
    try:
        return generate_cases(native, _GENERATED_CASES)
    except ArgumentError as error:
        raise _CannotCheck(error) from None


def _differences(
    graph: Graph, path: Path, target: _Target, cases: list[Case], tolerance: float | None
) -> list[Difference]:
    feeds = [[case.inputs[v.name].astype(v.dtype, order="C") for v in graph.inputs] for case in cases]
    with runtime_errors(f"{target.runtime} cannot run the converted model"):
        run = target.open(path)
        results = [run(feed) for feed in feeds]
    return [
        difference(name, actual, expected, tolerance)
        for case, outputs in zip(cases, results, strict=True)
        for (name, expected), actual in zip(case.outputs.items(), outputs, strict=True)
    ]
