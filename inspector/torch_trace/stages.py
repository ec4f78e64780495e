"""Parses the texts of one compile into stages, and links them."""

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from inspector.model import Location, Node, NodeKind, Stage
from inspector.model.graph import layer_name
from inspector.observe import sources
from inspector.observe.privacy import (
    conceal,
    digest,
    environment_read_once,
    redact_code,
    withheld_strings,
)
from inspector.torch_trace import (
    buckets,
    fusions,
    graph_links,
    handlers,
    kernel_links,
    statements,
    triton_builds,
    tuning,
)
from inspector.torch_trace.graph_links import NodeFacts
from inspector.torch_trace.parsers.graphs import op_name, parse_graph
from inspector.torch_trace.parsers.names import module_path, user_name
from inspector.torch_trace.parsers.stacks import frames
from inspector.torch_trace.wrappers import parse_kernels
from inspector.torch_trace.wrappers.launches import Wrapper

if TYPE_CHECKING:
    from inspector.torch_trace.artifacts import Artifacts

_UNLINKED = "Its links to other stages could not be determined"
_MATCHED = "Links to earlier stages were matched from the printed text."


def build(artifacts: "Artifacts") -> dict[str, Stage]:
    graph = artifacts.texts.get("dynamo", "")
    with environment_read_once():
        read = " ".join([artifacts.guard_tree, *artifacts.symbols.values()])
        names = artifacts.input_names = _shorter_names(graph, read)
        stages = _Builder(artifacts, names).stages
    if artifacts.buckets and "dynamo" in stages:
        whole = buckets.Whole(stages["dynamo"])
        parts = [_Builder(each, names, whole).stages for each in artifacts.buckets]
        stages |= whole.joined(parts)
    tuning.annotate(stages, artifacts.tunings)
    if artifacts.first_stage != "dynamo" and "dynamo" in stages:
        _rename_first(stages, artifacts.first_stage)
    return stages


def _rename_first(stages: dict[str, Stage], name: str) -> None:
    stages[name] = stages.pop("dynamo")
    stages[name].name = name
    for node in (node for stage in stages.values() for node in stage.nodes):
        node.origins = tuple((name if at == "dynamo" else at, each) for at, each in node.origins)


