"""The collectives that a graph or a wrapper launches."""

import re

_LAUNCH = re.compile(r"^(?!\s*#).*?\bops\._?c10d(?:_functional\w*)?\.(\w+)", re.MULTILINE)


def collectives(text: str) -> tuple[str, ...]:
    """Waiting for one is left out, since ranks may wait in any order."""
    names = (each.rstrip("_") for each in _LAUNCH.findall(text)) if "c10d" in text else ()
    return tuple(each for each in names if not each.startswith(("wait_", "_wrap")))
