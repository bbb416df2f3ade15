"""The loop that defines what `opforge.torch.scan` computes, and a comparison with it. A warning is an error."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_leaves_with_path, tree_map

from opforge.torch import scan


def mapped(function, *trees):
    return tree_map(lambda first, *others: None if first is None else function(first, *others), *trees)


def plain_scan(step, carry, xs=None, *, dim=0, reverse=False, length=None):
    steps = length if xs is None else tree_leaves(xs)[0].shape[dim]
    ys = [None] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        carry, ys[t] = step(carry, mapped(lambda x, t=t: x.select(dim, t), xs))
    return carry, mapped(lambda *parts: torch.stack(parts, dim), *ys)


def scan_by_rows(step_for, carry, xs, *, reverse=False, lengths=None, resets=None):
    """Time-major, one row at a time, so that padding is never read. `step_for(rows)` is the step for some rows."""
    (steps, rows), finals, outputs = tree_leaves(xs)[0].shape[:2], [], []
    for row in range(rows):
        own, length = slice(row, row + 1), steps if lengths is None else int(lengths[row])
        state, ys = mapped(lambda c, own=own: c[own], carry), {}
        for t in reversed(range(length)) if reverse else range(length):
            if resets is not None and t + reverse < length and resets[t + reverse, row]:
                state = mapped(torch.zeros_like, state)
            state, ys[t] = step_for(own)(state, mapped(lambda x, t=t, own=own: x[t, own], xs))
        finals.append(state)
        outputs.append(ys)
    zeros = mapped(torch.zeros_like, next(y for ys in outputs for y in ys.values()))
    stacked = [mapped(lambda *ys: torch.stack(ys), *[ys.get(t, zeros) for t in range(steps)]) for ys in outputs]
    return mapped(lambda *parts: torch.cat(parts), *finals), mapped(lambda *parts: torch.cat(parts, 1), *stacked)


def with_gradients(results, leaves):
    """The results, and the gradients of a random sum of them."""
    generator, paths = torch.Generator().manual_seed(1), tree_leaves_with_path(results)
    found = [y for _, y in sorted(paths, key=lambda pair: str(pair[0])) if y is not None]
    floats = [(y, torch.randn(y.shape, generator=generator).to(y.dtype)) for y in found if y.is_floating_point()]
    losses = [(y * seed).sum() for y, seed in floats if y.requires_grad]
    leaves = [x for x in leaves if x.requires_grad]
    return results, torch.autograd.grad(losses, leaves, materialize_grads=True) if losses and leaves else ()


def assert_alike(found, expected, leaves):
    is_wide = all(y.dtype != torch.float32 for y in tree_leaves(expected) if y is not None)
    tolerance = 1e-9 if is_wide else 1e-4
    assert_close(with_gradients(found, leaves), with_gradients(expected, leaves), rtol=tolerance, atol=tolerance)


def assert_like_loop(run, *leaves):
    """`run(scan)` makes the call, with either `scan`."""
    assert_alike(run(scan), run(plain_scan), leaves)


def normal(*shape, scale=1.0, dtype=torch.float64):
    return (scale * torch.randn(shape, dtype=dtype)).requires_grad_()
