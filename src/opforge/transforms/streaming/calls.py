"""A node of the whole signal's graph with its operands for one chunk, and the rule for one that is local in time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opforge import ops
from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.graph import Node, Value
from opforge.core.operator import Attrs
from opforge.core.tracing import Trace
from opforge.core.types import Shape, Tensor, pad_rank
from opforge.transforms.streaming.links import Links
from opforge.transforms.streaming.timeline import Chunks, Obstacle, Timed

READS_LENGTH = "depends on the length of the whole signal"
ACROSS_TIME = "works across all of time"


class ChunkCall(NamedTuple):
    """`operands` are `Timed`, or the same for all chunks. `attrs` and the results' `shapes` are for a long signal."""

    node: Node
    operands: Sequence[Any]
    attrs: Attrs
    shapes: Sequence[Shape | None]
    length: Size
    chunks: Chunks

    def grows(self, item: Any) -> bool:
        """Whether a size, or nested tuples, depend on the signal's length."""
        return not dims.symbols_of(self.length).isdisjoint(dims.symbols_of(item))

    def run(self, operands: Sequence[Tensor], **changes: Any) -> Sequence[Tensor]:
        """The node's operator on other operands, and with these attributes changed."""
        op = self.node.operator
        return op.unpack(Trace.active().record(op, operands, {**self.attrs, **changes}))

    def timed(self, position: int, axis: int, like: Timed) -> Timed:
        """An operand that is as long along `axis` as the tensor that `like` stands for."""
        x = self.operands[position]
        if isinstance(x, Timed):
            if x.axis != axis:
                raise Obstacle("pairs each step with every other")
            return x
        if not _is_uniform(x, axis):
            raise Obstacle("reads a tensor that has an entry for each step, but does not arrive in chunks")
        return self.chunks.spread(ops.slice(x, 0, 1, axis=axis), axis, like)

    def local(self, links: Links, **changes: Any) -> list[Timed]:
        """The results, where `links` show that the node treats each step by itself."""
        found = [(labels[x.axis], x) for x, labels in zip(self.operands, links.inputs, strict=True) if type(x) is Timed]
        label, like = found[0]
        if any(own is None for own, _ in found) or not all(label in labels for labels in links.outputs):
            raise Obstacle(ACROSS_TIME)
        if any(own != label for own, _ in found):
            raise Obstacle("pairs each step with every other")
        if self.grows(tuple({**self.attrs, **changes}.values())):
            raise Obstacle(READS_LENGTH)
        timed = {
            position: self.timed(position, labels.index(label), like)
            for position, (x, labels) in enumerate(zip(self.operands, links.inputs, strict=True))
            if isinstance(x, Timed) or (label in labels and x.shape[labels.index(label)] != 1)
        }
        timed = dict(zip(timed, self.chunks.aligned(list(timed.values())), strict=True))
        operands = [timed.get(position, x) for position, x in enumerate(self.operands)]
        axes = [labels.index(label) for labels in links.outputs]
        return self.chunks.mapped(lambda tensors, _: self.run(tensors, **changes), operands, axes)


def _is_uniform(x: Value, axis: int) -> bool:
    """A model of fixed length has its zeros, and whatever else it repeats for each step, at that length."""
    if x.constant is not None:
        return bool((x.constant == x.constant.take([0], axis)).all())
    node = x.producer
    is_repeated = node is not None and node.op in ("broadcast_to", "full") and node.inputs[0].shape is not None
    return is_repeated and pad_rank(node.inputs[0].shape, x.ndim)[axis] == 1  # type: ignore[union-attr, arg-type]
