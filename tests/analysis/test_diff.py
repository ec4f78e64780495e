"""Comparing compilations."""

import random
from dataclasses import replace

import pytest
from view_samples import compilation, op, stage, tangle

from inspector.analysis.diff import Change, graph_changes, guard_changes, input_changes
from inspector.model import Guard, Stage

pytestmark = pytest.mark.portable


def news(before, after):
    rows = graph_changes(before, after)
    return [(r.change, (r.after or r.before).name) for r in rows if r.change != Change.SAME]


def renumbered(graph):
    nodes = [
        replace(node, name=f"{node.name}_1", inputs=tuple(f"{name}_1" for name in node.inputs))
        for node in graph.nodes
    ]
    return Stage(graph.name, "", nodes)


@pytest.mark.parametrize("seed", range(10))
def test_an_inserted_op_is_the_only_news_however_nodes_are_numbered(seed):
    before = tangle(60, seed)
    after = renumbered(before)
    at = random.Random(seed).randrange(2, 60)
    user = after.nodes[at]
    after.nodes.insert(at, op("extra", user.inputs[0], op="aten.relu.default"))
    user.inputs = ("extra", *user.inputs[1:])
    assert news(before, renumbered(before)) == []
    assert news(before, after) == [(Change.ADDED, "extra")]
    assert news(after, before) == [(Change.REMOVED, "extra")]


def test_independent_ops_may_swap_places():
    a, b, c = op("a", "x"), op("b", "x", op="cos"), op("c", "a", "b", op="sub")
    assert news(stage([a, b, c]), stage([b, a, c])) == []


def test_swapped_operands_and_new_constants_are_changes():
    a, b, c = op("a", "x"), op("b", "x", op="cos"), op("c", "a", "b", op="sub")
    before = stage([a, b, c])
    assert news(before, stage([a, b, replace(c, inputs=("b", "a"))])) == [(Change.CHANGED, "c")]
    assert news(before, stage([replace(a, arguments="2"), b, c])) == [(Change.CHANGED, "a")]


def test_symbols_may_be_renamed_but_not_merged():
    def typed(text):
        graph = stage([op("a", "x")])
        graph.nodes[0].type = text
        return graph

    assert input_changes(graph_changes(typed("f32[s0, s1]"), typed("f32[s77, s27]"))) == []
    (row,) = input_changes(graph_changes(typed("f32[s0, s1]"), typed("f32[s77, s77]")))
    assert (row.change, row.after.name) == (Change.RETYPED, "x")


def test_only_the_guards_that_differ_are_listed():
    kept = Guard("n", "is 3")
    before = compilation(guards=[kept, Guard("x", "s0 > 2"), Guard("flag", "is True")])
    after = compilation(guards=[Guard("x", "s5 > 2"), kept, Guard("flag", "is False")])
    (change,) = guard_changes(before, after)
    assert (change.name, change.before, change.after) == ("flag", ("is True",), ("is False",))
