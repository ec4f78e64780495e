"""Causes for a miss that comes again and again, worked out once for each state of the values."""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch

from inspector.causes.misses import Miss, nearest
from inspector.compat.torch import entries, private
from inspector.compat.torch.entries import Check, Entry
from inspector.compat.torch.frames import Frame
from inspector.dynamo import global_state
from inspector.dynamo.guards import comparison, sizes
from inspector.dynamo.guards.evaluate import Scope
from inspector.model import Cause

_SCALARS = (type(None), bool, int, str, bytes, torch.dtype, torch.device)
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_KEYED = (dict, OrderedDict, defaultdict)
#: Guards that look only at which object a value is, at its type, or at its length or keys.
_OF_OBJECTS = {
    *("ID_MATCH", "TYPE_MATCH", "NONE_MATCH", "NOT_NONE", "TRUE_MATCH", "FALSE_MATCH"),
    *("NO_TENSOR_ALIASING", "OBJECT_ALIASING"),
}
_OF_CONTAINERS = _OF_OBJECTS | {"LENGTH_CHECK", "DICT_LENGTH", "DICT_CONTAINS"}
_OF_SETTINGS = ("GLOBAL_STATE", "TORCH_FUNCTION_MODE_STACK", "DEFAULT_DEVICE")
_ABSENT = object()


class _Unsure(Exception):
    """A guard looks at more than a fingerprint holds."""


class Repeats:
    """Equal states give the very same list, so that their calls can be logged as repeats."""

    def __init__(self) -> None:
        self._entries: dict[int, _Remembered] = {}
        self._settings = global_state.Fingerprints()

    def causes(self, frame: Frame, codes: list[CodeType | None]) -> list[Cause]:
        """`codes` are those of the frame's entries."""
        try:
            settings = self._settings.current()
            if settings is None or not all(codes):
                raise _Unsure
            found = nearest(self._of(code).miss(frame, settings) for code in codes if code)
            return found.causes if found else []
        except _Unsure:
            return comparison.nearest_entry(frame, entries.cache_entries(frame.code)).causes

    def _of(self, code: CodeType) -> "_Remembered":
        known = self._entries.get(id(code))
        if known is None or known.code() is not code:
            known = self._entries[id(code)] = _Remembered(code)
        return known


class _Remembered:
    """The misses of one entry. It is asked only while that entry is in dynamo's cache."""

    def __init__(self, code: CodeType) -> None:
        self.code = weakref.ref(code)
        self._misses: dict[object, Miss[None]] = {}
        self._kinds: dict[str, set[str]] = defaultdict(set)
        self._conditions: list[str] = []
        self._state_tests: list[Callable[[Any], bool]] = []
        self._is_unsure = False
        entry = self._entry()
        self._helpers = entry.helpers
        for check in entry.checks({}):
            self._add(check)

    def _entry(self) -> Entry:
        code = self.code()
        if code is None or (found := entries.find_entry(code)) is None:
            raise _Unsure
        return found[1]

    def _add(self, check: Check) -> None:
        guard = check.guard
        if guard.kind in _OF_SETTINGS:
            return
        if guard.kind == "STORAGE_OVERLAPPING":
            self._is_unsure = True
        elif guard.source:
            self._kinds[guard.source].add(guard.kind)
        elif "L[" in guard.code or "G[" in guard.code:
            self._conditions.append(guard.code)
            self._is_unsure |= check.test is not None
        elif check.test is not None:
            self._state_tests.append(check.test)

    def miss(self, frame: Frame, settings: object) -> Miss[None]:
        if self._is_unsure:
            raise _Unsure
        # It stays set if this raises, so that a large model is not read twice at every call.
        self._is_unsure = True
        key = settings, id(frame.backend), self._fingerprint(frame)
        self._is_unsure = False
        if (known := self._misses.get(key)) is None:
            found = comparison.nearest_entry(frame, [self._entry()])
            known = self._misses[key] = Miss(None, found.causes, found.uncertain)
        return known

    def _fingerprint(self, frame: Frame) -> tuple[object, ...]:
        scope = Scope(frame.locals, frame.globals, self._helpers)
        prints: list[object] = [test(frame.locals) for test in self._state_tests]
        order: dict[int, int] = {}
        with private.no_torch_function():
            for source, kinds in self._kinds.items():
                value = scope.get(source, _ABSENT)
                prints += order.setdefault(id(value), len(order)), _fingerprint(value, kinds)
        for condition in self._conditions:
            holds = scope.get(condition, _ABSENT)
            if type(holds) is not bool:
                raise _Unsure
            prints += holds, *sorted(sizes.term_values(condition, scope).items())
        return tuple(prints)


def _fingerprint(value: Any, kinds: set[str]) -> object:
    kind = type(value)
    if kind in _TENSORS and value.layout == torch.strided and not value.is_nested:
        if vars(value) or "LAMBDA_GUARD" in kinds:
            raise _Unsure  # It may have marks on its dimensions.
        layout = value.shape, value.stride(), value.storage_offset()
        keys = private.dispatch_keys(value).raw_repr()
        return kind, layout, value.dtype, value.device, value.requires_grad, keys
    if kind in _SCALARS or value is _ABSENT:
        return kind, value
    if kind is float:
        return repr(value)
    if kind in (list, tuple) and kinds <= _OF_CONTAINERS:
        return kind, len(value), id(value) if "ID_MATCH" in kinds else 0
    if kind in _KEYED and kinds <= _OF_CONTAINERS and all(type(key) in _SCALARS for key in value):
        return kind, tuple(value), id(value) if "ID_MATCH" in kinds else 0
    if kinds <= _OF_OBJECTS:
        # A new function can take the address of one that was freed.
        return id(kind), id(value), value.__qualname__ if kind is FunctionType else ""
    raise _Unsure
