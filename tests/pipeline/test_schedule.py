"""The schedule and the partition, which need no ranks."""

import itertools
import random

from hypothesis import given
from hypothesis import strategies as s

from sparsetensor.pipeline.partition import balance
from sparsetensor.pipeline.schedule import Pass, Progress


@given(s.integers(1, 6), s.integers(0, 12), s.integers(1, 8), s.integers(0, 999), s.booleans())
def test_under_any_order_of_arrival_all_work_is_done_in_bounded_memory(
    stages, count, in_flight, seed, fixed_order
):
    choose = random.Random(seed).choice
    progress = [
        Progress.of_stage(n, stages, count, in_flight, fixed_order=fixed_order) for n in range(stages)
    ]
    done = {(stage, kind): [] for stage in range(stages) for kind in Pass}

    def has_input(stage, kind):
        source = stage - 1 if kind is Pass.FORWARD else stage + 1
        return not 0 <= source < stages or len(done[source, kind]) > len(done[stage, kind])

    while any(one.choices() for one in progress):
        ready = [(n, kind) for n, one in enumerate(progress) for kind in one.choices() if has_input(n, kind)]
        assert ready, "deadlock"
        assert not fixed_order or all(len(one.choices()) <= 1 for one in progress)
        stage, kind = choose(ready)
        done[stage, kind].append(progress[stage].take(kind))
        assert 0 <= len(done[stage, Pass.FORWARD]) - len(done[stage, Pass.BACKWARD]) <= in_flight
    assert all(numbers == list(range(count)) for numbers in done.values())


@given(s.lists(s.integers(0, 50), min_size=1, max_size=8), s.data())
def test_no_other_split_has_a_cheaper_slowest_stage(costs, data):
    stages = data.draw(s.integers(1, len(costs)))

    def slowest(starts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *starts, len(costs)]))

    every = list(itertools.combinations(range(1, len(costs)), stages - 1))
    assert tuple(balance(costs, stages)) in every
    assert slowest(balance(costs, stages)) == min(map(slowest, every))


def test_an_activation_stays_with_the_layer_before_it():
    assert balance([5, 0, 5, 0, 5, 0], 3) == [2, 4]
