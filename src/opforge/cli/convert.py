"""`opforge convert`. The files are written aside and checked there, so a result that is wrong never lands."""

import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opforge import api
from opforge.checking.check import TARGETS, Rejected, Settings, check_file
from opforge.checking.departures import departures
from opforge.checking.requests import Request
from opforge.cli import terminal
from opforge.cli.array_files import read_samples
from opforge.cli.inspect import describe_values, print_values
from opforge.cli.models import open_model, require_no_overwrite, time_axes
from opforge.core.errors import ArgumentError, ModelError
from opforge.core.files import require_vacant, writing
from opforge.core.graph import Graph
from opforge.core.streams import recorded_states
from opforge.readers.formats import Model
from opforge.transforms.narrowing import has_float64, in_float32
from opforge.transforms.streaming import chunked


def convert_model(
    request: Request,
    destination: Path,
    options: Mapping[str, Any],
    inputs: Sequence[str],
    check: Settings | None,
    *,
    float32: bool = False,
    streaming: Sequence[str] = (),
    as_json: bool,
) -> None:
    """`options` are keywords of `of.save`."""
    if destination.suffix.lower() not in TARGETS:
        raise ArgumentError(f"{destination}: the result must end in .onnx, or in .xml for OpenVINO IR")
    model = open_model(request)
    samples, sample_files = read_samples(model.graph, inputs)
    sources = [*model.files, *sample_files]
    require_no_overwrite([destination], sources)
    narrows = float32 and has_float64(model.graph)
    graph = in_float32(model.graph) if narrows else model.graph
    chunks = chunked(graph, time_axes(request, graph, streaming)) if streaming else None
    graph = graph if chunks is None else chunks.graph
    verdict: dict[str, Any] = {"checked": False, "reason": "--no-check was given", "notes": []}
    with writing(destination) as staged:
        with terminal.working(f"Writing {destination}"):
            api.save(graph, staged, **options)
        companions = sorted(destination.with_name(file.name) for file in staged.parent.iterdir() if file != staged)
        require_no_overwrite(companions, sources)
        require_vacant([file for file in companions if not _is_part_of(file, destination)], destination)
        if check is not None:
            settings = check._replace(samples=samples, float32=narrows, chunks=chunks)
            verdict = checked(request, model, staged, settings, destination)
    written, changes = [destination, *companions], [*departures(model), *_padded_outputs(graph, destination)]
    changes += ["what the source computes in float64, the file computes in float32"] if narrows else []
    states = {"states": recorded_states(graph)} if chunks else {}
    if as_json:
        files = [str(file) for file in written]
        terminal.print_json({"files": files, **describe_values(graph), **states, "check": verdict, "changes": changes})
        return
    print_values(graph)
    terminal.say(f"Wrote {' and '.join(map(str, written))}")
    if states.get("states"):
        terminal.say("Start each state_N as zeros, and then pass it the last chunk's next_state_N")
    print_verdict(verdict if check else None, changes)


def checked(request: Request, model: Model, staged: Path, settings: Settings, destination: Path) -> dict[str, Any]:
    """The verdict on a file that may be kept."""
    try:
        with terminal.working(f"Checking {destination}") as announce:
            verdict = check_file(request, model, staged, settings, announce)
    except Rejected as error:
        advice = f"check it on {'other' if settings.samples else 'real'} inputs with -i FILE, or "
        raise ModelError(f"{error}; nothing was written: {advice}write it unchecked with --no-check") from None
    if settings.strict and not verdict["checked"]:
        findings = "; ".join([verdict["reason"], *_measurement(verdict)])
        raise ModelError(f"could not check the converted model: {findings}; with --strict nothing was written")
    return verdict


def print_verdict(verdict: Mapping[str, Any] | None, changes: Sequence[str]) -> None:
    if verdict is None:
        terminal.say("Not checked", "yellow")
    else:
        _print_findings(verdict)
    for change in changes:
        terminal.say(f"Changed: {change}", "yellow")


def _padded_outputs(graph: Graph, destination: Path) -> list[str]:
    reason = "has axes of size 1 in front wherever its rank is below its highest, since OpenVINO needs one rank"
    varying = [y.name for y in graph.outputs if y.shape is None and destination.suffix.lower() == ".xml"]
    return [f"output {name!r} {reason}" for name in varying]


def _is_part_of(companion: Path, model: Path) -> bool:
    """Whether the file at `model` keeps weights in `companion`. IR places them by offset, and ONNX by file name."""
    if not model.is_file() or not model.stat().st_size:
        return False
    marks = [b"<net ", b' offset="'] if model.suffix.lower() == ".xml" else [companion.name.encode(errors="replace")]
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.find(mark) >= 0 for mark in marks)


def _measurement(verdict: Mapping[str, Any]) -> list[str]:
    """The difference that was measured, if any, as a clause."""
    largest = verdict.get("largest_difference")
    return [] if largest is None else [f"the largest difference from {verdict['reference']} is {largest:.3g}"]


def _print_findings(verdict: Mapping[str, Any]) -> None:
    if verdict["checked"]:
        count, kind = verdict["samples"], "generated" if verdict["generated"] else "given"
        checked = f"Checked in {verdict['runtime']} on {count} {kind} sample{'s' * (count > 1)}"
        terminal.say(": ".join([checked, *_measurement(verdict)]), "green")
    else:
        terminal.say(f"Could not check it: {verdict['reason']}", "yellow")
        for measurement in _measurement(verdict):
            terminal.say(f"On the inputs that were tried, {measurement}", "yellow")
        if agreeing := verdict.get("agreeing_outputs"):
            names = ", ".join(map(repr, agreeing)) if len(agreeing) < 4 else f"{len(agreeing)} outputs"
            terminal.say(f"It agrees in {names}")
        if verdict.get("generated"):
            terminal.say("Real inputs, given with -i FILE, may show more")
    for note in verdict["notes"]:
        terminal.say(f"Note: {note}")
