"""Takes what names a person or a machine out of a message that is meant for a public bug report.

It hides more than `observe.privacy`, which leaves a recording its paths and short words.
"""

import getpass
import os
import platform
import re
from contextlib import suppress

from inspector.observe.privacy import shorten

# Shorter values, such as `1`, would match by chance.
_SHORTEST_VALUE = 3
# From this length on, a name or a value is hidden inside a longer word too.
_SHORTEST_PART = 6
# A path may follow a flag, as in `-I/opt`. Quotes or a later separator show that it has spaces.
_ROOT = r"(?:~|[A-Za-z]:|\\)?[/\\]"
_PART = r"""[^\s'"`,;:()]"""
_PATH = rf"""(?<=['"`]){_ROOT}[^'"`\n]+(?=['"`])|(?:(?<![\w/\\])|(?<=-[A-Za-z])){_ROOT}{_PART}+"""
_PATH += rf"(?: (?!-){_PART}+[/\\]{_PART}+)*"


def anonymous(text: str) -> str:
    """A variable's value becomes `$NAME`, and any other path `<path>`."""
    labels = _labels()
    longest_first = sorted(labels, key=len, reverse=True)
    # One pass, so that no label is taken for a value. A value may be the start of a path.
    known = "|".join(f"({_pattern(value)})" for value in longest_first) or "(?!)"
    pattern = rf"(?:{known})(?:[/\\]{_PART}*(?: (?!-){_PART}+[/\\]{_PART}+)*)?|{_PATH}"

    def label(found: re.Match[str]) -> str:
        if found.lastindex is None:
            return "<path>"
        is_whole = found[found.lastindex] == found[0]
        return labels[longest_first[found.lastindex - 1]] if is_whole else "<path>"

    # Cutting comes last, since half a value would no longer be known.
    return shorten(" ".join(re.sub(pattern, label, text).split()), 400)


def _pattern(value: str) -> str:
    escaped = f"(?i:{re.escape(value)})"
    return escaped if len(value) >= _SHORTEST_PART else rf"(?<![^\W_]){escaped}(?![^\W_])"


def _labels() -> dict[str, str]:
    labels = {}
    for name, value in sorted(os.environ.items()):
        # As it is, in a repr, and each line alone, since an error may be cut to its first.
        for form in (value, repr(value)[1:-1], *value.splitlines()):
            if len(form := form.strip()) >= _SHORTEST_VALUE:
                labels[form] = f"${name}"
    host = platform.node()
    labels |= dict.fromkeys((host, host.partition(".")[0]), "<host>")
    with suppress(KeyError, OSError, ImportError):
        labels[getpass.getuser()] = "<user>"
    if len(home := os.path.expanduser("~")) > 1:
        labels[home] = "<path>"
    labels.pop("", None)
    return labels
