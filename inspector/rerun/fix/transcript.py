"""What one run of a program did, and the first way in which another run differs."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest

from inspector.analysis.units import counted
from inspector.observe.privacy import shorten
from inspector.rerun.fix.digests import Digest, Numbers, difference, largest_in

_FLOAT = re.compile(r"(?<![\w.])[-+]?(\d+\.\d*(e[-+]?\d+)?|\d+e[-+]?\d+)(?![\d.])")
# A gradient that is zero in theory is all rounding error, and so is what an optimizer makes of it.
_FLOOR = 1e-6


@dataclass
class CallRecord:
    function: str
    #: The type of the exception, if the call raised.
    raised: str = ""
    results: dict[str, Digest] = field(default_factory=dict)
    #: What the call changed, with its value before and after.
    mutations: dict[str, tuple[Digest | None, Digest | None]] = field(default_factory=dict)


@dataclass
class Transcript:
    calls: list[CallRecord] = field(default_factory=list)
    #: For each input and parameter, its gradient in each backward pass.
    gradients: dict[str, list[Digest]] = field(default_factory=dict)
    #: By where it went, such as `stdout`.
    printed: dict[str, str] = field(default_factory=dict)
    #: By path, what it wrote into text files.
    written: dict[str, str] = field(default_factory=dict)
    #: The numbers and arrays that the program's variables hold at its end.
    variables: dict[str, Digest] = field(default_factory=dict)


def first_difference(old: Transcript, new: Transcript) -> str:
    """A clause. Empty if the runs agree."""
    return next(_differences(old, new), "")


def unsteady(one: Transcript, other: Transcript) -> set[str]:
    """The variables that two runs of one program leave different, as a timer is."""
    pairs = ((name, value, other.variables.get(name)) for name, value in one.variables.items())
    return {name for name, first, second in pairs if difference(first, second, _FLOOR)}


def variable_difference(old: Transcript, new: Transcript, ignored: set[str]) -> str:
    """Finds what no call shows, as when a list comes to hold one tensor many times."""
    for name, value in new.variables.items():
        is_array = isinstance(value, Numbers) and value.shape is not None
        is_compared = is_array and name in old.variables and name not in ignored
        if is_compared and (found := difference(old.variables[name], value, _FLOOR, True)):
            return f"at the end, `{name}` {found}"
    return ""


def file_difference(old: Transcript, again: Transcript, new: Transcript) -> str:
    """A file that two unedited runs write differently, as with a timer in it, is left out."""
    for path, text in old.written.items():
        name = f"`{os.path.basename(path)}`"
        second, edited = ({name: each.written.get(path, "")} for each in (again, new))
        is_steady = not any(_of_text({name: text}, second))
        if is_steady and (found := next(_of_text({name: text}, edited), "")):
            return found
    return ""


def _floor(alike: Iterable[Digest | None]) -> float:
    """Where all values are tiny, so is their rounding error."""
    return _FLOOR * min(largest_in(alike), 1.0)


def _differences(old: Transcript, new: Transcript) -> Iterator[str]:
    for number, (before, after) in enumerate(zip(old.calls, new.calls, strict=False), 1):
        yield from (f"in call {number}, {each}" for each in _of_call(before, after))
    if len(old.calls) != len(new.calls):
        yield f"{counted(len(old.calls), 'compiled call')} became {len(new.calls):,}"
    floor = _floor(each for passes in old.gradients.values() for each in passes)
    for name in old.gradients | new.gradients:
        for pair in zip_longest(old.gradients.get(name, []), new.gradients.get(name, [])):
            if found := difference(*pair, floor):
                yield f"the gradient of {name} {found}"
    yield from _of_text(old.printed, new.printed)


def _of_call(old: CallRecord, new: CallRecord) -> Iterator[str]:
    if old.function != new.function:
        yield f"`{old.function}` became `{new.function}`"
    if old.raised != new.raised:
        yield f"`{new.function}` raised {new.raised or 'nothing'}, not {old.raised or 'nothing'}"
    for name in old.results | new.results:
        if found := difference(old.results.get(name), new.results.get(name)):
            yield f"`{name}` of `{new.function}` {found}"
    floor = _floor(after for _, after in old.mutations.values())
    for name, (start, _) in (old.mutations | new.mutations).items():
        # What one run left alone still has the value that the other began with.
        before, after = (run.mutations.get(name, (start, start))[1] for run in (old, new))
        was_tensor = name in new.mutations and isinstance(start, Numbers) and start.shape == ()
        if found := difference(before, after, floor, any_type=was_tensor):
            yield f"what `{new.function}` leaves in `{name}` {found}"


def _of_text(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for stream in {**old, **new}:
        lines = (each.get(stream, "").split("\n") for each in (old, new))
        for number, (before, after) in enumerate(zip_longest(*lines), 1):
            if before is None or after is None or not _alike(before, after):
                was, now = (_quoted(each) for each in (before, after))
                yield f"line {number} of {stream} went from {was} to {now}"


def _quoted(line: str | None) -> str:
    text = (line or "").rstrip("\r").replace("`", "'")
    return f"`{shorten(text, 80)}`" if text else "nothing"


def _alike(old: str, new: str) -> bool:
    pairs = zip(_FLOAT.finditer(old), _FLOAT.finditer(new), strict=True)
    return _FLOAT.sub("\0", old) == _FLOAT.sub("\0", new) and all(
        math.isclose(float(a[0]), float(b[0]), rel_tol=1e-4, abs_tol=_FLOOR) for a, b in pairs
    )
