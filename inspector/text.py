"""Keeps a text report short, and remembers whether anything was left out."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

_LONG_WORD = re.compile(r"\S{101,}")
_LONGEST_LINE = 500
_LONGEST_CODE = 1500
_MOST_PATCH_LINES = 60


@dataclass
class Trimmer:
    """Chooses what one report shows. With `keeps_all`, it leaves nothing out."""

    keeps_all: bool = False
    has_cut: bool = False

    def split(
        self, items: Sequence[T], most: int, badness: Callable[[T], Any] | None = None
    ) -> tuple[list[T], list[T]]:
        """The items to show and the rest. If some must go, the worst are shown, worst first."""
        if self.keeps_all or len(items) <= most:
            return list(items), []
        self.has_cut = True
        ranked = sorted(items, key=badness, reverse=True) if badness else list(items)
        return ranked[:most], ranked[most:]

    def first(self, lines: Iterable[str], most: int, plural: str) -> list[str]:
        """The first lines, and one that counts the rest."""
        every = list(lines)
        # One more line takes no more room than counting it would.
        shown, rest = self.split(every, most + 1 if len(every) == most + 1 else most)
        return [*shown, f"… and {len(rest):,} more {plural}"] if rest else shown

    def line(self, text: str) -> str:
        """Shortens very long names in the middle, and then a very long line at its end."""
        if self.keeps_all:
            return text
        short = _LONG_WORD.sub(lambda word: f"{word[0][:45]}…{word[0][-45:]}", text)
        if len(short) > _LONGEST_LINE:
            short = short[:_LONGEST_LINE] + "…"
        self.has_cut |= short != text
        return short

    def patch(self, diff: str) -> list[str]:
        lines = diff.removesuffix("\n").split("\n")
        return self.first(map(self.code, lines), _MOST_PATCH_LINES, "lines of the patch")

    def code(self, text: str) -> str:
        """Leaves a line whole so that it can be copied, unless it is far too long to read."""
        return text if len(text) <= _LONGEST_CODE else self.line(text)
