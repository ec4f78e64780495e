"""The Diff tab."""

from collections import Counter
from itertools import groupby, zip_longest

from inspector.analysis.diff import (
    Change,
    GuardChange,
    NodeChange,
    graph_changes,
    guard_changes,
    input_changes,
)
from inspector.model import Compilation, Node, NodeKind
from inspector.observe.privacy import shorten
from inspector.views.graph.outline import title
from inspector.views.markup import Child, Element, button, chip, el, fold, message, table
from inspector.views.panels.base import DROPPED, Tab, marked_difference

_MOST_ROWS = 300
_TONES = {
    Change.ADDED: "hit",
    Change.REMOVED: "eager",
    Change.CHANGED: "recompile",
    Change.RETYPED: "compile",
}


def shared_stages(before: Compilation, after: Compilation) -> list[str]:
    theirs = before.stages
    return [
        n for n, stage in after.stages.items() if stage.nodes and n in theirs and theirs[n].nodes
    ]


@Tab("diff", 20, scope="script", group="Recompiles", about="What changed between two compilations")
def diff(before: Compilation, after: Compilation, stage: str) -> dict[str, object]:
    """`stage` names the graph to compare; if either lacks it, the first telling one is used."""
    stages = shared_stages(before, after)
    first = "dynamo" if "dynamo" in stages else next(iter(stages), "")
    stage = stage if stage in stages else first
    parts = []
    if before.backend != after.backend and before.backend and after.backend:
        parts.append(message(f"The backend went from `{before.backend}` to `{after.backend}`."))
    if dropped := [each.id for each in (before, after) if each.dropped]:
        parts.append(message(f"`{dropped[0]}` cannot be compared. {DROPPED}"))
    else:
        compared = {first, stage} if stages else ()
        nodes = {name: graph_changes(before.stages[name], after.stages[name]) for name in compared}
        if stages:
            changes = input_changes(nodes[first])
            parts += [el("h4", "Inputs"), _inputs(changes, before.id, after.id)]
        parts += [el("h4", "Guards"), *_guards(guard_changes(before, after), before.id, after.id)]
        if stages:
            parts += _graph(nodes[stage], after, stage)
        else:
            parts += [el("h4", "Graph"), message("The two have no stage in common.")]
    return {"stages": stages, "stage": stage, "body": parts}


def _pair(before: str, after: str) -> list[Child]:
    if not (before and after):
        return [before and el("del", before), after and el("ins", after)]
    return [el("span", *side) for side in marked_difference(before, after)]


def _inputs(changes: list[NodeChange], before: str, after: str) -> Element:
    if not changes:
        return message("The inputs have the same types.")
    rows = []
    for row in changes:
        old, new = (node.type or "present" if node else "" for node in (row.before, row.after))
        name = next(title(node) for node in (row.after, row.before) if node)
        rows.append([el("code", name), *(el("span.mono", side) for side in _pair(old, new))])
    return table(["input", before, after], rows, 60)


def _guards(changes: list[GuardChange], before: str, after: str) -> list[Element]:
    def listed(changes: list[GuardChange]) -> Element:
        rows = []
        for change in changes:
            texts = [[t.replace("`", "") for t in side] for side in (change.before, change.after)]
            if change.name == "settings":
                texts = _unlike_settings(*texts)
            pairs = [_pair(old, new) for old, new in zip_longest(*texts, fillvalue="")]
            sides = [el("div", *(el("div", pair[side]) for pair in pairs)) for side in (0, 1)]
            rows.append([el("code", change.name), *sides])
        return table(["variable", before, after], rows, 60)

    own = [change for change in changes if not change.boilerplate]
    rest = [change for change in changes if change.boilerplate]
    parts = [listed(own) if own else message("The guards on your variables are the same.")]
    if rest:
        parts.append(fold(f"{len(rest):,} on library internals", listed(rest)))
    return parts


def _unlike_settings(before: list[str], after: list[str]) -> list[list[str]]:
    """One guard lists a dozen settings, among which the one that changed would be lost."""
    old, new = ([each for text in side for each in text.split("; ")] for side in (before, after))
    return [[each for each in old if each not in new], [each for each in new if each not in old]]


def _graph(changes: list[NodeChange], after: Compilation, stage: str) -> list[Element]:
    counts = Counter(row.change for row in changes)
    chips = [
        chip(f"{counts[change]:,} {change}", tone)
        for change, tone in _TONES.items()
        if counts[change]
    ]
    heading = el(".heading", el("h4", f"Graph at {stage}"), *chips)
    if not chips:
        return [heading, message("The graphs are the same, apart from their numbering.")]
    # A new size retypes nearly every node, which must not crowd out a new operation.
    quiet = {Change.SAME}
    if len(changes) - counts[Change.SAME] > _MOST_ROWS and len(chips) > 1:
        quiet.add(Change.RETYPED)
    rows: list[list[Child]] = []
    for is_quiet, run in groupby(changes, key=lambda row: row.change in quiet):
        group = list(run)
        if is_quiet and len(group) > 1:
            retyped = any(row.change == Change.RETYPED for row in group)
            text = f"{len(group):,} {'same or retyped' if retyped else 'the same'}"
            rows.append([el("span.dim", f"… {text}"), "", "", ""])
        else:
            rows += [_row(row, after.id, stage) for row in group[:_MOST_ROWS]]
    return [heading, table(["node", "was", "now", ""], rows, _MOST_ROWS)]


def _row(row: NodeChange, compilation: str, stage: str) -> list[Child]:
    old, new = (_describe(node, row.change) for node in (row.before, row.after))
    name: Child = title(row.before) if row.before else None
    if row.after:
        selection = {"compilation": compilation, "stage": stage, "node": row.after.name}
        name = button("link", selection, title(row.after), data_tab="graph")
    if row.change == Change.SAME:
        return [name, el("span.mono.dim", old), el("span.mono.dim", new), ""]
    sides = (el("span.mono", side) for side in _pair(old, new))
    return [name, *sides, chip(row.change, _TONES[row.change])]


def _describe(node: Node | None, change: Change) -> str:
    if node is None:
        return ""
    if change in (Change.SAME, Change.RETYPED) or node.kind in (NodeKind.INPUT, NodeKind.CONSTANT):
        return shorten(node.type, 160)
    arguments = ", ".join(filter(None, [*node.inputs, node.arguments]))
    return shorten(f"({arguments}){' → ' if node.type else ''}{node.type}", 160)
