"""What the dashboard is told about real programs, short of drawing it."""

import json
from dataclasses import replace

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from torch import nn
from view_samples import blocks, compilation, profiled, words

import inspector
from inspector.model import Break, BreakKind, Call, Journal, Location, Outcome
from inspector.views.requests import RequestHandler

pytestmark = pytest.mark.portable

X = torch.ones(4)


def handler_of(rec):
    handler = RequestHandler(rec._journal)
    handler.overview()
    return handler


def panel(rec, name, index=0):
    answer = handler_of(rec).answer(["panel", rec.compilations[index].id, name])
    return " ".join(map(words, answer))


def twice_broken(x):
    x = x.sin()
    print(end="")
    x = x.cos()
    torch._dynamo.graph_break()
    return x.exp()


def test_each_break_leads_to_the_graph_that_it_ends():
    with inspector.record() as rec:
        torch.compile(twice_broken, backend="eager")(X)
    handler, ids = handler_of(rec), [each.id for each in rec.compilations[:2]]
    for shown in (handler.overview()["findings"], handler.answer(["panel", None, "breaks"])):
        selections = [json.loads(each) for each in _attributes(shown, "data-select")]
        assert [each["compilation"] for each in selections] == ids
        assert [each["line"] for each in selections] == [s.location.line for s in rec.breaks]
    last = rec.compilations[2].stages["dynamo"].node("exp").location
    assert handler.answer(["line", ids[0], last.file, last.line])["elsewhere"] == "2/0"


def _attributes(trees, name):
    for tree in (each for each in trees if isinstance(each, list)):
        yield from [tree[1][name]] if name in tree[1] else []
        yield from _attributes(tree[2:], name)


def test_guards_mark_a_changed_grad_mode():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    with inspector.record() as rec:
        compiled(X)
        with torch.no_grad():
            compiled(X)
    assert "settings changed" in panel(rec, "guards", 1)
    assert "settings changed" not in panel(rec, "guards", 0)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_torchs_own_module_opens_on_its_source_and_links_every_kernel(cache):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    with inspector.record() as rec:
        torch.compile(nn.TransformerEncoder(layer, 1))(torch.ones(2, 3, 8))
    linked = handler_of(rec).linked(rec.compilations[0].id)
    assert next(iter(linked.files.values())) == "transformer.py"
    assert linked.listing("source", next(iter(linked.files)))._targets
    launches = [node for node in linked.stages["kernels"].nodes if node.kernel]
    assert any("attention" in node.op for node in launches)
    assert [node.name for node in launches if not node.location] == []


def test_attention_that_a_pattern_fused_has_a_line():
    def attend(q, k, v):
        weights = (torch.matmul(q, k.transpose(-2, -1)) / 2.0).softmax(dim=-1)
        return weights.matmul(v)

    with inspector.record() as rec:
        torch.compile(attend)(*(torch.ones(2, 2, 3, 4, requires_grad=True) for _ in "qkv"))
    nodes = rec.compilations[0].stages["kernels"].nodes
    (fused,) = [node for node in nodes if node.op.startswith("aten._scaled_dot_product")]
    assert "matmul" in fused.location.code


@pytest.mark.parametrize(
    "selection", [{"stage": "nowhere"}, {"call": 0, "stage": "dynamo", "node": "nothing"}]
)
def test_an_unknown_stage_or_node_is_refused_without_a_compilation_too(selection):
    with inspector.record() as rec:
        torch.compile(lambda x: x + 1, backend="eager")(X)
    with pytest.raises(inspector.InspectorError, match=r"nowhere|nothing"):
        rec.view("stages").selection = selection


def test_the_empty_state_follows_the_recording():
    told = []

    def backend(graph, inputs):
        told.append(" ".join(map(words, handler_of(rec).overview()["summary"])))
        return graph

    with inspector.record() as rec:
        assert "Waiting" in str(rec) and "%%inspect" not in str(rec)
        torch.compile(lambda x: x + 1, backend=backend)(X)
    assert "still running" in told[0] and "Compiling" in told[0]


class SineForCosine(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.sin if func is torch.cos else func)(*args, **(kwargs or {}))


def test_dispatch_names_the_handler_that_changed_an_op():
    def fn(x):
        return 1 - torch.cos(x) / 2 + x.sum()

    unseen, seen = (torch.compile(each, backend="eager") for each in (lambda x: x + 1, fn))
    unseen(X)
    with inspector.record() as rec, SineForCosine():
        seen(X)
    assert [(each.op, each.became) for each in rec.dispatches if each.became] == [("cos", ("sin",))]
    assert "changed it to" in panel(inspector.peek(seen), "dispatch")
    assert "not observed" in panel(inspector.peek(unseen), "dispatch")


@pytest.mark.filterwarnings("ignore:.* is specialized again")
def test_the_jit_table_tells_objects_apart():
    class Options:
        pass

    scale = inspector.jit(lambda x, options: x * 2, backend="eager")
    held = [Options(), Options()]
    scale(X, held[0]), scale(X, held[1])
    assert scale._cache_table().differing == ["options"]


def split_function():
    x = pt.dmatrix("x")
    before = pt.exp(x)
    factor = pt.owens_t(before, 9.0)
    after = pt.tanh(factor).sum()
    mode = inspector.mode(backend="aot_eager", fallback=True)
    return pytensor.function([x], after, mode=mode, name="split")


