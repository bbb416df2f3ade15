"""Which axes of a node's operands and results correspond, entry for entry.

Each axis gets a label, as in `einsum`. An axis that the node sums, cuts or indexes along has None.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from opforge.core.graph import Node, Value
from opforge.core.operator import Operator, Trait
from opforge.core.types import known_shape

Labels = list[Any]


class Links(NamedTuple):
    inputs: Sequence[Labels]
    outputs: Sequence[Labels]


def links_of(node: Node) -> Links | None:
    rule = _rule(node.operator)
    return rule and rule(node)


def has_links(op: Operator) -> bool:
    return _rule(op) is not None


def _rule(op: Operator) -> Callable[[Node], Links] | None:
    return _elementwise if Trait.ELEMENTWISE in op.traits else _RULES.get(op.key)


def _labels(x: Value, without: Iterable[int] = ()) -> Labels:
    """Counted from the last axis, as broadcasting does."""
    rank = len(known_shape("streaming", x))
    dropped = {axis % rank for axis in without}
    return [None if axis in dropped else axis - rank for axis in range(rank)]


def _unlinked(xs: Sequence[Value]) -> list[Labels]:
    return [[None] * len(_labels(x)) for x in xs]


def _elementwise(node: Node) -> Links:
    return Links(list(map(_labels, node.inputs)), list(map(_labels, node.outputs)))


def along(node: Node, axes: Iterable[int], sources: int = 1) -> Links:
    """For a node that works along these axes of its first operands, and keeps their rank."""
    labels = _labels(node.inputs[0], axes)
    return Links([*[labels] * sources, *_unlinked(node.inputs[sources:])], [labels] * len(node.outputs))


def _reduction(node: Node) -> Links:
    (x,), axes = node.inputs, node.attrs["axes"]
    labels = _labels(x, range(x.ndim or 0) if axes is None else axes)
    return Links([labels], [labels if node.attrs["keepdims"] else [label for label in labels if label is not None]])


def _layer_norm(node: Node) -> Links:
    rank = len(_labels(node.inputs[0]))
    return along(node, range(node.attrs["axis"] % rank, rank))


def _transpose(node: Node) -> Links:
    labels = _labels(node.inputs[0])
    return Links([labels], [[labels[axis] for axis in node.attrs["axes"]]])


def _matmul(node: Node) -> Links:
    a, b, *_ = labels = list(map(_labels, node.inputs))
    batch = max(a, b, key=len)[:-2]
    # Zero points broadcast to their operands.
    return Links(
        [[*a[:-1], None], [*b[:-2], None, -1] if len(b) > 1 else [None], *[[None] * len(x) for x in labels[2:]]],
        [[*batch, *[-2] * (len(a) > 1), *[-1] * (len(b) > 1)]],
    )


def _take(node: Node) -> Links:
    x, indices = _labels(node.inputs[0], [node.attrs["axis"]]), list(range(len(_labels(node.inputs[1]))))
    axis = x.index(None)
    return Links([x, indices], [[*x[:axis], *indices, *x[axis + 1 :]]])


def _by_coordinates(node: Node) -> Links:
    """The coordinates index the first axes. The other axes are the last ones of the result, and of any updates."""
    x, indices, *_ = node.inputs
    depth = known_shape("streaming", indices)[-1]
    if not isinstance(depth, int):
        return Links(_unlinked(node.inputs), _unlinked(node.outputs))
    kept = len(_labels(x)) - depth
    first, _, *updates, result = (_labels(y, range(len(_labels(y)) - kept)) for y in (*node.inputs, *node.outputs))
    if updates:
        return Links([first, *_unlinked([indices]), *updates], [result])
    places = list(range(len(result) - kept))
    return Links([first, [*places, None]], [[*places, *result[len(places) :]]])


def _quantized(node: Node) -> Links:
    return along(node, [node.attrs["axis"]] if node.inputs[1].shape else [])


def _pad(node: Node) -> Links:
    return along(node, [axis for axis, pair in enumerate(node.attrs["widths"]) if pair != (0, 0)])


def _window(node: Node) -> Links:
    """Filters mix the channels. A pool does not."""
    return along(node, range(2 if node.op.endswith("pool") else 1, len(_labels(node.inputs[0]))))


WINDOWS = ("avg_pool", "conv", "conv_integer", "conv_transpose", "max_pool")

_RULES: dict[str, Callable[[Node], Links]] = {
    **dict.fromkeys(("astype", "identity", "stop_gradient", "where", "widen"), _elementwise),
    **dict.fromkeys(("argmax", "argmin", "max", "mean", "min", "prod", "sum"), _reduction),
    **dict.fromkeys(
        ("cumulative_sum", "log_softmax", "slice", "softmax", "split", "top_k"),
        lambda node: along(node, [node.attrs["axis"]]),
    ),
    **dict.fromkeys(("matmul", "matmul_integer"), _matmul),
    **dict.fromkeys(("dequantize", "quantize"), _quantized),
    **dict.fromkeys(("pad", "pad_from_inside"), _pad),
    **dict.fromkeys(WINDOWS, _window),
    **dict.fromkeys(("gather_nd", "scatter_nd"), _by_coordinates),
    "batch_norm": lambda node: along(node, [1]),
    "concat": lambda node: along(node, [node.attrs["axis"]], len(node.inputs)),
    "fourier": lambda node: along(node, [-2, -1]),
    "layer_norm": _layer_norm,
    "reverse": lambda node: along(node, node.attrs["axes"]),
    "reverse_sequence": lambda node: along(node, [node.attrs["seq_axis"], node.attrs["batch_axis"]]),
    "take": _take,
    "transpose": _transpose,
}
