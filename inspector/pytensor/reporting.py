"""What a PyTensor function adds to a recording besides its compiler's doings."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

from pytensor.tensor.random.type import RandomType

from inspector.analysis.findings.errors import repeated
from inspector.analysis.remedies.base import Remedy
from inspector.analysis.remedies.others import ConvertOp
from inspector.model import Compilation, Finding, Journal
from inspector.observe import hub
from inspector.pytensor import functions
from inspector.pytensor.functions import Function
from inspector.pytensor.source_map import Mark, Path, SourceMap, told

_serial = itertools.count()
# For each node of a recording: the place of its finding, the first such, and how many there were.
_sightings: WeakKeyDictionary[Journal, dict[object, tuple[int, Finding, int]]] = WeakKeyDictionary()


def new_id(prefix: str) -> str:
    """Unique in the process, because a compilation of ours may show in several recordings."""
    return f"{prefix}/{next(_serial)}"


def graphs_only(
    function: str, source_map: SourceMap, marks: Mapping[Path, Mark], error: str = ""
) -> Compilation:
    """PyTensor's stages, where no compiler got as far as a graph of its own."""
    compilation = Compilation(new_id("graph"), function, error=error, generated=True)
    source_map.add_to(compilation, marks)
    return compilation


def findings(
    function: str,
    source_map: SourceMap,
    marks: Mapping[Path, Mark],
    compilation: str,
    fix: Remedy | None = None,
) -> list[Finding]:
    """One finding for each marked node, or for several that would read alike."""
    found: dict[str, Finding] = {}
    for path, mark in marks.items():
        node = source_map.applies[path]
        message = f"In `{function}`, {told(node)} {mark.note.rstrip('.')}"
        if mark.kind == "fallback":
            kind, message = "fallback", f"{message}, so it runs through its `perform`."
            advice: Remedy | None = ConvertOp(node.location)
        else:
            kind, message, advice = "failed_node", f"{message}.", fix
        finding = Finding(kind, message, str(advice or ""), 0.0, node.location, compilation)
        subjects = (f"{function}: {kind} {node.op} {path}",)
        if advice:
            finding = replace(finding, remedy=advice.data, code=advice.code)
        found.setdefault(message, replace(finding, subjects=subjects))
    return list(found.values())


def report(found: list[Finding]) -> None:
    """Lists each node once in a recording, however many compilations and failed calls show it."""
    for journal in hub.journals if hub.listening() else ():
        seen = _sightings.setdefault(journal, {})
        for finding in found:
            key = finding.subjects or finding.message, finding.location
            index, first, count = seen.get(key, (len(journal.reported), finding, 0))
            if not count or finding.kind == "failed_node":
                seen[key] = index, first, count + 1
                journal.reported[index : index + 1] = [repeated(first, count + 1)]


def generator_note(fn: Function) -> str:
    """What the JAX linker did to the function's shared random generators, if it has any."""
    names = [
        f"`{label}`"
        for spec, label in zip(fn.maker.inputs, functions.labels(fn), strict=True)
        if spec.shared and isinstance(spec.variable.type, RandomType)
    ]
    if not names:
        return ""
    return (
        f"On JAX, a function draws from a copy of the shared random generator {', '.join(names)}. "
        "The original never advances, and `set_value` on it has no effect."
    )
