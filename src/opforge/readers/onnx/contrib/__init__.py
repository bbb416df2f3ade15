"""ONNX Runtime's own operators, which it calls contrib operators. Importing a family declares it."""

from opforge.readers.onnx.contrib import attention, delta, fused, integers, normalization  # noqa: F401
