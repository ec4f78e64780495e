"""Crashes of the compiler, conditions on data, and errors in a compiled backward pass."""

import re
from contextlib import suppress

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

import inspector
from inspector.model import Compilation, Journal, Span


def findings_of(program):
    with inspector.record() as rec, suppress(Exception):
        program()
    return rec.findings


def leaf():
    return torch.ones(3, requires_grad=True)


def test_a_crash_of_dynamo_is_called_one(monkeypatch):
    def fragile(x):
        return x.sin()

    # Dynamo's own code then reads an attribute that is not there.
    monkeypatch.delattr(InstructionTranslatorBase, "popn")
    (finding,) = findings_of(lambda: torch.compile(fragile, backend="eager")(leaf()))
    assert "Dynamo itself crashed on your code: AttributeError" in finding.message
    assert finding.location.code == "return x.sin()" and "compiler.disable" in finding.fix


def test_an_error_of_the_code_is_no_crash():
    def wrong(x):
        return x.sin() + {}["key"]

    for fullgraph in (False, True):
        compiled = torch.compile(wrong, backend="eager", fullgraph=fullgraph)
        found = findings_of(lambda compiled=compiled: compiled(leaf()))
        assert found and not any("crashed" in each.message for each in found)
        torch._dynamo.reset()


def test_an_overwritten_value_is_the_codes_fault():
    def clipped(x):
        return x.exp().relu_()

    (finding,) = findings_of(lambda: torch.compile(clipped, backend="aot_eager")(leaf()))
    assert "overwrites the result of `Exp`" in finding.message
    assert "Eager mode raises this too" in finding.fix


class Asserting(nn.Module):
    def forward(self, x):
        assert (x >= 0).all()
        return x.sqrt()


class Counting(nn.Module):
    def forward(self, x):
        kept = x[x > 0]
        assert kept.shape[0] > 1
        return kept * 2


@pytest.mark.parametrize("kind", [Asserting, Counting])
def test_an_assert_on_data_gets_the_check_that_exports(kind):
    (finding,) = findings_of(lambda: torch.export.export(kind(), (torch.ones(3),)))
    assert "u0" not in finding.message and "data" in finding.message
    check = re.search(r"`(torch\._check\(.*\))`", finding.fix)[1]

    class Mended(nn.Module):
        def forward(self, x):
            eval(check, {"torch": torch, "x": x, "kept": x[x > 0]})
            return x * 2

    exported = torch.export.export(Mended(), (torch.ones(3),)).module()
    assert exported(torch.ones(3)).sum() == 6
    with pytest.raises(RuntimeError):
        exported(-torch.ones(3))


@pytest.mark.parametrize(
    ("line", "advice"),
    [("x if n.item() > 0 else -x", "torch.cond"), ("sum([x] * len(range(n.item())))", "`int`")],
)
def test_a_branch_or_a_loop_on_data_is_told_in_words(line, advice):
    class Net(nn.Module):
        def forward(self, x, n):
            return eval(line)

    (finding,) = findings_of(lambda: torch.export.export(Net(), (torch.ones(3), torch.tensor(2))))
    assert "which tracing cannot know" in finding.message and advice in finding.fix


def two_losses(x):
    return x.sin().sum(), x.exp().sum()


def twice(fn):
    first, second = fn(leaf())
    first.backward()
    second.backward()


def second_derivative(fn):
    (slope,) = torch.autograd.grad(fn(x := leaf())[0], x, create_graph=True)
    slope.sum().backward()


def late_write(fn):
    loss, _ = fn(x := leaf() * 2)
    x.add_(1)
    loss.backward()


@pytest.mark.parametrize(
    ("program", "advice"),
    [(twice, "retain_graph=True"), (second_derivative, "uncompiled"), (late_write, "a clone")],
)
def test_an_error_in_a_compiled_backward_pass_stands_at_its_line(program, advice):
    (finding,) = findings_of(lambda: program(torch.compile(two_losses, backend="aot_eager")))
    assert "The backward pass of" in finding.message and advice in finding.fix
    assert finding.location.code.endswith(".backward()")


