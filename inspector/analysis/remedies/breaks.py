"""Remedies for graph breaks. The target of each is the line that breaks."""

import re
from pathlib import PurePath
from typing import ClassVar

from inspector.analysis.remedies import errors, frameworks
from inspector.analysis.remedies.base import NoKnownFix, Remedy
from inspector.model import Break, BreakKind, Journal
from inspector.model.journal import torch_is_before
from inspector.torch_trace.parsers.guards import is_branch

_PUTS_OFF = "reorderable_logging_functions"


def logging_option(site: Break, journal: Journal) -> str:
    """The set in dynamo's config that keeps `site.logger` from breaking the graph."""
    if not torch_is_before(journal.environment, (2, 11)):
        return "ignore_logging_functions"
    return "ignore_logger_methods" if site.logger.startswith("logging.") else _PUTS_OFF


class BreakRemedy(Remedy):
    """The first one that is defined and applies is chosen.

    One that names a `kind` asks for an edit of the line, and so never applies to a library's.
    """

    site: Break
    logging_option: str = ""
    _kind: ClassVar[BreakKind | None]
    _known: ClassVar[list[type["BreakRemedy"]]] = []

    def __init_subclass__(cls, kind: BreakKind | None = None) -> None:
        super().__init_subclass__()
        cls._kind = kind
        cls._known.append(cls)

    @staticmethod
    def applies(site: Break) -> bool:
        return True

    @classmethod
    def of(cls, site: Break, journal: Journal, generated: bool) -> Remedy:
        if generated:
            # A helper such as `pt.tile` or `grad` puts Ops on a line that never names them.
            names = re.findall(r"\w+", site.location.code.lower() if site.location else "")
            is_written = site.culprit.lower() in names and not site.is_derived
            return (AvoidPyTensorOp if is_written else UseOtherLinker)(site.location)
        if known := frameworks.for_break(site) or errors.for_apply(site.reason, site.location):
            return known
        if site.raised and not _reached_the_caller(site, journal):
            return LeaveRaisingLineOut(site.location)
        for each in cls._known:
            fits = each._kind is None or (each._kind == site.kind and not site.library)
            if fits and each.applies(site):
                return each(site.location, site, logging_option(site, journal))
        # Dynamo rebuilds Python values only where a graph ends, so another break may be why.
        own = (each for each in journal.breaks if each.function == site.function)
        first = next((each for each in own if not each.internal), site)
        if site.title == "Reconstruction failure" and first.title != site.title:
            return FixFirstBreak(first.origin)
        return NoKnownFix(None, f" that leaves `{site.library}` as it is")

    @property
    def or_option(self) -> str:
        """The option as a second way, for a line that the user could also edit."""
        option = f" Or set `torch._dynamo.config.{self.site.option} = True`."
        return option * SetOption.applies(self.site)


class FixFirstBreak(Remedy):
    wording = "This may be caused by the graph break at {target}. Fix that one first."


def _reached_the_caller(site: Break, journal: Journal) -> bool:
    """Whether a call ended in the exception that tracing met. A log does not tell."""
    ended = (run.call.error for run in journal.calls.runs if run.call.function == site.function)
    name = site.raised.rpartition(".")[2]
    return journal.origin == "log" or any(name in error for error in ended)


class LeaveRaisingLineOut(Remedy):
    wording = (
        "No recorded call raised this exception, so either a caller caught it or dynamo traces "
        "that line incorrectly. Move the line out of the compiled function."
    )


class AvoidPyTensorOp(Remedy):
    wording = (
        "Rewrite the expression without that Op: `pt.switch` for a branch, static shapes for a "
        "size. Or use another mode: `inspector.tune(fn, *inputs)` tries them all."
    )


class UseOtherLinker(Remedy):
    wording = (
        "This comes from the code that PyTensor's linker made, not from your code. Build the "
        "function with another mode: `inspector.tune(fn, *inputs)` tries them all."
    )


class CheckBeforeCalling(BreakRemedy):
    wording = "Make the first call with inputs that do not raise, or check them before the call."

    @staticmethod
    def applies(site: Break) -> bool:
        return bool(site.raised)


class CompileForwardOfGenerate(BreakRemedy):
    wording = (
        "The loop of `generate` cannot be traced. Call it uncompiled, after "
        "`model.forward = torch.compile(model.forward)`."
    )
    snippet = "model.forward = torch.compile(model.forward)"

    @staticmethod
    def applies(site: Break) -> bool:
        if site.library != "transformers" or site.inner is None:
            return False
        return (
            site.function.endswith(".generate") or "generation" in PurePath(site.inner.file).parts
        )


class UsePythonNumber(BreakRemedy):
    wording = (
        "The condition uses a NumPy value, which dynamo treats as tensor data. If it is a "
        "setting, store it as a Python number, with `float(...)` or `.tolist()`, before the call."
    )

    @staticmethod
    def applies(site: Break) -> bool:
        return site.operand == "numpy"


class BranchWithTensors(BreakRemedy, kind=BreakKind.DATA_BRANCH):
    wording = "Use `torch.where` or `torch.cond` instead of branching on a tensor."


class ReadOutside(BreakRemedy, kind=BreakKind.ITEM):
    wording = (
        "Keep the value as a tensor, and read it outside the compiled function.{self.or_option}"
    )


class MaskInsteadOfSelecting(BreakRemedy, kind=BreakKind.DYNAMIC_SHAPE):
    wording = "Mask with `torch.where`, so that the shape stays fixed.{self.or_option}"


class LogOutside(BreakRemedy, kind=BreakKind.SIDE_EFFECT):
    wording = "Move the printing or logging out of the compiled function."


class IgnoreLogging(BreakRemedy):
    wording = (
        "Before the first call, run "
        "`torch._dynamo.config.{logging_option}.add({self.site.logger})`. Compiled code "
        "then {self.effect}."
    )
    snippet = "torch._dynamo.config.{logging_option}.add({self.site.logger})"

    @property
    def effect(self) -> str:
        is_kept = self.logging_option == _PUTS_OFF
        return (
            "delays these messages until the graph has run" if is_kept else "skips these messages"
        )

    @staticmethod
    def applies(site: Break) -> bool:
        return bool(site.logger)


class SetOption(BreakRemedy):
    wording = (
        "Dynamo needs an option to trace this: set `torch._dynamo.config.{self.site.option} = "
        "True` before the first call."
    )
    snippet = "torch._dynamo.config.{self.site.option} = True"

    @staticmethod
    def applies(site: Break) -> bool:
        # A value from data that is then branched on breaks the graph under the option too.
        reads_data = site.kind in (BreakKind.ITEM, BreakKind.DYNAMIC_SHAPE)
        return bool(site.option) and not (reads_data and is_branch(site.origin))


class CallOutside(BreakRemedy, kind=BreakKind.UNTRACEABLE_CALL):
    wording = "Call it outside the compiled function, or wrap it with `torch.library.custom_op`."


class RemoveBreak(BreakRemedy, kind=BreakKind.EXPLICIT):
    wording = "Remove the `graph_break()` or `disable` if it is no longer wanted."


class MoveLineOut(BreakRemedy, kind=BreakKind.OTHER):
    wording = "Move that line out of the compiled function, or write it with tensor ops."


class CallLibraryOutside(BreakRemedy):
    wording = "Make the call at {target} outside the compiled function, or accept the break."

    @staticmethod
    def applies(site: Break) -> bool:
        return site.location != site.origin
