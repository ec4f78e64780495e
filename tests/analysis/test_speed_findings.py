"""What is concluded from measurements, which are given here and not taken."""

import random

import pytest

from inspector.analysis.findings import speed
from inspector.analysis.profiles.beside_eager import Eager, compare
from inspector.analysis.profiles.graphs import TimedGraph
from inspector.model import (
    Allocation,
    Call,
    Compilation,
    Journal,
    Location,
    Outcome,
    Outside,
    Overhead,
    Profile,
    Stage,
    Timing,
)
from inspector.model.profiles import GraphSamples
from inspector.rerun.timing import summed_up

pytestmark = pytest.mark.portable

LINE = Location("model.py", 3, "y = x.cumsum(0)")


def measured(ours, theirs, *, kernel=None, graphs=1, symbols=None, calls=0, **outside):
    """A journal with one profile, whose eager time is all on one line."""
    kernel = ours - sum(outside.values()) if kernel is None else kernel
    journal, ids = Journal(), [f"{n}/0" for n in range(graphs)]
    journal.compilations += (Compilation(n, "f", backend="inductor") for n in ids)
    journal.compilations[0].symbols = symbols or {}
    for _ in range(calls):
        journal.calls.add(Call("f", Outcome.HIT))
    profile = Profile("f", ours, compile_seconds=100.0, compilations=ids)
    profile.kernels = [Timing("cpp_fused_0", LINE, kernel)]
    profile.lines = [Timing(str(LINE), LINE, kernel)]
    profile.outside = [Outside(Overhead(kind), seconds) for kind, seconds in outside.items()]
    eager = Eager(1.0, {(LINE, ""): 1.0}, {}, [], None)
    compare(profile, ours, theirs / ours, (theirs / ours,) * 2, eager)
    journal.profiles.append(profile)
    return journal


def found(journal):
    return {each.kind: each for each in speed.findings(journal)}


@pytest.mark.parametrize(
    ("facts", "reason", "fix"),
    [
        ({"guards": 0.1, "autograd": 1.5}, "1.50 s of that for autograd's engine", "larger piece"),
        ({"guards": 2.5}, "The call is small", "larger piece"),
        (
            {"guards": 0.5, "between": 2.0, "graphs": 3},
            "split it into 3 graphs",
            "Remove the graph breaks",
        ),
        ({"guards": 0.1}, "in `cpp_fused_0`", "torch.compiler.disable"),
        ({"guards": 0.1, "symbols": {"s0": "dimension 0"}}, "model.py line 3", "dynamic=False"),
    ],
)
def test_each_reason_for_being_slower(facts, reason, fix):
    finding = found(measured(3.0, 1.0, calls=5, **facts))["slower_than_eager"]
    assert reason in finding.message and fix in finding.fix
    assert finding.seconds == pytest.approx(5 * 2.0)


@pytest.mark.parametrize(
    ("kernel", "config", "is_advised"),
    [
        ("triton_poi_fused_0", {}, True),
        ("triton_poi_fused_0", {"inductor.max_autotune": "True"}, False),
        ("cpp_fused_0", {}, False),
    ],
)
def test_tuning_is_advised_only_where_it_can_change_the_kernel(kernel, config, is_advised):
    journal = measured(3.0, 1.0)
    journal.profiles[0].kernels = [Timing(kernel, LINE, 3.0)]
    journal.compilations[0].config = config
    assert ("max-autotune" in found(journal)["slower_than_eager"].fix) == is_advised


def test_a_lines_share_of_a_fused_kernel_is_called_an_estimate():
    journal = measured(4.0, 1.0)
    assert "estimate" not in found(journal)["slower_than_eager"].message
    journal.profiles[0].lines = [Timing(str(LINE), LINE, 3.5, 1.0)]
    assert "estimate" in found(journal)["slower_than_eager"].message


def test_one_kernel_is_not_given_the_time_of_all_on_its_line():
    journal = measured(4.0, 1.0)
    assert "other kernels" not in found(journal)["slower_than_eager"].message
    journal.profiles[0].kernels = [Timing(name, LINE, 2.0) for name in ("mm", "mm#2")]
    assert "in `mm` and other kernels" in found(journal)["slower_than_eager"].message


def test_a_compile_that_pays_only_after_more_calls_than_were_seen():
    assert measured(1.0, 3.0).profiles[0].break_even == 50
    finding = found(measured(1.0, 3.0, calls=10))["never_pays"]
    assert "after 50 calls" in finding.message and finding.seconds == pytest.approx(80)
    assert found(measured(1.0, 3.0, calls=50)) == found(measured(1.0, 3.0)) == {}


def test_more_calls_are_held_out_as_a_way_to_gain_only_where_each_call_gains():
    assert "more often" in found(measured(1.0, 3.0, calls=10))["never_pays"].fix
    assert "more often" not in found(measured(3.0, 1.0, calls=10))["never_pays"].fix


def test_more_memory_names_the_line_and_ignores_a_trifle():
    journal = measured(1.0, 3.0)
    (profile,) = journal.profiles
    profile.peak_bytes, profile.eager_peak_bytes = 9000, 1000
    assert found(journal) == {}
    profile.peak_bytes, profile.at_peak = 9_000_000, [Allocation(LINE, 8_000_000)]
    assert found(journal)["more_memory"].location == LINE


def test_noise_is_a_tie_and_a_real_difference_is_not():
    noise = random.Random(0)

    def ties(ratio):
        profile = Profile("f", 1.0)
        pairs = [(ratio * noise.lognormvariate(0, 0.2), 1.0) for _ in range(21)]
        times = summed_up(pairs)
        compare(profile, times.second, times.ratio, times.spread, Eager(0.0, {}, {}, [], None))
        return profile.is_tie

    assert sum(ties(1.0) for _ in range(200)) >= 185
    assert not any(ties(1.5) for _ in range(200))


@pytest.mark.parametrize(("typical", "share"), [(50, 0.2), (5010, 0.002)])
def test_shares_come_from_the_runs_that_took_the_typical_time(typical, share):
    """A kernel stalls while one of its threads has no core, in some runs and not in others."""
    quick, stalled = {1: 40, 2: 10}, {1: 5000, 2: 10}
    samples = GraphSamples("", "cpu")
    samples.seconds.extend([typical] * 3)
    samples.traces.extend([quick] * 5 + [stalled] * 5 + [stalled if typical == 50 else quick])
    timed = TimedGraph(samples, Compilation("0/0", "f"), Stage("kernels", "", []), 0)
    assert timed.by_line[2] == pytest.approx(typical * share, rel=0.01)
