"""A size that got a symbol and was then fixed must not be marked dynamic: that would raise."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import inspector


def fixing_backend(graph, examples):
    for each in examples:
        if isinstance(each, torch.SymInt):
            int(each)
    return graph.forward


def size_findings(recording):
    return [each for each in recording.findings if each.kind == "varying_size"]


@pytest.mark.slow
def test_a_size_that_inductor_fixes_is_told_at_the_line_that_it_was_lowering():
    def pool(image):
        scaled = image * 2
        return F.adaptive_avg_pool2d(scaled, 2)

    compiled = torch.compile(pool)
    with inspector.record() as rec, torch.compiler.config.patch(force_disable_caches=True):
        for height in (5, 7):
            compiled(torch.ones(1, 1, height, 3))
    (finding,) = size_findings(rec)
    assert "The compiler specializes on this size" in finding.fix and "Pad `image`" in finding.fix
    assert "adaptive_avg_pool2d" in finding.location.code


def test_a_size_that_is_fixed_only_after_a_break_gets_one_piece_of_advice():
    def walk(rows):
        first = rows.sum()
        torch._dynamo.graph_break()
        return first + sum(rows[i] for i in range(rows.shape[0]))

    compiled = torch.compile(walk, backend="eager")
    with inspector.record() as rec:
        for size in (2, 3, 4):
            compiled(torch.ones(size))
    (finding,) = size_findings(rec)
    assert "Pad `rows`" in finding.fix and "range" in finding.location.code
    assert "(2 → 3 → 4)" in finding.message


@pytest.mark.parametrize("dynamic", [None, True])
def test_no_mark_is_advised_for_a_backend_that_fixes_sizes(dynamic):
    compiled = torch.compile(lambda x: x.sin(), backend=fixing_backend, dynamic=dynamic)
    with inspector.record() as rec:
        for size in (2, 3, 4):
            compiled(torch.ones(size))
    (finding,) = size_findings(rec)
    assert "The compiler specializes on this size" in finding.fix


def test_of_two_sizes_that_changed_the_second_may_be_the_fixed_one():
    compiled = torch.compile(lambda x: sum(x[:, i] for i in range(x.shape[1])), backend="eager")
    with inspector.record() as rec:
        compiled(torch.ones(5, 2)), compiled(torch.ones(6, 3))
    (finding,) = size_findings(rec)
    assert "Pad `x`" in finding.fix


JOB = """
import torch

def fixing_backend(graph, examples):
    [int(each) for each in examples if isinstance(each, torch.SymInt)]
    return graph.forward

@torch.compile(backend="eager")
def walk(rows):
    first = rows.sum()
    return first + sum(rows[i] for i in range(rows.shape[0]))

@torch.compile(backend="eager")
def repeat(x, depth):
    for _ in range(depth):
        x = x.sin()
    return x

@torch.compile(backend=fixing_backend)
def wave(signal):
    return signal.sin()

@torch.compile(backend="eager")
def free(tokens):
    return tokens.sin()

for size in (2, 3):
    walk(torch.ones(size)), repeat(torch.ones(4), size)
    wave(torch.ones(size)), free(torch.ones(size))
"""


@pytest.mark.slow
def test_a_log_tells_fixed_sizes_too(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    environment = os.environ | {"TORCH_TRACE": str(tmp_path / "log")}
    subprocess.run([sys.executable, "job.py"], cwd=tmp_path, env=environment, check=True)
    found = {each.message.split("`")[1]: each for each in inspector.load(tmp_path / "log").findings}
    assert "Pad `rows`" in found["walk"].fix and found["walk"].location.line == 11
    assert "needs `depth` as a constant" in found["repeat"].fix
    assert "The compiler specializes on this size" in found["wave"].fix
    assert "mark_dynamic(tokens, 0)" in found["free"].fix
