"""Proving for how long the steps of a `for` statement are alike.

Dynamo follows one step, with a symbol for its number and fresh tensors in the places of the loop's states. Say the step
changes only those places, and leaves values of the same kind there. Then the next step meets all that this one met, but
for its number. Whatever the step asked of its number is among Dynamo's guards, and those say where the proof ends.
"""

import dis
import functools
import math
from collections.abc import Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.arrays.torch.internals import comptime
from opforge.torch.capture.lowering import Lowered, Lowering, example_of
from opforge.torch.capture.missing_guards import add_missing_guards, users_code
from opforge.torch.capture.outcomes import ASKS_FOR_GRADIENTS, BY_NUMBER, TWO_NAMES, Refusal
from opforge.torch.capture.proof import Proof, Prover, check_effects, has_type_of, provers, translated
from opforge.torch.capture.rolled import Rolled, Source
from opforge.torch.capture.rolling import Ends, Rolling
from opforge.torch.capture.translation import Translation
from opforge.transforms.refusals import Unfusable

# A step that reads one of these attributes could be misled: in the trace, every float state wants a gradient.
_OF_AUTOGRAD = {"grad_fn", "is_leaf", "requires_grad"}
_TOO_LONG = Unfusable("one step makes thousands of calls", "move its long inner loop to a function, and fuse that")
_MOST_NODES = 3000


def follow(flat: Any, given: list[Tensor]) -> None:
    """Code for Dynamo to trace. `flat` is a `loops.flattening.Flat`."""
    inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in given]
    values, leaves = flat.values(inputs[1:])  # noqa: RUF059
    counter = flat.scope._opforge_position  # noqa: F841
    comptime(_begin)
    placed = flat.place(values)
    comptime(_placed)
    flat.run()
    taken = flat.taken(placed)
    flat.restore(placed)
    layouts = tuple([(each.layout, each.items, each.kept) for each in taken])  # noqa: F841
    states, added = [each.state for each in taken], [each.added for each in taken]  # noqa: F841
    comptime(_end)


def read_only(x: Tensor) -> Tensor:
    comptime(_note_read_only)
    return x


def refuse(cause: str, remedy: str) -> None:
    comptime(_refuse)


def _prover(context: Any) -> Any:
    return provers(context)[-1]


def _begin(context: Any) -> None:
    _prover(context).begin(internals.local_variable(context, "inputs").items)


def _placed(context: Any) -> None:
    _prover(context).placed()


def _end(context: Any) -> None:
    lists = (
        [[x.realize() for x in own.items] for own in internals.local_variable(context, name).items]
        for name in ("leaves", "states", "added")
    )
    _prover(context).judge(
        internals.local_variable(context, "counter").realize(),
        internals.local_variable(context, "layouts").as_python_constant(),
        *lists,
    )


def _note_read_only(context: Any) -> None:
    _prover(context).read_only.append(internals.local_variable(context, "x").as_proxy().node)


def _refuse(context: Any) -> None:
    cause, remedy = (internals.local_variable(context, name).as_python_constant() for name in ("cause", "remedy"))
    _prover(context).refuse(Unfusable(cause, remedy))


