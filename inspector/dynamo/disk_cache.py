"""Why inductor's disk cache missed: what differs from the nearest entry of the same code.

An entry is a pickle. It is only searched and tokenized, so nothing in it runs.
"""

import json
import pickletools
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from inspector.compat.torch import private
from inspector.model import KeyChange, KeyPart
from inspector.observe import sources
from inspector.torch_trace.assembler import Compile
from inspector.torch_trace.parsers.settings import shown

#: By name, the hash and the text of each thing that goes into a key.
Key = dict[str, tuple[str, str]]
#: The file, line, function and code that a graph cites.
Citation = tuple[str, str, str, str]

_COMPONENT = re.compile(r"\[([a-z2-7]{51})\] (\w+(?:\[[^\]\n]*\])?): (.*)", re.DOTALL)
_CITATION = re.compile(r"# File: ([^\n]+?):(\d+) in (\S+), code: ?([^\n]*)")
# Code that has no source file is cited only in tracebacks.
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in ([\w<>]+)()')
_PROPERTY = re.compile(
    r"\b(dtype|shape|stride|device|requires_grad|storage_offset|is_inference)="
    r"(\w*\.?\w*\([^=]*?(?:=[^)]*)?\)|[\w.]+)(?=, \w+=)"
)
_NUMBER = re.compile(r"(?<![\w.])-?\d[\d.e+-]*")
_BACKWARD = "fx_kwargs[is_backward]"
_GRAPH = KeyChange(KeyPart.GRAPH)
_MOST_ENTRIES = 500
_BEGAN = time.time()


def changes(compile_: Compile, verdict: str, is_generated: bool) -> tuple[KeyChange, ...]:
    """`verdict` is what torch logged of the miss. A first compile has no changes."""
    miss, compilation = json.loads(verdict), compile_.compilation
    ours = _key(miss.get("components", ()))
    if not ours or ours.get(_BACKWARD, ("", ""))[1] == "True":
        return ()
    traces = (each.stack_trace for each in compile_.artifacts.facts.get("dynamo", {}).values())
    cited = _citations("\n".join([compile_.artifacts.texts.get("inductor", ""), *traces]))
    found = []
    for path, written in _entries(compilation.started):
        # A new size or graph within one process is a recompile, which has its own finding.
        is_news = written < _BEGAN and not compilation.causes
        if path.parent.name == miss["key"]:
            if miss.get("cache_status_detailed") != "guard_miss" or not _stored_key(path):
                return (KeyChange(KeyPart.DAMAGED, str(path)),)
            found += [[KeyChange(KeyPart.GUARDS)]] * is_news
        elif _is_same_code(cited, _stored_citations(path)) and (theirs := _stored_key(path)):
            told = list(_differences(theirs, ours))
            # Every PyTensor function cites the linker's lines, so only its graph tells it apart.
            if is_generated and (_GRAPH in told or not _has_same_ops(theirs, ours)):
                continue
            is_same_graph = all(each.part not in (KeyPart.INPUT, KeyPart.GRAPH) for each in told)
            if theirs.get(_BACKWARD) == ours.get(_BACKWARD) and (is_same_graph or is_news):
                found.append(told)
    return tuple(min(found, key=_distance, default=()))


def _distance(told: list[KeyChange]) -> tuple[bool, bool, int]:
    parts = {each.part for each in told}
    return KeyPart.GRAPH in parts, KeyPart.INPUT in parts, len(told)


def _entries(before: float) -> list[tuple[Path, float]]:
    """The newest, with the times at which they were written."""
    found = []
    for path in Path(private.disk_cache_folder()).glob("*/*/[!.]*"):
        with suppress(OSError):  # Another process may be clearing the cache.
            found.append((path, path.stat().st_mtime))
    earlier = (each for each in found if each[1] < before)
    return sorted(earlier, key=lambda each: -each[1])[:_MOST_ENTRIES]


