"""Matrix products, convolutions and pools as sums over windows, each with its weights packed for its own loops.

y = conv(x, w)      ->      for p, m, c, k:  y[16*p + m] += x[35*c + p + k] * packed[48*c + 16*k + m]
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from opforge.compiler.frames.layouts import Joined, LayoutWriter, Lazy, Sizes
from opforge.compiler.frames.program import FrameProgram, Packing
from opforge.compiler.ir.nodes import Apply, Buffer, Element, Expression, Index, Number, Statement, axes_of
from opforge.compiler.ir.tensors import (
    At,
    Reduction,
    Tensor,
    broadcast_index,
    element_of,
    filled,
    named_axes,
    neutral,
    window,
)
from opforge.compiler.schedule.blocking import Machine

Term = Callable[[At, At], Expression]

# Weights past this size do not stay in the nearest cache, so they are stored in the order in which they are read.
_STREAMED_BYTES = 16 << 10
# In cycles: turning one element to another layout, and adding up the lanes of a vector.
_TURNING, _ACROSS_LANES = 0.6, 2.5


class ProductWriter(LayoutWriter):
    def __init__(self, program: FrameProgram, machine: Machine) -> None:
        super().__init__(program, checks=True)
        self.machine, self._buffers = machine, dict[Packing, Buffer]()

    def weight(self, packing: Packing, dtype: str) -> Buffer:
        if packing not in self._buffers:
            *outer, last = packing.shape
            size = math.prod(outer) * (last + -last % (packing.panel or 1))
            self._buffers[packing] = Buffer(f"weight{len(self._buffers)}", dtype, size)
            self.program.weights[self._buffers[packing]] = packing
        return self._buffers[packing]

    def matmul(self, shape: Sizes, lanes: int, a: Tensor, b: Tensor) -> Tensor:
        a, b = self.computed(a), self.computed(b)
        return self._product(
            shape,
            a.shape[-1:],
            lambda at, inner: a.at(broadcast_index(a, (*at[:-1], *inner))),
            lambda at, inner: b.at(broadcast_index(b, (*at[:-2], *inner, at[-1]))),
        )

    def conv(self, shape: Sizes, x: Lazy, w: Lazy, bias: Lazy | None = None, *, groups: int, **attrs: Any) -> Tensor:
        (batch, filters, *counts), (_, depth, *kernel) = shape, w.shape
        x, firsts, kernel = self._reached(x, counts, kernel, **attrs)
        w, own = self.computed(self.whole(w)), filters // groups
        if isinstance(x, Joined) or x.cost:
            x = self.arranged(x, self._order_for(x, shape, own * depth == 1, own, attrs["strides"][-1]))

        def image(at: At, inner: At) -> Expression:
            channel = at[1].times(depth).plus(inner[0])
            return x.at((at[0], channel, *_places(at[3:], inner[1:], attrs)))

        def weight(at: At, inner: At) -> Expression:
            taps = [tap.times(1, first) for tap, first in zip(inner[1:], firsts, strict=True)]
            return w.at((at[1].times(own).plus(at[2]), inner[0], *taps))

        y = self._product((batch, groups, own, *counts), (depth, *kernel), image, weight)
        return self._with_bias(self.reshape(shape, 1, y), bias)

    def _reached(
        self, x: Lazy, counts: Sequence[Any], kernel: Sequence[Any], *, strides: Sizes, dilations: Sizes, pads: Sizes
    ) -> tuple[Lazy, list[int], list[int]]:
        """What the windows cover of the padded `x`, and the first and the number of the taps that meet any data."""
        firsts, taps, widths = [], [], [(0, 0), (0, 0)]
        for axis, (count, size, stride, gap, (before, _)) in enumerate(
            zip(counts, kernel, strides, dilations, pads, strict=True), 2
        ):
            length, reach = int(x.shape[axis]), (count - 1) * stride
            live = [tap for tap in range(size) if -reach <= tap * gap - before < length] or [0]
            low, high = live[0] * gap - before, live[-1] * gap - before + reach + 1
            inside = range(length)[max(low, 0) : max(high, 0)]
            x = x if len(inside) == length else self.sliced(x, axis, inside.start, len(inside))
            widths.append((left := min(max(-low, 0), high - low), high - low - left - len(inside)))
            firsts.append(live[0])
            taps.append(live[-1] - live[0] + 1)
        return self.padded(x, widths, filled(Number.of(0, x.dtype))), firsts, taps

    def _order_for(self, x: Lazy, shape: Sizes, is_depthwise: bool, filters: int, stride: int) -> list[int]:
        """A vector of filters reads `x` in any order. One of channels or of places needs them side by side."""
        natural = list(range(len(shape)))
        along_places = self._filling(shape[-1], x.dtype) / (1 if stride == 1 else 4)
        if self._filling(shape[1] if is_depthwise else filters, x.dtype) < along_places:
            return natural
        return [0, *natural[2:], 1] if is_depthwise else self.order_of(x)

    def _width(self, dtype: str) -> int:
        return self.machine.vector_bytes // (8 if dtype.endswith("64") else 4)

    def _filling(self, size: int, dtype: str) -> float:
        """The real lanes in each vector along an axis of this size."""
        return size / -(-size // self._width(dtype))

    def conv_transpose(
        self, shape: Sizes, x: Lazy, w: Lazy, bias: Lazy | None = None, *, groups: int, pads: Sizes, **attrs: Any
    ) -> Tensor:
        """Each run of taps whose results do not overlap is one product, which adds into the result."""
        x, w = (self.computed(self.whole(own)) for own in (x, w))
        (batch, channels, *sizes), (_, own, *kernel), strides = x.shape, w.shape, attrs["strides"]
        depth, full = int(channels) // groups, [size + sum(pair) for size, pair in zip(shape[2:], pads, strict=True)]
        natural = list(range(len(shape)))
        order = [0, *natural[2:], 1] if self._filling(int(own), x.dtype) >= 3 else natural
        total = self.arranged(filled(Number.of(0, x.dtype), (*shape[:2], *full)), order)
        runs = [_runs(int(size), *pair) for size, *pair in zip(kernel, strides, attrs["dilations"], strict=True)]
        for chosen in itertools.product(*runs):
            counts = (batch, groups, own, *sizes, *map(len, chosen))
            (at, axes), ((inner,), summed) = named_axes(counts), named_axes((depth,), prefix="k")
            places, taps = (
                at[3 : 3 + len(sizes)],
                [tap.times(1, run.start) for tap, run in zip(at[-len(sizes) :], chosen, strict=True)],
            )
            channel = at[1].times(depth).plus(inner)
            target = element_of(total, (at[0], at[1].times(own).plus(at[2]), *_places(places, taps, attrs)))
            last = next((axis for axis, stride in target.at.terms if stride == 1), "")
            weight = self._packed(
                w.at((channel, at[2], *taps)), dict((*axes, *summed)), [name for name, _ in summed], last
            )
            value = Apply("multiply", (x.at((at[0], channel, *places)), weight), x.dtype)
            self.program.statements.append(Statement(target, value, (*axes, *summed), "add", continues=True))
        return self._with_bias(window(total, shape, {axis: pair[0] for axis, pair in enumerate(pads, 2)}), bias)

    def _with_bias(self, y: Tensor, bias: Lazy | None) -> Tensor:
        if bias is None:
            return y
        return self.pointwise(
            "add",
            y.shape,
            1,
            y.dtype,
            y,
            self.whole(bias).view((y.shape[1], *[1] * (len(y.shape) - 2)), lambda at: at[:1]),
        )

    def pool(self, op: str, shape: Sizes, x: Lazy, *, kernel: Sizes, pads: Sizes, **attrs: Any) -> Tensor:
        combine = "maximum" if op == "max_pool" else "add"
        image = self.computed(self.whole(self.padded(x, [(0, 0), (0, 0), *pads], filled(neutral(combine, x.dtype)))))
        windows = Reduction(
            shape, 1, x.dtype, combine, kernel, 1, lambda at, inner: image.at((*at[:2], *_places(at[2:], inner, attrs)))
        )
        if math.prod(kernel) == 1:
            return Tensor(shape, 1, x.dtype, lambda at: windows.term(at, (Index(),) * len(kernel)))
        y = self.reduce_into(self.laid_out(shape, x.dtype, self.order_of(image)), windows)
        return y if op == "max_pool" else self._like(y, "divide", y, math.prod(kernel))

    def _product(self, shape: Sizes, over: Sizes, left: Term, right: Term) -> Tensor:
        """The sum of `left * right`. The result has the axis that fills the vectors innermost."""
        (at, kept), (inner, summed) = named_axes(shape), named_axes(over, prefix="k")
        sizes, reduced = {axis: int(size) for axis, size in (*kept, *summed)}, [axis for axis, _ in summed]
        dtype = left(at, inner).dtype

        def factors(at: At) -> list[Expression]:
            return [*_factors(left(at, inner)), *_factors(right(at, inner))]

        if not summed:
            return Tensor(shape, 1, dtype, lambda at: _multiplied(factors(at)), 1)
        found = factors(at)
        # The scales of int8 weights multiply the sums, or the other operand.
        is_scale = [
            len(found) > 2 and self._is_weight(x) and isinstance(x, Element) and axes_of(x).isdisjoint(reduced)
            for x in found
        ]
        terms = sorted(
            [x for x, flag in zip(found, is_scale, strict=True) if not flag],
            key=lambda x: (self._is_weight(x), len(axes_of(x))),
        )
        vector = min(reversed(sizes), key=lambda axis: self._cycles(terms, sizes, axis, axis in reduced, dtype))
        terms = [x if self._is_weight(x) or _is_in_line(x, vector) else self._turned(x, sizes, vector) for x in terms]
        reduced.sort(key=lambda axis: -abs(int(terms[0].at.stride(axis))) if isinstance(terms[0], Element) else 0)
        panel = 0 if vector in reduced else self._panel(terms, sizes, vector, reduced, dtype)
        terms = [self._packed(x, sizes, reduced, vector, panel) for x in terms]
        dim = len(shape) - 1 if vector in reduced else int(vector[1:])
        roomy = tuple([size + -size % (panel or 1) * (own == dim) for own, size in enumerate(shape)])
        y = self.laid_out(roomy, dtype, [*range(dim + 1, len(shape)), *range(dim + 1)])
        if panel:
            at = (*at[:dim], at[dim].plus(Index.along("panel", panel)), *at[dim + 1 :])
            sizes = {"panel": roomy[dim] // panel, **sizes, vector: panel}
        self.program.statements.append(Statement(element_of(y, at), _multiplied(terms), tuple(sizes.items()), "add"))
        y = y if roomy == shape else window(y, shape, {})
        if not any(is_scale):
            return y
        return Tensor(
            shape, 1, dtype, lambda at: _multiplied([y.at(at), *itertools.compress(factors(at), is_scale)]), 1
        )

    def _is_weight(self, x: Expression) -> bool:
        """Whether it can be packed: no loop around the statement, and no index from data, moves it."""
        x = x.operands[0] if isinstance(x, Apply) and x.op == "astype" else x
        is_fixed = isinstance(x, Element) and x.shift is None and all(axis[0] in "ik" for axis in axes_of(x))
        return isinstance(x, Element) and is_fixed and x.buffer in self.program.weights

    def _cycles(
        self, terms: Sequence[Expression], sizes: dict[str, int], vector: str, is_summed: bool, dtype: str
    ) -> float:
        cycles = math.prod(sizes.values()) / self._filling(sizes[vector], dtype) / 2
        for x in terms:
            if not (self._is_weight(x) or _is_in_line(x, vector)):
                cycles += _TURNING * math.prod(sizes.get(axis, 1) for axis in axes_of(x))
        results = math.prod(size for axis, size in sizes.items() if axis[0] == "i")
        return cycles + is_summed * results * _ACROSS_LANES

    def _turned(self, x: Expression, sizes: dict[str, int], vector: str) -> Element:
        """A copy of `x` with this axis innermost."""
        names = [*[axis for axis in sizes if axis in axes_of(x) and axis != vector], vector]
        target = element_of(
            self.new(tuple([sizes[axis] for axis in names]), 1, x.dtype), tuple(map(Index.along, names))
        )
        self.program.statements.append(Statement(target, x, tuple([(axis, sizes[axis]) for axis in names])))
        return target

    def _panel(
        self, terms: Sequence[Expression], sizes: dict[str, int], vector: str, reduced: Sequence[str], dtype: str
    ) -> int:
        """As many columns of large weights as have their sums in registers at once, or 0."""
        along = [x for x in terms if vector in axes_of(x)]
        own = axes_of(along[-1]) if along else frozenset()
        if not all(map(self._is_weight, along)) or math.prod(sizes[axis] for axis in own) * 4 <= _STREAMED_BYTES:
            return 0
        rows, width = (
            math.prod(size for axis, size in sizes.items() if axis not in (*own, *reduced)),
            self._width(dtype),
        )
        vectors, sums = -(-sizes[vector] // width), self.machine.registers * 3 // 4
        fitting = [count for count in (8, 7, 6, 5, 4, 3, 2) if count * min(rows, 4) <= sums]
        best = min(fitting, key=lambda count: (vectors + -vectors % count) * (1 + 0.5 / count))
        return best * width if vectors > best else 0

    def _packed(
        self, x: Expression, sizes: dict[str, Any], reduced: Sequence[str], last: str, panel: int = 0
    ) -> Expression:
        if not self._is_weight(x) or not axes_of(x):
            return x
        if isinstance(x, Apply):
            return Apply(x.op, (self._packed(x.operands[0], sizes, reduced, last, panel),), x.dtype)
        assert isinstance(x, Element)
        own, panel = [axis for axis in sizes if axis in axes_of(x)], panel * (last in axes_of(x))
        # Where no vector runs along the weights, those for one term of the sums lie side by side.
        inner = [last] if last in own else [axis for axis in own if axis not in reduced][-1:]
        names = [
            axis
            for axis in (*[axis for axis in own if axis not in reduced], *reduced)
            if axis in own and axis not in inner
        ] + inner
        shape, source = tuple([sizes[axis] for axis in names]), self.program.weights[x.buffer].constant
        packing = Packing(source, int(x.at.constant), shape, tuple([int(x.at.stride(axis)) for axis in names]), panel)
        at = Index.along("panel") if panel else Index()
        for axis, size in zip(names, (*shape[:-1], panel or shape[-1]), strict=True):
            at = at.times(size).plus(Index.along(axis))
        return Element(self.weight(packing, x.dtype), at)


def _places(windows: Sequence[Index], taps: Sequence[Index], attrs: Any) -> list[Index]:
    pairs = zip(windows, taps, attrs["strides"], attrs["dilations"], strict=True)
    return [place.times(stride).plus(tap.times(gap)) for place, tap, stride, gap in pairs]


def _runs(taps: int, stride: int, dilation: int) -> list[range]:
    together = stride // math.gcd(stride, dilation)
    return [range(taps)[first : first + together] for first in range(0, taps, together)]


def _factors(x: Expression) -> list[Expression]:
    is_product = isinstance(x, Apply) and x.op == "multiply"
    return [own for operand in x.operands for own in _factors(operand)] if is_product else [x]  # type: ignore[union-attr]


def _multiplied(factors: Sequence[Expression]) -> Expression:
    return functools.reduce(lambda a, b: Apply("multiply", (a, b), a.dtype), factors)


def _is_in_line(x: Expression, axis: str) -> bool:
    """Whether a vector along this axis is one load, or one number."""
    return axis not in axes_of(x) or (isinstance(x, Element) and x.shift is None and x.at.stride(axis) == 1)
