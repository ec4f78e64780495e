"""`torch.export` and AOTInductor, live and from their logs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import inspector

INPUTS = torch.ones(8, 4), torch.ones(24)
either_way = pytest.mark.parametrize("strict", [False, True])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 3)

    def forward(self, x, bias):
        hidden = self.project(x)
        return hidden.relu() + bias.reshape(8, 3)


class Halves(nn.Module):
    def forward(self, x):
        if x.shape[0] > 10:
            return x / 2
        return x * 2


def failure_of(module, inputs, **options):
    with inspector.record() as rec, pytest.raises(RuntimeError):
        export(module, inputs, **options)
    (finding,) = rec.findings
    assert finding.kind == "error" and [call.outcome for call in rec.calls] == ["error"]
    return finding


@either_way
def test_an_export_is_one_compile_with_its_graph_at_the_users_lines(strict):
    with inspector.record() as rec:
        torch.compile(torch.sin, backend="eager")(INPUTS[0])
        program = export(Net(), INPUTS, strict=strict)
    assert program.module()(*INPUTS).shape == (8, 3) and not rec.findings and not rec.notes
    assert [(c.function, c.outcome) for c in rec.calls[1:]] == [("export(Net)", "compile")]
    first, exported = rec.compilations
    assert list(first.stages) == ["dynamo"] and list(exported.stages) == ["exported"]
    ops = {node.op: node for node in exported.stages["exported"].nodes if node.kind == "op"}
    assert ops["aten.linear.default"].location.code == "hidden = self.project(x)"
    assert ops["aten.linear.default"].module == "project" and len(ops) == 4


@either_way
def test_sizes_that_were_specialized_are_told_at_their_line(strict, tmp_path):
    with inspector.record() as rec:
        export(Net(), INPUTS, strict=strict, dynamic_shapes=({0: Dim.AUTO}, {0: Dim.AUTO}))
    rec.save(tmp_path / "run.inspector")
    for each in (rec, inspector.load(tmp_path / "run.inspector")):
        sizes = {(s.size, s.value) for s in each.compilations[0].specializations}
        assert sizes == {("x.shape[0]", "8"), ("bias.shape[0]", "24")}
        assert {f.kind for f in each.findings} == {"specialized_size"}
        assert all("reshape(8, 3)" in f.location.code for f in each.findings)


@either_way
def test_a_fixed_dim_fails_at_its_line(strict):
    finding = failure_of(Net(), INPUTS, strict=strict, dynamic_shapes=({0: Dim("batch")}, None))
    assert "it fixes `x.shape[0]` to 8" in finding.message and "`batch = 8`" in finding.fix
    assert "reshape(8, 3)" in finding.location.code


@either_way
def test_a_range_fails_at_its_branch_and_the_advice_holds(strict):
    finding = failure_of(Halves(), INPUTS[:1], strict=strict, dynamic_shapes=({0: Dim("n")},))
    assert finding.location.code == "if x.shape[0] > 10:" and "x.shape[0]" in finding.message
    advised = eval(finding.fix.split("`")[1].partition(" = ")[2])
    with inspector.record() as rec:
        export(Halves(), INPUTS[:1], strict=strict, dynamic_shapes=({0: advised},))
    assert not rec.findings and list(rec.compilations[0].symbols.values()) == ["x.shape[0]"]


def test_a_branch_on_data_fails_at_its_line():
    class Gate(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    assert failure_of(Gate(), INPUTS[:1]).location.code == "return x if x.sum() > 0 else -x"


def assert_reaches_kernels(compilation):
    assert list(compilation.stages) == ["exported", "aten", "inductor", "kernels"]
    (relu,) = [node for node in compilation.stages["exported"].nodes if "relu" in node.op]
    assert "hidden.relu()" in relu.location.code and compilation.seconds > 0
    assert [node for node in compilation.related("exported", relu.name)["kernels"] if node.fused]


PROGRAM = """
import sys, torch, inspector
from test_exports import INPUTS, Dim, Net, export
with inspector.record() as rec:
    for strict in (False, False, True):
        program = export(Net(), INPUTS, strict=strict, dynamic_shapes=({0: Dim.AUTO}, None))
    torch.compile(lambda x: x + 1, backend="eager")(INPUTS[0])
    torch._inductor.aoti_compile_and_package(program, package_path="net.pt2")
rec.save("run.inspector")
"""


@pytest.mark.slow
@pytest.mark.portable
def test_aot_inductor_live_and_in_a_log(tmp_path):
    (tmp_path / "main.py").write_text(PROGRAM)
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    env = os.environ | {"TORCH_DTRACE": "logs", "PYTHONPATH": path}
    subprocess.run([sys.executable, "main.py"], cwd=tmp_path, env=env, check=True)
    for name in ("run.inspector", "logs"):
        rec = inspector.load(tmp_path / name)
        *exports, _, compiled = rec.compilations
        assert [call.outcome for call in rec.calls] == ["compile"] * 5
        assert [each.backend for each in exports] == ["export"] * 3
        assert all(each.stages["exported"].nodes and each.specializations for each in exports)
        assert "reshape(8, 3)" in exports[0].specializations[0].location.code
        assert len(rec.notes) == (name == "logs")
        assert_reaches_kernels(compiled)
