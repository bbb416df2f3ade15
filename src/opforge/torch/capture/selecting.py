"""Indexing by a tensor without axes, as in `memory[:, t]`.

PyTorch reads such an index as a Python number, which a trace does not have. So Dynamo is given the functions here,
which select the first entry in its place, and the lowering notes a `select` whose index is the tensor. A symbolic
int goes the same way, since indexing fixes its value up to PyTorch 2.13.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

Select = Callable[[Tensor, int, Tensor], Tensor]


def _first(x: Tensor, axis: int, position: Tensor) -> Tensor:
    return x.select(axis, position if isinstance(position, torch.SymInt) else 0)


def _get_item(x: Tensor, index: Any, select: Select = _first) -> Tensor:
    x, others = _selected(x, index, select)
    return x[others] if others else x


def set_item(x: Tensor, index: Any, value: Any, select: Select = _first) -> None:
    x, others = _selected(x, index, select)
    x[others] = value


def _select(x: Tensor, axis: int, position: Tensor, select: Select = _first) -> Tensor:
    return select(x, axis, position)


_STAND_INS: dict[Any, Any] = {operator.getitem: _get_item, operator.setitem: set_item, torch.select: _select}
FUNCTIONS = tuple(_STAND_INS.values())


def _is_position(item: Any) -> bool:
    is_integer = isinstance(item, Tensor) and not item.dim() and item.dtype in (torch.int32, torch.int64)
    return is_integer or isinstance(item, torch.SymInt)


def _selected(x: Tensor, index: Any, select: Select) -> tuple[Tensor, tuple[Any, ...]]:
    """`x` at the positions in `index`, and the rest of `index`."""

    def axes_of(item: Any) -> int:
        if isinstance(item, Tensor) and item.dtype.itemsize == 1:
            return item.dim()
        return int(not (item is None or item is ... or isinstance(item, bool)))

    items, axis, others = index if isinstance(index, tuple) else (index,), 0, []
    skipped = x.dim() - sum(map(axes_of, items))
    for item in items:
        if _is_position(item):
            x = select(x, axis, item)
        else:
            others.append(item)
            axis += skipped if item is ... else axes_of(item)
    return x, tuple(others)


@contextlib.contextmanager
def followed(output: Any) -> Iterator[None]:
    """For what Dynamo traces into its graph `output` during this block."""
    create_proxy = output.create_proxy

    def example(item: Any) -> Any:
        return item.node.meta.get("example_value") if isinstance(item, torch.fx.Proxy) else item

    def create(kind: str, target: Any, args: Any, kwargs: Any, *others: Any, **options: Any) -> Any:
        function = torch.select if (kind, target) == ("call_method", "select") else target
        if any(function is own for own in _STAND_INS) and not kwargs and isinstance(example(args[0]), Tensor):
            index = args[2 if function is torch.select else 1]
            if any(_is_position(example(item)) for item in (index if isinstance(index, tuple) else (index,))):
                kind, target = "call_function", _STAND_INS[function]
        return create_proxy(kind, target, args, kwargs, *others, **options)

    with mock.patch.object(output, "create_proxy", create):
        yield
