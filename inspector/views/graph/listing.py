"""Text in pages of highlighted lines."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import groupby
from typing import Any

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, Operator, String

PAGE = 200
_LONGEST_LINE = 1000
_STYLES = (
    (Comment, "comment"),
    (String, "string"),
    (Number, "number"),
    (Keyword, "keyword"),
    (Operator.Word, "keyword"),
    (Name.Function, "name"),
    (Name.Class, "name"),
    (Name.Decorator, "name"),
)
_LEXERS = {"python": "python", "source": "python", "cpp": "cpp", "mlir": "llvm", "ptx": "ptx"}
_CPP_OPENERS = ("async_compile.cpp", "async_compile.cuda", "async_compile.rocm")

#: Plain text, or a style and its text.
Token = str | tuple[str, str]


class Listing:
    """`targets` says what a click on a line selects, and `badges` what to show beside it.

    `heat` holds each line's share of the time, and `owners` the stage and the node that a
    statement of a fused kernel leads back to.
    """

    def __init__(
        self,
        lines: Sequence[str],
        language: str,
        targets: Mapping[int, str],
        badges: Mapping[int, str],
        heat: Mapping[int, float] | None = None,
        owners: Mapping[int, tuple[str, str]] | None = None,
    ) -> None:
        self.lines = [line.rstrip("\r\n").expandtabs(4)[:_LONGEST_LINE] for line in lines]
        self._language = language
        self._targets = targets
        self._badges = badges
        self._heat = heat or {}
        self._owners = owners or {}

    @property
    def pages(self) -> range:
        return range((len(self.lines) + PAGE - 1) // PAGE)

    def page(self, number: int) -> dict[str, Any]:
        start, end = number * PAGE, min((number + 1) * PAGE, len(self.lines))
        first = self._outside_docstring(start)
        numbers = range(start + 1, end + 1)
        return {
            "lines": list(self._tokens(first, end))[start - first :],
            "targets": {str(n): self._targets[n] for n in numbers if n in self._targets},
            "badges": {str(n): self._badges[n] for n in numbers if n in self._badges},
            "heat": {str(n): self._heat[n] for n in numbers if n in self._heat},
            "owners": {str(n): self._owners[n] for n in numbers if n in self._owners},
        }

    def _outside_docstring(self, start: int) -> int:
        """Where to start lexing a page: at the top of the docstring that it opens in, if any."""
        if self._language != "source":
            return start
        quotes = [number for number in range(start) if self.lines[number].count('"""') % 2]
        return quotes[-1] if len(quotes) % 2 else start

    @cached_property
    def _lexers(self) -> list[str]:
        if self._language == "inductor":
            return list(_embedded_languages(self.lines))
        lexer = _LEXERS.get(self._language, "text")
        return [lexer] * len(self.lines)

    def _tokens(self, start: int, end: int) -> Iterator[list[Token]]:
        for lexer, numbers in groupby(range(start, end), key=self._lexers.__getitem__):
            lines = [self.lines[number] for number in numbers]
            yield from _lex(tuple(map(_narrowed, lines) if lexer == "cpp" else lines), lexer)


def _narrowed(line: str) -> str:
    """Generated loops nest so deep that their indent alone would fill a pane."""
    code = line.lstrip(" ")
    return " " * ((len(line) - len(code)) // 4) + code


def _embedded_languages(lines: list[str]) -> Iterator[str]:
    """Inductor's Python holds each kernel in a triple-quoted string."""
    inside = ""
    for line in lines:
        if line.count("'''") % 2:
            inside = "" if inside else "cpp" if any(o in line for o in _CPP_OPENERS) else "python"
            yield "text"
        else:
            yield inside or "python"


@cache
def _style(kind: Any) -> str:
    return next((name for family, name in _STYLES if kind in family), "")


# Compilations share their source files, and lexing is most of the time that an export takes.
@lru_cache(maxsize=64)
def _lex(lines: tuple[str, ...], lexer: str) -> list[list[Token]]:
    rows: list[list[Token]] = [[]]
    for _, kind, text in get_lexer_by_name(lexer).get_tokens_unprocessed("\n".join(lines) + "\n"):
        style = _style(kind)
        for index, part in enumerate(text.split("\n")):
            if index:
                rows.append([])
            row = rows[-1]
            if not style and row and isinstance(row[-1], str):
                row[-1] += part
            elif part:
                row.append((style, part) if style else part)
    return rows[: len(lines)]
