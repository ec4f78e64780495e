"""The typed facts: paths, values, causes, stages and times."""

import time

import pytest
import torch

import inspector
from inspector.analysis.remedies import base
from inspector.model import Cause, CauseKind, Compilation, Described, Path, Role, Root, Stage, Use
from inspector.model.paths import Attribute, Item
from inspector.model.values import from_repr


def test_a_path_is_its_steps():
    path = Path.of("self.blocks[0].table['a.b'].width")
    assert path.name == "self" and str(path) == "self.blocks[0].table['a.b'].width"
    assert path.steps[1:4] == (Item("0"), Attribute("table"), Item("'a.b'"))
    assert path.is_within(Path.of("self.blocks")) and not path.is_within(Path.of("self.block"))


@pytest.mark.parametrize(
    ("text", "value"),
    [("3", 3), ("'3'", "3"), ("True", True), ("None", None), ("-inf", float("-inf"))]
    + [(text, Described(text)) for text in ("float32", "[1]", "1_0", "'cut…")],
)
def test_a_repr_is_a_value_only_if_it_spells_one(text, value):
    assert from_repr(text) == value and type(from_repr(text)) is type(value)


def test_a_live_cause_holds_values_and_a_path():
    class Net(torch.nn.Module):
        label = "7"

        def forward(self, batch):
            return batch["x"] * len(self.label)

    net = Net()
    net.label = "7"
    compiled = torch.compile(net, backend="eager")
    with inspector.record() as rec:
        compiled({"x": torch.ones(2)})
        net.label = "8"
        compiled({"x": torch.ones(3)})
    size, label = sorted(rec.calls[1].causes, key=lambda cause: cause.name)
    assert (size.path, size.old, size.new) == (Path(Root.ARGUMENT, "batch", (Item("'x'"),)), 2, 3)
    assert (label.path.role, label.old, label.new) == (Role.ATTRIBUTE, "7", "8")
    assert not [finding for finding in rec.findings if "torch.tensor(" in finding.fix]


def test_a_remedy_registers_itself_and_is_chosen_by_its_conditions(monkeypatch):
    monkeypatch.setattr(base.CauseRemedy, "_known", list(base.CauseRemedy._known))

    class Shrink(base.CauseRemedy, kind=CauseKind.RANK, use=Use.SIZE):
        wording = "Shrink `{target}`."

    def remedy(**facts):
        cause = Cause.of(CauseKind.RANK, Path(Root.UNNAMED, "2"), (2,), (2, 2), **facts)
        return base.remedy_for(base.Change([cause], Compilation("0/1", "f")))

    assert str(remedy(use=Use.SIZE)) == "Shrink `arg2`."
    assert not isinstance(remedy(), Shrink)


def test_a_stage_of_any_name_keeps_its_place():
    compilation = Compilation("0/0", "f")
    names = ["aten", "partitioned", "kernels", "dynamo"]
    compilation._add_step(lambda detail: detail.stages.update({n: Stage(n, "", []) for n in names}))
    assert list(compilation.stages) == ["dynamo", "aten", "partitioned", "kernels"]


def test_calls_and_phases_lie_on_one_time_axis(tmp_path):
    compiled = torch.compile(lambda x: x + 1, backend="aot_eager")
    marks = [time.time()]
    with inspector.record() as rec:
        for _ in range(4):
            time.sleep(0.01)
            compiled(torch.ones(2))
            marks.append(time.time())
    rec.save(tmp_path / "run.inspector")
    for each in (rec, inspector.load(tmp_path / "run.inspector")):
        for call, earliest, latest in zip(each.calls, marks, marks[1:], strict=False):
            assert earliest < call.started < latest
        spans = {span.name: span for span in each.compilations[0].spans}
        outer, inner = spans["dynamo"], spans["backend_compile"]
        assert marks[0] < outer.started <= inner.started
        assert inner.started + inner.seconds <= outer.started + outer.seconds < marks[1]


@pytest.mark.parametrize("version", ["2.11", "2.13", "2.16"])
def test_a_log_has_times_too(data, version):
    recording = inspector.load(data / f"torch-{version}.log.gz")
    starts = [call.started for call in recording.calls if call.compilations]
    assert starts == sorted(starts) and starts[0] > 1.7e9
    first = recording.compilations[0]
    assert max(span.seconds for span in first.spans) == pytest.approx(first.seconds, rel=0.5)
