"""MindSpore's operators in terms of ours.

A converter's parameters are the operator's arguments, in MindSpore's order and under its names. Depending on the
operator and the release, a file passes the later ones as constant inputs or as attributes; either reaches the same
parameter. A tensor is a traced value, a scalar is a Python number or a dim, and a tuple or list is a Python tuple.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dims import Dim, Size
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, as_int, as_size, check_axis, format_shape, known_shape
from opforge.readers import limits
from opforge.readers.formulas import as_matrix, integer_power, running_sum, squeeze_ones, wrapped
from opforge.readers.mindir import control, images, recurrent
from opforge.readers.mindir.arguments import known, require_channels_first
from opforge.readers.mindir.schema import argument_dtype
from opforge.readers.nodes import traced

# What `Cross` holds when no axis was given.
_DEFAULT_AXIS = -65530


def _size(argument: Any) -> Size:
    return as_size("a scalar operator", "its operand", argument)


def _on_sizes(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda x, y: function(_size(x), _size(y))


def _on_scalars(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def convert(x: Any, y: Any) -> Any:
        result = function(*[number if isinstance(number, float) else _size(number) for number in (x, y)])
        if isinstance(result, int) and not -(2**63) <= result < 2**63:
            raise ModelError(f"the result, {result}, overflows int64")
        return result

    return convert


def _item(sequence: Any, index: Any) -> Any:
    if not isinstance(sequence, tuple):
        raise ModelError("its first input is not a tuple or list")
    return sequence[as_int("getitem", "the index", index)]


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: function(x, y)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, axis: Any = (), keep_dims: bool = False, skip_mode: bool = False) -> Tensor:
        axis = known(axis)
        if axis == () and skip_mode:
            return x
        # MindSpore lets a scalar be reduced along axis 0.
        result = function(x, axis=None if axis == () or x.ndim == 0 else axis, keepdims=keep_dims)
        # NumPy's rule widens a sum of small integers, and MindSpore's does not.
        return ops.astype(result, x.dtype) if dtypes.is_integer(result.dtype) else result

    return convert


def _power(x: Tensor, y: Any) -> Tensor:
    if dtypes.is_integer(x.dtype) and (dtypes.is_integer(y.dtype) if isinstance(y, Value) else isinstance(y, int)):
        return integer_power(x, y if isinstance(y, Value) else np.asarray(y))
    return ops.pow(x, y)


def _times_scalar(x: Tensor, y: Any) -> Tensor:
    return ops.multiply(x, wrapped(y, x.dtype) if dtypes.is_integer(x.dtype) and isinstance(y, int) else y)


def _squeeze(x: Tensor, axis: Any = ()) -> Tensor:
    return ops.squeeze(x) if axis == () else squeeze_ones(x, axis if isinstance(axis, tuple) else (axis,))


def _cross(a: Tensor, b: Tensor, dim: int = _DEFAULT_AXIS) -> Tensor:
    # MindSpore does not broadcast here: at run time it returns garbage for inputs of different shapes.
    first, second = known_shape("cross", a), known_shape("cross", b)
    problem = f"Cross: both inputs must have one shape, got {format_shape(first)} and {format_shape(second)}"
    if len(first) != len(second):
        raise ModelError(problem)
    shape = tuple([require_equal(m, n, problem) for m, n in zip(first, second, strict=True)])
    a, b = (x if x.shape == shape else ops.reshape(x, shape, allowzero=True) for x in (a, b))
    return ops.cross(a, b, axis=None if dim == _DEFAULT_AXIS else dim)


def _broadcast_to(x: Tensor, shape: Any) -> Tensor:
    sizes, own = known(shape), known_shape("broadcast_to", x)
    if -1 in sizes[: max(len(sizes) - len(own), 0)]:
        raise ModelError(f"a -1 in shape {format_shape(sizes)} has no axis of the input to copy")
    return ops.broadcast_to(x, [own[axis - len(sizes)] if size == -1 else size for axis, size in enumerate(sizes)])


def _cumulative_sum(x: Tensor, axis: Any, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return running_sum(x, known(axis), exclusive=exclusive, reverse=reverse)


def _gather(x: Tensor, indices: Tensor, axis: Any, batch_dims: int = 0) -> Tensor:
    if batch_dims == 0:
        return ops.gather(x, indices, known(axis))
    shape, picks = known_shape("gather", x), known_shape("gather", indices)
    axis = check_axis("axis", known(axis), len(shape))
    batch = batch_dims + len(picks) if batch_dims < 0 else batch_dims
    if not 0 <= batch <= min(axis, len(picks)):
        raise ModelError(f"batch_dims={batch_dims} does not fit axis={axis} and indices of rank {len(picks)}")
    for m, n in zip(shape[:batch], picks, strict=False):
        require_equal(m, n, lambda: "Gather: the input and the indices must have the same batch sizes")
    # With the other index axes merged, this is one index per output element.
    spread = (*picks[:batch], *[1] * (axis - batch), dims.product(picks[batch:]), *[1] * (len(shape) - axis - 1))
    taken = ops.take_along_axis(x, ops.reshape(indices, spread, allowzero=True), axis)
    return ops.reshape(taken, (*shape[:axis], *picks[batch:], *shape[axis + 1 :]), allowzero=True)


def _strided_slice(
    x: Tensor,
    begin: Any,
    end: Any,
    strides: Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    key: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(known(begin), known(end), known(strides), strict=True)):
        bit = 1 << position
        if ellipsis_mask & bit:
            key.append(...)
        elif new_axis_mask & bit:
            key.append(None)
        elif shrink_axis_mask & bit:
            # Unlike TensorFlow, MindSpore applies `begin_mask` here too.
            key.append((0 if step > 0 else -1) if begin_mask & bit else start)
        else:
            key.append(slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step))
    return x[tuple(key)]


def _slice(x: Tensor, begin: Any, size: Any) -> Tensor:
    key = []
    for start, count, whole in zip(known(begin), known(size), known_shape("Slice", x), strict=True):
        stop = whole if count == -1 else start + count
        for least in (start, stop - start, whole - stop):
            require_at_least(least, 0, "Slice: begin and size must lie within the input")
        key.append(slice(start, stop))
    return x[tuple(key)]


def _range(start: Any, end: Any, step: Any, maxlen: int = 0) -> Tensor:
    """`maxlen` only sizes MindSpore's own buffer."""
    if isinstance(start, Value):
        return ops.arange(known(start), known(end), known(step), dtype=start.dtype, like=start)
    return ops.arange(start, end, step, dtype="float32" if isinstance(start, float) else "int64", like=traced())


