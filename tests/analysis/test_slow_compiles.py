"""Why a graph is slow to compile."""

import pytest
import torch
from torch import nn

import inspector

pytestmark = pytest.mark.portable


def slow_compiles(fn, *args):
    with inspector.record() as rec:
        fn(*args)
    return [each for each in rec.findings if each.kind == "slow_compile"], rec


def body(x):
    return (x * 0.5).sin() + 1


def unrolled(x, step=body):
    for _ in range(60):
        x = step(x)
    return x


def test_an_unrolled_loop_is_told_at_its_line_and_the_advice_ends_it():
    (finding,), _ = slow_compiles(torch.compile(unrolled, backend="eager"), torch.ones(2))
    assert finding.location.code == "for _ in range(60):" and "60 iterations" in finding.message
    found, rec = slow_compiles(unrolled, torch.ones(2), torch.compile(body, backend="eager"))
    assert not found and [each.operations for each in rec.compilations] == [3]


@pytest.mark.slow
def test_repeated_blocks_are_told_and_the_advice_shares_their_graph():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=8, n_embd=8, n_head=2, vocab_size=20, use_cache=False)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.ones(2, 5).long()
    (finding,), whole = slow_compiles(torch.compile(model, backend="eager"), ids)
    assert "8 identical blocks of `transformer.h`" in finding.message
    exec(finding.fix.split("`")[1].replace("compile()", "compile(backend='eager')"))
    found, rec = slow_compiles(model, ids)
    (block,) = rec.compilations
    assert not found and block.operations < whole.compilations[0].operations / 8


@pytest.mark.slow
def test_the_advice_for_built_in_blocks_in_a_variable_compiles_them():
    layers = nn.Sequential(*(nn.TransformerEncoderLayer(4, 1, 4) for _ in range(12)))
    x = torch.ones(2, 1, 4, requires_grad=True)
    (finding,), _ = slow_compiles(torch.compile(lambda x: layers(x), backend="eager"), x)
    code = finding.fix.split("`")[1].removesuffix(")") + ", backend='eager')"
    exec(code, {"torch": torch, "layers": layers})
    _, rec = slow_compiles(layers, x)
    assert [each.outcome for each in rec.calls] == ["compile"] + ["hit"] * 11


@pytest.mark.slow
def test_a_large_graph_without_repeats_is_no_finding():
    model = nn.Sequential(*(nn.Linear(size, size + 1) for size in range(1, 110)))
    assert not slow_compiles(torch.compile(model, backend="eager"), torch.ones(1))[0]
