"""The places in the source where a function was compiled, and where it was called."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import libcst as cst
import torch

from inspector.fixing.source import Project, Source, callee_name, code, expression
from inspector.observe.sources import library_of
from inspector.rerun.capture import CapturedCall, Position
from inspector.rerun.reachable import ARRAYS
from inspector.tracing.arguments import Arguments, Signature


@dataclass(frozen=True)
class CallSite:
    position: Position
    #: The callee's name, and this call's number among so many calls of that name in the file.
    #: An edit moves the position, but seldom changes these.
    anchor: tuple[str, int, int]
    #: The parameters that were given by position.
    positional: tuple[str, ...]
    #: The arguments, and the items in them, that were tensors or arrays in every call.
    arrays: frozenset[str]
    #: Those that were Python numbers in every call.
    numbers: frozenset[str]
    #: The tensors that another compiled function was given too.
    shared: frozenset[str]

    @property
    def file(self) -> str:
        return self.position[0]

    def call(self, project: Project) -> cst.Call | None:
        name, index, count = self.anchor
        alike = _calls_named(project.source(self.file), name)
        return alike[index] if len(alike) == count else None

    def argument(self, call: cst.Call, name: str) -> tuple[cst.BaseExpression, bool] | None:
        """The value of a parameter, and whether the call spells it out, or unpacks it."""
        for each in call.args:
            if each.keyword and each.keyword.value == name:
                return each.value, True
        given = [each for each in call.args if not each.keyword and each.star != "**"]
        if name not in self.positional:
            unpacked = [each.value for each in call.args if each.star == "**"]
            is_known = len(unpacked) == 1 and name in self.arrays
            return (expression(f'_0["{name}"]', unpacked[0]), False) if is_known else None
        index = self.positional.index(name)
        if [each.star for each in given] == ["*"]:
            is_method = self.positional[0] == "self"
            return expression(f"_0[{index - is_method}]", given[0].value), False
        # Counted from the end, since a method's `self` is not among those of the call.
        index -= len(self.positional) - len(given)
        is_plain = index >= 0 and not any(each.star for each in given)
        return (given[index].value, True) if is_plain else None


def _calls_named(source: Source | None, name: str) -> list[cst.Call]:
    return [each for each in source.find(cst.Call) if callee_name(each) == name] if source else []


def call_sites(project: Project, calls: Sequence[CapturedCall]) -> Iterator[CallSite]:
    by_position = defaultdict(list)
    for call in calls:
        by_position[call.position].append(call)
    for position, own in by_position.items():
        if position is None or (node := _call_at(project, position)) is None:
            continue
        alike = _calls_named(project.source(position[0]), callee_name(node))
        leaves = [Arguments(Signature(None), (), each.arguments).leaves for each in own]
        always = set.intersection(*map(set, leaves))
        yield CallSite(
            position,
            (callee_name(node), alike.index(node), len(alike)),
            own[0].positional,
            frozenset(n for n in always if all(isinstance(each[n], ARRAYS) for each in leaves)),
            frozenset(n for n in always if all(type(each[n]) in (int, float) for each in leaves)),
            frozenset(
                name
                for call, each in zip(own, leaves, strict=True)
                for name, value in each.items()
                if torch.is_tensor(value) and len(call.receivers.get(id(value), ())) > 1
            ),
        )


def _call_at(project: Project, position: Position) -> cst.Call | None:
    file, line, byte = position
    if (source := project.source(file)) is None:
        return None
    text = "".join(source.module.code.split("\n")[line - 1 : line])
    end = line, len(text.encode()[:byte].decode(errors="ignore"))
    places = ((each, source.places[each].end) for each in source.find(cst.Call, line))
    return next((each for each, at in places if (at.line, at.column) == end), None)


@dataclass(frozen=True)
class CompileSite:
    """One use of `torch.compile`: by its number in a file of the user's, or else in a library."""

    file: str
    index: int | None
    #: The `id` of the backend of each callable that it compiled.
    backends: frozenset[int]

    @property
    def library(self) -> str:
        return library_of(self.file)

    def node(self, project: Project) -> cst.BaseExpression | None:
        source = project.source(self.file)
        return None if source is None or self.index is None else compiles(source)[self.index]


#: Gives the file and the line at which a backend, by its `id`, was made.
Places = Mapping[int, tuple[str, int]]


def compile_sites(project: Project, places: Places) -> list[CompileSite]:
    backends = defaultdict(set)
    for backend, (file, line) in places.items():
        source = project.source(file)
        nodes = compiles(source) if source else []
        here = [n for n, node in enumerate(nodes) if source and source.spans(node, line)]
        backends[file, here[0] if len(here) == 1 else None].add(backend)
    return [CompileSite(file, index, frozenset(ids)) for (file, index), ids in backends.items()]


def compiles(source: Source) -> list[cst.BaseExpression]:
    """Each call of `torch.compile` or of a module's `compile`, and each bare use as a decorator."""
    from_torch = (each for each in source.find(cst.ImportFrom) if each.module)
    aliases = {
        each.evaluated_alias or "compile"
        for statement in from_torch
        if code(statement.module) == "torch" and not isinstance(statement.names, cst.ImportStar)  # type: ignore[arg-type]
        for each in statement.names
        if each.evaluated_name == "compile"
    }

    def is_compile(node: cst.CSTNode) -> bool:
        if isinstance(node, cst.Attribute):
            return node.attr.value == "compile" and code(node.value) not in ("re", "regex")
        return isinstance(node, cst.Name) and node.value in aliases

    def is_use(node: cst.CSTNode) -> bool:
        if isinstance(node, cst.Call):
            return is_compile(node.func)
        return isinstance(source.parents[node], cst.Decorator) and is_compile(node)

    return [each for each in source.find(cst.BaseExpression) if is_use(each)]  # type: ignore[type-abstract]
