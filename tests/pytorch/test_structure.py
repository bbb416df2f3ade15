"""Two rules about where things are written, which import-linter cannot see."""

import ast
import functools
import re
from pathlib import Path

import torch

import opforge

ROOT = Path(opforge.__file__).parent
INTERNALS, ROUTES = "arrays/torch/internals.py", "arrays/torch/routes.py"
# What our layers inherit from `Module` and `RNNBase`, and what a named tuple or Python's own modules have.
INHERITED = {"_buffers", "_modules", "_parameters"}
INHERITED |= {"_all_weights", "_flat_weights", "_flat_weights_names", "_update_flat_weights"}
PYTHONS = {"_asdict", "_fields", "_getframe", "_lru_cache_wrapper", "_make", "_replace"}
# These also run in programs that only have PyTorch beside NumPy, so they must not load our adapter for it.
WITHOUT_THE_ADAPTER = {
    "arrays/__init__.py": {"torch._dynamo"},
    "compiler/steps/surroundings.py": {"_C", "_DisableFuncTorch", "_DisableTorchDispatch"},
}


@functools.cache
def modules():
    """The nodes of each module that mentions PyTorch."""
    texts = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")}
    return {name: list(ast.walk(ast.parse(text))) for name, text in texts.items() if "torch" in name + text}


def is_private(name):
    return bool(re.fullmatch(r"_(?!_|opforge_)\w+", name or ""))


def is_pytorchs(name):
    """Whether a string could be given to `getattr` for one of PyTorch's objects. ATen's operators do not count."""
    owners = torch, torch._C, torch.Tensor, torch.nn.Module()
    is_known = name.startswith(("_torch", "_dynamo")) or any(hasattr(owner, name) for owner in owners)
    return is_known and not hasattr(torch.ops.aten, name)


def private_names(nodes):
    """Attributes, keywords and strings with one leading underscore, and dotted names in PyTorch with such a part."""
    found, dotted = set(), []
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            found.add(node.attr)
        elif isinstance(node, ast.keyword) and is_private(node.arg):
            found.add(node.arg)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            dotted += [".".join(filter(None, (getattr(node, "module", ""), alias.name))) for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            dotted.append(node.value)
    found |= {name for name in dotted if is_private(name) and is_pytorchs(name)}
    return found | {name for name in dotted if re.fullmatch(r"torch[\w.]*[.:]_(?!_)[\w.:]+", name)}


def own_names(nodes):
    """Methods, attributes of classes, and attributes that are set on `self`."""
    found = set()
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                targets = member.targets if isinstance(member, ast.Assign) else [getattr(member, "target", None)]
                found |= {getattr(member, "name", None), *[getattr(target, "id", None) for target in targets]}
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            found.add(node.attr)
    return found


def test_each_spelling_of_a_private_name_is_seen():
    text = "import torch._a; from torch import _b; from torch._c import d; x._e; 'torch.f._g'; torch.__version__"
    assert private_names(ast.walk(ast.parse(text))) == {"torch._a", "torch._b", "torch._c.d", "_e", "torch.f._g"}
    text = "f(_h=1); getattr(x, '_base'); {'_torchdynamo_inline': f}; '_softmax'; '_reverse'"
    assert private_names(ast.walk(ast.parse(text))) == {"_h", "_base", "_torchdynamo_inline"}


def test_private_names_of_pytorch_are_in_one_module():
    allowed = INHERITED.union(PYTHONS, *[own_names(nodes) for name, nodes in modules().items() if "torch/" in name])
    strays = {
        name: found
        for name, nodes in modules().items()
        if name != INTERNALS and (found := private_names(nodes) - allowed - own_names(nodes))
    }
    assert strays == WITHOUT_THE_ADAPTER


def chooses_a_route(nodes):
    """Whether it names a route other than to test for it, or asks whether a device has kernels for loops."""
    tests = [node for node in nodes if isinstance(node, ast.Compare | ast.MatchValue)]
    tested = {part for test in tests for part in ast.iter_child_nodes(test)}
    named = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute) and node not in tested]
    return any(re.fullmatch(r"(routes\.)?Route\.[A-Z_]+|gpu\.runs_loops", name) for name in named)


def test_routes_are_chosen_in_one_module():
    on_tensors = {name: nodes for name, nodes in modules().items() if "torch/" in name}
    assert [name for name, nodes in on_tensors.items() if chooses_a_route(nodes)] == [ROUTES]
