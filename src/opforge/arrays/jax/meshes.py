"""Calls on arrays that are spread over a mesh of devices, whether its axes are automatic, explicit or manual."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from opforge.core.types import Tensor, TensorType

Tensors = Sequence[Tensor]
# The mesh axes over which each axis of an array is split.
Spec = Sequence[Any]


def mesh_of(inputs: Tensors) -> Any:
    """The mesh in the inputs' types, else that of the context. It may be empty."""
    meshes = (jax.typeof(x).sharding.mesh for x in inputs)
    return next((mesh for mesh in meshes if not mesh.empty), None) or jax.sharding.get_abstract_mesh()


def spread_out(inputs: Tensors) -> bool:
    """Whether an input may be split between devices. Under `shard_map`, each device has whole arrays of its own."""
    mesh = mesh_of(inputs)
    return any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())


def holds_whole_arrays(context: Any) -> bool:
    """The opposite of `spread_out`, for a program that is being lowered. XLA cannot split a call back into Python."""
    if isinstance(context, mlir.SPMDAxisContext):
        return all(size == 1 or name in context.manual_axes for name, size in context.mesh.shape.items())
    return bool(context.num_devices == 1)


def device_count(context: Any) -> int:
    """Of a program that is being lowered."""
    return int(context.mesh.size if isinstance(context, mlir.SPMDAxisContext) else context.num_devices)


def varying_alike(arrays: Tensors, others: Tensors = ()) -> list[Tensor]:
    """Under `shard_map`, `arrays` marked as varying over each mesh axis over which any of them, or of `others`, does.

    JAX then sums the gradient of a shared weight over the devices.
    """
    axes = frozenset().union(*[varying_axes(jax.typeof(x)) for x in (*arrays, *others)])
    return [lax.pcast(x, tuple(axes - varying_axes(jax.typeof(x))), to="varying") if axes else x for x in arrays]


def varying_axes(aval: Any) -> frozenset[Any]:
    return frozenset(aval.manual_axis_type.varying)


def spec_of(x: Tensor) -> Spec:
    aval = jax.typeof(x)
    return (*aval.sharding.spec, *[None] * aval.ndim)[: aval.ndim]


def inherited_spec(result: TensorType, inputs: Tensors) -> Spec:
    """A result is split like the input of its shape, or else along the axes that it seems to share with a split one.

    Any answer gives the same values. A good one moves no data.
    """
    shape = result.shape or ()
    split = [x for x in inputs if any(spec_of(x))]
    source = next((x for x in split if x.shape == shape), split[0] if split else None)
    spec: list[Any] = [None] * len(shape)
    for axis, names in enumerate(() if source is None else spec_of(source)):
        assert source is not None
        free = [own for own, size in enumerate(shape) if size == source.shape[axis] and spec[own] is None]
        if names and free:
            spec[axis if axis in free else free[0]] = names
    return spec


def run_automatically(run: Callable[..., Tensors], inputs: Tensors, specs: Sequence[Spec]) -> Tensors:
    """`run(*inputs)` with the compiler choosing how its steps are split, and its results split as given."""
    mesh = mesh_of(inputs)
    shardings = [NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs]
    function = jax.sharding.auto_axes(
        lambda *arrays: list(run(*arrays)), axes=mesh.explicit_axes, out_sharding=shardings
    )
    results: Tensors = function(*inputs)
    return results
