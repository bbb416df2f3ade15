# mypy: disable-error-code="untyped-decorator"
"""What a cell's emitted source calls, on float32 tiles. All keep NaN. A truth value is 0 or 1."""

import triton
import triton.language as tl

# Some seconds on a card. A wait gives up after that, so that no mistake can hang it.
SPINS = tl.constexpr(5_000_000)


@triton.jit
def meet(team: tl.tensor, failed: tl.tensor, arrivals: tl.tensor) -> None:
    """Wait until the team's counter shows this many arrivals. One that gives up sets `failed`, which ends all waits."""
    seen = tl.atomic_add(team, 1, sem="acq_rel") + 1
    spins = 0
    while (seen < arrivals) & (spins < SPINS):
        seen = tl.atomic_add(team, 0, sem="acquire")
        spins += 1
        if spins % 1024 == 0:
            spins += tl.load(failed, volatile=True) * SPINS
    if seen < arrivals:
        tl.atomic_xchg(failed, 1)
    tl.debug_barrier()


@triton.jit
def truth(condition: tl.tensor) -> tl.tensor:
    return condition.to(tl.float32)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def sum_of_units(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1)[:, None]


@triton.jit
def max_of_units(x: tl.tensor) -> tl.tensor:
    """Triton's own passes over NaN."""
    return (tl.max(x, 1) + tl.sum(tl.where(x != x, x, 0.0), 1))[:, None]


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the quotient would cancel, so its series stands in."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1.0 - 2.0 / (1.0 + tl.exp(x + x)))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    total = small + 1.0
    # The last term restores what adding 1 rounded away.
    return tl.where(x < 0.0, 0.0, x) + (tl.log(total) + (small - (total - 1.0)) / total)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, truth(x > 0.0) - truth(x < 0.0), x)


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """Halves go to even."""
    low = tl.floor(x)
    is_odd = tl.floor(low * 0.5) * 2.0 != low
    return tl.where((x - low > 0.5) | ((x - low == 0.5) & is_odd), low + 1.0, low)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = a % b
    return tl.where((rest != 0.0) & ((b < 0.0) != (rest < 0.0)), rest + b, rest)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(b == 0.0, a / b, nearest((a - remainder(a, b)) / b))


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    size = tl.where((b == 0.0) | (tl.abs(a) == 1.0), 1.0, tl.exp(b * tl.log(tl.abs(a))))
    of_negative = tl.where(tl.floor(b) != b, float("nan"), tl.where(tl.floor(b * 0.5) * 2.0 == b, size, -size))
    return tl.where(a < 0.0, of_negative, size)
