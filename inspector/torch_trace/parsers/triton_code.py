"""Triton's IR and PTX, with their debug information turned into lines of the kernel's source."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath

from inspector.model.builds import Code

#: A level is cut after this many lines. An unrolled attention kernel can have more.
MOST_LINES = 20_000

_STRING = r'"(?:[^"\\]|\\.)*"'
_ALIAS = re.compile(r"(#loc\d*) = loc\((.*)\)")
_MLIR_TOKEN = re.compile(rf"{_STRING}| loc\(|[()]")
_CITED = re.compile(rf"({_STRING})(?::(\d+))?|(#loc\d*)")
_LIBRARY_PATH = re.compile(rf"\blibpath = {_STRING}")
_POSITION = r"(\d+)\s+(\d+)\s+(\d+)"
_LOC = re.compile(rf"\.loc\s+{_POSITION}(?:.*?inlined_at\s+{_POSITION})?")
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s.*?"([^"\n]*)"[^"\n]*$', re.MULTILINE)
_DEBUG_SECTION = re.compile(r"^\s*\.section\s+\.debug_\w+\s*\{[^}]*\}", re.MULTILINE)
_PTX_NOISE = re.compile(r"$|//|\.file\s|\$L__(tmp|func_begin|func_end)\d+:$")
# The file of a failed `device_assert` is spelt out in bytes.
_ASSERT_FILE = re.compile(r"(\bassertFile_\d+)\[\d+\] = \{.*\}")

#: A file's name without its folder, and a line in it.
Place = tuple[str, int]
Row = tuple[str, frozenset[Place]]
_NOWHERE: frozenset[Place] = frozenset()


@dataclass(frozen=True)
class _Home:
    """Where the kernel's source stood when Triton compiled it."""

    file: str = ""
    first: int = 0
    length: int = 0

    def lines(self, places: Iterable[Place]) -> tuple[int, ...]:
        """Lines of a helper fall outside, which leaves the kernel's own line that calls it."""
        own = {line - self.first + 1 for file, line in places if file == self.file}
        return tuple(sorted(line for line in own if 0 < line <= self.length))


def parse_code(texts: Mapping[str, str]) -> tuple[Code, ...]:
    """`texts` holds the source under `triton`, and Triton's files under their suffixes."""
    source = texts["triton"].rstrip("\n").split("\n")
    rows = {level: _mlir_rows(texts[level]) for level in ("ttir", "ttgir") if level in texts}
    # Triton's cache may serve a kernel that was compiled from another copy of the source.
    functions = (at for each in rows.values() for text, at in each if "tt.func public" in text)
    place = next((min(at) for at in functions if len(at) == 1), None)
    home = _Home(*place, len(source)) if place else _Home()
    if "ptx" in texts:
        rows["ptx"] = list(_ptx_rows(texts["ptx"]))
    levels = [Code("triton", "\n".join(source))]
    for level, every in rows.items():
        kept = every[:MOST_LINES]
        text, origins = "\n".join(text for text, _ in kept), (home.lines(at) for _, at in kept)
        levels.append(Code(level, text, tuple(origins), len(every) - len(kept)))
    return tuple(levels)


def _mlir_rows(text: str) -> list[Row]:
    lines = [line for line in text.split("\n") if line.strip()]
    aliases = {found[1]: found[2] for found in map(_ALIAS.fullmatch, lines) if found}
    resolved: dict[str, frozenset[Place]] = {}

    def places(location: str) -> frozenset[Place]:
        if location not in resolved:
            resolved[location] = _NOWHERE
            found: set[Place] = set()
            for name, line, alias in _CITED.findall(location):
                if line:
                    found.add((PureWindowsPath(name[1:-1]).name, int(line)))
                elif alias:
                    found |= places(aliases.get(alias, ""))
            resolved[location] = frozenset(found)
        return resolved[location]

    rows: list[Row] = []
    # An operation with a body has its location after its last line. Its other lines wait here.
    waiting: list[list[int]] = []
    for line in (each for each in lines if not each.startswith("#loc")):
        code, location = _without_locations(line)
        at = places(location)
        own = waiting.pop() if waiting and code.lstrip().startswith("}") else []
        if code.endswith("{"):
            waiting.append([*own, len(rows)])
        else:
            for index in own:
                rows[index] = rows[index][0], at
        rows.append((_LIBRARY_PATH.sub('libpath = ""', code), at))
    return rows


def _without_locations(line: str) -> tuple[str, str]:
    """The line without each `loc(...)`, and what the one at its very end holds."""
    kept, last, start, depth = [], "", 0, 0
    for token in _MLIR_TOKEN.finditer(line):
        if token[0] == " loc(" and not depth:
            kept.append(line[start : token.start()])
            start, depth = token.end(), 1
        elif depth and token[0] in ("(", " loc("):
            depth += 1
        elif depth and token[0] == ")":
            depth -= 1
            if not depth:
                last = line[start : token.start()] if token.end() == len(line) else ""
                start = token.end()
    return "".join(kept) + ("" if depth else line[start:]), last


def _ptx_rows(text: str) -> Iterator[Row]:
    locations = _PtxLocations({n: PureWindowsPath(path).name for n, path in _FILE.findall(text)})
    at, in_asm = _NOWHERE, False
    for line in _DEBUG_SECTION.sub("", text).split("\n"):
        code = line.strip()
        if code in ("// begin inline asm", "// end inline asm"):
            in_asm = "begin" in code
        elif found := _LOC.match(code):
            # Inside inline assembly, LLVM counts its lines as if they were lines of the source.
            at = at if in_asm else locations.take(found)
        elif line == "}" and not in_asm:
            at = _NOWHERE
            yield line, at
        elif not _PTX_NOISE.match(code):
            locations.previous = None
            shown = _ASSERT_FILE.sub(r"\1[] = {/* a path, left out */}", line.partition("//")[0])
            yield shown.rstrip().expandtabs(2), _NOWHERE if code.endswith(":") else at


class _PtxLocations:
    """Follows each `.loc` of an inlined helper out to the line that called it."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files
        #: For each position, the outermost callers that it has been seen under.
        self._callers: dict[tuple[str, ...], set[Place | None]] = defaultdict(set)
        #: The position and the caller of the last `.loc`, until an instruction follows it.
        self.previous: tuple[tuple[str, ...], Place | None] | None = None

    def take(self, found: re.Match[str]) -> frozenset[Place]:
        position, parent = found.groups()[:3], found.groups()[3:]
        caller: Place | None = self._files.get(position[0], ""), int(position[1])
        if parent[0] is None:
            # An older LLVM names the callers only in the comment.
            if cited := re.findall(r"@\[ (.+?):(\d+)", found.string):
                caller = cited[-1][0], int(cited[-1][1])
        elif self.previous and self.previous[0] == parent:
            caller = self.previous[1]
        else:
            # A chain is written out once. Later, two calls of one helper cannot be told apart.
            known = self._callers[parent]
            caller = next(iter(known)) if len(known) == 1 else None
        self._callers[position].add(caller)
        self.previous = position, caller
        return frozenset([caller]) if caller else _NOWHERE
