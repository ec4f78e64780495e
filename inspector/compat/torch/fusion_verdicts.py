"""Listens while inductor's scheduler fuses, and keeps its last word on each pair of groups.

The scheduler is never asked anything, since asking can reorder loops and add guards.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, NamedTuple

from inspector.model import UnfusedKind
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private

FEATURE = "Recording fusion decisions"
_SCHEDULER, _CPP = "torch._inductor.scheduler", "torch._inductor.codegen.cpp"
_fuse = Private(_SCHEDULER, "Scheduler.fuse_nodes")
_can_fuse = Private(_SCHEDULER, "Scheduler.can_fuse")
_makes_cycle = Private(_SCHEDULER, "Scheduler.will_fusion_create_cycle")
_is_faster = Private(_SCHEDULER, "Scheduler.speedup_by_fusion")
_why = Private(_SCHEDULER, "WhyNoFuse.__call__")
_cpp_vertical = Private(_CPP, "CppScheduling.can_fuse_vertical")
_cpp_horizontal = Private(_CPP, "CppScheduling.can_fuse_horizontal")
_fits_outer_loop = Private(_CPP, "OuterLoopFusedSchedulerNode.check_outer_fusion_loop_level_attr")
_settings = Private("torch._inductor", "config")
# Torch 2.16 logs these and goes on, so they are not why it refuses.
_ASIDES = ("nested reduction plan declined", "backend declined the persistent lane plan")

Function = Callable[..., Any]


class Verdict(NamedTuple):
    reason: str
    #: None if it is to be read from torch's words.
    kind: UnfusedKind | None = None


_ALLOWED = Verdict("", UnfusedKind.NOT_CHOSEN)
_NO_GAIN = Verdict(_is_faster.path, UnfusedKind.NO_GAIN)
_DROPPED = Verdict(_fits_outer_loop.path, UnfusedKind.OUTER_LOOP_DROPPED)


@dataclass
class Verdicts:
    """A group's name lists its operations, so what was said of its parts is not found under it."""

    #: By operation, the group that it ended in.
    groups: dict[str, str] = field(default_factory=dict)
    checked: dict[tuple[str, str], Verdict] = field(default_factory=dict)
    #: For the pairs that passed every check, what was said when they were weighed.
    weighed: dict[tuple[str, str], Verdict] = field(default_factory=dict)
    #: The groups whose shared outer loop was given up when their code was written.
    split: set[str] = field(default_factory=set)
    #: The last refusal of the check that is running.
    said: Verdict | None = None

    def on(self, first: str, second: str) -> Verdict | None:
        """For two operations. None if their final groups were not compared in this order."""
        pair = self.groups.get(first, first), self.groups.get(second, second)
        if pair[0] == pair[1] and pair[0] in self.split:
            return _DROPPED
        verdict = self.checked.get(pair)
        return self.weighed.get(pair, verdict) if verdict == _ALLOWED else verdict


class _State(threading.local):
    verdicts: Verdicts | None = None


_state = _State()
_by_scheduler: weakref.WeakKeyDictionary[Any, Verdicts] = weakref.WeakKeyDictionary()


def of(scheduler: Any) -> Verdicts | None:
    """None if no recording asked for passes while it ran."""
    return _by_scheduler.get(scheduler)


def install(patches: Patches) -> None:
    # Inductor imports this before it lowers a graph for any device, and not for a cache hit.
    patches.when_imported("torch._inductor.codegen.cpp", partial(_install, patches))


def _install(patches: Patches) -> None:
    with hub.contained(FEATURE):
        hooks: dict[Private, Callable[[Function], Function]] = {
            _fuse: _listening,
            _can_fuse: partial(_watching, _note_check),
            _makes_cycle: partial(_watching, _note_cycle),
            _is_faster: partial(_watching, _note_weighing),
            _cpp_vertical: partial(_watching, _note_cpp_vertical),
            _cpp_horizontal: partial(_watching, partial(_note_cpp_horizontal, _settings.get())),
            _why: _noting_words,
            _fits_outer_loop: _noting_splits,
        }
        # With only some of these, a pair would be given the wrong reason.
        for name in hooks:
            name.get()
        for name, hook in hooks.items():
            patches.replace(name, hook)


