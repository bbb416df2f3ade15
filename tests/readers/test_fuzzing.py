"""Whatever is done to a model's files, loading gives a graph or `ModelError`, quickly and in bounded memory.

For a longer run, set OPFORGE_FUZZ_ROUNDS. A failure names its seed and leaves the damaged model in its folder.
"""

import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest

import opforge as of
from tests.readers.mutations import MESSAGE_CLASSES, mutated

DATA = Path(__file__).parents[1] / "data"
MODELS = sorted([*DATA.glob("models/*"), *DATA.glob("mindir/2.10/*")])
ROUNDS = int(os.environ.get("OPFORGE_FUZZ_ROUNDS", 20))
MAX_CPU_SECONDS = 5


def load_damaged(folder, outputs):
    try:
        graph = of.load(folder, outputs=outputs)
    except of.ModelError as error:
        assert str(folder) in str(error)
        assert str(error).isprintable()
        # These become a ModelError too, but each shows a check that is missing.
        assert not isinstance(error.__cause__, MemoryError | RecursionError | Warning), repr(error.__cause__)
        return "refused"
    assert all(line.isprintable() for line in repr(graph).splitlines())
    of.compile(graph)
    return "loaded"


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.name)
def test_a_damaged_model_loads_or_is_refused(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / model.name, ignore=shutil.ignore_patterns("meta.json"))
    (program,) = (file for file in folder.iterdir() if file.suffix in (".json", *MESSAGE_CLASSES))
    targets = [program] * 9 + list(folder.glob("*.pdiparams"))
    meta = model / "meta.json"
    outputs = json.loads(meta.read_text()).get("load_outputs") if meta.exists() else None
    assert load_damaged(folder, outputs) == "loaded"
    outcomes = set()
    for seed in range(ROUNDS):
        generator = random.Random(f"{model.name} {seed}")
        file = generator.choice(targets)
        original = file.read_bytes()
        file.write_bytes(mutated(original, file.suffix, generator))
        start = time.thread_time()
        try:
            outcomes.add(load_damaged(folder, outputs))
            assert time.thread_time() - start < MAX_CPU_SECONDS
        except Exception as error:
            error.add_note(f"seed {seed}, in {file}")
            raise
        file.write_bytes(original)
    assert "refused" in outcomes
