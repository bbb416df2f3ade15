"""From the ATen calls of a step to a cell or to the body of a loop, and the calls on constants that precede either."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from opforge.arrays.torch import internals
from opforge.compiler.loops import require_fusable
from opforge.compiler.staged.hoisting import BY_ROWS, Hoisted, hoist
from opforge.compiler.staged.program import is_unwieldy, program_for
from opforge.core import dims
from opforge.core.errors import OpforgeError, ShapeError
from opforge.core.graph import Graph
from opforge.core.tracing import Trace
from opforge.ops.loops import LoopBody
from opforge.torch.capture.purpose import Purpose
from opforge.torch.capture.step import AtenCall, Ref, Step
from opforge.torch.capture.translator import CellTranslator, Translator
from opforge.torch.capture.views import OUT_OF_PLACE
from opforge.transforms.prune import prune
from opforge.transforms.refusals import AS_A_STATE, DRAW_BEFORE, USE_WHERE, Unfusable, unknown_operator

# The rules of the factorisations raise these errors themselves.
_CHECKED_BY_RULES = ("_linalg_check_errors",)


class Translation(NamedTuple):
    """A step as either a `hoisted` cell or a `body`.

    The `weights` are the inputs of the cell's graph after the states, or else the body's constants. `step` keeps only
    the calls that compute them. Usually there are no such calls. Then `picks` says which of the step's leaves are the
    cell's own weights, or the body's constants.

    After the step's own sequences, a body takes a sequence of random keys for each of its `draws`. `sizes` are the
    step's `named_sizes`, and `numbers` are as in its `Purpose`.
    """

    hoisted: Hoisted | None
    body: LoopBody | None
    step: Step
    weights: tuple[Ref, ...]
    picks: tuple[int, ...] | None
    draws: int = 0
    sizes: tuple[tuple[str, tuple[int, int]], ...] = ()
    numbers: tuple[int, ...] = ()
    has_factorisations: bool = False
    has_halves: bool = False

    @property
    def is_unwieldy(self) -> bool:
        return self.hoisted is not None and is_unwieldy(self.hoisted.cell)

    @property
    def kernel_objection(self) -> str | None:
        """Why a cell is too large for a kernel, if it is."""
        program = self.hoisted and program_for(self.hoisted.cell)
        return program if isinstance(program, str) else None

    def sizes_from(self, shapes: Sequence[Sequence[Any]], found: Sequence[Any]) -> dict[str, Any]:
        """The named sizes, given the shapes of the inputs of one step. `found` starts with the leaves."""
        count = len(shapes)
        return {name: (shapes[k] if k < count else found[k - count].shape)[axis] for name, (k, axis) in self.sizes}

    def typed(self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, Any]) -> list[torch.Tensor]:
        """`inputs`, which end in the states, with each state that was a Python number given its shape and dtype."""
        found = list(inputs)
        for position in self.numbers:
            ref, place = self.step.states[position], position - len(self.step.states)
            found[place] = found[place].to(ref.dtype).expand(dims.substitute(ref.shape, sizes))
        return found

    def weights_from(self, found: Sequence[Any], x: torch.Tensor, sizes: Mapping[str, Any]) -> list[Any]:
        """Compute the weights. `found` holds the leaves, then the values of the symbols."""
        step, device = self.step, x.device
        values = dict(zip(step.leaves, found, strict=False))
        if not x.is_cpu:
            # The step may have moved a tensor there, or used a scalar that lies on the host.
            values = {ref: leaf.to(device) for ref, leaf in values.items()}
        values.update(step.literals)
        if step.numbers:
            symbols = dict(zip(step.symbols, found[len(step.leaves) :], strict=True))
            values |= {ref: evaluated(text, symbols) for ref, text in step.numbers}
        for call in step.calls:
            results = call.repeat(values.__getitem__, device, sizes)
            if call.name == "lift_fresh":
                results = [results[0].to(device)]
            values.update(zip(call.results, results, strict=True))
        for ref, _ in step.numbers:
            dtype = ref.dtype if self.body else torch.promote_types(x.dtype, torch.float32)
            values[ref] = torch.scalar_tensor(values[ref], dtype=dtype, device=device)
        return [values[ref] for ref in self.weights]


def evaluated(expression: str, symbols: Mapping[str, Any], functions: dict[str, Any] | None = None) -> Any:
    return eval(_compiled(expression), functions or internals.sympy_globals, symbols)


@functools.lru_cache(maxsize=1024)
def _compiled(expression: str) -> Any:
    """`expression` is safe to evaluate: PyTorch printed it, from symbols, numbers and its own functions."""
    return compile(expression, "<a number of a step>", "eval")


def check(step: Step) -> None:
    """Raise `Unfusable` for a call that varies between steps or has an effect, even if its result is unused."""
    for call in step.calls:
        if reason := _objection(call):
            raise reason.at(call.place)
    for ref, call in step.written().items():
        if ref in step.leaves:
            raise Unfusable("it changes one of its parameters or buffers", AS_A_STATE, call.place)


def _objection(call: AtenCall) -> Unfusable | None:
    tags = call.function.tags
    if call.is_draw and call.argument("generator") is not None:
        return Unfusable(f"it draws random numbers from a generator of its own ({call.name})", "use torch.manual_seed")
    if call.uses_batch_statistics:
        return Unfusable("it normalises by the statistics of the batch", BY_ROWS)
    # Only a mask gives indexing a shape that depends on data.
    is_gather = call.name in ("index", "one_hot") and all(ref.dtype.itemsize > 1 for ref in call.operands[1:])
    if torch.Tag.dynamic_output_shape in tags and not is_gather:
        return Unfusable(f"one of its shapes depends on the data ({call.name})", USE_WHERE)
    if call.is_in_place and (not call.name.endswith("_") or torch.Tag.inplace_view in tags):
        return Unfusable(f"it uses {call.name} to change a tensor", OUT_OF_PLACE)
    if call.function.namespace not in ("aten", "opforge", "prims"):
        return Unfusable(f"it uses {call.name}, which may do anything", "write it with PyTorch's own operators")
    return None


def suits_a_cell(step: Step) -> bool:
    """False where a cell would be slow: it unrolls over a row's matrix, and copies a row's constant for each step."""
    rows, varying = step.inputs[0].shape[0], step.varying()

    def is_matrix(ref: Ref) -> bool:
        return sum(size != 1 for size in ref.shape) > 2

    def grows(call: AtenCall) -> bool:
        """Whether it broadcasts two varying operands against each other, as an outer product does."""
        return len({ref.shape for ref in call.operands if ref in varying} - {call.results[0].shape}) > 1

    if step.draws or any(is_matrix(ref) and ref.shape[0] == rows and ref not in varying for ref in step.leaves):
        return False
    pointwise = [call for call in step.calls if torch.Tag.pointwise in call.function.tags and call.results]
    return not any(is_matrix(call.results[0]) and grows(call) for call in pointwise)


def translate(step: Step, purpose: Purpose, as_cell: bool) -> Translation:
    """The step as a cell or as a body. It must have passed `check`, and may still raise `Unfusable`."""
    try:
        translation = _as_cell(step) if as_cell else _as_body(step, purpose)
    except ShapeError as error:
        raise Unfusable(f"a size is unknown ({error})", "give the tensors of the step fixed sizes") from None
    except OpforgeError as error:
        raise unknown_operator(f"an operator in a way that is not translated ({error})") from None
    sizes = step.named_sizes([step.states[position] for position in purpose.numbers])
    return translation._replace(sizes=tuple(sizes.items()), numbers=purpose.numbers)


def _as_cell(step: Step) -> Translation:
    states = len(step.states)
    if step.draws:
        raise Unfusable("it draws random numbers", DRAW_BEFORE)
    if step.sequences > 1 or not states or len(step.outputs) > states + 1:
        raise Unfusable("it has no carry, or several tensors in x or y", "join those along their last axis")
    with Trace() as trace:
        translator = CellTranslator(step, trace)
        outputs = translator.outputs()
        graph = trace.finish([outputs[-1], *outputs[:states]])
    weights = tuple(translator.weights)
    kept, hoisted = _before_loop(step, translator, weights), hoist(graph, states)
    picked, dtype = [weights[position] for position in hoisted.picks or ()], step.inputs[0].dtype
    is_plain = hoisted.picks is not None and not kept.calls and dtype.itemsize > 2
    is_plain &= all(ref in step.leaves and ref.dtype == dtype for ref in picked)
    picks = tuple(map(step.leaves.index, picked)) if is_plain else None
    return Translation(hoisted, None, kept, weights, picks)


def _as_body(step: Step, purpose: Purpose) -> Translation:
    if purpose.has_rows and any(ref.shape[:1] != step.inputs[0].shape[:1] for ref in step.outputs):
        raise Unfusable("one of its results has no entry for each row of the batch", BY_ROWS)
    with Trace() as trace:
        translator = Translator(step, trace, (*step.states, *step.inputs[: step.sequences]))
        graph = prune(trace.finish(translator.outputs()), keep_checks=False)
    draws = len(step.draws)
    first = len(step.inputs) + draws
    used = {*[x for node in graph.nodes for x in node.inputs], *[value for value, _ in graph.sources.values()]}
    constants = {
        value: ref for value, ref in zip(graph.inputs[first:], translator.weights, strict=True) if value in used
    }
    graph = Graph([*graph.inputs[:first], *constants], graph.outputs, graph.nodes, (), graph.sources)
    body, weights = LoopBody(graph, len(step.states), step.sequences + draws), tuple(constants.values())
    kept = _before_loop(step, translator, weights)
    require_fusable(body)
    try:
        require_fusable(body, has_lengths=purpose.has_rows)
    except Unfusable:
        raise Unfusable("it works across the rows of the batch", BY_ROWS) from None
    is_plain = not kept.calls and all(ref in step.leaves for ref in weights)
    picks = tuple(map(step.leaves.index, weights)) if is_plain else None
    factorises = any("linalg" in call.name and "norm" not in call.name for call in step.calls)
    return Translation(
        None, body, kept, weights, picks, draws=draws, has_factorisations=factorises, has_halves=translator.has_halves
    )


def _before_loop(step: Step, translator: Translator, weights: Sequence[Ref]) -> Step:
    """The step with only the calls that PyTorch makes before the loop."""
    # A call without a result is a check, such as the one that follows a factorisation.
    checks = [call for call in step.calls if not call.results]
    for call in checks:
        if not translator.inside.isdisjoint(call.operands) and call.name not in _CHECKED_BY_RULES:
            raise Unfusable(f"it checks values that differ between steps ({call.name})", "check the output", call.place)
    return step.only_for(weights, [call for call in checks if translator.inside.isdisjoint(call.operands)])
