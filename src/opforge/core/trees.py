"""Tuples, lists and dicts of tensors, as a flat list and a layout that holds each tensor's position in its place."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opforge.core.kinds import as_tensor
from opforge.core.types import Tensor


def flatten(tree: Any, leaves: list[Tensor]) -> Any:
    """Append the tensors of `tree` to `leaves`, and return its layout. Python's numbers stay as they are."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        return {key: flatten(item, leaves) for key, item in tree.items()}
    if isinstance(tree, tuple) or (isinstance(tree, list) and not _is_numbers(tree)):
        return _same_container(tree, [flatten(item, leaves) for item in tree])
    leaves.append(tree if type(tree) in (int, bool, float) else as_tensor(tree))
    return len(leaves) - 1


def unflatten(layout: Any, leaves: Sequence[Any]) -> Any:
    if isinstance(layout, dict):
        return {key: unflatten(item, leaves) for key, item in layout.items()}
    if isinstance(layout, tuple | list):
        return _same_container(layout, [unflatten(item, leaves) for item in layout])
    return None if layout is None else leaves[layout]


def by_path(tree: Any, root: str) -> dict[str, Tensor]:
    """The tensors of `tree` under names such as `state[1]`. Trees with the same names have one structure."""
    leaves: list[Tensor] = []
    return {path: leaves[position] for path, position in _paths(flatten(tree, leaves), root)}


def _paths(layout: Any, root: str) -> Iterator[tuple[str, int]]:
    if isinstance(layout, int):
        yield root, layout
    elif layout is not None:
        for key, item in layout.items() if isinstance(layout, dict) else enumerate(layout):
            yield from _paths(item, f"{root}[{key!r}]")


def _same_container(container: Any, items: list[Any]) -> Any:
    return container._make(items) if hasattr(container, "_make") else type(container)(items)


def _is_numbers(items: list[Any]) -> bool:
    """Whether a list spells out one array, as lengths often do."""
    return all(
        _is_numbers(i) if isinstance(i, list) else isinstance(i, int | float | complex | np.number) for i in items
    )
