"""The Time and Guards tabs, and the search."""

from collections import defaultdict

import pytest
import torch
from view_samples import compilation, journal

import inspector
from inspector.model import Span
from inspector.views.requests import RequestHandler

pytestmark = pytest.mark.portable


def text(element):
    return element if isinstance(element, str) else "".join(map(text, element[2:]))


def having(kind, elements):
    for element in elements:
        if isinstance(element, list):
            if f"ci-{kind}" in element[1].get("class", "").split():
                yield element
            yield from having(kind, element[2:])


def time_tab(recorded, name="0/0"):
    """The figure of each row of the table, and those of the chart's bars, by their names."""
    tab = RequestHandler(recorded).answer(["panel", name, "time"])
    rows = {text(row[2]): text(row[4]) for row in having("phase", tab)}
    bars = defaultdict(list)
    for bar in having("step", tab):
        bars[bar[2][2].strip()].append(text(bar[2][3]))
    return rows, bars


def test_the_table_and_the_chart_agree_on_a_real_compile():
    with inspector.record() as rec:
        torch.compile(lambda x: x.sin() + 1, backend="aot_eager")(torch.ones(2))
    rows, bars = time_tab(rec._journal)
    shared = rows.keys() & bars.keys()
    assert shared and all(bars[name] == [rows[name]] for name in shared)
    assert bars["compile"] and "dynamo" not in bars


@pytest.mark.parametrize(("device", "compiler"), [("cpu", "C++"), ("cuda:0", "Triton")])
def test_the_compiler_has_a_row_and_a_phase_with_parts_has_a_rest(device, compiler):
    spans = [
        Span("dynamo", 100, 10.5),
        Span("entire_frame_compile", 100, 10),
        Span("create_aot_dispatcher_function", 101, 9),
        Span("GraphLowering.codegen", 103, 2),
        Span("async_compile.wait", 105, 4),
    ]
    timings = {"dynamo": 1, "AOTAutograd": 3, "code generation": 6, "recording CUDA graphs": 2}
    graph = compilation(seconds=12, device=device, spans=spans, timings=timings, started=100)
    rows, bars = time_tab(journal(graph))
    assert rows == {
        "rest of compile": "1.0 s",
        "rest of AOTAutograd": "3.0 s",
        "code generation": "2.0 s",
        f"{compiler} compiler": "4.0 s",
        "recording CUDA graphs": "2.0 s",
    }
    assert bars[f"{compiler} compiler"] == ["4.0 s"] and bars["AOTAutograd"] == ["9.0 s"]


def test_a_link_that_holds_the_c_compiler_has_a_rest():
    spans = [Span("rewrite", 100, 1), Span("link", 101, 5), Span("C compiler", 102, 3)]
    timings = {"rewrite": 1, "link": 2, "C compiler": 3}
    rows, _ = time_tab(journal(compilation(seconds=6, spans=spans, timings=timings, started=100)))
    assert rows == {"rewrite": "1.0 s", "rest of link": "2.0 s", "C compiler": "3.0 s"}


class Gate(torch.nn.Module):
    def forward(self, x):
        return x.sigmoid()


@pytest.mark.parametrize("stage", ["dynamo", "aten", "backward"])
def test_a_search_finds_the_class_of_a_module(stage, tmp_path):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.LayerNorm(4), Gate()

        def forward(self, x):
            return self.second(self.first(x)).cos()

    with inspector.record() as rec:
        torch.compile(Net(), backend="aot_eager")(torch.ones(2, 4)).sum().backward()
    rec.save(tmp_path / "run")
    loaded = inspector.load(tmp_path / "run")
    nodes, handler = loaded.compilations[0].stages[stage], RequestHandler(loaded._journal)
    for query, module in (("LayerNorm", "first"), ("Gate", "second")):
        matches = handler.answer(["search", "0/0", stage, query])["matches"]
        assert {nodes.node(name).module for name, *_ in matches} - {""} == {module}


def test_a_search_finds_a_function_by_the_name_of_its_class():
    with inspector.record() as rec:
        norm = torch.compile(lambda x: torch.nn.functional.layer_norm(x, [4]) + 1, backend="eager")
        norm(torch.ones(4))
    assert (
        RequestHandler(rec._journal).answer(["search", "0/0", "dynamo", "LayerNorm"])["total"] == 1
    )


class Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("setting", "marked"),
    [
        (torch.no_grad, "grad mode: off changed was on"),
        (lambda: torch.autocast("cpu"), "autocast: on (bfloat16) changed was off"),
        (Passing, "modes are active changed was empty"),
    ],
)
def test_guards_marks_the_setting_that_changed(setting, marked):
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    with inspector.record() as rec:
        compiled(x := torch.ones(2))
        with setting():
            compiled(x)
    tab = RequestHandler(rec._journal).answer(["panel", "0/1", "guards"])
    conditions = [text(each) for each in having("setting", tab)]
    assert len(conditions) > 8 and conditions[0].endswith(marked)
    assert not any("changed was" in each for each in conditions[1:])
