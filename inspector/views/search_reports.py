"""What `inspector fix` and `inspector tune` print."""

from inspector.analysis.findings import findings
from inspector.model import Journal, Repair
from inspector.text import Trimmer
from inspector.views import repairs, report, tunings

_MOST_EDITS = 10
_MOST_ITEMS = 5
_LEFT_OUT = (
    "Long lists are shortened here. The patch file is complete, and --json lists every item."
)


def of_fix(journal: Journal, repair: Repair) -> str:
    trimmer = Trimmer()
    left = [finding for finding in findings(journal) if not finding.proof]
    # The other rejected edits are listed under their finding.
    listed = {attempt for finding in left for attempt in finding.rejected}
    rejected = [each for each in repair.attempts if each.objection and each not in listed]
    reasons = dict.fromkeys(trimmer.line(repairs.rejection(attempt)) for attempt in rejected)
    if repair.patch and repair.proof:
        head = [_edits(repair, trimmer), report.proof_section(repair, trimmer), [repair.note]]
    else:
        head = [[f"Nothing to patch. {repair.note}"]]
    return _joined(
        trimmer,
        *head,
        report.skipped_functions(repair, trimmer),
        trimmer.first(reasons, _MOST_ITEMS, "rejected edits"),
        report.findings_section("Findings that remain", left, trimmer),
    )


def of_tune(journal: Journal) -> str:
    trimmer = Trimmer()
    return _joined(
        trimmer,
        _edits(journal.repair, trimmer, "The fixes. ") if journal.repair else [],
        [tunings.report(journal, trimmer)],
        trimmer.first(map(trimmer.line, journal.notes), _MOST_ITEMS, "notes"),
        [] if journal.tuned_patch else ["Nothing to patch."],
    )


def _edits(repair: Repair, trimmer: Trimmer, title: str = "") -> list[str]:
    if repair.proof is None:
        return []
    kept = (trimmer.code(attempt.edit) for attempt in repair.attempts if not attempt.objection)
    edits = trimmer.first(kept, _MOST_EDITS, "edits")
    return [f"{title}{repairs.verdict(repair.proof)}.", *(f"  {edit}" for edit in edits)]


def _joined(trimmer: Trimmer, *sections: list[str]) -> str:
    texts = ["\n".join(lines) for lines in sections] + [_LEFT_OUT if trimmer.has_cut else ""]
    return "\n\n".join(filter(None, texts))
