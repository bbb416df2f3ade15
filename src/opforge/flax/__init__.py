"""Recurrent layers for Flax's NNX."""

from opforge.core.extras import import_extra as _import_extra

_import_extra("flax.nnx", "flax", "opforge.flax")

from opforge.flax.recurrent import GRU, LSTM  # noqa: E402

__all__ = ["GRU", "LSTM"]