class WrittenProver(Prover):
    """Judges the step of a `for` statement. `flat` is the real object whose methods the trace follows."""

    flat: Any
    counter: Any

    def begin(self, inputs: Sequence[Any]) -> None:
        super().begin(inputs)
        self.read_only: list[Any] = []
        self.effects.is_placing, create_node, first = True, self.output.graph.create_node, len(self.output.graph.nodes)

        def counted(*arguments: Any, **keywords: Any) -> Any:
            if len(self.output.graph.nodes) > first + _MOST_NODES:
                self.refuse(_TOO_LONG)
            return create_node(*arguments, **keywords)

        self.output.graph.create_node = counted

    def placed(self) -> None:
        self.effects.end_placing()
        self._unseen = [own for own in self.flat.originals() if own not in self.output.side_effects]

    def refuse(self, reason: Unfusable, settles: bool = False) -> None:
        # The trace holds the loop's variables as attributes, but to the user they are variables.
        own = Unfusable(reason.cause.replace("its attribute ", ""), reason.remedy, reason.place)
        self.outcome = Refusal(own if reason.cause else None, False, False, self.has_seen_effects, settles)
        raise reason

    def judge(self, counter: Any, layouts: Any, before: Any, after: Any, added: Any) -> None:
        self._watch.close()
        self.effects.check_places()
        self.counter = (
            internals.expression_of(counter.sym_num) if isinstance(counter, internals.SymNodeVariable) else None
        )
        self._outputs: list[Any] = []
        self._floats: dict[Any, tuple[Any, Any]] = {}
        self._results: list[Any] = []
        ends = self._ends(layouts, before, after, added)
        nodes = [node for node in self.output.graph.nodes if node not in self._before and node.op != "placeholder"]
        lowering = Lowering(self.output, self._inputs, nodes, [*self._outputs, *self.read_only], 1, self._widens)
        lowering.follow_counter(self.counter, set(self._floats))
        free = lowering.finish(())
        try:
            self._check(free, ends)
            lowered, translation, rolled = self._translated(lowering, free, ends)
        except Unfusable as reason:
            self._check_not_pinned()
            self.refuse(reason, settles=bool(self.effects))
        lowered.guard()
        self._check_not_pinned()
        self.outcome = self._proof(lowered, translation, rolled._replace(layouts=layouts))
        add_missing_guards(self.output)

    def _ends(self, layouts: Any, before: Any, after: Any, added: Any) -> Ends:
        carried, collected, layout = {}, set(), self.flat.layout
        for place, old, (new, items, _), *leaves in zip(
            layout.places, layout.trees, layouts, before, after, added, strict=True
        ):
            if place.is_float and len(leaves[1]) == 1 and self._note_float(leaves[0][0], leaves[1][0]):
                continue
            pairs = [] if place.is_result else list(zip(*leaves[:2], strict=False))
            if not (self.flat.can_build(new, items) and (place.is_result or new == old) and all(map(_is_alike, pairs))):
                cause = f"{place.name} changes its type, shape or Python value from step to step"
                self.refuse(Unfusable(cause, "keep it in a tensor of one shape"), settles=True)
            for position, variable in enumerate(leaves[1]):
                if pairs and variable.is_tensor():
                    carried[self._inputs.index(pairs[position][0].as_proxy().node)] = len(self._outputs)
                self._add_result(variable, Source.NUMBER)
            for variable in leaves[2]:
                collected |= {len(self._outputs)} if variable.is_tensor() else set()
                self._add_result(variable, Source.NUMBERS)
        return Ends(carried, frozenset(collected), len(self._outputs))

    def _note_float(self, old: Any, new: Any) -> bool:
        """Note a Python float to which each step adds one constant, or which it multiplies by one. False otherwise."""
        if not all(isinstance(variable, internals.SymNodeVariable) for variable in (old, new)):
            return False
        symbol, following = old.sym_num.node.expr, new.sym_num.node.expr
        for change in (
            (sympy.S.One, sympy.expand(following - symbol)),
            (sympy.expand(following / symbol), sympy.S.Zero),
        ):
            if symbol.is_Symbol and sympy.Tuple(*change).free_symbols.isdisjoint({symbol, self.counter}):
                self._floats[symbol] = change
                self._add_result(new, Source.NUMBER)
                return True
        return False

    def _add_result(self, variable: Any, source: Source) -> None:
        if variable.is_tensor():
            self._outputs.append(variable.as_proxy().node)
            self._results.append(None)
        elif isinstance(variable, internals.SymNodeVariable):
            self._results.append((source, variable.sym_num.node.expr))
        else:
            self._results.append((Source.CONSTANT, variable.as_python_constant()))

    def _asks_for_gradients(self) -> bool:
        instructions = (own for code in users_code(self.output) for own in dis.get_instructions(code))
        return torch.is_grad_enabled() and any(
            own.opname == "LOAD_ATTR" and own.argval in _OF_AUTOGRAD for own in instructions
        )

    def _check(self, lowered: Lowered, ends: Ends) -> None:
        check_effects(self.effects, lowered, self.output, self.is_autocasting)
        for store in self.effects.stores:
            if store.value.is_tensor():
                raise store.reason
        if any(own in self.output.side_effects for own in self._unseen):
            raise TWO_NAMES.at("")
        states = [example_of(self._outputs[position]) for position in ends.carried.values()]
        if self._asks_for_gradients() and not all(x.requires_grad for x in states if x.is_floating_point()):
            raise ASKS_FOR_GRADIENTS.at("")
        for ref, node in zip(lowered.step.leaves, lowered.leaves, strict=True):
            # Dynamo leaves out the backward pass of an autograd function whose inputs need no gradient yet.
            if (
                (call := lowered.step.written().get(ref))
                and torch.is_grad_enabled()
                and example_of(node).is_floating_point()
            ):
                raise Unfusable(
                    "it changes a parameter, or a tensor that another function holds",
                    "pass that tensor as a variable",
                    call.place,
                )

    def _translated(self, lowering: Lowering, free: Lowered, ends: Ends) -> tuple[Lowered, Translation, Rolled]:
        found: dict[int, Rolled] = {}

        def translate(lowered: Lowered, as_cell: bool) -> Translation:
            rolling = Rolling(
                lowered.step, ends, lowered.expressions, self.counter, set(self._floats), self.flat.layout.period
            )
            translation, found[id(lowered)] = rolling.finish(self.purpose, as_cell)
            return translation

        lowered, translation = translated(functools.partial(lowering.finish, ()), translate, free, self.purpose)
        return lowered, translation, found[id(lowered)]

    def _check_not_pinned(self) -> None:
        equations = [guard.expr for guard in self.output.shape_env.guards if isinstance(guard.expr, sympy.Eq)]
        if self.counter is None or any(sympy.expand(own.lhs - own.rhs).coeff(self.counter) for own in equations):
            self.refuse(BY_NUMBER, settles=True)

    def _proof(self, lowered: Lowered, translation: Translation, rolled: Rolled) -> Proof:
        shape_env, printed = self.output.shape_env, internals.PythonPrinter().doprint
        limits, conditions = _limits(shape_env, self.counter)
        conditions += [guard.expr for guard in shape_env.guards if not guard.expr.free_symbols.isdisjoint(self._floats)]
        changes = [part for change in self._floats.values() for part in change]
        if any(not part.free_symbols.isdisjoint(self._floats) for part in changes):
            self.refuse(Unfusable("its Python floats depend on one another", "keep them in tensors"))
        numbers = [result[1] for result in self._results if result and result[0] is not Source.CONSTANT]
        free = {
            symbol
            for value in (*limits, *conditions, *numbers, *changes, *self._floats)
            for symbol in value.free_symbols
        }
        symbols = tuple(sorted({*lowered.symbols, *free, self.counter}, key=str))
        tensors = iter(rolled.results)
        results = [
            next(tensors) if x is None else x if x[0] is Source.CONSTANT else (x[0], printed(x[1]))
            for x in self._results
        ]
        moduli = [x.args[1] for value in conditions for x in value.atoms(sympy.Function) if "Mod" in type(x).__name__]

        def with_symbols(own: Translation) -> Translation:
            return own._replace(step=own.step._replace(symbols=tuple(map(str, symbols))))

        rolled = rolled._replace(
            before_loop=with_symbols(rolled.before_loop),
            results=tuple(results),
            runs_first=rolled.runs_first or bool(self.effects.stores),
            asks_for_gradients=self._asks_for_gradients(),
            counter=str(self.counter),
            floats=tuple([(str(symbol), printed(a), printed(b)) for symbol, (a, b) in self._floats.items()]),
            limits=tuple(map(printed, limits)),
            conditions=tuple(map(printed, conditions)),
            period=math.lcm(*[int(shape_env.size_hint(modulus)) for modulus in moduli]),
        )
        return Proof(with_symbols(translation), lowered.leaves, symbols, rolled, False)


