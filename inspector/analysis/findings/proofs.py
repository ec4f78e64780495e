"""Adds to a finding what came of trying to fix it."""

from dataclasses import replace

from inspector.model import Finding, Repair


def with_proof(finding: Finding, repair: Repair) -> Finding:
    own = set(finding.subjects)
    attempts = [each for each in repair.attempts if own.intersection(each.subjects)]
    rejected = tuple(each for each in attempts if each.objection)
    if own and own <= set(repair.mended):
        kept = [each.edit for each in attempts if not each.objection]
        fix = " ".join(kept) or "The same patch removes this too."
        return replace(finding, fix=fix, patch=repair.patch, proof=repair.proof, rejected=rejected)
    if any(each.was_advised for each in rejected):
        return replace(finding, fix="No fix could be proven.", rejected=rejected, accepts=True)
    return replace(finding, rejected=rejected)
