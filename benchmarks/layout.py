"""How fast a GPT-2 training step is drawn, against plain `dot` on the whole graph.

Run as `python -m benchmarks.layout`. The times are the kernel's: from a finished recording to
the positions that the browser draws, with no layout cached.
"""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import graphviz
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import inspector
from inspector.model import Journal, Node, NodeKind, Stage
from inspector.views.graph import layout
from inspector.views.graph.outline import Outline, title
from inspector.views.graph.picture import picture
from inspector.views.requests import RequestHandler

PLAIN_CAP = 60


def training_step(layers: int, backend: str) -> inspector.Recording:
    torch.compiler.reset()
    torch.manual_seed(0)
    config = GPT2Config(n_layer=layers, n_embd=64, n_head=4, use_cache=False)
    gpt2 = GPT2LMHeadModel(config)
    # Left unset, it is warned about inside forward, and the warning breaks the graph.
    gpt2.loss_type = "ForCausalLM"
    model = torch.compile(gpt2, backend=backend)
    tokens = torch.randint(256, (2, 16))
    with inspector.record() as rec:
        model(input_ids=tokens, labels=tokens).loss.backward()
    return rec


def plain_dot(stage: Stage) -> float:
    """Seconds to lay out every node of the stage with dot's defaults, up to the cap."""
    graph = graphviz.Digraph(node_attr={"shape": "box"})
    for node in stage.nodes:
        graph.node(node.name, graphviz.escape(title(node)))
        graph.edges((name, node.name) for name in node.inputs)
    began = time.perf_counter()
    try:
        subprocess.run(
            ["dot", "-Tsvg"],
            input=graph.source.encode(),
            stdout=subprocess.DEVNULL,
            timeout=PLAIN_CAP,
            check=True,
        )
    except subprocess.TimeoutExpired:
        return PLAIN_CAP
    return time.perf_counter() - began


def slowest_group(stage: Stage) -> tuple[float, int, int]:
    """The longest time to open a group, the most boxes in one, and the number of groups."""
    outline = Outline(stage)
    slowest, most = 0.0, 0
    for group in outline.groups.values():
        layout._cache.clear()
        began = time.perf_counter()
        drawing = picture(outline, group)
        layout.lay_out(drawing.dot)
        slowest, most = max(slowest, time.perf_counter() - began), max(most, len(drawing.boxes))
    return slowest, most, len(outline.groups)


def flat_graph(size: int) -> Stage:
    nodes = [
        Node(f"n{i}", NodeKind.OP, "aten.add.Tensor", (f"n{i - 1}", f"n{i // 2}"), "f32[8]")
        for i in range(1, size)
    ]
    return Stage("flat", "", [Node("n0", NodeKind.INPUT), *nodes])


def first_picture(journal: Journal) -> float:
    began = time.perf_counter()
    handler = RequestHandler(journal)
    for request in handler.opening_requests(handler.overview()["default"]):
        handler.answer(request)
    return time.perf_counter() - began


def main() -> None:
    if shutil.which("dot") is None:
        raise SystemExit("This benchmark compares with dot, which is not on PATH.")
    rec = training_step(12, "aot_eager")
    first = first_picture(rec._journal)
    stages = max(rec.compilations, key=lambda each: len(each.stages["aten"].nodes)).stages
    plain = plain_dot(stages["aten"])
    bound = "over " if plain >= PLAIN_CAP else ""
    print(f"12-layer GPT-2 training step, aten graph of {len(stages['aten'].nodes):,} nodes")
    print(f"  plain dot: {bound}{plain:.1f} s")
    print(f"  first picture, parsing included: {first:.2f} s, {bound}{plain / first:.0f}x faster")
    for name, stage in stages.items():
        slowest, most, count = slowest_group(stage)
        ratio = f", {bound}{plain / slowest:.0f}x faster" if name == "aten" else ""
        print(
            f"  slowest of {count} groups in {name}: {slowest:.2f} s{ratio}; {most} boxes at most"
        )
    slowest, most, count = slowest_group(flat_graph(10_000))
    print(f"10,000 flat nodes: slowest of {count} groups {slowest:.2f} s; {most} boxes at most")
    rec = training_step(4, "inductor")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "step.html")
        began = time.perf_counter()
        rec.to_html(file)
        seconds = time.perf_counter() - began
        print(f"HTML file of a 4-layer step: {file.stat().st_size / 1e6:.2f} MB in {seconds:.1f} s")


if __name__ == "__main__":
    main()
