"""Adds to a finding what came of trying to fix it."""

from dataclasses import replace

from inspector.model import Finding, Repair


def with_proof(finding: Finding, repair: Repair) -> Finding:
    own = set(finding.subjects)
    attempts = [each for each in repair.attempts if own.intersection(each.subjects)]
    rejected = tuple(each for each in attempts if each.objection)
    if own and own <= set(repair.mended):
        kept = [each for each in attempts if not each.objection]
        # An edit of another finding, which removes this one too, is then its advice.
        kept = kept or [each for each in repair.attempts if not each.objection]
        fix = " ".join(each.edit for each in kept)
        remedy = next((each.remedy for each in kept if each.remedy), finding.remedy)
        proven = replace(finding, fix=fix, code="", remedy=remedy, rejected=rejected)
        return replace(proven, patch=repair.patch, proof=repair.proof)
    if any(each.was_advised for each in rejected):
        fix = "No fix could be proven."
        return replace(finding, fix=fix, code="", rejected=rejected, accepts=True)
    return replace(finding, rejected=rejected)
