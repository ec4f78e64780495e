"""Sentences that must fit what happened, in situations that a day in a notebook brings."""

import pytest
import torch
from torch import nn

import inspector
from inspector.analysis.profiles import summary
from inspector.model import Finding, Journal
from inspector.views import markup
from inspector.views.findings import findings_list
from inspector.views.panels.diff import diff

pytestmark = pytest.mark.portable


def test_a_break_quotes_a_whole_expression():
    @torch.compile(backend="eager")
    def scale(x):
        return x * int(x.sum().item())

    with inspector.record() as rec:
        scale(torch.ones(2))
    quoted = rec.breaks[0].expression
    assert "item()" in quoted and quoted.count("(") == quoted.count(")")


def test_an_error_inside_a_graph_is_not_placed_in_generated_code():
    pick = torch.compile(lambda x, index: x[index] + 1, backend="aot_eager")
    with inspector.record() as rec, pytest.raises(IndexError):
        pick(torch.ones(2), torch.tensor([5]))
    assert rec.calls[0].raised_at.file == __file__


def test_an_inner_recording_does_not_count_the_outer_ones_compile_time():
    wave = torch.compile(lambda x: x.sin(), backend="eager")
    with inspector.record() as outer:
        wave(torch.ones(2))
        with inspector.record() as inner:
            wave(torch.ones(2))
    assert ["compile time" in str(each).splitlines()[0] for each in (outer, inner)] == [True, False]


def test_a_module_that_moved_is_told_to_move_first():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    compiled = torch.compile(layer, backend="eager")
    with inspector.record() as rec:
        compiled(x)
        layer.to("meta")
        compiled(x.to("meta"))
    assert "Move the module to `meta` before its first call." in [f.fix for f in rec.findings]


def test_a_diff_tells_of_another_backend():
    with inspector.record() as rec:
        for backend in ("eager", "aot_eager"):
            torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    told = "".join(map(markup.html, diff(*rec.compilations, "dynamo")["body"]))
    assert "The backend went from <code>eager</code> to <code>aot_eager</code>" in told


def test_a_list_of_findings_that_is_cut_says_so():
    rows = findings_list([Finding("recompile", str(n)) for n in range(130)], Journal())
    assert "and 30 more" in "".join(map(markup.html, rows))


def test_only_times_that_vary_widely_count_as_rough():
    assert summary._varies([1.0, 9.0] * 8) and not summary._varies([1.0] * 15 + [90.0])


@pytest.mark.slow
def test_a_helper_that_two_functions_share_is_the_one_that_recompiled():
    def helper(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    def first(x):
        return helper(x + 1) * 2

    def second(x):
        return helper(x + 2) * 3

    def recompiled(*backends):
        torch.compiler.reset()
        with inspector.record() as rec:
            for function, backend in backends:
                torch.compile(function, backend=backend)(torch.ones(4))
        (finding,) = [each for each in rec.findings if each.kind == "recompile"]
        return finding.message.partition(":")[0]

    assert recompiled((first, "eager"), (second, "aot_eager")) == "`helper` recompiled"
    assert recompiled((first, "eager"), (first, "aot_eager")) == "`first` recompiled"
