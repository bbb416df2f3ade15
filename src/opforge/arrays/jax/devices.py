"""Where JAX arrays live, as far as that shows before a computation is compiled."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opforge.arrays.places import NARROWED, Place
from opforge.core.dims import Dim
from opforge.core.types import Array, Tensor, TensorType


def is_concrete(x: Tensor) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def device_of(x: Tensor) -> Any:
    """The one device that `x` is committed to. JAX itself places tracers and uncommitted or sharded arrays."""
    return x.device if is_concrete(x) and x.committed and isinstance(x.device, jax.Device) else None


def place_of(*arrays: Tensor) -> Place:
    device = next((found for found in map(device_of, arrays) if found is not None), None)
    return Place(jnp, device, {} if jax.config.jax_enable_x64 else NARROWED)  # type: ignore[attr-defined]


def platform_of(x: Tensor) -> str:
    """A tracer has no device yet, and is taken to be bound for the default one."""
    return str(next(iter(x.devices())).platform) if is_concrete(x) else jax.default_backend()


def peek(x: Tensor) -> Array | None:
    return np.asarray(x) if is_concrete(x) and x.is_fully_addressable and platform_of(x) == "cpu" else None


def on_cpu(inputs: Sequence[Tensor]) -> bool:
    return all(platform_of(x) == "cpu" for x in inputs)


def is_sized(type: TensorType) -> bool:
    """Whether a result's shape is known before its data. The symbols of `jax.export` count as known."""
    return type.shape is not None and not any(isinstance(size, Dim) for size in type.shape)
