"""The Triton tab: what a kernel was built into, linked line by line to its source.

The tab's content is the list of launches. triton.js then asks `answer` for the one on show.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inspector.analysis.units import counted
from inspector.errors import InspectorError
from inspector.model import Build, Code, Compilation, Kernel, Node, Stage
from inspector.model.builds import LEVELS
from inspector.model.statements import short_op
from inspector.model.values import show
from inspector.observe.cells import as_typed
from inspector.views.graph.listing import PAGE, Listing
from inspector.views.markup import (
    Child,
    Element,
    el,
    fold,
    linked_place,
    message,
    prose,
    table,
)
from inspector.views.panels.base import Tab

#: Each level's name, what it is, and the language that colours it.
_LEVELS = {
    "triton": ("Triton", "the kernel's source", "python"),
    "ttir": ("TTIR", "operations on whole tiles", "mlir"),
    "ttgir": ("TTGIR", "the tiles laid out over threads", "mlir"),
    "ptx": ("PTX", "the instructions of one thread", "ptx"),
}
_UNSEEN = "not observed"
_MOST_PLACES = 4


@dataclass
class Launch:
    """A launch, with one of the builds that it runs, or with none if torch has not chosen."""

    compilation: Compilation
    stage: Stage
    node: Node
    kernel: Kernel
    build: Build | None

    @property
    def code(self) -> tuple[Code, ...]:
        return self.build.code if self.build else ()

    @cached_property
    def source(self) -> list[str]:
        return next((each.text.split("\n") for each in self.code if each.level == "triton"), [])

    @cached_property
    def offset(self) -> int | None:
        """What to add to a line of the source to get the same line in the stage's text."""
        lines = self.stage.text.split("\n")
        starts = (n for a, b in self.node.spans for n in range(max(a - 1, 0), min(b, len(lines))))
        size = len(self.source)
        return next((n for n in starts if size and lines[n : n + size] == self.source), None)

    @cached_property
    def origins(self) -> list[Node]:
        """The nodes of inductor's graph that the kernel computes."""
        stages, wanted = self.compilation.stages, set(self.node.origins)
        earlier = (stages[name] for name in {name for name, _ in wanted} if name in stages)
        return [n for stage in earlier for n in stage.nodes if (stage.name, n.name) in wanted]

    def owners(self) -> dict[int, list[Node]]:
        """For each line of the source, the nodes that it is known to compute."""
        found: dict[int, list[Node]] = {}
        if self.offset is not None:
            for node in self.origins:
                for line in self.node.statements.get(node.name, ()):
                    found.setdefault(line - self.offset, []).append(node)
        return found


def launches(compilation: Compilation) -> list[Launch]:
    return [
        Launch(compilation, stage, node, node.kernel, build)
        for stage in compilation.stages.values()
        for node in stage.nodes
        if node.kernel and node.kernel.builds
        for build in _chosen(node.kernel)
    ]


def _chosen(kernel: Kernel) -> list[Build | None]:
    return [each for each in kernel.builds if each.is_chosen] or [None]


def _count(compilation: Compilation) -> int:
    return len({(each.stage.name, each.node.op) for each in launches(compilation)})


@Tab(
    "triton",
    74,
    _count,
    optional=True,
    with_stages=True,
    about="Triton kernels, from source to PTX",
)
def listed(compilation: Compilation) -> list[dict[str, Any]]:
    return [
        {
            "label": _label(each),
            "stage": each.stage.name,
            "node": each.node.name,
        }
        for each in launches(compilation)
    ]


def _label(launch: Launch) -> str:
    side = "backward: " if launch.stage.name.startswith("backward") else ""
    variant = f" → {launch.build.name}" if launch.build and launch.kernel.variants else ""
    return f"{side}{launch.node.name}{variant}"


def answer(compilation: Compilation, question: list[Any]) -> Any:
    """Launches go by their index, and so does code, which many launches may share."""
    every = launches(compilation)
    codes = _codes(every)
    match question:
        case ["launch", int(index)]:
            return _launch(every[index], codes)
        case ["origins", int(index)]:
            return [list(each) for each in codes[index].origins]
        case ["text", int(index), int(page)]:
            return _page(codes[index], page)
    raise InspectorError(f"the Triton tab has no answer to {question!r}")


def questions(compilation: Compilation) -> Iterator[list[Any]]:
    """All that the tab can ask, for the HTML file."""
    every = launches(compilation)
    yield from (["launch", index] for index in range(len(every)))
    for index, code in enumerate(_codes(every)):
        yield ["origins", index]
        yield from (["text", index, page] for page in _listing(code).pages)


def _codes(every: list[Launch]) -> list[Code]:
    return list({id(code): code for each in every for code in each.code}.values())


def _listing(code: Code) -> Listing:
    lines = code.text.split("\n")
    linked = [n for n, origins in enumerate(code.origins, 1) if origins]
    if code.level == "triton":
        linked = [n for n, line in enumerate(lines, 1) if line.strip()]
    language = _LEVELS[code.level][2] if code.level in _LEVELS else "text"
    return Listing(lines, language, dict.fromkeys(linked, ""), {})


