"""The Schemas tab, which shows what became of each mutation."""

from inspector.model import Compilation, Mutation
from inspector.views.markup import (
    Child,
    Element,
    chip,
    el,
    left_out,
    message,
    place,
    prose,
)
from inspector.views.panels.base import DROPPED, Tab, marked_difference, node_link

_MOST = 500


@Tab(
    "schemas",
    50,
    lambda compilation: len(compilation.mutations),
    about="In-place writes, and how they were functionalized",
)
def schemas(compilation: Compilation) -> list[Element]:
    if not compilation.mutations:
        nothing = "No operation in this compilation writes into a tensor."
        return [message(DROPPED if compilation.dropped else nothing)]
    cards = [_mutation(each, compilation.id) for each in compilation.mutations[:_MOST]]
    return cards + left_out(compilation.mutations, _MOST, "write")


def _mutation(mutation: Mutation, compilation: str) -> Element:
    if mutation.copied is None:
        fate = chip("inductor's graph not seen")
    elif mutation.copied:
        fate = chip(f"copy left{': ' if mutation.size else ''}{mutation.size}", "recompile")
    else:
        fate = chip("back in place", "hit")
    kind = f"the {mutation.target_kind} " if mutation.target_kind else ""
    became = [el("code", op) for op in mutation.became]
    return el(
        ".card",
        el(
            ".heading",
            node_link(compilation, mutation.node, el("b", mutation.op)),
            prose(f"writes {kind}`{mutation.target}`"),
            fate,
            place(mutation.location, compilation),
        ),
        schema_pair(
            mutation.schema,
            mutation.functional_schema,
            became=el("span.chips", *became) if became else None,
        ),
    )


def schema_pair(original: str, functional: str, **more: Child) -> Element:
    """Two schemas, one above the other, with their differences marked."""
    facts: dict[str, Child] = {"schema": original and el("code.schema", original)}
    if functional and functional != original:
        old, new = marked_difference(original, functional)
        facts = {"schema": el("code.schema", *old), "functional": el("code.schema", *new)}
    rows = (el("div", el("dt", k), el("dd", v)) for k, v in (facts | more).items() if v)
    return el("dl.facts", *rows)
