import pytest

from tests.compiler.random_loops import check

# The later seeds once found a fault.
SEEDS = [*range(16), 23, 91]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_loop_agrees_with_pytorch_in_float64(seed):
    check(seed)
