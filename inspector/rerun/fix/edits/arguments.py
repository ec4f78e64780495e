"""Edits of what a compiled callable is given, at each place that calls it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import libcst as cst

from inspector.analysis.remedies.base import dims_text, listed
from inspector.model import Path
from inspector.rerun.fix.edits.base import (
    Edit,
    Project,
    code,
    defined_before,
    expression,
    inside,
    statements,
)


@dataclass(frozen=True)
class CallSite:
    #: The file, and the line and the byte of it at which the call ends.
    span: tuple[str, int, int]
    #: The parameters that were given by position.
    positional: tuple[str, ...]
    #: The arguments that were tensors or arrays in every call, and those that a call wrote into.
    arrays: frozenset[str]
    written: frozenset[str] = frozenset()

    def call(self, project: Project) -> cst.Call | None:
        file, line, byte = self.span
        if (source := project.source(file)) is None:
            return None
        text = "".join(source.module.code.split("\n")[line - 1 : line])
        end = line, len(text.encode()[:byte].decode(errors="ignore"))
        places = ((each, source.places[each].end) for each in source.find(cst.Call, line))
        return next((each for each, at in places if (at.line, at.column) == end), None)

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


class WrapArguments(Edit):
    names: tuple[str, ...]
    #: `_0` stands for the argument.
    template: str
    sites: tuple[CallSite, ...]
    #: True if the argument is a Python number, and otherwise it is a tensor or an array.
    is_number: bool = False
    wording = "Pass {self.passed} in every call."

    @property
    def passed(self) -> str:
        return listed([f"`{self.template.replace('_0', name)}`" for name in self.names])

    def apply(self, project: Project) -> Iterator[Project]:
        changes: dict[str, dict[Any, Any]] = defaultdict(dict)
        for site in self.sites:
            # A write would go to the copy, and no longer reach the caller's tensor.
            if site.written.intersection(self.names):
                return
            call = site.call(project)
            for name in self.names if call else ():
                value, is_spelt = (call and site.argument(call, name)) or (None, False)
                if value and is_spelt and (name in site.arrays) != self.is_number:
                    changes[site.span[0]][value] = expression(self.template, value)
        if changes:
            yield project.edited(changes)


class MarkSizes(Edit):
    #: Such as `torch._dynamo.mark_dynamic`.
    mark: str
    sizes: tuple[tuple[Path, tuple[int, ...]], ...]
    sites: tuple[CallSite, ...]
    #: Further arguments of the mark, as source.
    options: str = ""
    wording = "Call {self.calls} before every call."

    @property
    def calls(self) -> str:
        return listed([f"`{self._line(path.code, dims)}`" for path, dims in self.sizes])

    def _line(self, tensor: str, dims: tuple[int, ...] | str) -> str:
        which = dims if isinstance(dims, str) else dims_text(dims)
        return f"{self.mark}({tensor}, {which}{self.options})"

    def apply(self, project: Project) -> Iterator[Project]:
        changes: dict[str, dict[Any, Any]] = defaultdict(dict)
        for site in self.sites:
            if call := site.call(project):
                self._mark_at(project, site, call, changes[site.span[0]])
        if any(changes.values()):
            yield project.edited(changes)

    def _mark_at(self, project: Project, site: CallSite, call: Any, new: dict[Any, Any]) -> None:
        source = project.source(site.span[0])
        assert source is not None
        statement = source.statement(call)
        helper = source.unused(self.mark.rpartition("mark_")[2])
        for path, dims in self.sizes:
            name = replace(path, steps=()).code
            value, is_spelt = site.argument(call, name) or (None, False)
            if value is None or not (path.steps or name in site.arrays):
                continue
            if statement and (_is_one_object(value) or not is_spelt):
                line = self._line(code(value) + path.code.removeprefix(name), dims)
                new.setdefault(statement, [statement])[-1:-1] = statements(line)
            elif is_spelt and not path.steps:
                new[value] = expression(f"{helper}(_0, {dims_text(dims)})", value)
                definition = f"def {helper}(tensor, dims):\n"
                definition += f"    {self._line('tensor', 'dims')}\n    return tensor\n"
                self._define(source.top_level(call), definition, new)

    @staticmethod
    def _define(top: Any, definition: str, new: dict[Any, Any]) -> None:
        added = (each for key, held in new.items() if isinstance(held, list) for each in held[:-1])
        if not any(isinstance(each, cst.FunctionDef) for each in added):
            new.setdefault(top, [top])[:0] = defined_before(top, definition)[:-1]


def _is_one_object(value: cst.BaseExpression) -> bool:
    """A mark belongs to a tensor object, and a slice or a call makes a new one each time."""
    if inside(value, cst.Call) or not isinstance(value, cst.Name | cst.Attribute | cst.Subscript):
        return False
    keys = [each.slice for each in inside(value, cst.SubscriptElement)]
    is_view = isinstance(value, cst.Attribute) and value.attr.value in ("T", "mT", "H", "data")
    is_key = (isinstance(k, cst.Index) and isinstance(k.value, cst.SimpleString) for k in keys)
    return all(is_key) and not is_view
