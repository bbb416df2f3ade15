"""Tuples, lists and dicts of tensors, as a flat list and a layout. Dynamo can follow all of this, and a layout hashes.

A layout is None, `LEAF`, or a container's type, its keys if it is a dict, and the layouts of its items.
"""

from collections.abc import Iterator, Sequence
from typing import Any

LEAF = "leaf"


def flatten(tree: Any, leaves: list[Any]) -> Any:
    """Append the leaves of `tree` to `leaves`, and return its layout."""
    if isinstance(tree, (tuple, list)):
        return type(tree), None, tuple([flatten(item, leaves) for item in tree])
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    if tree is None:
        return None
    leaves.append(tree)
    return LEAF


def flatten_like(layout: Any, tree: Any, leaves: list[Any]) -> bool:
    """`flatten` in the order of `layout`. It is false for a tree of another structure; a list passes for a tuple."""
    if layout is None or tree is None:
        return layout is None and tree is None
    if layout == LEAF:
        leaves.append(tree)
        return not isinstance(tree, (tuple, list, dict))
    _, keys, parts = layout
    if not isinstance(tree, (tuple, list) if keys is None else dict) or len(tree) != len(parts):
        return False
    for position, part in enumerate(parts):
        if keys is not None and keys[position] not in tree:
            return False
        if not flatten_like(part, tree[position if keys is None else keys[position]], leaves):
            return False
    return True


def unflatten(layout: Any, leaves: Sequence[Any]) -> Any:
    return leaves[0] if layout == LEAF else _built(layout, iter(leaves))


def _built(layout: Any, leaves: Iterator[Any]) -> Any:
    if layout is None or layout == LEAF:
        return None if layout is None else next(leaves)
    kind, keys, parts = layout
    return container(kind, keys, [_built(part, leaves) for part in parts])


def container(kind: Any, keys: Sequence[Any] | None, items: Sequence[Any]) -> Any:
    if keys is not None:
        entries = dict(zip(keys, items, strict=True))
        return entries if kind is dict else kind(entries)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def zipped(layout: Any, columns: Iterator[Sequence[Any]], count: int) -> Sequence[Any]:
    """`count` trees, from a column of values for each leaf."""
    if layout is None or layout == LEAF:
        return [None] * count if layout is None else next(columns)
    kind, keys, parts = layout
    rows = zip(*[zipped(part, columns, count) for part in parts], strict=True) if parts else [()] * count
    return list(rows) if kind is tuple else [container(kind, keys, row) for row in rows]


def unzipped(layout: Any, trees: Sequence[Any]) -> list[Sequence[Any]]:
    """A column of values for each leaf."""
    if layout is None or layout == LEAF:
        return [] if layout is None else [trees]
    _, keys, parts = layout
    pairs = zip(range(len(parts)) if keys is None else keys, parts, strict=True)
    return [column for key, part in pairs for column in unzipped(part, [tree[key] for tree in trees])]
