"""The calls of each function, folded into a bounded number of segments."""

from dataclasses import dataclass, field

from inspector.model import Call, Compilation, Journal
from inspector.model.calls import Run
from inspector.views.wording import lane_name

# Between two compiles, hits on more entries than this share one segment.
_MOST_BETWEEN_COMPILES = 4


@dataclass(slots=True)
class Segment:
    """One compile, or the like calls between two compiles."""

    runs: list[Run]

    @property
    def call(self) -> Call:
        return self.runs[0].call

    @property
    def first(self) -> int:
        return self.runs[0].first

    @property
    def count(self) -> int:
        return sum(run.count for run in self.runs)

    @property
    def seconds(self) -> float:
        return sum(run.seconds for run in self.runs)

    @property
    def builds(self) -> bool:
        return self.call.outcome.builds

    @property
    def compilations(self) -> list[Compilation]:
        return list(dict.fromkeys(each for run in self.runs for each in run.call.compilations))


@dataclass(slots=True)
class Lane:
    name: str
    segments: list[Segment] = field(default_factory=list)

    @property
    def runs(self) -> list[Run]:
        return [run for segment in self.segments for run in segment.runs]


def lanes(journal: Journal) -> list[Lane]:
    by_function: dict[tuple[str, int | None], list[Run]] = {}
    for run in list(journal.calls.runs):
        by_function.setdefault((run.call.function, run.call.rank), []).append(run)
    order = {name: i for i, name in enumerate(dict.fromkeys(name for name, _ in by_function))}
    keys = sorted(by_function, key=lambda key: (order[key[0]], key[1] or 0))
    return [Lane(lane_name(*key), _segments(by_function[key])) for key in keys]


def _segments(runs: list[Run]) -> list[Segment]:
    segments: list[Segment] = []
    between: list[Run] = []
    for run in runs:
        if run.call.outcome.builds:
            segments += [*_folded(between), Segment([run])]
            between = []
        else:
            between.append(run)
    return segments + _folded(between)


def _folded(runs: list[Run]) -> list[Segment]:
    by_entry = len({tuple(run.call.compilations) for run in runs}) <= _MOST_BETWEEN_COMPILES
    alike: dict[object, list[Run]] = {}
    for run in runs:
        key = (run.call.outcome, by_entry and tuple(run.call.compilations))
        alike.setdefault(key, []).append(run)
    return [Segment(group) for group in alike.values()]
