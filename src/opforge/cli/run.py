"""`opforge run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opforge import api
from opforge.cli import terminal
from opforge.cli.array_files import read_sample, write_arrays
from opforge.cli.int8 import compile_int8, int8_error, print_error
from opforge.cli.models import require_no_overwrite
from opforge.core.errors import ArgumentError
from opforge.core.types import Array, format_shape
from opforge.readers.formats import Model


def run_model(
    model: Model, inputs: Sequence[str], output: Path | None, backend: str, *, int8: bool | None, as_json: bool
) -> None:
    graph = model.graph
    if graph.inputs and not inputs:
        raise ArgumentError(f"give the model's inputs with --input: {', '.join(map(repr, graph.inputs))}")
    sample, sample_files = read_sample(graph, inputs)
    if output is not None:
        require_no_overwrite([output], [*model.files, *sample_files])
        if output.suffix.lower() != ".npz":
            raise ArgumentError(f"{output}: the outputs' file must end in .npz")
    with terminal.working(f"Running on the {backend} backend"):
        # One call does not repay compiling the graph.
        options = {"stored_int8": int8 is None, "interpret": backend == "native"}
        program = compile_int8(graph, interpret=True) if int8 else api.compile(graph, backend, **options)
        results = program.run(sample)
        report = {"int8": int8_error(graph, program, sample)} if int8 else {}
        if output is not None:
            write_arrays(output, results)
    summaries = [_summary(name, array) for name, array in results.items()]
    if as_json:
        terminal.print_json({"backend": backend, "file": output and str(output), "outputs": summaries, **report})
        return
    figures = ("min", "max", "mean")
    rows = [
        (each["name"], each["dtype"] + format_shape(each["shape"]), *[_figure(each[key]) for key in figures])
        for each in summaries
    ]
    terminal.print_table(("output", "type", *figures), rows, numeric=figures)
    if report:
        print_error(report["int8"])
    terminal.say("Nothing was written; --output FILE.npz keeps the outputs" if output is None else f"Wrote {output}")


def _summary(name: str, array: Array) -> dict[str, Any]:
    figures: dict[str, float | None] = dict.fromkeys(("min", "max", "mean"))
    if array.size and array.dtype.kind != "c":
        with np.errstate(all="ignore"):
            figures = {"min": float(array.min()), "max": float(array.max()), "mean": float(array.mean(dtype=float))}
    return {"name": name, "dtype": str(array.dtype), "shape": array.shape, **figures}


def _figure(number: float | None) -> str:
    return "" if number is None else f"{number:.6g}"