def _key(components: list[str]) -> Key:
    found = filter(None, map(_COMPONENT.match, components))
    return {each[2]: (each[1], each[3]) for each in found}


def _stored_key(path: Path) -> Key:
    """Empty if the entry is damaged."""
    try:
        tokens = pickletools.genops(path.read_bytes())
        return _key([text for _, text, _ in tokens if isinstance(text, str)])
    except (OSError, ValueError):
        return {}


def _citations(text: str) -> frozenset[Citation]:
    """A library's lines are in many programs, so they count only if there are no others."""
    cited = frozenset(_CITATION.findall(text) or _FRAME.findall(text))
    return frozenset(each for each in cited if sources.is_editable(each[0])) or cited


@lru_cache(maxsize=2 * _MOST_ENTRIES)
def _stored_citations(path: Path) -> frozenset[Citation]:
    with suppress(OSError):
        return _citations(path.read_bytes().decode(errors="replace"))
    return frozenset()


def _is_same_code(ours: frozenset[Citation], theirs: frozenset[Citation]) -> bool:
    """A line may have been edited where it stands, or moved as it is, as to a new cell."""
    places, texts = {each[:3] for each in theirs}, {each[2:] for each in theirs if each[3]}
    shared = sum(each[:3] in places or each[2:] in texts for each in ours)
    return shared > 0 and 2 * shared >= max(len(ours), len(theirs))


def _has_same_ops(theirs: Key, ours: Key) -> bool:
    """Sizes are written into a graph, so other inputs explain other numbers, but no more."""
    before, after = (_NUMBER.sub("", key.get("gm", ("", ""))[1]) for key in (theirs, ours))
    return before == after


def _differences(theirs: Key, ours: Key) -> Iterator[KeyChange]:
    absent = "", "unset"
    # The hashes decide, because some values print an address.
    changed = {
        name: (old[1], new[1])
        for name in {**theirs, **ours}
        if (old := theirs.get(name, absent))[0] != (new := ours.get(name, absent))[0]
    }
    if "torch_version" in changed:
        # Another build has other settings, and hashes the same values differently.
        yield KeyChange(KeyPart.TORCH)
        return
    inputs = {name: changed.pop(name) for name in list(changed) if "example_inputs" in name}
    pairs = [(name, *texts) for name, texts in inputs.items()]
    is_aligned = all(name in theirs and name in ours for name in inputs)
    told = [each for pair in pairs for each in _input_changes(*pair)] if is_aligned else []
    yield from told
    if (changed.pop("gm", None) or inputs) and not (told and _has_same_ops(theirs, ours)):
        yield _GRAPH
    if any(name.startswith("system_info") for name in changed):
        yield KeyChange(KeyPart.SYSTEM)
    settings = {name: texts for name, texts in changed.items() if "system_info" not in name}
    # What torch passes to inductor follows from the graph and the settings.
    own = {name: texts for name, texts in settings.items() if not name.startswith("fx_kwargs")}
    is_explained = own or inputs or theirs.get("gm") != ours.get("gm")
    for name, (old_text, new_text) in (own if is_explained else settings).items():
        plain = re.sub(r"^(\w+?)(?:_config)?\[(.*)\]$", r"\1.\2", name)
        yield KeyChange(KeyPart.SETTING, plain, _value(old_text), _value(new_text))


def _value(text: str) -> str:
    """A custom pass is known by a hash, which prints as raw bytes."""
    return shown(text) if text.isprintable() and "\ufffd" not in text else ""


def _input_changes(name: str, before: str, after: str) -> Iterator[KeyChange]:
    old, new = (
        {key: re.sub(r"torch\.(Size\()?|(?<=\])\)", "", value) for key, value in found}
        for found in map(_PROPERTY.findall, (before, after))
    )
    differing = [key for key in new if key in old and old[key] != new[key]]
    for key in differing:
        if key != "stride" or "shape" not in differing:
            position = int(re.sub(r"\D", "", name))
            yield KeyChange(KeyPart.INPUT, key, old[key], new[key], position)
