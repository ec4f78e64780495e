"""Which trial wins, and what becomes of one that fails."""

import json
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import inspector
from inspector import InspectorError, Trial, Tuning
from inspector.analysis import tunings
from inspector.rerun.interrupts import OutOfTime, limited
from inspector.rerun.timing import Paired
from inspector.tuning.contest import TorchContest

pytestmark = pytest.mark.portable

X = torch.linspace(-1, 1, 8)


def slow(x):
    return torch.ops.tuning_tests.nap(x) * 2


def tuned(backend, *args, **options):
    (tuning,) = inspector.tune(
        torch.compile(slow, backend=backend), *args or [X], **options
    ).tunings
    return tuning, {each.name: each for each in tuning.trials}


def test_the_fastest_wins_and_is_timed_again(add, napping):
    add("slower", napping(0.04)), add("faster", napping(0.001))
    tuning, trials = tuned(napping(0.02))
    assert list(trials) == ["present settings", "eager", "slower", "faster"]
    assert tuning.baseline is trials["present settings"] and tuning.best is trials["faster"]
    assert tuning.best.is_confirmed and 1 < tuning.spread[0] <= tuning.speedup <= tuning.spread[1]
    assert tuning.best.verdict == "equal" and tuning.best.error == 0
    assert tuning.best.peak_bytes >= X.nbytes
    assert tuning.best.apply(slow)(X).equal(X * 2)


def test_the_present_settings_and_eager_are_good_answers(add, napping):
    add("slower", napping(0.03))
    kept, _ = tuned(napping(0.001))
    assert kept.best is kept.baseline and kept.speedup == 1
    dropped, _ = tuned(napping(0.04))
    assert dropped.best.settings == {"compile": False}
    assert dropped.best.apply(torch.compile(slow)) is slow


@pytest.mark.parametrize(("calls", "winner"), [(2, "eager"), (10**6, "present settings")])
def test_compiling_counts_for_few_calls(only, napping, calls, winner):
    tuning, _ = tuned(napping(0.001, compiling=0.5), calls=calls)
    assert tuning.best.name == winner and tuning.baseline.compile_seconds > 0.4


def test_a_flattered_winner_loses_in_the_second_round(add, napping, monkeypatch):
    add("lucky", napping(0))
    lucky = iter([Paired(2.0, 1.0, (1.9, 2.1)), Paired(2.0, 1.9, (0.9, 1.2))])

    def pair(self, first, second, seconds):
        return next(lucky) if second.name == "lucky" else Paired(2.0, 4.0, (0.4, 0.6))

    monkeypatch.setattr(TorchContest, "pair", pair)
    tuning, trials = tuned(napping(0))
    assert tuning.best is tuning.baseline and trials["lucky"].spread == (0.9, 1.2)


@pytest.mark.slow
def test_a_wrong_result_or_gradient_never_wins(add, napping):
    add("wrong", napping(0, after=lambda y: y + 1e-2))
    add("no_gradient", napping(0, after=lambda y: y.detach() + 0 * y))
    tuning, trials = tuned(napping(0.003), X.clone().requires_grad_(), backward=True)
    assert tuning.best is tuning.baseline
    assert trials["wrong"].verdict == "wrong" and "`result` differs" in trials["wrong"].problem
    assert "the gradient of `x`" in trials["no_gradient"].problem


def test_a_wrong_baseline_gives_way_to_a_slower_right_one(only, napping):
    compiled = torch.compile(slow, backend=napping(0, after=torch.abs))
    recording = inspector.tune(compiled, X)
    assert recording.tunings[0].best.name == "eager"
    assert "With present settings, it differs from eager" in str(recording)


def test_other_random_numbers_are_no_reason_to_stop_compiling(add, napping):
    def noisy(x):
        return slow(x) + torch.rand_like(x)

    def drawing_first(backend):
        def drawing(*given):
            run = backend(*given)
            return lambda *args: (torch.rand(1), run(*args))[1]

        return drawing

    add("alike", drawing_first(napping(0)))
    add("wrong", drawing_first(napping(0, after=torch.neg)))
    compiled = torch.compile(noisy, backend=drawing_first(napping(0.005)))
    (tuning,) = inspector.tune(compiled, X).tunings
    assert [each.name for each in tuning.trials if each.problem] == ["wrong"]
    assert tuning.best.name == "alike" and tuning.best.verdict == "not_compared"
    assert "random numbers" in tuning.best.conditions[0]


def test_a_trade_is_shown_and_wins_only_if_allowed(add, napping):
    add("stale", napping(0), needs="frozen_weights")
    tuning, trials = tuned(napping(0.005))
    assert tuning.best is tuning.baseline
    assert trials["stale"].needs == ("frozen_weights",) and trials["stale"].seconds
    assert tuned(napping(0.005), allow=["frozen_weights"])[0].best.name == "stale"


@pytest.mark.slow
def test_a_trial_that_fails_hangs_or_fills_the_memory_is_a_row(add, napping, monkeypatch):
    def fails(module, inputs):
        raise ValueError("no such kernel")

    monkeypatch.setattr("inspector.tuning.contest._COMPILE_SECONDS", 0)
    add("fails", fails), add("hangs", napping(0, compiling=math.inf))
    add("greedy", napping(0, after=lambda y: y.new_empty(2**55))), add("sound", napping(0))
    tuning, trials = tuned(napping(0.005), seconds=1200)
    assert "no such kernel" in trials["fails"].problem
    assert trials["hangs"].problem.startswith("it was stopped after")
    assert trials["greedy"].problem == "it ran out of memory"
    assert tuning.best is trials["sound"]
    assert signal.getitimer(signal.ITIMER_REAL)[0] == 0


