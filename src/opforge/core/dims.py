"""Symbolic sizes, and the functions that take them and ints alike.

A symbol stands for any size from 0 up. Both `min` and `max` are written with the one term `max(p, 0)`, so that
`T - min(T, 1)` and `max(T - 1, 0)` are the same dim.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

# Stored files name `Atom` and `Dim` as members of this module.
from opforge.core.polynomials import Atom, from_atom, sole_atom
from opforge.core.polynomials import Dim as Dim
from opforge.core.polynomials import Size as Size
from opforge.core.polynomials import bounds as bounds
from opforge.core.polynomials import equal as equal
from opforge.core.polynomials import symbols_of as symbols_of
from opforge.core.polynomials import total as total

_anonymous_ids = itertools.count()


def symbol(name: str) -> Dim:
    return from_atom("symbol", (name,), name)


def fresh_symbol() -> Dim:
    """A symbol equal to no other, for a size that has no name."""
    return symbol(f"?{next(_anonymous_ids)}")


def is_anonymous(name: str) -> bool:
    return name.startswith("?")


def is_foreign(size: object) -> bool:
    """Whether this is a symbolic size of PyTorch or JAX. It computes and compares like an int, as rules expect."""
    return type(size).__name__ in ("SymInt", "TracedSize", "_DimExpr")


def holds_jax_size(item: object) -> bool:
    """Whether a size, or nested tuples, hold a symbolic size of `jax.export`.

    Unlike PyTorch's, it has no example value to fall back on. A loop's body keeps it as it is, and cannot fold it.
    """
    return any(map(holds_jax_size, item)) if type(item) is tuple else type(item).__name__ == "_DimExpr"


def is_symbolic(item: object) -> bool:
    """Whether a size, or nested tuples, hold a size that cannot be turned into an int: a dim, or one of JAX's."""
    return bool(symbols_of(item)) or holds_jax_size(item)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def maximum(a: Size, b: Size) -> Size:
    return b + _positive_part(a - b)


def minimum(a: Size, b: Size) -> Size:
    return a - _positive_part(a - b)


def broadcast(a: Size, b: Size) -> Size:
    """Whichever of two sizes is not 1. The caller requires that they are compatible."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for size in (b, a):
        if not isinstance(size, Dim) or bounds(size)[0] > 1:
            return size
    parts = sorted({*_broadcast_parts(a), *_broadcast_parts(b)}, key=str)
    return from_atom("broadcast", tuple(parts), f"broadcast({', '.join(map(str, parts))})")


def substitute(item: Any, values: Mapping[str, Size]) -> Any:
    """Replace symbols in a dim, or in nested tuples. Symbols that `values` lacks stay."""
    if isinstance(item, Dim):
        return evaluate(item, lambda name: values[name] if name in values else symbol(name), maximum, broadcast)
    if type(item) is tuple:
        return tuple(substitute(part, values) for part in item)
    return item


def substitute_in_attrs(attrs: Mapping[str, Any], values: Mapping[str, Size]) -> dict[str, Any]:
    return {key: substitute(attr, values) for key, attr in attrs.items()}


def evaluate(
    size: Size,
    lookup: Callable[[str], Any],
    larger: Callable[[Any, Any], Any],
    unless_one: Callable[[Any, Any], Any],
) -> Any:
    """Compute a dim with any objects that support `+`, `*` and a flooring `//`, among themselves and with ints.

    `lookup` gives a symbol's value, `larger(a, 0)` a maximum, and `unless_one(a, b)` is `b if a == 1 else a`.
    """
    if not isinstance(size, Dim):
        return size

    def atom_value(atom: Atom) -> Any:
        if atom.kind == "symbol":
            return lookup(atom.args[0])
        first, *rest = (evaluate(arg, lookup, larger, unless_one) for arg in atom.args)
        if atom.kind == "positive":
            return larger(first, 0)
        if atom.kind == "floordiv":
            # Whoever divides by a dim also requires it to be positive, and that check has the better message.
            return 0 if type(rest[0]) is int and rest[0] == 0 else first // rest[0]
        for other in rest:
            first = unless_one(first, other)
        return first

    result: Any = None
    for monomial, coefficient in size.terms.items():
        term: Any = None if coefficient == 1 and monomial else coefficient
        for atom in monomial:
            term = atom_value(atom) if term is None else term * atom_value(atom)
        result = term if result is None else result + term
    return result


def _positive_part(size: Size) -> Size:
    if is_foreign(size) and hasattr(size, "max"):
        return cast(Size, cast(Any, size).max(0))
    low, high = bounds(size)
    if low >= 0:
        return size
    if high <= 0:
        return 0
    if next(iter(cast(Dim, size).terms.values())) < 0:
        return size + _positive_part(-size)
    return from_atom("positive", (size,), f"max({size}, 0)")


def _broadcast_parts(size: Size) -> tuple[Any, ...]:
    atom = sole_atom(size)
    return atom.args if atom is not None and atom.kind == "broadcast" else (size,)
