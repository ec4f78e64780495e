"""The texts that torch emits during one compile, and the linked stages that they make."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from inspector.model import Location, Node, NodeKind, Stage
from inspector.model.compilation import Detail
from inspector.observe import hub, sources
from inspector.observe.privacy import digest, redact, withheld_strings
from inspector.observe.values import error_text
from inspector.torch_trace import graph_links, kernel_links
from inspector.torch_trace.parsers.graphs import op_name, parse_graph
from inspector.torch_trace.parsers.guard_wording import readable_guards
from inspector.torch_trace.parsers.guards import parse_tree
from inspector.torch_trace.parsers.kernels import Wrapper, parse_kernels
from inspector.torch_trace.parsers.names import module_path, user_name
from inspector.torch_trace.parsers.stacks import frames

_STAGES = {
    "dynamo_output_graph": "dynamo",
    "aot_inference_graph": "aten",
    "aot_forward_graph": "aten",
    "aot_backward_graph": "backward",
    "inductor_post_grad_graph": "inductor",
    "after_post_grad_graph": "inductor",
    "inductor_output_code": "kernels",
}
_GUARDS = "dynamo_cpp_guards_str"
_CACHE = re.compile(r"(fx_graph|aotautograd)_cache_(hit|miss|bypass)")
_UNLINKED = "Its links to other stages could not be worked out"
_MATCHED = "Links to earlier stages were matched from the printed text."


@dataclass(frozen=True, slots=True)
class NodeFacts:
    """What a live FX node knows and its printed line does not."""

    stack_trace: str = ""
    #: The dynamo source of the innermost module, or of an input.
    source: str = ""
    #: The node that it was made from: of `dynamo` for `aten`, of `aten` for `backward`.
    origin: str = ""
    is_parameter: bool = False
    #: Autograd's number, which a forward node shares with the nodes of its gradient.
    sequence: int | None = None


@dataclass(eq=False)
class Artifacts:
    """Plain data about one compile. Parsing waits for `build`, to keep compiles cheap."""

    texts: dict[str, str] = field(default_factory=dict)
    guard_tree: str = ""
    disk_cache: str = ""
    #: The source of each symbolic size or number.
    symbols: dict[str, str] = field(default_factory=dict)
    #: By stage, then node. Only a live compile has these.
    facts: dict[str, dict[str, NodeFacts]] = field(default_factory=dict)
    #: By kernel stage, then buffer: the nodes that inductor's scheduler fused to fill it.
    buffer_origins: dict[str, dict[str, tuple[str, ...]]] = field(default_factory=dict)
    #: The user's names for sources that do not show them, such as `L['args'][0]`.
    aliases: dict[str, str] = field(default_factory=dict)
    #: The file and line that first read each source.
    reads: dict[str, tuple[str, int]] = field(default_factory=dict)
    sources: dict[str, list[str]] = field(default_factory=dict)
    cells: dict[str, int | None] = field(default_factory=dict)
    #: A log may be damaged, so there a text that does not parse is no fault of ours.
    from_log: bool = False
    #: Set by `build`: the shorter name of each input that was named after a long key.
    input_names: dict[str, str] = field(default_factory=dict)

    def stage_of(self, name: str, payload: str, late: bool = False) -> str | None:
        """The stage that an artifact is the text of. `late` says that the compile has ended."""
        stage = _STAGES.get(name)
        if stage == "kernels":
            is_backward = bool(re.match(r"\s*# AOT ID: \['\d+_backward", payload))
        else:
            is_backward = stage == "inductor" and (late or {stage, "backward"} <= self.texts.keys())
        return f"backward_{stage}" if is_backward else stage

    @staticmethod
    def takes(name: str) -> bool:
        """Whether `take` has a use for artifacts of this name."""
        return name in _STAGES or name == _GUARDS or bool(_CACHE.fullmatch(name))

    def take(self, name: str, payload: str, late: bool = False) -> str | None:
        """Keeps an artifact that goes by torch's `name`, and returns its stage if it has one."""
        stage = self.stage_of(name, payload, late) if payload else None
        if stage is not None:
            if stage == "dynamo":
                self.texts.clear()  # Dynamo started over.
            self.texts[stage] = payload
        elif name == _GUARDS:
            self.guard_tree = payload
        elif (cache := _CACHE.fullmatch(name)) and not late:
            # Inductor's verdict counts for more than AOTAutograd's, and the forward's comes first.
            is_forward = cache[1] == "fx_graph" and "backward_kernels" not in self.texts
            self.disk_cache = cache[2] if is_forward or not self.disk_cache else self.disk_cache
        return stage

    def named_symbols(self) -> dict[str, str]:
        """What each symbol in the graph stands for. One that became a constant is left out."""
        graph = self.texts.get("dynamo", "")
        used = dict.fromkeys(re.findall(r"\b[a-z]{1,2}\d+\b", graph))
        named = {s: user_name(of, self.aliases) for s, of in self.symbols.items() if s in used}
        return named | self._unbacked(graph) if any(s[0] == "u" for s in used) else named

    def _unbacked(self, graph: str) -> dict[str, str]:
        """Torch logs no source for these, so each is found where the graph first has it."""
        inputs, named = _by_input_name(self.guard_tree), dict[str, str]()
        for variable, sizes in re.findall(r'(\w+): "\w+\[([^\]]*)\]', graph):
            source = inputs.get(variable.lower())
            for dim, size in enumerate(sizes.split(", ")):
                if re.fullmatch(r"u\d+", size):
                    name = user_name(source, self.aliases) if source else variable
                    how = "unbacked" if source else "unbacked, from data"
                    named.setdefault(size, f"{name}.shape[{dim}] ({how})")
        return named

    def keep_sources(self, files: set[str]) -> None:
        """Reads files of this process now, while they are as they ran."""
        files = files - self.sources.keys()
        self.sources.update(sources.read(files))
        self.cells.update({file: sources.cell_number(file) for file in files})

    def locate(self, file: str, line: int, code: str = "") -> Location:
        lines = self.sources.get(file, [])
        text = lines[line - 1].strip() if 0 < line <= len(lines) else code
        return Location(file, line, text, self.cells.get(file))

    def build(self, detail: Detail) -> None:
        """A fault costs only the stage, the links or the guards that it is in."""
        detail.stages.update(_Builder(self).stages)
        with self.noting(detail.notes.append, "The guards could not be read"):
            guards = parse_tree(self.guard_tree)
            detail.guards += readable_guards(guards, self.aliases, self.read_at)

    @contextmanager
    def noting(self, note: Callable[[str], object], consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if hub.strict and not self.from_log:
                raise
            note(f"{consequence}: {error_text(error, lines=1)}")

    def read_at(self, source: str, cited: Location | None) -> Location | None:
        """Where a source was read. A guard's comment cites only the end of a file's path."""
        if source in self.reads:
            return self.locate(*self.reads[source])
        if cited is None:
            return None
        whole = [file for file in self.sources if file.endswith(cited.file)]
        return self.locate(whole[0], cited.line, cited.code) if whole else cited


class _Builder:
    def __init__(self, artifacts: Artifacts) -> None:
        self.artifacts = artifacts
        texts = dict(artifacts.texts)
        names = artifacts.input_names = _shorter_names(
            texts.get("dynamo", ""), artifacts.guard_tree
        )
        self.stages: dict[str, Stage] = {}
        wrappers = []
        for name, text in texts.items():
            text = _without_long_values(text)
            if names:
                text = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)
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
                self._describe_dynamo(self.stages["dynamo"])
        for name, (earlier, origins) in links.items():
            with self._noting(_UNLINKED, name):
                self._inherit(self.stages[name], self.stages[earlier], origins)
        for wrapper in wrappers:
            graph = self.stages.get(wrapper.stage.name.replace("kernels", "inductor"))
            if graph and graph.nodes:
                with self._noting(_UNLINKED, wrapper.stage.name):
                    self._link_kernels(wrapper, graph)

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
                first, dynamo, lambda: graph_links.align_forward(first, dynamo, paired)
            )
            for node in graph_links.operations(first):
                # The copy that closes a mutation comes of no call, but of the value it stores.
                closes = node.op == "aten.copy_.default" and len(node.inputs) == 2
                if closes and node.inputs[1] in origins:
                    origins[node.name] = origins[node.inputs[1]]
            links[first.name] = "dynamo", origins | paired
        if {"aten", "backward"} <= stages.keys():
            aten, backward = stages["aten"], stages["backward"]
            cited = {node.name: node.location for node in aten.nodes}
            origins = self._origins(
                backward, aten, lambda: graph_links.align_backward(backward, aten, cited)
            )
            saved = {n.name: n.name for n in graph_links.inputs(backward) if n.name in cited}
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
            # A node that sums gradients has a leftover sequence number, but the right line.
            cited = {node.name: node.location for node in (*earlier.nodes, *stage.nodes)}
            known = {name: of for name, of in known.items() if cited.get(name) == cited[of]}
        if not facts:
            stage.note = _MATCHED
        if all(op.name in known for op in graph_links.operations(stage) if op.location):
            return known
        return match() | known

    def _describe_dynamo(self, stage: Stage) -> None:
        facts, aliases = self.artifacts.facts.get("dynamo", {}), self.artifacts.aliases
        guarded = _by_input_name(self.artifacts.guard_tree)
        for name, short in self.artifacts.input_names.items():
            facts = {**facts, short: facts.get(name, NodeFacts(source=guarded.get(name, "")))}
        for node in stage.nodes:
            known = facts.get(node.name, NodeFacts())
            node.stack = tuple(frames(known.stack_trace))
            if frame := sources.users_frame(node.stack):
                node.location = self.artifacts.locate(*frame)
            elif cited := node.location:
                node.location = self.artifacts.locate(cited.file, cited.line, cited.code)
            if node.kind == NodeKind.INPUT and "." not in node.name:
                source = known.source or guarded.get(node.name, "")
                node.label = user_name(source, aliases) or _demangle(node.name)
                if known.is_parameter or re.search(r"_(parameters|buffers)_", node.name):
                    node.mark = "parameter"
            elif known.source:
                node.module = module_path(known.source, aliases)

    def _inherit(self, stage: Stage, earlier: Stage, origins: Mapping[str, str]) -> None:
        """Links each node to its origin, which knows today's line and the module."""
        by_name = {node.name: node for node in earlier.nodes}
        current = {node.location.code: node for node in earlier.nodes if node.location}
        renumbered: dict[str, str] = {}
        for node in stage.nodes:
            cited = node.location
            origin = by_name.get(origins.get(node.name, ""))
            if node.kind == NodeKind.OUTPUT and stage.name != "backward":
                origin = origin or by_name.get(node.name)
            if origin is None and cited and "." in node.name:
                origin = current.get(cited.code)
            node.location = origin.location if origin else None
            if origin is not None:
                node.origins = ((earlier.name, origin.name),)
                node.module = node.module or origin.module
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
        observed = self.artifacts.buffer_origins.get(stage.name)
        if observed:
            members = kernel_links.members_from_scheduler(wrapper, observed)
        else:
            members, stage.note = kernel_links.members_from_text(wrapper, graph), _MATCHED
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
                node.location = next((n.location for n in made_from[::-1] if n.location), None)


def _without_long_values(text: str) -> str:
    """Only an operation's arguments can be the user's. Other long strings are torch's own."""
    lines = text.split("\n")
    is_module = "async_compile" in text
    for index, line in enumerate(lines):
        is_torchs = "_assert_scalar" in line or (is_module and "torch.ops." not in line)
        if "'" in line and not (is_torchs or line.lstrip().startswith("#")):
            lines[index] = redact(line)
    return "\n".join(lines)


def _shorter_names(graph: str, guard_tree: str) -> dict[str, str]:
    """Dynamo names an input after its source, which spells out each key that leads to it."""
    names = {}
    for key in withheld_strings(" ".join(_by_input_name(guard_tree).values())):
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


def _by_input_name(guard_tree: str) -> dict[str, str]:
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
