"""The collectives that a graph or a wrapper launches."""

import re

_LAUNCH = re.compile(r"(?!\s*#).*?\bops\._?c10d(?:_functional\w*)?\.(\w+)")


def collectives(text: str) -> tuple[str, ...]:
    """Waiting for one is left out, since ranks may wait in any order."""
    launches = (_LAUNCH.match(line) for line in text.split("\n") if "c10d" in line)
    names = (each[1].rstrip("_") for each in launches if each)
    return tuple(each for each in names if not each.startswith(("wait_", "_wrap")))
