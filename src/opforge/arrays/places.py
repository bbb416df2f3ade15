"""Where a call on another library's arrays runs, and the checks that come before it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opforge.core.dtypes import DType, is_integer, name_of
from opforge.core.errors import ArgumentError, DTypeError
from opforge.core.kinds import dtype_of
from opforge.core.lengths import check_lengths
from opforge.core.operator import Attrs, Operator
from opforge.core.plans import PlanCache
from opforge.core.types import Array, Tensor, TensorType

# An array's data where it can be read with no transfer and no stall, else None.
Peek: TypeAlias = Callable[[Tensor], Array | None]

# What stands in for a 64-bit type on a device that lacks it.
NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}

_types = PlanCache()


class Place(NamedTuple):
    """An array-API namespace, one of its devices, and the part of `NARROWED` that applies there."""

    xp: Any
    device: Any
    narrowed: Mapping[str, str]

    def stored(self, dtype: DType) -> DType:
        """The dtype that holds values of `dtype` here."""
        return np.dtype(self.narrowed[name_of(dtype)]) if name_of(dtype) in self.narrowed else dtype

    def native(self, dtype: DType) -> Any:
        name = name_of(self.stored(dtype))
        if not hasattr(self.xp, name):
            raise DTypeError(f"{self.xp.__name__} has no dtype {name}")
        return getattr(self.xp, name)

    def fitted(self, data: Array) -> Array:
        """Host data in its stored dtype. Floats may be rounded, but integers never wrap."""
        with np.errstate(over="ignore"):
            stored: Array = data.astype(self.stored(data.dtype.newbyteorder("=")), copy=False)
        if stored is not data and is_integer(stored.dtype) and not np.array_equal(stored, data):
            raise ArgumentError(
                f"the value {data[stored != data][0]} does not fit {stored.dtype}, the widest integer type that "
                f"{self.xp.__name__} has here"
            )
        return stored

    def constant(self, data: Array) -> Tensor:
        data = self.fitted(data)
        return self.xp.asarray(data, dtype=self.native(data.dtype), device=self.device)


def check_call(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, peek: Peek) -> tuple[TensorType, ...]:
    """Run inference, and as much of the value check as the visible data allows. Returns the outputs' types."""
    key = (op, *attrs.items(), op.exact_attrs(attrs), *[(dtype_of(x), x.shape) for x in inputs])
    outputs: tuple[TensorType, ...] = _types.get(key) or _types.keep(
        key, op.output_types([TensorType(dtype_of(x), x.shape) for x in inputs], attrs)
    )
    if op.check_values is None:
        return outputs
    seen = [x if type(x) is np.ndarray else peek(x) for x in inputs]
    if all(data is not None for data in seen):
        op.check_values(*seen, **attrs)
    elif (use := find_lengths(op, inputs, attrs)) is not None:
        if (lengths := seen[use[0]]) is not None:
            check_lengths(op.label, lengths, use[1])
    elif op.host_inputs == ("indices",) and all(seen[p] is not None for p in op.host_positions(attrs, len(inputs))):
        check_visible_values(op, inputs, seen, attrs)
    return outputs


def check_visible_values(op: Operator, inputs: Sequence[Tensor], seen: Sequence[Array | None], attrs: Attrs) -> None:
    """Run the value check with zeros for the inputs not `seen`: lengths and indices are checked against shapes."""
    assert op.check_values is not None
    arrays = [
        np.broadcast_to(np.zeros((), dtype_of(x)), x.shape) if data is None else data
        for x, data in zip(inputs, seen, strict=True)
    ]
    op.check_values(*arrays, **attrs)


def find_lengths(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> tuple[int, int] | None:
    """The position of a call's lengths, and the size of their axis."""
    use = None if op.lengths is None else op.lengths(inputs, attrs)
    return None if use is None else (next(p for p, x in enumerate(inputs) if x is use[0]), use[1])


def gather_on_device(
    op: Operator, inputs: Sequence[Tensor], attrs: Attrs, place: Place, device_of: Callable[[Tensor], Any], peek: Peek
) -> list[Tensor]:
    """The inputs with host lengths and indices moved to `place`. A device of None goes with any other."""
    tensors = []
    for position, x in enumerate(inputs):
        if type(x) is not np.ndarray and place.device is not None and device_of(x) not in (None, place.device):
            data = peek(x) if position in op.host_positions(attrs, len(inputs)) else None
            if data is None:
                name = op.input_names(attrs, len(inputs))[position]
                raise mixed_devices(op, f"{name} is on {device_of(x)}", f"others are on {place.device}")
            x = data
        tensors.append(place.constant(x) if type(x) is np.ndarray else x)
    return tensors


def mixed_devices(op: Operator, one: str, other: str) -> ArgumentError:
    return ArgumentError(f"{op.label}: inputs must be on one device, but {one} and {other}")


def not_on_host(what: str, where: object) -> ArgumentError:
    return ArgumentError(f"{what} on {where} is needed on the host; opforge does not move it for you")


def host_only(op: Operator, where: object) -> ArgumentError:
    return ArgumentError(
        f"{op.label}: the operator has no decomposition, so it runs only on the CPU, but its inputs are on {where}; "
        "move them, or give the operator a `decompose` rule"
    )
