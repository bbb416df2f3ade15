"""The kernel behind `reverse` and `reverse_sequence`. Its arrays are the plan, source, target, lengths and extra.

Each length is read once per use and clamped, so another thread that changes them cannot push an access out of bounds.
"""

from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu import layouts
from opforge.kernels.cpu.layouts import SHUFFLE_BYTES, Movement
from opforge.kernels.cpu.runtime.processor import widest_shuffle
from opforge.kernels.cpu.runtime.source.blocks import block_movers, byte_copier
from opforge.kernels.cpu.runtime.source.loops import offsets, share, share_lines
from opforge.kernels.cpu.runtime.source.vectors import (
    address,
    argument,
    blend,
    choose,
    fields,
    inline,
    integers,
    keep_rolled,
    load,
    load_end,
    mirror,
    permute,
    permute_pair,
    prefetch,
    store,
    store_start,
    view,
)

_read_plan, _bytes = fields(Movement), argument("uint8")
_PLAN_FIELDS = len(Movement._fields)
_FETCHED_LINE = 8192
_BYTES_AHEAD = 1024
_ROWS_AHEAD = 8


@inline
def _length(lengths: Any, index: int, steps: int) -> Any:
    return min(max(lengths[index], 0), steps)


def reversal(method: int, kind: str, unit: int, register: int) -> Callable[..., None]:
    copy_block, swap_block = block_movers(kind, unit, register)
    copy_bytes, mirrored = byte_copier(register), mirror(unit)
    whole, by_16 = view("uint8", register), view("uint8", SHUFFLE_BYTES)
    mirrors, solid = kind == "exact" and unit <= 16, kind != "strided"
    shuffle = widest_shuffle(register)
    permutes, by_shuffle, has_masks = kind == "pair" and 4 * unit <= shuffle, view("uint8", shuffle), shuffle == 64

    @inline
    def mirror_bytes(target: Any, source: Any, size: int) -> None:
        """Blocks in reverse order, for 16 bytes or more."""
        if size >= register:
            into, last = whole(target), whole(source + (size - register))
            store(into, mirrored(load(last)))
            done = register - (address(target) & (register - 1) & -unit)
            while done < size - 2 * register:
                store(into + done, mirrored(load(last + -done)))
                store(into + (done + register), mirrored(load(last + -(done + register))))
                done += 2 * register
                keep_rolled()
            done = min(done, size - register)
            store(into + done, mirrored(load(last + -done)))
            store(into + (size - register), mirrored(load(whole(source))))
        else:
            for done in range(0, size - 16, 16):
                store(by_16(target + done), mirrored(load(by_16(source + (size - 16 - done)))))
            store(by_16(target + (size - 16)), mirrored(load(by_16(source))))

    @inline
    def mirror_blocks(target: Any, end: Any, size: int, table: Any) -> int:
        """Several blocks per shuffle, of those before `end`. Returns the bytes done, which with masks are all.

        What a store puts past its blocks, the next one overwrites.
        """
        order, stride, done = load(by_shuffle(table)), table[shuffle], 0
        into, last = by_shuffle(target), by_shuffle(end + -shuffle)
        while done <= size - shuffle:
            # The same place in the next line: reading backwards defeats the processor's own prefetching.
            prefetch(last + (min(size, _FETCHED_LINE) - done))
            store(into + done, permute(load(last + -done), order))
            done += stride
        if has_masks:
            while done < size:
                rest = min(size - done, stride)
                store_start(into + done, permute(load_end(last + -done, rest), order), rest)
                done += rest
        return done

    @inline
    def copy_run(target: Any, source: Any, count: int, target_step: int, source_step: int, block: Any) -> None:
        width = block[0]
        if permutes and target_step == width and source_step == -width:
            done = mirror_blocks(target, source + width, count * width, block[3])
            if done == count * width:
                return
            target, source, count = target + done, source + -done, count - done // width
        if solid and target_step == width and source_step == width:
            copy_bytes(target, source, count * width)
        elif mirrors and target_step == unit and source_step == -unit and count * unit >= 16:
            mirror_bytes(target, source + (1 - count) * unit, count * unit)
        else:
            for _ in range(count):
                copy_block(target, source, block)
                target, source = target + target_step, source + source_step

    @inline
    def swap_run(line: Any, length: int, step: int, begin: int, end: int, block: Any) -> None:
        low, high = line + begin * step, line + (length - 1 - begin) * step
        if mirrors and step == unit:
            while begin + register // unit <= end:
                high_start = whole(high + (unit - register))
                from_low, from_high = load(whole(low)), load(high_start)
                store(whole(low), mirrored(from_high))
                store(high_start, mirrored(from_low))
                low, high, begin = low + register, high + -register, begin + register // unit
        for _ in range(begin, end):
            swap_block(low, high, block)
            low, high = low + step, high + -step

    # Each method does rows [first, last) of one plane, and positions [begin, end) of their lines.

    @inline
    def plain(plan: Any, target: Any, source: Any, lengths: Any, extra: Any, span: Any, block: Any) -> None:
        first, last, begin, end = span
        target, source = target + begin * plan.line_target, source + begin * plan.line_source
        for row in range(first, last):
            into, out_of = target + row * plan.row_target, source + row * plan.row_source
            copy_run(into, out_of, end - begin, plan.line_target, plan.line_source, block)

    @inline
    def along_lines(plan: Any, target: Any, source: Any, lengths: Any, extra: Any, span: Any, block: Any) -> None:
        first, last, begin, end = span
        size, target_step, source_step = plan.line * block[0], plan.line_target, plan.line_source
        fetches = source_step == block[0] and plan.row_source == size <= _FETCHED_LINE
        for row in range(first, last):
            into, out_of = target + row * plan.row_target, source + row * plan.row_source
            length = _length(lengths, row * plan.row_lengths, plan.line)
            split = min(max(length, begin), end)
            if fetches:
                # Reading backwards, then forwards, defeats the processor's own prefetching.
                for ahead in range(0, size, 64):
                    prefetch(out_of + (size + ahead))
                    keep_rolled()
            mirrored_start = out_of + (length - 1 - begin) * source_step
            copy_run(into + begin * target_step, mirrored_start, split - begin, target_step, -source_step, block)
            copy_run(
                into + split * target_step, out_of + split * source_step, end - split, target_step, source_step, block
            )

    @inline
    def across_lines(plan: Any, target: Any, source: Any, lengths: Any, extra: Any, span: Any, block: Any) -> None:
        """A few columns at a time, so that the rows they read stay in cache. The next few are fetched meanwhile."""
        (first, last, begin, end), fetches = span, plan.batch < plan.line
        for index in range((end - begin + plan.batch - 1) // plan.batch):
            start = begin + index * plan.batch
            stop = min(start + plan.batch, end)
            for step in range(first, last):
                into, here = target + step * plan.row_target, source + step * plan.row_source
                for ahead in range(stop * block[0], min(stop + plan.batch, end) * block[0], 64):
                    prefetch(here + ahead)
                    keep_rolled()
                for ahead in range(start * block[0], stop * block[0] * fetches, 64):
                    prefetch(into + (2 * plan.row_target + ahead))
                    keep_rolled()
                for column in range(start, stop):
                    other = _length(lengths, column, plan.rows) - 1 - step
                    out_of = source + choose(other < 0, step, other) * plan.row_source
                    copy_block(into + column * plan.line_target, out_of + column * plan.line_source, block)

    @inline
    def staged(plan: Any, target: Any, source: Any, lengths: Any, stage: Any, span: Any, block: Any) -> None:
        """Reading each element where it lies would fetch a cache line per element, often from one cache set."""
        width, pitch = block[0], plan.stage_pitch
        for index in range((span[3] - span[2] + plan.batch - 1) // plan.batch):
            start = span[2] + index * plan.batch
            columns = min(plan.batch, span[3] - start)
            into, out_of, size = target + start * width, source + start * width, columns * width
            for step in range(plan.rows):
                for ahead in range(0, size + 63, 64):
                    prefetch(out_of + ((step + _ROWS_AHEAD) * plan.row_source + ahead))
                copy_bytes(stage + step * pitch, out_of + step * plan.row_source, size)
            for column in range(columns):
                length = _length(lengths, start + column, plan.rows)
                swap_run(stage + column * width, length, pitch, 0, length >> 1, block)
            for step in range(plan.rows):
                for ahead in range(0, size + 63, 64):
                    prefetch(into + ((step + _ROWS_AHEAD) * plan.row_target + ahead))
                copy_bytes(into + step * plan.row_target, stage + step * pitch, size)

    @inline
    def shuffled(plan: Any, target: Any, source: Any, lengths: Any, orders: Any, span: Any, block: Any) -> None:
        """`orders` has a byte order for each length. What a store puts past its lines, the next one overwrites."""
        size, orders = plan.row_target, by_16(orders)
        done, stop = span[0] * size, span[1] * size
        row, safe, stride = span[0], stop - SHUFFLE_BYTES, plan.batch * size
        if plan.row_lengths:
            while done <= safe:
                order = load(orders + _length(lengths, row, plan.line) * SHUFFLE_BYTES)
                store(by_16(target + done), permute(load(by_16(source + done)), order))
                done, row = done + size, row + 1
        else:
            order = load(orders + _length(lengths, 0, plan.line) * SHUFFLE_BYTES)
            while done <= safe:
                store(by_16(target + done), permute(load(by_16(source + done)), order))
                done, row = done + stride, row + plan.batch
        while done < stop:
            places = orders + _length(lengths, row * plan.row_lengths, plan.line) * SHUFFLE_BYTES
            for byte in range(size):
                target[done + byte] = source[done + places[byte]]
            done, row = done + size, row + 1

    @inline
    def paired(plan: Any, target: Any, source: Any, lengths: Any, orders: Any, span: Any, block: Any) -> None:
        """Lines of up to two registers. `orders` has, for each length, the byte orders of the first and the last."""
        size, orders = plan.row_target, whole(orders)
        for row in range(span[0], span[1]):
            into, out_of = whole(target + row * size), whole(source + row * size)
            order = orders + _length(lengths, row * plan.row_lengths, plan.line) * (2 * register)
            prefetch(into + _BYTES_AHEAD)
            if size <= register:
                store_start(into, permute(load_end(out_of + (size - register), size), load(order)), size)
            else:
                prefetch(into + (_BYTES_AHEAD + register))
                first, last = load(out_of), load(out_of + (size - register))
                store(into, permute_pair(first, last, load(order)))
                store(into + (size - register), permute_pair(first, last, load(order + register)))
            keep_rolled()

    @inline
    def blended(plan: Any, target: Any, source: Any, lengths: Any, masks: Any, span: Any, block: Any) -> None:
        """Each register is loaded both ways and blended. `masks` is a line of set bytes, then one of clear bytes."""
        size, last = plan.row_target, plan.row_target - register
        if span[0] == 0 < span[1]:
            # Backward loads start in the line before, which the first line lacks.
            length = _length(lengths, 0, plan.line)
            for step in range(plan.line):
                copy_block(target + step * unit, source + (length - 1 - step if step < length else step) * unit, block)
                keep_rolled()
        for row in range(max(span[0], 1), span[1]):
            into, out_of = whole(target + row * size), whole(source + row * size)
            real = _length(lengths, row * plan.row_lengths, plan.line) * unit
            mask, mirror_start = whole(masks + (size - real)), out_of + (real - register)
            for done in range(0, last, register):
                prefetch(into + (done + _BYTES_AHEAD))
                prefetch(out_of + (done + _BYTES_AHEAD))
                store(into + done, blend(load(mask + done), mirrored(load(mirror_start + -done)), load(out_of + done)))
                keep_rolled()
            store(into + last, blend(load(mask + last), mirrored(load(mirror_start + -last)), load(out_of + last)))

    @inline
    def swapped(plan: Any, target: Any, source: Any, lengths: Any, extra: Any, span: Any, block: Any) -> None:
        first, last, begin, end = span
        for row in range(first, last):
            length = _length(lengths, row * plan.row_lengths, plan.line)
            # The pairs are shared out in proportion to the part's piece of the line.
            low, high = int((length >> 1) * (begin / plan.line)), int((length >> 1) * (end / plan.line))
            swap_run(target + row * plan.row_target, length, plan.line_target, low, high, block)

    do_rows = {
        layouts.PLAIN: plain,
        layouts.ALONG_LINES: along_lines,
        layouts.ACROSS_LINES: across_lines,
        layouts.STAGED: staged,
        layouts.SHUFFLED: shuffled,
        layouts.PAIRED: paired,
        layouts.BLENDED: blended,
        layouts.SWAPPED: swapped,
    }[method]
    by_columns, by_rows, exact = (
        method == layouts.STAGED,
        method in (layouts.SHUFFLED, layouts.PAIRED, layouts.BLENDED),
        kind == "exact",
    )
    across = method == layouts.ACROSS_LINES

    def work(arrays: Any, part: int, parts: int) -> None:
        description = integers(arrays, 0)
        plan = _read_plan(description)
        source, target, lengths = _bytes(arrays, 1) + plan.source_start, _bytes(arrays, 2), integers(arrays, 3)
        extra, lines = _bytes(arrays, 4) + part * plan.rows * plan.stage_pitch, plan.planes * plan.rows
        block = (unit if exact else plan.width, plan.block_source, plan.block_target, extra)
        first, last, begin, end = share_lines(lines, plan.line, part, parts)
        if by_columns or (across and plan.batch < plan.line):
            first, last = 0, lines
            begin, end = share(plan.line, part, parts)
        elif by_rows:
            first, last = share(lines, part, parts)
        for plane in range(first // plan.rows, (last + plan.rows - 1) // plan.rows):
            at_source, at_target, at_lengths = offsets(description + _PLAN_FIELDS, plan.outer, plane)
            span = (max(first - plane * plan.rows, 0), min(last - plane * plan.rows, plan.rows), begin, end)
            do_rows(plan, target + at_target, source + at_source, lengths + at_lengths, extra, span, block)

    return work
