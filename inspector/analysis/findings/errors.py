"""Findings about compiles that failed and calls that raised."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from inspector.analysis.findings import toolchain
from inspector.analysis.findings.breaks import describe
from inspector.analysis.findings.changes import outside_library
from inspector.analysis.remedies import errors, frameworks
from inspector.analysis.remedies.base import NoKnownFix, Remedy, listed
from inspector.analysis.remedies.breaks import BreakRemedy, UseOtherLinker
from inspector.model import Break, Compilation, Failure, FailureKind, Finding, Journal, Location
from inspector.model.journal import torch_is_before
from inspector.observe.privacy import shorten
from inspector.observe.sources import library_of

#: What errors that are alike share, the finding for one of them, and how often that one came.
_Sighting = tuple[object, Finding, int]


def findings(journal: Journal) -> Iterator[Finding]:
    """One for each line and kind of error, since a message may differ from call to call."""
    first: dict[object, Finding] = {}
    counts: Counter[object] = Counter()
    for key, finding, count in (*_failed_compiles(journal), *_failed_calls(journal)):
        first.setdefault(key, finding)
        counts[key] += count
    for key, finding in first.items():
        yield repeated(finding, counts[key])


def repeated(finding: Finding, count: int) -> Finding:
    if count == 1:
        return finding
    return replace(
        finding, message=f"{finding.message} This is the first of {count:,} similar errors."
    )


def fatal_break(journal: Journal, compilation: Compilation) -> Break | None:
    """The break that a compile failed on, under `fullgraph=True`."""
    failure = compilation.failure
    if failure is None or failure.kind != FailureKind.BREAK:
        return None
    there = (s for s in journal.breaks if s.location == failure.location and not s.skipped)
    # The oldest logs give no line, and then only the function tells two breaks apart.
    return next((s for s in there if s.location or s.function == compilation.function), None)


def _failed_compiles(journal: Journal) -> Iterator[_Sighting]:
    told_by_node = {each.compilation for each in journal.reported}
    for each in journal.compilations:
        if not each.error or each.interrupted or (each.generated and each.id in told_by_node):
            continue
        if toolchain.explains(each):
            continue
        if (site := fatal_break(journal, each)) is not None:
            words = f"must compile without graph breaks, but has one{describe(site)}"
            if journal.origin == "log" and torch_is_before(journal.environment, (2, 11)):
                words = (
                    f"was not compiled, because of a graph break{describe(site)}. That is an "
                    "error under `fullgraph=True`, and otherwise the function runs eagerly; logs "
                    "from this torch version do not say which"
                )
            remedy: Remedy = BreakRemedy.of(site, journal, each.generated)
        elif _was_given_up(journal, each):
            continue
        else:
            failure = each.failure or Failure(FailureKind.OTHER, _start(each.error))
            words, remedy = _told(failure)
            if each.generated and failure.kind not in (FailureKind.OPERATION, FailureKind.BACKEND):
                remedy = UseOtherLinker(None)
        where = (each.failure and each.failure.location) or each.location
        where = where if each.generated else outside_library(where, each)
        message = f"`{each.function}` {words}."
        key = (each.function, where, _type_of(each.error), type(remedy)) if where else message
        yield key, remedy.finding("error", message, each.seconds, where, each.id), 1


def _was_given_up(journal: Journal, compilation: Compilation) -> bool:
    """Dynamo then ran the frame eagerly, so that whatever raised was the code itself."""
    failure = compilation.failure
    if failure is None or failure.kind != FailureKind.BREAK:
        return False
    # A break inside torch's own code stands at the user's line that leads there.
    at = failure.location
    is_unplaced = at is None or library_of(at.file) == "torch"
    return any(site.skipped and (is_unplaced or at == site.location) for site in journal.breaks)


def _told(failure: Failure) -> tuple[str, Remedy]:
    at = _at(failure.location)
    match failure.kind:
        case FailureKind.OPERATION:
            shapes = f"tensors of shapes {listed(failure.shapes)}"
            if len(failure.shapes) < 2:
                shapes = (
                    f"a tensor of shape {failure.shapes[0]}" if failure.shapes else "its inputs"
                )
            words = (
                f"failed{at}, because `{failure.subject}` does not accept {shapes}: "
                f"{failure.message}"
            )
            return words, errors.MatchOperands(failure.location)
        case FailureKind.FIXED_SIZE:
            sizes = listed([f"dimension {each.index} of `{each.path}`" for each in failure.marked])
            verb = "is" if len(failure.marked) == 1 else "are"
            value = f" to {failure.message}" if failure.message else ""
            words = f"failed to compile: {sizes} {verb} marked dynamic, but fixed{value}{at}"
            return words, errors.DropMark(failure.location)
        case FailureKind.CONSTRAINT:
            suggested = listed([f"`{each}`" for each in failure.suggested])
            suggested = suggested or "`Dim.AUTO`, in `dynamic_shapes`"
            remedy = errors.RedefineDims(failure.location, suggested)
            return f"violates its `dynamic_shapes`{at}: {failure.message}", remedy
        case FailureKind.INNER_BREAK:
            operator = f"`{failure.subject}`" if failure.subject else "a higher-order operator"
            words = (
                f"failed to compile{at}, since {operator} allows no graph break in its functions"
            )
            return f"{words}: {failure.message}", errors.MoveOutOfOperator(failure.location)
        case FailureKind.BACKEND:
            words = f"failed to compile{at}, in the backend `{failure.subject}`: {failure.message}"
            is_plain = failure.subject in ("eager", "aot_eager")
            words += ". The compiler itself crashed" * (failure.subject == "inductor")
            return words, NoKnownFix(None, "") if is_plain else errors.AvoidBackend(None)
        case FailureKind.CRASH:
            code = f"the code of `{failure.subject}`" if failure.subject else "your code"
            words = f"failed to compile{at}. Dynamo itself crashed on {code}: {failure.message}"
            known = frameworks.for_library(failure.subject, failure.location)
            known = known or errors.for_apply(failure.message, failure.location)
            return words, known or errors.KeepLineFromDynamo(failure.location)
        case FailureKind.DATA_CONDITION | FailureKind.DATA_NUMBER:
            what = (
                "a condition on" if failure.kind == FailureKind.DATA_CONDITION else "a number from"
            )
            data = "a size that depends on data" if failure.subject == "size" else "a tensor's data"
            words = f"failed to compile{at}: Python needs {what} {data}, which tracing cannot know"
            return words, errors.for_data(failure)
        case FailureKind.OVERWRITTEN:
            value = f"the result of `{failure.subject}`" if failure.subject else "a tensor"
            words = f"failed to compile{at}: it overwrites {value}, which the backward pass needs"
            return words, errors.WriteOutOfPlace(failure.location)
    return f"failed to compile{at}: {failure.message}", NoKnownFix(None, "")


def _failed_calls(journal: Journal) -> Iterator[_Sighting]:
    """Errors that no compile explains: those of the code itself, as it ran."""
    generated = {each.function for each in journal.compilations if each.generated}
    for call, count in ((run.call, run.count) for run in journal.calls.runs if run.call.raised_at):
        is_told = any(each.error and not _was_given_up(journal, each) for each in call.compilations)
        if not is_told and call.function not in generated:
            message = f"`{call.function}` raised{_at(call.raised_at)}: {_start(call.error)}."
            shown = call.compilations[0].id if call.compilations else ""
            key = call.function, call.raised_at, _type_of(call.error)
            yield key, Finding("error", message, "", 0.0, call.raised_at, shown), count


def _type_of(error: str) -> str:
    return error.partition(":")[0]


def _start(error: str) -> str:
    return shorten(" ".join(error.partition("\n\n")[0].split()), 1000).rstrip(".")


def _at(location: Location | None) -> str:
    code = f" (`{shorten(location.code, 100)}`)" if location and location.code else ""
    return f" at {location}{code}" if location else ""
