"""The Fusion tab, which says why neighbouring kernels are not one."""

from collections import Counter

from inspector.analysis.units import amount, counted
from inspector.model import Compilation, Journal, Kernel
from inspector.views.graph.boundaries import Boundary, Kernels, label, most_bytes_first
from inspector.views.markup import Element, chip, el, left_out, message, prose
from inspector.views.panels.base import DROPPED, Tab

_MOST = 200
_PASSES = {"kernels": "forward", "backward_kernels": "backward"}
_ASK = (
    "Inductor's fusion decisions were not recorded. To see why two kernels are not one, use "
    "`%%inspect --passes --fresh` or `inspector.record(passes=True, fresh=True)`."
)
_FRESH = "`--fresh`, or `fresh=True`, compiles it again and shows them."


def _stages(compilation: Compilation) -> list[Kernels]:
    found = (Kernels(compilation, name) for name in _PASSES if name in compilation.stages)
    return [each for each in found if _launches(each)]


def _launches(kernels: Kernels) -> list[Kernel]:
    return [node.kernel for node in kernels.stage.nodes if node.kernel]


def _boundaries(compilation: Compilation) -> list[Boundary]:
    return [each for kernels in _stages(compilation) for each in kernels.boundaries()]


@Tab(
    "fusion",
    72,
    lambda each: len(_boundaries(each)),
    with_stages=True,
    with_journal=True,
    about="Why kernels were not fused",
)
def fusion(compilation: Compilation, journal: Journal) -> list[Element]:
    stages = _stages(compilation)
    if not stages:
        nothing = "No inductor kernels were recorded for this compilation."
        return [message(DROPPED if compilation.dropped else nothing)]
    if not any(each.loops for kernels in stages for each in _launches(kernels)):
        return [message(_why_unseen(compilation, journal))]
    content, has_both = [], len(stages) > 1
    for kernels in stages:
        whose = f"The {_PASSES[kernels.stage.name]} pass of " if has_both else ""
        content.append(prose(_summary(f"{whose}`{compilation.function}`", kernels), "p"))
    boundaries = most_bytes_first(_boundaries(compilation))
    if len(boundaries) > 2:
        kinds = Counter(each.unfused.kind for each in boundaries).most_common()
        content.append(el("p.chips", *(chip(f"{label(kind)} × {n:,}") for kind, n in kinds)))
    cards = (
        each.card(tag=_PASSES[each.kernels.stage.name] if has_both else "")
        for each in boundaries[:_MOST]
    )
    return [*content, el(".boundaries", *cards, *left_out(boundaries, _MOST, "pair"))]


def _why_unseen(compilation: Compilation, journal: Journal) -> str:
    if journal.origin == "log":
        return "A log does not hold inductor's fusion decisions. `inspector run --passes` has them."
    if not journal.passes:
        return _ASK
    if compilation.disk_cache == "hit":
        return f"This compile was a disk cache hit, so no fusion decisions were made. {_FRESH}"
    return (
        "Inductor's scheduler did not run while recording: the kernels came from the disk cache, "
        f"or they were built before the recording. {_FRESH}"
    )


def _summary(subject: str, kernels: Kernels) -> str:
    launches = _launches(kernels)
    sentences = [f"{subject} runs as {counted(len(launches), 'kernel')}."]
    unseen = sum(not each.loops for each in launches)
    if unseen == len(launches):
        return f"{sentences[0]} Its decisions were not seen, as after a disk-cache hit. {_FRESH}"
    if shared := [len(each.loops) for each in launches if len(each.loops) > 1]:
        hold = "holds" if len(shared) == 1 else "hold"
        functions = counted(len(shared), "C++ function")
        sentences.append(f"{functions} {hold} {sum(shared):,} loops that are not fused.")
    sentences.append(_traffic(kernels.boundaries()))
    if unseen:
        sentences.append(
            f"This leaves out {counted(unseen, 'kernel')} whose scheduling was not seen, as inside "
            "a branch or a loop of the graph."
        )
    return " ".join(sentences)


def _traffic(boundaries: list[Boundary]) -> str:
    """A buffer is written once, however many kernels read it."""
    buffers = [(b, each) for b in boundaries for each in b.unfused.buffers]
    if not buffers:
        return "No data passes between kernels through memory."
    writes = {(b.first.name, b.unfused.loop, e.name): e.extra_written for b, e in buffers}
    reads = [each.read for _, each in buffers]
    written, read = (sum(filter(None, counts)) for counts in (writes.values(), reads))
    counts = f"{amount(written)} is written and {amount(read)} read back"
    if None not in [*writes.values(), *reads]:
        return f"At the boundaries below, {counts}."
    if not written + read:
        return "How much passes between them through memory is not known."
    return f"At the boundaries below, at least {counts}. Some sizes are not known."
