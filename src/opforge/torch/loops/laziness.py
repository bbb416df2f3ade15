"""Rewriting a function so that some of its variables may hold work that is not done yet.

    decay = exp(a * b)                       decay = defer(exp, defer(mul, a, b))
    ys = []                                  ys = frame.own([])
    for x in xs.unbind(1): ...         ->    for x in frame.steps(xs, "unbind", 1): ...
    return stack(ys), show(decay)            return frame.joined(stack, ys), show(frame.real(decay))

Each use of such a variable is either one that `deferred`, `lists` or `iterables` understands, or is passed through
`real`, which does the work. So no other code ever meets anything but the tensors and lists of the plain function.
"""

import ast
import functools
from collections.abc import Sequence
from typing import Any

from opforge.torch.loops import deferred, iterables, lists
from opforge.torch.loops.variables import (
    Liveness,
    Names,
    Transformer,
    assigned,
    own_nodes,
    parameters,
    read,
    root_of,
    shared_names,
)

FRAME, RUNTIME = "_opforge_frame", "_opforge"
_ADDING = ("append", "extend")
_OPERATORS = {ast.Add: "add", ast.Div: "truediv", ast.Mult: "mul", ast.Pow: "pow", ast.Sub: "sub", ast.USub: "neg"}


def call_of(owner: str, name: str, *arguments: Any, at: Any, keywords: Sequence[ast.keyword] = ()) -> ast.Call:
    function = ast.Attribute(ast.Name(owner, ast.Load()), name, ast.Load())
    given = [item if isinstance(item, ast.AST) else ast.Constant(item) for item in arguments]
    return ast.copy_location(ast.Call(function, given, list(keywords)), at)  # type: ignore[arg-type]


def name_of(call: ast.Call) -> str:
    is_plain = not any(isinstance(item, ast.Starred) for item in call.args)
    return getattr(call.func, "attr", getattr(call.func, "id", "")) if is_plain else ""


def _container_of(node: ast.expr) -> ast.expr:
    """The `log` of `log.values()`."""
    match node:
        case ast.Call(ast.Attribute(container, "items" | "keys" | "values"), [], []):
            return container
    return node


def lazy_names(definition: ast.FunctionDef) -> tuple[Names, Names]:
    """The variables that may hold a `Deferred`, and those that may lead to a list which holds a `Run`."""
    nodes = list(own_nodes(*definition.body))
    loops = [node for node in nodes if isinstance(node, ast.For)]
    inside = [node for loop in loops for node in own_nodes(*loop.body)]
    shared = shared_names(definition)
    private = (assigned(*definition.body) | parameters(definition)) - shared

    filled = [node.value for node in inside if isinstance(node, ast.Attribute) and node.attr in (*_ADDING, "insert")]
    filled += [n.target for n in inside if isinstance(n, ast.AugAssign) and isinstance(n.value, ast.List)]
    holders = {name for node in filled if (name := root_of(node)) in private}
    feeding = {node.value.id for node in inside if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)}
    feeding = (feeding | read(*[loop.iter for loop in loops])) & private
    count = -1
    while count < (count := len(holders) + len(feeding)):
        for node in nodes:
            if isinstance(node, ast.Assign) and (name := _only_target(node)):
                holders |= {name} & private if root_of(node.value) in holders else set()
                feeding |= read(node.value) & private if name in feeding else set()
            elif isinstance(node, ast.comprehension) and root_of(_container_of(node.iter)) in holders:
                holders |= assigned(node.target) - shared
    targets = {_only_target(node) for node in _before_loops(definition) if _may_defer(node.value)}
    return frozenset((feeding & targets) - holders), frozenset(holders)


def _before_loops(owner: ast.FunctionDef | ast.For) -> set[ast.Assign]:
    """The assignments that a loop follows in the same block."""
    nodes = list(own_nodes(*owner.body))
    loops = [node for node in nodes if isinstance(node, ast.For)]
    earlier = nodes[: nodes.index(loops[-1])] if loops else []
    inner = {node for loop in loops for node in own_nodes(loop)}
    return {node for node in earlier if isinstance(node, ast.Assign) and node not in inner}.union(
        *map(_before_loops, loops)
    )


def _takes_whole_items(node: ast.comprehension) -> bool:
    is_pairs = getattr(getattr(node.iter, "func", None), "attr", "") == "items" and isinstance(node.target, ast.Tuple)
    return all(isinstance(name, ast.Name) for name in (node.target.elts if is_pairs else [node.target]))  # type: ignore[attr-defined]


