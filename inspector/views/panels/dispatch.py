"""The Dispatch tab."""

from collections.abc import Sequence

from inspector.model import Compilation, Dispatch
from inspector.model.statements import short_op
from inspector.views.markup import (
    Child,
    Element,
    chip,
    el,
    left_out,
    message,
    place,
    table,
)
from inspector.views.panels.base import DROPPED, Tab, node_link

_MOST_NODES, _MOST_OPS = 12, 8


@Tab(
    "dispatch",
    60,
    lambda compilation: len(compilation.dispatches),
    about="Operations offered to __torch_function__ handlers",
)
def dispatch(compilation: Compilation) -> list[Element]:
    modes = [el("code", name) for name in compilation.modes] or [el("span.dim", "empty")]
    stack = el(".heading", el("b", "Mode stack"), *modes)
    if len(compilation.modes) > 1:
        stack.append(el("span.dim", "outermost first; the last is offered an op first"))
    if not compilation.dispatches:
        nothing = "No recorded op was offered to a `__torch_function__` handler."
        if compilation.dispatches_unseen:
            nothing = "Dispatch was not observed: it shows only for a compile inside a recording."
            stack = el("div")
        return [stack, message(DROPPED if compilation.dropped else nothing)]
    head = ["op", "offered to", "answer", "graph nodes", "at"]
    return [stack, table(head, _offers(compilation.dispatches, compilation.id))]


def _offers(dispatches: Sequence[Dispatch], compilation: str) -> list[list[Child]]:
    rows: list[list[Child]] = []
    last: Dispatch | None = None
    for offer in dispatches:
        continues = bool(offer.depth) or (last is not None and last.declined)
        is_same = last is not None and continues and offer.op == last.op
        rows.append(
            [
                "" if is_same else el("code", short_op(offer.op)),
                el(
                    "span",
                    "↳ " if continues else "",
                    el("b", offer.handler),
                    el("span.dim", f" {offer.handler_kind}"),
                    style=f"padding-left:{max(offer.depth - 1, 0)}em",
                ),
                _answer(offer),
                el(
                    "span.chips",
                    *(node_link(compilation, n, n) for n in offer.nodes[:_MOST_NODES]),
                    *left_out(offer.nodes, _MOST_NODES, "node"),
                ),
                None if is_same else place(offer.location, compilation),
            ]
        )
        last = offer
    return rows


def _answer(offer: Dispatch) -> Element:
    if offer.declined:
        return chip("NotImplemented", "recompile")
    if not offer.became:
        return chip("handled", "hit")
    ops = (el("code", short_op(op)) for op in offer.became[:_MOST_OPS])
    return el(
        "span.chips",
        chip("changed it to", "compile"),
        *ops,
        *left_out(offer.became, _MOST_OPS, "op"),
    )
