"""The check can fail: a written file with one weight zeroed, or one operator swapped, is never called checked."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import opforge as of
from opforge import api, ops
from opforge.core.dispatch import apply
from opforge.core.dtypes import is_inexact
from opforge.core.replay import rebuild, with_nested
from opforge.readers.formats import load_model
from opforge.transforms.simplify import simplify

DATA = Path(__file__).parents[1] / "data"
MODELS = sorted(path.parent for path in (DATA / "models").glob("*/meta.json"))
# How many mutants of each kind to try on each model and format.
ROUNDS = int(os.environ.get("OPFORGE_MUTANTS", 1))

SWAPS = {
    "add": lambda a, b: a - b,
    "subtract": lambda a, b: a + b,
    "multiply": lambda a, b: a + b,
    "divide": lambda a, b: a * b,
    "tanh": ops.sigmoid,
    "sigmoid": ops.tanh,
    "relu": ops.abs,
    "reverse": lambda x, axes: x,
    "reverse_sequence": lambda x, lengths, **axes: x,
    "cross": lambda a, b, **axis: a * b,
}
# These become the same move of negated numbers.
MOVES = ("gather_nd", "reshape", "reshape_dynamic", "take")


def mutated(graph, kind, chosen):
    """The graph with the `chosen`th site of this kind changed, and the number of such sites."""
    count = 0

    def is_chosen():
        nonlocal count
        count += 1
        return count - 1 == chosen

    def is_weight(x):
        return x.constant is not None and is_inexact(x.dtype) and x.constant.size > 1 and x.constant.any()

    def rewrite(op, inputs, attrs):
        if kind == "weight":
            inputs = [np.zeros_like(x.constant) if is_weight(x) and is_chosen() else x for x in inputs]
        elif op.key in ("add", "subtract") and inputs[1].constant is not None and not inputs[1].constant.any():
            pass  # With a bias of zeros, the swap would change nothing.
        elif op.key in SWAPS and is_inexact(inputs[0].dtype) and is_chosen():
            return SWAPS[op.key](*inputs, **attrs)
        elif op.key in MOVES and is_inexact(inputs[0].dtype) and is_chosen():
            return -apply(op, inputs, attrs)
        return apply(op, inputs, with_nested(attrs, lambda body: rebuild(body, rewrite)))

    return rebuild(graph, rewrite), count


def survivors(opforge, monkeypatch, source, name, *options):
    """The mutants that `convert` calls checked, once it has accepted the true file."""
    model = load_model(source, options[1::2] or None)
    monkeypatch.setattr("opforge.checking.requests.load_model", lambda path, outputs: model)
    assert opforge("convert", source, name, "--json", *options).json["check"]["checked"]
    graph, found, tried = simplify(model.graph), [], 0
    for kind in ("weight", "operator"):
        count = mutated(graph, kind, -1)[1]
        for chosen in np.random.default_rng(len(name)).permutation(count)[:ROUNDS]:
            mutant, tried = mutated(graph, kind, chosen)[0], tried + 1
            monkeypatch.setattr(api, "save", lambda graph, path, mutant=mutant: of.save(mutant, path))
            result = opforge("convert", source, name, "--json", *options)
            if result.status:
                result.assert_fails("the converted model", "nothing was written")
            elif result.json["check"]["checked"]:
                found.append((kind, int(chosen), result.json["check"]["largest_difference"]))
    assert tried
    return found


# OpenVINO takes seconds to compile these.
SLOW = ("bigru_tagger_train", "bigru_dynamic_batch", "bigru_static")
PAIRS = [(folder, "m.onnx") for folder in MODELS]
PAIRS += [(folder, "m.xml") for folder in MODELS if ROUNDS > 1 or not folder.name.endswith(SLOW)]
PAIRS += [(folder, "m.xml") for folder in sorted((DATA / "zoo").iterdir()) if ROUNDS > 1]


@pytest.mark.parametrize(("folder", "name"), PAIRS, ids=lambda item: Path(item).name)
@pytest.mark.thorough(but_every=2)
def test_sample_models(opforge, monkeypatch, folder, name):
    selected = json.loads((folder / "meta.json").read_text()).get("load_outputs", []) if folder in MODELS else []
    assert not survivors(opforge, monkeypatch, folder, name, *[word for x in selected for word in ("--select", x)])
