"""The settings of dynamo and inductor under which a compile ran."""

import json
import re
from contextlib import suppress
from functools import lru_cache

from inspector.model import Config
from inspector.observe.privacy import short_value

_OPTION = re.compile(r"^torch\._inductor\.config\.([\w.]+) = (.*)$", re.MULTILINE)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# These differ between two runs of one program, or torch sets them itself as it compiles.
_INCIDENTAL = re.compile(
    r"(_dir|_dir_root|_path|_file_name|compile_threads|_url|TYPE_CHECKING)$|^inductor\.trace\."
)

Options = tuple[tuple[str, str], ...]


def options(runnable: str) -> Options:
    """Inductor's settings that are not at their defaults, from the script that torch logs."""
    return tuple(_OPTION.findall(runnable.partition("class Repro")[0]))


@lru_cache(maxsize=16)
def settings(dynamo: str, inductor: str, own: Options) -> Config:
    """The metrics give both as JSON, but without the options that are this compile's `own`."""
    found: dict[str, str] = {}
    for compiler, text in (("dynamo", dynamo), ("inductor", inductor)):
        with suppress(ValueError, AttributeError, RecursionError):
            found |= {f"{compiler}.{key}": repr(value) for key, value in json.loads(text).items()}
    found |= {f"inductor.{key}": value for key, value in own}
    return {key: shown(value) for key, value in found.items() if not _INCIDENTAL.search(key)}


def shown(value: str) -> str:
    return short_value(_ADDRESS.sub("", value))
