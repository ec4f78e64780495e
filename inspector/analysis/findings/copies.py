"""Findings about mutations that inductor could not keep in place."""

from collections.abc import Iterator

from inspector.analysis.remedies.others import ReadBeforeWriting
from inspector.model import Finding, Journal


def findings(journal: Journal) -> Iterator[Finding]:
    seen = set()
    for compilation in journal.compilations:
        for mutation in compilation.mutations if compilation.mutates else ():
            key = mutation.op, mutation.target, mutation.location
            if mutation.copied and key not in seen:
                seen.add(key)
                size = f" of {mutation.size}" if mutation.size else ""
                message = (
                    f"Inductor could not run `{mutation.op}` in place on `{mutation.target}`, "
                    f"and left a copy{size} on every call."
                )
                remedy = ReadBeforeWriting(mutation.target)
                yield remedy.finding("left_copy", message, 0.0, mutation.location, compilation.id)
