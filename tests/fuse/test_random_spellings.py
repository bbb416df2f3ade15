"""Loops in random spellings beside plain Python. `python -m tests.fuse.test_random_spellings FIRST COUNT` runs more."""

import importlib.util
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import pytest
import torch

from tests.fuse.comparing import assert_fused, sequence
from tests.fuse.spelling import Spelling

SEEDS = range(6)


def check(seed, folder):
    spelling, path = Spelling(seed), folder / f"spelling_{seed}.py"
    path.write_text(spelling.source)
    specification = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)

    def make(steps):
        return [sequence(steps).movedim(0, spelling.axis).contiguous() for _ in range(2)]

    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is not fused")
        # Steps run as written until the states have their shapes, and at each end of a branch on the step's number.
        assert_fused(module.Model(), make, trains=seed % 4 > 0, spare=5, loops=spelling.loops, lengths=(12, 12, 17))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.thorough(but_every=2)
def test_it_is_fused_and_gives_what_the_plain_loop_gives(seed, tmp_path):
    check(seed, tmp_path)


def main(first, count):
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            try:
                check(seed, Path(folder))
            except Exception:
                failed.append(seed)
                print(f"# Seed {seed}\n{Spelling(seed).source}\n{traceback.format_exc(limit=-3)}", flush=True)
            else:
                print(f"# Seed {seed} passes", flush=True)
    print(f"{len(failed)} of {count} seeds fail: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
