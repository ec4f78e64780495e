"""Every independent reason why a frame misses a cache entry."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from inspector.causes.misses import Miss, fold, nearest
from inspector.causes.values import Facts, aliasing, compare, described
from inspector.compat.torch import private
from inspector.compat.torch.callables import backend_name
from inspector.compat.torch.entries import Check, Entry
from inspector.compat.torch.frames import Frame
from inspector.dynamo import global_state
from inspector.dynamo.captured import Captured, recall
from inspector.dynamo.guards import forms, sizes, values
from inspector.dynamo.guards.evaluate import Missing, Scope, Unreadable
from inspector.dynamo.guards.naming import frame_aliases, hidden_aliases
from inspector.model import Cause, CauseKind, Described, Location, Part, Path, Role, Root, Value
from inspector.model.paths import Attribute
from inspector.observe import sources
from inspector.observe.values import describe
from inspector.torch_trace.parsers.guard_forms import form_of
from inspector.torch_trace.parsers.guard_wording import sources_in
from inspector.torch_trace.parsers.guards import RawGuard, expected_value, parse_tree
from inspector.torch_trace.parsers.names import MODE, path_of, user_name
from inspector.torch_trace.parsers.reasons import freed_source, parse_reason

_GLOBAL_STATE = ("GLOBAL_STATE", "TORCH_FUNCTION_MODE_STACK", "DEFAULT_DEVICE")
_UNNAMED = Path(Root.OTHER, "")
_KEY = re.compile(r"list\((?:dict|\w*\.?OrderedDict)\.keys\((.*)\)\)\[\d+\]")
_ACCESS = re.compile(r"(.+)(?:\[([^\[\]]+)\]|\.(\w+))")


def nearest_entry(frame: Frame, entries: Sequence[Entry], *, may_hit: bool = False) -> Miss[Entry]:
    aliases = frame_aliases(frame.code, Scope(frame.locals, frame.globals), frame.caller)
    now = global_state.current()
    miss = nearest((_Comparison(frame, e, aliases, now).miss for e in entries), may_hit=may_hit)
    assert miss is not None
    return miss


class _Comparison:
    def __init__(
        self, frame: Frame, entry: Entry, aliases: dict[str, str], now: global_state.GlobalState
    ) -> None:
        self.frame = frame
        self.miss = Miss(entry, [])
        self.known = recall(frame.code, entry) or Captured()
        if entry.invalidation:
            self.checks = [Check(guard) for guard in parse_tree(self.known.guard_tree)]
        else:
            self.checks = entry.checks(self.known.terms)
        self.scope = Scope(frame.locals, frame.globals, entry.helpers)
        self.aliases = aliases
        #: Sources whose value is another thing altogether, so that guards below them say nothing.
        self.replaced: list[str] = []
        self.found: list[Cause] = []
        if self.checks:
            before = self.known.state or global_state.from_guards([c.guard for c in self.checks])
            self.settings = global_state.changes(before, now)
            self._compare()
        if entry.invalidation:
            self._add_invalidation(entry.invalidation)
        elif entry.backend is not frame.backend and entry.backend != frame.backend:
            self.found.append(_backend_change(entry.backend, frame.backend))
        self.miss.causes = fold(self.found)

    def path(self, source: str) -> Path:
        return path_of(source, self.aliases | hidden_aliases(source, self.scope))

    def _compare(self) -> None:
        distinct: dict[int, str] = {}
        for check in self.checks:
            guard = check.guard
            if guard.kind in _GLOBAL_STATE or self._is_moot(guard.source or guard.code):
                continue
            try:
                if guard.kind == "NO_TENSOR_ALIASING":
                    self._compare_distinct(guard, distinct)
                elif guard.kind == "STORAGE_OVERLAPPING":
                    self._compare_overlap(guard)
                elif guard.kind == "OBJECT_ALIASING" or not guard.source:
                    self._compare_relation(check)
                else:
                    self._compare_value(check)
            except Missing:
                self._add_missing(guard)
            except Unreadable:
                self.miss.uncertain = True
        if any(cause.kind == CauseKind.INFERENCE_MODE for cause in self.settings):
            # The switch shows in every tensor's keys, and alone it fails no other guard.
            shown = [cause for cause in self.found if cause.kind == CauseKind.INFERENCE_MODE]
            self.found = [cause for cause in self.found if cause not in shown]
        self.found += self.settings

    def _is_moot(self, text: str) -> bool:
        if MODE in text:
            return any(cause.kind == CauseKind.FUNCTION_MODE for cause in self.settings)
        return any(re.search(re.escape(source) + r"(?!\w)", text) for source in self.replaced)

    def _add(self, cause: Cause, guard: RawGuard, source: str = "") -> None:
        location = cause.location or self._locate(guard, source)
        entered = self.known.entered.get(source or guard.source)
        via = self.known.locate(*entered) if entered else None
        keeper = self._keeper(cause, guard.source, location)
        cause = replace(cause, guard=guard.shown, location=location, via=via, keeper=keeper)
        self.found.append(cause)

    def _keeper(self, cause: Cause, source: str, read_at: Location | None) -> str:
        """The library that holds or reads a number or a flag which is behind a private name."""
        access = _ACCESS.fullmatch(source)
        names = (each.name for each in cause.path.steps if isinstance(each, Attribute))
        if cause.kind != CauseKind.VALUE or not access or all(n[0] != "_" for n in names):
            return ""
        home = sys.modules.get(type(self.scope.get(access[1])).__module__)
        files = getattr(home, "__file__", None) or "", read_at.file if read_at else ""
        libraries = map(sources.library_of, files)
        return next((each for each in libraries if each not in ("", "torch")), "")

    def _compare_value(self, check: Check) -> None:
        guard = check.guard
        explain = partial(values.explain, check, scope=self.scope, known=self.known)
        # Naming costs more than checking, so it waits for a guard that fails.
        if not explain(path=_UNNAMED):
            return
        if key := _KEY.fullmatch(guard.source):
            self._add_keys(key[1], guard)
            return
        for cause in explain(path=self.path(guard.source)):
            if cause.part == Part.LENGTH and isinstance(self.scope.read(guard.source), dict):
                self._add_keys(guard.source, guard, cause)
                continue
            if mode := re.match(rf"{MODE}\(\d+\)", guard.source):
                name = type(self.scope.get(mode[0])).__name__ + user_name(
                    guard.source[mode.end() :]
                )
                cause = cause.about(Path.of(name, Root.SETTING), kind=CauseKind.FUNCTION_MODE)
            elif guard.source.endswith("._current_level") and (form := form_of(cause.name)):
                cause = form.cause(_UNNAMED)
            elif cause.part in (Part.KEYS, Part.POSITION):
                self.replaced.append(guard.source)
            elif cause.kind in (CauseKind.TYPE, CauseKind.IDENTITY):
                if not self._is_tensor(guard.source) or not self._has_tensor_guard(guard.source):
                    self.replaced.append(guard.source.removesuffix(".__code__"))
            elif cause.kind == CauseKind.VALUE and (role := self._role_in_module(guard.source)):
                cause = cause.about(replace(cause.path, role=role))
            self._add(cause, guard)

    def _is_tensor(self, source: str) -> bool:
        return issubclass(type(self.scope.get(source)), torch.Tensor)

    def _has_tensor_guard(self, source: str) -> bool:
        return any(c.guard.kind == "TENSOR_MATCH" and c.guard.source == source for c in self.checks)

    def _role_in_module(self, source: str) -> Role | None:
        access = _ACCESS.fullmatch(source)
        if access and issubclass(owner := type(self.scope.get(access[1])), torch.nn.Module):
            return (
                Role.OPTION if access[3] in getattr(owner, "__constants__", ()) else Role.ATTRIBUTE
            )
        return None

    def _has_container_cause(self, path: Path) -> bool:
        return any(c.name == str(path) and c.kind == CauseKind.CONTAINER for c in self.found)

    def _add_keys(self, source: str, guard: RawGuard, by_length: Cause | None = None) -> None:
        """One cause for a dict, however many of its keys moved."""
        path, value = self.path(source), self.scope.read(source)
        if self._has_container_cause(path):
            return
        ordered = [
            expected_value(c.guard)
            for c in self.checks
            if (key := _KEY.fullmatch(c.guard.source)) and key[1] == source
        ]
        read = [
            access[2]
            for c in self.checks
            if (access := _ACCESS.fullmatch(c.guard.source)) and access[1] == source
        ]
        keys = list(dict.fromkeys(filter(None, ordered))) or list(dict.fromkeys(filter(None, read)))
        keys = [re.sub(r"^<(\w+\.\w+): .*>$", r"\1", key) for key in keys]  # An enum's member.
        self.replaced.append(f"list(dict.keys({source}))")
        now = [repr(key) if type(key) is str else describe(key) for key in dict.keys(value)]
        # A `Sequential` or a `ModuleList` keeps its layers in a dict, under their positions.
        is_list = path.role == Role.MODULE and all(map(str.isdigit, dict.keys(value)))
        old: Value = by_length.old if by_length else len(keys)
        if path.role == Role.HOOKS and not by_length:
            old = Described("other keys")
        # The guards know every key only if the code went through the whole dict.
        if path.role == Role.HOOKS or old != len(keys) or (is_list and old != len(now)):
            causes = [Cause.of(CauseKind.CONTAINER, path, old, len(now), part=Part.LENGTH)]
        else:
            causes = compare(path, Facts(keys=tuple(keys)), Facts(keys=tuple(now)))
        for cause in causes or [described(CauseKind.CONTAINER, path, "other keys", "these")]:
            self._add(cause, guard, source)

    def _add_missing(self, guard: RawGuard) -> None:
        """Blames the container that lost a member, unless its length was blamed already."""
        source = guard.source
        key = _KEY.search(source)
        if key and self._is_gone(key[0]) and isinstance(self.scope.get(key[1]), dict):
            self._add_keys(key[1], guard)
            return
        while (access := _ACCESS.fullmatch(source)) and self._is_gone(access[1]):
            source = access[1]
        if access is None:
            if not any(cause.kind in (CauseKind.RANK, CauseKind.CONTAINER) for cause in self.found):
                self.miss.uncertain = True
            return
        self.replaced.append(source)
        holder = access[1]
        if self._has_container_cause(self.path(holder)):
            return
        if access[2] and holder not in ("L", "G") and isinstance(self.scope.get(holder), dict):
            self._add_keys(holder, guard)
        else:
            self._add(
                described(CauseKind.CONTAINER, self.path(source), "present", "missing"), guard
            )

    def _is_gone(self, source: str) -> bool:
        return self.scope.get(source, default=self) is self

    def _compare_distinct(self, guard: RawGuard, seen: dict[int, str]) -> None:
        first = seen.setdefault(id(self.scope.read(guard.source)), guard.source)
        if first != guard.source and self._is_tensor(first):
            first, second = sorted((first, guard.source), key=self._argument_order)
            cause = aliasing(self.path(second), str(self.path(first)), was_same=False)
            self._add(cause, guard._replace(code=f"{first} is not {second}"), second)

    def _compare_overlap(self, guard: RawGuard) -> None:
        for source, shared in forms.overlap_changes(guard, self.scope)[-1:]:
            told = "sharing memory with another input", "having memory of its own"
            told = told if shared else told[::-1]
            cause = described(CauseKind.ALIASING, self.path(source), *told, part=Part.OVERLAP)
            self._add(cause, guard, source)

    def _argument_order(self, source: str) -> int:
        names = [f"L['{name}']" for name in self.frame.code.co_varnames]
        return next((i for i, name in enumerate(names) if source.startswith(name)), len(names))

    def _compare_relation(self, check: Check) -> None:
        guard, form = check.guard, form_of(check.guard.code)
        if "L[" not in guard.code and "G[" not in guard.code:
            # A check on some state of torch's, which ignores the value that it is given.
            if check.test is not None and not check.test(self.frame.locals):
                self._add(form.cause(_UNNAMED) if form else Cause.other("a setting"), guard)
        elif form and check.test is not None:
            if not check.test(self.frame.locals):
                self._add(form.cause(self.path(sources_in(guard.code)[0])), guard)
        elif self.scope.read(guard.code):
            return
        elif " is " in guard.code:
            first, second = sorted(guard.code.split(" is ", 1), key=self._argument_order)
            what = "tensor" if self._is_tensor(second) else "object"
            cause = aliasing(self.path(second), str(self.path(first)), True, what)
            if all((c.kind, c.name) != (cause.kind, cause.name) for c in self.found):
                self._add(cause, guard, second)
        else:
            causes = sizes.explain(guard, self.scope, self.known, self.path)
            for cause in causes or [Cause.other(str(self.path(guard.shown)))]:
                if not any(self._implies(known, cause, guard) for known in self.found):
                    self._add(cause, guard)

    def _implies(self, known: Cause, new: Cause, guard: RawGuard) -> bool:
        """Whether a failed size condition only follows from a change already found."""
        if known.name != new.name:
            return False
        if known.kind == CauseKind.SHAPE and new.kind == CauseKind.STRIDE:
            tensor = self.scope.get(guard.code.partition(".stride()")[0].lstrip("("))
            with private.no_torch_function():
                return not isinstance(tensor, torch.Tensor) or bool(tensor.is_contiguous())
        same = known.kind == new.kind and set(new.dims) <= set(known.dims)
        return same or known.kind in (CauseKind.RANK, CauseKind.TYPE)

    def _add_invalidation(self, reason: str) -> None:
        cause, freed = parse_reason(reason), freed_source(reason)
        path = self.path(freed) if freed else cause.path
        if not any(path.is_within(known.path) for known in self.found):
            self.found.append(cause.about(path, location=self._read_at(freed)))

    def _read_at(self, source: str | None) -> Location | None:
        read = self.known.reads.get(source or "")
        return self.known.locate(*read) if read else None

    def _locate(self, guard: RawGuard, source: str) -> Location | None:
        cited = guard.cited
        if read := self._read_at(source or guard.source):
            return read
        if cited is None:
            return None
        files = [self.frame.code.co_filename, *self.known.sources]
        file = next((file for file in files if file.endswith(cited.file)), None)
        return sources.locate(file, cited.line) if file else cited


def _backend_change(before: object, after: object) -> Cause:
    old, new = backend_name(before, settings=True), backend_name(after, settings=True)
    new = new if new != old else f"another object named {new}"
    return described(
        CauseKind.BACKEND, Path(Root.SETTING, "the backend"), old, new, guard="BACKEND_MATCH"
    )
