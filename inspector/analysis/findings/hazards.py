"""Findings about lines that mean something else in a graph than in eager mode."""

from collections.abc import Iterator

from inspector.analysis.remedies.base import Remedy, listed
from inspector.model import Finding, HazardKind, Journal

KIND = "differs_from_eager"


class PassResultIn(Remedy):
    wording = "Call `{target}` outside the compiled function, and pass its result in."


class PassVariableIn(Remedy):
    wording = "Read `{target}` outside the compiled function, and pass its value in."


class PassStateIn(Remedy):
    wording = "Pass that state to `{target}` as an argument."


class DrawOutside(Remedy):
    wording = (
        "Generate the random numbers outside the compiled function, and pass them in as a tensor."
    )


class HandleOutside(Remedy):
    wording = "Put the `try` around the call of the compiled function."


class ProfileOutside(Remedy):
    wording = "Put `{target}` around the call of the compiled function."


class KeepUnguardedFixed(Remedy):
    accepts = True
    wording = (
        "This is safe as long as those values do not change. If one does, call "
        "`torch.compiler.reset()`."
    )


class DifferentiateInside(Remedy):
    wording = "Take the derivative inside the compiled function, with `torch.func.jvp`."


_TOLD: dict[HazardKind, tuple[str, type[Remedy]]] = {
    HazardKind.CACHE: (
        "dynamo ignores the `functools.lru_cache` on `{subject}` and traces its body. Every "
        "compiled call recomputes the result, while eager calls get the cached one",
        PassResultIn,
    ),
    HazardKind.ENVIRONMENT: (
        "the environment variable `{subject}` is read once, when compiling, and frozen into the "
        "graph. No guard notices if it changes",
        PassVariableIn,
    ),
    HazardKind.CONSTANT: (
        "`{subject}` is called once, when compiling, and its result is frozen into the graph. No "
        "guard notices if the result would change",
        PassResultIn,
    ),
    HazardKind.UNGUARDED: (
        "`{subject}` is allowed in the graph, so dynamo sets no guard on what it reads. The graph "
        "has frozen {reads}",
        PassStateIn,
    ),
    HazardKind.RANDOM: (
        "`random.{subject}` draws from a state that is frozen into the graph, so every compiled "
        "call gets the same result",
        DrawOutside,
    ),
    HazardKind.NUMPY_RANDOM: (
        "`np.random.{subject}` draws from torch's generator once it is compiled, so "
        "`np.random.seed` no longer decides its result",
        DrawOutside,
    ),
    HazardKind.HANDLER: (
        "`{subject}` is inside a `try`, but the graph has no exception handler. The `except` "
        "never runs for an error that depends on tensor data",
        HandleOutside,
    ),
    HazardKind.PROFILER: (
        "dynamo leaves `{subject}` out of the graph, so a profile will not show it",
        ProfileOutside,
    ),
    HazardKind.TANGENT: (
        "`{subject}` is a dual tensor, but inductor's kernels leave out its forward-mode tangent. "
        "The results lose that derivative",
        DifferentiateInside,
    ),
    HazardKind.FILTERED: (
        "`{subject}` has dropped the guards on values such as {reads}. They are frozen into the "
        "graph, and a change to one goes unnoticed",
        KeepUnguardedFixed,
    ),
}


def findings(journal: Journal) -> Iterator[Finding]:
    """One for each subject, at the first line that has it."""
    firsts = {(each.kind, each.subject): each for each in reversed(journal.hazards)}
    for hazard in (each for each in reversed(firsts.values()) if each.kind in _TOLD):
        wording, remedy = _TOLD[hazard.kind]
        reads = listed([f"`{name}`" for name in hazard.reads])
        words = wording.format(subject=hazard.subject, reads=reads)
        message = f"In `{hazard.function}`, at {hazard.location}, {words}."
        yield remedy(hazard.subject).finding(KIND, message, 0.0, hazard.location)
