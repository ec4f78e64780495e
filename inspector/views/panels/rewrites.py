"""The Rewrites tab."""

from inspector.model import Compilation
from inspector.observe.privacy import shorten
from inspector.views.markup import (
    Element,
    el,
    message,
    place,
    table,
)
from inspector.views.panels.base import Tab


@Tab("rewrites", 70, lambda compilation: len(compilation.rewrites), optional=True, with_stages=True)
def rewrites(compilation: Compilation) -> list[Element]:
    if not compilation.rewrites:
        return [message("No PyTensor rewrite was seen.")]
    rows = [
        [
            el("b.rewrite", each.name),
            el("code", shorten(each.before, 200)),
            el("code", shorten(each.after, 200)),
            place(each.location, compilation.id),
        ]
        for each in compilation.rewrites
    ]
    return [table(["rewrite", "replaced", "with", "at"], rows)]