def _matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return ops.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b)


def _dense(x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    product = ops.matmul(x, ops.transpose(weight))
    return product if bias is None else ops.add(product, bias)


def _bias_add(x: Tensor, bias: Tensor, format: Any = "NCHW") -> Tensor:
    require_channels_first(format)
    return ops.add(x, ops.expand_dims(bias, range(1, len(known_shape("BiasAdd", x)) - 1)))


def _split(x: Tensor, axis: int = 0, output_num: int = 1) -> tuple[Tensor, ...]:
    limits.check_result_count(as_int("split", "output_num", output_num))
    return ops.split(x, output_num, axis)


def _unstack(x: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    limits.check_result_count(known_shape("unstack", x)[axis].__index__())
    return ops.unstack(x, axis)


def _softmax(x: Tensor, axis: Any = -1) -> Tensor:
    (axis,) = axis if isinstance(axis, tuple) else (axis,)
    return ops.softmax(x, axis=axis)


def _natural(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """For `Exp` and `Log`, where a base of -1 stands for e."""

    def convert(x: Tensor, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> Tensor:
        if (base, scale, shift) != (-1, 1, 0):
            raise ModelError(f"base={base}, scale={scale}, shift={shift} is not supported, only -1, 1 and 0")
        return function(x)

    return convert


def _as_tensor(value: Any, dtype: Any = "float32") -> Tensor:
    """A scalar, a tuple of scalars or a tensor, in this dtype."""
    if isinstance(value, Dim) or (isinstance(value, tuple) and dims.symbols_of(value)):
        value = ops.from_dims(value)
    elif isinstance(value, tuple) and not all(isinstance(item, int | float) for item in value):
        raise ModelError("only a flat tuple of scalars can become a tensor")
    return ops.astype(value if isinstance(value, Value) else np.asarray(value), argument_dtype(dtype))


def _text(*parts: Any) -> str:
    return "".join(str(part) for part in parts if isinstance(part, str | int | float | Dim))[:500]


# Those whose first argument need not be a tensor.
_GENERAL: dict[str, Callable[..., Any]] = {
    # Structure
    "MakeTuple": lambda *items: items,
    "make_list": lambda *items: items,
    "TupleGetItem": _item,
    "list_getitem": _item,
    "Load": lambda parameter, monad: parameter,
    "Depend": lambda value, after: value,
    "UpdateState": lambda *effects: None,
    "Partial": lambda function, *arguments: functools.partial(function, *arguments),
    "Switch": control.switch,
    "raise": lambda type, *message: control.Raised(_text(*message[:1]) or _text(type)),
    "JoinedStr": _text,
    # Scalars
    "Shape": lambda x: known_shape("Shape", x),
    "ScalarAdd": _on_scalars(operator.add),
    "ScalarSub": _on_scalars(operator.sub),
    "ScalarMul": _on_scalars(operator.mul),
    "ScalarFloorDiv": _on_scalars(operator.floordiv),
    "ScalarMod": _on_scalars(operator.mod),
    "ScalarEq": _on_sizes(lambda x, y: control.is_zero(x - y)),
    "ScalarGe": _on_sizes(lambda x, y: control.is_not_negative(x - y)),
    "ScalarGt": _on_sizes(lambda x, y: control.is_not_negative(x - y - 1)),
    "ScalarLe": _on_sizes(lambda x, y: control.is_not_negative(y - x)),
    "ScalarLt": _on_sizes(lambda x, y: control.is_not_negative(y - x - 1)),
    "BoolNot": control.negation,
    "ScalarToTensor": _as_tensor,
    "TupleToTensor": _as_tensor,
    # Making tensors
    "Cast": lambda x, dtype: _as_tensor(x, dtype),
    "Ones": lambda shape, dtype: ops.ones(known(shape), dtype=argument_dtype(dtype), like=traced()),
    "Zeros": lambda shape, dtype: ops.zeros(known(shape), dtype=argument_dtype(dtype), like=traced()),
    "Range": _range,
}

ON_TENSORS: dict[str, Callable[..., Any]] = {
    "OnesLike": _unary(ops.ones_like),
    "ZerosLike": _unary(ops.zeros_like),
    # Moving data
    "ReverseSequence": lambda x, lengths, seq_dim, batch_dim=0: ops.reverse_sequence(
        x, lengths, seq_axis=seq_dim, batch_axis=batch_dim
    ),
    "ReverseV2": lambda x, axis: ops.reverse(x, axis),
    "Reshape": lambda x, shape: ops.reshape(x, shape, allowzero=True),
    "Flatten": lambda x: as_matrix(x, 1),
    "ExpandDims": lambda x, axis: ops.expand_dims(x, known(axis)),
    "Squeeze": _squeeze,
    "Transpose": lambda x, perm: ops.transpose(x, known(perm)),
    "BroadcastTo": _broadcast_to,
    "Concat": lambda tensors, axis=0: ops.concat(tensors, axis),
    "Stack": lambda tensors, axis=0: ops.stack(tensors, axis),
    "Split": _split,
    "Unstack": _unstack,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "Gather": _gather,
    "GatherNd": _binary(ops.gather_nd),
    "Select": lambda condition, x, y: ops.where(condition, x, y),
    # Arithmetic
    "Cross": _cross,
    "MatMul": _matmul,
    "BatchMatMul": _matmul,
    "Dense": _dense,
    "BiasAdd": _bias_add,
    "CumSum": _cumulative_sum,
    "ReduceSum": _reduction(ops.sum),
    "ReduceMean": _reduction(ops.mean),
    "ReduceMax": _reduction(ops.max),
    "ReduceMin": _reduction(ops.min),
    "Argmax": lambda x, axis=-1, output_type="int32": ops.astype(
        ops.argmax(x, known(axis)), argument_dtype(output_type)
    ),
    "Softmax": _softmax,
    "LogSoftmax": lambda x, axis=-1: ops.log_softmax(x, axis=axis),
    "Add": _binary(ops.add),
    "Sub": _binary(ops.subtract),
    "Mul": _binary(ops.multiply),
    "Muls": _times_scalar,
    "Div": _binary(ops.divide),
    "RealDiv": _binary(ops.divide),
    "Pow": _power,
    "Maximum": _binary(ops.maximum),
    "Minimum": _binary(ops.minimum),
    "Equal": _binary(ops.equal),
    "NotEqual": _binary(ops.not_equal),
    "Less": _binary(ops.less),
    "LessEqual": _binary(ops.less_equal),
    "Greater": _binary(ops.greater),
    "GreaterEqual": _binary(ops.greater_equal),
    "LogicalAnd": _binary(ops.logical_and),
    "LogicalOr": _binary(ops.logical_or),
    "LogicalNot": _unary(ops.logical_not),
    "Neg": _unary(ops.negative),
    "Abs": _unary(ops.abs),
    "Exp": _natural(ops.exp),
    "Log": _natural(ops.log),
    "Sqrt": _unary(ops.sqrt),
    "Square": _unary(ops.square),
    "ReLU": _unary(ops.relu),
    "Sigmoid": _unary(ops.sigmoid),
    "Tanh": _unary(ops.tanh),
    **images.CONVERTERS,
    **recurrent.CONVERTERS,
}

OPERATORS = _GENERAL | ON_TENSORS

# For each operator, the attributes that its converter does not take, with the one value that is supported.
FIXED_ATTRIBUTES = images.FIXED_ATTRIBUTES | recurrent.FIXED_ATTRIBUTES

IGNORED_ATTRIBUTES = frozenset(
    {
        # For MindSpore's compiler.
        *("input_names", "output_names", "primitive_target", "op_adaptation_processed", "variable_length_inputs"),
        *("side_effect_io", "side_effect_propagate", "cust_aicpu"),
        # Copies of what the inputs or other attributes say.
        *("N", "num", "inputNums", "num_split", "size_splits", "T", "SrcT", "DstT", "data_format"),
        *("transpose_x1", "transpose_x2", "adj_x1", "adj_x2"),
    }
)
