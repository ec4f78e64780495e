"""What a PyTensor function adds to a recording besides its compiler's doings."""

import itertools
from collections.abc import Mapping

from pytensor.tensor.random.type import RandomType

from inspector.linkers import failures, functions
from inspector.linkers.functions import Function
from inspector.linkers.portrait import Mark, Path, Portrait, told
from inspector.model import Compilation, Finding
from inspector.observe import hub

_serial = itertools.count()


def new_id(prefix: str) -> str:
    """Unique in the process, because a compilation of ours may show in several recordings."""
    return f"{prefix}/{next(_serial)}"


def graphs_only(
    function: str, portrait: Portrait, marks: Mapping[Path, Mark], error: str = ""
) -> Compilation:
    """PyTensor's stages, where no compiler got as far as a graph of its own."""
    compilation = Compilation(new_id("graph"), function, error=error, generated=True)
    portrait.add_to(compilation, marks)
    return compilation


def findings(
    function: str, portrait: Portrait, marks: Mapping[Path, Mark], compilation: str, fix: str = ""
) -> list[Finding]:
    """One finding for each marked node."""
    found = []
    for path, mark in marks.items():
        node = portrait.applies[path]
        message = f"In `{function}`, {told(node)} {mark.note.rstrip('.')}"
        if mark.kind == "fallback":
            kind, message = "fallback", f"{message}, so it runs through its `perform`."
            advice = (
                "It runs in NumPy and splits the compiled graph. To keep it in torch, use other "
                "Ops there or register a conversion with `pytorch_funcify`."
            )
        else:
            kind, message, advice = "failed_node", f"{message}.", fix
        found.append(Finding(kind, message, advice, 0.0, node.location, compilation))
    return found


def advice_in(error: BaseException) -> str:
    return failures.FALLBACK_ADVICE if failures.FALLBACK_ADVICE in str(error) else ""


def report(found: list[Finding]) -> None:
    """Lists each node once in a recording, however many compilations show it."""
    for journal in hub.journals if hub.listening() else ():
        for finding in found:
            if all(finding.message != known.message for known in journal.reported):
                journal.report(finding)


def generator_note(fn: Function) -> str:
    """What the JAX linker did to the function's shared random generators, if it has any."""
    names = [
        f"`{label}`"
        for spec, label in zip(fn.maker.inputs, functions.labels(fn), strict=True)
        if spec.shared and isinstance(spec.variable.type, RandomType)
    ]
    if not names:
        return ""
    return (
        f"On JAX, a function draws from a copy of the shared random generator {', '.join(names)}. "
        "The original never advances, and `set_value` on it has no effect."
    )
