"""Each name and way of calling in `public_surface.txt`, which is from the release's manual, still works."""

import builtins
import importlib
import inspect
import operator
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer.main

import opforge as of
from opforge.cli.app import app

ROOT = Path(__file__).parents[1]
LINES = [line for line in (ROOT / "tests/public_surface.txt").read_text("utf-8").splitlines() if line[:1] not in "#"]
MODULES = ("opforge", "opforge.ops", "opforge.torch", "opforge.testing", "opforge.flax")


@pytest.fixture(scope="module")
def objects():
    """What the first part of each listed name stands for."""
    for module in MODULES:
        importlib.import_module(module)
    graph, given = of.trace(lambda x: x + 1, of.TensorType("float32", ("B", 2))), []

    def rule(backward):
        given.append(backward)
        return [backward.cotangent]

    of.vjp(of.Operator("copy", lambda x: x, np.copy, gradient=of.Gradient(rule)), np.ones(1))[1](np.ones(1))
    return {
        **vars(builtins),
        **{name: importlib.import_module(name) for name in ("opforge", "torch", "flax")},
        "graph": graph,
        "node": graph.nodes[0],
        "value": graph.inputs[0],
        "program": of.compile(graph),
        "backward": given[0],
    }


def find(name, objects):
    first, _, rest = name.partition(".")
    # Some of a traced value's attributes can be read only while it is traced.
    if first == "value":
        return inspect.getattr_static(objects[first], rest)
    return operator.attrgetter(rest)(objects[first]) if rest else objects[first]


def signature_of(item):
    # Flax's metaclass hides a constructor's parameters.
    has_init = inspect.isclass(item) and inspect.isfunction(item.__init__)
    parameters = inspect.signature(item.__init__ if has_init else item).parameters.values()
    return inspect.Signature([p for p in parameters if p.name != "self"])


def check_calls(listed, item):
    """Raise unless `item` takes every call that the parameters `listed` do, with the same meaning."""
    old, new = inspect.signature(eval(f"lambda {listed}: None")).parameters.values(), signature_of(item)
    named = [p for p in old if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    unnamed = [p for p in old if p.kind is p.POSITIONAL_ONLY]
    kinds = {p.kind for p in old}

    # Each argument is its own parameter, so that it shows where it lands.
    in_order = [p for p in old if p.kind <= p.VAR_POSITIONAL]
    more = ["another"] * (inspect.Parameter.VAR_POSITIONAL in kinds)
    keywords = {p.name: p for p in old if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)}
    by_position = new.bind(*in_order, *more, **keywords)
    by_name = new.bind(*unnamed, **{p.name: p for p in named})
    for bound in (by_position, by_name):
        for p in named:
            assert bound.arguments.get(p.name) is p, f"{p.name} has moved"

    fewest = new.bind(
        *[p for p in unnamed if p.default is p.empty], **{p.name: p for p in named if p.default is p.empty}
    )
    fewest.apply_defaults()
    for p in named:
        assert p.default in (p.empty, ...) or fewest.arguments[p.name] == p.default, f"{p.name} has another default"


def check(line, objects):
    if line.startswith("$ opforge "):
        name, *words = line.split()[2:]
        typer.main.get_command(app).commands[name].make_context(name, words)
    elif line.startswith("extras: "):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
        assert set(line.split()[1:]) <= set(project["optional-dependencies"])
    elif " < " in line:
        name, bases = line.split(" < ")
        assert all(issubclass(find(name, objects), find(base, objects)) for base in bases.split(", "))
    else:
        name, is_called, listed = line.partition("(")
        item = find(name, objects)
        if is_called:
            check_calls(listed.removesuffix(")"), item)


@pytest.mark.parametrize("line", LINES)
def test_what_the_manual_showed_still_works(line, objects):
    check(line, objects)


def test_it_still_works_once_the_compiler_is_loaded(objects):
    importlib.import_module("torch._dynamo")
    for line in LINES:
        check(line, objects)


@pytest.mark.parametrize(
    "today",
    [
        lambda x, axis=0, more=1, *, out=None: None,
        lambda other, axis=0, out=None, **options: None,
    ],
)
def test_additions_are_free(today):
    check_calls("x, /, axis=0, *, out=None", today)


@pytest.mark.parametrize(
    "today",
    [
        lambda x, axis=0: None,
        lambda x, dim=0, *, out=None: None,
        lambda x, axis=1, *, out=None: None,
        lambda x, axis, *, out=None: None,
        lambda x, *, axis=0, out=None: None,
        lambda x, axis=0, /, *, out=None: None,
        lambda x, more=1, axis=0, *, out=None: None,
        lambda x, axis=0, *, out=None, more: None,
    ],
)
def test_a_break_is_noticed(today):
    with pytest.raises((AssertionError, TypeError)):
        check_calls("x, /, axis=0, *, out=None", today)


def test_every_public_name_is_exported():
    for module in map(importlib.import_module, MODULES):
        public = {name for name, item in vars(module).items() if name[0] != "_" and not inspect.ismodule(item)}
        assert public <= set(module.__all__), module.__name__
