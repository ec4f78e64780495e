"""A mask in place of a selection, where only the sum or the mean of it is used."""

from collections.abc import Iterator
from typing import Any

import libcst as cst

from inspector.analysis.remedies import breaks
from inspector.fixing.edits import purity
from inspector.fixing.edits.edit import LineEdit
from inspector.fixing.source import (
    Project,
    Source,
    atom,
    callee_name,
    code,
    expression,
    inlined,
    inside,
    substituted,
    variables,
)

Expression = cst.BaseExpression


class MaskInstead(LineEdit, carries_out=[breaks.MaskInsteadOfSelecting]):
    wording = "Mask with `torch.where` for {self.line}, so that the shape stays fixed."

    def apply(self, project: Project) -> Iterator[Project]:
        if (source := project.source(self.at.file)) is None:
            return
        nodes = source.find(cst.BaseExpression, self.at.line)  # type: ignore[type-abstract]
        masks = {code(found[1]): found[1] for found in map(_selection, nodes) if found}
        for mask in masks.values():
            # The mask may have the tensor's shape, or choose its rows.
            for by_rows in (False, True):
                if new := self._rewrite(source, mask, by_rows):
                    yield project.edited({self.at.file: new})

    def _rewrite(self, source: Source, mask: Expression, by_rows: bool) -> dict[Any, Any]:
        scope = source.enclosing(mask, cst.FunctionDef) or source.statement(mask)
        if scope is None:
            return {}
        held, new = _held_selections(scope, mask)
        for call in inside(scope, cst.Call):
            operand = _reduced(call)
            whole = operand and inlined(operand, held)
            if whole and (chosen := _selections_in(whole, mask)):
                new[call] = self._masked(callee_name(call), whole, chosen, mask, by_rows)
        rest = substituted(scope, new)
        is_complete = not any(each.value in held for each in variables(rest))
        return new if is_complete and any(isinstance(each, cst.Call) for each in new) else {}

    def _masked(self, how: str, whole: Any, chosen: list[Any], mask: Any, by_rows: bool) -> Any:
        tensors = [found[0] for found in map(_selection, chosen) if found]
        keep = expression("_0[:, None]", mask) if by_rows else mask
        count = expression("_0.expand_as(_1).sum()" if by_rows else "_0.sum()", keep, tensors[0])
        if how in ("len", "numel"):
            return expression("_0.sum()", mask) if how == "len" else count
        # What is masked out may be NaN or zero, and its gradient would then be NaN.
        is_guarded = whole not in chosen
        template = "torch.where(_1, _0, 1)" if is_guarded else "_0"
        stand_ins = [atom(expression(template, each, keep)) for each in tensors]
        values = substituted(whole, dict(zip(chosen, stand_ins, strict=True)))
        values = values.with_changes(lpar=[], rpar=[])
        total = expression("torch.where(_0, _1, 0).sum()", keep, values)
        return total if how == "sum" else atom(expression("_0 / _1", total, count))


def _selection(node: cst.CSTNode) -> tuple[Expression, Expression] | None:
    """The tensor and what may be its mask."""
    match node:
        case cst.Subscript(slice=[cst.SubscriptElement(slice=cst.Index(value=mask))]):
            is_literal = purity.is_constant(mask) or isinstance(mask, cst.BaseString)
            return None if is_literal else (node.value, mask)
        case cst.Call() if callee_name(node) == "masked_select":
            given = purity.receiver(node) + [each.value for each in node.args]
            return (given[0], given[1]) if len(given) == 2 else None
    return None


def _selections_in(node: Expression, mask: Expression) -> list[Expression]:
    """Empty unless the expression works on each selected element apart."""
    parts = purity.shapers(node)
    return [p for p in parts if (found := _selection(p)) and code(found[1]) == code(mask)]


def _reduced(call: cst.Call) -> Expression | None:
    given = purity.receiver(call) + [each.value for each in call.args]
    is_known = callee_name(call) in ("sum", "mean", "numel") and isinstance(
        call.func, cst.Attribute
    )
    return given[0] if len(given) == 1 and (is_known or code(call.func) == "len") else None


def _held_selections(scope: Any, mask: Expression) -> tuple[dict[str, Expression], dict[Any, Any]]:
    """The variables that hold a selection, and the removal of the lines that set them."""
    held: dict[str, Expression] = {}
    removed: dict[Any, Any] = {}
    stores = [code(each.target) for each in inside(scope, cst.AssignTarget)]
    for line in inside(scope, cst.SimpleStatementLine):
        match line.body:
            case [cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))], value=value)]:
                whole = inlined(value, held)
                if _selections_in(whole, mask) and stores.count(name) == 1:
                    held[name], removed[line] = whole, []
    return held, removed
