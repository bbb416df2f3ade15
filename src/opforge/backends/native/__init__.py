"""Running a graph on opforge's kernels and NumPy."""

from opforge.backends.native.program import NativeProgram
from opforge.backends.native.rewrites import for_numpy
from opforge.core.graph import Graph
from opforge.core.program import Program

__all__ = ["NativeProgram", "compile_graph"]


def compile_graph(graph: Graph) -> Program:
    return NativeProgram(for_numpy(graph))
