"""`opforge bench`."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from opforge import api
from opforge.checking.differences import largest_gap
from opforge.checking.samples import TYPICAL, Case, generate_case
from opforge.cli import terminal
from opforge.cli.array_files import read_sample
from opforge.cli.int8 import compile_int8, int8_error, print_error
from opforge.core.errors import MissingExtraError, ModelError
from opforge.core.graph import Graph
from opforge.core.program import Program
from opforge.core.types import format_shape
from opforge.readers.formats import Model
from opforge.transforms.quantize import has_int8_layers

_MIN_CALLS = 3
_MAX_CALLS = 1_000_000


def bench_model(
    model: Model, inputs: Sequence[str], backends: Sequence[str], seconds: float, *, int8: bool | None, as_json: bool
) -> None:
    """With `int8`, the native backend is timed both in floats and in int8."""
    graph, natively = model.graph, functools.partial(api.compile, stored_int8=int8 is None)
    with terminal.working("Preparing inputs"):
        native, (sample, _) = natively(graph), read_sample(graph, inputs)
        case = Case(sample, native.run(sample)) if inputs else generate_case(native, TYPICAL)
        report = {"int8": int8_error(graph, compile_int8(graph), case.inputs)} if int8 else {}
    compilers = {
        backend: natively if backend == "native" else functools.partial(api.compile, backend=backend)
        for backend in backends
    }
    compilers |= {"native int8": functools.partial(compile_int8)} if int8 else {}
    # One after another, not in turns: a runtime's idle threads spin, and would slow the next one's calls.
    tasks = [(f"Timing {backend}", backend) for backend in compilers]
    results = {backend: _measure(graph, compilers[backend], case, seconds) for _, backend in terminal.steps(tasks)}
    timed = {backend: result for backend, result in results.items() if "skipped" not in result}
    if not timed:
        raise ModelError("; ".join(result["skipped"] for result in results.values()))
    shapes = {name: array.shape for name, array in case.inputs.items()}
    if as_json:
        terminal.print_json({"inputs": shapes, "generated": not inputs, "backends": results, **report})
        return
    described = ", ".join(name + format_shape(shape) for name, shape in shapes.items()) or "none"
    terminal.say(f"Inputs: {described}" + ("" if inputs else " (generated; --shape or --input sets others)"))
    terminal.say()
    figures = ("median", "fastest", "calls", "compile", "difference from native")
    terminal.print_table(("backend", *figures), [_row(*item) for item in timed.items()], numeric=figures)
    if report:
        print_error(report["int8"])
    elif has_int8_layers(native.graph):
        terminal.say("The native backend runs this model's stored int8 layers in int8; --int8 reports the error")
    for backend, result in results.items():
        if backend not in timed:
            terminal.say(f"Skipped {backend}: {result['skipped']}", "yellow")


def _measure(graph: Graph, compile: Callable[[Graph], Program], case: Case, seconds: float) -> dict[str, Any]:
    arrays = [case.inputs[value.name] for value in graph.inputs]
    try:
        start = time.perf_counter()
        program = compile(graph)
        compiled = time.perf_counter()
        outputs = program(*arrays)
    except (MissingExtraError, ModelError) as error:
        return {"skipped": str(error)}
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _MIN_CALLS or (time.perf_counter() < deadline and len(times) < _MAX_CALLS):
        before = time.perf_counter()
        program(*arrays)
        times.append(time.perf_counter() - before)
    pairs = zip(outputs, case.outputs.values(), strict=True)
    return {
        "median_seconds": statistics.median(times),
        "fastest_seconds": min(times),
        "calls": len(times),
        "compile_seconds": compiled - start,
        "largest_difference": max(largest_gap(actual, expected) for actual, expected in pairs),
    }


def _row(backend: str, result: dict[str, Any]) -> tuple[object, ...]:
    median, fastest, compiling = (_duration(result[f"{key}_seconds"]) for key in ("median", "fastest", "compile"))
    return backend, median, fastest, result["calls"], compiling, f"{result['largest_difference']:.2g}"


def _duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.{0 if seconds * scale >= 100 else 1 if seconds * scale >= 10 else 2}f} {unit}"
