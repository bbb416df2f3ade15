"""The lines of a kernel as they are written, and the text of its sizes, positions and addresses."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opforge.compiler.ir.nodes import Index
from opforge.core.dims import Dim, Size, symbol

ONE = symbol("one")


class Side(NamedTuple):
    """A dimension of a block. Of its `width` entries, counted from the variable `start`, those below `end` are real."""

    width: int
    end: Size
    start: str = ""
    is_lanes: bool = False

    @property
    def is_full(self) -> bool:
        return isinstance(self.end, int) and self.end % self.width == 0


class Lines:
    """`preamble` runs first. The host computes each size in `derived`, whose division Triton would round otherwise."""

    def __init__(self) -> None:
        self.body, self.preamble, self.derived = list[str](), dict[str, str](), dict[Dim, str]()
        self.symbols: dict[str, None] = {}
        self._depth, self._count = 0, itertools.count()

    def add(self, *lines: str) -> None:
        self.body += [f"{'    ' * self._depth}{line}" for line in lines]

    def insert(self, position: int, lines: Sequence[str], deeper: int = 0) -> None:
        self.body[position:position] = [f"{'    ' * (self._depth + deeper)}{line}" for line in lines]

    @contextlib.contextmanager
    def under(self, head: str) -> Iterator[None]:
        self.add(head)
        self._depth += 1
        yield
        self._depth -= 1

    def new(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._count)}"

    def named(self, text: str) -> str:
        if text.isidentifier():
            return text
        self.add(f"{(name := self.new())} = {text}")
        return name

    def constant(self, text: str) -> str:
        return self.preamble.setdefault(text, f"c{len(self.preamble)}")

    def size(self, size: Size) -> str:
        """In brackets, unless it is a number or a name."""
        if isinstance(size, int):
            return str(size)
        terms = []
        for atoms, coefficient in size.terms.items():
            factors = [str(coefficient)] * (coefficient != 1 or not atoms)
            for atom in atoms:
                is_symbol, name = atom.kind == "symbol", f"derived{len(self.derived)}"
                factors.append(atom.args[0] if is_symbol else self.derived.setdefault(Dim({(atom,): 1}), name))
                self.symbols[factors[-1]] = None
            terms.append(" * ".join(factors))
        text = " + ".join(terms)
        return text if text.isidentifier() else f"({text})"

    def entries(self, sides: Sequence[Side], dim: int) -> str:
        """The positions along one dimension of a block."""
        spread = f"[{', '.join([':' if own == dim else 'None' for own in range(len(sides))])}]" * (len(sides) > 1)
        counted = self.constant(f"tl.arange(0, {sides[dim].width}){spread}")
        return f"({sides[dim].start} + {counted})" if sides[dim].start else counted

    def mask(self, sides: Sequence[Side], dim: int) -> list[str]:
        return [] if sides[dim].is_full else [f"({self.entries(sides, dim)} < {self.size(sides[dim].end)})"]

    def terms(self, base: Index, order: Sequence[tuple[Side, Size | None]]) -> list[str]:
        """Numbers come before blocks, so that they are added up as numbers."""
        sides = [side for side, _ in order]
        found = [(self.entries(sides, dim), stride) for dim, (_, stride) in enumerate(order) if stride is not None]
        products = [name if stride == 1 else f"{name} * {self.size(stride)}" for name, stride in (*base.terms, *found)]
        return [*[self.size(base.constant)] * (base.constant != 0), *products]

    def address(
        self, pointer: str, base: Index, order: Sequence[tuple[Side, Size | None]], shift: str
    ) -> tuple[str, list[str]]:
        """The text of a block's addresses, and the masks that keep it to real entries.

        Triton spreads a block's threads along the side that it knows to be contiguous, and else along the last. The
        lanes are the best side for that, since no lane needs another's values. So any other side's stride of 1 is
        written as a factor whose value Triton cannot see.
        """
        if any(side.is_lanes for side, stride in order if stride is not None):
            order = [(side, ONE if stride == 1 and not side.is_lanes else stride) for side, stride in order]
        sides, dims = [side for side, _ in order], [dim for dim, pair in enumerate(order) if pair[1] is not None]
        masks = [mask for dim in dims for mask in self.mask(sides, dim)]
        return " + ".join([pointer, *self.terms(base, order), *[shift] * bool(shift)]), masks


def arranged(value: str, have: Sequence[str], want: Sequence[str]) -> str:
    """A value whose dimensions are the axes that it has, with those that are wanted. A lone number suits any block."""
    order = [have.index(axis) for axis in want if axis in have]
    text = value if order == sorted(order) else f"tl.permute({value}, {order})"
    if not have or len(have) == len(want):
        return text
    return f"{text}[{', '.join([':' if axis in have else 'None' for axis in want])}]"
