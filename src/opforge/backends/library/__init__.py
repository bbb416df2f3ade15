"""A model as a C library: one frame, its weights, and three functions that need only the C library."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import llvmlite.binding as llvm

from opforge.backends.library.entries import Workspace, entries_text, exported
from opforge.backends.library.header import header_text
from opforge.backends.library.targets import Target
from opforge.compiler.frames.rewriting import in_frame_operators, obstacle
from opforge.core.errors import ArgumentError, ModelError
from opforge.core.graph import Graph, Value
from opforge.core.types import printable
from opforge.kernels.cpu.frames import written
from opforge.kernels.cpu.runtime.linking import optimised
from opforge.transforms.refusals import Unfusable

# The object's own addresses are 32 bits apart at most, and LLVM takes the weights as text.
MOST_WEIGHT_BYTES = 512 << 20
_MOST_NAMED = 5


class Library(NamedTuple):
    """`frame` is LLVM IR for any processor with vectors of the target's size."""

    name: str
    header: str
    frame: str
    weights: bytes
    workspace: Workspace

    def object_code(self, target: Target) -> bytes:
        machine = target.machine()
        module = llvm.parse_assembly(f"{self.frame}\nattributes #0 = {{ {target.attributes} }}\n")
        module.link_in(llvm.parse_assembly(entries_text(self.name, self.workspace, self.weights, target)))
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        for item in (*module.functions, *module.global_variables):
            if not item.is_declaration and item.name not in exported(self.name):
                item.linkage = llvm.Linkage.internal
        code: bytes = machine.emit_object(optimised(module, machine))
        return code


def require_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,62}", name):
        raise ArgumentError(f"--name must be a letter and then up to 62 letters, digits or underscores, got {name!r}")


def obstacles(graph: Graph) -> list[str]:
    """Of a graph from `with_shapes`: each cause once, with its nodes."""
    found: dict[str, list[str]] = {}
    for node in graph.nodes:
        # What only follows from an earlier node's open shape would drown that node.
        if (cause := obstacle(node)) and not ("shapes" in cause and not all(map(_is_known, node.inputs))):
            place = node.outputs[0].place or repr(node.outputs[0].name)
            found.setdefault(f"{node.operator.label}: {cause}", []).append(printable(place))
    listed = []
    for cause, places in found.items():
        more = f" and {len(places) - _MOST_NAMED} more" if len(places) > _MOST_NAMED else ""
        listed.append(f"{cause} ({', '.join(places[:_MOST_NAMED])}{more})")
    size = sum(x.constant.nbytes for x in {x for node in graph.walk() for x in node.inputs} if x.constant is not None)
    limit = f"its weights take {size >> 20} MB, and the limit is {MOST_WEIGHT_BYTES >> 20}"
    return listed + [limit] * (size > MOST_WEIGHT_BYTES)


def _is_known(x: Value) -> bool:
    return x.shape is not None and all(isinstance(size, int) for size in x.shape)


def library(graph: Graph, states: Mapping[str, str], name: str, target: Target) -> Library:
    """For a graph without `obstacles`. `states` maps an input to the output that feeds it."""
    try:
        frame = in_frame_operators(graph)
    except Unfusable as reason:
        raise ModelError(f"the model cannot be built: {reason.cause}") from None
    text, layout = written(frame, target.vectors, "#0")
    workspace = Workspace.of(graph, states, layout.arena_bytes)
    header = header_text(name, graph, workspace, layout.problems, target)
    return Library(name, header, text, layout.weights(frame).tobytes(), workspace)
