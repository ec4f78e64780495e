"""Follows a compile's Triton kernels until torch has chosen the binary that each runs.

Nothing is patched. The kernels are read when a compile ends, when torch reports that it has tuned
at run time, at the end of the call that compiled, and when recording ends.
"""

import threading
from dataclasses import dataclass, field, replace
from types import ModuleType

from inspector.compat.torch import triton_kernels
from inspector.compat.torch.entries import Entry
from inspector.compat.torch.triton_kernels import LoadedKernel
from inspector.model import Compilation
from inspector.observe import hub
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.assembler import Compile
from inspector.torch_trace.events import Event
from inspector.torch_trace.triton_builds import Seen

FEATURE = "Reading Triton's builds"
_COMPILED = ("compilation_metrics", "bwd_compilation_metrics")
_TUNED = ("compilation_metrics_runtime", "bwd_compilation_metrics_runtime")


@dataclass(eq=False)
class _Wrapper:
    """The kernels of one stage that have no final choice yet."""

    compilation: Compilation
    #: The stage's item of `Artifacts.builds`.
    seen: dict[str, list[Seen]]
    kernels: dict[str, LoadedKernel]
    keeps_code: bool = field(default_factory=hub.wants_passes)

    def read(self) -> None:
        for name, kernel in list(self.kernels.items()):
            del self.kernels[name]  # A fault is then not met again.
            binaries, is_final = kernel.read()
            before = self.seen.get(name, [])
            # Torch lets the losers go, and they are kept here to compare with.
            known = {_key(each): each for each in before}
            for binary in binaries:
                now = Seen(binary.build)
                old = known.setdefault(_key(now), now)
                needs_code = self.keeps_code and now.build.is_chosen and not old.texts
                if needs_code:
                    known[_key(now)] = replace(now, texts=binary.texts(kernel.caches))
                elif binary.launcher is not None and old.build != now.build:
                    known[_key(now)] = now
            if list(known.values()) != before:
                self.seen[name] = list(known.values())
                self.compilation._refresh()
            if not is_final:
                self.kernels[name] = kernel


def _key(seen: Seen) -> str:
    return f"{seen.build.name} {sorted(seen.build.launch_settings.items())}"


class TritonBuilds:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        #: By compile id: the artifacts, the stage and the file of each wrapper that was logged.
        self._logged: dict[str, list[tuple[Artifacts, str, str]]] = {}
        self._undecided: list[_Wrapper] = []
        self._awaits_first_run = False

    def receive(self, event: Event, compile_: Compile | None) -> None:
        if event.name in _TUNED:
            self.read()
        elif compile_ and event.name == "inductor_output_code":
            # On a miss of the disk cache, the wrapper is loaded only after it is logged.
            path = (event.data or {}).get("filename", "")
            for part in compile_.artifacts.parts:
                for stage in (name for name, text in part.texts.items() if text is event.payload):
                    self._logged.setdefault(compile_.id, []).append((part, stage, path))
        elif event.name in _COMPILED:
            logged = self._logged.pop(event.compile_id, [])
            if compile_ and not event.data.get("fail_type"):
                with hub.contained(FEATURE):
                    self._add_logged(compile_.compilation, logged)

    def _add_logged(
        self, compilation: Compilation, logged: list[tuple[Artifacts, str, str]]
    ) -> None:
        # Two of DDP's buckets may load one file, each for itself. The newest loads are theirs.
        loads = {path: triton_kernels.wrappers_at(path) for *_, path in logged}
        done = set()
        for part, stage, path in reversed(logged):
            module = loads[path].pop() if loads[path] else None
            if (part, stage) not in done:
                done.add((part, stage))
                self._add(compilation, part, stage, module)

    def add_entry(self, compilation: Compilation, artifacts: Artifacts, entry: Entry) -> None:
        """For an entry that was compiled before the recording began."""
        stages = [(part, *each) for part in artifacts.parts for each in part.texts.items()]
        stages = [each for each in stages if "triton_heuristics" in each[2]]
        with hub.contained(FEATURE):
            for graph in entry.compiled_graphs() if stages else ():
                for part, stage, text in stages:
                    if text == graph.source_code:
                        self._add(compilation, part, stage, triton_kernels.wrapper_of(graph))

    def _add(
        self, compilation: Compilation, part: Artifacts, stage: str, module: ModuleType | None
    ) -> None:
        if module is not None and (kernels := triton_kernels.kernels_in(module)):
            with self._lock:
                seen = part.builds.setdefault(stage, {})
                self._undecided.append(_Wrapper(compilation, seen, kernels))
                self._awaits_first_run = True
                self.read()

    def end_call(self) -> None:
        """Torch reports no event when it picks the variant of a multi-kernel."""
        if self._awaits_first_run:
            self._awaits_first_run = False
            self.read()

    def read(self) -> None:
        if not self._undecided:
            return
        with self._lock:
            for wrapper in self._undecided:
                with hub.contained(FEATURE):
                    wrapper.read()
            self._undecided = [
                each for each in self._undecided if each.kernels and not each.compilation.dropped
            ]
