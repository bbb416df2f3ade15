"""From the nodes that Dynamo made for a step to the ATen calls behind them.

The nodes run again on fake tensors, under a mode that sees what reaches the dispatcher. None of the step's own Python
runs. `make_fx` would do the same, but it replaces `torch.nn.Module.__call__` for every thread while it works.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Node

from opforge.arrays.torch import internals, modes
from opforge.core import dims
from opforge.ops.recurrent.custom import ROWS
from opforge.torch.capture.step import Call, Ref, Step
from opforge.transforms.refusals import USE_WHERE, WITH_DETACH, Unfusable, unknown_operator, users_place

_CPU = torch.device("cpu")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZE_ARGUMENT = re.compile(r"SymInt\S* (\w+)")
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)


class Lowered(NamedTuple):
    """`leaves` and `symbols` say where those of the step come from. `obstacle` is what the calls do not show."""

    step: Step
    leaves: tuple[Node, ...]
    symbols: tuple[Any, ...]
    obstacle: Unfusable | None


class Lowering:
    """The calls of one step, with sizes as Dynamo has them. `finish` fixes all but the number of rows."""

    def __init__(self, fake_mode: Any, inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._shape_env, self._is_training = fake_mode.shape_env, torch.is_grad_enabled()
        self._values: dict[Node, Any] = {}
        self._leaves: list[Node] = []
        self._obstacle: Unfusable | None = None
        self._log = _Log()
        with modes.unwatched(), fake_mode, internals.python_dispatcher():
            self._inputs = [_stand_in(example_of(node), True) for node in inputs]
            self._values |= zip(inputs, self._inputs, strict=True)
            for node in nodes:
                self._take(node)
            self._outputs = list(map(self._value, outputs))
            if not torch.is_grad_enabled():
                self._note(Unfusable("it switches gradients off", "use torch.no_grad() as a context"), nodes[-1])

    def finish(self, fixes_numbers: bool = False) -> Lowered:
        while True:
            rows = _expression(self._inputs[0].shape[0])
            names = _Names(rows, self._log.aliases, fixes_numbers)
            inputs = tuple(map(names.describe, self._inputs))
            leaves = tuple([names.describe(self._values[node]) for node in self._leaves])
            calls = tuple(map(names.call, self._log.calls))
            outputs = tuple(map(names.describe, self._outputs))
            # Fixing another size may have fixed the rows too.
            if rows == _expression(self._inputs[0].shape[0]):
                break
        literals = tuple([(names.describe(data), data) for data in self._log.literals])
        symbols = tuple(sorted({symbol for value in names.numbers for symbol in value.free_symbols}, key=str))
        numbers = tuple([(ref, internals.PythonPrinter().doprint(value)) for value, ref in names.numbers.items()])
        step = Step(inputs, leaves, literals, numbers, tuple(map(str, symbols)), calls, outputs)
        return Lowered(step, tuple(self._leaves), symbols, self._obstacle)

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
        if isinstance(example, _SYMBOLIC):
            if internals.has_free_unbacked_symbols(example):
                self._note(Unfusable("it reads a number out of a tensor", "keep the number in a tensor"), node)
            self._values[node] = example
            return
        if node.op == "get_attr":
            return
        arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), self._value)
        self._values[node] = None
        if name == "_set_grad_enabled":
            # Without a gradient around the loop, the step's own switches make no difference.
            torch.set_grad_enabled(bool(arguments[0]) or not self._is_training)
        elif name in ("_enter_autocast", "_exit_autocast"):
            if name == "_enter_autocast" and (*arguments, True)[2]:
                self._note(Unfusable("it switches autocast on", "switch it on around the layer"), node)
        elif isinstance(node.target, internals.HigherOrderOperator) or "hook" in name:
            # PyTorch 2.11 makes an autograd function of a hook.
            self._note(_opaque("hook" if "register_hook" in node.meta.get("stack_trace", "") else name), node)
            self._values[node] = _stand_ins(example)
        else:
            self._run(node, name, *torch.fx.node.map_aggregate((arguments, keywords), _on_cpu))

    def _run(self, node: Node, name: str, arguments: Any, keywords: Any) -> None:
        operands = _tensors((arguments, keywords))
        before = [tensor.requires_grad for tensor in operands]
        self._log.origin, self._log.place = node.target, place_of_node(node)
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
    if "autograd_function" in name:
        return Unfusable("it calls an autograd function of its own", WITH_DETACH)
    if "hook" in name:
        return Unfusable("it registers a hook on a tensor", WITH_DETACH)
    return Unfusable(f"it uses {name}", USE_WHERE) if name == "cond" else unknown_operator(name)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in internals.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _stand_in(example: Tensor, is_input: bool = False) -> Tensor:
    """On the CPU, so that no device's own operators are chosen. It is a copy, since autograd refuses writes to a leaf.

    An input wants a gradient, so that inference and training give the same calls.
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


