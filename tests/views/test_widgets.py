"""The widgets, the report and the handler, without a browser."""

import json
import subprocess
import sys

import pytest
from view_samples import HOSTILE, blocks, compilation, hostile, journal, tangle, words

from inspector import InspectorError, Recording, record
from inspector.model import Call, Cause, CauseKind, Journal, Outcome
from inspector.views.graph.listing import Listing
from inspector.views.requests import RequestHandler
from inspector.views.widget_group import VIEWS

pytestmark = [pytest.mark.portable, pytest.mark.notebook]


def test_all_views_share_one_observable_selection():
    rec = Recording(journal(compilation(blocks(2))))
    views = [rec.view(name) for name in VIEWS]
    seen = []
    views[0].observe(lambda change: seen.append(change["new"]), "selection")
    chosen = {"compilation": "0/0", "stage": "aten", "node": "sin1"}
    views[-1].selection = chosen
    assert seen == [chosen]
    assert all(view.selection == chosen for view in [*views, rec.view("diff")])
    assert Recording(Journal()).view("calls").selection == {}


@pytest.mark.parametrize(
    ("selection", "complaint"),
    [
        ({"nod": "x"}, "no 'nod'"),
        ({"call": 7}, "no call 7"),
        ({"call": "0"}, "must be int"),
        ({"compilation": "9/9"}, "ids: 0/0"),
        ({"compilation": "0/0", "stage": "kernels"}, "stages: aten"),
        ({"compilation": "0/0", "stage": "aten", "node": "tan"}, "no node 'tan'"),
        ({"compilation": "0/0", "node": "x"}, "goes with"),
    ],
)
def test_a_wrong_selection_is_refused(selection, complaint):
    view = Recording(journal(compilation(blocks(1)))).view("stages")
    with pytest.raises(InspectorError, match=complaint):
        view.selection = selection
    assert view.selection == {}


def test_a_wrong_view_or_path_is_named(tmp_path):
    rec = Recording(Journal())
    with pytest.raises(InspectorError, match=r"'graph'.*stages"):
        rec.view("graph")
    with pytest.raises(InspectorError, match="no folder"):
        rec.to_html(tmp_path / "absent" / "x.html")
    with pytest.raises(InspectorError, match="cannot write"):
        rec.to_html(tmp_path)


def test_a_million_calls_send_as_much_as_ten():
    def sent(hits):
        made = journal(compilation(blocks(1)))
        run = made.calls.add(Call("f", Outcome.HIT, [], made.compilations))
        for _ in range(hits - 1):
            made.calls.repeat(run, 1000)
        return json.dumps(RequestHandler(made).overview(), ensure_ascii=False)

    many = sent(1_000_000)
    assert "hit × 1,000,000" in many
    assert len(many) < len(sent(10)) + 100


def test_eager_calls_with_ever_new_causes_fold_into_one_segment():
    made = Journal()
    for step in range(500):
        made.calls.add(Call("f", Outcome.EAGER, [Cause(CauseKind.VALUE, "step", "0", str(step))]))
    handler = RequestHandler(made)
    assert words(handler.overview()["lanes"]).split() == ["f", "eager", "×", "500"]
    answer = handler.answer(["call", 321])
    assert answer["segment"] == 0 and "321" in words(answer["body"])


def test_each_rank_has_a_lane():
    made = journal(*(compilation(id=f"{rank}:0/0", rank=rank) for rank in (1, 0)))
    assert [words(lane[2]).strip() for lane in RequestHandler(made).overview()["lanes"]] == [
        "f · rank 0",
        "f · rank 1",
    ]


def test_a_widget_starts_with_only_what_is_viewed():
    state = Recording(journal(compilation(tangle(10_000)))).view("stages").get_state()
    assert len(json.dumps([state["_overview"], state["_opening"]])) < 20_000


def test_a_stage_that_arrives_later_starts_a_new_revision():
    entry = compilation(blocks(1))
    handler = RequestHandler(journal(entry))
    first = handler.overview()["revision"]
    handler.answer(["compilation", "0/0"])
    assert handler.overview()["revision"] == first
    entry._add_step(lambda detail: detail.stages.update(backward=tangle(3)))
    assert handler.overview()["revision"] != first
    assert len(handler.answer(["compilation", "0/0"])["stages"]) == 2


def test_a_dropped_compilation_says_how_to_keep_it():
    made = journal(compilation(blocks(1)), compilation(blocks(1), id="0/1"))
    made.compilations[0]._without_detail()
    handler = RequestHandler(made)
    assert "max_compilations" in words(handler.answer(["compilation", "0/0"])["notices"])
    assert "max_compilations" in words(handler.answer(["diff", "0/1", "0/0", ""])["body"])


def test_embedded_cpp_is_highlighted_and_no_character_is_lost():
    lines = ["k = async_compile.cpp_pybinding([], r'''", "auto x = 1;\f// é", "''')", "", "del k"]
    rows = Listing(lines, "inductor", {}, {}).page(0)["lines"]
    assert ["".join(t if isinstance(t, str) else t[1] for t in row) for row in rows] == lines
    assert ("keyword", "auto") in rows[1] and ("keyword", "del") in rows[4]


def test_the_report_tells_causes_breaks_and_notes():
    text = str(Recording(hostile()))
    assert text.startswith("2 calls: 1 compile, 1 recompile")
    assert f"call 2, recompile: {HOSTILE} went from 1 to {HOSTILE}" in text
    assert "runs uncompiled" in text and text.endswith(f"Notes\n  {HOSTILE}")


def test_an_empty_report_says_how_to_start():
    assert "No compiled function was called. Call something" in str(Recording(Journal()))


def test_drawing_imports_no_compiler(tmp_path, request):
    code = (
        "import sys, view_samples, inspector;"
        "rec = inspector.Recording(view_samples.hostile());"
        "rec.to_html(sys.argv[1]); rec.view('stages'); str(rec);"
        "assert not {'torch', 'pytensor', 'jax'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", code, tmp_path / "out.html"]
    subprocess.run(command, cwd=request.path.parent, check=True)
    assert "onerror=alert(1)>" not in (tmp_path / "out.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_source_pane_opens_on_a_librarys_model_and_not_on_its_decorator():
    import torch

    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2))

    def step(tokens):
        return model(tokens).logits

    for entry, expected in ((model, "modeling_gpt2.py"), (step, "test_widgets.py")):
        with record() as rec:
            torch.compile(entry, backend="eager")(torch.ones(1, 2, dtype=torch.long))
        first, *_ = RequestHandler(rec._journal).linked(rec.compilations[0].id).files.values()
        assert first == expected