def test_an_error_in_an_uncompiled_backward_pass_is_not_ours():
    def program():
        torch.compile(two_losses, backend="aot_eager")(leaf())
        late_write(two_losses)

    assert findings_of(program) == []


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.parametrize("donates", [True, False])
def test_retaining_a_graph_that_reuses_its_buffers(donates):
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    compiled = torch.compile(net)

    def program():
        compiled(torch.ones(2, 4)).sum().backward()
        compiled(torch.ones(2, 4)).sum().backward(retain_graph=True)

    with torch._functorch.config.patch(donated_buffer=donates):
        errors = [each for each in findings_of(program) if each.kind == "error"]
    assert ["donated_buffer = False" in each.fix for each in errors] == [True] * donates


@torch._dynamo.config.patch(enable_aot_compile=True)
def test_a_precompiled_function_has_its_calls_and_its_refusal():
    def wave(signal):
        return signal.sin()

    compiled = torch.compile(wave, fullgraph=True, backend="eager")
    precompiled = compiled.aot_compile(((torch.ones(2),), {}))
    with inspector.record() as rec, pytest.raises(RuntimeError, match="GuardManager"):
        precompiled(torch.ones(2)), precompiled(torch.ones(3))
    assert [(each.function, each.outcome) for each in rec.calls] == [
        ("wave", "hit"),
        ("wave", "error"),
    ]
    (finding,) = rec.findings
    assert "dimension 0 of `signal` went from 2 to 3" in finding.message


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("graph", "is_written"),
    [
        (lambda values, start: pytensor.grad(values[start:].sum(), values), False),
        (lambda values, start: pt.tile(values, start), False),
        (lambda values, start: pt.arange(start) + values.sum(), True),
    ],
)
def test_pytensor_is_asked_to_avoid_only_an_op_that_was_written(graph, is_written):
    values, start = pt.vector("values"), pt.lscalar("start")
    with inspector.record() as rec, torch.compiler.set_stance(force_backend="eager"):
        pytensor.function([values, start], graph(values, start), mode="PYTORCH")(np.ones(3), 2)
    if is_written and not rec.breaks:
        pytest.skip("these versions trace `arange` without a break")
    fixes = [each.fix for each in rec.findings if each.kind == "graph_break"]
    assert fixes and all("another mode" in each for each in fixes)
    assert any("without that Op" in each for each in fixes) == is_written


@pytest.mark.parametrize(
    ("phase", "operations", "is_told"),
    [
        ("Scheduler.codegen", 20, True),
        ("Scheduler.codegen", 900, False),
        ("compile_file", 9, False),
    ],
)
def test_a_small_graph_that_compiles_slowly_is_told_by_its_phase(phase, operations, is_told):
    spans = [Span("dynamo", 1.0, 41.0), Span(phase, 1.5, 40.0)]
    slow = Compilation("0/0", "chain", 41.0, operations=operations, spans=spans)
    found = inspector.Recording(Journal(compilations=[slow])).findings
    assert ["writing kernels, with 40" in each.message for each in found] == [True] * is_told


def test_the_calls_of_a_nested_region_are_no_unrolled_loop():
    block = torch.compiler.nested_compile_region(lambda x: x.sin())

    def deep(x):
        for _ in range(60):
            x = block(x)
        return x

    with inspector.record() as rec:
        torch.compile(deep, backend="eager")(torch.ones(2))
    assert rec.compilations[0].operations > 100 and rec.findings == []


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1.5

    @staticmethod
    def backward(ctx, upstream):
        return -upstream


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_graph_that_is_traced_on_every_run_was_not_served_by_the_cache(is_allowed):
    flags = {"autograd_cache_allow_custom_autograd_functions": is_allowed}
    with torch._functorch.config.patch(flags), inspector.record() as rec:
        for _ in range(2):
            torch._dynamo.reset()
            torch.compile(Reverse.apply)(leaf()).sum().backward()
    assert rec.compilations[1].disk_cache == ("hit" if is_allowed else "bypass")
    assert any("allow_custom_autograd" in each.fix for each in rec.findings) != is_allowed


def test_a_break_inside_a_branch_of_cond_is_told_with_its_reason():
    seen = []

    def noting(value):
        seen.append(1)
        return value.sin()

    choose = torch.compile(
        lambda x: torch.cond(x.sum() > 0, noting, torch.cos, (x,)), backend="eager"
    )
    with inspector.record() as rec, pytest.raises(Exception, match="captured completely"):
        choose(torch.ones(3))
    (finding,) = rec.findings
    assert finding.location.code == "seen.append(1)" and "Mutating a variable" in finding.message
    assert finding.remedy.kind == "move_out_of_operator"
