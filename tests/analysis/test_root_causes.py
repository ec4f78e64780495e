"""A finding names what is behind a symptom, where the symptom alone would mislead."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_mask, flex_attention

import inspector
from inspector.torch_trace.parsers.failures import parse_failure

X = torch.ones(4)


def compile_(fn, **options):
    return torch.compile(fn, backend="eager", **options)


def findings_of(program, *args):
    torch.compiler.reset()
    with inspector.record() as rec:
        program(*args)
    return rec.findings


@pytest.fixture
def low_limit():
    with torch._dynamo.config.patch(recompile_limit=4):
        yield


def test_under_fullgraph_the_limit_raises_and_needs_no_reset(low_limit):
    compiled = compile_(lambda x, name: x + len(name), fullgraph=True)
    with inspector.record() as rec, pytest.raises(Exception, match="fullgraph"):
        for name in "abcde":
            compiled(X, name)
    [finding] = rec.findings
    assert "raise `FailOnRecompileLimitHit`" in finding.message
    assert "eager" not in finding.message + finding.fix
    assert "raise `torch._dynamo.config.recompile_limit`" in finding.fix
    with torch._dynamo.config.patch(recompile_limit=5), inspector.record() as rec:
        compiled(X, "e")
    assert rec.calls[0].outcome == "recompile"


@pytest.mark.slow
def test_a_librarys_integer_under_dynamic_false_is_no_endless_counter(low_limit):
    def program(dynamic):
        compiled = compile_(create_mask, dynamic=dynamic)
        for length in range(3, 9):
            compiled(causal, 1, 1, length, 2, "cpu")

    def causal(batch, head, query, key):
        return query >= key

    [finding] = findings_of(program, False)
    assert finding.kind == "recompile_limit"
    assert "`dynamic=False` compiles a new graph for every value" in finding.fix
    assert "Remove that option" in finding.fix
    assert "recompile_limit" not in [each.kind for each in findings_of(program, None)]


def test_objects_that_one_call_visits_recompile_because_of_the_break(low_limit):
    class Scale:
        def __init__(self, name):
            self.name = name

        def apply(self, x):
            return x * len(self.name)

    def walk(x, steps, breaks):
        for step in steps:
            if breaks:
                torch._dynamo.graph_break()
            x = step.apply(x)
        return x

    steps = list(map(Scale, "abcdef"))
    found = {each.kind: each for each in findings_of(compile_(walk), X, steps, True)}
    assert found["recompile_limit"].fix == found["uncompiled"].fix
    assert "after the break recompiled 3 times: `self.name`" in found["uncompiled"].message
    assert not findings_of(compile_(walk), X, steps, False)


def test_modules_that_help_to_fill_the_cache_are_named_beside_the_limit(low_limit):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def forward(self, x):
            return x * self.weight

    def program():
        trained, frozen = compile_(Layer()), compile_(Layer().requires_grad_(False))
        trained(X)
        frozen(X)
        for dtype in (torch.float64, torch.float16, torch.bfloat16):
            trained(X.to(dtype))

    found = {each.kind: each.message for each in findings_of(program)}
    assert "`x`" in found["recompile_limit"]
    assert "other instances of its class" in found["recompile"]
    assert "`self.weight`" in found["recompile"]


def test_an_unrolled_loop_of_numpy_calls():
    def decay(values):
        for _ in range(60):
            values = np.tanh(values) * 0.5
        return values

    [finding] = findings_of(compile_(decay), np.ones(3))
    assert finding.kind == "slow_compile" and "60 iterations" in finding.message


def test_an_error_that_torchs_own_code_raises_is_shown_once_in_its_own_words():
    flat = torch.ones(2, 4, 16)
    with inspector.record() as rec, pytest.raises(NotImplementedError) as raised:
        compile_(lambda x: flex_attention(x, x, x))(flat)
    [error] = [each for each in rec.findings if each.kind == "error"]
    assert f"NotImplementedError: {raised.value}".rstrip(".") in error.message
    assert error.location.file == __file__


@pytest.mark.parametrize(
    "output, quoted",
    [
        ("prefix.h:5:10: fatal error: cmath: No such file or directory", "cmath: No such file"),
        ("prefix.h:5:10: fatal error: 'cmath' file not found", "cmath file not found"),
        ("/usr/bin/ld: cannot find -lgomp: No such file or directory", "cannot find -lgomp"),
        ("g++: error: unrecognized command line option '-std=c++20'", "-std=c++20"),
    ],
)
def test_a_cxx_compiler_that_cannot_build_anything_is_no_crash(output, quoted):
    reason = f"CppCompileError: C++ compile error\n\nCommand:\ng++ a.cpp\n\nOutput:\n{output}\n"
    failure = parse_failure("InductorError", reason, "", {}, {})
    assert failure.kind == "toolchain" and quoted in failure.message


def test_an_exception_that_only_tracing_met_is_not_blamed_on_the_inputs():
    def scale(x):
        if torch.compiler.is_compiling():
            raise TypeError("only while tracing")
        return x * 2

    [finding] = findings_of(compile_(scale), X)
    assert "TypeError" in finding.message
    assert (
        "No recorded call raised this exception" in finding.fix and "inputs that" not in finding.fix
    )


def test_a_size_that_follows_a_parameters_is_not_to_be_padded(low_limit):
    def program(dynamic):
        compiled = compile_(lambda weight, step: weight - step, dynamic=dynamic)
        for width in range(2, 8):
            compiled(nn.Parameter(torch.ones(width)), torch.ones(width))

    [finding] = findings_of(program, None)
    assert finding.fix.startswith("Parameter shapes are static") and "Pad" not in finding.fix
    with torch._dynamo.config.patch(force_parameter_static_shapes=False):
        assert not findings_of(program, True)


def test_an_out_argument_that_fixes_a_size():
    def into(x, best, where):
        torch.topk(x, 2, out=(best, where))
        return best

    def returned(x, best, where):
        return torch.topk(x, 2).values

    def program(fn):
        compiled = compile_(fn, dynamic=True)
        for rows in (5, 6, 7):
            compiled(torch.ones(rows, 4), torch.empty(rows, 2), torch.empty(rows, 2).long())

    # Newer torch keeps these sizes symbolic, and then there is nothing to find.
    assert all("Drop `out=`" in each.fix for each in findings_of(program, into))
    assert not findings_of(program, returned)


def test_apply_that_is_reached_through_an_instance():
    class Round(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def program(holder):
        with suppress(Exception):
            compile_(lambda x: holder.apply(x + 1))(X.clone().requires_grad_())

    with pytest.warns(DeprecationWarning):
        instance = Round()
    # Newer torch traces it, and then there is nothing to find.
    assert all("Call it on its class" in each.fix for each in findings_of(program, instance))
    assert not findings_of(program, Round)


@pytest.mark.slow
def test_generate_is_left_out_of_the_graph():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=0, n_embd=4, n_head=1, vocab_size=8, eos_token_id=1)
    model = transformers.GPT2LMHeadModel(config).eval()

    def program():
        compile_(model.generate)(torch.ones(1, 2).long(), max_new_tokens=1, use_cache=False)

    breaks = [each for each in findings_of(program) if each.kind in ("graph_break", "uncompiled")]
    assert any("model.forward = torch.compile(model.forward)" in each.fix for each in breaks)


def test_a_decorators_frame_further_in_is_not_the_callers():
    def counted(fn):
        def wrapper(*args):
            args[0].sin()
            return fn(*args)

        return wrapper

    @counted
    def inner(x):
        return x.cos()

    @counted
    def outer(x):
        for size in (2, 3):
            torch._dynamo.graph_break()
            inner(torch.ones(size))
        return x

    found = findings_of(compile_(outer), X)
    assert found and not any("mark_dynamic" in each.fix or "Reuse" in each.fix for each in found)
