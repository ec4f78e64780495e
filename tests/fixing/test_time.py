"""A patch must pay. The times are given, so that no test depends on the machine's speed."""

from types import SimpleNamespace

import pytest

from inspector.fixing import gains, trials
from inspector.fixing.gains import loss
from inspector.model import Journal
from inspector.rerun.timing import Paired
from inspector.views import repairs

pytestmark = pytest.mark.portable


def proof(compiling, call, calls):
    replays = (
        SimpleNamespace(
            calls=[SimpleNamespace(count=calls)], cold={}, cold_seconds=each, journal=Journal()
        )
        for each in compiling
    )
    ratio = call[0] / call[1]
    return gains.weighed(*replays, Paired(*call, (ratio * 0.99, ratio * 1.01)))


@pytest.mark.parametrize(
    ("compiling", "call", "calls", "lost", "said"),
    [
        ((10, 4), (1e-3, 1e-3), 100, "", "Saves 6.0 s"),
        ((10, 10.5), (1e-3, 1e-3), 100, "", "No measurable change in time"),
        ((14, 20), (1e-3, 1e-3), 100, "take 6.0 s longer.", ""),
        ((10, 4), (0.25, 0.5), 10, "", "saves time only below 24 calls"),
        ((10, 4), (0.25, 0.5), 1000, "It saves time in a job of fewer than 24 calls.", ""),
        ((4, 10), (0.5, 0.25), 10, "It saves time from 24 calls on.", ""),
        ((4, 10), (0.5, 0.25), 1000, "", "saves time from 24 calls on"),
    ],
)
def test_compiling_and_calls_are_weighed_together(compiling, call, calls, lost, said):
    weighed = proof(compiling, call, calls)
    reason = loss(weighed, is_cut_short=False)
    assert reason.endswith(lost) and bool(reason) == bool(lost)
    assert lost or said in repairs.verdict(weighed) + repairs.compared(weighed)


def test_a_job_that_was_cut_short_is_not_given_slower_calls():
    assert "fewer than 24 calls" in loss(proof((10, 4), (0.25, 0.5), 10), is_cut_short=True)


@pytest.mark.slow
def test_an_edit_that_slows_the_calls_stays_a_suggestion(notebook, monkeypatch):
    monkeypatch.setattr(gains, "loss", loss)
    monkeypatch.setattr(trials, "time_calls", lambda old, new: Paired(1e-6, 60.0, (1e-8, 1e-7)))
    repair = notebook.fix(
        """
        total = torch.compile(lambda x: x.sum(), backend="eager")
        for size in [2] + [3] * 20:
            total(torch.ones(size))
        """
    )
    assert repair.patch is None and repair.attempts
    assert all("does not pay" in each.objection for each in repair.attempts)


@pytest.mark.slow
def test_on_inductor_both_sides_build_their_kernels_anew(notebook, monkeypatch):
    from torch._inductor import cpp_builder

    built, build = [], cpp_builder.CppBuilder.build

    def counting(builder):
        built.append(builder.get_target_file_path())
        return build(builder)

    source = "wave = torch.compile(lambda x: x.sin())\nwave(torch.ones(2)), wave(torch.ones(3));"
    notebook.run(source)
    monkeypatch.setattr(cpp_builder.CppBuilder, "build", counting)
    assert notebook.fix(source).proof.graphs == (2, 1)
    assert len([each for each in built if "inspector-" in each]) == 3
