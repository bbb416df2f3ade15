"""`opforge ops`: the support tables, from the registries."""

from opforge.backends import onnx, openvino
from opforge.cli import terminal
from opforge.core.errors import OpforgeError
from opforge.core.operator import Operator, registry
from opforge.readers.formats import FORMATS
from opforge.testing.checks import sample_function
from opforge.transforms.grad import vjp

# By the name of the backend, which is also that of its runtime's package and of the extra that installs it.
LOWERINGS = {"openvino": openvino, "onnxruntime": onnx}


def show_operators(*, as_json: bool) -> None:
    table = {
        name: {"native": "NumPy" if op.kernel is None else "kernel", "gradient": _gradient(op)}
        | {backend: module.support(op) for backend, module in LOWERINGS.items()}
        for name, op in sorted(registry.items())
    }
    if as_json:
        terminal.print_json(table)
    else:
        columns = ["operator", *next(iter(table.values()))]
        terminal.print_table(columns, [(name, *row.values()) for name, row in table.items()])


def show_reader(name: str, *, as_json: bool) -> None:
    (format,) = (format for format in FORMATS if format.name.lower() == name)
    operators = sorted(format.reader().OPERATORS, key=str.lower)
    if as_json:
        terminal.print_json({"format": format.name, "operators": operators})
    else:
        print(*operators, sep="\n")


def _gradient(op: Operator) -> str:
    if op.gradient is not None or op.decompose is None:
        return "no" if op.gradient is None else "direct"
    # A decomposition has a gradient only if its parts do, which shows in a sample's.
    sample = next(sample for sample in op.samples() if sample.error is None)
    try:
        result, pullback = vjp(sample_function(op, sample), *sample.inputs)
        gradients = pullback(result)
    except OpforgeError:
        return "no"
    return "decomposed" if any(gradient is not None and gradient.any() for gradient in gradients) else "no"