@pytest.mark.parametrize(
    ("calls", "advice"),
    [(None, "is inconclusive"), (10**6, "is inconclusive"), (5, "Do not compile")],
)
def test_a_baseline_that_was_stopped_loses_only_to_a_run_that_would_have_ended(
    only, napping, calls, advice
):
    compiled = torch.compile(slow, backend=napping(0, compiling=math.inf))
    assert advice in str(inspector.tune(compiled, X, calls=calls, seconds=500))


@pytest.mark.slow
def test_a_clean_up_that_waits_for_ever_is_stopped_too():
    never = threading.Event()
    try:
        with pytest.raises(OutOfTime), limited(0.1), ThreadPoolExecutor() as pool:
            pool.submit(never.wait).result()
    finally:
        never.set()


def test_ctrl_c_keeps_the_best_so_far(add, napping):
    def interrupted(module, inputs):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(100)

    add("faster", napping(0)), add("interrupted", interrupted), add("never", napping(0))
    tuning, trials = tuned(napping(0.005))
    assert tuning.was_interrupted and tuning.best is trials["faster"] and "never" not in trials
    assert trials["interrupted"].problem == "it was interrupted" and not tuning.status


@pytest.mark.slow
def test_all_ends_as_it_was_and_no_recording_sees_the_trials(add, capsys):
    add("other", "aot_eager")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout())
    optimizer, seen = torch.optim.Adam(model.parameters()), []

    @torch.compile(backend="eager")
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(x.add_(1))
        print("stepped")

    def state():
        moments = (t for each in optimizer.state.values() for t in each.values())
        return [
            t.clone() for t in (x, torch.get_rng_state(), *model.state_dict().values(), *moments)
        ]

    x = torch.randn(4, 8)
    step(x), capsys.readouterr()
    before, entries = state(), len(inspector.peek(step).compilations)
    with inspector.record() as recording:
        (tuning,) = inspector.tune(step, x).tunings
    assert [each.problem for each in tuning.trials] == [""] * 3
    assert all(map(torch.equal, before, state())) and len(seen) == 1
    assert len(inspector.peek(step).compilations) == entries
    assert not recording.calls and not recording.compilations and not capsys.readouterr().out


@pytest.mark.slow
def test_a_saved_file_the_report_and_json_have_it(add, napping, tmp_path, facts, command):
    add("faster", napping(0))
    recording = inspector.tune(torch.compile(slow, backend=napping(0.005)), X, calls=10**5)
    recording.save(tmp_path / "run.inspector")
    loaded = inspector.load(tmp_path / "run.inspector")
    assert facts(loaded)["tunings"] == facts(recording)["tunings"]
    assert str(loaded).startswith("Run `slow` with faster: ") and "100,000 calls" in str(loaded)
    (shown,) = json.loads(command("show", "--json", "run.inspector").stdout)["tunings"]
    assert shown["best"]["settings"] == {"faster": True} and len(shown["trials"]) == 3


def writes(x):
    with open("tuned.txt", "w") as file:
        file.write("ran")


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (slow, {"allow": ["frozen"]}, "allow takes frozen_weights, "),
        (slow, {"calls": 0}, "calls must be a whole number"),
        (slow, {"calls": True}, "calls must be a whole number"),
        (slow, {"seconds": float("nan")}, "seconds must be a number"),
        (slow, {"backward": True}, "no backward pass"),
        (3, {}, "tune takes a function or a module"),
        (lambda x: x[99], {}, "fails in eager mode, with IndexError"),
        (lambda x: time.sleep(100), {"seconds": 0.5}, "the time ran out"),
        (writes, {}, "it writes the file tuned.txt"),
        (torch.nn.LazyLinear(2), {}, "not initialized"),
    ],
)
def test_bad_input_names_its_cause(fn, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InspectorError, match=message):
        inspector.tune(fn, X, **options)
    assert not list(tmp_path.iterdir())


def trial(compiling, seconds, spread=(1.5, 1.5), **settings):
    return Trial(settings, compiling, seconds, spread=spread)


def test_the_winner_moves_with_the_calls_and_a_tie_goes_to_the_simpler():
    tuning = Tuning("f", [trial(10, 1.0, None), trial(0, 2.0, (0.5, 0.5), compile=False)])
    tuning.trials += [trial(50, 0.5, (2, 2), a=True, b=True), trial(50, 0.51, (1.9, 2), a=True)]
    tuning.trials += [trial(60, 0.3, (0.9, 4), noisy=True)]
    assert [tunings.winner(tuning, calls) for calls in (1, 30, 1000, None)] == [1, 0, 3, 3]
    assert [each.seconds for each in tunings.frontier(tuning)] == [2.0, 1.0, 0.5, 0.3]


@pytest.mark.slow
def test_a_pytensor_function_moves_to_its_best_backend(monkeypatch):
    import numpy as np
    import pytensor
    import pytensor.tensor as pt

    monkeypatch.setattr(
        "inspector.pytensor.backends.MODES", {"python": '"FAST_COMPILE"', "c": '"CVM"'}
    )
    monkeypatch.setattr("inspector.tuning.search._FINAL_SECONDS", 0.1)
    v, total = pt.vector("v"), pytensor.shared(0.0)
    fn = pytensor.function([v], v.sum() + total, updates={total: total + 1}, mode="FAST_COMPILE")
    (tuning,) = inspector.tune(fn, np.ones(3)).tunings
    other = tuning.trials[1]
    assert (other.code, other.problem, total.get_value()) == ('mode="CVM"', "", 0) and other.seconds
    moved = other.apply(fn)
    assert [moved(np.ones(3)), fn(np.ones(3)), moved(v=np.ones(3))] == [3, 4, 5]
