"""The base of values that stand in for arrays while a function is traced or differentiated."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from opforge.core import dims
from opforge.core.dtypes import DType
from opforge.core.errors import TracingError
from opforge.core.operator import Attrs, Operator
from opforge.core.types import Array, Shape, Tensor, TensorType, known_shape

# Tapes and bodies are numbered as they start, so the innermost has the highest level.
levels = itertools.count(1)


def _method(name: str, module: str = "opforge.ops", reflected: bool = False) -> Callable[..., Any]:
    """A method that calls an operator. Operators are built on this module, so they are found by name."""

    def method(*args: Any, **keywords: Any) -> Any:
        return getattr(importlib.import_module(module), name)(*(args[::-1] if reflected else args), **keywords)

    return method


def _numpy_method(name: str) -> Callable[..., Any]:
    """A method that NumPy's function of the same name calls too, with `out=None` and perhaps `dtype=None`."""
    plain = _method(name)

    def method(*args: Any, **keywords: Any) -> Any:
        given = {key: value for key, value in keywords.items() if value is not None or key not in ("out", "dtype")}
        return plain(*args, **given)

    return method


class Tracer:
    """Has a type and Python's array syntax. Of an operator's inputs, the tracer with the highest `level` handles it."""

    __slots__ = ()
    # Makes `array + tracer` call `__radd__`, and NumPy's own functions refuse.
    __array_ufunc__ = None
    __array_priority__ = 1000
    type: TensorType
    level: int

    def handle(self, op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape | None:
        return self.type.shape

    @property
    def ndim(self) -> int | None:
        return self.type.ndim

    @property
    def size(self) -> dims.Size:
        return dims.product(known_shape("size", self))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return _method("matrix_transpose")(self)

    def reshape(self, *shape: Any) -> Tensor:
        """As NumPy's method, so 0 is a size."""
        return _method("reshape")(self, shape[0] if len(shape) == 1 else shape, allowzero=True)

    def transpose(self, *axes: Any) -> Tensor:
        return _method("transpose")(self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    def flatten(self) -> Tensor:
        return self.reshape(-1)

    ravel = flatten

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TracingError(f"a traced {self.type} cannot be changed; make a new one with ops.where or ops.scatter_nd")

    def __len__(self) -> int:
        shape = known_shape("len", self)
        if not shape:
            raise TracingError("len() of a traced scalar")
        return shape[0].__index__()

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def _refuse(self, *args: Any, **keywords: Any) -> NoReturn:
        # The caller may catch the error and go on, as it would not on real data.
        if (trace := getattr(self, "trace", None)) is not None:
            trace.needed_data = True
        raise TracingError(
            f"a traced {self.type} cannot be used as data or as a Python value; "
            "use opforge.ops in place of NumPy, and ops.where or ops.cond in place of `if`"
        )

    def __array__(self, *args: Any, **keywords: Any) -> Array:
        self._refuse()

    def __hash__(self) -> int:
        return id(self)

    __bool__ = __float__ = __int__ = __complex__ = item = tolist = _refuse
    __getitem__ = _method("getitem", "opforge.ops.subscript")
    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", reflected=True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", reflected=True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", reflected=True)
    __mod__, __rmod__ = _method("remainder"), _method("remainder", reflected=True)
    __pow__, __rpow__ = _method("pow"), _method("pow", reflected=True)
    __matmul__, __rmatmul__ = _method("matmul"), _method("matmul", reflected=True)
    __and__ = __rand__ = _method("bitwise_and")
    __or__ = __ror__ = _method("bitwise_or")
    __xor__ = __rxor__ = _method("bitwise_xor")
    __lshift__, __rlshift__ = _method("bitwise_left_shift"), _method("bitwise_left_shift", reflected=True)
    __rshift__, __rrshift__ = _method("bitwise_right_shift"), _method("bitwise_right_shift", reflected=True)
    __neg__, __pos__, __abs__ = _method("negative"), _method("positive"), _method("abs")
    __invert__ = _method("bitwise_invert")
    __eq__, __ne__ = _method("equal"), _method("not_equal")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    astype, copy, squeeze = _method("astype"), _method("copy"), _method("squeeze")
    sum, prod, mean, cumsum = map(_numpy_method, ("sum", "prod", "mean", "cumulative_sum"))
    max, min, argmax, argmin = map(_numpy_method, ("max", "min", "argmax", "argmin"))
    any, all, clip = map(_numpy_method, ("any", "all", "clip"))
