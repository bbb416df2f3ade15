# mypy: disable-error-code="untyped-decorator"
"""What emitted source calls across a block, or across programs: reductions, waits, and reports of faults."""

import triton
import triton.language as tl

# Some seconds on a card. A wait gives up after that, so that no mistake can hang it.
SPINS = tl.constexpr(5_000_000)
_SHARES_AT_ONCE = tl.constexpr(16)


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
def require_meetings(failed: tl.tensor, is_trial: tl.tensor) -> None:
    assert ~failed | (is_trial != 0), "opforge: a wait between programs gave up; set OPFORGE_GPU_ROUTE=stepwise"


@triton.jit
def sum_along(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.sum(x, axis).to(x.dtype)


@triton.jit
def sums_along(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.cumsum(x, axis).to(x.dtype)


@triton.jit
def product_along(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reduce(x, axis, multiplied)


@triton.jit
def multiplied(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def max_along(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return with_nans(tl.max(x, axis).to(x.dtype), x, axis)


@triton.jit
def min_along(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return with_nans(tl.min(x, axis).to(x.dtype), x, axis)


@triton.jit
def with_nans(extreme: tl.tensor, x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Triton's own extremes pass over NaN."""
    if x.dtype.is_floating():
        extreme += tl.sum(tl.where(x != x, x, 0.0), axis)
    return extreme


@triton.jit
def sum_of_shares(target: tl.tensor, shares: tl.tensor, count: tl.tensor, size: tl.tensor, block: tl.constexpr) -> None:
    """Always in the same order, so that results repeat."""
    start = tl.program_id(0).to(tl.int64) * block
    while start < size:
        at, share = start + tl.arange(0, block), start * 0
        total = tl.full((_SHARES_AT_ONCE, block), 0.0, target.dtype.element_ty)
        while share < count:
            own = share + tl.arange(0, _SHARES_AT_ONCE)[:, None]
            total += tl.load(shares + own * size + at[None, :], (own < count) & (at[None, :] < size), 0.0)
            share += _SHARES_AT_ONCE
        tl.store(target + at, tl.sum(total, 0), at < size)
        start += tl.num_programs(0) * block


@triton.jit
def report(flag: tl.tensor, fault: tl.tensor, waits: tl.tensor) -> None:
    """The number of a problem goes to a host that `waits` for it. Otherwise it fails an assertion, as in PyTorch."""
    if waits != 0:
        tl.atomic_max(flag.to(tl.pointer_type(tl.int32)), fault)
    else:
        assert fault == 0, "opforge: an index, a probability or a matrix in a step is not valid"


@triton.jit
def mark_saved(saved: tl.tensor) -> None:
    tl.store(saved, 1)


@triton.jit
def require_saved(saved: tl.tensor) -> None:
    assert tl.load(saved) == 1, "opforge: the backward pass is fused, but its forward pass was not"
