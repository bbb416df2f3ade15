"""An operator with its attributes, in the form that JAX takes as a static argument."""

from dataclasses import dataclass, field
from typing import Any

from opforge.core.operator import Attrs, Operator, exact_key


@dataclass(frozen=True)
class OperatorCall:
    op: Operator
    attrs: Attrs = field(compare=False)
    # It tells apart attributes that are merely equal, such as 2 and 2.0.
    key: Any = field(init=False)

    def __post_init__(self) -> None:
        items = tuple(self.attrs.items())
        object.__setattr__(self, "key", items if self.op.built_in else exact_key(items))

    def __repr__(self) -> str:
        return self.op.name
