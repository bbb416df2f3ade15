"""`jax.lax.scan`, fused."""

from opforge.core.extras import import_extra as _import_extra

_import_extra("jax", "jax", "opforge.jax")

from opforge.jax.scanning import scan  # noqa: E402

__all__ = ["scan"]
