"""For a function that is served: the calls that warm it up, and the quickest way to restart."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from time import perf_counter
from typing import Any, NamedTuple

import torch

from inspector.model import Tuning
from inspector.observe import hub
from inspector.observe.values import error_text
from inspector.recording import observed
from inspector.rerun import lockstep
from inspector.rerun.capture import CapturedCall
from inspector.rerun.interrupts import OutOfTime, limited
from inspector.rerun.isolation import Caches
from inspector.rerun.variant import staged
from inspector.tuning import restarts
from inspector.tuning.contender import Contender
from inspector.tuning.contest import TorchContest
from inspector.tuning.recipe import literal
from inspector.tuning.settings import Edits

#: A longer string may be the user's data.
_LONGEST_WORD = 16


class _Unwritable(Exception):
    """The message is the reason, as a clause."""


class _Code(NamedTuple):
    before: list[str]
    arguments: str

    def lines(self, called: str) -> list[str]:
        return [*self.before, f"{called}({self.arguments})"]


def is_served(contest: TorchContest) -> bool:
    """Whether its calls change nothing, so that made-up ones can do no harm."""
    subject, facts = contest.workload.shown, contest.facts
    is_pure = not (facts.has_backward or contest.has_mutations or subject.is_generation)
    callees = {id(each.callee) for each in contest.workload.calls}
    # A new process could not join the job, and a made-up call may not fit the other ranks'.
    is_pure &= not lockstep.is_joined()
    return is_pure and subject.keywords is not None and len(callees) == 1


def add(
    contest: TorchContest, tuning: Tuning, deadline: float, on_change: Callable[[], None]
) -> None:
    """Gives the tuning its warm-up and its restarts."""
    compiling = [each for each in tuning.trials if contest.cold_calls.get(id(each))]
    # The patch has the fixes whichever trial wins.
    fixed = (each for each in compiling if each.settings == {Edits.key: True})
    present = next(fixed, tuning.baseline)
    trial = tuning.best if tuning.best in compiling and tuning.chosen else present
    if trial not in compiling or trial.problem:
        return
    if tuning.chosen and trial is not tuning.best:
        tuning.notes.append("The warm-up and the restarts are for the present settings.")
    tuning.status = "Timing restarts in new processes"
    on_change()
    calls = [*dict.fromkeys(contest.cold_calls[id(trial)])]
    try:
        with limited(deadline - perf_counter()):
            try:
                tuning.warm_up = _warm_up(contest, contest.contender(trial), calls)
            except _Unwritable as reason:
                tuning.notes.append(f"No warm-up calls were written: {reason}.")
        tuning.restarts += restarts.timed(contest.workload, trial, calls, deadline)
    except OutOfTime:
        tuning.notes.append("There was no time to try every way to restart. Raise `seconds`.")
    except Exception as error:
        tuning.notes.append(f"Restarts were not timed: {error_text(error, lines=1).rstrip('.')}.")
    finally:
        tuning.status = ""


def _warm_up(contest: TorchContest, contender: Contender, cold: list[CapturedCall]) -> str:
    """The code of made-up calls after which no real one compiles."""
    # A branch on the data may need a mask of ones, or an index of zero.
    for fill in ("ones", "zeros"):
        codes = {call: _call_code(call, contender.conversions(call), fill) for call in cold}
        with suppress(Exception):
            if _covers(codes, contest.workload.calls, contender):
                return "\n".join(_lines(contest.workload.shown.result, codes))
    raise _Unwritable("synthetic tensors of the same sizes do not build every graph")


def _covers(
    codes: dict[CapturedCall, _Code], real: list[CapturedCall], contender: Contender
) -> bool:
    """Tries it from cold caches. Dynamo alone decides, so no kernel is built."""
    with (
        closing(Caches()) as caches,
        observed() as journal,
        hub.only(journal),
        torch.compiler.set_stance(force_backend="eager"),
    ):
        for call, code in codes.items():
            sandbox, fn = contender.eager(call).sandbox, contender.called(call)
            with staged(call, contender), caches.in_use(), sandbox.trial():
                exec("\n".join(code.lines("fn")), {"torch": torch, "fn": fn})
        built = len(journal.compilations)
        for call in real:
            contender.run(call, caches)
        return len(journal.compilations) == built


def _lines(name: str, codes: dict[CapturedCall, _Code]) -> Iterator[str]:
    last = None
    for call, code in codes.items():
        settings = call.settings
        mode = "inference_mode" if settings.is_inference else "no_grad" * (not settings.has_grad)
        contexts = [f"torch.{mode}()"] * bool(mode)
        contexts += (f'torch.autocast("{device}", {dtype})' for device, dtype in settings.autocast)
        if contexts and contexts != last:
            yield f"with {', '.join(contexts)}:"
        last = contexts
        yield from ("    " * bool(contexts) + line for line in code.lines(name))


def _call_code(call: CapturedCall, conversions: list[tuple[str, str]], fill: str) -> _Code:
    """Made-up arguments get the marks and conversions that the fixes give the real ones."""
    given = dict(zip(call.positional, call.args, strict=True)) | call.kwargs
    codes, before = {name: _code(value, fill) for name, value in given.items()}, []
    for name, statement in (each for each in conversions if each[0] in codes):
        variable = "made_up_" + re.sub(r"\W", "", name)
        before += [f"{variable} = {codes[name]}"] * (codes[name] != variable)
        before.append(re.sub(r"\b_0\b", variable, statement))
        codes[name] = variable
    listed = (f"{name}={code}" if name in call.kwargs else code for name, code in codes.items())
    return _Code(before, ", ".join(listed))


def _code(value: Any, fill: str) -> str:
    kind = type(value)
    if kind is torch.Tensor and value.layout == torch.strided:
        given = [*map(str, value.shape)] or ["()"]
        given += [f"dtype={value.dtype}"] * (value.dtype != torch.float32)
        given += [f'device="{value.device}"'] * (not value.is_cpu)
        given += ["requires_grad=True"] * value.requires_grad
        if value.is_contiguous():
            return f"torch.{fill}({', '.join(given)})"
        given[: value.dim()] = [str(tuple(value.shape)), str(value.stride())]
        return f"torch.empty_strided({', '.join(given)}).fill_({int(fill == 'ones')})"
    if kind is dict:
        items = (f"{_code(key, fill)}: {_code(each, fill)}" for key, each in value.items())
        return f"{{{', '.join(items)}}}"
    if kind in (list, tuple):
        listed = ", ".join(_code(each, fill) for each in value)
        return f"[{listed}]" if kind is list else f"({listed}{',' * (len(value) == 1)})"
    is_word = kind is str and value.isidentifier() and len(value) <= _LONGEST_WORD
    if is_word or kind in (bool, int, float, type(None)):
        return literal(value)
    raise _Unwritable(f"an argument of type `{kind.__name__}` cannot be synthesized")
