"""A call in eager mode and in float64, which compiled runs of it are held against."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from inspector.checking.stages import NotCompared
from inspector.checking.subject import Build, Subject
from inspector.observe.values import error_text
from inspector.rerun import lockstep
from inspector.rerun.accuracy import Compared
from inspector.rerun.departures import Comparer
from inspector.rerun.isolation import cached_only
from inspector.rerun.runs import Run, is_out_of_memory
from inspector.rerun.sandbox import explored
from inspector.rerun.tolerance import RERUNS


class Reference:
    def __init__(
        self,
        subject: Subject,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        calls: int = 1,
        gradients: bool = True,
        quote: bool = True,
    ) -> None:
        """Each run makes so many `calls` in a row. `quote` is as for `Comparer`."""
        self.subject, self.args, self.kwargs = subject, args, kwargs
        self.calls, self.gradients, self._fn = calls, gradients, subject.target.fn
        refusal = f"{subject.name} cannot be checked"
        self.sandbox, self.eager = explored(self._fn, args, kwargs, refusal, calls, gradients)
        #: What the run in float64 could not do.
        self.notes: list[str] = []
        self._jittered = cache(self._jitter)
        self.comparer = Comparer(self.eager, self._jittered, lambda: self._wide, quote=quote)
        # One rank alone cannot make these runs later, when it finds that it needs them.
        if self.sandbox.groups:
            _ = self._wide, *map(self._jittered, range(RERUNS))

    def _jitter(self, seed: int) -> Run:
        try:
            return self.sandbox.jittered(self._fn, seed)
        except Exception as error:
            require_memory(error)
            return Run()  # An assertion of the user's may not hold any more.

    @cached_property
    def _wide(self) -> Run:
        try:
            run = self.sandbox.in_float64(self._fn, gradients=self.gradients)
            failure = run.backward_error if self.eager.gradients else None
        except Exception as error:
            run, failure = Run(), error
        if failure:
            cause = "it ran out of memory" if is_out_of_memory(failure) else type(failure).__name__
            self.notes.append(
                f"The run in float64 failed ({cause}), so rounding was measured by perturbing "
                "eager's sums, and it is not known which side is more accurate."
            )
        elif run.narrow:
            names = ", ".join(f"`{name}`" for name in run.narrow)
            self.notes.append(f"The run in float64 used eager's own results for {names}.")
        return run

    def compare(self, fn: Callable[..., Any], gradients: bool = True) -> Compared:
        """Runs `fn` in the place of the subject. It lets through what that raises."""
        gradients &= self.gradients
        run = self.sandbox.compiled(fn, gradients=gradients)
        require_memory(run.backward_error)
        found = self.comparer.compare(run, gradients)
        if (how := lockstep.reason(found.how)) and not found.how:
            found.how = f"it differs on another rank: {how}"
        return found

    def compare_build(self, build: Build) -> Compared:
        with build.in_use() as compiled:
            return self.compare(compiled)

    def compare_cached(self) -> Compared:
        """Runs the user's own entry. Gradients are left out, since backward may compile."""
        subject = self.subject
        with cached_only():
            return self.compare(
                subject.jitted._cached_only if subject.jitted else subject.fn, False
            )

    def compare_hit(self) -> Compared | None:
        """Runs the user's own entry, with its backward pass. None if the call misses the cache."""
        try:
            with cached_only(must_hit=True):
                return self.compare(self.subject.fn)
        except (RuntimeError, lockstep.RankError) as error:
            if "fail_on_recompile" not in str(error):
                raise
            return None

    @property
    def draws_as_cached(self) -> bool:
        """Inductor's own entries draw other random numbers than eager."""
        is_eagers = self.subject.target.backend_name in ("eager", "aot_eager")
        return is_eagers or not self.eager.is_random

    def is_repeatable(self) -> bool:
        try:
            again = self.sandbox.eager(self._fn, gradients=self.gradients)
            return not self.comparer.compare(again).how
        except Exception as error:
            require_memory(error)
            return False


def require_memory(error: BaseException | None) -> None:
    if error and is_out_of_memory(error):
        raise NotCompared(f"it ran out of memory, with {error_text(error, lines=1)}") from error
