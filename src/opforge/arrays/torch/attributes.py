"""An operator and its attributes as text, which `torch.ops.opforge.apply` takes and users' files hold."""

import functools
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.dtypes import as_dtype, name_of
from opforge.core.errors import ArgumentError, ModelError
from opforge.core.operator import Attrs, Operator, registry
from opforge.core.subgraphs import Subgraph
from opforge.ops.loops import LoopBody
from opforge.ops.recurrent.cell import DESCRIPTION_VERSION, Cell

# By the name under which each is stored. A subclass comes before its base.
_SUBGRAPHS: dict[str, type[Subgraph]] = {"cell": Cell, "loop body": LoopBody, "graph": Subgraph}

_unregistered: weakref.WeakValueDictionary[str, Operator] = weakref.WeakValueDictionary()


def key_of(op: Operator) -> str:
    """An operator's name in a graph. That of a registered operator means the same in another process."""
    if registry.get(op.name) is op:
        return op.name
    key = f"{op.name}@{id(op):x}"
    _unregistered[key] = op
    return key


def operator_named(key: str) -> Operator:
    op = registry.get(key) or _unregistered.get(key)
    if op is None:
        raise ArgumentError(
            f"this graph calls the operator {key!r}, which must be registered with of.register first; "
            "if it is not your own, upgrade opforge"
        )
    return op


def as_text(op: Operator, attrs: Attrs) -> tuple[str, list[torch.SymInt]]:
    """The attributes as JSON, and PyTorch's symbolic sizes, which travel beside it."""
    sizes: list[torch.SymInt] = []
    return json.dumps({name: _encode(op, value, sizes) for name, value in attrs.items()}), sizes


def from_text(text: str, sizes: Sequence[int]) -> Attrs:
    return _read(text, sizes) if sizes else _without_sizes(text)


@functools.lru_cache(maxsize=256)
def _without_sizes(text: str) -> Attrs:
    """Reading a graph takes as long as running a small layer."""
    return _read(text, ())


def _read(text: str, sizes: Sequence[int]) -> Attrs:
    return {name: _decode(value, sizes) for name, value in json.loads(text).items()}


def _encode(op: Operator, value: Any, sizes: list[torch.SymInt]) -> Any:
    if isinstance(value, torch.SymInt):
        sizes.append(value)
        return {"size": len(sizes) - 1}
    if isinstance(value, tuple):
        return [_encode(op, item, sizes) for item in value]
    if isinstance(value, np.dtype):
        return {"dtype": name_of(value)}
    if isinstance(value, Subgraph):
        kind = next(name for name, cls in _SUBGRAPHS.items() if isinstance(value, cls))
        return {kind: _encode(op, (value.description, *value.roles), sizes), "version": DESCRIPTION_VERSION}
    if isinstance(value, Operator):
        return {"operator": key_of(value)}
    if isinstance(value, Dim):
        return {"symbol": value.name} if value.name is not None else {"polynomial": _encode(op, _terms(value), sizes)}
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise ArgumentError(
        f"{op.label}: PyTorch can trace attributes that are numbers, strings, dtypes, None and tuples of them, "
        f"got {type(value).__name__}"
    )


def _decode(value: Any, sizes: Sequence[int]) -> Any:
    if isinstance(value, list):
        return tuple([_decode(item, sizes) for item in value])
    if not isinstance(value, dict):
        return value
    # A cell of format 2 has version 1, and does not say so.
    version = value.get("version", 1)
    ((kind, content),) = [item for item in value.items() if item[0] != "version"]
    if version != DESCRIPTION_VERSION:
        raise ModelError(
            f"this graph holds a {kind} of version {version!r}, but this opforge reads up to version "
            f"{DESCRIPTION_VERSION}; upgrade opforge, or export the model again with this one"
        )
    if kind in _SUBGRAPHS:
        return _SUBGRAPHS[kind].described(*_decode(content, sizes))
    return sizes[content] if kind == "size" else _DECODERS[kind](_decode(content, sizes))


def _terms(size: Dim) -> tuple[Any, ...]:
    """Each term is its coefficient and then its factors, and each factor is its kind and then its arguments."""
    return tuple(
        (coefficient, *[(atom.kind, *atom.args) for atom in monomial]) for monomial, coefficient in size.terms.items()
    )


def _polynomial(terms: tuple[Any, ...]) -> Size:
    return dims.total(
        coefficient * dims.product(_FACTORS[kind](*arguments) for kind, *arguments in factors)
        for coefficient, *factors in terms
    )


def _broadcast(*sizes: Size) -> Size:
    return functools.reduce(dims.broadcast, sizes)


_FACTORS: dict[str, Callable[..., Size]] = {
    "broadcast": _broadcast,
    "floordiv": lambda size, divisor: size // divisor,
    "positive": lambda size: dims.maximum(size, 0),
    "symbol": dims.symbol,
}
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "complex": lambda parts: complex(*parts),
    "dtype": as_dtype,
    "operator": operator_named,
    "polynomial": _polynomial,
    "symbol": dims.symbol,
}
