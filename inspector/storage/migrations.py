"""Works out the fields that files of earlier releases lack, from the words that they hold."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from inspector.model import Cause, CauseKind, Compilation, Journal, Part, Path, Role, Root, Use
from inspector.model.values import from_repr
from inspector.torch_trace.parsers.names import FROM_NUMPY, path_of

_SETTINGS = ("grad_mode", "autocast", "function_mode", "global_state", "backend")
_ROOTS = {"setting": Root.SETTING, "after_break": Root.INTERMEDIATE}
_ASPECTS = {"length": Part.LENGTH, "keys": Part.KEYS, "storage offset": Part.OFFSET}
_SWITCHES = {"on": True, "off": False}


def typed_cause(cause: Cause, saved: dict[str, Any]) -> Cause:
    if "others" not in saved:
        cause = replace(cause, others=tuple(map(_path_named, cause.also)))
    if "path" in saved:
        return cause
    detail = str(saved.get("detail", ""))
    path = _path_named(cause.name)
    if cause.kind in _SETTINGS or detail in _ROOTS:
        path = Path(_ROOTS.get(detail, Root.SETTING), cause.name)
    elif cause.kind == CauseKind.VALUE and not detail and path.root == Root.ARGUMENT:
        path = replace(path, root=Root.OTHER)
    part = _member(Part, detail) if detail != "attribute" or cause.kind != "value" else Part.OTHER
    role = _member(Role, detail) if part == Part.OTHER else Role.OTHER
    if role == Role.OTHER:
        role = Role.ARRAY if FROM_NUMPY in cause.guard else path.role
    words = _SWITCHES if path.root == Root.SETTING else {}
    old, new = (words.get(text, from_repr(text)) for text in (cause.before, cause.after))
    part, use = _ASPECTS.get(cause.aspect, part), _member(Use, detail)
    return replace(cause, path=replace(path, role=role), old=old, new=new, part=part, use=use)


def _path_named(name: str) -> Path:
    return path_of(re.sub(r"^\(?argument (\d{1,9})\)?", lambda m: f"args[{int(m[1]) - 1}]", name))


def _member(kind: Any, word: str) -> Any:
    return next((each for each in kind if each == word), kind.OTHER)


def complete_compilation(compilation: Compilation, saved: dict[str, Any]) -> None:
    function, resumes, _ = compilation.function.partition(" after line ")
    if resumes and "continues" not in saved:
        compilation.continues = function
    compilation.interrupted |= compilation.error.startswith("KeyboardInterrupt")


def count_entries(journal: Journal) -> None:
    """Older files lack `entries`, so the graphs that dynamo built in the file are counted."""
    counts: Counter[str] = Counter()
    limit = int(journal.environment.get("recompile_limit", "0"))
    for each in journal.compilations:
        frame = re.fullmatch(r"((?:rank\d+:)?\d+)/\d+", each.id)
        if frame and limit and each.seconds and not each.error:
            counts[frame[1]] += 1
            each.entries, each.limit = counts[frame[1]], limit
