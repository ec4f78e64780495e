"""Finds each node's statements in a finished kernel, from what was seen while it was written.

Inductor moves lines about and amends them, and writes a C++ loop several times: scalar, vectorized
and for the tail. So a line is known by its variables, and a block of lines picks its draft.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from zlib import crc32

from inspector.model import KernelKind, Node, Stage

#: The nodes behind each line, by its key. It holds no text but the names of variables and nodes.
Draft = dict[str, list[str]]

_VALUE = re.compile(r"\b_?tmp(?:_acc)?\d+")
_VARIABLE = re.compile(rf"{_VALUE.pattern}|\b\w*ptr\d+")
_ASSIGNED = re.compile(r"\w*\s*=(?!=)")
# The rest of a template's code is not written node by node.
_GENERATED = (KernelKind.POINTWISE, KernelKind.REDUCTION, KernelKind.FOREACH, KernelKind.COMBO)


def key_of(line: str) -> str:
    """The line's variables, as in `tmp2=tmp0 tmp1`. Empty if it names no value."""
    if not (_VALUE.search(line) and (first := _VARIABLE.search(line))):
        return ""
    _, *others = dict.fromkeys(_VARIABLE.findall(line))
    if not (_VALUE.match(first[0]) and _ASSIGNED.match(line, first.end())):
        return " ".join([first[0], *others])
    if "acc" not in first[0] and "ptr" not in line:
        # Arithmetic is amended only in the names of its loops. A checksum keeps constants out.
        others.append(f"{crc32(line.strip().replace('_tail', '').encode()):x}")
    return f"{first[0]}={' '.join(others)}"


class Writing:
    """The lines of one kernel while it is written. An empty owner is a node that is not known."""

    def __init__(self) -> None:
        self._writers: dict[str, str] = {}
        self._users: dict[str, dict[str, None]] = defaultdict(dict)

    def add_line(self, text: str, owner: str) -> None:
        for line in text.split("\n"):
            # A line is written again when its block is put into another.
            self._writers.setdefault(line.strip(), owner)

    def add_use(self, value: str, owner: str) -> None:
        for name in _VALUE.findall(value) if owner else ():
            self._users[name][owner] = None

    def draft(self) -> Draft:
        writers: dict[str, set[str]] = defaultdict(set)
        for line, owner in self._writers.items():
            if key := key_of(line):
                writers[key].add(owner)
                if key.startswith("tmp_acc") and "=" in key:
                    # An accumulator is declared later, when no node is being written.
                    writers[key.partition("=")[0] + "="].add(owner)
        draft: Draft = {}
        for key, (owner, *rivals) in writers.items():
            users = self._users.get(key.partition("=")[0].lstrip("_"), {})
            draft[key] = list({owner: None} | users) if owner and not rivals else []
        return draft


@dataclass(eq=False)
class _Block:
    """Lines at one depth, which one draft wrote."""

    indent: int
    parent: "_Block | None" = None
    keys: dict[int, str] = field(default_factory=dict)
    children: list["_Block"] = field(default_factory=list)

    def narrowed(self, drafts: Sequence[Draft]) -> Sequence[Draft]:
        """Those of `drafts` that have all of its lines, if any has."""
        known = [key for key in self.keys.values() if any(key in each for each in drafts)]
        return [each for each in drafts if all(key in each for key in known)] or drafts

    def inwards(self) -> Iterator["_Block"]:
        yield self
        for child in self.children:
            yield from child.inwards()

    def outwards(self) -> Iterator["_Block"]:
        yield self
        if self.parent:
            yield from self.parent.outwards()


def annotate(stage: Stage, launches: Mapping[int, Node], drafts: Sequence[Sequence[Draft]]) -> None:
    """`launches` and `drafts` hold the kernel and the drafts of each step of the schedule."""
    lines, by_kernel = stage.text.split("\n"), defaultdict[str, list[Draft]](list)
    for step, kernel in launches.items():
        by_kernel[kernel.name] += drafts[step]
    for node in stage.nodes:
        node.statements = _of_kernel(node, lines, by_kernel[node.name])


def _of_kernel(
    kernel: Node, lines: Sequence[str], drafts: Sequence[Draft]
) -> dict[str, tuple[int, ...]]:
    """The lines of each of the kernel's origins. Empty unless every value has a known owner."""
    if not (drafts and kernel.kernel and kernel.kernel.kind in _GENERATED):
        return {}
    found: dict[str, list[int]] = {name: [] for _, name in kernel.origins}
    # The last span is the launch.
    for first, last in kernel.spans[:-1]:
        statements = dict(_statements(lines, first, last))
        for block in _blocks(lines, statements):
            fitting = block.narrowed(drafts)
            for number, key in block.keys.items():
                owners = _owners(key, block, fitting, drafts)
                if owners is None or (not owners and re.match(r"tmp\d+=", key)):
                    return {}
                for owner in found.keys() & owners:
                    found[owner] += range(number, statements[number] + 1)
    return {name: tuple(sorted(numbers)) for name, numbers in found.items() if numbers}


def _statements(lines: Sequence[str], first: int, last: int) -> Iterator[tuple[int, int]]:
    """The first and last line of each. A C++ lambda that gathers a vector counts as one."""
    number = first
    while number <= last:
        end, line = number, lines[number - 1].rstrip()
        if line.endswith(" =") and _VALUE.search(line):
            closing = " " * _indent(line) + ";"
            end = next((n for n in range(number, last + 1) if lines[n - 1] == closing), number)
        if line:
            yield number, end
        number = end + 1


def _blocks(lines: Sequence[str], numbers: dict[int, int]) -> list[_Block]:
    root = current = _Block(0)
    for number in numbers:
        line = lines[number - 1]
        while current.parent and _indent(line) < current.indent:
            current = current.parent
        if _indent(line) > current.indent:
            current.children.append(_Block(_indent(line), current))
            current = current.children[-1]
        if key := key_of(line):
            current.keys[number] = key
    return [block for block in root.inwards() if block.keys]


def _owners(
    key: str, block: _Block, fitting: Sequence[Draft], drafts: Sequence[Draft]
) -> Sequence[str] | None:
    """None if the drafts that fit do not agree, even by the blocks around it."""
    rivals = [each for each in fitting if key in each] or [each for each in drafts if key in each]
    for around in block.outwards():
        if all(each[key] == rivals[0][key] for each in rivals):
            return rivals[0][key] if rivals else ()
        if around.parent:
            rivals = list(around.parent.narrowed(rivals))
    return _accumulating(key, block, drafts) if key.startswith("tmp_acc") else None


def _accumulating(key: str, block: _Block, drafts: Sequence[Draft]) -> Sequence[str] | None:
    """Every reduction begins alike, so it is told from others by the loops that it encloses."""
    declared = re.split("[= ]", key)[0] + "="
    for around in (each for each in block.outwards() if declared in each.keys.values()):
        for inner in around.inwards():
            found = {tuple(each[declared]) for each in inner.narrowed(drafts) if declared in each}
            if len(found) == 1:
                return found.pop()
    return None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" "))