def _only_target(node: ast.Assign) -> str | None:
    return node.targets[0].id if len(node.targets) == 1 and isinstance(node.targets[0], ast.Name) else None


def _may_defer(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return name_of(node) in deferred.NAMES or name_of(node) in iterables.CUTS
    return isinstance(node, ast.BinOp | ast.UnaryOp) and type(node.op) in _OPERATORS


class Forcing(Transformer):
    """Guards the uses of the `tensors`. That is all that the copy of a loop's body for the trace needs."""

    owner = RUNTIME

    def __init__(self, tensors: Names) -> None:
        self.tensors = tensors

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_lazy = node.id in self.tensors and isinstance(node.ctx, ast.Load)
        return call_of(self.owner, "real", node, at=node) if is_lazy else node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        is_known = node.attr in deferred.PROPERTIES and isinstance(node.ctx, ast.Load) and self.is_tensor(node.value)
        return node if is_known else self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if not (isinstance(node.ctx, ast.Load) and self.is_tensor(node.value)):
            return self.generic_visit(node)
        node.slice = self.visit(node.slice)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        is_length = getattr(node.func, "id", "") == "len" and len(node.args) == 1 and self.is_tensor(node.args[0])
        return node if is_length else self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        return [self.made_real(node), node] if self.is_tensor(node.target) else node

    def is_tensor(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id in self.tensors

    def made_real(self, node: Any) -> ast.stmt:
        value = call_of(self.owner, "real", ast.Name(node.target.id, ast.Load()), at=node)
        return ast.copy_location(ast.Assign([ast.Name(node.target.id, ast.Store())], value), node)


class Lazy(Forcing):
    """For the function itself."""

    owner = FRAME

    def __init__(self, definition: ast.FunctionDef, tensors: Names, holders: Names, liveness: Liveness) -> None:
        super().__init__(tensors)
        self.holders, self._liveness, self._early = holders, liveness, _before_loops(definition)
        copies = [n for n in own_nodes(*definition.body) if isinstance(n, ast.Assign) and root_of(n.value) in holders]
        self._aliased = {name for node in copies for name in (root_of(node.value), _only_target(node))}
        # The lists that nothing reads after the present statement.
        self._unneeded = frozenset[str]()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.stmt):
            self._unneeded = self._used_up_by(node)
        if isinstance(node, ast.expr) and self._is_list(node) and isinstance(getattr(node, "ctx", None), ast.Load):
            return call_of(FRAME, "real", self._path(node), at=node)
        return super().visit(node)

    def _used_up_by(self, node: ast.stmt) -> Names:
        if not isinstance(node, ast.Assign | ast.Return):
            return frozenset()
        names = [own.id for own in ast.walk(node) if isinstance(own, ast.Name) and isinstance(own.ctx, ast.Load)]
        once, loops = (
            {name for name in names if names.count(name) == 1},
            [n for n in ast.walk(node) if isinstance(n, ast.comprehension)],
        )
        once -= self._aliased if isinstance(node, ast.Assign) or len(self.holders.intersection(names)) > 1 else set()
        if not loops:
            return frozenset(once - (self._liveness.after[node] if isinstance(node, ast.Assign) else frozenset()))
        takes_each_once = (
            isinstance(node, ast.Return) and len(loops) == 1 and root_of(_container_of(loops[0].iter)) in once
        )
        return assigned(loops[0].target) & once if takes_each_once else frozenset()

    def visit_Assign(self, node: ast.Assign) -> Any:
        name = _only_target(node)
        if name in self.tensors and node in self._early:
            node.value = self._deferring(node.value, is_whole=True)
        elif name in self.holders and self._is_list(node.value):
            node.value = self._path(node.value)
        else:
            self.generic_visit(node)
            if len(node.targets) == 1:
                node.value = self._owning(node.targets[0], node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        node.target = self.visit(node.target)
        node.value = node.value and self._owning(node.target, self.visit(node.value))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if not self._is_list(node.target):
            return super().visit_AugAssign(node)
        target = node.target
        if not isinstance(node.op, ast.Add):
            self.generic_visit(node)
            return [self.made_real(node), node] if isinstance(target, ast.Name) else node
        if isinstance(target, ast.Subscript):
            # It may also be a tensor in a list, which must then be there.
            target.value, target.slice = (
                call_of(FRAME, "each", self._path(target.value), at=node),
                self.visit(target.slice),
            )
        node.value = self.visit(node.value)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        name, function = name_of(node), node.func
        if name in _ADDING and isinstance(function, ast.Attribute) and self._is_list(function.value):
            function.value, node.args = self._path(function.value), list(map(self.visit, node.args))
            return node
        if name in lists.METHODS and isinstance(function, ast.Attribute) and self._is_list(function.value):
            arguments: Any = self._path(function.value), name, *map(self.visit, node.args)
            return call_of(FRAME, "changed", *arguments, at=node, keywords=list(map(self.visit, node.keywords)))
        if name in lists.JOINS and node.args and self._is_list(first := node.args[0]):
            is_last = root_of(first) in self._unneeded
            arguments = self.visit(function), is_last, self._path(first), *map(self.visit, node.args[1:])
            return call_of(FRAME, "joined", *arguments, at=node, keywords=list(map(self.visit, node.keywords)))
        return super().visit_Call(node)

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        container = _container_of(node.iter)
        if not (self._is_list(container) and _takes_whole_items(node) and assigned(node.target) <= self.holders):
            return self.generic_visit(node)
        each = call_of(FRAME, "each", self._path(container), at=container)
        if container is node.iter:
            node.iter = each
        else:
            node.iter.func.value = each  # type: ignore[attr-defined]
        node.ifs = list(map(self.visit, node.ifs))
        return node

    def visit_For(self, node: ast.For) -> Any:
        self._unneeded = frozenset()
        items, node.iter = self._items(node.iter), ast.Constant(None)
        self.generic_visit(node)
        node.iter = call_of(FRAME, "iterable", items, at=items)
        return node

    def _is_list(self, node: ast.expr) -> bool:
        return root_of(node) in self.holders

    def _path(self, node: Any) -> ast.expr:
        if isinstance(node, ast.Name):
            return node
        key = ast.Subscript(ast.Name(FRAME, ast.Load()), self.visit(node.slice), ast.Load())
        return call_of(FRAME, "item", self._path(node.value), key, at=node)

    def _owning(self, target: Any, value: Any) -> Any:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            value.elts = list(map(self._owning, target.elts, value.elts))
        return _owned(value) if isinstance(target, ast.Name) and target.id in self.holders else value

    def _items(self, node: ast.expr) -> Any:
        """What a loop runs over, or an argument of a call that makes that."""
        if self._is_list(node):
            return self._path(node)
        if self.is_tensor(node):
            return node
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice) and isinstance(node.ctx, ast.Load):
            key = ast.Subscript(ast.Name(FRAME, ast.Load()), self.visit(node.slice), ast.Load())
            return call_of(FRAME, "item", self._items(node.value), key, at=node)
        if not isinstance(node, ast.Call) or name_of(node) not in iterables.NAMES:
            return self.visit(node)
        return self._lazy_call("steps", node, self._items)

    def _deferring(self, node: ast.expr, is_whole: bool = False) -> Any:
        """The value of a whole assignment must not be a view of another variable that is not computed yet."""
        if self.is_tensor(node) and not is_whole:
            return node
        if isinstance(node, ast.Subscript) and not self._is_list(node):
            key = ast.Subscript(ast.Name(FRAME, ast.Load()), self.visit(node.slice), ast.Load())
            return call_of(FRAME, "viewed", self._deferring(node.value, is_whole), key, at=node)
        if not _may_defer(node):
            return self.visit(node)
        if isinstance(node, ast.Call):
            name = name_of(node)
            operand = functools.partial(
                self._deferring, is_whole=is_whole and name in (*deferred.CASTS, *deferred.VIEWS)
            )
            return self._lazy_call("steps" if name in iterables.CUTS else "defer", node, operand)
        operands = [self._deferring(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        return call_of(FRAME, "operate", _OPERATORS[type(node.op)], *operands, at=node)  # type: ignore[attr-defined]

    def _lazy_call(self, helper: str, node: ast.Call, operand: Any) -> ast.Call:
        """The helper takes an owner and the name of its attribute, or else the function and None."""
        function = node.func
        callee = (
            (operand(function.value), function.attr)
            if isinstance(function, ast.Attribute)
            else (self.visit(function), None)
        )
        keywords = list(map(self.visit, node.keywords))
        return call_of(FRAME, helper, *callee, *map(operand, node.args), at=node, keywords=keywords)


def _owned(node: Any) -> Any:
    """Mark the containers that an expression makes anew, and which only its result leads to."""
    if isinstance(node, ast.List | ast.Tuple):
        node.elts = list(map(_owned, node.elts))
    elif isinstance(node, ast.Dict):
        node.values = list(map(_owned, node.values))
    elif isinstance(node, ast.ListComp):
        node.elt = _owned(node.elt)
    elif isinstance(node, ast.DictComp):
        node.value = _owned(node.value)
    else:
        return node
    return call_of(FRAME, "own", node, at=node)
