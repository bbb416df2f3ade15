import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from tests.backends.routes import typed


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("i,j->ji", [(3,), (4,)]),
        ("ij,jA", [(2, 3), (3, 4)]),
        ("...ij, ...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...,i...->...", [(3, 2), (3, 4, 2)]),
        ("ii", [(3, 3)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("ijij,j->i", [(2, 3, 2, 3), (3,)]),
        ("ab,cd,bc->da", [(2, 3), (4, 5), (3, 4)]),
        ("ij,ij,ij->", [(2, 1), (1, 3), (2, 3)]),
        ("ijk,k->j", [(2, 3, 4), (4,)]),
        (",i->i", [(), (3,)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
        ("ij->ij", [(2, 3)]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_against_numpy(equation, shapes, dtype):
    operands = [values(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    expected = np.asarray(np.einsum(equation, *operands))
    assert_matches(ops.einsum(equation, *operands), expected)
    graph = of.trace(lambda *xs: ops.einsum(equation, *xs), *typed(*operands, symbolic=True))
    assert_matches(of.compile(graph)(*operands), [expected])


@pytest.mark.parametrize(
    ("equation", "error", "match"),
    [
        ("ij,jk", of.ArgumentError, "names 2 operand"),
        ("i1", of.ArgumentError, "must be letters"),
        ("ij->ii", of.ArgumentError, "distinct labels"),
        ("ij->k", of.ArgumentError, "distinct labels"),
        ("ijk", of.ShapeError, "does not fit rank 2"),
        ("i...->i", of.ShapeError, "does not fit an ellipsis"),
        ("ii", of.ShapeError, "must agree"),
    ],
)
def test_bad_equations(equation, error, match):
    with pytest.raises(error, match=match):
        ops.einsum(equation, values(2, 3))
