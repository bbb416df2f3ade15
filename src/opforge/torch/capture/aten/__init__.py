"""ATen's operators in ours, with PyTorch's values, gradients and errors, at kinks too.

A rule takes the arguments of ATen's schema, and one for an overload comes before one for the operator. Tensors other
than masks and indices are first cast to the dtype of the result, except for the rules in these tables:

| Table | Its rules |
| --- | --- |
| `COMPARISONS` | Take operands of their common dtype |
| `UNCAST` | Take operands as they are |
| `SHAPED` | Take operands as they are, after the type of the result |

The rule of a random operator takes a `Draw` first.
"""

from opforge.torch.capture.aten import arithmetic, draws, indexing, linalg, losses, reductions
from opforge.torch.capture.aten.arithmetic import COMPARISONS, FACTORIES
from opforge.torch.capture.aten.draws import Draw
from opforge.torch.capture.aten.indexing import SHAPED
from opforge.torch.capture.aten.reductions import FOR_CELLS

UNCAST = {**arithmetic.UNCAST, **reductions.UNCAST, **losses.UNCAST, **draws.RULES, **SHAPED}
RULES = {**arithmetic.RULES, **reductions.RULES, **indexing.RULES, **linalg.RULES, **losses.RULES}
RULES |= COMPARISONS | UNCAST

__all__ = ["COMPARISONS", "FACTORIES", "FOR_CELLS", "RULES", "SHAPED", "UNCAST", "Draw"]
