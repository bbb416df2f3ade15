"""Cutting a graph of known shapes into frames, between the nodes that the interpreter keeps.

a = tanh(x + b);  y = large @ a;  z = sigmoid(y) * a      ->      a = frame(x);  y = large @ a;  z = frame(y, a)
"""

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from opforge.compiler.frames.rewriting import obstacle
from opforge.core import dims, first_use
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Operator
from opforge.core.threads import get_num_threads
from opforge.ops.loops.bodies import usual_size
from opforge.transforms.refusals import Unfusable

# Its attribute `frame` runs it.
FRAME = Operator("frame", lambda *types, frame: NotImplemented, lambda *arrays, frame: frame(*arrays), multiple=True)

# From so many multiplications or elements on, the libraries' threads and blocking repay their calls.
_LARGE_PRODUCT, _LARGE_TENSOR = 1 << 22, 1 << 19
# A frame multiplies as fast as one thread of theirs, and spares a convolution the copying of its windows.
_LARGER_ALONE = {"matmul": 8, "conv": 32, "conv_transpose": 32}
# In nanoseconds: the interpreter's call for a node, its pass over an element, and a multiplication.
_PER_NODE, _PER_ELEMENT, _PER_PRODUCT = 1500, 0.5, 0.03
# Compiling is worth it where it can save this share of the time, for a run of nodes that take at least so long.
_LEAST_SHARE, _LEAST_TIME = 0.25, 4 * _PER_NODE
_MOST_NODES, _SHORT = 5000, (12 * _PER_NODE, 2000 * _PER_NODE)
# So many multiplications stand for one element in one pass of `top_k`, which leaves all but short ones to NumPy.
_PER_CHOICE = 256


class _Work(NamedTuple):
    nodes: int
    elements: int
    products: int

    @property
    def overhead(self) -> float:
        return self.nodes * _PER_NODE + self.elements * _PER_ELEMENT


def with_frames(graph: Graph, *, only_short: bool = False) -> Graph | None:
    """None where nothing is gained. The result shares its values with `graph`, and only the interpreter can read it.

    `only_short` takes only what looks like a streaming model: a graph that is one frame, of many nodes and little work.
    """
    works = {node: _work(node) for node in graph.nodes}
    # Even stages are the interpreter's. A node runs in the earliest that it can.
    stages, ready = defaultdict[int, list[Node]](list), dict[Value, int]()
    for node, work in works.items():
        # A size that depends on data is known only once the value that defines it has been computed.
        sizes = node.symbols | dims.symbols_of(tuple([y.shape for y in node.outputs]))
        first = max([ready.get(x, 0) for x in (*node.inputs, *[graph.sources[name][0] for name in sizes])], default=0)
        stage = first + (first % 2 != _suits_a_frame(node, work))
        stages[stage].append(node)
        ready |= dict.fromkeys(node.outputs, stage)
    overheads = {stage: sum(works[node].overhead for node in nodes) for stage, nodes in stages.items() if stage % 2}
    chosen = [stage for stage, time in overheads.items() if time >= _LEAST_TIME and len(stages[stage]) <= _MOST_NODES]
    total = sum(work.overhead + work.products * _PER_PRODUCT for work in works.values())
    is_whole = list(stages) == chosen
    if only_short and not (is_whole and _SHORT[0] <= total <= _SHORT[1]):
        return None
    if not is_whole and sum(overheads[stage] for stage in chosen) < _LEAST_SHARE * total:
        return None
    last_use = {x: stage for stage in sorted(stages) for node in stages[stage] for x in node.inputs}
    last_use |= dict.fromkeys(graph.outputs, math.inf)  # type: ignore[arg-type]
    nodes = []
    for stage, own in sorted(stages.items()):
        made = [y for node in own for y in node.outputs]
        inputs = [
            x
            for x in dict.fromkeys(x for node in own for x in node.inputs)
            if x.constant is None and ready.get(x) != stage
        ]
        outputs = [y for y in made if last_use.get(y, 0) > stage]
        if is_whole:
            inputs, outputs = list(graph.inputs), list(graph.outputs)
        nodes += _as_frame(inputs, outputs, own) if stage in chosen and outputs else own
    if not any(node.operator is FRAME for node in nodes):
        return None
    return Graph(graph.inputs, graph.outputs, nodes, graph.conditions, graph.sources)


