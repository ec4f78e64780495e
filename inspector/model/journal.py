"""Everything that a recording knows."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from inspector.model.cache_keys import HeldCache
from inspector.model.calls import CallLog, Outcome
from inspector.model.checks import Watched
from inspector.model.compilation import Compilation
from inspector.model.fixes import Repair
from inspector.model.problems import Hazard, Skip, SparedRecompile
from inspector.model.profiles import Job, Profile, Samples
from inspector.model.records import Break, Finding, Limit
from inspector.model.tunings import Tuning


def torch_is_before(environment: Mapping[str, str], release: tuple[int, int]) -> bool:
    """For facts about a recorded torch, which cannot be probed. The oldest logs name no version."""
    found = re.match(r"(\d{1,9})\.(\d{1,9})", environment.get("torch", ""))
    return found is None or (int(found[1]), int(found[2])) < release


@dataclass(eq=False)
class Journal:
    """Observers and readers write it; analysis, views and storage read it."""

    calls: CallLog = field(default_factory=CallLog)
    #: Those that were built or ran, in order of first sight. Their ids are unique.
    compilations: list[Compilation] = field(default_factory=list)
    breaks: list[Break] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    spared: list[SparedRecompile] = field(default_factory=list)
    #: The compilers' own lists of entries when the recording ended, and until then what reads them.
    held: list[HeldCache] = field(default_factory=list)
    read_held: Callable[[], list[HeldCache]] | None = None
    #: Findings that only an observer could make. Analysis derives the others.
    reported: list[Finding] = field(default_factory=list)
    #: Those that are worked out. `analysis.profiles` adds those of `samples`.
    profiles: list[Profile] = field(default_factory=list)
    #: While recording with `profile=True`: what has been measured so far.
    samples: Samples | None = None
    #: From `inspector run --profile`, once the program has ended.
    job: Job | None = None
    #: With `check=True`: how each function's calls compared with eager.
    watched: list[Watched] = field(default_factory=list)
    #: Set once fixes were looked for.
    repair: Repair | None = None
    tunings: list[Tuning] = field(default_factory=list)
    #: For a script or a cell that was tuned: the fixes and the best settings, as one patch.
    tuned_patch: str = ""
    notes: list[str] = field(default_factory=list)
    #: When a live recording opened, in seconds since the epoch. 0 for any other.
    began: float = 0.0
    #: Whether it was asked to keep inductor's passes and fusion decisions.
    passes: bool = False
    #: `live`, `peek` or `log`.
    origin: str = "live"
    #: The versions of the compilers, and their settings that findings depend on.
    environment: dict[str, str] = field(default_factory=dict)
    #: While recording: each function being compiled now, and the `time.monotonic()` it began at.
    compiling: dict[str, float] = field(default_factory=dict)
    #: True while observers still write to it.
    live: bool = False
    #: The type of the exception that ended the recording. It is not saved.
    raised: str = ""

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def all_notes(self) -> list[str]:
        """With those of the compilations that were looked at. The others have had no fault yet."""
        built = (each._built for each in list(self.compilations))
        late = (note for each in built if each for note in each[0].notes)
        return list(dict.fromkeys([*self.notes, *late]))

    def report(self, finding: Finding) -> None:
        if finding not in self.reported:
            self.reported.append(finding)

    def add_break(self, site: Break) -> None:
        """Keeps one break per site, preferring the sighting that left a function uncompiled."""
        wanted = site.origin or site.reason, site.kind, site.culprit
        for index, known in enumerate(self.breaks):
            if (known.origin or known.reason, known.kind, known.culprit) == wanted:
                if site.skipped and not known.skipped:
                    self.breaks[index] = site
                return
        self.breaks.append(site)

    def add_skip(self, skip: Skip) -> None:
        """Adds its calls to those that were skipped for the same reason."""
        wanted = skip.kind, skip.function, skip.subject
        for known in self.skips:
            if (known.kind, known.function, known.subject) == wanted:
                known.calls += skip.calls
                known.seconds += skip.seconds
                return
        self.skips.append(replace(skip))

    def add_limit(self, limit: Limit) -> None:
        """Keeps the first for each function, and only takes note of a limit raised since."""
        for index, known in enumerate(self.limits):
            if known.function == limit.function:
                self.limits[index] = replace(known, raised_to=limit.raised_to or known.raised_to)
                return
        self.limits.append(limit)

    def add_hazard(self, hazard: Hazard) -> None:
        if hazard not in self.hazards:
            self.hazards.append(hazard)

    def compilation(self, compilation_id: str | None) -> Compilation | None:
        return next((each for each in self.compilations if each.id == compilation_id), None)

    def compilation_at(self, site: Break) -> Compilation | None:
        """The graph that a break ends; failing that, the one that follows it, or its function's."""
        known, origin = list(self.compilations), site.origin
        ending = [each for each in known if each.ends_at and each.ends_at == origin]
        following = [each for each in known if each.split_at and each.split_at == origin]
        own = [each for each in known if each.function == site.function]
        return next(iter(ending or following or own), None)

    def is_earlier(self, compilation: Compilation) -> bool:
        """Whether it was built before this recording began."""
        return bool(self.began) and compilation.started < self.began

    def is_generated(self, function: str) -> bool:
        return any(each.function == function and each.generated for each in self.compilations)

    def eager_seconds(self, function: str) -> float:
        runs = (run for run in self.calls.runs if run.call.function == function)
        return sum(run.seconds for run in runs if run.call.outcome == Outcome.EAGER)
