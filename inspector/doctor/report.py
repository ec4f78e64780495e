"""What the doctor found, and its form as text."""

import textwrap
from dataclasses import dataclass, field
from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    #: It is absent, and the selected device does not need it.
    OFF = "off"
    FAILED = "failed"
    NOT_RUN = "not_run"
    #: What a trial's recording says that it could not see.
    NOTE = "note"


class Section(StrEnum):
    MACHINE = "machine"
    FEATURES = "features"
    TRIALS = "trials"


@dataclass(frozen=True)
class Line:
    section: Section
    name: str
    status: Status
    #: Our own words, with versions and figures.
    detail: str = ""
    #: Words that may quote this machine, such as an error's. `examine` hides what is private.
    message: str = ""
    fix: str = ""


@dataclass
class Report:
    #: None for a package that is not installed.
    versions: dict[str, str | None] = field(default_factory=dict)
    #: The names of the variables that are set and steer a compiler. Never their values.
    variables: list[str] = field(default_factory=list)
    #: The one that the trials run on. None until torch has found it.
    device: str | None = None
    lines: list[Line] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def problems(self) -> list[Line]:
        return [line for line in self.lines if line.status in (Status.FAILED, Status.NOT_RUN)]

    def works(self, name: str) -> bool:
        return any(line.name == name and line.status == Status.OK for line in self.lines)

    def __str__(self) -> str:
        installed = [f"{name} {found}" for name, found in self.versions.items() if found]
        absent = [name for name, found in self.versions.items() if not found]
        rows = [self._verdict(), "", _wrapped("Versions: ", ", ".join(installed))]
        for label, names in (("Not installed: ", absent), ("Variables set: ", self.variables)):
            if names:
                rows.append(_wrapped(label, ", ".join(names)))
        width = max((len(line.name) for line in self.lines), default=0)
        for section in Section:
            if lines := [line for line in self.lines if line.section == section]:
                rows += ["", section.capitalize()]
                rows += [row for line in lines for row in _rows(line, width)]
        return "\n".join([*rows, "", f"This took {self.seconds:.0f} s."])

    def _verdict(self) -> str:
        if not self.problems:
            return f"Every check passed on {self.device}."
        sentences = []
        for label, status in (("Failed", Status.FAILED), ("Not run", Status.NOT_RUN)):
            if names := [line.name for line in self.lines if line.status == status]:
                sentences.append(f"{label}: {', '.join(names)}.")
        return " ".join(sentences)


def _rows(line: Line, width: int) -> list[str]:
    start = f"  {line.status.replace('_', ' '):8} {line.name:{width}}  "
    first, *rest = [text for text in (line.detail, line.message, line.fix) if text] or [""]
    return [_wrapped(start, first), *(_wrapped(" " * len(start), text) for text in rest)]


def _wrapped(start: str, text: str) -> str:
    indent = " " * len(start)
    rows = textwrap.wrap(text, 100 - len(start), break_long_words=False, break_on_hyphens=False)
    return (start + f"\n{indent}".join(rows)).rstrip()
