"""Running a graph on opforge's kernels and NumPy."""

from opforge.backends.native.compiled import CompiledProgram
from opforge.backends.native.program import NativeProgram
from opforge.backends.native.rewrites import for_numpy
from opforge.core.graph import Graph
from opforge.core.program import Program
from opforge.transforms.quantize import with_int8_layers, with_stored_int8

__all__ = ["NativeProgram", "compile_graph"]


def compile_graph(graph: Graph, *, int8: bool = False, stored_int8: bool = True, interpret: bool = False) -> Program:
    graph = for_numpy(graph)
    graph = with_int8_layers(graph) if int8 else with_stored_int8(graph) if stored_int8 else graph
    return NativeProgram(graph) if interpret else CompiledProgram(graph)
