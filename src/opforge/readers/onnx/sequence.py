"""ONNX's sequences of tensors. They exist only while a model is read: the graph holds their tensors.

A sequence is a list of parts: single tensors, and runs, whose length may be known only at run time. To pass through a
loop or a conditional, it is packed into one run.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from opforge import ops
from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.dtypes import DType
from opforge.core.errors import ModelError, ShapeError
from opforge.core.graph import Value
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, known_shape
from opforge.readers.limits import check_result_count
from opforge.readers.nodes import traced


class Form(NamedTuple):
    """What the elements share. A size is None where they differ, and the shape is None where there is no element."""

    dtype: DType
    shape: tuple[Size | None, ...] | None
    is_optional: bool = False

    @property
    def ragged(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape or ()) if size is None]

    def joined(self, other: "Form") -> "Form":
        if self.shape is None or other.shape is None:
            return (other if self.shape is None else self)._replace(is_optional=self.is_optional)
        if self.dtype != other.dtype or len(self.shape) != len(other.shape):
            raise ModelError("a sequence whose tensors differ in rank or dtype must be indexed by constants")
        return self._replace(shape=tuple(a if a == b else None for a, b in zip(self.shape, other.shape, strict=True)))

    def seen_from(self, trace: Trace) -> "Form":
        """Without the sizes that are known only inside a graph nested in `trace`."""
        return self._replace(shape=self.shape and tuple(n if _is_known(n, trace) else None for n in self.shape))


class Run(NamedTuple):
    """Elements along the first axis of `data`. On an axis where they differ they are padded, and `sizes` has theirs."""

    data: Tensor
    sizes: Mapping[int, Tensor]

    @property
    def length(self) -> Size:
        return known_shape("a sequence", self.data)[0]

    @property
    def form(self) -> Form:
        shape = known_shape("a sequence", self.data)[1:]
        return Form(self.data.dtype, tuple(None if axis in self.sizes else size for axis, size in enumerate(shape)))

    def select(self, positions: Tensor) -> "Run":
        return Run(ops.gather(self.data, positions), {a: ops.gather(n, positions) for a, n in self.sizes.items()})

    def at(self, position: Tensor) -> Tensor:
        element, sizes = self.select(position)
        for axis, size in sizes.items():
            element = ops.slice(element, 0, ops.to_dim(size), axis=axis)
        return element


Part: TypeAlias = Value | Run


@dataclass(frozen=True, eq=False)
class TensorSequence:
    dtype: DType
    parts: tuple[Part, ...] = ()
    # An optional tensor is a sequence of one or none.
    is_optional: bool = False

    def __post_init__(self) -> None:
        check_result_count(len(self.parts))

    @property
    def is_listed(self) -> bool:
        """Whether each element is a tensor of its own."""
        return not any(isinstance(part, Run) for part in self.parts)

    @property
    def length(self) -> Size:
        return sum(part.length if isinstance(part, Run) else 1 for part in self.parts)

    @property
    def form(self) -> Form:
        return functools.reduce(Form.joined, map(_form_of, self.parts), Form(self.dtype, None, self.is_optional))

    def as_run(self, form: Form | None = None) -> Run:
        """All the elements as one run, of this sequence's form or of a more general one."""
        form = self.form if form is None else form
        if form.shape is None:
            raise ModelError("the sequence is empty")
        runs = [part if isinstance(part, Run) else Run(ops.expand_dims(part, 0), {}) for part in self.parts]
        empty = (0, *(0 if size is None else size for size in form.shape))
        runs = runs or [Run(ops.zeros(empty, dtype=form.dtype, like=traced()), {})]
        longest = {
            axis: functools.reduce(dims.maximum, {r.data.shape[axis + 1]: 0 for r in runs}) for axis in form.ragged
        }
        sizes = {axis: _joined([_sizes_along(run, axis) for run in runs]) for axis in form.ragged}
        return Run(_joined([_padded(run.data, longest) for run in runs]), sizes)


Item: TypeAlias = Value | TensorSequence


def forms_of(items: Iterable[Item]) -> list[Form | None]:
    return [item.form if isinstance(item, TensorSequence) else None for item in items]


def joined_forms(first: Sequence[Form | None], second: Sequence[Form | None], trace: Trace) -> list[Form | None]:
    """Forms that hold the items of both, in terms of what `trace` knows."""
    if [form and form.is_optional for form in first] != [form and form.is_optional for form in second]:
        raise ModelError("a value cannot be a tensor on one path and a sequence or an optional on another")
    return [a and b and a.joined(b).seen_from(trace) for a, b in zip(first, second, strict=True)]


def pack(items: Sequence[Item], forms: Sequence[Form | None]) -> list[Tensor]:
    """Tensors and sequences as tensors alone."""
    tensors: list[Tensor] = []
    for item, form in zip(items, forms, strict=True):
        if not isinstance(item, TensorSequence):
            tensors.append(item)
        elif form is not None and form.shape is not None:
            run = item.as_run(form)
            tensors += [run.data, *run.sizes.values()]
    return tensors


def unpack(tensors: Iterable[Tensor], forms: Sequence[Form | None]) -> list[Item]:
    def item(rest: Iterator[Tensor], form: Form | None) -> Item:
        if form is None:
            tensor: Value = next(rest)
            return tensor
        parts = () if form.shape is None else (Run(next(rest), {axis: next(rest) for axis in form.ragged}),)
        return TensorSequence(form.dtype, parts, form.is_optional)

    rest = iter(tensors)
    return [item(rest, form) for form in forms]


def _form_of(part: Part) -> Form:
    return part.form if isinstance(part, Run) else Form(part.dtype, known_shape("an element of a sequence", part))


def _is_known(size: Size | None, trace: Trace) -> bool:
    try:
        for name in dims.symbols_of(size):
            trace.source_of(name)
    except ShapeError:
        return False
    return True


def _sizes_along(run: Run, axis: int) -> Tensor:
    if axis in run.sizes:
        return run.sizes[axis]
    return ops.full((run.length,), run.data.shape[axis + 1], dtype="int64", like=traced())


def _padded(data: Tensor, longest: Mapping[int, Size]) -> Tensor:
    widths = [(0, longest.get(axis - 1, size) - size) for axis, size in enumerate(data.shape)]
    return ops.pad(data, widths) if any(after != 0 for _, after in widths) else data


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else ops.concat(tensors)
