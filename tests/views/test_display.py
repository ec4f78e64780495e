"""How records show themselves, and what a notebook keeps of a recording."""

import re
from html import unescape

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from view_samples import HOSTILE, blocks, compilation, hostile, journal, op, stage, words

from inspector import Recording
from inspector.model import Check, Dispatch, OpSchema, SchemaKind
from inspector.model.cache_table import CacheRow, CacheTable
from inspector.views.panels import dispatch
from inspector.views.widget_group import WIDGET_MIME

pytestmark = [pytest.mark.portable, pytest.mark.notebook]


def markup(record):
    return record._repr_mimebundle_()["text/html"].partition("</style>")[2]


def marked(tag, text):
    return [unescape(each) for each in re.findall(rf"<{tag}[^>]*>([^<]*)</{tag}>", text)]


def test_a_transformed_stage_shows_both_graphs_and_what_each_op_became():
    made = {"origins": (("before", "s"),)}
    after = stage([op("a", "x", op="aten.sigmoid.default", **made), op("b", "a", op="mul", **made)])
    after.before = stage([op("s", "x", op="aten.silu.default")])
    text = markup(after)
    assert text.count("<img") == 2
    row = re.sub("<[^>]*>", " ", text.partition("<tbody>")[2])
    assert row.split() == ["aten.silu.default", "sigmoid", "mul"]


def test_only_a_large_stage_needs_a_widget():
    assert WIDGET_MIME not in blocks(2)._repr_mimebundle_()
    assert {WIDGET_MIME, "text/html"} <= set(blocks(40)._repr_mimebundle_())


def test_a_schema_marks_its_differences():
    schema = OpSchema(
        "ns::f", SchemaKind.MUTABLE, "f(Tensor(a!) x) -> ()", "f(Tensor x) -> Tensor", ("x",)
    )
    assert "(a!)" in marked("del", markup(schema))
    assert marked("ins", markup(schema)) == ["Tensor"]


def test_a_cache_table_highlights_only_what_differs():
    rows = [CacheRow({"x.shape": size, "x.dtype": "float32"}, 2, "for (;;) {}") for size in "34"]
    text = markup(CacheTable("f", rows))
    assert marked("mark", text) == ["3", "4"]
    assert "float32" in text and text.count("Loop nest") == 2


def test_hostile_text_is_escaped_in_every_static_view():
    graph = hostile().compilations[0].stages["aten"]
    records = [
        graph,
        Check("wrong", "aten", graph.nodes[1], HOSTILE, [HOSTILE], graph),
        OpSchema(HOSTILE, SchemaKind.INPLACE, HOSTILE, HOSTILE + "!", (HOSTILE,)),
        CacheTable(HOSTILE, [CacheRow({HOSTILE: HOSTILE}, 0, HOSTILE)]),
    ]
    for text in map(markup, records):
        assert "<img src=x" not in text and "</script>" not in text
        assert "模型" in text


def test_dispatch_rows_keep_the_order_of_offering():
    offers = [
        Dispatch("add", "Child", True, handler_kind="subclass"),
        Dispatch("add", "Parent", False, handler_kind="subclass", nodes=("add_1",)),
    ]
    text = words(dispatch.dispatch(compilation(dispatches=offers, modes=("Outer",))))
    assert re.search("Outer.*add.*Child.*NotImplemented.*↳.*Parent.*handled.*add_1", text)


@pytest.fixture
def shell():
    was_running = InteractiveShell.initialized()
    yield InteractiveShell.instance()
    if not was_running:
        InteractiveShell.clear_instance()


def test_a_recording_shows_a_static_copy_and_then_its_widget(shell):
    with capture_output() as shown:
        Recording(hostile())._ipython_display_()
    still, widget = (output.data for output in shown.outputs)
    assert still["text/plain"] == "2 calls: 1 compile, 1 recompile"
    assert "data:image/svg+xml" in still["text/html"] and "<img src=x" not in still["text/html"]
    assert list(widget) == [WIDGET_MIME]


def test_a_terminal_gets_the_report(shell, monkeypatch):
    monkeypatch.setattr(shell.display_formatter, "active_types", ["text/plain"])
    rec = Recording(journal(compilation(blocks(1))))
    with capture_output() as shown:
        rec._ipython_display_()
    assert shown.stdout == f"{rec}\n"
