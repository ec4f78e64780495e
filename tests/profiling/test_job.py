"""Where a job's time went, and whether compiling paid."""

import json

import pytest

from inspector.model import Job, Profile
from inspector.views import wording

pytestmark = pytest.mark.portable

SCRIPT = """
import socket, time, torch
from inspector.rerun import timing

planted = [0.0]
timing.perf_counter = lambda: time.perf_counter() + planted[0]

def quick(module, inputs):
    time.sleep(0.5)
    return lambda *given: [given[0].add_(1), given[1].sin()][1:]

@torch.library.custom_op("job::slow_sin", mutates_args=())
def slow_sin(x: torch.Tensor) -> torch.Tensor:
    planted[0] += 100
    return x.sin()

slow_sin.register_fake(torch.empty_like)
count = torch.zeros(())

@torch.compile(backend=quick)
def wave(x):
    count.add_(1)
    result = slow_sin(x)
    {more}
    return result

for _ in range(5000):
    wave(torch.ones(3))
assert count == 5000
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "verdict"),
    [
        ("", "Compiling paid off, and saved"),
        ("socket.gethostname()", "may not be safe to run again"),
    ],
)
def test_a_profiled_run_says_whether_compiling_paid(command, tmp_path, more, verdict):
    (tmp_path / "job.py").write_text(SCRIPT.format(more=more))
    done = command("run", "--profile", "job.py")
    assert done.returncode == 0 and verdict in done.stderr, done.stderr
    shown = json.loads(command("show", "--json", "job.inspector").stdout)
    job, parts = shown["job"], ("compile", "call", "measuring", "other")
    assert sum(job[f"{part}_seconds"] for part in parts) == pytest.approx(job["seconds"])
    assert job["compile_seconds"] > 0.5 and shown["totals"]["calls"] == 5000


@pytest.mark.parametrize(
    ("eager", "spread", "words"),
    [
        (20, (19, 21), "Compiling paid off, and saved about 5.0 s"),
        (15, (14, 16), "about broke even"),
        (7, (6, 8), "would pay off in a run with 5 times as many calls"),
        (4.9, (4, 6), "no measurable speedup"),
        (4, (3, 4.5), "never pays"),
    ],
)
def test_never_is_said_only_when_the_interval_shows_it(eager, spread, words):
    told = wording.job_verdict(Job(30, 10, 5, 0, eager, spread))
    assert words in told and ("never" in told) == ("never" in words)


@pytest.mark.parametrize(("spread", "is_never"), [((0.9, 1.1), False), ((0.8, 0.95), True)])
def test_a_tie_in_a_profile_is_not_never(spread, is_never):
    profile = Profile("f", 1.0, 0.9, speedup=0.9, spread=spread, compile_seconds=3)
    assert ("never pays" in " ".join(wording.profile_facts(profile))) == is_never
