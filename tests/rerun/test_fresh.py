"""`record(fresh=True)`: cold inside the block, and as warm as before after it."""

import gc

import pytest
import torch
from torch import nn

import inspector


def outcomes(fn, *sizes, **options):
    with inspector.record(**options) as rec:
        for size in sizes:
            fn(torch.ones(size))
    return [str(call.outcome) for call in rec.calls]


def broken(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x + 1


KINDS = {
    "function": lambda: torch.compile(lambda x: x + 1, backend="eager"),
    "module": lambda: torch.compile(nn.Sequential(nn.ReLU()), backend="eager"),
    "break": lambda: torch.compile(broken, backend="eager"),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_caches_and_size_history_are_cold_inside_and_back_after(make):
    fn = make()
    assert outcomes(fn, 4, 5, 6) == ["compile", "recompile", "hit"]
    for _ in range(2):
        assert outcomes(fn, 4, 5, 6, fresh=True) == ["compile", "recompile", "hit"]
    assert outcomes(fn, 4, 9) == ["hit", "hit"]


def test_nothing_that_the_block_learnt_stays():
    fn = KINDS["function"]()
    assert outcomes(fn, 4, 5, fresh=True) == ["compile", "recompile"]
    assert outcomes(fn, 5, 6) == ["compile", "recompile"]


def test_a_function_at_the_limit_compiles_inside_and_stays_eager_after():
    fn = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert outcomes(fn, 2, 3, 4)[-1] == "eager"
        with inspector.record(fresh=True) as rec:
            fn(torch.ones(4))
        assert rec.calls[0].outcome == "compile" and not rec.findings
        assert outcomes(fn, 2, 4) == ["hit", "eager"]


def test_a_function_that_the_running_code_defines_is_cold_too():
    for fresh in (False, True):
        with inspector.record(fresh=fresh) as rec:
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
        assert rec.calls[0].outcome == "compile" and not rec.findings


def test_a_jit_function():
    fn = inspector.jit(lambda x: x + 1, backend="eager")
    fn(torch.ones(2))
    assert outcomes(fn, 2, 3, fresh=True) == ["compile", "recompile"]
    assert outcomes(fn, 2, 3) == ["hit", "recompile"]


def test_no_graph_comes_from_the_disk():
    fn = torch.compile(lambda x: x + 1)
    fn(torch.ones(4))
    with inspector.record(fresh=True) as rec:
        fn(torch.ones(4))
    assert rec.compilations[0].disk_cache != "hit" and "kernels" in rec.compilations[0].stages


def test_the_caches_come_back_after_an_error_and_inside_another_recording():
    fn = KINDS["function"]()
    with inspector.record() as outer:
        fn(torch.ones(2))
        with pytest.raises(KeyError), inspector.record(fresh=True):
            assert outcomes(fn, 2, fresh=True) == ["compile"]
            raise KeyError
        fn(torch.ones(2))
    assert [call.outcome for call in outer.calls] == ["compile", "compile", "hit"]


def test_a_reset_inside_the_block_holds_after_it():
    fn = KINDS["function"]()
    fn(torch.ones(2))
    with inspector.record(fresh=True):
        torch.compiler.reset()
    assert outcomes(fn, 2) == ["compile"]


@pytest.mark.slow
def test_an_entry_whose_object_dies_inside_the_block_is_invalid_after_it():
    def helper():
        class Scale:
            by = 2

        return Scale()

    fn, first = torch.compile(lambda x, s: x * s.by, backend="eager"), helper()
    fn(torch.ones(2), first)
    with inspector.record(fresh=True):
        del first
        gc.collect()
    with inspector.record() as rec:
        assert fn(torch.ones(2), helper()).sum() == 4
    assert rec.calls[0].outcome == "recompile"


def test_a_finding_says_when_it_comes_from_an_earlier_run():
    fn = KINDS["function"]()
    with inspector.record() as first:
        fn(torch.ones(2)), fn(torch.ones(2).double())
    with inspector.record() as second:
        fn(torch.ones(2).half())
    assert "earlier run" not in first.findings[0].message
    assert "earlier run" in second.findings[0].message and "--fresh" in second.findings[0].message


def test_a_run_of_all_hits_says_what_it_reused():
    fn = torch.compile(broken, backend="eager")
    with inspector.record() as first:
        fn(torch.ones(2)), fn(torch.ones(2))
    with inspector.record() as second:
        fn(torch.ones(2))
    assert not first.notes
    (note,) = (each for each in second.notes if "--fresh" in each)
    assert "reused 2 graphs of `broken` from an earlier run" in note and note in str(second)
