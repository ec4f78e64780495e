"""Every independent reason why a frame misses a cache entry."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch

from inspector.dynamo import ambient, size_causes, value_causes
from inspector.dynamo.captured import Captured, recall
from inspector.dynamo.entries import backend_name
from inspector.dynamo.evaluate import Missing, Scope, Unreadable
from inspector.dynamo.guard_tree import Check, flatten
from inspector.dynamo.naming import frame_aliases, hidden_aliases
from inspector.model import Cause, CauseKind, Location
from inspector.observe import sources
from inspector.observe.privacy import hidden, is_secret
from inspector.observe.values import WIDTH, describe, shorten
from inspector.parsing.changes import fold
from inspector.parsing.guard_text import RawGuard, expected_value, parse_tree
from inspector.parsing.names import user_name
from inspector.parsing.reasons import parse_reason

_AMBIENT = ("GLOBAL_STATE", "TORCH_FUNCTION_MODE_STACK", "DEFAULT_DEVICE")
_KEY = re.compile(r"list\((?:dict|\w*\.?OrderedDict)\.keys\((.*)\)\)\[\d+\]")
_ACCESS = re.compile(r"(.+)(?:\[([^\[\]]+)\]|\.(\w+))")


@dataclass
class Miss:
    """How a frame compares with one entry."""

    entry: Any
    causes: list[Cause] = field(default_factory=list)
    #: The guards that could not be judged without running the user's code.
    unjudged: list[str] = field(default_factory=list)

    @property
    def distance(self) -> float:
        # Another type or object counts for more, since it hides whatever changed inside it.
        hiding = sum(cause.kind in (CauseKind.TYPE, CauseKind.IDENTITY) for cause in self.causes)
        return len(self.causes) + 0.5 * hiding + 0.25 * bool(self.unjudged)


@dataclass
class Frame:
    """A frame about to run: its code, its variables, and the backend that would compile it."""

    code: CodeType
    locals: dict[str, Any]
    globals: dict[str, Any]
    backend: object
    caller: FrameType | None = None


def nearest(frame: Frame, entries: Sequence[Any], stop_at: int = 1) -> Miss:
    """The entry with the fewest changes, and of those the most recently used."""
    aliases = frame_aliases(frame.code, Scope(frame.locals, frame.globals), frame.caller)
    now = ambient.current()
    misses = []
    for entry in entries:
        misses.append(_Comparison(frame, entry, aliases, now).miss)
        if misses[-1].distance == stop_at:
            break
    # A frame that missed did not match any entry, so no cause there means that one was hidden.
    return min(misses, key=lambda miss: (stop_at > 0 and not miss.causes, miss.distance))


class _Comparison:
    def __init__(
        self, frame: Frame, entry: Any, aliases: dict[str, str], now: ambient.Ambient
    ) -> None:
        self.frame = frame
        self.miss = Miss(entry)
        self.known = recall(frame.code, entry) or Captured()
        manager = entry.guard_manager
        invalidated = getattr(manager, "invalidation_reason", "")
        if invalidated:
            self.checks = [Check(guard) for guard in parse_tree(self.known.guard_tree)]
        else:
            self.checks = flatten(manager, self.known.terms)
        self.scope = Scope(frame.locals, frame.globals, manager.closure_vars)
        self.aliases = aliases
        #: Sources whose value is another thing altogether, so that guards below them say nothing.
        self.replaced: list[str] = []
        self.found: list[Cause] = []
        if self.checks:
            before = self.known.ambient or ambient.from_guards([c.guard for c in self.checks])
            self.settings = ambient.changes(before, now)
            self._compare()
        if invalidated:
            self._add_invalidation(invalidated)
        elif entry.backend is not frame.backend and entry.backend != frame.backend:
            self.found.append(_backend_change(entry.backend, frame.backend))
        self.miss.causes = fold(self.found)

    def name(self, source: str) -> str:
        return user_name(source, self.aliases | hidden_aliases(source, self.scope))

    def _compare(self) -> None:
        distinct: dict[int, str] = {}
        for check in self.checks:
            guard = check.guard
            if guard.kind in _AMBIENT or self._is_moot(guard.source or guard.code):
                continue
            try:
                if guard.kind == "NO_TENSOR_ALIASING":
                    self._compare_distinct(guard, distinct)
                elif guard.kind == "OBJECT_ALIASING" or not guard.source:
                    self._compare_relation(check)
                else:
                    self._compare_value(check)
            except Missing:
                self._add_missing(guard)
            except Unreadable:
                self.miss.unjudged.append(guard.code)
        if any(cause.kind == CauseKind.INFERENCE_MODE for cause in self.settings):
            # The switch shows in every tensor's keys, and alone it fails no other guard.
            shown = [cause for cause in self.found if cause.kind == CauseKind.INFERENCE_MODE]
            self.found = [cause for cause in self.found if cause not in shown]
        self.found += self.settings

    def _is_moot(self, text: str) -> bool:
        if "___get_torch_function_mode_stack_at" in text:
            return any(cause.kind == CauseKind.FUNCTION_MODE for cause in self.settings)
        return any(re.search(re.escape(source) + r"(?!\w)", text) for source in self.replaced)

    def _add(self, cause: Cause, guard: RawGuard, source: str = "") -> None:
        location = cause.location or self._locate(guard, source)
        self.found.append(replace(cause, guard=guard.shown, location=location))

    def _compare_value(self, check: Check) -> None:
        guard = check.guard
        explain = partial(value_causes.explain, check, scope=self.scope, objects=self.known.objects)
        causes = explain(name="")
        if causes and (key := _KEY.fullmatch(guard.source)):
            self._add_keys(key[1], guard)
            return
        # Naming costs more than checking, so it waits for a guard that fails.
        for cause in explain(name=self.name(guard.source)) if causes else ():
            if cause.aspect == "length" and isinstance(self.scope.read(guard.source), dict):
                self._add_keys(guard.source, guard, cause)
                continue
            if mode := re.match(r"___get_torch_function_mode_stack_at\(\d+\)", guard.source):
                owner = type(self.scope.get(mode[0])).__name__
                attribute = user_name(guard.source.removeprefix(mode[0]))
                cause = replace(cause, kind=CauseKind.FUNCTION_MODE, name=owner + attribute)
            elif cause.kind in (CauseKind.TYPE, CauseKind.IDENTITY):
                if not self._is_tensor(guard.source) or not self._has_tensor_guard(guard.source):
                    self.replaced.append(guard.source.removesuffix(".__code__"))
            elif cause.kind == CauseKind.SHAPE and "._buffers[" in guard.source:
                cause = replace(cause, detail="parameter")
            elif cause.kind == CauseKind.VALUE:
                cause = replace(cause, detail=self._kind_of_value(guard.source))
            self._add(cause, guard)

    def _is_tensor(self, source: str) -> bool:
        return issubclass(type(self.scope.get(source)), torch.Tensor)

    def _has_tensor_guard(self, source: str) -> bool:
        return any(c.guard.kind == "TENSOR_MATCH" and c.guard.source == source for c in self.checks)

    def _kind_of_value(self, source: str) -> str:
        """Where a value lives, which decides how to keep it from being a constant."""
        if source.startswith("L['___stack"):
            return "after_break"
        access = _ACCESS.fullmatch(source)
        if access and issubclass(owner := type(self.scope.get(access[1])), torch.nn.Module):
            is_option = access[3] in getattr(owner, "__constants__", ())
            return "option" if is_option else "attribute"
        return "argument" if re.fullmatch(r"L\['\w+'\]", source) else ""

    def _add_keys(self, source: str, guard: RawGuard, by_length: Cause | None = None) -> None:
        """One cause for a dict, however many of its keys moved."""
        name, value = self.name(source), self.scope.read(source)
        if any(c.name == name and c.kind == CauseKind.CONTAINER for c in self.found):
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
        keys = [hidden(key) if is_secret(key) else shorten(key) for key in keys]
        before, after = f"[{', '.join(keys)}]", describe(list(dict.keys(value)))
        # A `Sequential` or a `ModuleList` keeps its layers in a dict, under their positions.
        is_list = source.endswith("._modules") and all(map(str.isdigit, dict.keys(value)))
        if name.endswith("_hooks") or (by_length and str(len(keys)) != by_length.before):
            count = by_length.before if by_length else "other keys"
            before, after, aspect = count, str(dict.__len__(value)), "length"
        elif is_list and len(keys) != dict.__len__(value):
            before, after, aspect = str(len(keys)), str(dict.__len__(value)), "length"
        else:
            aspect = "keys"
            if max(len(before), len(after)) >= WIDTH:
                before, after = _key_difference(keys, [describe(k) for k in dict.keys(value)])
        detail = "module" if source.endswith("._modules") else ""
        cause = Cause(CauseKind.CONTAINER, name, before, after, aspect=aspect, detail=detail)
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
                self.miss.unjudged.append(guard.code)
            return
        self.replaced.append(source)
        holder, name = access[1], self.name(access[1])
        if any(c.name == name and c.kind == CauseKind.CONTAINER for c in self.found):
            return
        if access[2] and holder not in ("L", "G") and isinstance(self.scope.get(holder), dict):
            self._add_keys(holder, guard)
        else:
            self._add(Cause(CauseKind.CONTAINER, self.name(source), "present", "missing"), guard)

    def _is_gone(self, source: str) -> bool:
        return self.scope.get(source, default=self) is self

    def _compare_distinct(self, guard: RawGuard, seen: dict[int, str]) -> None:
        first = seen.setdefault(id(self.scope.read(guard.source)), guard.source)
        if first != guard.source and self._is_tensor(first):
            first, second = sorted((first, guard.source), key=self._argument_order)
            after = f"the same tensor as {self.name(first)}"
            cause = Cause(CauseKind.ALIASING, self.name(second), "a separate tensor", after)
            self._add(cause, replace(guard, code=f"{first} is not {second}"), second)

    def _argument_order(self, source: str) -> int:
        names = [f"L['{name}']" for name in self.frame.code.co_varnames]
        return next((i for i, name in enumerate(names) if source.startswith(name)), len(names))

    def _compare_relation(self, check: Check) -> None:
        guard = check.guard
        if "L[" not in guard.code and "G[" not in guard.code:
            # A check on some state of torch's, which ignores the value that it is given.
            if check.test is not None and not check.test(self.frame.locals):
                hooks = "saved_tensors_hooks" in guard.code
                name = "the saved-tensor hooks setting" if hooks else guard.code.split(" ==")[0]
                self._add(Cause(CauseKind.GLOBAL_STATE, name, "as compiled", "changed"), guard)
        elif self.scope.read(guard.code):
            return
        elif " is " in guard.code:
            first, second = sorted(guard.code.split(" is ", 1), key=self._argument_order)
            what = "tensor" if self._is_tensor(second) else "object"
            before = f"the same {what} as {self.name(first)}"
            cause = Cause(CauseKind.ALIASING, self.name(second), before, f"a separate {what}")
            if all((c.kind, c.name) != (cause.kind, cause.name) for c in self.found):
                self._add(cause, guard, second)
        else:
            causes = size_causes.explain(guard, self.scope, self.known, self.name)
            for cause in causes or [Cause(CauseKind.OTHER, self.name(guard.code), "true", "false")]:
                if not any(self._implies(known, cause, guard) for known in self.found):
                    self._add(cause, guard)

    def _implies(self, known: Cause, new: Cause, guard: RawGuard) -> bool:
        """Whether a failed size condition only follows from a change already found."""
        if known.name != new.name:
            return False
        if known.kind == CauseKind.SHAPE and new.kind == CauseKind.STRIDE:
            tensor = self.scope.get(guard.code.partition(".stride()")[0].lstrip("("))
            with torch._C.DisableTorchFunction():
                return not isinstance(tensor, torch.Tensor) or bool(tensor.is_contiguous())
        same = known.kind == new.kind and set(new.dims) <= set(known.dims)
        return same or known.kind in (CauseKind.RANK, CauseKind.TYPE)

    def _add_invalidation(self, reason: str) -> None:
        cause = parse_reason(reason)
        freed = re.search(r"because (.+) got deallocated", reason)
        name = self.name(freed[1]) if freed else cause.name
        if all(not name.startswith(known.name) for known in self.found):
            self.found.append(replace(cause, name=name, location=self._read_at(freed and freed[1])))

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


def _key_difference(old: list[str], new: list[str]) -> tuple[str, str]:
    """Two long lists of keys, cut down to where they differ."""
    if set(old) == set(new):
        return "one order", "another"
    shared = f"{len(set(old) & set(new))} others"
    only_old, only_new = [k for k in old if k not in new], [k for k in new if k not in old]
    return shorten(f"[{', '.join([*only_old, shared])}]"), shorten(
        f"[{', '.join([*only_new, shared])}]"
    )


def _backend_change(before: object, after: object) -> Cause:
    old, new = backend_name(before, settings=True), backend_name(after, settings=True)
    new = new if new != old else f"another object named {new}"
    return Cause(CauseKind.BACKEND, "the backend", old, new, guard="BACKEND_MATCH")
