"""A few of the random programs that `differential.py` can check by the thousand."""

import pytest

from tests.backends.differential import check_program
from tests.backends.random_graphs import random_program


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.thorough(but_every=2)
def test_random_graph(seed):
    check_program(random_program(seed), seed)
