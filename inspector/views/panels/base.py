"""What a tab is, and the parts that several tabs show."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from inspector.views.markup import (
    Child,
    button,
    el,
)

DROPPED = (
    "The graphs and guards of this compilation were discarded to save memory. To keep more, raise "
    "`Inspector.max_compilations`."
)


Content = Callable[..., Any]
GROUPS = ("Compiler", "Recompiles", "Speed", "Results")


@dataclass(frozen=True)
class Tab:
    """A tab of the dashboard. As a decorator, it registers the function that gives its content."""

    name: str
    #: The tabs of a group stand in this order.
    position: int
    #: How much it has to show. At 0 it is dimmed. This and the content take what `scope` says.
    count: Callable[[Any], int] | None = None
    #: `compilation` or `recording`; `script` for a tab that has a class of its own in tabs.js.
    scope: str = "compilation"
    #: True if it is hidden while its count is 0.
    optional: bool = False
    #: True if it belongs to the view `stages`. Any other tab is a view of its own.
    with_stages: bool = False
    #: True if the content of a compilation takes the journal as well.
    with_journal: bool = False
    #: One of `GROUPS`.
    group: str = "Compiler"
    #: Whether the count stands beside the name.
    shows_count: bool = True
    #: Its tooltip.
    about: str = ""

    def __call__(self, content: Content) -> Content:
        TABS[self] = content
        return content


TABS: dict[Tab, Content] = {
    Tab("graph", 10, scope="script", with_stages=True, about="Source, graphs and kernels"): list
}


def tabs(scope: str | None = None) -> list[Tab]:
    chosen = (tab for tab in TABS if scope in (None, tab.scope))
    return sorted(chosen, key=lambda tab: (GROUPS.index(tab.group), tab.position))


def marked_difference(before: str, after: str) -> tuple[list[Child], list[Child]]:
    old, new = (re.findall(r"\(\w+!?\)|\w+|\W", text) for text in (before, after))
    left: list[Child] = []
    right: list[Child] = []
    for tag, i, j, k, m in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        gone, come = "".join(old[i:j]), "".join(new[k:m])
        left.append(gone if tag == "equal" else gone and el("del", gone))
        right.append(come if tag == "equal" else come and el("ins", come))
    return left, right


def node_link(compilation: str, node: str, label: Child) -> Child:
    selection = {"compilation": compilation, "stage": "dynamo", "node": node}
    return button("link", selection, label, data_tab="graph") if node else label