def test_a_pytensor_function_that_a_fallback_splits():
    with inspector.record() as rec:
        split = split_function()
        split(np.eye(2) * 5), split(np.eye(3) * 5)
    first, second = rec.calls[0].compilations
    tanh = next(node for node in first.stages["pytensor"].nodes if node.op == "Tanh")
    handler, at = handler_of(rec), tanh.location
    assert handler.answer(["line", first.id, at.file, at.line])["elsewhere"] == second.id
    assert handler.answer(["node", first.id, "pytensor", tanh.name])["elsewhere"] == second.id
    (finding,) = [each for each in rec.findings if each.kind == "varying_size"]
    assert "`split` recompiled: " in finding.message
    assert all(each.before != each.after for each in first.rewrites)


def test_peek_tells_its_breaks_at_the_users_lines():
    split = split_function()
    split(np.eye(2) * 5)
    peeked = inspector.peek(split)
    assert [site.location.file for site in peeked.breaks] == [__file__]
    assert [each.kind for each in peeked.findings] == ["fallback"]


def test_peek_shows_a_failed_graph_once():
    x, index = pt.dvector("x"), pt.lvector("index")
    pick = pytensor.function([x, index], x[index], mode=inspector.mode(backend="eager"))
    with pytest.raises(IndexError):
        pick(np.ones(2), [7])
    (compilation,) = inspector.peek(pick).compilations
    assert [node.mark for node in compilation.stages["rewritten"].nodes].count("failed") == 1


def test_jax_gets_advice_of_its_own():
    pytest.importorskip("jax")
    x = pt.dvector("x")
    with inspector.record() as rec:
        total = pytensor.function([x], x.sum(), mode="JAX")
        total(np.ones(2)), total(np.ones(3))
    (finding,) = rec.findings
    assert "JAX compiles for each shape" in finding.fix and "dynamic" not in finding.fix


@pytest.mark.slow
def test_the_output_belongs_to_no_module():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4))

    def fn(tokens):
        h = model(tokens)
        return h if h.max() > 0 else -h

    for _ in ("cold", "warm"):
        torch._dynamo.reset()
        with inspector.record() as rec:
            torch.compile(fn)(torch.ones(2, dtype=torch.long))
        nodes = (node for stage in rec.compilations[0].stages.values() for node in stage.nodes)
        assert {node.module for node in nodes if node.kind == "output"} == {""}


def test_the_diff_shows_only_the_settings_that_differ():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    with inspector.record() as rec:
        compiled(X)
        with torch.no_grad():
            compiled(X)
    before, after = (each.id for each in rec.compilations)
    shown = words(handler_of(rec).answer(["diff", after, before, ""])["body"])
    assert "grad mode: off" in shown and "autocast" not in shown


def test_a_list_that_is_cut_short_says_so():
    made = profiled(250)
    made.profiles += profiled(1).profiles * 22
    made.breaks += (Break(BreakKind.OTHER, "why", Location("f.py", n)) for n in range(503))
    graphs = [compilation(blocks(1), id=f"{n}/0") for n in range(1, 31)]
    made.compilations += [*graphs, *(compilation(id=f"40/{n}") for n in range(40))]
    made.calls.add(Call("f", Outcome.COMPILE, [], graphs))
    handler = RequestHandler(made)
    profile = words(handler.answer(["panel", None, "profile"]))
    assert "242 more lines" in profile and "… and 50 more lines" in profile
    assert "… and 3 more profiles" in profile
    assert "… and 3 more breaks" in words(handler.answer(["panel", None, "breaks"]))
    assert "… and 6 more graphs" in words(handler.answer(["call", 1])["body"])
    assert "… 4 earlier …" in words(handler.overview()["lanes"])


def test_a_small_share_is_not_called_none():
    handler = RequestHandler(profiled(40))
    assert "<1% of the call" in words(handler.answer(["line", "0/0", "model.py", 40])["details"])
    assert "· 0%" not in words(handler.answer(["panel", None, "profile"]))


def test_a_lines_time_says_that_it_leaves_out_what_the_line_calls():
    made = profiled(2)
    made.compilations[0].stages["aten"].nodes[2].stack = (("model.py", 1), ("model.py", 2))
    outer, inner = (RequestHandler(made).answer(["line", "0/0", "model.py", n]) for n in (1, 2))
    assert "without the lines that it calls" in words(outer["details"])
    assert "without" not in words(inner["details"])


def test_the_machines_limit_has_no_column_until_it_is_measured():
    made = profiled(1)
    made.profiles[0].kernels[0] = replace(made.profiles[0].kernels[0], of_limit=None)
    assert "limit" not in words(RequestHandler(made).answer(["panel", None, "profile"]))


def test_a_break_in_the_first_compile_is_not_headed_by_a_count_of_none():
    made = Journal(breaks=[Break(BreakKind.OTHER, "why")], compiling={"f": 0.0})
    assert "The first call is still running." in words(RequestHandler(made).overview()["summary"])


def test_lines_are_shaded_while_a_profiled_recording_is_open():
    compiled = torch.compile(lambda x: x.sin() + 1)
    with inspector.record(profile=True) as rec:
        for _ in range(8):
            compiled(X)
        page = ["text", rec.compilations[0].id, "source", __file__]
        line = rec.compilations[0].location.line
        assert str(line) in handler_of(rec).answer([*page, (line - 1) // 200])["heat"]
