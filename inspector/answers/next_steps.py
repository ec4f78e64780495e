"""Chooses the commands to suggest after each command."""

import itertools
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from inspector.answers.answer import Action, Step
from inspector.storage import ranks


def step(action: Action, purpose: str, *words: str) -> Step:
    """An `inspector` command, spelled so that it starts the installation that is running now."""
    found = shutil.which("inspector")
    is_ours = found and Path(found).parent == Path(sys.executable).parent
    start = ["inspector"] if is_ours else [sys.executable, "-m", "inspector"]
    return Step(action, purpose, (*start, *words))


def argument(path: str | Path) -> str:
    """A path that no command takes for an option."""
    return os.path.join(".", path) if str(path).startswith("-") else str(path)


def show(path: str | Path, purpose: str = "To see the report") -> Step:
    return step(Action.SHOW, purpose, "show", argument(path))


def show_all(command: str, *paths: str) -> Step:
    return step(
        Action.SHOW_ALL, "To see what was left out", command, "--all", *map(argument, paths)
    )


def dashboard(path: str) -> Step:
    page = _unused(Path.cwd(), Path(os.path.abspath(path)).stem, ".html")
    words = "show", argument(path), "--html", page
    return step(Action.DASHBOARD, "To write the dashboard as a web page", *words)


def doctor() -> Step:
    return step(Action.DOCTOR, "To check that this machine can compile", "doctor")


def usage(command: str | None, purpose: str = "To see the options") -> Step:
    return step(Action.HELP, purpose, *filter(None, [command, "--help"]))


def apply(patch: str) -> Step:
    return Step(Action.APPLY, "To apply it", ("git", "apply", argument(os.path.expanduser(patch))))


@dataclass(frozen=True)
class Program:
    """The user's program, as it was given in `folder`.

    No step runs it again under a launcher such as torchrun, whose options are not known.
    """

    name: str
    arguments: Sequence[str]
    folder: Path
    is_module: bool = False
    #: The `--calls` that the user gave, which a suggested search keeps.
    most_calls: int | None = None

    @property
    def can_be_patched(self) -> bool:
        path = (self.folder / self.name).resolve()
        is_own = path.suffix == ".py" and path.is_relative_to(self.folder.resolve())
        return is_own and not self.is_module

    def fix(self) -> list[Step]:
        return self._step(Action.FIX, "To search for a tested patch", "fix")

    def tune(self) -> list[Step]:
        limit = ["--calls", str(self.most_calls)] if self.most_calls else []
        return self._step(Action.TUNE, "To search for faster settings", "tune", *limit)

    def check(self, purpose: str = "To compare the results with eager mode") -> list[Step]:
        return self._step(Action.CHECK, purpose, "run", "--check", "-o", self._recording("check"))

    def profile(self) -> list[Step]:
        words = "run", "--profile", "-o", self._recording("profile")
        return self._step(Action.PROFILE, "To see where the time goes", *words)

    def _recording(self, tag: str) -> str:
        stem = self.name if self.is_module else Path(self.name).stem
        return _unused(self.folder, f"{stem}-{tag}", ranks.SUFFIX)

    def _step(self, action: Action, purpose: str, *words: str) -> list[Step]:
        if ranks.launched():
            return []
        program = ["-m", self.name] if self.is_module else [argument(self.name)]
        return [step(action, purpose, *words, *program, *self.arguments)]


def _unused(folder: Path, stem: str, suffix: str) -> str:
    """A file name that is free, so that a suggested command overwrites nothing."""
    numbered = (f"{stem}-{number}{suffix}" for number in itertools.count(2))
    names = itertools.chain([stem + suffix], numbered)
    return argument(next(name for name in names if not os.path.lexists(folder / name)))
