"""Capturing a step inside the caller's own trace, under `torch.compile`. Dynamo imports this when it gets there.

The step is followed there on examples. After a refusal the whole trace starts again, so that the examples leave no
effect, and this time the refusal is known beforehand.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.arrays.torch.internals import comptime
from opforge.torch.capture import proof
from opforge.torch.capture.lowering import example_of
from opforge.torch.capture.outcomes import Captured, Refusal
from opforge.torch.capture.proof import Proof, Prover
from opforge.torch.capture.purpose import Purpose
from opforge.torch.capture.translation import Translation
from opforge.transforms.refusals import Unfusable

# A graph can hold a number but neither a cell nor an exception, so it refers to these by position.
translations: list[Translation] = []
reasons: list[Unfusable | None] = []
# What Dynamo has as the example of a node that gives tensors, or that writes to one.
_TENSORS = (Tensor, tuple, list, type(None))


def capture(
    step: Callable[..., Any], examples: Callable[[], tuple[list[Tensor], list[Tensor]]], purpose: tuple[Any, ...]
) -> Any:
    """As for `proof.follow`. The outcome holds a position in `translations` or `reasons` in place of the item."""
    answer: list[Any] = []
    comptime(_recall)
    if answer:
        return Refusal(*answer)
    sequences, states = examples()
    comptime(_open)
    layout = proof.follow(step, sequences, states)
    comptime(_close)
    return Captured(answer[0], answer[1:], layout)


class _Prover(Prover):
    def __init__(self, output: Any, purpose: Purpose, sequences: int) -> None:
        super().__init__(output, purpose, sequences, internals.in_any_autocast())
        self.number, self.earlier = vars(output)["opforge_loops"], vars(output).pop("opforge_earlier")


def _refusals() -> dict[int, Refusal]:
    """The refusals from earlier attempts to trace this frame, by the position of their loop in it."""
    found: dict[int, Refusal] = vars(internals.CompileContext.get()).setdefault("opforge_refusals", {})
    return found


def _recall(context: Any) -> None:
    output = internals.translator_of(context).output
    number = vars(output)["opforge_loops"] = vars(output).get("opforge_loops", -1) + 1
    if (refusal := _refusals().get(number)) is not None:
        reasons.append(refusal.reason)
        _answer(context, map(internals.ConstantVariable.create, (len(reasons) - 1, *refusal[1:])))
    else:
        vars(output)["opforge_earlier"] = set(output.graph.nodes)


def _open(context: Any) -> None:
    purpose, sequences = (
        Purpose(*internals.local_variable(context, "purpose").as_python_constant()),
        internals.local_variable(context, "sequences"),
    )
    proof.provers(context).append(_Prover(internals.translator_of(context).output, purpose, len(sequences.items)))


def _close(context: Any) -> None:
    translator, prover = internals.translator_of(context), proof.provers(context).pop()
    assert isinstance(prover, _Prover) and prover.outcome is not None
    if not isinstance(found := prover.outcome, Proof):
        _refusals()[prover.number] = found
        translator.speculation_log.clear()
        raise internals.RestartAnalysis(restart_reason="a step of opforge's is not fused")
    translations.append(found.translation)
    output = translator.output
    if output.is_root_tracer() and not found.assigns:
        examples = [node for node in output.graph.nodes if node not in prover.earlier and node.op.startswith("call_")]
        output.add_graph_finalizer(functools.partial(_erase, examples))
    symbols = [_holder_of(symbol, output) for symbol in found.symbols]
    proxies = [torch.fx.Proxy(node, output.current_tracer) for node in found.leaves]
    listed = internals.wrap_fx_proxy(
        translator, output.create_proxy("call_function", _listed, (*proxies, *symbols), {})
    )
    _answer(context, [internals.ConstantVariable.create(len(translations) - 1), *listed.items])


def _erase(nodes: list[torch.fx.Node], module: torch.fx.GraphModule) -> None:
    """An exported program would otherwise compute the examples on every call."""
    for node in reversed(nodes):
        if (
            not node.users
            and node.graph is module.graph
            and not internals.is_erased(node)
            and isinstance(example_of(node), _TENSORS)
        ):
            module.graph.erase_node(node)
    module.recompile()


def _holder_of(symbol: Any, output: Any) -> Any:
    """A proxy for the value of a symbol. Dynamo has a node for each number that it treats as data."""
    tracer = output.current_tracer
    while True:
        for node in tracer.graph.nodes:
            example = example_of(node)
            if isinstance(example, torch.SymInt | torch.SymFloat) and example.node.expr == symbol:
                return torch.fx.Proxy(node, tracer)
        tracer = tracer.parent


def _listed(*values: Any) -> tuple[Any, ...]:
    return values


def _answer(context: Any, variables: Any) -> None:
    internals.local_variable(context, "answer").items.extend(variables)
