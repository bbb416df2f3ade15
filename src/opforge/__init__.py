"""Fast, checked operators for padded sequences, with gradients, graphs and model bridges."""

from opforge import ops
from opforge.api import compile, load, save
from opforge.arrays import register_with_dynamo as _register_with_dynamo
from opforge.core.dims import Dim
from opforge.core.errors import (
    ArgumentError,
    BoundsError,
    DTypeError,
    GradientError,
    LengthError,
    MissingExtraError,
    ModelError,
    OpforgeError,
    ShapeError,
    TracingError,
    UndecidableError,
)
from opforge.core.graph import Graph
from opforge.core.operator import Backward, Gradient, Operator, Sample, register
from opforge.core.program import Program
from opforge.core.streams import Stream
from opforge.core.threads import get_num_threads, set_num_threads
from opforge.core.tracing import trace
from opforge.core.types import TensorType
from opforge.ops import cross, gru, lstm, reshape, reverse, reverse_sequence, rnn
from opforge.steps import explain_cell, recurrent
from opforge.transforms.decompose import decompose
from opforge.transforms.grad import value_and_grad, vjp
from opforge.transforms.streaming import streaming

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Backward",
    "BoundsError",
    "DTypeError",
    "Dim",
    "Gradient",
    "GradientError",
    "Graph",
    "LengthError",
    "MissingExtraError",
    "ModelError",
    "Operator",
    "OpforgeError",
    "Program",
    "Sample",
    "ShapeError",
    "Stream",
    "TensorType",
    "TracingError",
    "UndecidableError",
    "compile",
    "cross",
    "decompose",
    "explain_cell",
    "get_num_threads",
    "gru",
    "load",
    "lstm",
    "ops",
    "recurrent",
    "register",
    "reshape",
    "reverse",
    "reverse_sequence",
    "rnn",
    "save",
    "set_num_threads",
    "streaming",
    "trace",
    "value_and_grad",
    "vjp",
]

_register_with_dynamo()
