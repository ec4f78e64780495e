"""Printing and logging, put off until the graph has run."""

from collections.abc import Iterator
from typing import Any

import libcst as cst
from libcst import matchers as m

from inspector.analysis.remedies import breaks
from inspector.fixing.changes import Statement
from inspector.fixing.edits import purity
from inspector.fixing.edits.edit import LineEdit, Unproven
from inspector.fixing.source import (
    Project,
    Source,
    callee_name,
    code,
    defined_before,
    inside,
    substituted,
    variables,
)
from inspector.model import Location

_DEFER = "torch._dynamo.config.reorderable_logging_functions.add({})"
_PRINTERS = {"print", "pprint", "debug", "info", "warning", "warn", "error", "log", "write"}
# These take data out of a tensor, so they must wait too.
_READS = {"item", "tolist", "numpy", "cpu", "format", "float", "int", "round", "str", "repr"}


def printing_call(source: Source, line: int) -> cst.Call | None:
    """The call of a statement that does nothing but print or log."""
    calls = (each.value for each in source.find(cst.Expr, line))
    return next((c for c in calls if isinstance(c, cst.Call) and callee_name(c) in _PRINTERS), None)


def require_no_later_write(project: Project, at: Location) -> None:
    """A print that is put off shows a tensor as it is at the end, on lines that no call ran too."""
    source = project.source(at.file)
    call = source and printing_call(source, at.line)
    function = source and call and source.enclosing(call, cst.FunctionDef)
    if source and call and function:
        for name in variables(call):
            for write in purity.writes_into(function, name.value):
                if source.places[write].start.line > at.line:
                    raise Unproven(
                        f"A later line writes into `{name.value}`, before it is printed."
                    )


class DeferPrinting(LineEdit, carries_out=[breaks.LogOutside], another_way=[breaks.BreakRemedy]):
    """Dynamo can put off any function whose arguments are tensors and constants."""

    wording = "Move {self.line} into a function that runs after the graph."

    def apply(self, project: Project) -> Iterator[Project]:
        source = project.source(self.at.file)
        call = source and printing_call(source, self.at.line)
        function = source and call and source.enclosing(call, cst.FunctionDef)
        if not (source and call and function):
            return
        require_no_later_write(project, self.at)
        name = source.unused(f"report_{function.name.value.strip('_')}")
        parameters: dict[str, str] = {}
        given = _computed(call, _locals(source, call))
        for each in given:
            is_name = isinstance(each, cst.Name)
            parameters.setdefault(code(each), code(each) if is_name else f"value{len(parameters)}")
        body = substituted(call, {each: cst.Name(parameters[code(each)]) for each in given})
        # Dynamo would otherwise try to compile the printing when it runs, and break there again.
        definition = (
            f"@torch._dynamo.run\ndef {name}({', '.join(parameters.values())}):\n    {code(body)}\n"
        )
        top = source.top_level(call)
        new: dict[Any, Any] = {
            call: cst.parse_expression(f"{name}({', '.join(parameters)})"),
            top: defined_before(top, definition, _DEFER.format(name)),
        }
        added = (Statement(self.at.file, each) for each in (definition, _DEFER.format(name)))
        yield project.edited({self.at.file: new}, *added)


def _locals(source: Source, node: cst.CSTNode) -> set[str]:
    names: set[str] = set()
    for function in (each for each in source.around(node) if isinstance(each, cst.FunctionDef)):
        names.update(each.name.value for each in inside(function, cst.Param))
        for kind in (cst.AssignTarget, cst.AugAssign, cst.AnnAssign, cst.For, cst.NamedExpr):
            targets = (each.target for each in inside(function, kind))  # type: ignore[attr-defined]
            names.update(name.value for each in targets for name in variables(each))
    return names


def _computed(node: cst.CSTNode, local: set[str], is_outer: bool = True) -> list[cst.CSTNode]:
    """The largest parts of a call that the graph works out, and must hand on."""
    if not any(each.value in local for each in variables(node)):
        return []
    waits = any(callee_name(each) in _READS for each in inside(node, cst.Call))
    # Dynamo cannot hand on a `torch.Size`, so the function reads it from the tensor.
    waits = waits or any(each.attr.value == "shape" for each in inside(node, cst.Attribute))
    is_text = m.findall(node, m.FormattedString() | m.SimpleString() | m.Dict())
    is_whole = isinstance(node, cst.Name | cst.Attribute | cst.Subscript) or not is_text
    if isinstance(node, cst.BaseExpression) and is_whole and not (is_outer or waits):
        return [node]
    parts = list(node.children)
    if isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute):
        parts = [node.func.value, *node.args]
    elif isinstance(node, cst.Arg | cst.Attribute):
        parts = [node.value]
    return [each for part in parts for each in _computed(part, local, False)]
