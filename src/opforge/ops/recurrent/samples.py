"""Samples for the recurrent operators."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opforge.core.errors import ArgumentError, DTypeError, LengthError, ShapeError
from opforge.core.operator import Sample
from opforge.ops.recurrent.cells import BuiltIn
from opforge.ops.recurrent.signature import Operands
from opforge.ops.sampling import ints, strided, values


def random_operands(
    cell: BuiltIn,
    lengths: list[int],
    steps: int = 4,
    features: int = 3,
    hidden: int = 5,
    directions: int = 2,
    seq_axis: int = 1,
    dtype: str = "float32",
) -> Operands:
    rows, width = len(lengths), cell.gates * hidden
    shapes = [
        (rows, steps, features) if seq_axis else (steps, rows, features),
        (directions, width, features),
        (directions, width, hidden),
        *[(directions, width)] * 2,
        *[(directions, rows, hidden)] * len(cell.states),
    ]
    scales = [1, max(features, 1) ** -0.5, hidden**-0.5, 0.5, 0.5, 1, 1]
    x, *rest = (
        values(*shape, dtype=dtype, seed=seed, low=-scales[seed], high=scales[seed])
        for seed, shape in enumerate(shapes)
    )
    return Operands(x, ints(lengths), *rest)


def layer_samples(cell: BuiltIn) -> Iterator[Sample]:
    def sample(operands: Operands, *without: str, **keywords: Any) -> Sample:
        operands = operands._replace(**dict.fromkeys(without))
        more = {name: keywords.pop(name) for name in ("resets", "w_hr") if name in keywords}
        return Sample(*operands.present, *more.values(), given=(*operands.given, *more), **keywords)

    usual = random_operands(cell, [4, 0, 2])
    one_way = random_operands(cell, [3, 4], directions=1)
    yield sample(usual)
    yield sample(usual, "b_ih", "b_hh", *cell.states)
    yield sample(usual, "lengths", "b_ih")
    yield sample(one_way, "b_hh", "h0")
    yield sample(one_way, reverse=True)
    yield sample(one_way, "lengths")
    yield sample(random_operands(cell, [1, 4, 3], seq_axis=0), seq_axis=0)
    yield sample(random_operands(cell, [2, 1], steps=2, features=9, hidden=17, dtype="float64"))
    yield sample(random_operands(cell, [2, 1], dtype="float16"))
    yield sample(Operands(*(None if operand is None else strided(operand) for operand in usual)))
    yield sample(usual._replace(x=np.where(np.arange(4)[:, None] < usual.lengths[:, None, None], usual.x, np.nan)))
    yield sample(random_operands(cell, []))
    yield sample(random_operands(cell, [0, 0], steps=0))
    resets = np.array([[0, 1, 0, 1], [1, 0, 0, 0], [1, 0, 1, 0]], bool)
    yield sample(usual, resets=resets)
    if cell.name == "rnn":
        yield sample(usual, activation="relu")
        yield sample(usual, activation="gelu", error=ArgumentError, match="'tanh' or 'relu'")
    if cell.name == "lstm":
        projected = usual._replace(w_hh=usual.w_hh[..., :2], h0=usual.h0[..., :2])
        yield sample(projected, w_hr=values(2, 2, 5) / 3)
        yield sample(projected, "lengths", w_hr=values(2, 2, 5) / 3)
        yield sample(usual, w_hr=values(2, 2, 5), error=ShapeError, match="w_hr must be [D, P, H]")
    if cell.name == "gru":
        yield sample(usual, reset_after=False)
        yield sample(one_way, "b_ih", reverse=True, reset_after=False)
    yield sample(usual._replace(lengths=ints([4, 5, 2])), error=LengthError, match="row 1")
    yield sample(usual._replace(lengths=ints([4, 2])), error=ShapeError, match="lengths has 2 entries")
    yield sample(usual._replace(w_ih=usual.w_ih[..., :2]), error=ShapeError, match="w_ih must be [D,")
    yield sample(usual._replace(h0=usual.h0[:1]), error=ShapeError, match="h0 must be [D, B, H]")
    yield sample(usual._replace(x=usual.x[0]), error=ShapeError, match="x must have rank 3")
    yield sample(usual._replace(x=usual.x.astype(np.float64)), error=DTypeError, match="same dtype")
    yield sample(usual, resets=resets.T, error=ShapeError, match="resets must be shaped like")
    yield sample(usual, resets=resets * 1.0, error=DTypeError, match="resets must be bool")
    yield sample(usual, reverse=True, error=ArgumentError, match="single direction")
    yield sample(usual, seq_axis=2, error=ShapeError, match="seq_axis must be")
