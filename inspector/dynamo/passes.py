"""Notes what each of inductor's passes changes, by reading the graph before and after it."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx.node import map_arg

from inspector.compat.torch import graphs
from inspector.compat.torch import passes as hooks
from inspector.model import Rewrite, RewriteKind
from inspector.model.rewrites import placements
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.passes import Pass


@dataclass(slots=True)
class _Seen:
    """A node as it was last read. FX makes new arguments whenever one of them changes."""

    node: Any
    prefix: str
    target: Any
    args: Any
    kwargs: Any
    #: All that it does, but for which nodes it reads.
    work: str
    inputs: tuple[str, ...]

    @classmethod
    def of(cls, node: Any, prefix: str) -> "_Seen":
        inputs: list[str] = []
        constants = map_arg((node.args, node.kwargs), lambda n: inputs.append(prefix + n.name))
        work = f"{node.op} {node.target} {constants}"
        return cls(node, prefix, node.target, node.args, node.kwargs, work, tuple(inputs))

    def holds_for(self, node: Any) -> bool:
        return node.args is self.args and node.kwargs is self.kwargs and node.target is self.target


class _Passes(threading.local):
    """The passes since the last stage, which lead to the next one that torch logs."""

    def __init__(self) -> None:
        self.done: list[Pass] = []
        self._module: Any = None
        self._seen: dict[str, _Seen] = {}
        #: What is running, outermost first, each with how many passes were done when it began.
        self._open: list[tuple[Rewrite, int]] = []
        self._calls: dict[str, Any] = {}

    def begin_phase(self, name: str, module: Any) -> None:
        if self._open:
            self.begin(name, is_pattern=False)
        elif hub.wants_passes():
            self._module = module
            seen = self._read()
            if name == hooks.JOINT and any(each.startswith("tangents") for each in seen):
                self._seen = seen
                self._begin_joint()
            elif self._seen:
                self._note(Rewrite("unseen", kind=RewriteKind.UNSEEN))
            self._seen = seen
            self._open.append((Rewrite(name, kind=RewriteKind.PASS), -1))

    def begin(self, name: str, is_pattern: bool) -> None:
        if not self._open:
            return
        around = self._open[-1][0]
        if around.kind == RewriteKind.PATTERN:
            # A pattern traces its replacement, and runs passes over that.
            self._open.append((around, -1))
            return
        self._note(around)
        if name == hooks.UNNAMED and len(self._open) > 1:
            self._open.append((around, -1))
            return
        step = Rewrite(name, kind=RewriteKind.PASS)
        if is_pattern:
            step = Rewrite(name or around.name, kind=RewriteKind.PATTERN, within=around.name)
        self._open.append((step, -1 if is_pattern else len(self.done)))

    def end(self, result: Any = None) -> None:
        if not self._open:
            return
        step, done = self._open.pop()
        if self._open and self._open[-1][0] is step:
            return
        try:
            result = result[0] if isinstance(result, tuple) and result else result
            if not self._open and isinstance(result, torch.fx.GraphModule):
                self._module = result
            self._note(step)
            self.done += [Pass(step)] * (done == len(self.done))
        finally:
            if not self._open:
                self._module = None

    def hand_over(self, artifacts: Artifacts, stage: str) -> None:
        """Torch has logged this stage."""
        if self._open:
            return  # A pass is compiling a graph of its own, to time it.
        if self.done and stage != "dynamo":
            # Of a backward graph that is compiled late, only the kernels come here.
            artifacts.passes.setdefault(stage.replace("kernels", "inductor"), []).extend(self.done)
        self.done, self._seen, self._calls = [], {}, artifacts.facts.get("dynamo", {})

    def _begin_joint(self) -> None:
        """No stage holds the joint graph, so its passes start from a copy of it."""
        # Those of a nested region come first, and are passes over another graph.
        kinds = [each.step.kind for each in self.done]
        del self.done[(*kinds, RewriteKind.AUTOGRAD).index(RewriteKind.AUTOGRAD) :]
        nodes = {name: each.node for name, each in self._seen.items()}
        step = Rewrite("autograd", kind=RewriteKind.AUTOGRAD)
        gradients = frozenset(name for name, node in nodes.items() if hooks.is_gradient(node))
        origins = graphs.origins(self._calls, nodes)
        self.done.append(Pass(step, list(nodes), _printed(self._seen), origins, gradients))

    def _read(self) -> dict[str, _Seen]:
        seen = {}
        for prefix, node in _nodes(self._module, ""):
            known = self._seen.get(name := prefix + node.name)
            seen[name] = known if known and known.holds_for(node) else _Seen.of(node, prefix)
        return seen

    def _note(self, step: Rewrite) -> None:
        before, after = self._seen, self._read()
        self._seen = after
        added, rewired = {}, {}
        for name, new in after.items():
            if (old := before.get(name)) is new:
                continue
            if old is None or old.work != new.work:
                added[name] = new
            elif old.inputs != new.inputs:
                rewired[name] = new.inputs
        if added or rewired or list(before) != list(after):
            removed = tuple(name for name in before if name not in after)
            step = replace(step, removed=removed, rewired=rewired, placed=placements(before, after))
            self.done.append(Pass(step, list(added), _printed(added)))


def _nodes(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """In a stage's order: inputs first, and an inner graph before the node that names it."""
    entered = set()
    for node in sorted(module.graph.nodes, key=lambda node: node.op != "placeholder"):
        if node.op == "get_attr" and node.target not in entered:
            entered.add(node.target)
            if isinstance(inner := getattr(module, node.target, None), torch.fx.GraphModule):
                yield from _nodes(inner, f"{prefix}{node.target}.")
        yield prefix, node


def _printed(nodes: dict[str, _Seen]) -> dict[str, str]:
    """Has FX print copies of these nodes, so that they read as they do in a stage."""
    copies: dict[str, torch.fx.Graph] = defaultdict(torch.fx.Graph)
    known: dict[Any, Any] = {}
    for each in nodes.values():
        graph = copies[each.prefix]
        for read in each.node.all_input_nodes:
            if read not in known:
                known[read] = graph.placeholder(read.name)
        known[each.node] = graph.node_copy(each.node, known.__getitem__)
    return {prefix: graph.python_code("self", verbose=True).src for prefix, graph in copies.items()}


passes = _Passes()
_patches = Patches()
_watchers: list[None] = []


@contextmanager
def watching() -> Iterator[None]:
    """Recordings may overlap, and share one set of hooks."""
    _watchers.append(None)
    try:
        if len(_watchers) == 1:
            with hub.contained(hooks.FEATURE):
                hooks.install(_patches, passes)
        yield
    finally:
        _watchers.pop()
        if not _watchers:
            _patches.close()
