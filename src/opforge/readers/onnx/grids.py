"""Operators whose result follows from positions: triangles, one-hot vectors, blocks of pixels and sampled images."""

from opforge import ops
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, check_axis, known_shape, require_rank
from opforge.ops.grid_sampling import PADDINGS
from opforge.readers.formulas import affine_grid
from opforge.readers.nodes import traced
from opforge.readers.onnx.declarations import declared
from opforge.readers.onnx.site import Converter, Site, as_scalar, sizes


def _trilu(site: Site, x: Value, k: Value | None) -> Tensor:
    shape = known_shape("the input", x)
    if len(shape) < 2:
        raise ModelError(f"the input must have rank 2 or more, got {x.type}")
    rows, columns = (ops.arange(size, like=traced()) for size in shape[-2:])
    diagonals, first = columns - ops.expand_dims(rows, 1), 0 if k is None else as_scalar(k)
    kept = diagonals >= first if site.attrs["upper"] else diagonals <= first
    return ops.where(kept, x, ops.zeros((), dtype=x.dtype, like=x))


def _one_hot(site: Site, indices: Value, depth_input: Value, values: Value) -> Tensor:
    rank = len(known_shape("indices", indices)) + 1
    axis, depth = check_axis("axis", site.attrs["axis"], rank), ops.to_dim(ops.astype(as_scalar(depth_input), "int64"))
    off, on = ops.unstack(ops.reshape(values, (2,)))
    chosen = ops.expand_dims(ops.astype(indices, "int64"), axis)
    classes = ops.expand_dims(ops.arange(depth, like=traced()), range(1, rank - axis))
    return ops.where(ops.where(chosen < 0, chosen + depth, chosen) == classes, on, off)


def _block(site: Site) -> tuple[int, bool]:
    """The side of a block, and whether its pixels are further apart among the channels than the channels are."""
    side: int = site.attrs["blocksize"]
    require_at_least(side, 1, lambda: f"blocksize must be positive, got {side}")
    return side, site.attrs.choice("mode", "DCR", "CRD") == "DCR"


def _depth_to_space(site: Site, x: Value) -> Tensor:
    (batch, depth, height, width), (side, pixels_first) = require_rank("the input", x.type, 4), _block(site)
    require_equal(depth % side**2, 0, lambda: f"{depth} channels do not divide into blocks of {side} by {side}")
    channels = depth // side**2
    inner = (side, side, channels) if pixels_first else (channels, side, side)
    blocks = ops.reshape(x, (batch, *inner, height, width), allowzero=True)
    pixels = ops.transpose(blocks, (0, 3, 4, 1, 5, 2) if pixels_first else (0, 1, 4, 2, 5, 3))
    return ops.reshape(pixels, (batch, channels, height * side, width * side), allowzero=True)


def _space_to_depth(site: Site, x: Value) -> Tensor:
    (batch, channels, *image), (side, pixels_first) = require_rank("the input", x.type, 4), _block(site)
    for size in image:
        require_equal(size % side, 0, f"a size of {size} does not divide into blocks of {side}")
    height, width = (size // side for size in image)
    pixels = ops.reshape(x, (batch, channels, height, side, width, side), allowzero=True)
    blocks = ops.transpose(pixels, (0, 3, 5, 1, 2, 4) if pixels_first else (0, 1, 3, 5, 2, 4))
    return ops.reshape(blocks, (batch, channels * side**2, height, width), allowzero=True)


def _grid_sample(site: Site, x: Value, grid: Value) -> Tensor:
    # Until opset 20 the modes were named for two axes.
    modes = ("linear", "nearest", "cubic") if site.opset >= 20 else ("bilinear", "nearest", "bicubic")
    return ops.grid_sample(
        x,
        grid,
        mode=site.attrs.choice("mode", *modes).removeprefix("bi"),
        padding=site.attrs.choice("padding_mode", *PADDINGS),
        align_corners=site.attrs.choice("align_corners", 0, 1),
    )


@declared("GridSample", "X Grid -> Y", mode="bilinear", padding_mode="zeros", align_corners=0)
def _contrib_grid_sample(site: Site, x: Value, grid: Value) -> Tensor:
    return _grid_sample(site._replace(opset=16), x, grid)


def _affine_grid(site: Site, theta: Value, size: Value) -> Tensor:
    shape = sizes("size", size)
    if len(shape) not in (4, 5):
        raise ModelError(f"size must have 4 or 5 entries, got {len(shape)}")
    return affine_grid(theta, shape[2:], site.attrs.choice("align_corners", 0, 1))


CONVERTERS: dict[str, Converter] = {
    "AffineGrid": _affine_grid,
    "DepthToSpace": _depth_to_space,
    "GridSample": _grid_sample,
    "OneHot": _one_hot,
    "SpaceToDepth": _space_to_depth,
    "Trilu": _trilu,
}
