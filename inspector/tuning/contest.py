"""The ways to run a torch function: builds each, checks it against eager, and times it."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

import psutil
import torch

from inspector.compat.torch import caches, configs, private
from inspector.compat.torch.private import pytree
from inspector.errors import InspectorError
from inspector.model import Journal, KernelKind, Trial, Tuning, Verdict
from inspector.model.tunings import LOWER_PRECISION
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.recording import observed
from inspector.rerun import lockstep
from inspector.rerun.accuracy import Compared
from inspector.rerun.capture import CapturedCall
from inspector.rerun.isolation import Caches, apart
from inspector.rerun.replay import PLAIN_BACKENDS, calls_to_time, time_pair
from inspector.rerun.runs import Run
from inspector.rerun.timing import Paired, averaged
from inspector.rerun.variant import EagerRun, Outcome, Variant, staged
from inspector.tuning import measures
from inspector.tuning.combinations import Combinations, slowdown
from inspector.tuning.contender import Contender
from inspector.tuning.facts import Facts
from inspector.tuning.recipe import Recipe
from inspector.tuning.settings import Autotune, Eager, Edits, Settings, each_of
from inspector.tuning.workload import Workload

#: Lower precision may cost this much of a result, against float64.
_LARGEST_ERROR = 0.05
#: Several sizes are timed only if a call is quicker than this.
_QUICK_SECONDS = 0.05
#: What a compile is expected to take, at the least.
_COMPILE_SECONDS = 3.0
_OWN_DRAWS = (
    "It draws random numbers, and the present settings differ from eager even with the same seed. "
    "So the trials were compared only with the present settings. `inspector.check` says where "
    "they differ."
)


@contextmanager
def workshop() -> Iterator[None]:
    """Inside, all trials share one new folder of built kernels, and no graph comes from disk."""
    with (
        tempfile.TemporaryDirectory(prefix="inspector-", ignore_cleanup_errors=True) as folder,
        caches.with_cold_binaries(folder),
        caches.without_graphs_from_disk(),
        configs.without_tuning_reports(),
    ):
        try:
            yield
        finally:
            # A trial that was stopped may have left a compiler running.
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if any(folder in word for word in child.cmdline()):
                        child.kill()


class TorchContest(ExitStack):
    """For use inside `workshop`. Closing it frees all that was compiled."""

    def __init__(self, workload: Workload, counts_compiling: bool) -> None:
        super().__init__()
        self.workload = workload
        self._calls = [each for each in workload.calls if not each.has_raised]
        self._originals = {call: self._original(call) for call in self._calls}
        seconds = lockstep.largest(max(_run_of(each).seconds for each in self._originals.values()))
        self._weights = calls_to_time(self._calls, seconds < _QUICK_SECONDS)
        self._main = next(iter(self._weights))
        self.facts = self._first_facts(counts_compiling)
        self._start: Settings = {Edits.key: True} if workload.edits else {}
        self._contenders: dict[int, Contender] = {}
        self._kernels_built: set[object] = set()
        #: The baseline's runs of the calls in which it would not draw eager's random numbers.
        self._own_draws: dict[CapturedCall, Run] = {}
        #: What the baseline compiled, and the calls in which each trial compiled.
        self.journal = Journal()
        self.cold_calls: dict[int, list[CapturedCall]] = {}
        self.callback(self.keep_only, [])

    def _original(self, call: CapturedCall) -> EagerRun:
        with apart():
            eager = EagerRun(call, Variant())
        name, sandbox = self.workload.name, eager.sandbox
        if error := eager.outcome.error:
            is_ours = isinstance(error, InspectorError)
            told = str(error) if is_ours else f"it fails in eager mode, with {error_text(error, 3)}"
            raise InspectorError(f"{name} cannot be tuned: {told.rstrip('.')}.") from error
        if sandbox.files:
            raise InspectorError(
                f"{name} cannot be tuned: it writes the file {min(sandbox.files)}."
            )
        return eager

    def _first_facts(self, counts_compiling: bool) -> Facts:
        eagers = self._originals.values()
        runs, main = list(map(_run_of, eagers)), self._originals[self._main]
        with (
            staged(self._main, Variant()),
            main.sandbox.trial() as (args, kwargs, _),
            torch.compiler.set_stance("force_eager"),
            hub.muted(),
            apart(),
        ):
            results = pytree.tree_leaves(self._main.callee(*args, **kwargs))
        #: Whether a result is part of autograd's graph.
        self.has_graph = any(torch.is_tensor(each) and each.requires_grad for each in results)
        operations = {name for run in runs for name in run.operations}
        return Facts(
            self.workload.shown,
            self.workload.habits,
            self._main.device,
            has_grad=any(call.settings.has_grad for call in self._calls),
            has_backward=any(call.has_backward for call in self._calls),
            is_random=any(run.is_random for run in runs),
            writes_weights=any(each.sandbox.writes_weights for each in eagers),
            changes_python_state=any(each.changes_python_state for each in eagers),
            has_plain_results=all(
                isinstance(r, torch.Tensor | int | float | None) for r in results
            ),
            is_float32={name for run in runs for name in run.precisions} <= {"", "float32"},
            has_products=bool(operations & {"mm", "addmm", "bmm", "linear", "matmul"}),
            has_convolutions=any("conv" in name for name in operations),
            counts_compiling=counts_compiling,
        )

    @property
    def has_gradients(self) -> bool:
        return bool(_run_of(self._originals[self._main]).gradients)

    @property
    def has_mutations(self) -> bool:
        return any(_run_of(each).has_mutations for each in self._originals.values())

    def openers(self) -> Sequence[Trial]:
        is_compiled = self.workload.shown.keywords is not None
        eager = [self._trial({**self._start, Eager.key: False})] if is_compiled else []
        return [self._trial({}), *eager]

    def proposals(self, tuning: Tuning) -> Iterator[tuple[Trial, float]]:
        """A setting that does not suit one rank's calls is tried on none."""
        return iter(lockstep.common(self._proposals(tuning), lambda each: each[0].name))

    def _proposals(self, tuning: Tuning) -> Iterator[tuple[Trial, float]]:
        baseline = tuning.baseline
        self.facts.seconds = min(each.seconds for each in tuning.trials[:2] if each.seconds)
        self.facts.counts_compiling |= baseline.seconds is None
        combinations = Combinations(
            self.facts, self._start, lambda each: self.workload.accepts(self.workload.recipe(each))
        )
        seen = [each.settings for each in tuning.trials]
        codes = {
            each.code for each in tuning.trials if self._start.items() <= each.settings.items()
        }
        # One that is checked with eager's random numbers compiles twice.
        compiling = max(baseline.compile_seconds or 0, _COMPILE_SECONDS) * (
            1 + self.facts.is_random
        )
        for settings in combinations.in_order(tuning):
            if settings not in seen and (trial := self._trial(settings)).code not in codes:
                seen.append(trial.settings)
                is_compiled = self.workload.recipe(settings).keywords is not None
                guess = compiling * slowdown(settings)
                if Autotune.key in settings:
                    stopped = (e.stopped_after for e in tuning.trials if Autotune.key in e.settings)
                    guess = max([guess, *(2 * each for each in stopped if each)])
                yield trial, 2 + is_compiled * guess

    def _trial(self, settings: Settings) -> Trial:
        kinds, shown = each_of(settings), self.workload.shown
        present = "plain torch.compile" if shown.keywords == {} else "present settings"
        trial = Trial(
            {kind.key: kind.value for kind in kinds},
            needs=tuple(dict.fromkeys(kind.needs for kind in kinds if kind.needs)),
            code=self.workload.recipe(settings).code(),
            name=", ".join(kind.words for kind in kinds) or present,
            conditions=tuple(kind.condition for kind in kinds if kind.condition),
        )
        trial._keywords = shown.keywords
        return trial

    def contender(self, trial: Trial) -> Contender:
        """One that was freed is made anew, and compiles again when it is called."""
        if id(trial) not in self._contenders:
            self._contenders[id(trial)] = self._new_contender(trial)
        return self._contenders[id(trial)]

    def _new_contender(self, trial: Trial) -> Contender:
        workload = self.workload
        return Contender(
            partial(workload.recipe, trial.settings),
            workload.edits_for(trial.settings),
            self._originals,
            with_sizes_seen=workload.with_sizes_seen,
        )

    def keep_only(self, trials: Sequence[Trial]) -> None:
        for key in self._contenders.keys() - set(map(id, trials)):
            self._contenders.pop(key).caches.close()

    def build(self, trial: Trial) -> None:
        contender, recipe = self.contender(trial), self.workload.recipe(trial.settings)
        if recipe.keywords is not None:
            self._warm_up(recipe)
        with observed() as journal, hub.only(journal):
            runs = self._compile(trial, contender, journal)
            made = len(journal.calls)
            contender.run(self._main)
        ran = [each for call in journal.calls[made:] for each in call.compilations]
        nodes = list(measures.launches(ran))
        trial.kernels = measures.kernel_counts(nodes)
        own = {
            (recipe.option("cpp_wrapper"), node.fused, node.type)
            for node in measures.launches(journal.compilations)
            if node.kernel and node.kernel.kind != KernelKind.LIBRARY
        }
        trial.shares_kernels = lockstep.largest(bool(own & self._kernels_built))
        self._kernels_built |= own
        if not trial.settings:
            self.journal = journal
            facts, graphs = self.facts, journal.compilations
            facts.launches, facts.graphs = map(lockstep.largest, (len(nodes), len(graphs)))
            facts.has_symbols = lockstep.largest(any(each.symbols for each in graphs))
            facts.break_flags = set().union(*lockstep.gathered({e.option for e in journal.breaks}))
        with hub.muted():
            self._judge(
                trial, contender, runs, is_compiled=lockstep.largest(bool(journal.compilations))
            )
            # A CUDA graph allocates when it is recorded, and not when it is replayed.
            if not (self.facts.can_record_graphs and recipe.option("triton.cudagraphs")):
                timed = partial(contender.timed, self._main)
                peaks = lockstep.gathered(measures.peak_bytes(timed, self.facts.device))
                trial.peak_bytes = max((each for each in peaks if each is not None), default=None)

    def _warm_up(self, recipe: Recipe) -> None:
        """The first compile of a process loads the compiler, which is no trial's fault."""
        options = {"cpp_wrapper": bool(recipe.option("cpp_wrapper"))}
        key = "warm", "backend" in (recipe.keywords or {}), *options.values()
        if key not in self._kernels_built:
            self._kernels_built.add(key)
            small = torch.ones(2, 2, device=self.facts.device)
            given = {"backend": "eager"} if key[1] else {"options": options}
            with hub.muted(), apart(), torch.no_grad(), suppress(Exception):
                torch.compile(lambda x: (x @ x).sin(), **given)(small)

    def _compile(self, trial: Trial, contender: Contender, journal: Journal) -> list[Run]:
        """Makes the calls in their order until they are steady, and gives the last runs."""
        rounds: list[list[Run]] = []
        cold = self.cold_calls[id(trial)] = []
        # A CUDA graph is recorded in the second call.
        for _ in range(3 if self.facts.can_record_graphs else 2):
            rounds.append([])
            for call in self._calls:
                known = len(journal.compilations)
                rounds[-1].append(contender.run(call))
                cold += [call] * (len(journal.compilations) > known)
        if trial.settings and lockstep.largest(cold.count(self._main)) == len(rounds):
            trial.problem = "it compiles again on every call"
        spent = (
            sum(run.seconds for run in runs) - len(runs) * runs[-1].seconds
            for call, *runs in zip(self._calls, *rounds, strict=True)
            if call in cold
        )
        trial.compile_seconds = lockstep.largest(max(0.0, sum(spent)))
        return rounds[-1]

    def _judge(
        self, trial: Trial, contender: Contender, runs: list[Run], is_compiled: bool
    ) -> None:
        is_lower = LOWER_PRECISION in trial.needs
        found, errors = Compared(), []
        with closing(Caches(with_sizes_seen=self.workload.with_sizes_seen)) as twin:
            for call, run in zip(self._calls, runs, strict=True):
                original = self._originals[call]
                if is_compiled and _run_of(original).is_random:
                    run = self._with_eagers_draws(trial, contender, call, twin) or run
                # As `check` would on the changed program: against eager in the same precision.
                reference = contender.eager(call) if is_lower else original
                if self.workload.shown.is_generation:
                    # The model keeps notes on its cache, which no caller sees.
                    results = {name: run.values[name] for name in run.results}
                    run = replace(run, values=_run_of(reference).values | results)
                with apart():
                    compared = reference.verdict(run, Variant() if is_lower else contender)
                    if is_lower or call is self._main:
                        errors.append(measures.error(run, original.in_float64()))
                if is_compiled and _run_of(original).is_random and compared.how:
                    compared = self._beside_baseline(trial, call, run) or compared
                found.how = found.how or compared.how
                found.is_equal &= compared.is_equal and not is_lower
        errors = [] if is_compiled and self._own_draws else errors
        errors = [each for rank in lockstep.gathered(errors) for each in rank]
        trial.error = max((each for each in errors if each is not None), default=None)
        if is_lower and (trial.error or 0) > _LARGEST_ERROR:
            found.how = found.how or f"its results are off by {trial.error:.0%}"
        trial.verdict = Verdict.EQUAL if found.is_equal else Verdict.ROUNDING
        if is_compiled and self._own_draws:
            trial.verdict = Verdict.NOT_COMPARED
            trial.conditions += (_OWN_DRAWS,)
        if found.how:
            trial.verdict, trial.problem = Verdict.WRONG, f"it differs from eager: {found.how}"

    def _beside_baseline(self, trial: Trial, call: CapturedCall, run: Run) -> Compared | None:
        """Other draws look like a wrong result, so they cannot count against present settings."""
        if not trial.settings:
            self._own_draws[call] = run
        if call not in self._own_draws:
            return None
        with apart():
            how = self._originals[call].difference(
                Outcome(run), self.contender(trial), printed=False, instead=self._own_draws[call]
            )
        return Compared(how, is_equal=False)

    def _with_eagers_draws(
        self, trial: Trial, contender: Contender, call: CapturedCall, twin: Caches
    ) -> Run | None:
        """Inductor draws other random numbers, so a twin that does not is compared instead."""
        recipe = self.workload.recipe(trial.settings)
        if (
            recipe.option("fallback_random")
            or (recipe.keywords or {}).get("backend") in PLAIN_BACKENDS
        ):
            return None
        with private.patch_inductor(fallback_random=True):
            return contender.run(call, twin)

    @hub.muted()
    def pair(self, first: Trial, second: Trial, seconds: float) -> Paired:
        both = self.contender(first), self.contender(second)
        times = [
            time_pair(
                [each.eager(call) for each in both],
                partial(both[0].timed, call),
                partial(both[1].timed, call),
                seconds / len(self._weights),
            )
            for call in self._weights
        ]
        return averaged(times, list(self._weights.values()))

    def compile_cold(self, trial: Trial) -> None:
        contender = self._new_contender(trial)
        with workshop(), closing(contender.caches), observed() as journal, hub.only(journal):
            self._compile(trial, contender, journal)
        trial.shares_kernels = False


def _run_of(eager: EagerRun) -> Run:
    assert eager.outcome.run is not None
    return eager.outcome.run
