"""Sizes as functions of the signal's length. Exporters clamp them for short signals, which hides their form."""

from typing import Any

from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.polynomials import Atom

# Longer than any window or padding.
_LONG = 1 << 24


def at_least(item: Any, length: Size, least: int) -> Any:
    """A size, or nested tuples, simplified for a `length` of `least` or more.

    >>> T = dims.symbol("T")
    >>> at_least((T + dims.maximum(1 - T, 0), T + 1 // (T + 1)), T, 1)
    (T, T)
    """
    if not isinstance(length, Dim) or str(length) not in dims.symbols_of(item):
        return item
    if isinstance(item, tuple):
        return tuple([at_least(part, length, least) for part in item])
    return dims.substitute(
        _simplified(dims.substitute(item, {str(length): length + least})), {str(length): length - least}
    )


def eventually(item: Any, length: Size) -> Any:
    """A size, or nested tuples, for a long signal."""
    return at_least(item, length, _LONG)


def as_line(size: Size, length: Size) -> tuple[Size, int, int] | None:
    """`(outer, rate, offset)` for a size that is eventually `outer * (rate * length + offset)`."""
    if not isinstance(length, Dim):
        return (1, size // length, 0) if isinstance(size, int) and size and size % length == 0 else None
    size = eventually(size, length)
    start, following = (dims.substitute(size, {str(length): count}) for count in (0, 1))
    outer, rate = (1, slope) if isinstance(slope := following - start, int) else (slope, 1)
    offset = quotient(start, outer)
    fits = isinstance(offset, int) and rate > 0 and size == slope * length + start
    return (outer, rate, int(offset or 0)) if fits else None


def quotient(a: Size, b: Size) -> Size | None:
    """None unless `b` always divides `a`."""
    return a // b if b != 0 and a // b * b == a else None


def _simplified(size: Size) -> Size:
    """With 0 for each quotient whose divisor is the larger."""
    if not isinstance(size, Dim):
        return size
    return dims.total(dims.product([factor, *map(_of_atom, atoms)]) for atoms, factor in size.terms.items())


def _of_atom(atom: Atom) -> Size:
    if atom.kind == "symbol":
        return dims.symbol(atom.args[0])
    first, *rest = map(_simplified, atom.args)
    if atom.kind == "positive":
        return dims.maximum(first, 0)
    if atom.kind == "floordiv":
        return 0 if dims.bounds(first)[0] >= 0 and dims.bounds(rest[0] - first)[0] > 0 else first // rest[0]
    for other in rest:
        first = dims.broadcast(first, other)
    return first
