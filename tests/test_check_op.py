"""`check_op` notices an operator that goes wrong only on empty inputs."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.core.conditions import require_at_least
from opforge.ops.sampling import values
from opforge.testing import check_op


def doubling(**rules):
    right = {"infer": lambda x: x, "decompose": lambda x: x + x, "samples": lambda: [of.Sample(values(2, 5))]}
    return of.Operator("double", reference=lambda x: np.asarray(x * 2), **right | rules)


def refusing_empty_rows(applies):
    def infer(x):
        if x.shape is not None and applies(x.shape[1]):
            require_at_least(x.shape[1], 1, lambda: "the rows are empty")
        return x

    return infer


def test_an_operator_may_take_empty_inputs_or_refuse_them_everywhere():
    check_op(doubling())
    check_op(doubling(infer=refusing_empty_rows(lambda size: True)))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"infer": refusing_empty_rows(lambda size: not isinstance(size, int))}, "a graph refuses"),
        ({"infer": refusing_empty_rows(lambda size: isinstance(size, int))}, "a graph takes"),
        ({"decompose": lambda x: x + x + 0 * ops.max(x)}, "a graph refuses"),
    ],
)
def test_calls_and_graphs_must_agree_on_empty_inputs(rules, message):
    with pytest.raises(AssertionError, match=message):
        check_op(doubling(**rules))
