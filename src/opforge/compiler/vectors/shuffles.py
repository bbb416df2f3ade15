"""Moving data between lanes. The shuffles stay within groups of four lanes, as x86's quick ones do."""

from collections.abc import Callable, Sequence

from opforge.compiler.vectors.builder import Register


def joined(pieces: Sequence[Register]) -> Register:
    """Vectors of one width, end to end."""
    if pieces[0].lanes == 1:
        return pieces[0].builder.vector(pieces, pieces[0].dtype)
    if len(pieces) == 1:
        return pieces[0]
    first, second = joined(pieces[: (len(pieces) + 1) // 2]), joined(pieces[(len(pieces) + 1) // 2 :])
    wide = second if second.lanes == first.lanes else second.shuffled([k % second.lanes for k in range(first.lanes)])
    return first.shuffled(range(first.lanes + second.lanes), wide)


def transposed(rows: Sequence[Register]) -> list[Register]:
    """The four columns of 4, 8, 12 or 16 rows of four."""
    lanes = len(rows)

    def mixed(a: Register, b: Register, order: tuple[int, ...]) -> Register:
        return a.shuffled([group + at % 4 + at // 4 * lanes for group in range(0, lanes, 4) for at in order], b)

    lines = [joined(rows[k::4]) for k in range(4)]
    low, high = ([mixed(lines[k], lines[k + 1], order) for k in (0, 2)] for order in ((0, 4, 1, 5), (2, 6, 3, 7)))
    return [mixed(a, b, order) for a, b in (low, high) for order in ((0, 1, 4, 5), (2, 3, 6, 7))]


def sums_of_lanes(vectors: tuple[Register, ...], combine: Callable[..., Register]) -> Register:
    """A lane for each of up to four vectors."""
    builder, lanes = vectors[0].builder, vectors[0].lanes
    if lanes % 4 or len(vectors) == 1:
        return builder.vector([_halved(vector, 1, combine) for vector in vectors], vectors[0].dtype)

    def paired(a: Register, b: Register) -> Register:
        evens = [side + group + at for group in range(0, lanes, 4) for side in (0, lanes) for at in (0, 2)]
        return combine(a.shuffled(evens, b), a.shuffled([lane + 1 for lane in evens], b))

    a, b, c, d = (*vectors, *vectors)[:4]
    first = paired(a, b)
    total = _halved(paired(first, paired(c, d) if len(vectors) > 2 else first), 4, combine)
    return total if len(vectors) == 4 else total.shuffled(range(len(vectors)))


def _halved(vector: Register, lanes: int, combine: Callable[..., Register]) -> Register:
    """The vector's consecutive groups of so many lanes, combined."""
    if vector.lanes == lanes:
        return vector
    half = vector.lanes // (2 * lanes) * lanes
    total = _halved(combine(vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half))), lanes, combine)
    return total if 2 * half == vector.lanes else combine(total, vector.shuffled(range(2 * half, vector.lanes)))
