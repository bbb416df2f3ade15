"""A function or module beside its fused form: results, gradients, and what either does to its arguments."""

import copy
import re
import warnings

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_structure

from opforge.torch import explain, fuse


def sequence(steps, *shape):
    return torch.randn(steps, *shape or (2, 3), dtype=torch.float64)


def outcome(target, arguments, trains):
    sources = [x.detach().clone().requires_grad_(trains and x.is_floating_point()) for x in arguments]
    given = [x.clone() for x in sources]
    with torch.set_grad_enabled(trains):
        results = target(*given), given
    if isinstance(target, nn.Module):
        sources += target.parameters()
        results += (
            [{k: v for k, v in vars(own).items() if k[0] != "_"} for own in target.modules()],
            [*target.buffers()],
        )
    leaves, seeds = tree_leaves(results), torch.Generator().manual_seed(0)
    tensors = [y for y in leaves if isinstance(y, torch.Tensor) and y.is_floating_point()]
    loss = sum((y * torch.randn(y.shape, generator=seeds, dtype=y.dtype)).sum() for y in tensors)
    wanted = [x for x in sources if x.requires_grad]
    gradients = torch.autograd.grad(loss, wanted, materialize_grads=True) if trains else ()
    return tree_structure(results), leaves, gradients


def assert_same(found, expected):
    assert found[0] == expected[0]
    for have, want in zip([*found[1], *found[2]], [*expected[1], *expected[2]], strict=True):
        assert type(have) is type(want)
        if isinstance(want, torch.Tensor | float):
            assert_close(have, want, rtol=1e-9, atol=1e-9, equal_nan=True)
        else:
            assert have == want


def compare(target, make=lambda steps: [sequence(steps)], *, trains=True, lengths=(12, 12, 17, 1)):
    """The first call, a warm one, and other lengths. Returns the fused form."""
    torch.manual_seed(0)
    plain, fused = copy.deepcopy(target), fuse(copy.deepcopy(target))
    for steps in lengths:
        given = make(steps)
        try:
            expected = outcome(plain, given, trains)
        except (IndexError, NameError, RuntimeError):
            assert steps == 1
            continue
        assert_same(outcome(fused, given, trains), expected)
    return fused


def assert_right(target, *, lengths=(12, 12), **options):
    """Whether it is fused or not."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is not fused")
        compare(target, lengths=lengths, **options)


def assert_silent(target, *, lengths=(12, 12), **options):
    with warnings.catch_warnings(action="error"):
        compare(target, lengths=lengths, **options)


def assert_fused(target, make=lambda steps: [sequence(steps)], *, trains=True, spare=2, loops=1, **options):
    """All but `spare` steps of so many loops must run fused."""
    fused = compare(target, make, trains=trains, **options)
    with torch.set_grad_enabled(trains):
        explain(fused, *make(40))
        text = explain(fused, *make(40))
    counts = [(int(done), int(steps)) for done, steps in re.findall(r"fused, (\d+) of (\d+)", text)]
    assert len(counts) >= loops and all(steps - done <= spare for done, steps in counts), text


def assert_refused(target, cause, make=lambda steps: [sequence(steps)], **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare(target, make, **options)
    assert len(caught) == 1 and caught[0].category is UserWarning, [str(own.message) for own in caught]
    assert re.search(rf"is not fused.*{cause}.*test_\w+\.py:\d+.*To fuse it", str(caught[0].message)), caught[0].message
