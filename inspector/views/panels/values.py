"""The Values tab."""

from inspector.model import Journal, Watched
from inspector.views import accuracy, wording
from inspector.views.markup import Element, el, left_out, message, prose
from inspector.views.panels.base import Tab

_MOST_FUNCTIONS = 20


@Tab(
    "values",
    17,
    lambda journal: len(journal.watched),
    scope="recording",
    optional=True,
    group="Results",
    shows_count=False,
    about="Compiled results compared with eager",
)
def values(journal: Journal) -> list[Element]:
    found = sorted(journal.watched, key=lambda each: each.verdict != "wrong")
    nothing = "Nothing was compared with eager. Use `%%inspect --check` or `inspector.check`."
    cards = list(map(_card, found[:_MOST_FUNCTIONS]))
    return cards + left_out(found, _MOST_FUNCTIONS, "function") or [message(nothing)]


def _card(watched: Watched) -> Element:
    return el(
        ".card.values",
        el(".heading", accuracy.verdict_chip(watched), prose(wording.compared_calls(watched))),
        prose(watched.message, "p") if watched.message else None,
        *accuracy.details(watched),
    )
