"""The dashboard's list of findings, with the patch and the proof of those that are fixed."""

from collections.abc import Sequence

from inspector.model import Finding, Journal, Proof, Repair
from inspector.views import manual, repairs, wording
from inspector.views.markup import (
    Element,
    button,
    chip,
    el,
    fold,
    pasteable,
    patch_block,
    prose,
    table,
)
from inspector.views.overview import built_by

_OPEN = 3
_MOST = 100
_TONES = dict.fromkeys(["error", "failed_node", "differs_from_eager", "mismatch"], "error")
_TONES |= dict.fromkeys(
    ["slower_than_eager", "recompile_limit", "near_limit", "uncompiled", "ignored_hook"], "eager"
)


def findings_list(findings: Sequence[Finding], journal: Journal) -> list[Element]:
    first_calls, repair = built_by(journal), journal.repair
    fixed = [_row(each, journal, first_calls) for each in findings if each.proof][:_MOST]
    left = [each for each in findings if not each.proof]
    rows = [_row(each, journal, first_calls) for each in left[:_MOST]]
    if len(left) > _MOST:
        rows.append(prose(f"… and {len(left) - _MOST:,} more in `findings`", "p.dim"))
    if len(rows) > _OPEN + 1:
        rows = [*rows[:_OPEN], fold(f"{len(left) - _OPEN:,} more findings", *rows[_OPEN:])]
    if repair:
        rows += [prose(each, "p.unmended") for each in repairs.skipped(repair)]
    if repair and repair.patch and repair.proof:
        return [*fixed, _proof(repair, repair.patch, repair.proof), *rows]
    if repair and not journal.tunings:
        rows.append(prose(f"No patch. {repair.note}", "p.unmended"))
    return rows


def _row(finding: Finding, journal: Journal, first_calls: dict[str, int]) -> Element:
    rejected = None
    if finding.rejected:
        reasons = (prose(f"{each.edit} {each.objection}", "p") for each in finding.rejected)
        title = f"{wording.counted(len(finding.rejected), 'suggestion')}, not in the patch"
        rejected = fold(title, *reasons)
    advice = el(
        ".advice",
        _fix(finding) if finding.fix else None,
        pasteable(finding.code) if finding.code else None,
        rejected,
        _manual_entry(finding.kind),
    )
    return el(".finding", _problem(finding, journal, first_calls), advice)


def _problem(finding: Finding, journal: Journal, first_calls: dict[str, int]) -> Element:
    """What happened. If there is a graph or a break to show for it, this is a button."""
    cost = f"cost {wording.duration(finding.seconds)}" if finding.seconds else ""
    parts = (
        chip(finding.kind.replace("_", " "), _TONES.get(finding.kind, "recompile")),
        prose(finding.message, "span.says"),
        el("span.dim.cost", cost, title="The time that this problem cost"),
    )
    is_site = any(s.location and s.location == finding.location for s in journal.breaks)
    is_break = is_site and finding.kind in ("graph_break", "uncompiled")
    if journal.compilation(finding.compilation):
        at: dict[str, object] = {
            "call": first_calls.get(finding.compilation),
            "compilation": finding.compilation,
        }
        if is_break and finding.location:
            at |= {"file": finding.location.file, "line": finding.location.line}
        return button("problem", at, *parts, data_tab="graph" if is_break else None)
    if is_break:
        return button("problem", {}, *parts, data_tab="breaks")
    return el(".problem", *parts)


def _fix(finding: Finding) -> Element:
    status = None
    if finding.proof:
        status = el("span.chip.hit", "✓ proven", title="The patch was run, with the same results")
    elif finding.is_untried:
        status = el("span.chip.plain", repairs.UNTRIED, title="This advice has not been run")
    label = "Advice: " if finding.accepts else "Fix: "
    return el("p", el("b", label), prose(finding.fix), " ", status)


def _manual_entry(kind: str) -> Element | None:
    if not (entry := manual.entry(kind)):
        return None
    summary = el("summary", "Explain", title=f"The manual's entry for {kind}")
    source = el("p.dim", f"From the manual, {manual.PAGE}#{kind}")
    return el("details.manual", summary, el(".manual-entry", *entry, source))


def _proof(repair: Repair, patch: str, proof: Proof) -> Element:
    action = el("button.action", "Put the fix in a new cell", type="button")
    figures = [(name, old, el("b", new)) for name, old, new in repairs.figures(proof)]
    return el(
        ".proof",
        el(
            ".heading",
            el(f"span.verdict.{'recompile' if proof.is_slower else 'hit'}", repairs.verdict(proof)),
            el("span.end", action, data_cell=repair.cell) if repair.cell else None,
        ),
        el(
            ".evidence",
            patch_block(patch),
            el(
                ".figures",
                table(["", "before", "after"], figures),
                el("p.dim", f"{repairs.compared(proof)} {repair.note}"),
            ),
        ),
        fold("The cell that applies it", el("pre.pre", repair.cell)) if repair.cell else None,
    )
