"""`--int8` of `run` and `bench`: how far the int8 kernels move the outputs. A recurrence can gather that error."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opforge import api
from opforge.checking import differences, flow
from opforge.checking.roles import Kind, roles_of
from opforge.checking.samples import Sample
from opforge.cli import terminal
from opforge.core import dims, dtypes
from opforge.core.dims import Size
from opforge.core.errors import ModelError, OpforgeError
from opforge.core.graph import Graph, Node
from opforge.core.program import Program
from opforge.core.streams import recorded_states
from opforge.core.types import Array
from opforge.ops.recurrent.quantized import INT8_LAYER, plain_layer
from opforge.ops.recurrent.signature import named
from opforge.transforms.quantize import has_int8_layers

_LONG = 1000
# For the repeated inputs.
_MOST_ELEMENTS = 1 << 24


def compile_int8(graph: Graph, *, interpret: bool = False) -> Program:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "compile: int8=True changed nothing")
        program = api.compile(graph, int8=True, interpret=interpret)
    if not has_int8_layers(program.graph):
        raise ModelError("--int8: the model has no fused recurrent layer with constant float32 weights")
    return program


def int8_error(graph: Graph, rounded: Program, sample: Sample) -> dict[str, Any]:
    """For JSON. The sample is repeated along time, or else the call is, with the model's states fed back."""
    exact, steps = api.compile(graph, stored_int8=False, interpret=True), _steps(rounded.graph)

    def measured(inputs: Sample) -> dict[str, Any]:
        known = [size for size in dims.substitute(steps, _sizes(graph, inputs)) if isinstance(size, int)]
        each = max(known, default=0)
        states = _states(rounded.graph) if 0 < each < _LONG else {}
        calls = -(-_LONG // each) if states else 1
        results = zip(_outputs(rounded, inputs, states, calls), _outputs(exact, inputs, states, calls), strict=True)
        return {"steps": each * calls or None, "calls": calls, "outputs": _errors(list(results))}

    # A model may take only so many steps, as one with a table of positions does.
    with contextlib.suppress(OpforgeError):
        return measured(_repeated(graph, sample, steps))
    return measured(sample)


def print_error(report: Mapping[str, Any]) -> None:
    steps = "the given inputs" if report["steps"] is None else f"{report['steps']:,} steps"
    calls = f", in {report['calls']:,} calls that carry the states" if report["calls"] > 1 else ""
    terminal.say(f"int8 against float32, over {steps}{calls}:")
    rows = []
    for each in report["outputs"]:
        if "differing_share" in each:
            rows.append((each["name"], f"{each['differing_share']:.2%} of the entries", ""))
        else:
            rows.append((each["name"], f"{each['largest_error']:.3g}", f"{each['largest_magnitude']:.3g}"))
    figures = ("largest error", "largest magnitude")
    terminal.print_table(("output", *figures), rows, numeric=figures)


def _layers(graph: Graph) -> list[Node]:
    return [node for node in graph.walk() if node.operator is INT8_LAYER]


def _steps(graph: Graph) -> tuple[Size, ...]:
    return tuple([shape[node.attrs["seq_axis"]] for node in _layers(graph) if (shape := node.inputs[0].shape)])


def _sizes(graph: Graph, sample: Sample) -> dict[str, int]:
    return {name: sample[x.name].shape[axis] for name, (x, axis) in graph.sources.items() if x.producer is None}


def _repeated(graph: Graph, sample: Sample, steps: tuple[Size, ...]) -> Sample:
    """The sample, repeated along the axes that decide the layers' steps until those are long."""
    sizes, times = _sizes(graph, sample), 1
    growing = dims.symbols_of(steps) & sizes.keys()

    def repeats(shape: Any, count: int) -> list[int]:
        return [count if growing & dims.symbols_of(size) else 1 for size in shape or ()]

    def is_enough(count: int) -> bool:
        longer = dims.substitute(
            steps, {name: size * count if name in growing else size for name, size in sizes.items()}
        )
        elements = sum(sample[x.name].size * np.prod(repeats(x.shape, 2 * count)) for x in graph.inputs)
        return not 0 < elements <= _MOST_ELEMENTS or any(isinstance(size, int) and size >= _LONG for size in longer)

    while any(sizes[name] for name in growing) and times < _MOST_ELEMENTS and not is_enough(times):
        times *= 2
    return {
        x.name: sample[x.name] * times
        if role.kind is Kind.LENGTHS
        else np.tile(sample[x.name], repeats(x.shape, times))
        for x, role in roles_of(graph).items()
    }


def _states(graph: Graph) -> dict[str, str]:
    """Those that the model names, and each input that is a layer's first state where an output is its last."""
    states = recorded_states(graph)
    for node in _layers(graph):
        op, attrs = plain_layer(**node.attrs)
        operands = named(node.inputs, node.attrs["given"])
        for name, last in zip(op.layer.cell(operands, attrs).states, node.outputs[1:], strict=True):
            first = flow.origin(operands[name]) if name in operands else None
            ends = [y for y in graph.outputs if first is not None and y.shape == first.shape and _holds(y, last)]
            if ends and any(x is first for x in graph.inputs):
                states.setdefault(first.name, ends[0].name)  # type: ignore[union-attr]
    return states


def _holds(y: Any, part: Any) -> bool:
    """Whether `y` is `part`, rearranged or joined to others."""
    y = flow.origin(y)
    is_joined = y.producer is not None and y.producer.op == "concat"
    return y is part or (is_joined and any(_holds(x, part) for x in y.producer.inputs))


def _outputs(program: Program, sample: Sample, states: Mapping[str, str], calls: int) -> Iterator[dict[str, Array]]:
    for _ in range(calls):
        results = program.run(sample)
        sample = sample | {taken: results[given] for taken, given in states.items()}
        yield results


def _errors(calls: list[tuple[dict[str, Array], dict[str, Array]]]) -> list[dict[str, Any]]:
    reports = []
    for name, first in calls[0][1].items():
        pairs = [(rounded[name], exact[name]) for rounded, exact in calls]
        if dtypes.is_inexact(first.dtype):
            size = differences.magnitude([exact for _, exact in pairs])
            reports.append({"name": name, "largest_error": differences.distance(pairs), "largest_magnitude": size})
        else:
            reports.append({"name": name, "differing_share": min(differences.distance(pairs), 1)})
    return reports
