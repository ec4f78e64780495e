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
_PLAIN_WORD = re.compile(r"(?:[a-z_:.-]{,15}|[A-Z_]{,15})\d{,2}")
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|PWD|PIN|AUTH|CRED|PRIVATE", re.IGNORECASE)

# A repr has double quotes only if it holds a single one, so type annotations and the paths in
# tracebacks do not match. Neither does an apostrophe in a word, nor the name in `<class '...'>`.
_STRING = r"""b?(?:'(?:[^'\\\n]|\\.)*'|"(?=[^"\n]*')(?:[^"\\\n]|\\.)*")"""
_LITERAL = re.compile(rf"(?<![\w'\"\\])(?:<(?:class|enum|module) '[^'\n]*'|({_STRING})(?!\w))")
_OF_ENVIRONMENT = re.compile(rf"(environb?\W[^\n=]{{0,200}}? == )({_STRING})")
_EXPECTED = re.compile(r"(?<= == )(?:\w+\(|[\[({\d]).*?(?= +# |$)", re.MULTILINE)


# The number of each hidden value, by its digest, so that equal values still read as equal.
_numbers: dict[str, int] = {}
# Each name and value that the environment was seen to hold.
_variables: set[tuple[str, str]] = set()
_values: set[str] = set()
# The values that are hidden inside longer texts too, by each form that they take, longest first.
_inside: dict[str, str] = {}
_is_read = ContextVar("is_read", default=False)


def shorten(text: str, width: int = WIDTH) -> str:
    """Cuts to `width` characters, not counting a string's quotes."""
    quotes = 2 if text[:1] in ("'", '"') else 0
    return text if len(text) <= width + quotes else text[: width - 1] + "…"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def hidden(literal: str) -> str:
    """What stands for the value of an environment variable."""
    return f"<hidden value {_numbers.setdefault(digest(literal), len(_numbers) + 1)}>"


def remember_environment() -> int:
    """Takes in the values that the environment holds now, and gives the count of all so far.

    Texts are read long after torch wrote them, when a variable may have been changed or removed.
    """
    global _inside
    for name, value in set(os.environ.items()) - _variables:
        # Pytest gives this one a new value for every test.
        if name != "PYTEST_CURRENT_TEST":
            _variables.add((name, value))
            _values.add(value)
            if _may_be_secret(name, value := value.strip()):
                # As it is written, and in a repr with either kind of quotes or of its bytes.
                forms = (value, repr(value)[1:-1], repr(f'{value}"')[1:-2], _in_bytes(value))
                known = _inside | dict.fromkeys(forms, value)
                _inside = dict(sorted(known.items(), key=lambda pair: -len(pair[0])))
    return len(_variables)


def _in_bytes(value: str) -> str:
    return repr(os.fsencode(value))[2:-1]


def _may_be_secret(name: str, value: str) -> bool:
    """Paths and plain words such as `inductor` turn up in texts for reasons of their own."""
    is_word = _PLAIN_WORD.fullmatch(value) and not _SECRET_NAME.search(name)
    is_path = os.path.isabs(value) and os.path.exists(value)
    return len(value) >= _SHORTEST_SECRET and not (is_word or is_path)


@contextmanager
def environment_read_once() -> Iterator[int]:
    """For a block that redacts many texts. Reading the environment costs more than the rest."""
    count = remember_environment()
    token = _is_read.set(True)
    try:
        yield count
    finally:
        _is_read.reset(token)


def _read_environment() -> None:
    if not _is_read.get():
        remember_environment()


def conceal(text: str) -> str:
    """Hides the values of environment variables wherever they stand in a text."""
    _read_environment()
    for form, value in _inside.items():
        if form in text:
            text = text.replace(form, hidden(repr(value)))
    return text


def is_secret(literal: str) -> bool:
    """Whether a repr is that of a string which an environment variable has held."""
    if len(literal) < _SHORTEST_SECRET + 2 or not re.fullmatch(_STRING, literal):
        return False
    _read_environment()
    value = literal[1:-1]
    if "\\" in literal or literal[0] == "b":
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            value = os.fsdecode(ast.literal_eval(literal))
    return value in _values


def short_value(text: str) -> str:
    """The repr of one value. A checksum keeps apart two that are cut and start alike."""
    if is_secret(text):
        return hidden(text)
    if len(text := conceal(text)) <= WIDTH + 3:
        return text
    closing = text[-1] if text[-1] in "'\"" else ""
    start = text[: WIDTH - 8].rstrip("\\")
    return f"{start}…#{digest(text)[:6]}{closing}"


def redact(text: str) -> str:
    """Any text that may hold the user's strings, quoted or not, such as an error's message."""
    with environment_read_once():
        return conceal(redact_code(text))


def redact_code(text: str) -> str:
    """A graph or a guard, where the user's strings stand in quotes. It still parses."""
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
    """The reprs in a text that `redact_code` would not keep."""
    literals = dict.fromkeys(found[1] for found in _LITERAL.finditer(text) if found[1])
    with environment_read_once():
        return [each for each in literals if short_value(each) != each]
