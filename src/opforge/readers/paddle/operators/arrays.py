"""Operators on tensor arrays. Each one that changes an array returns the new one."""

from opforge import ops
from opforge.core.errors import ModelError
from opforge.core.types import Tensor, check_axis, known_shape
from opforge.readers.paddle.arguments import AnyArray, Operand, Sizes, Unused, as_index
from opforge.readers.paddle.arrays import Tail, TensorArray
from opforge.readers.paddle.operators.indexing import BOUNDS, slice_bound
from opforge.readers.paddle.table import reads


@reads("create_array")
def create_array(*, dtype: Unused) -> TensorArray:
    return TensorArray()


@reads(legacy="lod_array_length", pir="array_length", array="X")
def array_length(array: AnyArray) -> Tensor:
    return ops.reshape(array.length(), (1,))


@reads(legacy="read_from_array", pir="array_read", array="X")
def array_read(array: AnyArray, i: Sizes) -> Tensor:
    return array.read(as_index(i))


@reads(legacy="write_to_array", pir="array_write_")
def array_write(array: AnyArray, x: Operand, i: Sizes) -> TensorArray | Tail:
    written: TensorArray | Tail = array.write(as_index(i), x)
    return written


@reads("slice_array_dense", array="Input", rest="EndsTensor EndsTensorList ends axes decrease_axis", **BOUNDS)
def element(array: AnyArray, starts: Sizes, *, rest: Unused) -> Tensor:
    return array.read(as_index(starts))


@reads("slice_array", array="Input", rest="axes decrease_axis", **BOUNDS)
def elements(array: AnyArray, starts: Sizes, ends: Sizes, *, rest: Unused) -> TensorArray:
    whole: TensorArray = array.whole()
    ((start,), (end,)) = starts, ends
    return whole.between(slice_bound(start, whole.count, 1), slice_bound(end, whole.count, 1))


@reads(pir="array_pop", results="Array Out")
def array_pop(array: AnyArray, *, index: int) -> tuple[TensorArray, Tensor]:
    whole = array.whole()
    later = () if index == -1 else whole.between(index + 1, None).parts
    return TensorArray((*whole.between(None, index).parts, *later)), whole.read(as_index([index]))


@reads(legacy="tensor_array_to_tensor", pir="array_to_tensor", results="Out OutIndex", array="X")
def array_to_tensor(array: AnyArray, *, axis: int = 0, use_stack: bool = False) -> tuple[Tensor, Tensor]:
    """The elements, stacked or joined, and the size of each along `axis`."""
    whole = array.whole()
    if use_stack:
        return ops.moveaxis(whole.stacked(), 0, axis), None
    if not whole.parts:
        raise ModelError("the array is read before anything writes it")
    pieces, sizes = [], []
    for data, is_stack in whole.parts:
        count, *shape = known_shape("an element", data) if is_stack else (1, *known_shape("an element", data))
        along = check_axis("axis", axis, len(shape))
        sizes.append(ops.full((count,), ops.astype(ops.from_dims(shape[along], like=data), "int32"), like=data))
        shape[along] *= count
        pieces.append(ops.reshape(ops.moveaxis(data, 0, along), shape, allowzero=True) if is_stack else data)
    return ops.concat(pieces, axis), ops.concat(sizes)
