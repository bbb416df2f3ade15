"""For PyTorch models: `fuse` and `scan` for loops, `Recurrent` for cells, `torch.nn`'s recurrent layers, reversals."""

from opforge.core.extras import import_extra as _import_extra

# Also registers `torch.ops.opforge`, which a saved exported program needs.
_import_extra("opforge.arrays.torch", "torch", "opforge.torch")

from opforge.torch.cell_layer import Recurrent  # noqa: E402
from opforge.torch.conversion import convert, revert  # noqa: E402
from opforge.torch.loops.targets import explain, fuse  # noqa: E402
from opforge.torch.quantization import quantize  # noqa: E402
from opforge.torch.recurrent import GRU, LSTM, RNN  # noqa: E402
from opforge.torch.reversal import Reverse, ReverseSequence  # noqa: E402
from opforge.torch.scanning import scan  # noqa: E402

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Recurrent",
    "Reverse",
    "ReverseSequence",
    "convert",
    "explain",
    "fuse",
    "quantize",
    "revert",
    "scan",
]
