"""What is worth acting on in a recording, worst first."""

from inspector.analysis.findings import (
    breaks,
    collectives,
    copies,
    cudagraphs,
    disk_cache,
    errors,
    exports,
    hazards,
    limits,
    proofs,
    ranks,
    recompiles,
    roots,
    skips,
    slow_compiles,
    speed,
    toolchain,
)
from inspector.model import Finding, Journal

# A missing or a wrong result is worse than a slow one.
_FIRST = {"error": 0, "failed_node": 0, toolchain.KIND: 0, collectives.KIND: 0, hazards.KIND: 1}
_FIRST["mismatch"] = 0


def findings(journal: Journal) -> list[Finding]:
    groups = roots.by_root(journal)
    fatal = [site for each in journal.compilations if (site := errors.fatal_break(journal, each))]
    found = [
        *errors.findings(journal),
        *toolchain.findings(journal),
        *collectives.findings(journal),
        *exports.findings(journal),
        *disk_cache.findings(journal),
        *hazards.findings(journal),
        *limits.findings(journal, groups),
        *recompiles.findings(journal, groups),
        *breaks.findings(journal, groups, fatal),
        *skips.findings(journal),
        *slow_compiles.findings(journal),
        *speed.findings(journal),
        *cudagraphs.findings(journal),
        *copies.findings(journal),
        *journal.reported,
        *ranks.findings(journal),
    ]
    if repair := journal.repair:
        found = [proofs.with_proof(each, repair) for each in found]
    return sorted(found, key=lambda each: (_FIRST.get(each.kind, 2), -each.seconds))
