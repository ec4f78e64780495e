"""The log gives back each call and its totals, however they came in and whenever it is read."""

import random
from itertools import groupby

import pytest

from inspector.model import Call, CallLog, Outcome

pytestmark = pytest.mark.portable


@pytest.mark.parametrize("seed", range(5))
def test_totals_and_order_agree_with_the_calls(seed):
    rng, log, made = random.Random(seed), CallLog(), []
    runs = [log.add(Call(name, Outcome.HIT)) for name in "abc"]
    made += [(index, 0, 0) for index in range(3)]
    for position in range(300):
        (run,) = rng.choices(runs, (6, 1, 1))
        nanoseconds, started = rng.randrange(10**12), 1_800_000_000_000_000 + position
        if rng.random() < 0.5:
            log.repeat(run, nanoseconds, started)
        else:
            log.appender(run)([run.index, started * 1000 + nanoseconds, nanoseconds])
        made.append((run.index, nanoseconds, started))
        if rng.random() < 0.1:
            assert sum(each.count for each in log.runs) == len(log) == len(made)
    assert list(log.order()) == made and list(log.order(last=7)) == made[-7:]
    assert list(log.order(first=100)) == made[100:]
    for run in log.runs:
        own = [nanoseconds for index, nanoseconds, _ in made if index == run.index]
        assert (run.count, run.seconds) == (len(own), sum(own) / 1e9)
    assert [(each.run.index, each.calls) for each in log.stretches(200)] == [
        (index, len(list(group))) for index, group in groupby(each[0] for each in made[:200])
    ]


def test_times_from_a_damaged_log_still_fit():
    log = CallLog()
    log.add(Call("f", Outcome.HIT, seconds=1e30, started=1e30))
    assert len(log) == log.runs[0].count == 1
