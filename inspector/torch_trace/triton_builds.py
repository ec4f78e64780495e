"""Gives each launch of a Triton kernel the binaries that torch built for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from inspector.model import Stage
from inspector.model.builds import Build
from inspector.observe.privacy import shorten
from inspector.torch_trace.parsers.triton_code import parse_code


@dataclass(frozen=True)
class Seen:
    """A build, with its texts as Triton wrote them. They are parsed when someone looks."""

    build: Build
    texts: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def parsed(self) -> Build:
        return replace(self.build, code=parse_code(self.texts)) if self.texts else self.build


def annotate(stage: Stage, by_kernel: Mapping[str, Sequence[Seen]]) -> None:
    for node in stage.nodes:
        if node.kernel and (seen := by_kernel.get(node.op)):
            node.kernel = replace(node.kernel, builds=tuple(each.parsed for each in seen))
            if build := node.kernel.build:
                # What torch logs at compile time may be only where a search began.
                choice = ", ".join(f"{k}={value}" for k, value in build.launch_settings.items())
                node.kernel = replace(node.kernel, choice=shorten(choice, 300))
