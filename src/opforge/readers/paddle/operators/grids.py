"""Reading an image at computed positions, as spatial transformers and the rectifiers of text recognisers do."""

from typing import Literal

from opforge import ops
from opforge.core.types import Tensor
from opforge.ops.grid_sampling import GRID_SAMPLE, brought_inside, grid_positions, weighted_sum
from opforge.ops.resizing import real_size
from opforge.readers import formulas
from opforge.readers.paddle.arguments import Data, Dims, Writer
from opforge.readers.paddle.operators.activations import rounded_away
from opforge.readers.paddle.table import reads


@reads(legacy="grid_sampler", pir="grid_sample", results="Output")
def grid_sample(
    x: Data,
    grid: Data,
    *,
    mode: Literal["bilinear", "nearest"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = True,
    release: Writer,
) -> Tensor:
    if mode == "bilinear":
        return ops.grid_sample(x, grid, padding=padding_mode, align_corners=align_corners)
    GRID_SAMPLE.output_types([x.type, grid.type], {"mode": mode, "padding": padding_mode, "align_corners": False})
    neighbours = []
    for size, positions in zip(x.shape[2:], grid_positions(x, grid, align_corners), strict=True):
        # Paddle reflects a position before it rounds it, where ONNX rounds first.
        positions = brought_inside(positions, size, padding_mode, align_corners)
        place = ops.round(positions) if release >= (3, 2) else rounded_away(positions)
        if release < (3, 2) and x.ndim == 5:
            place = ops.where((positions < 0) | (positions > real_size(size - 1, positions)), -1, place)
        neighbours.append([(place, None)])
    return weighted_sum(x, neighbours)


@reads("affine_grid", results="Output", output_shape="OutputShape output_shape")
def affine_grid(theta: Data, output_shape: Dims, *, align_corners: bool = True) -> Tensor:
    return formulas.affine_grid(theta, output_shape[2:], align_corners)
