"""The dashboard's list of findings, with the patch and the proof of those that are mended."""

from collections.abc import Sequence

from inspector.model import Finding, Journal, Proof, Repair
from inspector.views import repairs, wording
from inspector.views.markup import Element, button, chip, el, fold, patch_block, prose, table
from inspector.views.overview import built_by

_OPEN = 4
_MOST = 100
_TONES = dict.fromkeys(["error", "failed_node", "differs_from_eager", "mismatch"], "error")
_TONES |= dict.fromkeys(
    ["slower_than_eager", "recompile_limit", "near_limit", "uncompiled", "ignored_hook"], "eager"
)


def findings_list(findings: Sequence[Finding], journal: Journal) -> list[Element]:
    first_calls, repair = built_by(journal), journal.repair
    mended = [_row(each, journal, first_calls) for each in findings if each.proof][:_MOST]
    left = [each for each in findings if not each.proof]
    rows = [_row(each, journal, first_calls) for each in left[:_MOST]]
    if len(left) > _MOST:
        rows.append(prose(f"… and {len(left) - _MOST:,} more in `findings`", "p.dim"))
    if len(rows) > _OPEN + 1:
        rows = [*rows[:_OPEN], fold(f"{len(left) - _OPEN:,} more findings", *rows[_OPEN:])]
    if repair:
        rows += [prose(each, "p.unmended") for each in repairs.skipped(repair)]
    if repair and repair.patch and repair.proof:
        return [*mended, _proof(repair, repair.patch, repair.proof), *rows]
    if repair and not journal.tunings:
        rows.append(prose(f"No patch. {repair.note}", "p.unmended"))
    return rows


def _row(finding: Finding, journal: Journal, first_calls: dict[str, int]) -> Element:
    label = chip(repairs.UNTRIED) if finding.is_untried else None
    if finding.proof:
        label = chip("✓ proven", "hit")
    parts = (
        chip(finding.kind.replace("_", " "), _TONES.get(finding.kind, "recompile")),
        el("span.says", prose(finding.message), " ", prose(finding.fix, "span.dim"), " ", label),
        el("span.dim.cost", wording.duration(finding.seconds) if finding.seconds else ""),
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
        row = button("finding", at, *parts, data_tab="graph" * is_break)
    else:
        row = (
            button("finding", {}, *parts, data_tab="breaks") if is_break else el(".finding", *parts)
        )
    if not finding.rejected:
        return row
    reasons = (prose(f"{each.edit} {each.objection}", "p") for each in finding.rejected)
    title = f"{wording.counted(len(finding.rejected), 'suggestion')}, not in the patch"
    return el(".tried", row, fold(title, *reasons))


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
