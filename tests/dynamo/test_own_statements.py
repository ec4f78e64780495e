"""`Node.statements`, and what a selection lights inside a fused kernel."""

import re

import fusion_programs as programs
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from fusion_programs import kernels, record, record_triton, statements

import inspector
from inspector.model import Kernel, KernelKind, Node, NodeKind, Stage
from inspector.torch_trace.statements import Writing, annotate
from inspector.views.requests import RequestHandler

FUNCTIONS = ("sin", "tanh", "cos", "log", "erf", "exp")


def functions_in(lines):
    return set(re.findall(rf"\b({'|'.join(FUNCTIONS)})\(", " ".join(lines)))


def lit(rec, stage, *request):
    compilation = rec.compilations[0]
    answer = RequestHandler(rec._journal).answer([request[0], compilation.id, *request[1:]])
    lines = compilation.stages[stage].text.split("\n")
    spans = answer["marks"][stage]["spans"]
    return [line.strip() for first, last in spans for line in lines[first - 1 : last]]


@pytest.mark.parametrize("run", [record, record_triton], ids=["cpp", "triton"])
@pytest.mark.parametrize("dynamic", [None, True])
def test_each_op_has_its_own_statements_without_passes(run, dynamic):
    # Sizes that no vector divides give each C++ loop a tail.
    inputs = torch.ones(37, 21), torch.ones(19, 19)
    own = statements(run(programs.mixed, passes=False, dynamic=dynamic, inputs=inputs))
    assert {op: functions_in(own[op]) for op in FUNCTIONS} == {op: {op} for op in FUNCTIONS}
    assert not functions_in(line for op in own.keys() - FUNCTIONS for line in own[op])
    assert any("1.0" in line for line in own["add"])
    assert any("out_ptr" in line for line in own["sum"])


def test_equal_ops_in_loops_that_read_alike_are_told_apart():
    rec = record(lambda x, w: (x.sin().sum(0), w.sin().sum(0)))
    (kernel,) = kernels(rec)
    assert len(kernel.statements) == 4
    spans = sorted((min(lines), max(lines), name) for name, lines in kernel.statements.items())
    for (first, last, total), (start, end, sine) in zip(spans[::2], spans[1::2], strict=True):
        assert first < start < end < last
        assert rec.compilations[0].stages["inductor"].node(total).inputs == (sine,)


def test_loops_that_cannot_be_told_apart_fall_back_to_the_whole_kernel():
    (kernel,) = kernels(record(lambda x, w: (x.sin().sum(0), x[:20].sin().sum(0))))
    assert kernel.statements == {}


def test_a_value_that_two_nodes_compute_is_a_statement_of_both():
    own = statements(record(lambda x, w: (x.sum(1), x.mean(1))))
    accumulating = {line for line in own["sum"] if re.match(r"tmp_acc0\w* = ", line)}
    assert accumulating and accumulating < set(own["mean"])
    assert not any(" / " in line for line in own["sum"])


def test_launches_of_one_triton_kernel_have_their_own_nodes():
    rec = record_triton(lambda x, w: ((x @ w).sin() @ w).sin() @ w)
    first, second = (node for node in kernels(rec) if node.statements)
    assert first.op == second.op and first.statements["sin"] == second.statements["sin_1"]


def test_a_node_or_a_line_lights_its_statements_and_a_kernel_or_a_view_the_whole():
    rec = record(programs.mixed, passes=False)
    (kernel,) = kernels(rec)
    assert functions_in(lit(rec, "kernels", "node", "dynamo", "sin")) == {"sin"}
    line = programs.__file__, programs.mixed.__code__.co_firstlineno + 3
    assert functions_in(lit(rec, "kernels", "line", *line)) == {"cos", "log"}
    whole = lit(rec, "kernels", "node", "kernels", kernel.name)
    assert functions_in(whole) == set(FUNCTIONS)
    assert lit(rec, "kernels", "node", "aten", "permute") == whole


def test_a_hit_of_the_disk_cache_has_the_same_statements():
    found = []
    with programs.empty_graph_cache():
        for _ in range(2):
            torch._dynamo.reset()
            with inspector.record() as rec:
                torch.compile(lambda x: x.sin() + 1)(torch.ones(4))
            found.append((rec.compilations[0].disk_cache, statements(rec)))
    assert found == [("miss", found[0][1]), ("hit", found[0][1])] and found[0][1]


def test_a_kernel_with_any_doubt_has_no_statements():
    def owners(*drafts):
        text = "{\n    auto tmp0 = in_ptr0[x0];\n    auto tmp1 = tmp0.sin();\n}\nlaunch()"
        node = Node("k", NodeKind.OP, spans=((1, 4), (5, 5)), kernel=Kernel(KernelKind.POINTWISE))
        node.origins = (("inductor", "a"), ("inductor", "b"))
        writings = [Writing() for _ in drafts]
        for writing, names in zip(writings, drafts, strict=True):
            for line, name in zip(text.split("\n")[1:], names, strict=False):
                writing.add_line(line, name)
        annotate(Stage("kernels", text, [node]), {0: node}, [[w.draft() for w in writings]])
        return node.statements

    assert owners(["a", "b"], ["a", "b"]) == {"a": (2,), "b": (3,)}
    assert owners(["a"]) == owners(["a", ""]) == owners(["a", "a"], ["a", "b"]) == {}


@pytest.mark.parametrize(("mode", "stage"), [("CVM", "c"), ("NUMBA", "funcified")])
def test_a_scalar_op_lights_its_own_lines_inside_a_composite(mode, stage):
    x, y = pt.vector("x"), pt.vector("y")
    scaled = pt.exp(x) * y
    total = pt.tanh(x - 2) + scaled
    with inspector.record() as rec:
        pytensor.function([x, y], total, mode=mode)(np.ones(3), np.ones(3))
    compilation = rec.compilations[0]
    for name in ("exp", "tanh"):
        assert functions_in(lit(rec, stage, "node", "pytensor", name)) == {name}
    at = compilation.stages["pytensor"].node("exp").location
    assert functions_in(lit(rec, stage, "line", at.file, at.line)) == {"exp"}
    lines = compilation.stages[stage].text.split("\n")
    number = next(n for n, line in enumerate(lines, 1) if "tanh(" in line and "//" not in line)
    page = RequestHandler(rec._journal).answer(["text", compilation.id, stage, "", 0])
    clicked = page["owners"].get(str(number)) or (stage, page["targets"][str(number)])
    assert [node.op for node in compilation.related(*clicked)["pytensor"]] == ["Tanh"]


def test_numbas_composite_is_found_also_when_it_is_fused_with_a_sum():
    x = pt.vector("x")
    with inspector.record() as rec:
        pytensor.function([x], (pt.exp(x) * pt.tanh(x)).sum(), mode="NUMBA")(np.ones(3))
    assert functions_in(lit(rec, "funcified", "node", "rewritten", "exp")) == {"exp"}
