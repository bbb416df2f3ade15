"""One model's trials. They run in a worker process, since some models crash some runtimes."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import opforge as of
from benchmarks import harness
from benchmarks.zoo.models import ROOT, Entry
from opforge.checking import differences, runtimes
from opforge.checking.runtimes import Runner
from opforge.checking.samples import Case, generate_groups
from opforge.core import dtypes
from opforge.readers.formats import ONNX, load_model

BACKENDS = ("native", "onnxruntime", "openvino")
FILES = {".onnx": runtimes.in_onnxruntime, ".xml": runtimes.in_openvino}
OWN_READER = "OpenVINO's reader"


def start(entry: Entry, path: Path, folder: Path) -> Callable[[Sequence[Any]], Any]:
    """What answers a worker's requests, each a method's name and its arguments. Files are saved in `folder`."""
    trial = _Trial(entry, path, folder)
    return lambda request: getattr(trial, request[0])(*request[1:])


class _Trial:
    def __init__(self, entry: Entry, path: Path, folder: Path) -> None:
        self._entry, self._model, self._folder = entry, load_model(path), folder
        self._source = functools.cache(lambda suffix: FILES[suffix](self._model.path))
        self._saved = functools.cache(self._save)

    def cases(self) -> list[Case]:
        """Inputs of two sizes with the source's outputs, or the cases that were recorded from its framework."""
        graph = self._model.graph
        names = [value.name for value in graph.outputs]
        if self._entry.recorded is None:
            run = self._evaluator() if self._entry.reference_evaluator else self._source(".onnx")
            groups = generate_groups(graph, lambda sample: dict(zip(names, run(sample), strict=True)), 2)
            # The second case of a group has structure, and the first is noise.
            return [group[position] for position, group in zip((1, 0), groups, strict=False)]
        with np.load(ROOT / self._entry.recorded) as arrays:
            return [
                Case(
                    {value.name: arrays[f"{case}/in/{value.name}"] for value in graph.inputs},
                    {name: arrays[f"{case}/out/{position}"] for position, name in enumerate(names)},
                )
                for case in sorted({key.partition("/")[0] for key in arrays})
            ]

    def difference(self, column: str, cases: Sequence[Case]) -> float:
        """The largest over the outputs: a share of the output's magnitude (at least 1), or of its integer entries."""
        run = self._runner(column)
        results = [run(case.inputs) for case in cases]
        shares = []
        for position, value in enumerate(self._model.graph.outputs):
            expected = [case.outputs[value.name] for case in cases]
            actual = [result[position] for result in results]
            if column == ".xml" and value.shape is None:
                actual = list(map(differences.without_added_axes, actual, expected))
            found = differences.distance(zip(actual, expected, strict=True))
            shares.append(found / max(differences.magnitude(expected), 1) if dtypes.is_inexact(value.dtype) else found)
        return max(shares)

    def slowdown(self, suffix: str, case: Case, rounds: int) -> float | None:
        """The time of the saved file over that of its source; None if the runtime cannot run the source."""
        if suffix == ".onnx" and (self._model.format is not ONNX or self._entry.reference_evaluator):
            return None
        saved, source = self._saved(suffix), self._source(suffix)
        ours, theirs = (harness.Contender(functools.partial(run, case.inputs)) for run in (saved, source))
        seconds = harness.measure(harness.Row(self._entry.name, ours, {"source": theirs}), rounds, lambda text: None)
        return seconds[harness.OURS] / seconds["source"]

    def _runner(self, column: str) -> Runner:
        if column in BACKENDS:
            program = of.compile(self._model.graph, column)
            return lambda sample: program(*sample.values())
        return self._source(".xml") if column == OWN_READER else self._saved(column)

    def _save(self, suffix: str) -> Runner:
        of.save(self._model.graph, self._folder / f"model{suffix}")
        return FILES[suffix](self._folder / f"model{suffix}")

    def _evaluator(self) -> Runner:
        from onnx.reference import ReferenceEvaluator

        return functools.partial(ReferenceEvaluator(str(self._model.path)).run, None)
