"""Copying and swapping blocks of bytes. A block of any size is a few moves of fixed size, the last one overlapping."""

import functools
from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu.runtime.source.vectors import address, inline, keep_rolled, load, store, view

Move = Callable[..., None]


@functools.cache
def byte_copier(register: int) -> Move:
    """`copy(target, source, size)` for any number of bytes."""
    whole, by_16, by_8, by_4 = (view("uint8", lanes) for lanes in (register, 16, 8, 4))

    @inline
    def copy_ends(target: Any, source: Any, last: int) -> None:
        store(target, load(source))
        store(target + last, load(source + last))

    @inline
    def copy(target: Any, source: Any, size: int) -> None:
        if size >= register:
            into, out_of = whole(target), whole(source)
            copy_ends(into, out_of, size - register)
            # Stores that straddle cache lines cost double, so the middle is aligned.
            done = register - (address(target) & (register - 1))
            while done < size - 2 * register:
                copy_ends(into + done, out_of + done, register)
                done += 2 * register
                keep_rolled()
            done = min(done, size - register)
            store(into + done, load(out_of + done))
        elif size >= 16:
            for done in range(0, min(size, register) - 16, 16):
                store(by_16(target + done), load(by_16(source + done)))
            store(by_16(target + (size - 16)), load(by_16(source + (size - 16))))
        elif size >= 8:
            copy_ends(by_8(target), by_8(source), size - 8)
        elif size >= 4:
            copy_ends(by_4(target), by_4(source), size - 4)
        elif size > 0:
            target[0], target[size >> 1], target[size - 1] = source[0], source[size >> 1], source[size - 1]

    return copy


@functools.cache
def block_movers(kind: str, unit: int, register: int) -> tuple[Move, Move]:
    """`copy(target, source, block)` and `swap(a, b, block)`, with `block` as (width, source stride, target stride).

    A block is "exact"ly `unit` bytes, a "pair" of overlapping units, "long", or "strided" elements of `unit` bytes.
    """
    units, whole = view("uint8", unit), view("uint8", register)
    copy_bytes = byte_copier(register)

    @inline
    def copy_exact(target: Any, source: Any, block: Any) -> None:
        store(units(target), load(units(source)))

    @inline
    def swap_exact(a: Any, b: Any, block: Any) -> None:
        from_a, from_b = load(units(a)), load(units(b))
        store(units(a), from_b)
        store(units(b), from_a)

    @inline
    def copy_pair(target: Any, source: Any, block: Any) -> None:
        copy_exact(target, source, block)
        copy_exact(target + (block[0] - unit), source + (block[0] - unit), block)

    @inline
    def swap_pair(a: Any, b: Any, block: Any) -> None:
        end_a, end_b = units(a + (block[0] - unit)), units(b + (block[0] - unit))
        from_a, from_b = load(end_a), load(end_b)
        swap_exact(a, b, block)
        store(end_a, from_b)
        store(end_b, from_a)

    @inline
    def copy_long(target: Any, source: Any, block: Any) -> None:
        copy_bytes(target, source, block[0])

    @inline
    def swap_long(a: Any, b: Any, block: Any) -> None:
        a, b, last = whole(a), whole(b), block[0] - register
        end_of_a, end_of_b = load(a + last), load(b + last)
        for done in range(0, last, register):
            from_a, from_b = load(a + done), load(b + done)
            store(a + done, from_b)
            store(b + done, from_a)
        store(a + last, end_of_b)
        store(b + last, end_of_a)

    @inline
    def copy_strided(target: Any, source: Any, block: Any) -> None:
        for index in range(block[0]):
            copy_exact(target + index * block[2], source + index * block[1], block)

    @inline
    def swap_strided(a: Any, b: Any, block: Any) -> None:
        for index in range(block[0]):
            swap_exact(a + index * block[2], b + index * block[2], block)

    return {
        "exact": (copy_exact, swap_exact),
        "pair": (copy_pair, swap_pair),
        "long": (copy_long, swap_long),
        "strided": (copy_strided, swap_strided),
    }[kind]
