"""The texts that torch emits during one compile, and the linked stages that they make."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial

from inspector.model import Location
from inspector.model.compilation import Detail
from inspector.observe import hub, sources
from inspector.observe.cells import cell_number
from inspector.observe.values import error_text
from inspector.torch_trace import stages
from inspector.torch_trace.fusions import Fusions
from inspector.torch_trace.graph_links import NodeFacts
from inspector.torch_trace.kernel_links import Step
from inspector.torch_trace.parsers.guard_wording import readable_guards
from inspector.torch_trace.parsers.guards import parse_tree
from inspector.torch_trace.parsers.names import user_name
from inspector.torch_trace.passes import Pass, rewrites
from inspector.torch_trace.triton_builds import Seen
from inspector.torch_trace.tuning import Tuning

_STAGES = {
    "dynamo_output_graph": "dynamo",
    "aot_inference_graph": "aten",
    "aot_forward_graph": "aten",
    "aot_backward_graph": "backward",
    "inductor_post_grad_graph": "inductor",
    "after_post_grad_graph": "inductor",
    "inductor_output_code": "kernels",
}
# AOTInductor writes its wrapper and its kernels as two files, in this order.
_AOT_CODE = ("inductor_aot_wrapper_code", "inductor_aot_kernel_code")
_GUARDS = "dynamo_cpp_guards_str"
_CACHE = re.compile(r"(fx_graph|aotautograd)_cache_(hit|miss|bypass)")
_BUCKET = "optimize_ddp_split_child"


@dataclass(eq=False)
class Artifacts:
    """Plain data about one compile. Parsing waits for `build`, to keep compiles cheap."""

    texts: dict[str, str] = field(default_factory=dict)
    guard_tree: str = ""
    disk_cache: str = ""
    #: The source of each symbolic size or number.
    symbols: dict[str, str] = field(default_factory=dict)
    #: By stage, then node. Only a live compile has these, or one whose links it kept.
    facts: dict[str, dict[str, NodeFacts]] = field(default_factory=dict)
    #: By kernel stage, from the same sources.
    schedules: dict[str, list[Step]] = field(default_factory=dict)
    #: By kernel stage. Only a live compile that was asked for its passes has these.
    fusions: dict[str, Fusions] = field(default_factory=dict)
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
    #: Under DDP, the parts of the graph that are compiled one by one.
    buckets: list["Artifacts"] = field(default_factory=list)
    #: By the stage that they lead to. Only a live compile that was asked for them has these.
    passes: dict[str, list[Pass]] = field(default_factory=dict)
    tunings: list[Tuning] = field(default_factory=list)
    #: By kernel stage, then by Triton kernel. Only a live process has these builds.
    builds: dict[str, dict[str, list[Seen]]] = field(default_factory=dict)
    #: What the first graph is called. It is kept as `dynamo`, whatever traced it.
    first_stage: str = "dynamo"

    @property
    def parts(self) -> list["Artifacts"]:
        return [self, *self.buckets]

    def stage_of(self, name: str, payload: str, late: bool = False) -> str | None:
        """The stage that an artifact is the text of. `late` says that the compile has ended."""
        stage = _STAGES.get(name)
        if stage == "kernels" and (header := re.match(r"\s*# AOT ID: \['\d+_(\w+)", payload)):
            is_backward = header[1] == "backward"
        elif stage == "kernels":
            is_backward = late or stage in self.texts  # A C++ wrapper has no header.
        else:
            is_backward = stage == "inductor" and (late or {stage, "backward"} <= self.texts.keys())
        return f"backward_{stage}" if is_backward else stage

    @staticmethod
    def takes(name: str) -> bool:
        """Whether `take` has a use for artifacts of this name."""
        return name in (*_STAGES, *_AOT_CODE, _GUARDS, _BUCKET) or bool(_CACHE.fullmatch(name))

    def take(self, name: str, payload: str, late: bool = False) -> str | None:
        """Keeps an artifact that goes by torch's `name`, and returns its stage if it has one."""
        stage = self.stage_of(name, payload, late) if payload else None
        if stage == "dynamo":
            self.texts, self.buckets = {stage: payload}, []  # Dynamo may have started over.
        elif stage is not None and self.buckets:
            return self._bucket_for(stage, payload, late).take(name, payload, late)
        elif stage is not None:
            self.texts[stage] = payload
        elif name in _AOT_CODE:
            self.texts["kernels"] = f"{self.texts.get('kernels', '')}\n{payload}".lstrip()
        elif name == _BUCKET:
            self.buckets.append(Artifacts({"dynamo": payload}, from_log=self.from_log))
        elif name == _GUARDS:
            self.guard_tree = payload
        elif (cache := _CACHE.fullmatch(name)) and not late:
            # Inductor's verdict counts for more than AOTAutograd's, and the forward's comes first.
            is_forward = cache[1] == "fx_graph" and "backward_kernels" not in self.texts
            self.disk_cache = cache[2] if is_forward or not self.disk_cache else self.disk_cache
        return stage

    def _bucket_for(self, stage: str, text: str, late: bool) -> "Artifacts":
        """Forward graphs are compiled in order, and backward ones whenever they first run."""
        begun = [each for each in self.buckets if "aten" in each.texts]
        if stage == "aten":
            return self.buckets[min(len(begun), len(self.buckets) - 1)]
        waiting = [each for each in reversed(begun) if late and stage not in each.texts]
        if stage == "backward_inductor":
            waiting.sort(key=lambda each: _inputs(each.texts.get("backward", "")) != _inputs(text))
        else:
            waiting.sort(key=lambda each: "backward_inductor" not in each.texts)
        return (waiting or begun[-1:] or self.buckets)[0]

    def named_symbols(self) -> dict[str, str]:
        """What each symbol in the graph stands for. One that became a constant is left out."""
        graph = self.texts.get("dynamo", "")
        used = dict.fromkeys(re.findall(r"\b[a-z]{1,2}\d+\b", graph))
        named = {s: user_name(of, self.aliases) for s, of in self.symbols.items() if s in used}
        return named | self._unbacked(graph) if any(s[0] == "u" for s in used) else named

    def _unbacked(self, graph: str) -> dict[str, str]:
        """Torch logs no source for these, so each is found where the graph first has it."""
        inputs, named = stages.by_input_name(self.guard_tree), dict[str, str]()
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
        self.cells.update({file: cell_number(file) for file in files})

    def locate(self, file: str, line: int, code: str = "") -> Location:
        lines = self.sources.get(file, [])
        text = lines[line - 1].strip() if 0 < line <= len(lines) else code
        return _location(file, line, text, self.cells.get(file))

    def build(self, detail: Detail) -> None:
        """A fault costs only the stage, the links or the guards that it is in."""
        detail.stages.update(stages.build(self))
        with self.noting(detail.notes.append, "Inductor's passes could not be read"):
            readable = partial(stages.readable, names=self.input_names)
            for number, part in enumerate(self.parts):
                detail.rewrites += rewrites(part.passes, detail.stages, readable, number)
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


# Thousands of guards and nodes come from the same few lines.
_location = lru_cache(maxsize=4096)(Location)


def _inputs(graph: str) -> list[str]:
    return re.findall(r'(\w+: "[^"\]]*)', graph.partition("):\n")[2].partition("):\n")[0])
