"""A recording survives being saved, and a fault costs only the part that it is in."""

import gzip
import importlib
import os

import pytest
import torch

import inspector
from inspector.observe import hub
from inspector.torch_trace import stages

pytestmark = pytest.mark.portable

BLOCKS = """
import torch
class Block(torch.nn.Module):
    def forward(self, x):
        return x.sin() + 1
"""
MODEL = """
import torch
from two_file_blocks import Block
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(Block(), Block())
    def forward(self, x):
        y = self.blocks(x)
        return y
"""


@pytest.mark.slow
def test_the_saved_dashboard_of_a_two_file_model_equals_the_live_one(tmp_path, monkeypatch):
    (tmp_path / "two_file_blocks.py").write_text(BLOCKS)
    (tmp_path / "two_file_model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    net = torch.compile(importlib.import_module("two_file_model").Net())
    with inspector.record() as live:
        for size in (4, 4, 4, 6):
            net(torch.ones(size, requires_grad=True)).sum().backward()
    live.save(tmp_path / "saved")
    saved = inspector.load(tmp_path / "saved")
    stack = saved.compilations[0].stages["dynamo"].node("sin").stack
    assert (str(tmp_path / "two_file_model.py"), 9) in stack
    live.to_html(tmp_path / "live.html"), saved.to_html(tmp_path / "saved.html")
    assert (tmp_path / "saved.html").read_text() == (tmp_path / "live.html").read_text()


def fail(*args, **kwargs):
    raise ValueError("planted")


@pytest.fixture
def mutating(monkeypatch):
    """Recorded, and not parsed yet."""
    with inspector.record() as rec:
        torch.compile(lambda x: x.mul_(2).sin())(torch.ones(3))
    monkeypatch.setattr(hub, "strict", False)
    return rec


def reopened(rec, tmp_path):
    rec.save(tmp_path / "saved"), rec.to_html(tmp_path / "saved.html"), str(rec)
    return inspector.load(tmp_path / "saved")


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["dynamo", "aten", "inductor", "kernels"])
def test_a_text_that_does_not_parse_costs_its_stage_a_note(mutating, broken, tmp_path, monkeypatch):
    for name in ("parse_graph", "parse_kernels"):
        original = getattr(stages, name)

        def parse(stage, text, original=original):
            return fail() if stage == broken else original(stage, text)

        monkeypatch.setattr(stages, name, parse)
    (compilation,) = reopened(mutating, tmp_path).compilations
    assert list(compilation.stages) == ["dynamo", "aten", "inductor", "kernels"]
    for name, stage in compilation.stages.items():
        assert "sin" in stage.text
        assert ("planted" in stage.note, bool(stage.nodes)) == (name == broken, name != broken)
    assert compilation.guards


@pytest.mark.parametrize(
    "part",
    [
        "inspector.torch_trace.artifacts.readable_guards",
        "inspector.torch_trace.graph_links.align_passes",
        "inspector.ops.mutations._Fates",
        "inspector.compat.torch.graphs.schema_text",
    ],
)
def test_a_fault_in_any_other_late_step_costs_a_note(mutating, part, tmp_path, monkeypatch):
    monkeypatch.setattr(part, fail)
    rec = reopened(mutating, tmp_path)
    stages = rec.compilations[0].stages.values()
    assert len(stages) == 4 and all(stage.nodes for stage in stages)
    assert "planted" in str([rec.notes, *(stage.note for stage in stages)])


@pytest.mark.slow
@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_to_html_leaves_the_earlier_file_whole(tmp_path, data, monkeypatch, step):
    def full(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "page.html").write_text("<html>earlier")
    monkeypatch.setattr(os, step, full)
    with pytest.raises(inspector.InspectorError, match=r"page\.html: no space left"):
        inspector.load(data / "version-1.inspector").to_html(tmp_path / "page.html")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["<html>earlier"]


@pytest.mark.parametrize("method", ["save", "to_html", "to_trace"])
def test_only_a_file_of_the_same_kind_is_replaced(tmp_path, data, method):
    write = getattr(inspector.load(data / "version-1.inspector"), method)
    (tmp_path / "ours").touch()
    write(tmp_path / "ours"), write(tmp_path / "ours")
    for content in (b"PK\x03\x04weights", b'{"rate": 1}', gzip.compress(b"rows"), bytes(99) + b"1"):
        (tmp_path / "theirs").write_bytes(content)
        with pytest.raises(inspector.InspectorError, match="it exists and is not"):
            write(tmp_path / "theirs")
        assert (tmp_path / "theirs").read_bytes() == content