def _is_alike(pair: tuple[Any, Any]) -> bool:
    old, new = pair
    if old.is_tensor():
        return has_type_of(new, old.as_proxy().node)
    return bool(new.is_python_constant() and repr(new.as_python_constant()) == repr(old.as_python_constant()))


def _limits(shape_env: Any, counter: Any) -> tuple[list[Any], list[Any]]:
    """The largest values that the guards allow the counter, and the guards that give no such value.

    All of them hold for the first step, since Dynamo checks that itself.
    """
    hints = {symbol: shape_env.size_hint(symbol) for symbol in shape_env.var_to_sources}
    guards = [guard.expr for guard in shape_env.guards if counter in guard.expr.free_symbols]
    limits, conditions, upper = [], [], shape_env.var_to_range[counter].upper
    while guards:
        guard = sympy.to_nnf(guard, simplify=False) if isinstance(guard := guards.pop(), sympy.Not) else guard
        if isinstance(guard, sympy.And | sympy.Or):
            holding = [part for part in guard.args if part.xreplace(hints)]
            guards += holding if isinstance(guard, sympy.And) else holding[:1]
            continue
        gap = sympy.expand(guard.rhs - guard.lhs) if isinstance(guard, sympy.Rel) else sympy.S.Half
        slope, rest = gap.coeff(counter), gap.subs(counter, 0)
        if not (gap.is_integer and slope.is_Integer and gap == slope * counter + rest and guard.rel_op != "=="):
            conditions += [guard] if counter in guard.free_symbols else []
            continue
        if guard.rel_op == "!=":
            # The proof is kept for the side that the traced step is on.
            side = guard.lhs < guard.rhs if gap.xreplace(hints) > 0 else guard.lhs > guard.rhs
            shape_env.evaluate_expr(side)
            guards += [side] if isinstance(side, sympy.Rel) else []
            continue
        sign = 1 if guard.rel_op in ("<", "<=") else -1
        if sign * slope < 0:
            room = sign * rest - int(guard.rel_op in ("<", ">"))
            limits.append(room if abs(slope) == 1 else internals.FloorDiv(room, abs(slope)))
    return list(dict.fromkeys(limits + ([upper] if upper.is_Integer else []))), list(dict.fromkeys(conditions))
