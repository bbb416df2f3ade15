"""From the nodes that Dynamo made for a step to the ATen calls behind them.

The nodes run again on fake tensors, under a mode that sees what reaches the dispatcher. None of the step's own Python
runs. `make_fx` would do the same, but it replaces `torch.nn.Module.__call__` for every thread while it works.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Node

from opforge.arrays.torch import internals, modes
from opforge.torch.capture import selecting
from opforge.torch.capture.naming import SYMBOLIC, Freedom, Names
from opforge.torch.capture.step import AUTOGRAD_FUNCTION, AtenCall, Backward, Ref, Step
from opforge.transforms.refusals import AS_A_FUNCTION, USE_WHERE, Unfusable, unknown_operator, users_place

_CPU = torch.device("cpu")
_RESHAPING = ("squeeze_", "t_", "transpose_", "unsqueeze_")
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)


@contextlib.contextmanager
def autocast_to_float32(device_type: str, enabled: bool) -> Iterator[None]:
    """Autocast to float32, in place of the caller's. It widens a half-precision tensor where that meets a weight."""
    before = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    try:
        torch.set_autocast_enabled(device_type, enabled)
        torch.set_autocast_dtype(device_type, torch.float32)
        yield
    finally:
        torch.set_autocast_enabled(device_type, before[0])
        torch.set_autocast_dtype(device_type, before[1])


class Lowered(NamedTuple):
    """A step as ATen calls. `leaves` and `symbols` are Dynamo's nodes and symbols for those of the step.

    `obstacle` is a reason to refuse the step that its calls do not show. The step has each symbolic number in `fixed`
    as its present value, so a proof must `guard` those.
    """

    step: Step
    leaves: tuple[Node, ...]
    symbols: tuple[Any, ...]
    obstacle: Unfusable | None
    fixed: tuple[Any, ...]
    # For each of the step's numbers, in Dynamo's symbols.
    expressions: Mapping[Ref, Any]

    def guard(self) -> None:
        for number in self.fixed:
            number.node.pytype(number)


