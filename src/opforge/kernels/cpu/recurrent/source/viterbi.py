"""The kernel behind `viterbi`. Its arrays are the plan, the lengths, the result, scratch, then the four of scores."""

from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu.runtime.source.loops import share
from opforge.kernels.cpu.runtime.source.vectors import argument, inline, integers


def viterbi(element: str) -> Callable[..., None]:
    """NaN counts as the highest score, as in the reference."""
    data = argument(element)

    @inline
    def advance(before: Any, transitions: Any, scores: Any, total: Any, tags: int) -> None:
        for tag in range(tags):
            total[tag] = before[0] + transitions[tag]
        for source in range(1, tags):
            reached, onward = before[source], transitions + source * tags
            for tag in range(tags):
                score, best = reached + onward[tag], total[tag]
                total[tag] = score if (score > best) | (score != score) else best
        for tag in range(tags):
            total[tag] = total[tag] + scores[tag]

    @inline
    def best_tag(total: Any, leaving: Any, stride: int, tags: int) -> int:
        chosen, best = 0, total[0] + leaving[0]
        for tag in range(1, tags):
            score = total[tag] + leaving[tag * stride]
            if (best == best) & (not score <= best):
                chosen, best = tag, score
        return chosen

    def work(arrays: Any, part: int, parts: int) -> None:
        plan, lengths, paths = integers(arrays, 0), integers(arrays, 1), integers(arrays, 2)
        rows, steps, tags = plan[0], plan[1], plan[2]
        totals = data(arrays, 3) + part * steps * tags
        emissions, transitions, first, last = data(arrays, 4), data(arrays, 5), data(arrays, 6), data(arrays, 7)
        begin, end = share(rows, part, parts)
        for row in range(begin, end):
            length, scores, path = min(lengths[row], steps), emissions + row * steps * tags, paths + row * steps
            if length <= 0:
                continue
            for tag in range(tags):
                totals[tag] = first[tag] + scores[tag]
            for step in range(1, length):
                advance(totals + (step - 1) * tags, transitions, scores + step * tags, totals + step * tags, tags)
            path[length - 1] = best_tag(totals + (length - 1) * tags, last, 1, tags)
            for step in range(length - 2, -1, -1):
                path[step] = best_tag(totals + step * tags, transitions + path[step + 1], tags, tags)

    return work
