"""Reading and storing at positions that are data."""

import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
from building import LEGACY, RELEASE, parameter, raw
from edges import fixed

PADDINGS = ("zeros", "border", "reflection")


def grid_sampling(data):
    image, plane = data("B", 2, 3, "T"), data("B", 2, "T", 2, low=-3.5, high=3.5)
    volume, space = data("B", 1, 1, 3, "T"), data("B", 2, 1, "T", 3, low=-1.4, high=1.4)
    for how in itertools.product(("bilinear", "nearest"), PADDINGS, (False, True)):
        yield f"image, {how}", F.grid_sample(image, plane, *how)
        yield f"volume, {how}", F.grid_sample(volume, space, *how)
    for aligned in (False, True):
        yield f"affine_grid, {aligned}", F.affine_grid(data("B", 2, 3), paddle.shape(image).astype("int32"), aligned)
        yield f"affine_grid of a volume, {aligned}", F.affine_grid(data(2, 3, 4), [2, 1, 2, 3, 4], aligned)
    # A rectifier: the image says where to read it.
    theta = paddle.tanh(image.mean([2, 3]) @ parameter(2, 6)).reshape([-1, 2, 3])
    yield "spatial transformer", F.grid_sample(image, F.affine_grid(theta, paddle.shape(image).astype("int32")))


def grid_ties(data):
    """Eighths fall on centres, on edges and between two elements."""
    steps = np.arange(-20, 21) / 8
    for rank in (2, 3):
        x = data(1, 1, *[1] * (rank - 1), 4)
        grid = fixed(data, np.pad(steps[:, None], [(0, 0), (0, rank - 1)]).reshape(1, *[1] * (rank - 1), -1, rank))
        for how in itertools.product(PADDINGS, (False, True)):
            yield f"nearest over {rank} axes, {how}", F.grid_sample(x, grid, "nearest", *how)


def _put(x, index, value, axis, reduce, include_self=True):
    """The operator alone. Paddle's function can broadcast or check only some dynamic shapes."""
    if not LEGACY:
        return paddle._C_ops.put_along_axis(x, index, value, axis, reduce, include_self)
    inputs, attrs = {"Input": x, "Index": index, "Value": value}, {"Reduce": reduce, "Include_self": include_self}
    return raw("put_along_axis", inputs, "Result", dtype=x.dtype, Axis=axis, **attrs)


def scattering(data):
    index = data("B", "W", dtype="int64", low=0, high=4)
    for dtype in ("float32", "int64"):
        x, value = data("B", 5, dtype=dtype), data("B", "W", dtype=dtype)
        for how in itertools.product(("assign", "add", "mean", "mul", "amax", "amin"), (True, False)):
            yield f"{dtype}, {how}", _put(x, index, value, 1, *how)
    x, corner = data(3, 4, "T"), data(5, 2, 3, dtype="int32", low=0, high=3)
    yield "a corner, from a larger value", _put(x[0], corner[:, 0], data(6, "T"), 0, "multiply")
    if RELEASE >= (3, 3):
        yield "a corner of two axes", _put(x, corner, data(6, 3, "T"), 0, "multiply")
    yield "one for each row", _put(x, data(3, 1, "T", dtype="int64", low=0, high=4), x * 2, 1, "assign")
    static, single = data(2, 5), data(1, 2, dtype="int64", values=[[[3, 0]], [[4, 4]]])
    yield "broadcast", paddle.put_along_axis(static, single, data(1), -1, "add")
    if not LEGACY:
        yield "from the end", _put(static, -1 - single, static * 2, 1, "amax")
        yield "a number, dynamic", paddle.put_along_axis(data("B", 5), single, 1.5, 1)
        yield "in place", paddle._C_ops.put_along_axis_(static + 1, single, static, 1, "assign", True)