def _page(code: Code, number: int) -> dict[str, Any]:
    page = _listing(code).page(number)
    if code.level != "triton":
        # The lexers take only the first digit of `8x16xf32` or `0f3F000000` for a number.
        page["lines"] = [
            [token[1] if token[0] == "number" else token for token in row] for row in page["lines"]
        ]
    return page


def _launch(launch: Launch, codes: list[Code]) -> dict[str, Any]:
    indices = {id(code): index for index, code in enumerate(codes)}
    levels = [
        {
            "level": code.level,
            "name": _LEVELS[code.level][0],
            "about": _LEVELS[code.level][1] + _cut(code),
            "code": indices[id(code)],
            "length": code.text.count("\n") + 1,
        }
        for code in launch.code
        if code.level in _LEVELS
    ]
    compilation = launch.compilation
    return {
        "head": [_summary(launch), *_figures(launch), *_candidates(launch), *_gaps(launch)],
        "levels": levels if len(levels) > 1 else [],
        "page": PAGE,
        "offset": launch.offset,
        "whole": _users_lines(
            "The whole kernel is from", [*launch.origins, launch.node], compilation
        ),
        "lines": {
            str(line): _users_lines(f"computes {_ops(nodes)}, from", nodes, compilation)
            for line, nodes in launch.owners().items()
            if any(node.location for node in nodes)
        },
    }


def _cut(code: Code) -> str:
    return f"; the last {counted(code.left_out, 'line')} are left out" if code.left_out else ""


def _summary(launch: Launch) -> Element:
    function, build = launch.compilation.function, launch.build
    whose = f"the backward of `{function}`" if "backward" in launch.stage.name else f"`{function}`"
    if build is None:
        return prose(
            f"Torch had not chosen how to run this kernel of {whose} when it was last seen. It "
            "chooses at the kernel's first launch.",
            "p",
        )
    threads = f" in blocks of {counted(build.threads, 'thread')}" if build.threads else ""
    text = f"This kernel of {whose} runs{threads}" + f" on `{build.target}`" * bool(build.target)
    if launch.kernel.build is None:
        text += ", for some of its shapes"
    if build.spills:
        text += (
            f". Each thread keeps {4 * build.spills:,} bytes outside its registers, in local memory"
        )
    return prose(f"{text}.", "p")


def _number(value: int | None, unit: str = "") -> str:
    return _UNSEEN if value is None else f"{value:,}{unit}"


def _settings(build: Build) -> str:
    return ", ".join(f"{name}={show(value)}" for name, value in build.launch_settings.items())


def _figures(launch: Launch) -> list[Element]:
    if (build := launch.build) is None:
        return []
    figures = [
        ("launch settings", _settings(build) or _UNSEEN, ""),
        ("shared memory", _number(build.shared_bytes, " bytes"), "for each block"),
        ("registers", _number(build.registers), "for each thread"),
        ("spills", _number(build.spills), "words of local memory for each thread"),
    ]
    cells = (
        el("div", el("dt", name), el("dd", el("b", value), " ", unit and el("span.dim", unit)))
        for name, value, unit in figures
    )
    return [el("dl.figures", *cells)]


def _candidates(launch: Launch) -> list[Element]:
    builds, has_variants = launch.kernel.builds, bool(launch.kernel.variants)
    if launch.build and len(builds) == 1:
        return []
    head = ["", "launch settings", "shared memory", "registers", "spills"]
    rows: list[list[Child]] = [
        [
            "✓ runs" if each.is_chosen else "",
            el("code", f"{each.name}: " * has_variants + _settings(each)),
            _number(each.shared_bytes, " bytes"),
            _number(each.registers),
            _number(each.spills),
        ]
        for each in builds
    ]
    if launch.build is None:
        return [table(head[1:], (row[1:] for row in rows))]
    return [fold(f"The {len(builds)} recorded builds", table(head, rows))]


def _gaps(launch: Launch) -> list[Element]:
    if launch.build is None:
        return []
    if not launch.code:
        return [
            message(
                "To see its TTIR, TTGIR and PTX, record with `passes=True` or `--passes`. You do "
                "not need `--fresh`."
            )
        ]
    # Only NVIDIA's targets have PTX.
    expected = LEVELS if launch.build.target.startswith("sm_") else LEVELS[:-1]
    missing = [_LEVELS[level][0] for level in expected if launch.build.at(level) is None]
    if missing:
        return [message(f"Not observed, as Triton's cache had no such file: {', '.join(missing)}.")]
    if not any(origins for each in launch.code for origins in each.origins):
        return [message("Triton wrote no line numbers for this kernel, so no lines are linked.")]
    return []


def _ops(nodes: list[Node]) -> str:
    return ", ".join(dict.fromkeys(f"`{short_op(node.op)}`" for node in nodes))


def _users_lines(lead: str, nodes: list[Node], compilation: Compilation) -> Element:
    places = list(dict.fromkeys(node.location for node in nodes if node.location))
    if not places:
        return message("No line of your code was observed for this kernel.")
    rows = (
        el("div", linked_place(at, compilation), " ", at.code and el("code", as_typed(at.code)))
        for at in places[:_MOST_PLACES]
    )
    rest = len(places) - _MOST_PLACES
    more = el(".dim", f"… and {counted(rest, 'more line')}") if rest > 0 else None
    return el(".users-lines", prose(lead, "span.dim"), el("div", *rows, more))
