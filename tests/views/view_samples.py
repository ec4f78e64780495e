"""Recordings built from plain records, for the views' tests that need no compiler."""

import random

from inspector.model import (
    Break,
    BreakKind,
    Call,
    Cause,
    CauseKind,
    Compilation,
    Finding,
    Guard,
    Journal,
    Location,
    Node,
    NodeKind,
    Outcome,
    Profile,
    Stage,
    Timing,
)

HOSTILE = "</script><img src=x onerror=alert(1)>\"'\\N{}|<b>&amp;模型 مرحبا"


def op(name, *inputs, op="aten.sin.default", **fields):
    return Node(name, NodeKind.OP, op, inputs, **{"type": "f32[4]"} | fields)


def stage(ops, name="aten", inputs=("x",)):
    """Adds the inputs and the output, and gives each node one line of text."""
    nodes = [Node(each, NodeKind.INPUT, type="f32[4]", label=each) for each in inputs]
    nodes += [*ops, Node("output", NodeKind.OUTPUT, inputs=(ops[-1].name,))]
    for line, node in enumerate(nodes, 1):
        node.spans = ((line, line),)
    text = "\n".join(f"{node.name} = {node.op}({', '.join(node.inputs)})" for node in nodes)
    return Stage(name, text, nodes)


def tangle(size, seed=0):
    """A flat graph in which every node also reads a random earlier one."""
    pick = random.Random(seed)
    names = ["x", *(f"n{i}" for i in range(size))]
    return stage([op(names[i], names[i - 1], names[pick.randrange(i)]) for i in range(1, size + 1)])


def blocks(count):
    ops, last = [], "x"
    for i in range(count):
        weight = Node(f"w{i}", NodeKind.INPUT, label=f"self.h.{i}.fc.weight", mark="parameter")
        ops += [
            weight,
            op(f"mm{i}", last, weight.name, op="aten.mm.default", module=f"h.{i}.fc"),
            op(f"sin{i}", f"mm{i}", module=f"h.{i}"),
            op(f"add{i}", f"sin{i}", last, op="aten.add.Tensor", module=f"h.{i}"),
        ]
        last = f"add{i}"
    return stage(ops)


def compilation(*stages, id="0/0", function="f", guards=(), **fields):
    made = Compilation(id, function, **fields)

    def fill(detail):
        detail.stages.update({each.name: each for each in stages})
        detail.guards.extend(guards)

    made._add_step(fill)
    return made


def journal(*compilations):
    made = Journal(compilations=list(compilations))
    for each in compilations:
        outcome = Outcome.RECOMPILE if each.causes else Outcome.COMPILE
        made.calls.add(Call(each.function, outcome, list(each.causes), [each], rank=each.rank))
    return made


def profiled(count):
    """A profile with `count` lines and as many kernels, of which the quickest has most FLOPs."""
    places = [Location("model.py", n + 1, f"x = x.sin()  # {n}") for n in range(count)]
    names = [f"cpp_fused_add_mul_native_dropout_select_unsqueeze_{n}" for n in range(count)]
    graph = stage([op(name, "x", location=at) for name, at in zip(names, places, strict=True)])
    made = journal(compilation(graph, sources={"model.py": [at.code for at in places]}))
    kernels = [
        Timing(name, at, 1e-3 / at.line, None, 123_456, at.line, "0/0", "aten", 0.5, "compute")
        for name, at in zip(names, places, strict=True)
    ]
    lines = [Timing(str(at), at, 1e-3 / at.line, compilation="0/0") for at in places]
    made.profiles = [Profile("f", 0.01, kernels=kernels, lines=lines, compilations=["0/0"])]
    return made


def hostile():
    """Hostile text in every field that a user controls."""
    here = Location(HOSTILE, 1, HOSTILE)
    texts = dict.fromkeys(("type", "arguments", "schema", "note"), HOSTILE)
    graph = stage(
        [op("a", HOSTILE, op=HOSTILE + "\0\udc80", location=here, mark="failed", **texts)],
        inputs=(HOSTILE,),
    )
    common = {"function": HOSTILE, "location": here, "sources": {HOSTILE: [HOSTILE + "\n"]}}
    cause = Cause(CauseKind.VALUE, HOSTILE, "1", HOSTILE, here, HOSTILE)
    guards = [Guard(HOSTILE, HOSTILE, HOSTILE, here)]
    made = journal(
        compilation(graph, **common),
        compilation(graph, id="0/1", guards=guards, previous="0/0", causes=(cause,), **common),
    )
    made.add_break(Break(BreakKind.OTHER, HOSTILE, here, HOSTILE, skipped=HOSTILE))
    made.report(Finding(HOSTILE, HOSTILE, HOSTILE))
    made.note(HOSTILE)
    return made


def words(tree):
    """The text of an element tree, or of a list of them."""
    if isinstance(tree, str):
        return tree
    if len(tree) > 1 and isinstance(tree[1], dict):
        return "".join(map(words, tree[2:])) + ("" if tree[0] in ("code", "ins", "del") else " ")
    return " ".join(map(words, tree))
