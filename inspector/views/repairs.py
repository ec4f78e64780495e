"""A proof, and the edits that were not kept, in words."""

from collections.abc import Iterator, Sequence

from inspector.analysis.findings.proofs import with_proof
from inspector.analysis.units import counted, duration, precise
from inspector.model import Attempt, Finding, Proof, Repair

UNTRIED = "untried"


def verdict(proof: Proof) -> str:
    """Such as `9 graphs became 1, same results`."""
    pairs = {"graph": proof.graphs, "break": proof.breaks}
    changed = [
        f"{counted(old, noun)} became {new}" for noun, (old, new) in pairs.items() if old != new
    ]
    slower = ", but a call is slower" * proof.is_slower
    return f"{', '.join(changed)}, same results{slower}"


def figures(proof: Proof) -> list[tuple[str, str, str]]:
    """Each as its name, before and after."""
    old, new = (precise(each) if each else "not measured" for each in proof.call_seconds)
    return [
        ("graphs", str(proof.graphs[0]), str(proof.graphs[1])),
        ("graph breaks", str(proof.breaks[0]), str(proof.breaks[1])),
        ("compiling", duration(proof.compile_seconds[0]), duration(proof.compile_seconds[1])),
        ("a steady call", old, new + " (slower)" * proof.is_slower),
    ]


def compared(proof: Proof) -> str:
    return (
        f"Results, mutations and gradients agree in {counted(proof.calls_compared, 'call')}, "
        "and so does what is printed."
    )


def proof_lines(patch: str, proof: Proof) -> Iterator[str]:
    yield from patch.removesuffix("\n").split("\n")
    yield ""
    yield from (f"{name}: {old} → {new}" for name, old, new in figures(proof))
    yield compared(proof)


def advice(finding: Finding) -> str:
    return f"Fix: {finding.fix}" + f" [{UNTRIED}]" * finding.is_untried


def rejection(attempt: Attempt) -> str:
    return f"Not kept: {attempt.edit} {attempt.objection}"


def report(repair: Repair, findings: Sequence[Finding]) -> str:
    """What `inspector fix` prints."""
    if repair.patch and repair.proof:
        edits = [f"  {each.edit}" for each in repair.attempts if not each.objection]
        lines = [f"{verdict(repair.proof)}.", *edits, "", *proof_lines(repair.patch, repair.proof)]
        lines += ["", repair.note] * bool(repair.note)
    else:
        lines = [f"Nothing to patch. {repair.note}"]
    if rejected := [rejection(each) for each in repair.attempts if each.objection]:
        lines += ["", *rejected]
    left = [each for each in (with_proof(f, repair) for f in findings) if not each.proof]
    if left:
        lines += ["", "Findings that remain"]
    for finding in left:
        lines += [f"  {finding.message}", *([f"    {advice(finding)}"] if finding.fix else [])]
    return "\n".join(lines)
