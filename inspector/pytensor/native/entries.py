"""The compilations of one function: one for C or Python, and one for each signature on Numba."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from inspector.analysis.remedies.others import ImplementInNumba
from inspector.model import Cause, Compilation, Finding, Journal, Node
from inspector.model.calls import CallLog, Run
from inspector.model.compilation import Span
from inspector.pytensor import functions, reporting
from inspector.pytensor.functions import Function
from inspector.pytensor.native import numba
from inspector.pytensor.native.numba import Signature
from inspector.pytensor.native_stages import backend_of
from inspector.pytensor.source_map import Mark, Path, SourceMap, told

_OBJECT_MODE = Mark("fallback", "runs in Numba's object mode")


@dataclass
class Entries:
    backend: str
    #: The nodes that Numba leaves to Python.
    marks: dict[Path, Mark]
    by_signature: dict[Signature, Compilation] = field(default_factory=dict)
    #: What a recorded build made, until the first call takes it up.
    unused: Compilation | None = None
    #: The recordings and the signature of the last hit, and where more like it are logged.
    last_hit: tuple[tuple[Journal, ...], Signature] | None = None
    runs: list[tuple[CallLog, Run]] = field(default_factory=list)


_entries: WeakKeyDictionary[Any, Entries] = WeakKeyDictionary()


def of(fn: Function) -> Entries:
    if (found := _entries.get(fn.vm)) is None:
        backend = backend_of(fn)
        paths = numba.in_object_mode(fn) if backend == "numba" else []
        found = _entries[fn.vm] = Entries(backend, dict.fromkeys(paths, _OBJECT_MODE))
    return found


def signatures(fn: Function) -> list[Signature]:
    """What it is compiled for. C and Python have one version, for any input."""
    return numba.signatures(fn) if of(fn).backend == "numba" else [()]


def new_compilation(fn: Function, name: str) -> Compilation:
    entries = of(fn)
    serial, source_map = reporting.new_id(entries.backend), functions.source_map(fn)
    compilation = Compilation(serial, name, backend=entries.backend, device="cpu", generated=True)
    source_map.add_to(compilation, entries.marks)
    return compilation


def compilation_for(fn: Function, signature: Signature) -> Compilation:
    entries = of(fn)
    known = entries.by_signature.get(signature)
    if known is None or known.dropped:
        known, entries.unused = entries.unused, None
        if known is None or known.dropped:
            known = new_compilation(fn, "")
        if entries.backend == "numba":
            guards = numba.guards(signature, functions.source_map(fn).inputs)
            known._add_step(lambda detail: detail.guards.extend(guards))
        known.function = functions.name(fn)
        entries.by_signature[signature] = known
    return known


def add_phase(compilation: Compilation, phase: Span) -> None:
    compilation.started = compilation.started or phase.started
    compilation.spans.append(phase)
    compilation.timings[phase.name] = phase.seconds
    compilation.seconds += phase.seconds


def forecast(fn: Function, inputs: Sequence[Any]) -> list[Cause]:
    if of(fn).backend != "numba":
        return []
    miss = numba.nearest(
        numba.signature_of(inputs), signatures(fn), functions.source_map(fn).inputs
    )
    return miss.causes if miss else [Cause.unknown(functions.name(fn), "nothing is compiled yet")]


def findings(fn: Function, compilation: str) -> list[Finding]:
    source_map, found = functions.source_map(fn), []
    for path in of(fn).marks:
        node = source_map.applies[path]
        name = f"`{node.op}{{{node.arguments}}}`" if node.op == "FromFunctionOp" else ""
        what = f"{name} at {node.location}" if name and node.location else name or told(node)
        served = _nearest_name(source_map, node)
        message = (
            f"{what}{f', on the way to `{served}`,' if served else ''} has no Numba code, so each "
            "call leaves Numba to run its `perform` in Python (object mode), and the function "
            "cannot be cached on disk."
        )
        remedy = ImplementInNumba(node.location)
        found.append(remedy.finding("object_mode", message, 0.0, node.location, compilation))
    return found


def _nearest_name(source_map: SourceMap, start: Node) -> str:
    """The first variable with a name that is computed from a node."""
    nodes = source_map.stages["rewritten"].nodes
    pending, seen = deque([start]), {start.name}
    while pending:
        if (node := pending.popleft()).label:
            return node.label
        readers = [each for each in nodes if node.name in each.inputs and each.name not in seen]
        seen.update(each.name for each in readers)
        pending += readers
    return ""


def peek(fn: Function) -> Journal:
    journal, name = Journal(origin="peek"), functions.name(fn)
    journal.compilations += [compilation_for(fn, each) for each in signatures(fn)]
    if not journal.compilations:
        built = of(fn).unused
        is_whole = built is not None and not built.dropped
        journal.compilations.append(built if built and is_whole else new_compilation(fn, name))
        journal.note(f"Numba compiles `{name}` at its first call, which has not been made.")
    journal.reported += findings(fn, journal.compilations[-1].id)
    return journal
