"""A function's new code, in which each call may reach further loops and each `for` statement may be taken over.

    for x in xs:               with loop_over(xs) as loop :
        h = f(h, x)                for item in loop:
                                       if item is loop:                 # between two steps
                         ->                loop.scope.h = h
                                           if loop.visit(): h = loop.scope.h
                                           continue
                                       x = item;  h = reached(f)(h, x)
                                   else:
                                       for x in loop.rest(): h = f(h, x)    # a loop that is refused loses no time

The trace follows a third copy of the body, `step(scope, item)`, whose variables are attributes of the scope.
"""

import ast
import copy
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from opforge.torch.loops.laziness import FRAME, RUNTIME, Forcing, Lazy, call_of, lazy_names, name_of
from opforge.torch.loops.sites import Site
from opforge.torch.loops.sources import compiled
from opforge.torch.loops.variables import (
    Liveness,
    Names,
    Transformer,
    Usage,
    assigned,
    own_nodes,
    parameters,
    read,
    shared_names,
    usage,
)
from opforge.transforms.refusals import Unfusable

SITES = "_opforge_sites"
_CLASS, _UNUSED = "_opforge_class", "_opforge_unused"

_WATCHING = ("grad", "register_hook", "retain_grad")

_LOOP = """
with {runtime}.loop_over({sites}[{number}], {frame}, ITEMS) as {loop}:
    for {loop}_item in {loop}:
        if {loop}_item is {loop}:
{saves}
            if {loop}.visit():
                pass
{loads}
            continue
        TARGET = {loop}_item
    else:
        pass
"""
_SAVE = """
            try: {loop}.scope.{name} = {name}
            except NameError: {loop}.scope.{name} = {runtime}.UNSET
"""
_LOAD = """
                if {loop}.scope.{name} is not {runtime}.UNSET: {name} = {loop}.scope.{name}
"""
_STEP = """
def step(_opforge_scope, _opforge_item):
    {loads}
    for TARGET in (_opforge_item,):
        pass
    else:
        {saves}
        return True
    return False
"""


class Rewritten(NamedTuple):
    """`code` has `RUNTIME` and `SITES` among its free variables."""

    code: CodeType
    sites: tuple[Site, ...]


def rewritten(function: FunctionType, definition: ast.FunctionDef, runtime: Any) -> Rewritten:
    code, definition.body = function.__code__, _visited(_AsFor(), definition.body)
    loops = [node for node in own_nodes(*definition.body) if isinstance(node, ast.For)]
    sites: dict[ast.For, Site] = {}
    if loops:
        liveness, (tensors, holders) = Liveness(definition.body), lazy_names(definition)
        sites = {
            loop: _site(function, definition, loop, liveness.at_head[loop], (tensors, holders), runtime)
            for loop in loops
        }
        lazy = Lazy(definition, tensors, holders, liveness)
        definition.body = [*_parsed(f"{FRAME} = {RUNTIME}.Frame()", definition), *_visited(lazy, definition.body)]
        if "__class__" in code.co_freevars:
            definition.body[:0] = _parsed(f"{_CLASS} = __class__", definition)
    definition.body = _visited(_Reaching(sites), definition.body)
    return Rewritten(compiled(definition, code, (*code.co_freevars, RUNTIME, SITES)), tuple(sites.values()))


def _visited(transformer: ast.NodeTransformer, statements: list[ast.stmt]) -> list[ast.stmt]:
    block: Any = transformer.generic_visit(ast.Module(statements, []))
    return list(block.body)


def _parsed(text: str, at: ast.stmt) -> Any:
    """All on the first line of `at`. The text holds only our own words and the names of variables."""
    statements = ast.parse(text).body
    for node in [node for statement in statements for node in ast.walk(statement)]:
        vars(node).update(lineno=at.lineno, end_lineno=at.lineno, col_offset=0, end_col_offset=0)
    return statements


class _AsFor(Transformer):
    """A `while` statement that counts, or that indexes by a variable of its test."""

    def visit_While(self, node: ast.While) -> ast.stmt:
        self.generic_visit(node)
        nodes = list(own_nodes(*node.body))
        counters = read(node.test) & assigned(*node.body)
        indexes = any(isinstance(own, ast.Subscript) and read(own.slice) & counters for own in nodes)
        counts = isinstance(node.test, ast.Compare) and counters & assigned(
            *[own for own in node.body if isinstance(own, ast.AugAssign)]
        )
        if node.orelse or not (indexes or counts):
            return node
        (loop,) = _parsed(f"for {_UNUSED} in {RUNTIME}.Endless():\n if not TEST: break", node)
        loop.body[0].test.operand = node.test
        loop.body += node.body
        return loop  # type: ignore[no-any-return]


class _Reaching(Transformer):
    def __init__(self, sites: dict[ast.For, Site]) -> None:
        self.sites = sites

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        owner = getattr(getattr(node.func, "value", node.func), "id", None)
        if owner not in (FRAME, RUNTIME, "super"):
            node.func = call_of(RUNTIME, "reached", node.func, at=node.func)
        return node

    def visit_For(self, node: ast.For) -> Any:
        own, number = self.sites[node].usage, list(self.sites).index(node)
        names = {"loop": f"_opforge_loop{number}", "runtime": RUNTIME}
        saves = "".join([_SAVE.format(name=name, **names) for name in own.given])
        loads = "".join([_LOAD.format(name=name, **names) for name in (*own.carried, *own.results)])
        text = _LOOP.format(sites=SITES, frame=FRAME, number=number, saves=saves, loads=loads, **names)
        (block,) = _parsed(text, node)
        rest = call_of(names["loop"], "rest", at=node.iter)
        plain = ast.copy_location(ast.For(copy.deepcopy(node.target), rest, copy.deepcopy(node.body), []), node)
        self.generic_visit(node)
        block.items[0].context_expr.args[-1], loop = node.iter, block.body[0]
        loop.body[-1].targets, plain.orelse = [node.target], node.orelse
        loop.body, loop.orelse = loop.body + node.body, [plain]
        return block


