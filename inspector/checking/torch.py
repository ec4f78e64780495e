"""`check` for torch: eager against dynamo, AOTAutograd and inductor in turn."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from inspector.checking.blame import Blame
from inspector.checking.reference import Reference, require_memory
from inspector.checking.stages import Checker, NotCompared
from inspector.checking.subject import Build, Subject
from inspector.compat.torch.private import pytree, schema_of
from inspector.errors import InspectorError
from inspector.model import Check, Compilation, Node, NodeKind, Verdict
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.ops import schemas, writes
from inspector.rerun import lockstep
from inspector.rerun.accuracy import Compared
from inspector.rerun.runs import Undeclared, freeing, is_out_of_memory
from inspector.rerun.sandbox import Sandbox
from inspector.tracing.arguments import require_callable

_CALLS_IN_A_ROW = 3


def check(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    gradients: bool = True,
    quote: bool = True,
) -> Check:
    """Compares all that a caller can observe with eager's, stage by stage.

    Without `quote`, the message holds no value of a tensor.
    """
    require_callable(fn, "check")
    with freeing(), hub.muted(), lockstep.session(), ExitStack() as builds:
        return _TorchChecker(Subject(fn), args, kwargs, builds, gradients, quote).check()


class _TorchChecker(Checker):
    departs = "first differs from eager at the {stage} stage"
    reference_name = "eager"

    def __init__(
        self,
        subject: Subject,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        builds: ExitStack,
        gradients: bool,
        quote: bool,
    ) -> None:
        super().__init__()
        self.subject, self._quote, self._open = subject, quote, builds
        self.is_op = schemas.is_op(subject.fn)
        self.args, self.kwargs = args, kwargs
        if self.is_op:
            op, *others = schemas.overloads(subject.fn)
            subject.name = str(op).removesuffix(".default")
            self.args, self.kwargs = _named(op, args, kwargs, not others)
        self.name = subject.name
        self.single = Reference(subject, self.args, self.kwargs, gradients=gradients, quote=quote)
        #: The one in use: of a single call, and then of several in a row.
        self.reference = self.single
        #: By stage, its build and the graphs of that.
        self._builds: dict[str, tuple[Build, list[Compilation]]] = {}
        #: The latest comparison, and that of a single call at the last stage. None if it raised.
        self._found: Compared | None = None
        self._last = Compared()

    def check(self) -> Check:
        eager = self.single.eager
        if self.is_op and (breaches := eager.undeclared or self._undeclared_on_other_data()):
            op = breaches[0].op
            node = Node(op.__name__, NodeKind.OP, str(op), schema=str(schema_of(op)), mark="failed")
            return Check(Verdict.WRONG, "schema", node, _told(breaches[0]))
        result = super().check()
        result.notes += dict.fromkeys(map(_told, eager.undeclared))
        result.notes += self.single.notes if result.verdict != Verdict.EQUAL else ()
        if eager.backward_error:
            failure = error_text(eager.backward_error, lines=1)
            result.notes.append(f"Gradients were not compared. In eager mode: {failure}")
        return result

    def _undeclared_on_other_data(self) -> list[Undeclared]:
        """A write can leave the given values as they are, as doubling does to zeros."""
        generator = torch.Generator().manual_seed(0)

        def other(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                return tensor
            return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)

        args, kwargs = pytree.tree_map_only(torch.Tensor, other, (self.args, self.kwargs))
        with suppress(Exception):  # The op may well refuse such data.
            return (
                Sandbox(self.subject.target.fn, args, kwargs)
                .eager(self.subject.target.fn)
                .undeclared
            )
        return []

    def stages(self) -> Iterator[str]:
        for stage in self.subject.backends:
            yield stage
            if not self._builds[stage][1]:
                self.notes.append("Its graph runs as traced, so no later stage applies.")
                break
        # With CUDA graphs, each call overwrites the result of the one before, by design.
        if not (self.is_op or self.subject.has_cuda_graphs):
            with suppress(InspectorError):  # Its arguments are good for one call alone.
                self.reference = Reference(
                    self.subject,
                    self.args,
                    self.kwargs,
                    calls=_CALLS_IN_A_ROW,
                    gradients=False,
                    quote=self._quote,
                )
            yield from self.compared.copy() if self.reference is not self.single else ()

    def departure(self, stage: str) -> str | None:
        how, last = self._departure(stage), [*self.subject.backends][-1]
        if how and stage != last:
            # Only the last stage's result reaches the user, so a fault that it mends is none.
            found, compared = self._found, list(self.compared)
            is_mended = not self._departure(last)
            self._found, self.compared = found, compared
            if is_mended:
                self.notes.append(f"A backend that ends at {stage} would differ: {how}.")
                return None
        return how

    def _departure(self, stage: str) -> str | None:
        subject, self._found = self.subject, None
        if stage not in self._builds:
            new: list[Compilation] = []
            build = Build(subject, subject.observed(subject.backends[stage], new))
            self._builds[stage] = self._open.enter_context(build), new
        build, graphs = self._builds[stage]
        try:
            found = self.reference.compare_build(build)
        except NotCompared:
            raise
        except Exception as error:
            require_memory(error)
            how = f"it raises {error_text(error, lines=4)}"
            if self.is_op and stage == subject.first:
                raise NotCompared(f"it respects its schema, but under dynamo {how}") from error
            return how
        failures = [each.error for each in graphs if each.error]
        require_memory(RuntimeError(*failures))
        has_failed = failures and len(failures) == len(graphs)
        if how := lockstep.reason(f"it raises {failures[0]}" if has_failed else ""):
            return how
        if failures:
            self.notes.append(f"At {stage}, a graph failed and ran eagerly: {failures[0]}")
        if not graphs and subject.jitted is None:
            raise NotCompared("dynamo built no graph for it, so it all ran eagerly")
        self.compared.append(stage)
        self._found = found
        self._last = found if self.reference is self.single else self._last
        return found.how

    def blame(self, stage: str, result: Check) -> None:
        blame = Blame(self.reference, stage, self._builds[stage][1], result)
        try:
            if self._found is None:
                blame.for_error()
            else:
                result.results = self._found.accuracies
                # A rank whose own results agree has the default.
                aspect = min(lockstep.gathered(self._found.aspect), key=Compared().aspect.__eq__)
                # The ranks look for the node together, and the verdict stands if they cannot.
                with suppress(lockstep.OutOfStep), lockstep.together():
                    blame.for_departure(aspect)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.notes.append("The search for the operation at fault ran out of memory.")

    def agreement(self) -> Check:
        single, found, last = self.single, self._last, self.compared[-1]
        if skipped := ", ".join(single.comparer.skipped):
            if all(name in single.comparer.skipped for name in single.eager.results):
                raise NotCompared(f"the values in {skipped} cannot be read")
            self.notes.append(f"The values in {skipped} cannot be read, and were not compared.")
        if how := self._stale_entry():
            message = (
                f"A fresh compile of `{self.name}` matches eager, but its cached graph does not: "
                f"{how}."
            )
            result = Check(Verdict.WRONG, self.subject.first, None, message)
            Blame(single, self.subject.first, self._builds[last][1], result).for_stale_entry()
            return result
        *earlier, final = dict.fromkeys(self.compared)
        stages = f"stages {', '.join(earlier)} and {final}" if earlier else f"stage {final}"
        result = self.passed(found, f"matches eager at the {stages}")
        if all(lockstep.gathered(bool(found.improvement))):
            Blame(single, last, self._builds[last][1], result).for_improvement()
        return result

    def _stale_entry(self) -> str:
        if self.subject.target.backend is None:
            return ""
        if self.subject.has_cuda_graphs:
            self.notes.append(
                "Its cached graph was not compared: a replay of its CUDA graph would overwrite "
                "the results that you hold."
            )
            return ""
        try:
            how = self.single.compare_cached().how
        except Exception as error:
            require_memory(error)
            return f"it raises {error_text(error, lines=1).rstrip('.')}"
        if how and not self.single.draws_as_cached:
            self.notes.append(
                "Its cached graph was not compared: it draws different random numbers."
            )
            return ""
        return how


def _named(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], known: bool
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Passes an operator's arguments by keyword, so that messages can name them."""
    named = writes.bind(op, args, kwargs)
    complete = len(named) == len(args) + len(kwargs)
    return ((), named) if known and complete and "self" not in named else (args, kwargs)


def _told(breach: Undeclared) -> str:
    fix = (
        "Declare it in `mutates_args`, or as `Tensor(a!)`"
        if breach.deed == "writes"
        else "Clone it"
    )
    return (
        f"`{breach.op}` {breach.deed} its argument `{breach.argument}`, which its schema does not "
        f"declare, so compiled code may lose or reorder writes. {fix}."
    )
