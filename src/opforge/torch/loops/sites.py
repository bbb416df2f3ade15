"""A `for` statement, and what its calls have found out about it."""

from dataclasses import dataclass, field
from typing import Any

from opforge.torch.loops.places import Place
from opforge.torch.loops.variables import Names, Usage
from opforge.transforms.refusals import Unfusable


@dataclass(eq=False)
class Site:
    """A `for` statement. `step(scope, item)` is its body, and returns whether the loop goes on.

    `lazy` are the variables that may hold work not yet done. `subscripted` are the dotted names that the body indexes
    by the loop's own variable.
    """

    place: str
    step: Any
    usage: Usage
    lazy: Names
    subscripted: tuple[tuple[str, ...], ...]
    reads_its_number: bool
    # Whether the loop has several variables, as over a `zip`, and whether its body gets an attribute by one of them.
    zips: bool
    picks_attributes: bool
    obstacle: Unfusable | None
    # Whether a trace may take the usual side of a branch on `any` or `all`.
    assumes: bool

    # The class of its scopes, under which its proofs are kept.
    scope: type = field(default_factory=lambda: type("Scope", (), {}))
    places: tuple[Place, ...] | None = None
    period: int = 1
    # For each list, the axis that it was last stacked along.
    axes: dict[Any, int] = field(default_factory=dict)
    # For a variable that starts as a number, the shape, dtype and device that it last had once it was a tensor.
    types: dict[Any, tuple[Any, ...]] = field(default_factory=dict)
    # By the number of steps and the gradient mode: where an earlier call started to fuse, and whether it drew.
    routes: dict[Any, tuple[tuple[int, ...], bool]] = field(default_factory=dict)
    # Under autocast: the dtypes of a real step's results, by the `id` of a translation and the dtypes that it is given.
    # The entry also keeps the translation alive.
    dtypes: dict[Any, tuple[Any, list[Any] | None]] = field(default_factory=dict)
    # The types that the variables had in calls whose first step was unlike the others.
    late: set[tuple[type, ...]] = field(default_factory=set)
    # The gradient modes in which a step has been watched.
    modes: set[bool] = field(default_factory=set)
    # Whether a step has been seen to replace a state.
    carries: bool = False
    holds_loops: bool = False
    has_no_tensors: bool = False
