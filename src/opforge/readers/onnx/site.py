"""What a converter is given, and how it reads the operands that ONNX passes as tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from opforge import ops
from opforge.core import dims
from opforge.core.conditions import require_equal
from opforge.core.dims import Size
from opforge.core.errors import ModelError
from opforge.core.folding import MAX_ENTRIES, entries_of
from opforge.core.graph import Value
from opforge.core.types import Tensor, format_shape, require_rank
from opforge.readers.limits import check_result_count
from opforge.readers.nodes import Attributes
from opforge.readers.onnx.sequence import Item

# `converter(site, *inputs)` returns a tensor, a `TensorSequence`, or a list of them. An absent input is None.
Converter: TypeAlias = Callable[..., Any]


class Surroundings(Protocol):
    """The graph that a node stands in. Both conversions add to the active trace."""

    @property
    def is_one(self) -> Mapping[Size, bool]:
        """The sizes of which it has been settled, on the way here, whether they are 1."""

    def branch(self, graph: Any, inputs: Sequence[Item] = ()) -> list[Item]:
        """The outputs of a graph nested in the node."""

    def rest(self, results: Sequence[Item], is_one: Mapping[Size, bool] | None = None) -> list[Item]:
        """The outputs of the surrounding graph, given the node's results."""

    def may_repeat(self) -> bool:
        """Whether converting nodes again is still affordable."""


class Site(NamedTuple):
    """One node. `attrs` has the specification's defaults, and `wanted` says which of its outputs have names."""

    attrs: Attributes
    opset: int
    wanted: tuple[bool, ...]
    surroundings: Surroundings


class Finished(NamedTuple):
    """From a converter that has also converted the nodes after its own: the outputs of the whole graph."""

    outputs: Sequence[Item]


def entries(what: str, tensor: Value) -> list[Any]:
    """The entries of an integer vector: ints and dims where they are known, and else scalar tensors."""
    if tensor.shape is None or len(tensor.shape) > 1 or dims.symbols_of(tensor.shape):
        raise ModelError(f"{what} must be a vector of known length, got {tensor.type}")
    check_result_count(int(tensor.size))
    if tensor.constant is not None:
        return list(tensor.constant.reshape(-1).tolist())
    if tensor.size > MAX_ENTRIES:
        raise ModelError(f"{what} is computed at run time, so it may have at most {MAX_ENTRIES} entries")
    # One size that depends on data must not hide those that it is joined to.
    parts = tensor.producer.inputs if tensor.producer is not None and tensor.producer.op == "concat" else (tensor,)
    found: list[Any] = []
    for part in parts:
        known = entries_of(part)
        found += (
            ops.unstack(ops.reshape(ops.astype(part, "int64"), (-1,))) if known is None else known.flatten().tolist()
        )
    return found


def sizes(what: str, tensor: Value) -> list[Size]:
    """An integer vector as sizes. One that depends on data becomes a new symbol."""
    return [as_size(entry) for entry in entries(what, tensor)]


def as_size(entry: Size | Value) -> Size:
    return ops.to_dim(entry) if isinstance(entry, Value) else entry


def fixed_ints(what: str, tensor: Value) -> list[int]:
    found = entries(what, tensor)
    if not all(isinstance(entry, int) for entry in found):
        raise ModelError(f"{what} must be constant, not computed at run time")
    return found


def axes_of(site: Site, tensor: Value | None) -> list[int] | None:
    """`axes`, which newer opsets moved from an attribute to an input."""
    return site.attrs.get("axes") if tensor is None else fixed_ints("axes", tensor)


def as_scalar(tensor: Tensor) -> Tensor:
    """Exporters often write a scalar as a vector of one element."""
    return tensor if tensor is None or tensor.shape == () else ops.reshape(tensor, ())


def require_shape(what: str, tensor: Tensor, shape: Sequence[Size | None]) -> None:
    """None stands for any size."""
    wanted = format_shape(["?" if size is None else size for size in shape])
    for have, want in zip(require_rank(what, tensor.type, len(shape)), shape, strict=True):
        if want is not None:
            require_equal(have, want, f"{what} must have shape {wanted}, got {tensor.type}")


def plain(function: Callable[..., Any]) -> Converter:
    """The converter of an operator that has no attributes."""
    return lambda site, *inputs: function(*inputs)
