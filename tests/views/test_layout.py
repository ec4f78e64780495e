"""Grouping, pictures and the two layout engines."""

import json
import random
import shutil
import subprocess
import sys
import threading
from base64 import b64decode
from collections import OrderedDict
from pathlib import Path
from xml.etree import ElementTree

import pytest
from view_samples import HOSTILE, blocks, hostile, op, stage, tangle, words

from inspector.model import Node, NodeKind
from inspector.views.graph import layout
from inspector.views.graph.layout import LayoutError, lay_out
from inspector.views.graph.outline import Outline
from inspector.views.graph.picture import picture
from inspector.views.graph.static_image import static_image

pytestmark = pytest.mark.portable


@pytest.fixture(params=["dot", "wasi"])
def engine(request, need, monkeypatch):
    monkeypatch.setattr(layout, "_cache", OrderedDict())
    if request.param == "dot":
        need("dot")
    else:
        monkeypatch.setenv("PATH", "")
        assert shutil.which("dot") is None


def top(graph):
    outline = Outline(graph)
    return picture(outline, outline.root)


def endless():
    pick = random.Random(0)
    edges = (f"{pick.randrange(i)}->{i};{i - 1}->{i};" for i in range(1, 1200))
    return f"digraph {{{''.join(edges)}}}"


def test_an_engine_places_a_chain_from_the_top_down(engine):
    drawing = top(stage([op("a", "x"), op("b", "a")]))
    placed = lay_out(drawing.dot)
    tops = [box[1] for box in placed["boxes"]]
    assert len(tops) == 4 and tops == sorted(set(tops))
    assert [edge[:2] for edge in placed["edges"]] == [(0, 1), (1, 2), (2, 3)]


@pytest.mark.slow
def test_a_layout_can_be_stopped_or_time_out_and_the_next_one_works(engine, monkeypatch):
    stop = threading.Event()
    threading.Timer(0.2, stop.set).start()
    with pytest.raises(LayoutError, match="stopped"):
        lay_out(endless(), stop)
    with monkeypatch.context() as patch:
        patch.setattr(layout, "TIMEOUT", 0.2)
        with pytest.raises(LayoutError, match=r"more than 0\.2 s"):
            lay_out(endless())
    assert len(lay_out("digraph {0->1}")["boxes"]) == 2
    with pytest.raises(LayoutError, match="Graphviz failed"):
        lay_out("digraph {")


def test_an_image_falls_back_to_text(monkeypatch):
    monkeypatch.setattr(layout, "_cache", OrderedDict())
    monkeypatch.setattr(layout, "TIMEOUT", -1)
    shown = words(static_image(stage([op("a", "x")])))
    assert "took more than" in shown and "a = aten.sin.default(x)" in shown


def test_modules_become_groups_and_repeated_blocks_share_their_dot():
    outline = Outline(blocks(12))
    groups = [group for group in outline.groups.values() if group.parent]
    assert [group.label for group in groups] == [f"h.{i}" for i in range(12)]
    assert len({picture(outline, group).dot for group in groups[1:-1]}) == 1


def test_a_parameter_folds_into_its_user():
    outline = Outline(blocks(2))
    group, host = outline.drawn_as("w1")
    boxes = picture(outline, outline.groups[group]).boxes
    assert host == "mm1"
    assert "+ weight" in next(box for box in boxes if box.get("node") == "mm1")["lines"]
    assert all(box.get("node") != "w1" for box in boxes)


def test_a_long_edge_becomes_two_stubs_that_point_at_each_other():
    chain = [op(f"n{i}", f"n{i - 1}" if i else "x") for i in range(30)]
    stubs = [b for b in top(stage([*chain, op("end", "n29", "n0")])).boxes if b["kind"] == "stub"]
    assert [(box["title"].split()[0], box["node"]) for box in stubs] == [
        ("from", "n0"),
        ("to", "end"),
    ]


@pytest.mark.slow
def test_ten_thousand_flat_nodes_are_each_drawn_once_in_a_small_picture():
    graph = tangle(10_000)
    outline = Outline(graph)
    pictures = [picture(outline, group) for group in outline.groups.values()]
    assert max(len(each.boxes) for each in pictures) <= 240
    drawn = [b["node"] for p in pictures for b in p.boxes if b["kind"] in tuple(NodeKind)]
    assert sorted(drawn) == sorted(node.name for node in graph.nodes)


def test_hostile_text_stays_out_of_dot_and_is_text_in_svg():
    graph = hostile().compilations[0].stages["aten"]
    assert "script" not in top(graph).dot
    image = ElementTree.fromstring(b64decode(static_image(graph)[1]["src"].partition(",")[2]))
    assert HOSTILE[:20] in "".join(image.itertext())
    assert "✕ failed" in "".join(image.itertext())
    assert not [each for each in image.iter() if each.tag.endswith(("img", "script"))]


def test_a_name_that_a_damaged_file_uses_twice_is_drawn_once():
    graph = stage([Node("w", NodeKind.CONSTANT), op("w", "x", "w"), op("b", "w")])
    outline = Outline(graph)
    assert outline.drawn_as("w") == ("", "w")
    assert [box["node"] for box in top(graph).boxes].count("w") == 1


def test_a_child_that_never_reads_is_ended(engine, tmp_path, monkeypatch):
    started, popen = [], subprocess.Popen

    def hanging(command, **options):
        started.append(popen([sys.executable, "-c", "import time; time.sleep(600)"], **options))
        return started[-1]

    layout._wasi.close()
    monkeypatch.setattr(subprocess, "Popen", hanging)
    monkeypatch.setattr(layout, "TIMEOUT", 0.5)
    with pytest.raises(LayoutError, match="took more than"):
        lay_out("digraph {" + "0->1;" * 100_000 + "}")
    assert [child.poll() is None for child in started] == [False]


def test_a_wasi_child_with_no_parent_to_end_it_ends_itself():
    script = Path(layout.__file__).with_name("wasi_child.py")
    line = json.dumps(endless()) + "\n"
    done = subprocess.run(
        [sys.executable, "-P", script, "0.5"], input=line, text=True, capture_output=True
    )
    assert (done.returncode, done.stdout) == (1, "")
