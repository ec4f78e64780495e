"""Whatever a finding states is so."""

import contextlib
import inspect
import itertools
import random
import re

import numpy as np
import pytest
import torch

import inspector

X = torch.ones(4)


def compile_(fn, **options):
    return torch.compile(fn, backend="eager", **options)


def histories(rec):
    """Each dimension that a finding speaks of, with the sizes that it is said to have had."""
    pattern = r"dimension (\d) of `([^`]+)`[^;(]*?(?:from (\d+ to \d+)|\(([\d →…]+)\))"
    for finding in rec.findings:
        for dim, name, pair, series in re.findall(pattern, finding.message):
            yield name, int(dim), [int(size) for size in re.findall(r"\d+", pair or series)]


def test_each_dimension_has_a_history_of_its_own_and_the_fix_covers_all():
    def run(dims):
        compiled = compile_(lambda x: x + 1)
        with inspector.record() as rec:
            for shape in [(4, 8), (6, 8), (6, 7)]:
                x = torch.ones(shape)
                torch._dynamo.mark_dynamic(x, dims)
                compiled(x)
        torch._dynamo.reset()
        return rec

    rec = run([])
    assert list(histories(rec)) == [("x", 0, [4, 6]), ("x", 1, [8, 7])]
    (finding,) = rec.findings
    assert "every call" not in finding.message and "mark_dynamic(x, [0, 1])" in finding.fix
    assert run([0, 1]).findings == []


def test_blocks_of_several_widths():
    blocks = [torch.nn.Linear(*widths, bias=False) for widths in [(8, 16), (16, 16), (16, 8)]]
    with inspector.record() as rec:
        x = torch.ones(2, 8)
        with torch.no_grad():
            for block in blocks:
                x = compile_(block)(x)
    told = [each for each in histories(rec) if each[0] == "self.weight"]
    assert told == [("self.weight", 1, [8, 16]), ("self.weight", 0, [16, 8])]


@pytest.mark.parametrize("seed", range(12))
def test_every_size_in_a_finding_is_one_that_the_dimension_had(seed):
    rng = random.Random(seed)
    compiled = compile_(lambda x: x + 1, dynamic=rng.choice([False, None]))
    shapes = [[3, 13, 23]]
    for _ in range(rng.randint(3, 11)):
        shapes.append(list(rng.choice(shapes)))
        dim = rng.randrange(3)
        shapes[-1][dim] = 10 * dim + rng.randint(2, 9)
    with inspector.record() as rec:
        for shape in shapes:
            compiled(torch.ones(shape))
    told = list(histories(rec))
    assert told
    for _, dim, sizes in told:
        assert set(sizes) <= {shape[dim] for shape in shapes}
    for finding in rec.findings:
        for dim in map(int, re.findall(r"(\d) of `x` changes on every call", finding.message)):
            assert all(a[dim] != b[dim] for a, b in itertools.pairwise(shapes))


def test_every_call_is_said_only_of_what_changed_on_every_call():
    compiled = compile_(lambda x, tag: x + len(tag))
    with inspector.record() as rec:
        for x, tag in [(X, "a"), (X, "b"), (X.int(), "b"), (X.int(), "c")]:
            compiled(x, tag)
    assert "'a' → 'b' → 'c'" in str(rec.findings) and "every call" not in str(rec.findings)


def near_limit(rec):
    return [finding.message for finding in rec.findings if finding.kind == "near_limit"]


def test_near_limit_counts_no_failed_compile():
    compiled = compile_(lambda x, y: x @ y, dynamic=False)
    with inspector.record() as rec:
        compiled(X, X + 1)
        for size in (5, 6, 7, 8):
            with contextlib.suppress(RuntimeError):
                compiled(X, torch.ones(size))
        compiled(X.double(), X.double())
    assert rec.compilations[-1].id == "0/5" and not near_limit(rec)


@pytest.mark.skipif(
    "isolate_recompiles" not in inspect.signature(torch.compile).parameters,
    reason="this torch has no isolated regions",
)
def test_near_limit_counts_the_entries_that_torch_counts_against_the_limit_in_force():
    def fn(x):
        return x + 1

    shared = compile_(fn, dynamic=False)
    apart = torch.compile(fn, backend="aot_eager", dynamic=False, isolate_recompiles=True)
    with inspector.record() as rec:
        for size in (2, 3, 4):
            apart(torch.ones(size))
        for size in (2, 3, 4):
            shared(torch.ones(size))
        assert not near_limit(rec)
        with torch._dynamo.config.patch(recompile_limit=5):
            shared(torch.ones(5))
    (message,) = near_limit(rec)
    assert "holds 4 graphs, and the recompile limit is 5" in message


@pytest.mark.filterwarnings("ignore:.* is specialized again")
@pytest.mark.parametrize("compiler", ["jit", "jax"])
def test_compilers_with_no_limit_are_never_near_it(compiler):
    if compiler == "jit":
        fn, ones = inspector.jit(lambda x: x + 1, backend="eager"), torch.ones
    else:
        pytest.importorskip("jax")
        import pytensor.tensor as pt

        v = pt.dvector("v")
        fn, ones = pytest.importorskip("pytensor").function([v], v + 1, mode="JAX"), np.ones
    with inspector.record() as rec:
        for size in range(2, 10):
            fn(ones(size))
            assert not near_limit(rec)


@pytest.mark.parametrize(
    ("attribute", "old", "new", "read", "never"),
    [
        ("steps_of_pretraining", 3, 7, lambda net: net.steps_of_pretraining, "evaluation"),
        ("adversarial_training", True, False, lambda net: net.adversarial_training, "evaluation"),
        ("fish_hooks", [1], [1, 2], lambda net: sum(net.fish_hooks), "Register"),
        ("config", {"lr": 5}, {"lr": 2}, lambda net: net.config["lr"], "optimizer"),
    ],
)
def test_advice_does_not_go_by_the_end_of_a_name(attribute, old, new, read, never):
    net, compiled = torch.nn.Module(), compile_(lambda net, x: x * read(net))
    with inspector.record() as rec:
        for value in (old, new):
            setattr(net, attribute, value)
            compiled(net, X)
    (finding,) = rec.findings
    assert f"`net.{attribute}" in finding.message and finding.fix and never not in finding.fix
