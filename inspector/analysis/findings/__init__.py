"""What is worth acting on in a recording, worst first."""

from inspector.analysis.findings import graphs, ranks, recompiles
from inspector.model import Finding, Journal


def findings(journal: Journal) -> list[Finding]:
    found = [
        *recompiles.findings(journal),
        *graphs.findings(journal),
        *journal.reported,
        *ranks.findings(journal),
    ]
    return sorted(found, key=lambda finding: -finding.seconds)
