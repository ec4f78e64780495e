"""What is known of one run. It is plain data, so that a child process can hand it back."""

from dataclasses import dataclass, field

from inspector.model import Finding
from inspector.rerun.fix.edits.base import Edit
from inspector.rerun.fix.transcript import Transcript


@dataclass(frozen=True)
class Candidate:
    edit: Edit
    #: What it is meant to mend, as in `Finding.subjects`, and the function that has it.
    subjects: tuple[str, ...]
    function: str
    is_advised: bool


@dataclass
class Run:
    #: Why the run cannot be used, as a clause that follows `it`. Empty if it can.
    failure: str = ""
    transcript: Transcript = field(default_factory=Transcript)
    graphs: int = 0
    breaks: int = 0
    #: The calls that ran no graph, and the functions that a break left uncompiled.
    eager_calls: int = 0
    uncompiled: int = 0
    compile_seconds: float = 0.0
    #: By function, the time of a call that compiles nothing.
    call_seconds: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    #: The most promising first.
    candidates: list[Candidate] = field(default_factory=list)
    #: The files of the user's own modules that were loaded.
    files: list[str] = field(default_factory=list)

    @property
    def subjects(self) -> set[str]:
        return {subject for each in self.findings for subject in each.subjects}
