"""The tabs that are lists and tables."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from inspector.model import Break, BreakKind, Compilation, Dispatch, Guard, Journal, Mutation
from inspector.views import wording
from inspector.views.markup import (
    Child,
    Element,
    button,
    chip,
    el,
    fold,
    message,
    place,
    prose,
    table,
)
from inspector.views.outline import short_op

_BREAK_NAMES = {
    BreakKind.DATA_BRANCH: "branch on data",
    BreakKind.ITEM: "tensor to Python",
    BreakKind.DYNAMIC_SHAPE: "size from data",
    BreakKind.SIDE_EFFECT: "side effect",
    BreakKind.UNTRACEABLE_CALL: "untraceable call",
    BreakKind.EXPLICIT: "explicit",
    BreakKind.OTHER: "other",
}
DROPPED = "Its graphs and guards were let go. To keep more, raise `Inspector.max_compilations`."


def guards(compilation: Compilation) -> list[Element]:
    parts = _symbols(compilation)
    if not compilation.guards:
        text = DROPPED if compilation.dropped else "No guards were seen for this compilation."
        return [*parts, message(text)]
    own = [guard for guard in compilation.guards if not guard.boilerplate]
    rest = [guard for guard in compilation.guards if guard.boilerplate]
    blamed = {name for cause in compilation.causes for name in (cause.name, *cause.also)}
    if own:
        parts += [el("h4", "A call hits this entry only if"), _guard_table(own, blamed)]
    if rest:
        summary = f"{wording.counted(len(rest), 'check')} on library internals"
        parts.append(fold(summary, _guard_table(rest, set())))
    raw = list(dict.fromkeys(guard.raw for guard in compilation.guards if guard.raw))
    if raw:
        more = [f"… and {len(raw) - 500:,} more"] if len(raw) > 500 else []
        lines = [*(wording.shortened(line, 400) for line in raw[:500]), *more]
        parts.append(fold("Raw guards", el("pre.pre", "\n".join(lines))))
    return parts


def _guard_table(guards: list[Guard], blamed: set[str]) -> Element:
    by_name: dict[str, list[Guard]] = {}
    for guard in guards:
        by_name.setdefault(guard.name, []).append(guard)
    rows = [
        [
            el(
                "span",
                el("code", name),
                " ",
                chip("changed", "recompile") if name in blamed else "",
            ),
            el("div", *(prose(text, "div") for text in dict.fromkeys(g.text for g in group))),
            place(next((guard.location for guard in group if guard.location), None)),
        ]
        for name, group in sorted(by_name.items(), key=lambda item: item[0] not in blamed)
    ]
    return table(["variable", "condition", "read at"], rows)


def _symbols(compilation: Compilation) -> list[Element]:
    rows = [[el("code", name), prose(size)] for name, size in compilation.symbols.items()]
    return [el("h4", "Symbolic sizes"), table(["symbol", "stands for"], rows)] if rows else []


def time_spent(compilation: Compilation) -> list[Element]:
    facts = [compilation.backend, compilation.device, wording.disk_cache(compilation.disk_cache)]
    took = f"took {wording.duration(compilation.seconds)}" if compilation.seconds else ""
    heading = el(
        ".heading",
        el("span", el("b", compilation.id), " ", el("code", compilation.function), f" {took}"),
        el("span.dim", " · ".join(filter(None, facts))),
        place(compilation.location),
    )
    total = sum(compilation.timings.values())
    if not total:
        return [heading, message("The phases of this compile were not timed.")]
    rows = [
        el(
            ".phase",
            el("span", phase),
            el("span", el("span.bar", style=f"width:{100 * seconds / total:.1f}%")),
            el("span.cost", wording.duration(seconds)),
            el("span.cost.dim", f"{seconds / total:.0%}"),
        )
        for phase, seconds in compilation.timings.items()
    ]
    return [heading, el(".phases", *rows)]


def breaks(journal: Journal) -> list[Element]:
    if not journal.breaks:
        return [message("No graph break was seen.")]
    sites = sorted(journal.breaks, key=lambda site: (site.internal, not site.skipped))
    return [_break(site, journal) for site in sites[:500]]


def _break(site: Break, journal: Journal) -> Element:
    location = site.location
    showing = [
        each.id
        for each in journal.compilations
        if location and location.file in each.sources and each.function == site.function
    ]
    reason, _, more = site.reason.strip().partition("\n")
    return el(
        ".card",
        el(
            ".heading",
            chip(_BREAK_NAMES[site.kind], "plain" if site.internal else "eager"),
            place(location, showing[0] if showing else None),
            prose(f"in `{site.function}`", "span.dim") if site.function else None,
            prose(f"caused by `{site.culprit}`") if site.culprit else None,
            el("span.dim", "torch breaks here by design") if site.internal else None,
        ),
        el("pre.pre", location.code) if location and location.code else None,
        prose(f"All of `{site.skipped}` runs uncompiled because of this break.", "p.loud")
        if site.skipped
        else None,
        prose(reason, "p"),
        fold("More from torch", el("pre.pre.wrap", more.strip())) if more.strip() else None,
    )


def schemas(compilation: Compilation) -> list[Element]:
    if not compilation.mutations:
        nothing = "No operation in this compilation writes into a tensor."
        return [message(DROPPED if compilation.dropped else nothing)]
    return [_mutation(each, compilation.id) for each in compilation.mutations[:500]]


def _mutation(mutation: Mutation, compilation: str) -> Element:
    if mutation.copied is None:
        fate = chip("inductor's graph not seen")
    elif mutation.copied:
        fate = chip(f"copy left{': ' if mutation.size else ''}{mutation.size}", "recompile")
    else:
        fate = chip("back in place", "hit")
    kind = f"the {mutation.target_kind} " if mutation.target_kind else ""
    became = [el("code", op) for op in mutation.became]
    return el(
        ".card",
        el(
            ".heading",
            _node_link(compilation, mutation.node, el("b", mutation.op)),
            prose(f"writes {kind}`{mutation.target}`"),
            fate,
            place(mutation.location, compilation),
        ),
        schema_pair(
            mutation.schema,
            mutation.functional_schema,
            became=el("span.chips", *became) if became else None,
        ),
    )


def schema_pair(original: str, functional: str, **more: Child) -> Element:
    """Two schemas, one above the other, with their differences marked."""
    facts: dict[str, Child] = {"schema": original and el("code.schema", original)}
    if functional and functional != original:
        old, new = marked_difference(original, functional)
        facts = {"schema": el("code.schema", *old), "functional": el("code.schema", *new)}
    rows = (el("div", el("dt", k), el("dd", v)) for k, v in (facts | more).items() if v)
    return el("dl.facts", *rows)


def marked_difference(before: str, after: str) -> tuple[list[Child], list[Child]]:
    old, new = (re.findall(r"\(\w+!?\)|\w+|\W", text) for text in (before, after))
    left: list[Child] = []
    right: list[Child] = []
    for tag, i, j, k, m in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        gone, come = "".join(old[i:j]), "".join(new[k:m])
        left.append(gone if tag == "equal" else gone and el("del", gone))
        right.append(come if tag == "equal" else come and el("ins", come))
    return left, right


def _node_link(compilation: str, node: str, label: Child) -> Child:
    selection = {"compilation": compilation, "stage": "dynamo", "node": node}
    return button("link", selection, label, data_tab="graph") if node else label


def dispatch(compilation: Compilation) -> list[Element]:
    modes = [el("code", name) for name in compilation.modes] or [el("span.dim", "empty")]
    stack = el(".heading", el("b", "Mode stack"), *modes)
    if len(compilation.modes) > 1:
        stack.append(el("span.dim", "outermost first; the last is offered an op first"))
    if not compilation.dispatches:
        nothing = "No op was seen to be offered to a `__torch_function__` handler."
        return [stack, message(DROPPED if compilation.dropped else nothing)]
    head = ["op", "offered to", "answer", "graph nodes", "at"]
    return [stack, table(head, _offers(compilation.dispatches, compilation.id))]


def _offers(dispatches: Sequence[Dispatch], compilation: str) -> list[list[Child]]:
    rows: list[list[Child]] = []
    last: Dispatch | None = None
    for offer in dispatches:
        continues = bool(offer.depth) or (last is not None and last.declined)
        is_same = last is not None and continues and offer.op == last.op
        rows.append(
            [
                "" if is_same else el("code", short_op(offer.op)),
                el(
                    "span",
                    "↳ " if continues else "",
                    el("b", offer.handler),
                    el("span.dim", f" {offer.handler_kind}"),
                    style=f"padding-left:{max(offer.depth - 1, 0)}em",
                ),
                chip("NotImplemented", "recompile") if offer.declined else chip("handled", "hit"),
                el("span.chips", *(_node_link(compilation, n, n) for n in offer.nodes[:12])),
                None if is_same else place(offer.location, compilation),
            ]
        )
        last = offer
    return rows


def rewrites(compilation: Compilation) -> list[Element]:
    if not compilation.rewrites:
        return [message("No PyTensor rewrite was seen.")]
    rows = [
        [
            el("b.rewrite", each.name),
            el("code", wording.shortened(each.before, 200)),
            el("code", wording.shortened(each.after, 200)),
            place(each.location, compilation.id),
        ]
        for each in compilation.rewrites
    ]
    return [table(["rewrite", "replaced", "with", "at"], rows)]
