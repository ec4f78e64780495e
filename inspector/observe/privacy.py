"""Keeps long values, and the values of environment variables, out of the text that we store.

Torch prints the Python values that it guards as reprs. Recordings get shared, so such text passes
through here on its way into a record.
"""

import ast
import hashlib
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

#: A value is quoted whole up to this many characters.
WIDTH = 60
#: A shorter string may equal an environment variable by chance, as `1` and `cpu` do.
_SHORTEST_SECRET = 8

# A repr has double quotes only if it holds a single one, so type annotations and the paths in
# tracebacks do not match. Neither does an apostrophe in a word, nor the name in `<class '...'>`.
_STRING = r"""b?(?:'(?:[^'\\\n]|\\.)*'|"(?=[^"\n]*')(?:[^"\\\n]|\\.)*")"""
_LITERAL = re.compile(rf"(?<![\w'\"\\])(?:<(?:class|enum|module) '[^'\n]*'|({_STRING})(?!\w))")
_OF_ENVIRONMENT = re.compile(rf"(environb?\W[^\n=]{{0,200}}? == )({_STRING})")
_EXPECTED = re.compile(r"(?<= == )(?:\w+\(|[\[({\d]).*?(?= +# |$)", re.MULTILINE)


# The number of each hidden value, by its digest, so that equal values still read as equal.
_numbers: dict[str, int] = {}
_environment: ContextVar[frozenset[str] | None] = ContextVar("environment", default=None)


def shorten(text: str, width: int = WIDTH) -> str:
    """Cuts to `width` characters, not counting a string's quotes."""
    quotes = 2 if text[:1] in ("'", '"') else 0
    return text if len(text) <= width + quotes else text[: width - 1] + "…"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def hidden(literal: str) -> str:
    """What stands for the value of an environment variable."""
    return f"<hidden value {_numbers.setdefault(digest(literal), len(_numbers) + 1)}>"


@contextmanager
def environment_read_once() -> Iterator[frozenset[str]]:
    """For a block that redacts many texts. Reading the environment costs more than the rest."""
    values = frozenset(os.environ.values())
    token = _environment.set(values)
    try:
        yield values
    finally:
        _environment.reset(token)


def is_secret(literal: str) -> bool:
    """Whether a repr is that of a string which an environment variable holds now."""
    if len(literal) < _SHORTEST_SECRET + 2 or not re.fullmatch(_STRING, literal):
        return False
    if "\\" not in literal and literal[0] != "b":
        return literal[1:-1] in (_environment.get() or os.environ.values())
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        return os.fsdecode(ast.literal_eval(literal)) in os.environ.values()
    return False


def short_value(text: str) -> str:
    """The repr of one value. A checksum keeps apart two that are cut and start alike."""
    if is_secret(text):
        return hidden(text)
    if len(text) <= WIDTH + 3:
        return text
    closing = text[-1] if text[-1] in "'\"" else ""
    start = text[: WIDTH - 8].rstrip("\\")
    return f"{start}…#{digest(text)[:6]}{closing}"


def redact(text: str) -> str:
    """Any text that may quote the user's strings, such as a graph, a guard or an error."""
    if "environ" in text:
        text = _OF_ENVIRONMENT.sub(lambda found: found[1] + hidden(found[2]), text)
    text = _LITERAL.sub(_short_literal, text)
    return _EXPECTED.sub(_short_expected, text) if " == " in text else text


def _short_literal(found: re.Match[str]) -> str:
    if not found[1] or len(found[1]) < _SHORTEST_SECRET + 2:
        return found[0]
    short = short_value(found[1])
    # It stays a literal, so that the code around it still parses.
    return repr(short) if short.startswith("<") else short


def _short_expected(found: re.Match[str]) -> str:
    """A guard can expect a value that is long without being one string, such as a set."""
    is_condition = re.search(r"\b[LG]\[|\.size\(\)", found[0])
    return found[0] if is_condition else short_value(found[0])


def withheld_strings(text: str) -> list[str]:
    """The reprs in a text that `redact` would not keep."""
    literals = dict.fromkeys(found[1] for found in _LITERAL.finditer(text) if found[1])
    return [each for each in literals if short_value(each) != each]
