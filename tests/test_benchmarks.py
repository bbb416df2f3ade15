from collections import Counter

import pytest

from benchmarks import harness
from benchmarks.harness import FASTEST_PEER, OURS, Contender, Row, Target


def measured(times, rounds, **options):
    """Each contender's result, and the order of the turns, when its turns take the given times."""
    order = []

    def contender(name):
        return Contender(lambda: order.append(name) or times[name][min(order.count(name), len(times[name])) - 1])

    peers = {name: contender(name) for name in times if name != OURS}
    row = Row("row", contender(OURS), peers, [Target(FASTEST_PEER, 1)], **options)
    return harness.measure(row, rounds, lambda text: None, lambda run: run()), order


def test_contenders_alternate_and_a_hopeless_one_is_timed_once():
    seconds, order = measured({OURS: [1], "near": [2], "far": [9]}, 3)
    assert seconds == {OURS: 1, "near": 2, "far": 9}
    assert order == [OURS, "near", "far", "near", OURS, OURS, "near"]


@pytest.mark.parametrize("noisy", [OURS, "peer"])
def test_rounds_go_on_until_the_best_turn_repeats(noisy):
    seconds, order = measured({OURS: [2], "peer": [2], "slower": [4], noisy: [3, 2, 3, 2.01, 1]}, 2)
    assert seconds[noisy] == 2
    assert Counter(order) == {OURS: 4, "peer": 4, "slower": 2}


def test_a_time_that_never_repeats_ends_the_rounds_all_the_same():
    _, order = measured({OURS: list(range(20, 0, -1)), "peer": [2]}, 2)
    assert order.count(OURS) == 6


def test_a_row_can_limit_its_rounds():
    _, order = measured({OURS: list(range(20, 0, -1)), "peer": [2]}, 4, most_rounds=2)
    assert order == [OURS, "peer", "peer", OURS]
