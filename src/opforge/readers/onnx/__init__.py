"""Reading ONNX models."""

from opforge.readers.onnx.model import read
from opforge.readers.onnx.table import OPERATORS

__all__ = ["OPERATORS", "read"]
