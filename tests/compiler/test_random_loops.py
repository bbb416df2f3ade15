import pytest

from tests.compiler.loose_loops import LooseLoop
from tests.compiler.random_loops import RandomLoop, check

# The later seeds once found a fault.
SEEDS = [*range(16), 23, 91, 3363]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_loop_agrees_with_pytorch_in_float64(seed):
    check(RandomLoop(seed))


@pytest.mark.parametrize("seed", range(8))
def test_so_does_one_without_a_batch_axis(seed):
    check(LooseLoop(seed))
