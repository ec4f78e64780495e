"""The manual's entry for each kind of finding, so that the dashboard can show it offline."""

import re
from functools import cache
from pathlib import Path

from inspector.views.markup import Element, el, prose, table

PAGE = "docs/causes.md"
_PACKAGE = Path(__file__).parents[1]
# A wheel has a copy of the page inside the package. A checkout has only the original.
_PLACES = (_PACKAGE / PAGE, _PACKAGE.parent / PAGE)
_ENTRY = re.compile(r"^### `(\w+)`\n(.*?)(?=^#+ |\Z)", re.MULTILINE | re.DOTALL)
_LINK = re.compile(r"\[([^\[\]]+)\]\(([^()\s]+)\)")


def entry(kind: str) -> list[Element]:
    """The paragraphs and tables of an entry. Empty for a kind that this release does not know."""
    text = _LINK.sub(_spelled_out, _entries().get(kind, "")).replace("**", "")
    return [_block(block) for block in text.strip().split("\n\n") if block]


@cache
def _entries() -> dict[str, str]:
    page = next((place for place in _PLACES if place.is_file()), None)
    return dict(_ENTRY.findall(page.read_text(encoding="utf-8"))) if page else {}


def _spelled_out(link: re.Match[str]) -> str:
    """The manual has no public address, so a link becomes the path of its page."""
    label, target = link.groups()
    if "://" in target:
        return f"{label} ({target})"
    return f"{label} ({PAGE if target.startswith('#') else 'docs/'}{target})"


def _block(text: str) -> Element:
    if text.startswith("```"):
        return el("pre.pre", "\n".join(text.split("\n")[1:-1]))
    if not text.startswith("|"):
        return prose(text, "p")
    head, _, *rows = (line.strip("| ").split(" | ") for line in text.split("\n"))
    return table(head, ([prose(cell) for cell in row] for row in rows))
