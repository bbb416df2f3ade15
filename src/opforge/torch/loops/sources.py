"""The syntax tree of a function, only if it is that of the code which really runs, and code from such a tree."""

import __future__

import ast
import contextlib
import copy
import dis
import functools
import inspect
import itertools
import linecache
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

_WITH_OPERANDS = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare}
_WITH_OPERANDS |= {dis.opmap[name] for name in ("BINARY_OP", "CONTAINS_OP", "IS_OP", "UNARY_NEGATIVE", "UNARY_NOT")}


def definition_of(function: FunctionType) -> ast.FunctionDef | None:
    """A tree of the caller's own, without decorators. None if the source is missing, or was edited since."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if not lines and code.co_filename.startswith("<"):
        # From Python 3.13 the prompt keeps what was typed.
        with contextlib.suppress(OSError):
            lines = inspect.findsource(code)[0]
    text = "".join(lines)
    for found in _definitions(text).get(code.co_firstlineno, ()):
        definition = _as_definition(copy.deepcopy(found))
        _mangle(definition, code.co_qualname)
        # pytest rewrites these.
        asserts = [node for node in ast.walk(definition) if isinstance(node, ast.Assert)]
        skipped = {line for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1)}
        if set(_operands(compiled(definition, code, code.co_freevars), skipped)) == set(_operands(code, skipped)):
            return definition
    return None


def compiled(definition: ast.FunctionDef, like: CodeType, free: Sequence[str]) -> CodeType:
    """With the file and the name of `like`, so that a traceback shows the user's own lines."""
    outer: Any = ast.parse(f"def outer({', '.join(free)}): pass")
    outer.body[0].body, definition.name = [definition], "<inner>"
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        flags = like.co_flags & __future__.annotations.compiler_flag
        code: CodeType = compile(ast.fix_missing_locations(outer), like.co_filename, "exec", flags, dont_inherit=True)
    for name in ("outer", definition.name):
        code = next(const for const in code.co_consts if getattr(const, "co_name", None) == name)
    return code.replace(co_name=like.co_name, co_qualname=like.co_qualname)


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[int, list[Any]]:
    """By their first lines alone, since a decorator may rename a function's code."""
    found: dict[int, list[Any]] = {}
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except SyntaxError:
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(own.lineno for own in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _as_definition(node: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef:
    definition: Any = ast.copy_location(ast.parse("def inner(): pass").body[0], node)
    is_lambda = isinstance(node, ast.Lambda)
    body: Any = node.body
    definition.args, definition.body = node.args, [ast.copy_location(ast.Return(body), body)] if is_lambda else body
    return definition  # type: ignore[no-any-return]


def _mangle(definition: ast.FunctionDef, qualified: str) -> None:
    """Python renames `__x` inside a class, and the function is compiled outside its class."""
    classes = [a for a, b in itertools.pairwise(qualified.split(".")) if "<locals>" not in (a, b)]
    prefix = classes[-1].lstrip("_") if classes else ""
    for node, field in itertools.product(ast.walk(definition) if prefix else (), ("id", "attr", "arg")):
        name = getattr(node, field, None) or ""
        if name.startswith("__") and not name.endswith("__") and not isinstance(node, ast.keyword):
            setattr(node, field, f"_{prefix}{name}")


def _operands(code: CodeType, skipped: set[int]) -> Iterator[Any]:
    """Each name, constant and operator with its place. The instructions themselves depend on the code around."""
    for instruction in dis.get_instructions(code):
        value, place = instruction.argval, instruction.positions
        if isinstance(value, CodeType):
            yield from _operands(value, skipped)
        elif instruction.opcode in _WITH_OPERANDS and place and place.lineno and place.lineno not in skipped:
            is_own = instruction.opname == "LOAD_CLOSURE" or (isinstance(value, str) and "<locals>" in value)
            value = code.co_consts[instruction.arg or 0] if instruction.opname == "KW_NAMES" else value
            if instruction.opcode in dis.hasconst and isinstance(value, tuple) and set(map(type, value)) == {str}:
                # The place of a call's keywords depends on whether its owner was imported.
                yield value
            elif value is not None and not is_own:
                yield place.end_lineno, place.end_col_offset, value if isinstance(value, frozenset) else repr(value)
