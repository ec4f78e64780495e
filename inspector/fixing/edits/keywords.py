"""Sets and removes the keyword arguments of a call, and keeps its layout."""

import libcst as cst

from inspector.fixing.edits.edit import Unproven
from inspector.fixing.source import code, keyword, substituted


def with_keyword(node: cst.BaseExpression, name: str, value: str) -> cst.Call | None:
    """A call, or a bare decorator, with an argument set. None if it has that value already."""
    option = keyword(name, value)
    if not isinstance(node, cst.Call):
        return cst.Call(node, [option])
    for each in node.args:
        if each.keyword and each.keyword.value == name:
            is_new = code(each.value) != value
            return substituted(node, {each.value: option.value}) if is_new else None
    if any(each.star == "**" for each in node.args):
        raise Unproven(f"Its options come from a dict, which may hold `{name}` already.")
    if not node.args:
        return node.with_changes(args=[option])
    # The new last argument takes over the old one's ending, which may be a comma and a new line.
    *others, last = node.args
    ending = {"comma": last.comma, "whitespace_after_arg": last.whitespace_after_arg}
    is_spread = isinstance(node.whitespace_before_args, cst.ParenthesizedWhitespace)
    has_comma = isinstance(last.comma, cst.Comma)
    gap = node.whitespace_before_args if is_spread and has_comma else cst.SimpleWhitespace(" ")
    if isinstance(gap, cst.ParenthesizedWhitespace):
        # A comment at the end of the old last line stays with its argument.
        own = last.comma.whitespace_after  # type: ignore[union-attr]
        gap = gap.with_changes(
            first_line=getattr(own, "first_line", gap.first_line), empty_lines=[]
        )
        if isinstance(own, cst.ParenthesizedWhitespace):
            ending["comma"] = cst.Comma(
                whitespace_after=own.with_changes(first_line=cst.TrailingWhitespace())
            )
    last = last.with_changes(
        comma=cst.Comma(whitespace_after=gap), whitespace_after_arg=cst.SimpleWhitespace("")
    )
    return node.with_changes(args=[*others, last, option.with_changes(**ending)])


def without_keyword(node: cst.BaseExpression, name: str) -> cst.BaseExpression:
    if not isinstance(node, cst.Call):
        return node
    kept = [each for each in node.args if not (each.keyword and each.keyword.value == name)]
    if kept and kept[-1] is not (last := node.args[-1]):
        kept[-1] = kept[-1].with_changes(
            comma=last.comma, whitespace_after_arg=last.whitespace_after_arg
        )
    return node.with_changes(args=kept)
