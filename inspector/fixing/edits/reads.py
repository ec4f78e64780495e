"""Edits of lines that take data out of a tensor, or that ask for a break."""

from collections.abc import Iterator
from typing import Any

import libcst as cst

from inspector.analysis.remedies import breaks
from inspector.fixing.edits.edit import LineEdit
from inspector.fixing.source import Project, Source, callee_name, code, expression

# `detach`, because no gradient flows through a Python number either.
_CONVERSIONS = {"float": "_0.detach()", "int": "_0.detach().long()", "bool": "_0.bool()"}


class KeepTensor(LineEdit, carries_out=[breaks.ReadOutside]):
    wording = "Keep the value a tensor in {self.line}."

    def apply(self, project: Project) -> Iterator[Project]:
        if (source := project.source(self.at.file)) is None:
            return
        calls = source.find(cst.Call, self.at.line)
        items = [c for c in calls if isinstance(c.func, cst.Attribute) and callee_name(c) == "item"]
        casts = [c for c in calls if code(c.func) in _CONVERSIONS and len(c.args) == 1]
        new = {call: _as_tensor(source, call) for call in items or casts}
        if new:
            yield project.edited({self.at.file: new})  # type: ignore[dict-item]


def _as_tensor(source: Source, call: Any) -> cst.BaseExpression:
    if isinstance(call.func, cst.Name):
        return expression(_CONVERSIONS[call.func.value], call.args[0].value)
    is_tested = isinstance(source.parents[call], cst.Comparison | cst.ComparisonTarget | cst.If)
    return call.func.value if is_tested else expression("_0.detach()", call.func.value)


class RemoveBreak(LineEdit, carries_out=[breaks.RemoveBreak]):
    wording = "Remove {self.line}."
    may_change_results = False

    def apply(self, project: Project) -> Iterator[Project]:
        source = project.source(self.at.file)
        for call in source.find(cst.Call, self.at.line) if source else ():
            assert source is not None
            if callee_name(call) == "graph_break" and (line := source.statement(call)):
                yield project.edited({self.at.file: {line: []}})
