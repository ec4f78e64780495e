"""Findings about calls that ran no graph, where the user would expect one."""

from collections.abc import Iterator

from inspector.analysis.findings.breaks import users_line
from inspector.analysis.remedies.base import NoKnownFix, Remedy
from inspector.analysis.remedies.others import RecordFirstCall
from inspector.model import Caller, Finding, Journal, Outcome, Skip, SkipKind


class CompileForward(Remedy):
    wording = (
        "Compile the code that the method runs, instead of wrapping the module: `model.forward = "
        "torch.compile(model.forward)` if the method calls the model, or else `model.{target} = "
        "torch.compile(model.{target})`."
    )


class CompileInPlace(Remedy):
    wording = (
        "Call what `torch.compile` returned; or use `model.compile()` in place of "
        "`torch.compile(model)`, so that every call of the module is compiled."
    )
    snippet = "model.compile()"


class CompileForTrainer(Remedy):
    wording = (
        "Call `model.compile()` before you make the trainer, in place of `torch_compile=True` or "
        "`torch.compile(model)`. Evaluation then builds graphs of its own."
    )
    snippet = "model.compile()"


class CallOutsideMode(Remedy):
    wording = (
        "Use the mode on the uncompiled function. If the compiled function was first called under "
        "the mode, call `torch.compiler.reset()`."
    )


class CompileOperator(Remedy):
    wording = "Call `torch.compile({target})`, or compile the function that calls it."
    snippet = "torch.compile({target})"


class MendBreaks(Remedy):
    wording = "Fix the graph breaks in `{target}`, or compile the functions that it calls instead."


class SwitchOn(Remedy):
    wording = "Remove `{target}` where you want the code compiled."


def findings(journal: Journal) -> Iterator[Finding]:
    lasting = {each.function for each in journal.skips if each.kind == SkipKind.AFTER_DISPATCH_MODE}
    for skip in journal.skips:
        if not (skip.kind == SkipKind.DISPATCH_MODE and skip.function in lasting):
            caller = skip.caller or Caller()
            message, remedy = _told(skip, caller)
            seconds = skip.seconds if skip.calls else journal.eager_seconds(skip.function)
            yield remedy.finding("uncompiled", message, seconds, caller.location)
    yield from _unexplained(journal)


def _told(skip: Skip, caller: Caller) -> tuple[str, Remedy]:
    function, subject = f"`{skip.function}`", f"`{skip.subject}`"
    by = f" by `{caller.entry}` of `{caller.library}`" if caller.library else ""
    called = f"{by}{',' * bool(by)} at {caller.location}" if caller.location else by
    match skip.kind:
        case SkipKind.METHOD:
            return (
                f"{subject}, called{called}, runs uncompiled: `torch.compile(model)` compiles "
                f"only {function}, and forwards every other method to the original module."
            ), CompileForward(skip.subject)
        case SkipKind.ORIGINAL:
            times = "once" if skip.calls == 1 else f"{skip.calls:,} times"
            remedy = CompileForTrainer if "Trainer" in caller.entry else CompileInPlace
            return (
                f"{function} ran uncompiled {times}: the original module was called{called}, "
                "instead of the wrapper that `torch.compile` returned."
            ), remedy(None)
        case SkipKind.DISPATCH_MODE:
            return (
                f"{function} ran eagerly under the dispatch mode {subject}, because dynamo does "
                "not compile under a dispatch mode."
            ), CallOutsideMode(None)
        case SkipKind.AFTER_DISPATCH_MODE:
            return (
                f"{function} is NOT compiled: its first call was under the dispatch mode "
                f"{subject}, and dynamo keeps skipping it even after the mode has ended."
            ), CallOutsideMode(None)
        case SkipKind.OPERATOR:
            return (
                f"{function} was called{called} without `torch.compile`. Torch traces it, and then "
                "runs it eagerly and unfused."
            ), CompileOperator(skip.function)
        case SkipKind.SWITCHED_OFF:
            return f"{function} ran eagerly, because of {subject}.", SwitchOn(skip.subject)
    return f"{function} ran eagerly.", NoKnownFix(None, "")


def _unexplained(journal: Journal) -> Iterator[Finding]:
    calls = [run.call for run in journal.calls.runs]
    explained = {site.function for site in journal.breaks if site.skipped}
    explained |= {skip.function for skip in journal.skips if not skip.calls}
    explained |= {c.function for c in calls if c.causes or c.compilations}
    broken = {site.function: site for site in reversed(journal.breaks) if not site.internal}
    for function in dict.fromkeys(c.function for c in calls if c.outcome == Outcome.EAGER):
        if function not in explained and function in broken:
            message = (
                f"`{function}` ran no compiled graph, because its graph breaks left nothing to "
                "compile."
            )
            seconds, at = journal.eager_seconds(function), users_line(journal, broken[function])
            yield MendBreaks(function).finding("uncompiled", message, seconds, at)
        elif function not in explained:
            message = (
                f"`{function}` ran no compiled graph. It has no tensor work that dynamo traces, "
                "compiling is switched off, or dynamo gave up on it before recording began."
            )
            remedy = RecordFirstCall(function)
            yield remedy.finding("uncompiled", message, journal.eager_seconds(function))