def _as_frame(inputs: Sequence[Value], outputs: Sequence[Value], nodes: list[Node]) -> list[Node]:
    try:
        frame = first_use.module("opforge.kernels.cpu.frames").Frame(Graph(inputs, outputs, nodes, (), {}))
    except (Unfusable, first_use.Unfinished):
        return nodes
    except Exception as error:  # A fault of the compiler's need not stop a model that the interpreter can run.
        message = f"opforge could not compile {len(nodes)} nodes of a graph, and interprets them: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return nodes
    return [Node(FRAME, tuple(inputs), tuple(outputs), {"frame": frame})]


def _suits_a_frame(node: Node, work: _Work) -> bool:
    # The int8 kernels also round what they multiply, which a frame does not, and results must not depend on the route.
    layers = [own for own in itertools.chain([node], *map(Graph.walk, _graphs_of(node))) if own.op == "int8_layer"]
    rounds = any(_size(layer.inputs[0]) > _sizes(layer.inputs[0])[-1] for layer in layers)
    limit = _LARGE_PRODUCT * max(_LARGER_ALONE.get(node.op, 1) // get_num_threads(), 1)
    # A layer's kernel skips the padding of its rows, and NumPy's FFT is more exact than a frame's product.
    if "lengths" in node.attrs.get("given", ()) or node.op == "fourier":
        return False
    # NumPy reads an operand at any strides, where a frame first copies all of it.
    elements = max([work.elements, *[_size(x) for x in node.inputs if x.constant is None]])
    return work.products < limit and elements < _LARGE_TENSOR and not rounds and obstacle(node) is None


def _graphs_of(node: Node) -> list[Graph]:
    return [attr for attr in node.attrs.values() if isinstance(attr, Graph)]


def _sizes(x: Value) -> list[int]:
    return list(map(usual_size, x.shape or (1,)))


def _size(x: Value) -> int:
    return math.prod(_sizes(x))


def _work(node: Node) -> _Work:
    inputs, attrs, elements = node.inputs, node.attrs, sum(map(_size, node.outputs))
    if node.op in ("cond", "scan", "time_loop"):
        graphs = [attrs["body"].graph] if node.op == "time_loop" else _graphs_of(node)
        steps = 1 if node.op == "cond" else _steps(node)
        return _Work(
            *[
                steps * sum(own)
                for own in zip((1, 0, 0), *[_work(own) for graph in graphs for own in graph.nodes], strict=True)
            ]
        )
    if "seq_axis" in attrs and "given" in attrs:
        # A backward pass takes further inputs, after the operands.
        weights = sum(
            _size(x) for name, x in zip(attrs["given"], inputs, strict=False) if name != "x" and x.constant is not None
        )
        # Its call costs as much as several others.
        return _Work(8, elements, math.prod(_sizes(inputs[0])[:2]) * weights)
    if node.op == "top_k":
        # A frame passes over the operand for each element that it takes, where NumPy sorts.
        taken = _sizes(node.outputs[0])[attrs["axis"] if inputs[0].shape else 0]
        return _Work(4, _size(inputs[0]), _size(inputs[0]) * taken * _PER_CHOICE)
    if node.op == "matmul":
        return _Work(1, elements, elements * _sizes(inputs[0])[-1])
    if node.op in ("conv", "conv_transpose"):
        places = elements if node.op == "conv" else _size(inputs[0])
        return _Work(4, elements, places * math.prod(_sizes(inputs[1])[1:]))
    return _Work(1, 0 if node.operator.view else max([elements, *[_size(x) for x in inputs if x.constant is None]]), 0)


def _steps(node: Node) -> int:
    if node.op == "scan":
        return _sizes(node.inputs[int(node.attrs["carries"])])[0]
    return _sizes(node.inputs[node.attrs["body"].states])[int(node.attrs["axes"][0])]