def _listening(original: Function) -> Function:
    @wraps(original)
    def fuse_nodes(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        outer, verdicts = _state.verdicts, Verdicts() if hub.wants_passes() else None
        try:
            _state.verdicts = verdicts
            groups = original(scheduler, *args, **kwargs)
        finally:
            _state.verdicts = outer
        if verdicts is not None:
            with hub.contained(FEATURE):
                for group in groups:
                    names = (operation.get_name() for operation in group.get_nodes())
                    verdicts.groups |= dict.fromkeys(names, group.get_name())
                _by_scheduler[scheduler] = verdicts
        return groups

    return fuse_nodes


def _watching(note: Callable[[Verdicts, Any, Any, Any], None], original: Function) -> Function:
    """Shows `note` the two groups that a method is asked about, and its answer."""

    @wraps(original)
    def method(owner: Any, node1: Any, node2: Any, *args: Any, **kwargs: Any) -> Any:
        if (verdicts := _state.verdicts) is None:
            return original(owner, node1, node2, *args, **kwargs)
        before, verdicts.said = verdicts.said, None
        answer = original(owner, node1, node2, *args, **kwargs)
        with hub.contained(FEATURE):
            note(verdicts, node1, node2, answer)
        verdicts.said = verdicts.said or before
        return answer

    return method


def _pair(first: Any, second: Any) -> tuple[str, str]:
    return first.get_name(), second.get_name()


def _note_check(verdicts: Verdicts, first: Any, second: Any, is_allowed: Any) -> None:
    if is_allowed:
        verdicts.said = None
    refusal = verdicts.said or Verdict(_can_fuse.path, UnfusedKind.OTHER)
    verdicts.checked[_pair(first, second)] = _ALLOWED if is_allowed else refusal


def _note_cycle(verdicts: Verdicts, first: Any, second: Any, is_cycle: Any) -> None:
    if is_cycle:
        verdicts.said = verdicts.said or Verdict(_makes_cycle.path, UnfusedKind.BETWEEN)
        verdicts.checked[_pair(first, second)] = verdicts.said


def _note_weighing(verdicts: Verdicts, first: Any, second: Any, result: Any) -> None:
    """A timing may end later. If it went well, these two groups are gone."""
    if not result.should_fuse:
        verdicts.weighed[_pair(first, second)] = verdicts.said or _NO_GAIN


def _note_cpp_vertical(verdicts: Verdicts, first: Any, second: Any, is_allowed: Any) -> None:
    """The C++ backend refuses without a word, so these two go through its conditions."""
    if not is_allowed:
        plain = UnfusedKind.REDUCTION if first.is_reduction() else UnfusedKind.SIZES
        verdicts.said = Verdict(_cpp_vertical.path, _special_kind(first, second) or plain)


def _note_cpp_horizontal(
    settings: Any, verdicts: Verdicts, first: Any, second: Any, is_allowed: Any
) -> None:
    if not is_allowed:
        size = len(first.get_nodes()) + len(second.get_nodes())
        is_large = size > settings.cpp.max_horizontal_fusion_size
        plain = UnfusedKind.TOO_LARGE if is_large else UnfusedKind.SIZES
        verdicts.said = Verdict(_cpp_horizontal.path, _special_kind(first, second) or plain)


def _special_kind(*groups: Any) -> UnfusedKind | None:
    if any(group.is_template() for group in groups):
        return UnfusedKind.TEMPLATE
    if any(group.is_extern() for group in groups):
        return UnfusedKind.LIBRARY
    return UnfusedKind.OUTER_LOOP if any(map(inner_loops, groups)) else None


def inner_loops(group: Any) -> list[Any]:
    """The groups that share only their outer loop, if this one is made of such."""
    return list(group.get_outer_nodes()) if hasattr(group, "get_outer_nodes") else []


def _noting_words(original: Function) -> Function:
    @wraps(original)
    def why(holder: Any, reason: str, *args: Any) -> Any:
        if _state.verdicts is not None and reason not in _ASIDES:
            with hub.contained(FEATURE):
                _state.verdicts.said = Verdict(reason % args if args else reason)
        return original(holder, reason, *args)

    return why


def _noting_splits(original: Function) -> Function:
    @wraps(original)
    def check(group: Any, *args: Any, **kwargs: Any) -> Any:
        fits = original(group, *args, **kwargs)
        with hub.contained(FEATURE):
            if not fits and (verdicts := of(group.scheduler)):
                verdicts.split.add(group.get_name())
        return fits

    return check