class _Builder:
    def __init__(
        self, artifacts: "Artifacts", names: dict[str, str], whole: buckets.Whole | None = None
    ) -> None:
        """`whole` is given if the artifacts are those of one of DDP's buckets."""
        self.artifacts = artifacts
        texts = dict(artifacts.texts)
        self.stages: dict[str, Stage] = {}
        wrappers = []
        for name, text in texts.items():
            text = readable(text, names)
            self.stages[name] = Stage(name, text, [])
            with self._noting("This text could not be read as nodes", name):
                if name.endswith("kernels"):
                    wrappers.append(parse_kernels(name, text))
                    self.stages[name] = wrappers[-1].stage
                else:
                    self.stages[name] = parse_graph(name, text)
        links = {}
        with self._noting(_UNLINKED, *self.stages):
            links = self._find_links()
        if "dynamo" in self.stages:
            with self._noting("Its nodes could not be traced to their lines", "dynamo"):
                (whole.describe if whole else self._describe_dynamo)(self.stages["dynamo"])
        for name, (earlier, origins) in links.items():
            with self._noting(_UNLINKED, name):
                self._inherit(self.stages[name], self.stages[earlier], origins)
        for name in artifacts.builds.keys() & self.stages.keys():
            with self._noting("What Triton built could not be read", name):
                triton_builds.annotate(self.stages[name], artifacts.builds[name])
        for wrapper in wrappers:
            graph = self.stages.get(wrapper.stage.name.replace("kernels", "inductor"))
            if graph and graph.nodes:
                with self._noting(_UNLINKED, wrapper.stage.name):
                    self._link_kernels(wrapper, graph)
                with self._noting("What is fused in its kernels is not known", wrapper.stage.name):
                    self._open_kernels(wrapper, graph)

    def _noting(self, consequence: str, *stages: str) -> AbstractContextManager[None]:
        def note(text: str) -> None:
            for name in stages:
                self.stages[name].note = f"{self.stages[name].note} {text}".strip()

        return self.artifacts.noting(note, consequence)

    def _find_links(self) -> dict[str, tuple[str, dict[str, str]]]:
        """Runs before any location is replaced, since the matching compares what the texts cite."""
        stages, links = {name: each for name, each in self.stages.items() if each.nodes}, {}
        # An entry from before the recording has kept inductor's graph, but not ATen's.
        first = next((stages[name] for name in ("aten", "inductor") if name in stages), None)
        if first and (dynamo := stages.get("dynamo")):
            paired = _pair_inputs(first, dynamo)
            origins = self._origins(
                first,
                dynamo,
                lambda: graph_links.align_forward(first, dynamo, paired, stages.get("backward")),
            )
            for node in graph_links.operations(first):
                # The copy that closes a mutation comes of no call, but of the value it stores.
                closes = node.op == "aten.copy_.default" and len(node.inputs) == 2
                if closes and node.inputs[1] in origins:
                    origins[node.name] = origins[node.inputs[1]]
            links[first.name] = "dynamo", graph_links.replacements(first, dynamo, origins | paired)
        if {"aten", "backward"} <= stages.keys():
            aten, backward = stages["aten"], stages["backward"]
            origins = self._origins(
                backward, aten, lambda: graph_links.align_backward(backward, aten)
            )
            if self.artifacts.facts.get("backward"):
                origins = graph_links.from_operands(graph_links.operations(backward), origins)
            forward = {node.name for node in aten.nodes}
            saved = {n.name: n.name for n in graph_links.inputs(backward) if n.name in forward}
            links["backward"] = "aten", origins | saved
        for after, before in (("inductor", "aten"), ("backward_inductor", "backward")):
            if {after, before} <= stages.keys():
                links[after] = before, graph_links.align_passes(stages[after], stages[before])
        return links

    def _origins(
        self, stage: Stage, earlier: Stage, match: Callable[[], dict[str, str]]
    ) -> dict[str, str]:
        # What came of a higher-order operation belongs to some node of its inner graph.
        names = {node.name for node in earlier.nodes if not node.op.startswith("higher_order.")}
        facts = self.artifacts.facts.get(stage.name, {})
        known = {name: each.origin for name, each in facts.items() if each.origin in names}
        known.pop("output", None)
        if stage.name == "backward":
            # A sequence number may be left over from another node, but a cited line is right.
            ours, theirs = ({n.name: n.location for n in each.nodes} for each in (stage, earlier))
            known = {name: of for name, of in known.items() if ours.get(name) in (theirs[of], None)}
        if not facts:
            stage.note = _MATCHED
        if known and all(op.name in known for op in graph_links.operations(stage) if op.location):
            return known
        return match() | known

    def _describe_dynamo(self, stage: Stage) -> None:
        facts, aliases = self.artifacts.facts.get("dynamo", {}), self.artifacts.aliases
        guarded = by_input_name(self.artifacts.guard_tree)
        for name, short in self.artifacts.input_names.items():
            facts = {**facts, short: facts.get(name, NodeFacts(source=guarded.get(name, "")))}
        for node in stage.nodes:
            known = facts.get(node.name, NodeFacts())
            node.stack, node.classes = tuple(frames(known.stack_trace)), known.classes
            if frame := handlers.asking_frame(known.stack_trace):
                node.location = self.artifacts.locate(*frame)
            elif cited := node.location:
                node.location = self.artifacts.locate(cited.file, cited.line, cited.code)
            if node.kind == NodeKind.INPUT and "." not in node.name:
                source = known.source or guarded.get(node.name, "")
                node.label = conceal(user_name(source, aliases)) or _demangle(node.name)
                if known.is_parameter or re.search(r"_(parameters|buffers)_", node.name):
                    node.mark = "parameter"
            elif known.source and node.kind != NodeKind.OUTPUT:
                node.module = conceal(module_path(known.source, aliases))
                if node.module and known.classes and frame and not sources.is_users(frame[0]):
                    node.layer = layer_name(node.module, known.classes[-1])

    def _inherit(self, stage: Stage, earlier: Stage, origins: Mapping[str, str]) -> None:
        """Links each node to its origin, which knows today's line and the module."""
        by_name = {node.name: node for node in earlier.nodes}
        current = {node.location.code: node for node in earlier.nodes if node.location}
        calls = self.stages["dynamo"].nodes if "dynamo" in self.stages else []
        traced = {n.location.code: n for n in calls if n.location and n.kind == NodeKind.OP}
        renumbered: dict[str, str] = {}
        for node in stage.nodes:
            cited = node.location
            origin = by_name.get(origins.get(node.name, ""))
            if node.kind == NodeKind.OUTPUT and stage.name != "backward":
                origin = origin or by_name.get(node.name)
            if origin is None and cited and "." in node.name:
                origin = current.get(cited.code)
            at = earlier.name
            if origin is None and cited and stage.name == "backward":
                # No forward node is on the lines of a custom `backward`, or of a dropped call.
                at, origin = "dynamo", traced.get(cited.code)
            node.location = origin.location if origin else None
            if origin is not None:
                node.origins, node.layer = ((at, origin.name),), origin.layer
                node.module = node.module or origin.module * (node.kind != NodeKind.OUTPUT)
                if node.kind == NodeKind.INPUT:
                    node.label, node.mark = origin.label, origin.mark
                if cited and node.location and self.artifacts.disk_cache == "hit":
                    renumbered.setdefault(f"{cited.file}:{cited.line}", _cite(node.location))
        if renumbered:
            stage.text = re.sub(
                r"File: (.+?:\d+) in .*", lambda m: renumbered.get(m[1], m[0]), stage.text
            )

    def _link_kernels(self, wrapper: Wrapper, graph: Stage) -> None:
        stage = wrapper.stage
        observed = self.artifacts.schedules.get(stage.name, [])
        members = kernel_links.members(wrapper, graph, observed)
        stage.note = "" if observed else _MATCHED
        order = {node.name: (index, node) for index, node in enumerate(graph.nodes)}
        for node in stage.nodes:
            wanted = members.get(node.name, ()) if node.kind == NodeKind.OP else [node.name]
            made_from = [
                order[each][1] for each in sorted(order.keys() & wanted, key=order.__getitem__)
            ]
            if node.kind == NodeKind.OP:
                made_from = [each for each in made_from if each.kind == NodeKind.OP]
                ops = [op_name(each.op) for each in made_from]
                node.fused = tuple(op for op in ops if op not in kernel_links.VIEWS) or tuple(ops)
                node.module = _common_module(made_from)
            node.origins = tuple((graph.name, each.name) for each in made_from)
            if made_from:
                made_from.sort(key=lambda each: each.op != "aten.copy_.default")
                last = made_from[-1]
                node.type, node.label, node.mark = last.type, last.label, last.mark
                placed = next((each for each in made_from[::-1] if each.location), last)
                node.location, node.layer = placed.location, placed.layer

    def _open_kernels(self, wrapper: Wrapper, graph: Stage) -> None:
        schedule = self.artifacts.schedules.get(wrapper.stage.name, [])
        places = kernel_links.placed(wrapper.launches, schedule)
        launches = {step: wrapper.launches[at].node for step, at in places.items()}
        statements.annotate(wrapper.stage, launches, [step.drafts for step in schedule])
        if decided := self.artifacts.fusions.get(wrapper.stage.name):
            fusions.annotate(launches, graph, decided)


