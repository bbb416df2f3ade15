"""A jaxpr as a function of flat arrays, in one form for all of JAX's versions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal

from opforge.core.types import Tensor
from opforge.transforms.refusals import is_of_library, users_place

_FUNCTION_FILES = ("lax/erf.py", "numpy/ufuncs.py", "random", "scipy/special.py")


@dataclass(frozen=True, eq=False)
class Program:
    """What the jaxpr closes over comes last among the inputs."""

    inputs: Sequence[Any]
    equations: Sequence[Any]
    outputs: Sequence[Any]

    @classmethod
    def of(cls, jaxpr: Any) -> tuple[Self, Sequence[Tensor]]:
        """From an open or closed jaxpr. Also returns the arrays that it closes over."""
        closed, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        return cls((*jaxpr.invars, *jaxpr.constvars), jaxpr.eqns, jaxpr.outvars), closed

    @classmethod
    def trace(cls, function: Callable[..., Sequence[Tensor]], avals: Sequence[Any]) -> tuple[Self, Sequence[Tensor]]:
        return cls.of(jax.make_jaxpr(function)(*map(example, avals)))

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        arrays = dict(zip(self.inputs, inputs, strict=True))

        def read(atom: Any) -> Tensor:
            return atom.val if isinstance(atom, Literal) else arrays[atom]

        for equation in self.equations:
            arrays.update(zip(equation.outvars, bind(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, self.outputs))

    def pruned(self) -> Self:
        """Without the equations that no output needs."""
        needed, live = {atom for atom in self.outputs if not isinstance(atom, Literal)}, []
        for equation in reversed(self.equations):
            if not needed.isdisjoint(equation.outvars):
                live.append(equation)
                needed.update(atom for atom in equation.invars if not isinstance(atom, Literal))
        return replace(self, equations=live[::-1])


def bind(equation: Any, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    primitive = equation.primitive
    with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def example(aval: Any) -> Any:
    """What `make_jaxpr` takes for an array of this type."""
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        sharding=None if aval.sharding.mesh.empty else aval.sharding,
        weak_type=aval.weak_type,
        manual_axis_type=aval.manual_axis_type if aval.manual_axis_type.varying else None,
    )


def avals_of(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


def is_key(aval: Any) -> bool:
    return bool(jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key))


def place_of_equation(equation: Any) -> str:
    frames = getattr(equation.source_info.traceback, "frames", ())
    return users_place([(frame.file_name, frame.line_num) for frame in reversed(frames)])


def is_in_function_of_jax(equation: Any) -> bool:
    """Whether one of JAX's mathematical or random functions, which call no code of the user's, made the equation."""
    files = [Path(frame.file_name).as_posix() for frame in getattr(equation.source_info.traceback, "frames", ())]
    return any(f"/jax/_src/{part}" in file for file in files for part in _FUNCTION_FILES)


def library_function(equation: Any) -> str:
    """The file and name of the library's function that the equation calls, as "numpy/linalg.py:inv". Else nothing."""
    jaxpr = equation.params.get("call_jaxpr", equation.params.get("jaxpr"))
    if equation.primitive.name not in ("jit", "custom_jvp_call", "custom_vjp_call"):
        return ""
    info = getattr(jaxpr, "jaxpr", jaxpr).debug_info
    file = info.func_filename or ""
    return f"{'/'.join(Path(file).parts[-2:])}:{info.func_name}" if is_of_library(file) else ""
