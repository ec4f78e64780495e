"""The part of a compilation's source files that is shown and saved.

The rest of a file may hold a token or a password, and tells nothing about the graph.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from itertools import groupby

from inspector.model import Break, Compilation, Location, Node, Stage
from inspector.observe import sources

#: Stands for a line that is not kept. A blank line of the file has its line end.
LEFT_OUT = ""

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def of_compilation(compilation: Compilation, breaks: Iterable[Break]) -> dict[str, list[str]]:
    """Of each file, the functions that graphs, guards, causes and breaks point into."""
    own = [compilation.location, compilation.split_at, compilation.ends_at, compilation.failure]
    own_lists = [compilation.causes, compilation.dispatches, compilation.specializations]
    # The function that makes the call was not compiled. A step is on the lines of a stage's nodes.
    sites = [replace(site, called_at=None) for site in breaks]
    pointed = _by_file([own, own_lists, replace(compilation._build()[0], rewrites=[]), sites])
    files = dict(compilation.sources)
    return {file: _excerpt(files[file], pointed[file]) for file in files if file in pointed}


def of_stage(stage: Stage) -> dict[str, list[str]]:
    """The same for a stage that stands alone, read from the files as they are now."""
    pointed = _by_file(stage.nodes)
    files = sources.read({node.location.file for node in stage.nodes if node.location})
    return {file: _excerpt(lines, pointed[file]) for file, lines in files.items()}


def _by_file(records: object) -> dict[str, set[int]]:
    pointed = defaultdict(set)
    for file, line in _places(records):
        pointed[file].add(line)
    return pointed


def _places(record: object) -> Iterator[tuple[str, int]]:
    if isinstance(record, Location):
        yield record.file, record.line
    elif isinstance(record, Node):
        yield from (*record.stack, *_places(record.location))
    elif isinstance(record, list | tuple | dict):
        for each in record.values() if isinstance(record, dict) else record:
            yield from _places(each)
    elif is_dataclass(record):
        yield from _places([getattr(record, each.name) for each in fields(record)])


def _excerpt(lines: list[str], pointed: Iterable[int]) -> list[str]:
    """The functions around the `pointed` lines, each line at its own number."""
    if LEFT_OUT in lines:
        return lines
    around = _surroundings("".join(lines))
    parts = {part for line in pointed for part in around.get(line, [range(line, line + 1)])}
    kept = {number for part in parts for number in part}
    return [line if number in kept else LEFT_OUT for number, line in enumerate(lines, 1)]


@lru_cache(maxsize=64)
def _surroundings(text: str) -> dict[int, list[range]]:
    """For each line: its innermost function or else its statement, and its classes' headings."""
    try:
        pending: list[tuple[ast.AST, list[range], bool]] = [(ast.parse(text), [], False)]
    except (SyntaxError, ValueError, RecursionError):
        return {}
    around: dict[int, list[range]] = {}
    while pending:
        node, headings, is_inside = pending.pop()
        is_simple = isinstance(node, ast.stmt) and not hasattr(node, "body") and not is_inside
        if isinstance(node, ast.ClassDef):
            headings = [*headings, range(node.lineno, node.lineno + 1)]
        elif isinstance(node, _FUNCTIONS) or is_simple:
            assert isinstance(node, ast.stmt | ast.expr)
            first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
            whole = range(first, (node.end_lineno or first) + 1)
            around |= {line: [*headings, whole] for line in whole}
        is_inside = is_inside or isinstance(node, _FUNCTIONS)
        pending += [(child, headings, is_inside) for child in ast.iter_child_nodes(node)]
    return around


def gaps(lines: list[str]) -> list[tuple[int, int]]:
    """The first and the last number of each run of lines that are left out."""
    runs = groupby(range(1, len(lines) + 1), key=lambda number: lines[number - 1] == LEFT_OUT)
    return [(run[0], run[-1]) for is_gap, numbers in runs if is_gap and (run := list(numbers))]
