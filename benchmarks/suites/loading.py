"""The time to load PP-OCRv5, from files in the page cache to a graph.

The model is not part of the project: the row exists when OPFORGE_TEST_DATA names the folder that holds it.
"""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import opforge as of
from benchmarks.harness import OURS, Contender, Result, Row

TARGET_SECONDS = 2


def rows() -> Iterator[Row]:
    if "OPFORGE_TEST_DATA" in os.environ:
        folder = Path(os.environ["OPFORGE_TEST_DATA"], "models", "real", "ppocr_v5_rec_pir")
        yield Row("load PP-OCRv5", Contender(functools.partial(of.load, folder)), {})


def notes(results: Sequence[Result]) -> str:
    met = all(result.seconds[OURS] < TARGET_SECONDS for result in results)
    return f"The target is under {TARGET_SECONDS} s{'' if met else ', **missed**'}. Importing the reader is not timed."
