"""The dashboard as one file: the same script, and the answer to everything that it can ask."""

import gzip
import os
from base64 import b64encode
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from inspector.model import Compilation, Journal
from inspector.views import assets, wording
from inspector.views.graph.layout import LayoutError, lay_out
from inspector.views.graph.linked import SOURCE
from inspector.views.markup import Element, el, html, to_json
from inspector.views.overview import summary
from inspector.views.panels import triton
from inspector.views.panels.base import tabs
from inspector.views.panels.diff import shared_stages
from inspector.views.report import report
from inspector.views.requests import Request, RequestHandler

# With this policy the browser itself refuses any request that leaves the file.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' blob:; style-src 'unsafe-inline'; img-src data:"
)


def page(journal: Journal) -> str:
    # A page is made to be passed on, so it holds no more of the user's data than a saved file.
    watched = [replace(w, nodes=[replace(n, spreads=()) for n in w.nodes]) for w in journal.watched]
    # It is read long after, when nothing is compiling and no call is waited for.
    is_live = journal.live and not wording.is_empty(journal)
    journal = replace(journal, live=is_live, compiling={})
    handler = RequestHandler(replace(journal, watched=watched))
    overview = handler.overview()
    overview["summary"] = summary(journal, static=True)
    dots: dict[str, str] = {}
    # One part for each compilation, so that the browser unpacks only what is looked at.
    parts = {}
    for compilation in list(journal.compilations):
        answers = [[each, handler.answer(each)] for each in _requests(handler, compilation)]
        parts[compilation.id] = _packed(answers)
        dots |= handler.linked(compilation.id).dots
    calls = {*_calls(overview["lanes"]), *(entry["call"] for entry in overview["entries"])}
    common: list[Request] = [["panel", None, tab.name] for tab in tabs("recording")]
    common += (["call", index] for index in sorted(calls - {None}))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        layouts = dict(zip(dots, pool.map(_layout, dots.values()), strict=True))
    table = {
        "overview": overview,
        "answers": [[each, handler.answer(each)] for each in common],
        "layouts": layouts,
    }
    data = [
        el("script", packed, type="application/octet-stream", data_part=name)
        for name, packed in parts.items()
    ]
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<link rel="icon" href="data:,">',
            html(el("title", f"Compile inspector: {wording.headline(journal)}")),
            f"<style>{assets.read('page.css')}{assets.styles()}</style>\n</head>\n<body>",
            html(el("main", el("noscript", el("pre", report(journal))))),
            html(el("script", _packed(table), type="application/octet-stream", id="common")),
            *map(html, data),
            f'<script type="module">{assets.page_script()}</script>\n</body>\n</html>\n',
        ]
    )


def _requests(handler: RequestHandler, compilation: Compilation) -> Iterator[Request]:
    name = compilation.id
    linked = handler.linked(name)
    yield ["compilation", name]
    yield from (["panel", name, tab.name] for tab in tabs("compilation"))
    if missed := handler.journal.compilation(compilation.previous):
        yield from (["diff", name, missed.id, s] for s in ["", *shared_stages(missed, compilation)])
    yield from (["triton", name, *question] for question in triton.questions(compilation))
    yield ["steps", name]
    for number in range(len(linked.steps.replay.changes)):
        yield from (["step", name, number, part] for part in range(len(linked.steps.parts(number))))
    for stage in linked.stages:
        outline = linked.outline(stage)
        yield ["index", name, stage]
        yield from (["graph", name, stage, group] for group in outline.groups if outline.nodes)
        yield from (["text", name, stage, "", page] for page in linked.listing(stage, "").pages)
        yield from (["node", name, stage, node] for node in outline.nodes)
    for file in linked.files:
        yield from (["text", name, SOURCE, file, n] for n in linked.listing(SOURCE, file).pages)
    located: list[Any] = [*compilation.mutations, *compilation.dispatches]
    located += compilation.causes
    places = [each.location for each in [*located, *linked.breaks]]
    places += (line.location for each in handler.journal.profiles for line in each.lines)
    lines = dict.fromkeys([*linked.by_line, *((at.file, at.line) for at in places if at)])
    lines |= {line: None for line in handler.lines_elsewhere(name) if line[0] in linked.files}
    yield from (["line", name, file, line] for file, line in lines)


def _calls(elements: list[Element]) -> Iterator[int]:
    for _, attributes, *children in elements:
        if "data-call" in attributes:
            yield int(attributes["data-call"])
        yield from _calls([child for child in children if isinstance(child, list)])


def _layout(dot: str) -> dict[str, Any]:
    try:
        return {"answer": lay_out(dot)}
    except LayoutError as error:
        return {"error": str(error)}


def _packed(data: object) -> str:
    return b64encode(gzip.compress(to_json(data).encode(), 6, mtime=0)).decode()
