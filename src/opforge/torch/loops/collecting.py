"""Putting the stacked outputs of a fused loop into the lists that its steps would have added to."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from opforge.torch.capture.rolled import Source
from opforge.torch.loops.flattening import TENSOR, built
from opforge.torch.loops.frames import Frame
from opforge.torch.loops.iterables import Counted
from opforge.torch.loops.lists import Output, Run
from opforge.torch.loops.places import Kind, Place
from opforge.torch.loops.running import Segment


def with_outputs(values: Sequence[Any], owners: Sequence[Place], segment: Segment, axes: dict[Any, int]) -> list[Any]:
    """The results, with each stacked one as an `Output`.

    Where a step collects its own new state, the last item is the final state itself, as in the plain loop.
    """
    rolled, refs = segment.rolled, segment.captured.translation.step.outputs
    finals = {refs[at]: x for x, (source, at) in zip(values, rolled.results, strict=True) if source is Source.FINAL}
    found, outputs = list(values), dict[int, Output]()
    for position, (source, at) in enumerate(rolled.results):
        if source is Source.STACKED:
            if at not in outputs:
                is_view, feeds = at in segment.viewed, at in rolled.feeding
                outputs[at] = Output(values[position], axes, owners[position], is_view=is_view, feeds=feeds)
                if refs[at] in finals:
                    outputs[at].set_item(0 if rolled.reverse else -1, finals[refs[at]])
            else:
                outputs[at].is_shared = True
            found[position] = outputs[at]
    return found


def add(
    frame: Frame, place: Place, entries: Any, items: Sequence[Any], columns: Sequence[Any], segment: Segment
) -> None:
    """`items` has the layout of each item that a step adds, and `columns` their leaves for all steps."""
    reverse, at_start = segment.rolled.reverse, place.kind is Kind.PREPENDED
    if type(entries) is list and set(items) == {TENSOR} and (output := _interleaved(columns, reverse)) is not None:
        places = Counted(0, 1, output.stacked.shape[0])
        return frame.add(
            entries, Run(output, places.cut(slice(None, None, -1)) if reverse != at_start else places), at_start
        )
    count = int(segment.count)
    columns = [
        x.items()[:: -1 if reverse else 1] if type(x) is Output else x if type(x) is list else [x] * count
        for x in columns
    ]
    steps = [iter([column[step] for column in columns]) for step in range(count)]
    found = [built(item, leaves) for leaves in steps for item in items]
    if place.kind is Kind.FILLED:
        for key, value in found:
            entries[key] = value
    elif not at_start:
        entries.extend(found)
    elif type(entries) is deque:
        entries.extendleft(found)
    else:
        entries[:0] = found[::-1]


def _interleaved(columns: Sequence[Output], reverse: bool) -> Output | None:
    if len(columns) == 1:
        return columns[0]
    kinds = {(own.stacked.dtype, *map(str, own.stacked.shape)) for own in columns}
    if len(kinds) > 1 or any(own.is_shared for own in columns):
        return None
    ordered = columns[:: -1 if reverse else 1]
    whole = torch.stack([own.stacked for own in ordered], 1).flatten(0, 1)
    output = Output(whole, {}, None, is_view=False, feeds=any(own.feeds for own in columns))
    for position, own in enumerate(ordered):
        for item in own.tensors()[1:]:
            output.set_item(position if reverse else position - len(columns), item)
    return output
