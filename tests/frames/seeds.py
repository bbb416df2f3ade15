"""What the random tests share: choices that follow from a seed, and a command that tries many seeds."""

import sys

import numpy as np

from opforge.compiler.schedule.blocking import Machine
from tests.frames.guarded_frames import check

_MACHINES = [Machine(16, 16), Machine(16, 32), Machine(32, 16), Machine(64, 32)]


class Seeded:
    """A function of arrays that is built from random choices."""

    def __init__(self, seed):
        self.seed, self.random = seed, np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def check_as_frame(self, *inputs):
        check(self, *inputs, machine=_MACHINES[self.seed % 4], at_end=self.seed % 8 < 4)


def print_failures(check_seed, describe=lambda seed: ""):
    """Try the seeds that the command line gives as FIRST COUNT."""
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        try:
            check_seed(seed)
        except Exception as error:
            print(seed, repr(error)[:300], describe(seed), flush=True)