def _site(
    function: FunctionType,
    definition: ast.FunctionDef,
    loop: ast.For,
    live: Names,
    lazy: tuple[Names, Names],
    runtime: Any,
) -> Site:
    """`lazy` is as `lazy_names` gives it."""
    code, (tensors, holders) = function.__code__, lazy
    # A global list or model may hold states too.
    data = [
        name
        for name, value in function.__globals__.copy().items()
        if not isinstance(value, ModuleType | FunctionType | type)
    ]
    known = assigned(*definition.body) | parameters(definition) | {*code.co_freevars, *data, _CLASS}
    own, assuming = copy.deepcopy(loop), _Assuming()
    own.body = _visited(_AsStep(definition), own.body)
    used = usage(own, live, known)
    if not any(isinstance(node, ast.Break | ast.Return) for node in own_nodes(*own.body)):
        own.body = _visited(assuming, own.body)
    own.body = _visited(Forcing(tensors), own.body)
    step = compiled(_step(own, used), code, (RUNTIME,))

    is_while = _UNUSED in assigned(loop.target)
    numbers = read(loop.body[0]) & assigned(*loop.body) if is_while else assigned(loop.target)
    subscripts = [
        node for node in own_nodes(*loop.body) if isinstance(node, ast.Subscript) and read(node.slice) & numbers
    ]
    return Site(
        place=f"{code.co_filename}:{loop.lineno}",
        step=FunctionType(step, function.__globals__, closure=(runtime,) * len(step.co_freevars)),
        usage=used,
        lazy=(tensors | holders) & set(used.given),
        subscripted=tuple(filter(None, [_dotted(node.value) for node in subscripts])),
        reads_its_number=bool(numbers & read(*loop.body)),
        zips=isinstance(loop.target, ast.Tuple),
        picks_attributes=any(read(*call.args[1:2]) & numbers for call in _calls(loop, ("getattr",))),
        obstacle=_obstacle(definition, loop, holders & set(used.given)),
        assumes=assuming.has_found,
    )


def _step(loop: ast.For, used: Usage) -> Any:
    loads = [f"{name} = _opforge_scope.{name}" for name in used.given]
    loads += [f"{name} = {RUNTIME}.UNSET" for name in used.results]
    saves = [f"_opforge_scope.{name} = {name}" for name in (*used.carried, *used.results)]
    (step,) = _parsed(_STEP.format(loads="; ".join(loads), saves="; ".join(saves)), loop)
    step.body[-2].target, step.body[-2].body = loop.target, loop.body
    return step


def _obstacle(definition: ast.FunctionDef, loop: ast.For, lists: Names) -> Unfusable | None:
    if names := sorted(assigned(loop.target, *loop.body) & shared_names(definition, loop)):
        return Unfusable(f"it assigns {names[0]!r}, which another function shares", "pass that variable as an argument")
    # The second argument of `autograd.grad` is what the gradient is taken for.
    if lists and any(read(*call.args[1:2]) & lists or not call.args[1:] for call in _calls(definition, _WATCHING)):
        return Unfusable("its function looks at the gradients of single tensors", "do that without fuse")
    return None


def _calls(node: ast.For | ast.FunctionDef, names: tuple[str, ...]) -> list[ast.Call]:
    return [own for own in own_nodes(*node.body) if isinstance(own, ast.Call) and name_of(own) in names]


def _dotted(node: ast.expr) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return (*first, node.attr) if (first := _dotted(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


class _Assuming(Transformer):
    """`if mask.any():` guards a rare case. The trace takes the usual side, and the fused loop checks that it was."""

    has_found = False

    def visit_If(self, node: ast.If | ast.Assert) -> Any:
        node.test = self._assumed(node.test)
        return self.generic_visit(node)

    visit_Assert = visit_If

    def _assumed(self, test: ast.expr) -> ast.expr:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                test.operand = self._assumed(operand)
            case ast.BoolOp(_, values):
                test.values = list(map(self._assumed, values))
            case ast.Call(ast.Attribute(owner, "all" | "any" as name), [] | [_] as arguments, []):
                self.has_found, scope = True, ast.Name("_opforge_scope", ast.Load())
                return call_of(RUNTIME, "assumed", scope, owner, name, *arguments, at=test)
        return test


class _AsStep(Transformer):
    """What in a loop's body depends on the function around it."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        self.first = [argument.arg for argument in (*definition.args.posonlyargs, *definition.args.args)][:1]

    def visit_Return(self, node: ast.Return) -> ast.Return:
        return ast.copy_location(ast.Return(ast.Constant(False)), node)

    def visit_Global(self, node: ast.stmt) -> ast.Pass:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_Call(self, node: ast.Call) -> Any:
        if getattr(node.func, "id", None) == "super" and not node.args:
            node.args = [ast.Name(name, ast.Load()) for name in (_CLASS, *self.first)]
        return self.generic_visit(node)
