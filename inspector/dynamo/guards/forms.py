"""The old and the new value behind a guard that only calls a function."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch

from inspector.causes.values import Facts, compare, described
from inspector.compat.torch import private
from inspector.dynamo.guards.evaluate import Scope
from inspector.model import Cause, Part, Path
from inspector.model.paths import Attribute
from inspector.observe.values import describe
from inspector.torch_trace.parsers.guard_forms import Form, form_of
from inspector.torch_trace.parsers.guards import RawGuard, parse_tree

#: What an object holds, described by attribute.
State = dict[str, str]

_HIDDEN = (Part.PLACEMENT, Part.METADATA)
_KEEPS_STATE = re.compile(r"__dtensor_spec_|___check_(metadata|opaque)")
_OVERLAP = re.compile(r"check_overlapping\(overlapping=\[(.*)\], non_overlapping=\[(.*)\]\)")


def hidden_states(guard_tree: str, scope: Scope) -> dict[str, State]:
    """What some guards compare without printing it, by source."""
    guards = parse_tree(guard_tree) if _KEEPS_STATE.search(guard_tree) else []
    return {
        guard.source: _state(scope.get(guard.source), form.part)
        for guard in guards
        if (form := form_of(guard.code)) and form.part in _HIDDEN
    }


def _state(value: object, part: Part) -> State:
    if part == Part.PLACEMENT:
        return private.layout_of_dtensor(value)
    # Attributes are read, because asking an object for its metadata would run the user's code.
    held = getattr(value, "__dict__", {}).items()
    return {name: describe(each) for name, each in held if not isinstance(each, torch.Tensor)}


def explain(
    form: Form, guard: RawGuard, path: Path, scope: Scope, states: Mapping[str, State]
) -> list[Cause]:
    """For a guard that failed."""
    if form.part in _HIDDEN:
        if form.part == Part.PLACEMENT and path.leaf == "_spec":
            path = path.parent
        old, new = states.get(guard.source, {}), _state(scope.read(guard.source), form.part)
        changed = [name for name in old if new.get(name, old[name]) != old[name]]
        return [_held(form, path, n, old[n], new[n]) for n in changed] or [form.cause(path)]
    reading, _, expected = guard.code.partition(" == ")
    if "dict_order(" in reading:
        # This guard holds positions in the dict's storage, which do not tell the old keys.
        return [form.cause(path)]
    if form.part == Part.KEYS and isinstance(value := scope.read(guard.source), Mapping):
        return [form.cause(path, _keys(expected, scope), describe(list(value.keys())))]
    now = scope.get(reading) if expected else None
    if form.part == Part.POSITION and now is not None:
        return [form.cause(path, *(_position(each) for each in (scope.get(expected), now)))]
    if reading.startswith(f"{type(now).__name__}("):
        return compare(path, Facts(value=expected), Facts(value=repr(now))) or [form.cause(path)]
    return [form.cause(path)]


def _keys(text: str, scope: Scope) -> str:
    items = scope.get(text) if text else None
    return describe(list(items)) if isinstance(items, tuple) else ""


def _position(reading: object) -> str:
    """Torch reads an iterator as the number of its items, or as a tuple with the next one first."""
    return f"at {reading[0]}" if isinstance(reading, tuple) else f"{reading} items left"


def _held(form: Form, path: Path, name: str, old: str, new: str) -> Cause:
    if form.part == Part.PLACEMENT:
        return described(form.kind, path, old, new, part=form.part, aspect=name)
    (cause,) = compare(path, Facts(value=old), Facts(value=new))
    return cause.about(replace(path, steps=(*path.steps, Attribute(name))), part=form.part)


def overlap_changes(guard: RawGuard, scope: Scope) -> list[tuple[str, bool]]:
    """Each source that began or ceased to share memory with another, and whether it shared."""
    found = _OVERLAP.match(guard.code)
    groups = [re.split(r", (?=[LG]\[)", each) for each in found.groups()] if found else [[], []]
    shared = {source: not index for index, group in enumerate(groups) for source in group if source}
    now = private.overlapping([scope.read(source) for source in shared])
    return [(source, was) for i, (source, was) in enumerate(shared.items()) if (i in now) != was]