def readable(text: str, names: Mapping[str, str]) -> str:
    """Without the user's data. `names` are the shorter names of the inputs."""
    text = _without_long_values(text)
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text) if names else text


def _without_long_values(text: str) -> str:
    """Only an operation's arguments can be the user's. Other long strings are torch's own."""
    lines = text.split("\n")
    is_module = "async_compile" in text or "cpp_wrapper_src" in text
    for index, line in enumerate(lines):
        is_torchs = "_assert_scalar" in line or (is_module and "torch.ops." not in line)
        if "'" in line and not (is_torchs or line.lstrip().startswith("#")):
            lines[index] = redact_code(line)
    return "\n".join(lines)


def _shorter_names(graph: str, sources: str) -> dict[str, str]:
    """Dynamo names an input after its source, which spells out each key that leads to it."""
    names = {}
    for key in withheld_strings(" ".join(re.findall(r"(?<=\[)b?['\"].*", sources))):
        spelt = re.sub(r"[^a-zA-Z0-9]+", "_", key).strip("_")
        for before, found, after in re.findall(rf"\b(\w*?)({spelt})(\w*)", graph, re.IGNORECASE):
            name = before + found + after
            names[name] = f"{before}key_{digest(name)[:8]}_" if spelt else name
    return names


def _cite(location: Location) -> str:
    return f"File: {location.file}:{location.line}, code: {location.code}"


def _pair_inputs(aten: Stage, dynamo: Stage) -> dict[str, str]:
    ours, theirs = graph_links.inputs(aten), graph_links.inputs(dynamo)
    if len(ours) != len(theirs):
        return {}  # Subclasses or aliasing inputs were unpacked, so positions say nothing.
    return {a.name: b.name for a, b in zip(ours, theirs, strict=True)}


def _common_module(nodes: list[Node]) -> str:
    paths = [node.module.split(".") for node in nodes]
    shared = []
    for parts in zip(*paths, strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return ".".join(shared)


def by_input_name(guard_tree: str) -> dict[str, str]:
    """The guarded tensors' sources, by the name that dynamo makes of each for a graph's input."""
    named: dict[str, str] = {}
    for source in set(re.findall(r"check_tensor\((.*?), \w+, DispatchKeySet", guard_tree)):
        name = re.sub(r"[^a-zA-Z0-9]+", "_", source).lower()
        named[name] = "" if name in named else source
    return named


def _demangle(name: str) -> str:
    """`l_self_modules_proj_parameters_weight_` as `self.proj.weight`."""
    mangled = re.fullmatch(r"[lLgG]_(.+?)_?", name)
    return re.sub(r"_(?:modules|parameters|buffers)_", ".", mangled[1]) if mangled else name
