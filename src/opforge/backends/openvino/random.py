"""Random numbers, from OpenVINO's one generator."""

import math
import secrets
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common.lowering import Translation
from opforge.backends.common.rules import vector
from opforge.core import dims
from opforge.core.dtypes import DType
from opforge.core.graph import Value
from opforge.core.types import Shape, Tensor


def uniform(t: Translation, like: Value, *, shape: Shape, dtype: DType, seed: int | None) -> Tensor:
    count = dims.product(shape)

    def stream(global_seed: int, op_seed: int) -> Tensor:
        inputs = [vector([count]), np.float32(0), np.float32(1)]
        attributes = {"global_seed": global_seed, "op_seed": op_seed, "output_type": dtype}
        return t.emit("RandomUniform", inputs, attributes, [(dtype, (count,))])[0]

    flat = stream(secrets.randbits(31) if seed is None else seed % 2**31, 1)
    if seed is None:
        # Seeds of 0 differ from one load to the next, but in OpenVINO 2026.5 not from one node to the next. The
        # fraction of the sum differs in both ways.
        flat = flat + stream(0, 0)
        flat = flat - ops.floor(flat)
    return ops.reshape(flat, shape, allowzero=True)


def normal(t: Translation, like: Value, *, shape: Shape, **attrs: Any) -> Tensor:
    """By the Box-Muller transform."""
    radius, angle = ops.unstack(uniform(t, like, shape=(2, *shape), **attrs))
    return ops.sqrt(ops.abs(ops.log(1 - radius)) * 2) * ops.cos(angle * math.tau)
