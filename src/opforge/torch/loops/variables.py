"""What a function does with its variables: which ones a loop reads, carries to its next step, and leaves behind."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Names = frozenset[str]

COMPREHENSIONS = (ast.DictComp, ast.GeneratorExp, ast.ListComp, ast.SetComp)
SCOPES = (ast.AsyncFunctionDef, ast.ClassDef, ast.FunctionDef, ast.Lambda)
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult)


class Transformer(ast.NodeTransformer):
    """It leaves nested functions alone. Each is rewritten when it is called."""

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, SCOPES) else super().visit(node)


def own_nodes(*roots: ast.AST) -> Iterator[Any]:
    """In the order of the tree, without what is inside nested functions and classes."""
    for root in roots:
        yield root
        if not isinstance(root, SCOPES):
            yield from own_nodes(*ast.iter_child_nodes(root))


def read(*roots: ast.AST) -> Names:
    found = set[str]()
    for root in roots:
        inner = read(*ast.iter_child_nodes(root))
        if isinstance(root, ast.Name) and not isinstance(root.ctx, ast.Store):
            inner = frozenset([root.id])
        elif isinstance(root, ast.AugAssign) and isinstance(root.target, ast.Name):
            inner |= {root.target.id}
        elif isinstance(root, COMPREHENSIONS):
            inner = (inner - assigned(*[each.target for each in root.generators])) | read(root.generators[0].iter)
        elif isinstance(root, ast.FunctionDef | ast.Lambda):
            own = parameters(root) | (assigned(*root.body) if isinstance(root.body, list) else frozenset())
            shared = {name for node in ast.walk(root) if isinstance(node, ast.Nonlocal) for name in node.names}
            inner = (inner - own) | shared | read(root.args)
        found |= inner
    return frozenset(found)


def assigned(*roots: ast.AST) -> Names:
    found = set[str]()
    for root in roots:
        if isinstance(root, ast.Name) and not isinstance(root.ctx, ast.Load):
            found.add(root.id)
        elif isinstance(root, ast.alias):
            found.add(root.asname or root.name.partition(".")[0])
        found.update(filter(None, [getattr(root, field, None) for field in ("name", "rest")]))
        if not isinstance(root, SCOPES):
            found |= assigned(*(root.ifs if isinstance(root, ast.comprehension) else ast.iter_child_nodes(root)))
    return frozenset(filter(str.isidentifier, found))


def parameters(definition: ast.FunctionDef | ast.Lambda) -> Names:
    return frozenset(node.arg for node in ast.iter_child_nodes(definition.args) if isinstance(node, ast.arg))


def shared_names(definition: ast.FunctionDef, outside: ast.AST | None = None) -> Names:
    """Variables that other code can see: a nested function or generator that is not in `outside`, or outer scopes."""
    nodes, inside = list(own_nodes(*definition.body)), set(own_nodes(outside) if outside else ())
    consumed = {argument for node in nodes if isinstance(node, ast.Call) for argument in node.args}
    later: list[ast.AST] = [node for node in nodes if isinstance(node, ast.GeneratorExp) and node not in consumed]
    declared = [name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names]
    later += [node for node in nodes if isinstance(node, SCOPES)]
    return read(*[node for node in later if node not in inside]) | frozenset(declared)


def root_of(node: ast.AST) -> str | None:
    """The `a` of `a[i][j]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


class Liveness:
    """A variable is live where its value may still be read. `after` and `at_head` may hold too many, never too few."""

    def __init__(self, statements: Sequence[ast.stmt], skips: bool = True) -> None:
        self._skips = skips
        self.after: dict[ast.stmt, Names] = {}
        self.at_head: dict[ast.stmt, Names] = {}
        self.at_start = self._before_all(statements, frozenset(), frozenset())

    def _before_all(self, statements: Sequence[ast.stmt], live: Names, on_jumps: Names) -> Names:
        """`on_jumps` are live wherever a `break`, a `continue` or an exception may lead."""
        for statement in reversed(statements):
            self.after[statement] = live
            live = self._before(statement, live, on_jumps)
        return live

    def _before(self, node: Any, live: Names, on_jumps: Names) -> Names:
        if isinstance(node, ast.Break | ast.Continue | ast.Raise | ast.Return):
            return read(node) | on_jumps
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            return (live - assigned(*getattr(node, "targets", None) or [node.target])) | read(node)  # type: ignore[union-attr]
        if isinstance(node, ast.If):
            sides = [self._before_all(side, live, on_jumps) for side in (node.body, node.orelse)]
            return read(node.test).union(*sides)
        if isinstance(node, ast.With):
            # A context may swallow an exception, and so skip the rest of its body.
            skipping = live if self._skips else frozenset()
            return read(*node.items) | self._before_all(node.body, live, on_jumps | skipping) | skipping
        if isinstance(node, ast.For | ast.While):
            first, each = (node.iter, node.target) if isinstance(node, ast.For) else (node.test, node.test)
            head = self._before_all(node.orelse, live, on_jumps) | read(each)
            for _ in range(2):
                head |= self._before_all(node.body, head, on_jumps | head | live) - assigned(each)
            self.at_head[node] = head | on_jumps
            return head | read(first)
        live |= read(node)
        for block in _blocks(node):
            self._before_all(block, live, on_jumps | live)
        return live


def _blocks(node: ast.AST) -> Iterable[list[ast.stmt]]:
    if isinstance(node, SCOPES):
        return []
    owners = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    return [getattr(owner, field, []) for owner in owners for field in ("body", "orelse", "finalbody")]


class Usage(NamedTuple):
    """Of one loop. A step reads the `given` variables, and may assign those that are `carried` or are `results`."""

    given: tuple[str, ...]
    carried: tuple[str, ...]
    results: tuple[str, ...]
    # Only ever subscripted, by what the loop assigns.
    indexed: Names
    # Only added, subtracted and multiplied, so that a step cannot tell a number there from a tensor.
    arithmetic: Names
    # Lists assigned at the step's number, as in `ys[t + 1] = f(ys[t])`: the offset, and how far away a step reads.
    filled: dict[str, tuple[int, int]]
    # The last name on the way to an `insert`.
    inserted: Names
    # Read at an index that follows from the loop's own variable.
    counted: Names
    # How many of a list's last items a step may read, as in `ys[-2]` or `ys[t - 1]`.
    tail: dict[str, int]


def usage(loop: ast.For, live: Names, known: Names) -> Usage:
    """`live` are the variables live between its steps, and `known` those that it may be given."""
    own, changed = assigned(loop.target), assigned(loop.target, *loop.body)
    given = ((Liveness(loop.body, skips=False).at_start - own) | read(loop.target)) & known
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    loads = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    items = [
        node for node in nodes if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Slice | ast.Tuple)
    ]
    reads = [node for node in items if isinstance(node.ctx, ast.Load)]
    by_step = [node.value for node in reads if read(node.slice) & changed]
    sums = [node for node in nodes if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, _ARITHMETIC)]
    operands = [child for node in sums for child in ast.iter_child_nodes(node)]
    inserting = [n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr in ("appendleft", "insert")]
    tail: dict[str, int] = {}
    for node in reads:
        if name := root_of(node):
            tail[name] = max(tail.get(name, 0), _reach(node.slice, own))
    stores = {getattr(n.value, "id", ""): _offset(n.slice) for n in items if n not in reads and read(n.slice) & own}

    def offsets(nodes: Sequence[ast.Subscript], name: str) -> list[int]:
        return [_offset(node.slice) for node in nodes if getattr(node.value, "id", "") == name]

    return Usage(
        given=tuple(sorted(given)),
        carried=tuple(sorted(given & changed)),
        results=tuple(sorted((changed & live) - given)),
        indexed=given - changed - {node.id for node in loads if node not in by_step},
        arithmetic=given - {node.id for node in loads if node not in operands},
        filled={
            name: (at, max([abs(at - other) for other in offsets(reads, name)], default=0))
            for name, at in stores.items()
        },
        inserted=frozenset([getattr(path, "attr", None) or root_of(path) or "" for path in inserting]),
        counted=frozenset([root_of(node) or "" for node in reads if read(node.slice) & own]),
        tail=tail,
    )


def _offset(index: ast.expr) -> int:
    match index:
        case ast.BinOp(_, ast.Add() | ast.Sub() as sign, ast.Constant(int(count))):
            return count if isinstance(sign, ast.Add) else -count
    return 0


def _reach(index: ast.expr, own: Names) -> int:
    match index:
        case ast.UnaryOp(ast.USub(), ast.Constant(int(count))):
            return count
        case ast.BinOp(ast.Name(name), ast.Sub(), ast.Constant(int(count))) if name in own:
            return count + 1
    return int(isinstance(index, ast.Name) and index.id in own)