def _expression(value: Any) -> Any:
    return value.node.expr if isinstance(value, _SYMBOLIC) else value


class _Log(internals.DispatchMode):  # type: ignore[misc]
    """Each call that reaches the dispatcher, with its fake tensors in place of references."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.literals: list[Tensor] = []
        # For the `id` of an alias: the alias, which must stay alive, and the tensor that it stands for.
        self.aliases: dict[int, tuple[Tensor, Tensor]] = {}
        self.origin: Any = None
        self.place = ""

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        is_detach = function is torch.ops.aten.detach.default
        if is_detach and not arguments[0].requires_grad and not re.search("detach|data", str(self.origin)):
            # Factories, and autograd as it saves them, detach new results under a mode. That stops no gradient.
            self.aliases[id(result)] = result, arguments[0]
        elif _tensors(result) or (result is None and function.namespace != "profiler"):
            if function is torch.ops.aten.lift_fresh.default and type(arguments[0]) is Tensor:
                self.literals.append(arguments[0])
            named, results = tuple((keywords or {}).items()), cast(Any, tuple(_tensors(result)))
            self.calls.append(
                Call(function, arguments, named, results, torch.is_grad_enabled(), self.origin, self.place)
            )
        return result


class _Names:
    """References for fake tensors and symbolic numbers. Fixing a size adds a guard to Dynamo's."""

    def __init__(self, rows: Any, aliases: dict[int, tuple[Tensor, Tensor]], fixes_numbers: bool) -> None:
        self.rows, self.aliases, self.fixes_numbers = rows, aliases, fixes_numbers
        self.tensors: dict[int, Ref] = {}
        self.numbers: dict[Any, Ref] = {}

    def call(self, call: Call) -> Call:
        schema = call.function._schema.arguments
        # The index of `select` may change between loops without changing a shape.
        sized = () if call.name == "select" else _SIZE_ARGUMENT.findall(str(call.function._schema))
        arguments = [self.describe(item, a.name in sized) for a, item in zip(schema, call.arguments, strict=False)]
        keywords = [(name, self.describe(item, name in sized)) for name, item in call.keywords]
        return call._replace(arguments=tuple(arguments), keywords=tuple(keywords), results=self.describe(call.results))

    def describe(self, item: Any, is_size: bool = False) -> Any:
        if isinstance(item, Tensor):
            while id(item) in self.aliases:
                item = self.aliases[id(item)][1]
            if id(item) not in self.tensors:
                self.tensors[id(item)] = self._new(self.describe(item.shape, True), item.dtype)
            return self.tensors[id(item)]
        if isinstance(item, list | tuple):
            return tuple([self.describe(part, is_size) for part in item])
        if not isinstance(item, _SYMBOLIC):
            return item
        return self._size(item) if is_size else self._number(item)

    def _size(self, size: Any) -> dims.Size:
        if getattr(self.rows, "free_symbols", None):
            for power in (1, 2):
                if (factor := _expression(size) / self.rows**power).is_Integer:
                    return dims.product([int(factor), *[dims.symbol(ROWS)] * power])
        return int(size)

    def _number(self, number: Any) -> Any:
        value = _expression(number)
        if self.fixes_numbers or isinstance(number, torch.SymBool) or not value.free_symbols:
            return number.node.pytype(number)
        if value not in self.numbers:
            self.numbers[value] = self._new((), torch.int64 if isinstance(number, torch.SymInt) else torch.float64)
        return self.numbers[value]

    def _new(self, shape: tuple[dims.Size, ...], dtype: torch.dtype) -> Ref:
        return Ref(len(self.tensors) + len(self.numbers), shape, dtype)
