"""Where JAX arrays live, as far as that shows before a computation is compiled."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opforge.arrays.places import NARROWED, Place
from opforge.core.types import Array, Tensor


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


def spread_out(inputs: Sequence[Tensor]) -> bool:
    """Whether an input is known to span several devices. XLA cannot split a host callback between them."""
    return any(len(x.devices()) > 1 if is_concrete(x) else not jax.typeof(x).sharding.mesh.empty for x in inputs)