class Lowering:
    """The calls of one step, with sizes as Dynamo has them. `output` is the graph that Dynamo is filling."""

    def __init__(
        self,
        output: Any,
        inputs: Sequence[Node],
        nodes: Sequence[Node],
        outputs: Sequence[Node],
        sequences: int,
        widens: bool,
    ) -> None:
        self._shape_env, self._is_training = output.shape_env, torch.is_grad_enabled()
        self._sequences, self._modules = sequences, output.nn_modules
        self._values: dict[Node, Any] = {}
        self._leaves: list[Node] = []
        self._obstacle: Unfusable | None = None
        self._log, self._moving = _Log(), set[Any]()
        with modes.unwatched(), output.fake_mode, internals.python_dispatcher(), autocast_to_float32("cpu", widens):
            self._inputs = [_stand_in(example_of(node), True) for node in inputs]
            self._values |= zip(inputs, self._inputs, strict=True)
            for node in nodes:
                self._take(node)
            self._outputs = list(map(self._value, outputs))
            if not torch.is_grad_enabled():
                self._note(Unfusable("it switches gradients off", "use torch.no_grad() as a context"), nodes[-1])

    def finish(self, numbers: Sequence[int], freedom: Freedom = Freedom()) -> Lowered:  # noqa: B008
        """The step with named sizes. The states at the positions in `numbers` take their sizes from other tensors."""
        given = [x for position, x in enumerate(self._inputs) if position - self._sequences not in numbers]
        tensors = [self._values[node] for node in self._leaves]
        fixed: Mapping[Any, Any] = {}
        while True:
            names = Names(self._shape_env, [*given, *tensors], self._log.aliases, freedom, fixed, self._moving)
            inputs, leaves = names.describe(self._inputs), names.describe(tensors)
            calls, outputs = tuple(map(names.call, self._log.calls)), names.describe(self._outputs)
            # Repeat until nothing more is fixed: a size that had to be fixed may already have been given a name.
            if len(names.fixed) == len(fixed):
                break
            fixed = names.fixed
        literals = tuple([(names.describe(data), data) for data in self._log.literals])
        symbols = tuple(sorted({symbol for value in names.numbers for symbol in value.free_symbols}, key=str))
        texts = tuple([(ref, internals.PythonPrinter().doprint(value)) for value, ref in names.numbers.items()])
        step = Step(inputs, leaves, literals, texts, tuple(map(str, symbols)), calls, outputs, self._sequences)
        expressions = {ref: value for value, ref in names.numbers.items()}
        return Lowered(step, tuple(self._leaves), symbols, self._obstacle, tuple(fixed.values()), expressions)

    def follow_counter(self, counter: Any, floats: set[Any]) -> None:
        """Guard that each index which moves with these symbols lies inside its axis, and count it from the start."""
        moving = self._moving = {counter, *floats}

        def inside(index: Any, size: Any, is_end: bool = False) -> Any:
            index = index + size if index < 0 else index
            if is_end and index > size:
                return size
            if index < 0 or index > size - (not is_end):
                self._obstacle = self._obstacle or Unfusable("an index is outside its axis", "shorten the loop")
            return index

        for position, call in enumerate(self._log.calls):
            ends = [x for x in call.arguments[2:4] if isinstance(x, torch.SymInt) and moving & x.node.expr.free_symbols]
            if call.name in ("select", "slice") and ends:
                x, axis, start, *others = call.arguments
                start = inside(
                    start or 0 if isinstance(start, int | None) else start, x.shape[axis], call.name == "slice"
                )
                self._log.calls[position] = call._replace(arguments=(x, axis, start, *others))
                if call.name == "slice":
                    # The piece has the same size at every step.
                    int(inside(others[0], x.shape[axis], True) - start)

    def _value(self, node: Node) -> Any:
        if node not in self._values:
            example = example_of(node)
            if isinstance(example, Tensor):
                self._leaves.append(node)
                if type(example).__name__ != "FakeTensor" or example.layout != torch.strided:
                    self._note(Unfusable("it reads a tensor of a special kind", "give it plain, dense tensors"), node)
            self._values[node] = _stand_ins(example)
        return self._values[node]

    def _take(self, node: Node) -> None:
        example, name = example_of(node), getattr(node.target, "__name__", str(node.target))
        if isinstance(example, SYMBOLIC):
            if internals.has_free_unbacked_symbols(example):
                self._note(Unfusable("it reads a number out of a tensor", "keep the number in a tensor"), node)
            self._values[node] = example
            return
        if node.op == "get_attr":
            return
        arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), self._value)
        self._values[node] = None
        # PyTorch 2.11 makes an autograd function of a hook.
        is_hook = "register_hook" in (node.meta.get("stack_trace") or "")
        if name == internals.SET_GRAD_ENABLED:
            # Without a gradient around the loop, the step's own switches make no difference.
            torch.set_grad_enabled(bool(arguments[0]) or not self._is_training)
        elif name in (internals.ENTER_AUTOCAST, internals.EXIT_AUTOCAST):
            if name == internals.ENTER_AUTOCAST and (*arguments, True)[2]:
                self._note(Unfusable("it switches autocast on", "switch it on around the layer"), node)
        elif name == "autograd_function_apply" and not is_hook:
            self._values[node] = self._apply_function(node, arguments[2:], keywords)
        elif isinstance(node.target, internals.HigherOrderOperator) or "hook" in name:
            self._note(_opaque("hook" if is_hook else name), node)
            self._values[node] = _stand_ins(example)
        else:
            self._run(node, name, *torch.fx.node.map_aggregate((arguments, keywords), _on_cpu))

    def _apply_function(self, node: Node, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """Dynamo has made a graph of each pass. The forward one also returns what the backward one reads."""
        forward, backward = (self._modules[cast(Node, graph).target].graph for graph in node.args[:2])
        if options.get("dirty_idx"):
            self._note(Unfusable("its autograd function changes an input", "return a new tensor from it"), node)
        with torch.no_grad():
            found, saved = self._inline(forward, inputs)
        outputs = [found] if isinstance(found, Tensor) else list(found)
        flowing = [
            position
            for position, y in enumerate(outputs)
            if isinstance(y, Tensor) and y.is_floating_point() and position not in options["non_differentiable_idx"]
        ]
        cotangents = {position: _stand_in(outputs[position], True) for position in flowing}
        calls, self._log.calls = self._log.calls, []
        with torch.enable_grad():
            with self._log:
                given = [
                    cotangents[k] if k in cotangents else torch.zeros_like(y) if isinstance(y, Tensor) else None
                    for k, y in enumerate(outputs)
                ]
            pairs = zip(inputs, self._inline(backward, [*given, *saved]), strict=True)
            wanted = [(x, g) for x, g in pairs if g is not None and x.is_floating_point()]
            with self._log:
                gradients = tuple([g.sum_to_size(x.shape).to(x.dtype) for x, g in wanted])
        rule = Backward(cast(Any, tuple(cotangents.values())), tuple(self._log.calls), cast(Any, gradients))
        self._log.calls = calls
        if torch.is_grad_enabled() and flowing and wanted:
            arguments = [outputs[position] for position in flowing], [x for x, _ in wanted]
            for position in flowing:
                outputs[position] = _stand_in(outputs[position], True)
            results = cast(Any, tuple([outputs[position] for position in flowing]))
            calls.append(AtenCall(AUTOGRAD_FUNCTION, arguments, (), results, True, None, place_of_node(node), rule))
        return outputs[0] if isinstance(found, Tensor) else outputs

    def _inline(self, graph: torch.fx.Graph, inputs: Sequence[Any]) -> Any:
        self._values |= zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
        for node in graph.nodes:
            if node.op not in ("placeholder", "output") and node.target is not internals.set_grad_enabled:
                self._take(node)
        return torch.fx.node.map_arg(graph.output_node().args[0], self._value)

    def _run(self, node: Node, name: str, arguments: Any, keywords: Any) -> None:
        operands = _tensors((arguments, keywords))
        before = [tensor.requires_grad for tensor in operands]
        self._log.origin, self._log.place = node.target, place_of_node(node)
        if node.target is torch.nn.functional.one_hot:
            # On fake tensors it is a comparison, which has lost the check of the indices.
            result = self._values[node] = torch.nn.functional.one_hot(*arguments, **keywords)
            self._log.add(torch.ops.aten.one_hot.default, (operands[0], result.shape[-1]), {}, result)
            return
        if node.target in selecting.FUNCTIONS:
            keywords = {"select": self._log.select}
        with self._log:
            if node.op == "call_method":
                moves = name in ("cpu", "cuda")
                self._values[node] = arguments[0] if moves else getattr(arguments[0], name)(*arguments[1:], **keywords)
            else:
                self._values[node] = node.target(*arguments, **keywords)  # type: ignore[operator]
        # `detach_` and `requires_grad_` never reach the dispatcher.
        if any(had and not tensor.requires_grad for had, tensor in zip(before, operands, strict=True)):
            self._note(Unfusable(f"it uses {name}", "use detach, which returns a new tensor"), node)

    def _note(self, obstacle: Unfusable, node: Node) -> None:
        self._obstacle = self._obstacle or obstacle.at(place_of_node(node))


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def place_of_node(node: Node) -> str:
    return users_place([(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")])


def _opaque(name: str) -> Unfusable:
    if "hook" in name:
        return Unfusable("it registers a hook on a tensor", AS_A_FUNCTION)
    return Unfusable(f"it uses {name}", USE_WHERE) if name == "cond" else unknown_operator(name)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in internals.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _stand_in(example: Tensor, is_input: bool = False) -> Tensor:
    """A fake tensor like `example`. It is on the CPU, so that no device's own operators are chosen.

    It is a copy, since autograd refuses writes to a leaf. An input wants a gradient, so that inference and training
    give the same calls.
    """
    wants_gradient = example.requires_grad or (is_input and example.is_floating_point())
    return torch.empty_strided(
        example.shape, example.stride(), dtype=example.dtype, device=_CPU, requires_grad=wants_gradient
    ).clone()


def _stand_ins(tree: Any) -> Any:
    return internals.tree_map_only(Tensor, _stand_in, tree)


def _on_cpu(item: Any) -> Any:
    is_device = isinstance(item, torch.device) or (isinstance(item, str) and re.fullmatch(r"cuda(:\d+)?", item))
    return _CPU if is_device else item


class _Log(internals.DispatchMode):  # type: ignore[misc]
    """Each call that reaches the dispatcher, with its fake tensors in place of references."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[AtenCall] = []
        self.literals: list[Tensor] = []
        # For the `id` of an alias: the alias, which must stay alive, and the tensor that it stands for.
        self.aliases: dict[int, tuple[Tensor, Tensor]] = {}
        self.origin: Any = None
        self.place = ""

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function.overloadpacket.__name__ in _RESHAPING and (maker := self._maker_of(arguments[0])) is not None:
            return self._reshape_in_place(function, maker, *arguments)
        result = function(*arguments, **(keywords or {}))
        is_detach = function is torch.ops.aten.detach.default
        if is_detach and not arguments[0].requires_grad and not re.search("detach|data", str(self.origin)):
            # Factories, and autograd as it saves them, detach new results under a mode. That stops no gradient.
            self.aliases[id(result)] = result, arguments[0]
        elif _tensors(result) or (result is None and function.namespace != "profiler"):
            if function is torch.ops.aten.lift_fresh.default and type(arguments[0]) is Tensor:
                self.literals.append(arguments[0])
            self.add(function, arguments, keywords or {}, result)
        return result

    def add(self, function: Any, arguments: Any, keywords: Mapping[str, Any], result: Any) -> None:
        named, results = tuple(keywords.items()), cast(Any, tuple(_tensors(result)))
        self.calls.append(
            AtenCall(function, arguments, named, results, torch.is_grad_enabled(), self.origin, self.place)
        )

    def select(self, x: Tensor, axis: int, position: Tensor) -> Tensor:
        result = x.select(axis, position if isinstance(position, torch.SymInt) else 0)
        self.calls[-1] = self.calls[-1]._replace(arguments=(x, axis, position))
        return result

    def _maker_of(self, x: Tensor) -> AtenCall | None:
        """The last call, if it has just made `x`, so that no other call knows its old shape."""
        last: Any = self.calls[-1] if self.calls else None
        return last if last and not last.is_in_place and len(last.results) == 1 and last.results[0] is x else None

    def _reshape_in_place(self, function: Any, maker: AtenCall, x: Tensor, *arguments: Any) -> Tensor:
        """Note an in-place reshape, which a product with a vector makes, as a view of a tensor with the old shape."""
        before: Any = x.detach()
        self.calls[-1] = maker._replace(results=(before,))
        view = getattr(
            getattr(torch.ops.aten, function.overloadpacket.__name__[:-1]), internals.overload_name(function)
        )
        self.add(view, (before, *arguments), {}, function(x, *arguments))
        return x
