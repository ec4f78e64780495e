"""Each of dynamo's limits is told as itself, with advice that works."""

import inspect
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import inspector
from inspector.dynamo import limits

config = torch._dynamo.config


def make(**options):
    return torch.compile(lambda x, word: x + len(word), backend="eager", **options)


def call(compiled, words):
    with inspector.record() as rec:
        for word in words:
            compiled(torch.ones(2), word)
    return rec


def limit_finding(rec):
    (finding,) = [each for each in rec.findings if each.kind == "recompile_limit"]
    return finding


def test_the_accumulated_limit():
    with config.patch(accumulated_recompile_limit=3):
        rec = call(make(), "abcde")
    finding = limit_finding(rec)
    assert "at the accumulated recompile limit of 3" in finding.message
    assert "raise `torch._dynamo.config.accumulated_recompile_limit`" in finding.fix
    assert all(each.causes for each in rec.calls[3:])


def test_causes_end_after_many_calls_but_another_function_still_gets_its_own(monkeypatch):
    monkeypatch.setattr(limits, "EXPLAINED_CALLS", 3)
    looks, foresee = [], limits.LimitWatch.foresee
    monkeypatch.setattr(limits.LimitWatch, "foresee", lambda *a: looks.append(1) or foresee(*a))
    first, second = make(), torch.compile(lambda x, word: x * len(word), backend="eager")
    with config.patch(recompile_limit=1), inspector.record() as rec:
        for word in "abbbbbb":
            first(torch.ones(2), word)
        assert len(looks) == 3
        for word in "abb":
            second(torch.ones(2), word)
    assert [each.outcome for each in rec.calls[1:7]] == ["eager"] * 6
    assert [bool(each.causes) for each in rec.calls] == [0, 1, 1, 1, 0, 0, 0, 0, 1, 1]
    assert any("Only the first 3 calls" in note for note in rec.notes)


def test_near_the_accumulated_limit():
    with config.patch(accumulated_recompile_limit=4):
        findings = {each.kind: each for each in call(make(), "abc").findings}
    assert "the accumulated recompile limit is 4" in findings["near_limit"].message


@pytest.mark.skipif(
    "recompile_limit" not in inspect.signature(torch.compile).parameters, reason="no such option"
)
def test_a_functions_own_limit():
    rec = call(make(recompile_limit=2), "abcd")
    finding = limit_finding(rec)
    assert "at its own recompile limit of 2" in finding.message
    assert "`recompile_limit=` in its `torch.compile`" in finding.fix
    assert all(each.causes for each in rec.calls[2:])


def test_raising_the_limit_needs_a_reset():
    compiled = make()
    with config.patch(recompile_limit=2):
        assert "torch.compiler.reset()" in limit_finding(call(compiled, "abc")).fix
    with config.patch(recompile_limit=20):
        finding = limit_finding(call(compiled, "d"))
        assert "limit of 2" in finding.message
        assert "now 20, but the function stays eager until dynamo is reset" in finding.message
        torch.compiler.reset()
        rec = call(compiled, "abcd")
    assert "eager" not in [each.outcome for each in rec.calls]
    assert "recompile_limit" not in [each.kind for each in rec.findings]


def test_a_limit_that_was_set_on_another_thread():
    compiled = make()
    with config.patch(recompile_limit=20), ThreadPoolExecutor(1) as pool:
        if pool.submit(lambda: config.recompile_limit).result() == 20:
            pytest.skip("this torch has one config for all threads")
        with inspector.record() as rec:
            list(pool.map(compiled, [torch.ones(2)] * 10, "abcdefghij"))
    finding = limit_finding(rec)
    assert "limit of 8" in finding.message
    assert "per thread, so the limit of 20" in finding.message


SCALE = 1


@pytest.mark.slow
def test_a_repeated_miss_past_the_limit_has_the_causes_of_a_first_one():
    """Each call is judged twice: among many in one recording, and by itself in another."""

    def scaled(x, y, sizes):
        return (x + y) * SCALE * len(sizes)

    def call(size, dtype, is_same, length, scale, grad):
        globals()["SCALE"], x = scale, torch.ones(size, dtype=dtype)
        with torch.set_grad_enabled(grad):
            compiled(x, x if is_same else x.clone(), [1] * length)

    rng, compiled = random.Random(0), torch.compile(scaled, backend="eager", dynamic=False)
    choices = [(2, 3), (torch.float32, torch.int64), (False, True), (1, 2), (1, 5), (True, False)]
    cases = [[rng.choice(each) for each in choices] for _ in range(300)]
    with torch._dynamo.config.patch(recompile_limit=1):
        call(*(each[0] for each in choices))
        with inspector.record() as together:
            for case in cases:
                call(*case)
        for case, told in zip(cases, together.calls, strict=True):
            with inspector.record() as alone:
                call(*case)
            # Torch moves the guards that fail most to the front, and so reorders the causes.
            assert (told.outcome, {*told.causes}) == (
                alone.calls[0].outcome,
                {*alone.calls[0].causes},
            )
    assert len({tuple(each.causes) for each in together.calls}) > 50
