"""How a stage, a schema, a check and a cache table show themselves in a notebook."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from inspector.model import Check, Compilation, Journal, Node, NodeKind, OpSchema, Stage
from inspector.model.cache_table import CacheTable
from inspector.views import accuracy, assets, wording
from inspector.views.graph.listing import Listing
from inspector.views.graph.outline import title
from inspector.views.graph.static_image import fits_one_picture, static_image
from inspector.views.markup import (
    Child,
    Element,
    chip,
    el,
    encodable,
    fold,
    message,
    place,
    prose,
    quoted,
    table,
)
from inspector.views.panels.schemas import schema_pair

_MOST_LINES = 400


def mimebundle(record: object) -> dict[str, Any]:
    bundle: dict[str, Any] = {"text/plain": encodable(repr(record))}
    match record:
        case Stage():
            parts = _stage(record)
            if not all(map(fits_one_picture, _sides(record).values())):
                bundle |= _browser(record)
        case OpSchema():
            parts = [_schema(each) for each in record.overloads or (record,)]
        case Check():
            parts = _check(record)
        case CacheTable():
            parts = _cache(record)
        case _:
            return bundle
    return bundle | {"text/html": assets.static_html(*parts)}


def _sides(stage: Stage) -> dict[str, Stage]:
    return {"before": stage.before, stage.name: stage} if stage.before else {stage.name: stage}


def _stage(stage: Stage) -> list[Element]:
    columns = [
        el(
            ".side",
            el(
                ".heading",
                el("b", "after" if side is stage and stage.before else name),
                el("span.dim", wording.counted(len(_ops(side)), "op")),
            ),
            el(".figure", static_image(side, nested=not fits_one_picture(side)))
            if side.nodes
            else None,
            fold("Text", _code(side.text, side.language)),
        )
        for name, side in _sides(stage).items()
    ]
    parts = [el(".section.sides", *columns)]
    if stage.note:
        parts.append(el(".section", prose(stage.note, "p.note")))
    if stage.before:
        parts.append(el(".section", _became(stage.before, stage)))
    return parts


def _ops(stage: Stage) -> list[Node]:
    return [node for node in stage.nodes if node.kind == NodeKind.OP]


def _became(before: Stage, after: Stage) -> Element:
    products = defaultdict(list)
    for node in _ops(after):
        for name in [name for stage, name in node.origins if stage == "before"] or [""]:
            products[name].append(node)
    changes: Counter[tuple[Any, ...]] = Counter(
        (node.op, tuple(map(title, products[node.name])), node.location)
        for node in _ops(before)
        if [each.op for each in products[node.name]] != [node.op]
    )
    changes.update(("", (title(node),), node.location) for node in products[""])
    rows = [
        [
            el("span", el("code", op) if op else "(added)", f" × {count}" if count > 1 else ""),
            el("span.chips", *map(chip, made)) if made else el("span.dim", "nothing"),
            place(location),
        ]
        for (op, made, location), count in changes.items()
    ]
    return table(["op", "turned into", "at"], rows, 100) if rows else message("No op changed.")


def _browser(stage: Stage) -> dict[str, Any]:
    """The linked panes, for a graph whose groups must be opened."""
    from inspector.views.references import reference
    from inspector.views.widget_group import WidgetGroup, widget_bundle

    sides = {name: replace(side, name=name) for name, side in _sides(stage).items()}
    compilation = Compilation(stage.name, stage.name, sources=stage.sources)
    compilation._add_step(lambda detail: detail.stages.update(sides))
    journal = Journal(compilations=[compilation])
    group = WidgetGroup(
        journal,
        lambda: reference(stage, "stage"),
        lambda _, name: ".before" * (name != stage.name),
    )
    return widget_bundle(group.widget("graph"))


def _code(text: str, language: str) -> Element:
    lines = text.strip("\n").split("\n")
    listing = Listing(lines[:_MOST_LINES], language, {}, {})
    parts: list[Child] = []
    for page in listing.pages:
        for row in listing.page(page)["lines"]:
            parts += [t if isinstance(t, str) else el(f"span.{t[0]}", t[1]) for t in row] + ["\n"]
    if len(lines) > _MOST_LINES:
        parts.append(f"… and {len(lines) - _MOST_LINES:,} more lines")
    return el("pre.pre", *parts)


def _schema(schema: OpSchema) -> Element:
    def names(arguments: tuple[str, ...]) -> Child:
        return el("span.chips", *(el("code", name) for name in arguments)) if arguments else None

    twin = el("code", schema.twin) if schema.twin else el("span.dim", "none is registered")
    return el(
        ".section",
        el(
            ".heading",
            el("b", schema.name),
            chip(schema.kind, "recompile" if schema.mutates else "hit"),
        ),
        schema_pair(
            schema.original,
            schema.functional,
            writes=names(schema.mutates),
            aliases=names(schema.aliases),
            twin=twin if schema.mutates else None,
        ),
    )


def _check(check: Check) -> list[Element]:
    location = check.node.location if check.node else None
    parts = [
        el(
            ".section",
            el(".heading", accuracy.verdict_chip(check), prose(check.message)),
            el("p", quoted(location)) if location else None,
            *(prose(note, "p.note") for note in check.notes),
            *accuracy.details(check),
        )
    ]
    if check.graph and check.graph.nodes:
        drawing = static_image(check.graph, nested=not fits_one_picture(check.graph))
        parts.append(
            el(".section", el("p.dim", f"Stage {check.graph.name}"), el(".figure", drawing))
        )
    return parts


def _cache(cache: CacheTable) -> list[Element]:
    size = wording.counted(len(cache.rows), "specialization")
    heading = el(".section.totals", el("b", cache.function), el("span.dim", size))
    if not cache.rows:
        return [heading, el(".section", message("Nothing is compiled yet. Call it once."))]
    differing = cache.differing
    rows: list[list[Child]] = [
        [
            str(number),
            f"{row.hits or 0:,}",
            *(el("mark.mono", row.key.get(f, "–")) for f in differing),
        ]
        for number, row in enumerate(cache.rows, 1)
    ]
    common = [
        el("code", f"{name} = {value}")
        for name, value in cache.rows[0].key.items()
        if name not in differing
    ]
    nests = [
        fold(f"Loop nest of key {number}", _code(row.code, "cpp" if ";" in row.code else "python"))
        for number, row in enumerate(cache.rows, 1)
        if row.code
    ]
    keys = el(".section.figure", table(["key", "hits", *differing], rows))
    rest = el("span.chips", el("span.dim", "in every key:"), *common) if common else None
    return [heading, keys, el(".section", rest, *nests)]
