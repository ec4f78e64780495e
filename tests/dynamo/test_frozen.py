"""A line is said to differ from eager exactly where the compiled program does differ."""

import functools
import os
import random
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch

import inspector

X = torch.ones(3)
STATE = {"level": 1}
GENERATOR = random.Random(1)


@functools.cache
def cached():
    return STATE["level"]


@torch.compiler.assume_constant_result
def assumed():
    return STATE["level"]


@torch.compiler.allow_in_graph
def allowed(x):
    return x * STATE["level"]


@torch.compiler.allow_in_graph
def pure(x):
    return torch.sin(x)


def shuffled(x):
    order = list(range(50))
    random.shuffle(order)
    return x + order[0] + 50 * order[1]


def hazards(rec):
    return [finding for finding in rec.findings if finding.kind == "differs_from_eager"]


@pytest.mark.parametrize(
    ("fn", "subject"),
    [
        (lambda x: x * cached(), "lru_cache` on `cached`"),
        (lambda x: x * assumed(), "`assumed`"),
        (lambda x: allowed(x), "`STATE`"),
        (lambda x: pure(x), ""),
        (lambda x: x * STATE["level"], ""),
        (lambda x: x * int(os.getenv("FROZEN_SET")), "`FROZEN_SET`"),
        (lambda x: x * int(os.getenv("FROZEN_UNSET", "1")), "`FROZEN_UNSET`"),
        (lambda x: x * int(os.environ["FROZEN_SET"]), "`FROZEN_SET`"),
        (lambda x: x * int(os.environ.get("FROZEN_SET")), "`FROZEN_SET`"),
        (lambda x: x * int(os.environ.get("FROZEN_UNSET", "1")), "`FROZEN_UNSET`"),
        (lambda x: x + ("FROZEN_UNSET" in os.environ), "`FROZEN_UNSET`"),
        (lambda x: x * sys.getrecursionlimit(), "`getrecursionlimit`"),
    ],
)
def test_state_that_changes_after_compiling(fn, subject, monkeypatch, request):
    monkeypatch.setenv("FROZEN_SET", "2")
    cached.cache_clear()
    compiled = torch.compile(fn, backend="aot_eager")
    with inspector.record() as rec:
        assert torch.equal(fn(X), compiled(X))
    monkeypatch.setitem(STATE, "level", 5)
    for name in ("FROZEN_SET", "FROZEN_UNSET"):
        monkeypatch.setenv(name, "7")
    request.addfinalizer(functools.partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(sys.getrecursionlimit() + 1)
    differs = not torch.equal(fn(X), compiled(X))
    assert [subject in each.message for each in hazards(rec)] == [True] * differs
    assert all(each.location.file == __file__ and each.fix for each in hazards(rec))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * random.random(),
        lambda x: x * GENERATOR.random(),
        lambda x: x * random.Random().random(),
        lambda x: x * random.sample(range(5000), 1)[0],
        lambda x: x * GENERATOR.sample(range(5000), 1)[0],
        lambda x: x * random.Random(3).random(),
        shuffled,
    ],
)
def test_random_draws(fn):
    def repeats(draw):
        return len({draw(X)[0].item() for _ in range(4)}) == 1

    with inspector.record() as rec:
        is_frozen = repeats(torch.compile(fn, backend="aot_eager"))
    assert len(hazards(rec)) == (is_frozen and not repeats(fn))


def test_numpys_seed_no_longer_decides():
    def noisy(x):
        return x + torch.from_numpy(np.random.rand(3))

    def seeded(fn):
        np.random.seed(0)
        return fn(X)

    with inspector.record() as rec:
        assert not torch.equal(seeded(torch.compile(noisy, backend="aot_eager")), seeded(noisy))
    (finding,) = hazards(rec)
    assert "np.random.rand" in finding.message


def test_a_handler_that_the_graph_lacks():
    def factor(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except RuntimeError:
            return matrix * 0

    def unrelated(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except KeyError:
            return matrix

    assert factor(-torch.eye(2)).sum() == 0
    with inspector.record() as rec:
        torch.compile(unrelated, backend="aot_eager")(torch.eye(2))
        assert not hazards(rec)
        # It raises, or on torch 2.11 gives a factor that is not one.
        with suppress(RuntimeError):
            assert torch.compile(factor, backend="aot_eager")(-torch.eye(2)).sum() != 0
    (finding,) = hazards(rec)
    assert finding.location.code == "return torch.linalg.cholesky(matrix)"


def test_a_range_that_the_profiler_never_sees():
    def marked(x):
        with torch.profiler.record_function("my_range"):
            return x + 1

    compiled = torch.compile(marked, backend="aot_eager")
    with inspector.record() as rec:
        compiled(X)
    with torch.profiler.profile() as profile:
        compiled(X)
    assert len(hazards(rec)) == all(event.name != "my_range" for event in profile.events())


def test_code_after_a_break_counts_once_and_eager_code_not_at_all():
    def looping(x):
        for _ in range(2):
            x = x * cached()
            print(end="")
        return x

    def late(x):
        x = x + 1
        print(end="")
        return x * assumed()

    with inspector.record() as rec:
        torch.compile(looping, backend="eager")(X)
        torch.compile(late, backend="eager")(X)
    assert ["assumed" in each.message for each in hazards(rec)] == [True]


def test_a_hazard_comes_before_slow_things_and_is_saved(tmp_path):
    compiled = torch.compile(lambda x: x * assumed(), backend="eager")
    with inspector.record() as rec:
        compiled(X), compiled(X.double())
    rec.save(tmp_path / "run")
    assert [each.kind for each in rec.findings] == ["differs_from_eager", "recompile"]
    assert inspector.load(tmp_path / "run").findings == rec.findings
