"""Reports the recompiles that a run is spared only because torch remembers an earlier run.

Dynamo makes a size or a number symbolic at once if it ever varied at that place in the code. So
the values that it remembers are read on each call, and one that changes on a hit is reported.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType

import torch

from inspector.analysis.findings.spared import is_reported
from inspector.compat.torch import entries, frames, private, size_history
from inspector.dynamo.captured import Captured, recall
from inspector.dynamo.guards import sizes
from inspector.dynamo.guards.evaluate import Scope
from inspector.dynamo.guards.naming import named_values
from inspector.model import Cause, CauseKind, Journal, Outcome, Use
from inspector.model.problems import SparedRecompile
from inspector.observe import hub
from inspector.torch_trace.parsers.names import path_of

FEATURE = "Detecting recompiles that an earlier run hides"
#: A call that is read takes the slow path, so each frame is read only this many times.
MOST_CALLS = 1000


@dataclass
class _Term:
    """A number, or one size of a tensor, with its first value in this recording."""

    source: str
    dim: int | None
    first: float
    #: Each kind of change is reported once: to size 0 or 1, and to any other value.
    changes: set[bool] = field(default_factory=set)

    @property
    def text(self) -> str:
        return self.source if self.dim is None else f"{self.source}.size()[{self.dim}]"


@dataclass
class _Frame:
    function: str
    terms: list[_Term]
    calls: int = 0
    #: What is known of each graph that this recording ran for it.
    graphs: list[Captured] = field(default_factory=list)


class _Watch:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._history = private.size_history.get()
        self.varied = size_history.varied()
        self._frames: dict[size_history.Place, _Frame] = {}

    def read(
        self, call: hub.OpenCall, code: CodeType, entry: entries.Entry, wrapper: FrameType
    ) -> bool:
        """Compares one frame's values with their first ones. Says whether any may yet change."""
        place, known = size_history.place_of(code), recall(code, entry)
        # After a reset, and in a cache that is set apart, the history is another.
        if place not in self.varied or private.size_history.get() is not self._history:
            return False
        if known is None or (first := frames.starting_frame(wrapper)) is None:
            return False
        scope = _scope(code, entry, first)
        if place not in self._frames:
            guarded = [source for source in self.varied[place] if source in known.guard_tree]
            terms = [] if size_history.is_declared_dynamic() else _terms(guarded, scope)
            self._frames[place] = _Frame(call.function, terms)
        frame = self._frames[place]
        frame.calls += 1
        if known not in frame.graphs:
            frame.graphs.append(known)
        self._compare(call, frame, scope)
        if frame.terms and frame.calls < MOST_CALLS:
            return True
        self.varied.pop(place, None)
        self._frames.pop(place, None)
        return False

    def _compare(self, call: hub.OpenCall, frame: _Frame, scope: Scope) -> None:
        # The sizes that changed alike make one finding, and so does each number.
        alike: dict[tuple[Use, str, bool], list[Cause]] = {}
        for term in list(frame.terms):
            now = _value(term, scope)
            is_size_one = term.dim is not None and now in (0, 1)
            if now is None or now == term.first or is_size_one in term.changes:
                continue
            term.changes.add(is_size_one)
            if term.dim is None or len(term.changes) == 2:
                frame.terms.remove(term)
            cause, is_understood = _cause(term, now, frame.graphs)
            # Another callable in the same code has a first compile of its own.
            is_spared = call.outcome == Outcome.HIT and call.function == frame.function
            if is_spared and not is_reported(self._journal, call.function, cause):
                number = cause.name if term.dim is None else ""
                alike.setdefault((cause.use, number, is_understood), []).append(cause)
        graph = call.compilations[0].id
        for (_, _, is_understood), causes in alike.items():
            spared = SparedRecompile(call.function, tuple(causes), graph, is_understood)
            self._journal.spared.append(spared)


_watches: list[_Watch] = []


@contextmanager
def watching(journal: Journal) -> Iterator[None]:
    """Inside, what dynamo remembers now counts as being from an earlier run."""
    watch = None
    with hub.contained(FEATURE):
        _watches.append(watch := _Watch(journal))
    try:
        yield
    finally:
        if watch is not None:
            _watches.remove(watch)


def read(call: hub.OpenCall, ran: list[CodeType], wrapper: FrameType) -> bool:
    """Looks at a call that has ended. Says whether the next one like it needs a look too."""
    watches = [watch for watch in _watches if watch.varied]
    if not (watches and call.compilations):
        return False
    found = filter(None, map(entries.find_entry, filter(entries.has_graph, ran)))
    pending = [watch.read(call, code, entry, wrapper) for code, entry in found for watch in watches]
    return any(pending)


def _scope(code: CodeType, entry: entries.Entry, first: frames.Frame) -> Scope:
    """Only the first frame's values are at hand. A helper's are found there by their names."""
    values = first.locals
    if entries.resumed_code(code) is not first.code:
        values = named_values(first.code, values)
        values.pop("self", None)
    return Scope(values, entry.globals, entry.helpers)


def _terms(sources: list[str], scope: Scope) -> list[_Term]:
    terms: list[_Term] = []
    for source in sources:
        value = scope.get(source)
        if type(value) in (int, float):
            terms.append(_Term(source, None, value))
        elif shape := _shape(value):
            marked = size_history.marked_dimensions(value)
            terms += (_Term(source, dim, n) for dim, n in enumerate(shape) if dim not in marked)
    return terms


def _shape(value: object) -> tuple[int, ...]:
    if not issubclass(type(value), torch.Tensor):
        return ()
    assert isinstance(value, torch.Tensor)
    with private.no_torch_function():
        return () if value.is_nested else tuple(value.shape)


def _value(term: _Term, scope: Scope) -> float | None:
    value = scope.get(term.source)
    if term.dim is None:
        return value if type(value) is type(term.first) else None
    shape = _shape(value)
    return shape[term.dim] if term.dim < len(shape) else None


def _cause(term: _Term, now: float, graphs: list[Captured]) -> tuple[Cause, bool]:
    """The change, and whether the graphs show enough of how the code uses it to give advice."""
    tried = next((graph for graph in graphs if term.text in graph.symbols.values()), None)
    known = tried or graphs[-1]
    path, line = path_of(term.source, known.aliases), known.reads.get(term.source)
    at = known.locate(*line) if line else None
    if term.dim is None:
        cause = Cause.of(CauseKind.VALUE, path, term.first, now, location=at)
    else:
        use = Use.ZERO_OR_ONE if now in (0, 1) else Use.OTHER
        facts = {"dims": (term.dim,), "use": use, "location": at}
        cause = Cause.of(CauseKind.SHAPE, path, term.first, now, **facts)
    cause = sizes.in_hindsight(cause, known, {})
    # A backend may fix a float that the code itself does not need as a constant.
    is_plain_float = type(now) is float and not path.steps and at is not None
    is_free = tried is not None and not _is_fixed(term, tried)
    return cause, cause.use != Use.OTHER or is_plain_float or is_free


def _is_fixed(term: _Term, graph: Captured) -> bool:
    """Whether the guards hold it to one value, although dynamo tried a symbol."""
    pattern = rf"{re.escape(term.text)} == -?\d"
    if term.dim is not None:
        earlier_sizes = r"\w+, " * term.dim
        pattern += rf"|check_tensor\({re.escape(term.source)}, .* size=\[{earlier_sizes}\d"
    return re.search(pattern, graph.guard_tree) is not None
