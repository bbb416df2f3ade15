"""Judging each output of a written file on its own scale: it agrees, it is wrong, or the comparison shows nothing."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opforge.checking import differences, flow, randomness
from opforge.checking.samples import Case
from opforge.core import dtypes
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Trait
from opforge.core.types import Array

# A difference may be so many times what shaking the reference's weights brings about.
_NOISE_FACTOR = 4
# The share by which they are shaken: about eight roundings of float32.
_SHAKE = 1e-6
# A comparison shows something if the output varies by so many times the difference that it had to allow.
_LEAST_CONTRAST = 20
# A number that is rounded the other way moves a quantised activation by one step of its range, and now and then changes
# an integer result.
_QUANTISED_STEP = 1 / 128
_TIPPED_INTEGERS = 0.01
# Runtimes approximate these to a fixed number of decimals, however small the result.
_SQUASHING, _SQUASHING_ERROR = ("erf", "sigmoid", "tanh"), 5e-7

Outputs = dict[str, Array]


class Evidence(NamedTuple):
    """`cases` have the reference's outputs, and `results` the written file's for the same inputs.

    Each of `groups` holds cases of the same sizes. `shake` gives the outputs for `cases` of a reference whose weights
    are moved by this share, and `second_opinion` those of the source in another runtime.
    Either is empty if it cannot run.
    """

    cases: Sequence[Case]
    results: Sequence[Outputs]
    groups: Sequence[Sequence[Case]]
    shake: Callable[[float], Sequence[Outputs]]
    second_opinion: Callable[[], Sequence[Outputs]]


class Finding(NamedTuple):
    """The verdict on one output. `fault` says how it is wrong, and `doubt` why the comparison shows nothing.

    Each is text that follows the output's name. `largest` is the largest difference, or None where the numbers could
    not be compared.
    """

    output: str
    largest: float | None
    fault: str = ""
    doubt: str = ""


class Judge:
    def __init__(
        self, graph: Graph, tolerance: float | None = None, *, half_weights: bool = False, float32: bool = False
    ) -> None:
        self._graph, self._tolerance, self._half_weights, self._float32 = graph, tolerance, half_weights, float32
        self._live = flow.computed_from(graph, graph.inputs)
        self._quantised = flow.affected_by(graph, _quantises)
        self._rounded_to = {name: self._computed_in(name) for name in ("bfloat16", "float16")}

    def unresponsive(self, groups: Sequence[Sequence[Case]]) -> list[str]:
        """The outputs that are computed from the inputs' numbers, yet are the same for all of them."""
        return [x.name for x in self._graph.outputs if x in self._live and not _response(x, groups)]

    def findings(self, evidence: Evidence) -> list[Finding]:
        random = set().union(*[randomness.random_values(self._graph, case.inputs) for case in evidence.cases])
        return [_unseen(x, evidence) if x in random else self._compare(x, evidence) for x in self._graph.outputs]

    def _compare(self, value: Value, evidence: Evidence) -> Finding:
        name, expected = value.name, [case.outputs[value.name] for case in evidence.cases]
        pairs = [(result[name], want) for result, want in zip(evidence.results, expected, strict=True)]
        largest = max(differences.largest_gap(*pair) for pair in pairs)
        size, spread = differences.magnitude(expected), _response(value, evidence.groups)
        in_numbers = dtypes.is_inexact(value.dtype) or self._tolerance is not None
        found = largest if in_numbers else differences.distance(pairs)
        if self._tolerance is not None:
            allowed, cause = self._tolerance * max(size, 1), "--tolerance"
        else:
            allowed = differences.rounding_allowance(self._precision(value), size, spread) if in_numbers else 0
            cause = "rounding"
            # A long sum can lose more in the reference than shaking shows. Then other runtimes disagree with it too.
            if in_numbers and allowed < found <= spread / _LEAST_CONTRAST and _second_gap(name, evidence) <= allowed:
                return Finding(name, largest)
            if found > allowed and all(have.dtype == want.dtype for have, want in pairs):
                allowed = max(allowed, self._sensitivity(value, evidence, min(size, spread)))
        if found > allowed:
            words = next(filter(None, (differences.mismatch(*pair) for pair in pairs)), "")
            amount = f"is off by {found:.3g}" if in_numbers else f"differs in {found:.2%} of its entries"
            limit = f"{allowed:.3g}" if in_numbers else f"{allowed:.2%}"
            return Finding(name, largest, fault=words or f"{amount}, where {cause} allows {limit}")
        if value not in self._live:
            return Finding(name, largest)
        if not spread:
            return Finding(name, largest, doubt="does not respond to the inputs, so comparing it shows nothing")
        if self._tolerance is not None:
            is_blurred = dtypes.is_inexact(value.dtype) and allowed >= spread
        else:
            is_blurred = allowed * _LEAST_CONTRAST > spread
        if is_blurred:
            doubt = f"varies by {spread:.3g} with the inputs, and {cause} allows {allowed:.3g}, so a fault could hide"
            return Finding(name, largest, doubt=doubt if math.isfinite(allowed) else "changes with any rounding")
        return Finding(name, largest)

    def _sensitivity(self, value: Value, evidence: Evidence, scale: float) -> float:
        """The difference that rounding explains in this model, which may amplify it."""
        precision, name = self._precision(value), value.name
        is_half = precision in dtypes.HALF
        moved = evidence.shake(differences.resolution(precision) if is_half else _SHAKE)
        pairs = [(outputs[name], case.outputs[name]) for outputs, case in zip(moved, evidence.cases, strict=False)]
        noise, producer = _NOISE_FACTOR * differences.distance(pairs), flow.origin(value).producer
        if not dtypes.is_inexact(value.dtype):
            return max(noise, _TIPPED_INTEGERS if is_half or value in self._quantised else 0)
        step = _QUANTISED_STEP * scale if value in self._quantised else 0
        return max(noise, step, _SQUASHING_ERROR if producer is not None and producer.op in _SQUASHING else 0)

    def _precision(self, value: Value) -> str:
        """The coarsest dtype on the way to an output, whatever its own."""
        coarse = [name for name, values in self._rounded_to.items() if value in values]
        own = dtypes.name_of(value.dtype) if dtypes.is_inexact(value.dtype) else "float32"
        own = "float32" if self._float32 and own == "float64" else own
        return coarse[0] if coarse else "float16" if self._half_weights else own

    def _computed_in(self, dtype: str) -> set[Value]:
        return flow.affected_by(self._graph, lambda node: any(dtypes.name_of(x.dtype) == dtype for x in node.outputs))


def _second_gap(name: str, evidence: Evidence) -> float:
    others = evidence.second_opinion()
    pairs = [(result[name], other[name]) for result, other in zip(evidence.results, others, strict=False)]
    return differences.distance(pairs) if pairs else math.inf


def _quantises(node: Node) -> bool:
    return Trait.QUANTIZED in node.operator.traits and not node.op.startswith("dequantize")


def _response(value: Value, groups: Sequence[Sequence[Case]]) -> float:
    return differences.response([case.outputs[value.name] for case in group] for group in groups)


def _unseen(value: Value, evidence: Evidence) -> Finding:
    """An output that random numbers reach can be held only to its type."""
    for case, result in zip(evidence.cases, evidence.results, strict=True):
        have, want = result[value.name], case.outputs[value.name]
        if (have.dtype, have.ndim) != (want.dtype, want.ndim):
            return Finding(value.name, math.inf, fault=differences.mismatch(have, want))
    return Finding(value.name, None, doubt="depends on random numbers, which no two runs share")
