"""The Cache tab. Its script, cache.js, draws the map of sizes and judges a typed shape."""

from typing import Any

from inspector.analysis.caches import cache_tables
from inspector.analysis.caches.conditions import leaves
from inspector.analysis.caches.members import compiler_of
from inspector.analysis.caches.requirements import SIZES
from inspector.analysis.caches.tables import NOT_SEEN
from inspector.analysis.units import counted, duration
from inspector.model import Journal
from inspector.model.cache_table import CacheRow, CacheTable, Compiler, EntryState, Order
from inspector.observe.privacy import shorten
from inspector.views import wording
from inspector.views.markup import (
    Child,
    Element,
    button,
    chip,
    el,
    fold,
    left_out,
    message,
    place,
    prose,
    to_json,
)
from inspector.views.panels.base import Tab

_MOST_TABLES, _MOST_OPEN, _MOST_ROWS = 100, 6, 256
_MOST_COLUMNS, _MOST_FOLDED, _MOST_CONDITIONS = 5, 40, 2
_ORDERS = {
    Order.LOOKUP: "A call tries the entries from the top. A hit moves its entry to the top.",
    Order.USE: "A call tries the entries from the top. The order is inferred from the calls.",
    Order.NEWEST: (
        "The newest entry is on top. The lookup order depends on cache hits that were not recorded."
    ),
    Order.OLDEST: "JAX finds an entry by a hash of its key, so the entries have no order.",
}

#: A field, and the others that differ in just the same way.
Column = tuple[str, list[str]]


def _count(journal: Journal) -> int:
    return sum(compiler_of(each) is not None for each in list(journal.compilations))


@Tab(
    "cache",
    25,
    _count,
    scope="recording",
    group="Recompiles",
    about="Cache entries, and the shapes that each covers",
)
def cache(journal: Journal) -> list[Element]:
    tables = cache_tables(journal)
    if not tables:
        return [message("No entry of `torch.compile`, `jit` or JAX was seen.")]
    # What recompiled comes first. Sorting by size would move the cards of an open recording.
    tables.sort(key=lambda table: (table.is_cleared, len(table.rows) < 2))
    cards = [card(table) for table in tables[:_MOST_TABLES]]
    if rest := cards[_MOST_OPEN:]:
        cards[_MOST_OPEN:] = [fold(counted(len(rest), "more cache"), *rest)]
    return [*cards, *left_out(tables, _MOST_TABLES, "cache")]


def card(table: CacheTable) -> Element:
    columns = _columns(table)
    asks = bool(table.tensors or table.numbers) and not (table.is_unchecked or table.is_skipped)
    return el(
        ".card.cache",
        prose(_headline(table, columns), "p.cache-headline"),
        el(".heading", chip(table.compiler), *_facts(table), _room(table)),
        *(prose(text, "p.cache-note") for text in _notes(table)),
        *entries(table),
        el(".size-maps") if asks else None,
        _question(table) if asks else None,
        data_cache=to_json(_for_script(table, columns)),
    )


def _held(table: CacheTable) -> list[CacheRow]:
    return [row for row in table.rows if row.state != EntryState.EVICTED]


def _entries(count: int) -> str:
    return "1 entry" if count == 1 else f"{count:,} entries"


def _headline(table: CacheTable, columns: list[Column]) -> str:
    count = len(_held(table)) + (table.unseen or 0)
    name = wording.lane_name(table.function, table.rank)
    least = "at least " * (table.unseen is None)
    text = f"`{name}` {'had' if table.is_cleared else 'has'} {least}{_entries(count)}"
    names = [name for name, _ in columns if name != SIZES]
    if not columns or count < 2:
        return f"{text}."
    listed = [_spoken(name) for name in names[:3] or [SIZES]]
    listed += [f"{len(names) - 3} more"] if names[3:] else []
    *others, last = listed
    return f"{text}, which differ in {', '.join(others)}{' and ' * bool(others)}{last}."


def _spoken(name: str) -> str:
    """A setting's name is a phrase, and any other is code."""
    is_phrase = all(word.isalnum() for word in name.split()) and " " in name
    return name if is_phrase or name == "autocast" else f"`{name}`"


def _facts(table: CacheTable) -> list[Child]:
    split = el("span.dim", "a separate cache, because of a graph break")
    return [place(table.location), split if table.is_resumed else None]


def _room(table: CacheTable) -> Child:
    if table.is_cleared:
        return el("span.end", chip("cleared"))
    if table.is_skipped:
        return el("span.end", chip("given up", "eager"))
    if table.room is None:
        unlimited = table.compiler == Compiler.JAX
        return el("span.end.dim", "no recompile limit" if unlimited else "its limit was not seen")
    used = table.limit - table.room
    text = f"{used:,} of {table.limit:,} used, " + (
        f"room for {table.room:,} more" if table.room else "full"
    )
    style = f"--used: {used / table.limit:.3f}; --slots: {min(table.limit, 16)}"
    meter = el(f"span.room.{'compile' if table.room else 'eager'}", style=style, aria_hidden="true")
    return el("span.end.room-left", meter, text)


def _notes(table: CacheTable) -> list[str]:
    notes = []
    if table.is_cleared:
        notes.append("This cache was cleared, for example by a reset. Its last contents are shown.")
    elif table.is_skipped:
        notes.append(
            "No entry is used any more. A later compile left no graph, so dynamo gave up on this "
            "code, and every call of it runs eagerly."
        )
    elif table.is_skipped is None:
        notes.append(
            "Dynamo may have given up on this code: its last compile left no entry, or its last "
            "call ran eagerly. If so, no entry is used."
        )
    elif table.room == 0:
        notes.append(f"The cache is full, so a call that misses {_on_a_miss(table)}.")
    elif table.room is not None and table.limit - table.room < len(_held(table)):
        notes.append(
            "The limit applies to each module or region separately. The room shown is for the "
            "latest one."
        )
    if table.is_unchecked:
        notes.append("With `skip_specialization`, the first entry runs for every call.")
    if table.unseen:
        notes.append(f"{_entries(table.unseen)} of this cache could not be read.")
    if any(row.compilation and not row.key for row in table.rows):
        notes.append("The guards of some entries were not recorded, or were discarded.")
    if table.rows and not any(row.is_understood for row in table.rows) and table.fields:
        notes.append(
            "This recording has the keys only in words, so shapes cannot be checked against them."
        )
    return notes


def _on_a_miss(table: CacheTable) -> str:
    if table.room != 0:
        return "recompiles"
    if table.compiler == Compiler.JIT:
        return "recompiles, and evicts the last entry"
    return "runs eagerly, or raises under `fullgraph=True`"


def _columns(table: CacheTable) -> list[Column]:
    """Fifty `training` flags that change together make one column."""
    alike: dict[object, list[str]] = {}
    for name in table.differing:
        is_asked = name.removesuffix(".shape") in (*table.tensors[:3], *table.numbers)
        cells = tuple(row.key.get(name) for row in table.rows)
        alike.setdefault(name if is_asked else (name.rpartition(".")[2], cells), []).append(name)
    columns = [(first, others) for first, *others in (sorted(n, key=len) for n in alike.values())]
    shapes = [f"{name}.shape" for name in table.tensors]
    return sorted(columns, key=lambda column: (column[0] not in shapes, column[0] == SIZES))


def entries(table: CacheTable) -> list[Child]:
    """The table itself. Where nothing differs, it shows the shapes."""
    columns = _columns(table)
    if not any(name.endswith(".shape") for name, _ in columns):
        shapes = [(f"{name}.shape", list[str]()) for name in table.tensors[:2]]
        columns = [*(shapes if len(columns) < 3 else ()), *columns]
    if any(row.key.get(SIZES, "none") != "none" for row in table.rows):
        columns = [*(each for each in columns if each[0] != SIZES), (SIZES, [])]
    sizes = [each for each in columns if each[0] == SIZES]
    others = [each for each in columns if each[0] != SIZES]
    shown, rest = others[:_MOST_COLUMNS] + sizes, others[_MOST_COLUMNS:]
    rows = table.rows[:_MOST_ROWS]
    head = [
        el("th", "entry", scope="col"),
        *(el("th", *_title(column), scope="col") for column in shown),
        *(el("th.cost", name, scope="col") for name in ("hits", "compile")),
    ]
    body = el("tbody", *(_row(row, shown) for row in rows))
    return [
        el(".scrolls", el("table.table.entries", el("thead", el("tr", *head)), body)),
        *left_out(table.rows, _MOST_ROWS, "row"),
        el("p.dim.legend", _legend(table, shown)),
        _more_columns(rest, rows) if rest else None,
    ]


def _legend(table: CacheTable, columns: list[Column]) -> str:
    parts = [_ORDERS[table.order]] if len(table.rows) > 1 else []
    cells = {row.key.get(name) for row in table.rows if row.key for name, _ in columns}
    if None in cells:
        is_guarded = table.compiler == Compiler.DYNAMO
        parts.append(f"A dash: {'not checked by' if is_guarded else 'not in'} that entry.")
    if NOT_SEEN in cells:
        parts.append("A question mark: not seen.")
    if all(row.hits is None for row in table.rows):
        parts.append("Hits were not observed.")
    return " ".join(parts)


def _title(column: Column) -> list[Child]:
    name, others = column
    more = el("span.dim", f" and {len(others)} more", title=shorten(", ".join(others), 600))
    return [prose(_spoken(shorten(name, 80))), more if others else None]


def _row(row: CacheRow, columns: list[Column]) -> Element:
    selection = {"compilation": row.compilation}
    name = el("span.mono", row.id)
    if row.compilation:
        name = button("link.mono", selection, row.id, data_entry=row.compilation)
    marks = []
    if row.state != EntryState.VALID:
        marks.append(el("span.chip.eager", row.state, title=row.reason))
    elif not row.has_graph:
        marks.append(el("span.chip.plain", "no graph", title="It has no tensor work."))
    elif not row.compilation:
        marks.append(el("span.chip.plain", "earlier", title="It never ran while recording."))
    seconds = "not seen" if row.compile_seconds is None else duration(row.compile_seconds)
    return el(
        "tr" if row.state == EntryState.VALID else "tr.dead",
        el("th", name, *marks, scope="row"),
        *(el("td", *_cell(row, name)) for name, _ in columns),
        el("td.cost", "–" if row.hits is None else f"{row.hits:,}"),
        el("td.cost.dim" if row.compile_seconds is None else "td.cost", seconds),
        data_row=row.id,
        data_select=row.compilation and to_json(selection),
    )


def _cell(row: CacheRow, name: str) -> list[Child]:
    text = row.key.get(name, "–" if row.key else NOT_SEEN)
    if name != SIZES or text == "none":
        return [el("span.mono.dim" if text in ("–", "none") else "span.mono", text)]
    lines = [el("div.mono", each) for each in text.split("; ")]
    rest = lines[_MOST_CONDITIONS + 1 :] and lines[_MOST_CONDITIONS:]
    return [*lines[:_MOST_CONDITIONS], fold(f"{len(rest)} more", *rest)] if rest else [*lines]


def _more_columns(columns: list[Column], rows: list[CacheRow]) -> Element:
    head = el("tr", el("th"), *(el("th", row.id, scope="col") for row in rows))
    body = [
        el("tr", el("th", *_title(c), scope="row"), *(el("td", *_cell(r, c[0])) for r in rows))
        for c in columns[:_MOST_FOLDED]
    ]
    return fold(
        counted(len(columns), "more difference"),
        el(".scrolls", el("table.table", el("thead", head), el("tbody", *body))),
        *left_out(columns, _MOST_FOLDED, "difference"),
    )


def _question(table: CacheTable) -> Element:
    fields = [_field(name, _example(table, name), "tensor") for name in table.tensors]
    fields += (_field(name, "number", "number") for name in table.numbers)
    more = fold(counted(len(fields[6:]), "more input"), el(".heading", *fields[6:]))
    return el(
        ".question",
        el(".heading", el("b", "Which entry would serve"), *fields[:6]),
        more if fields[6:] else None,
        el(".answer", role="status"),
    )


def _example(table: CacheTable, name: str) -> str:
    shapes = [row.shapes[name] for row in table.rows if name in row.shapes]
    shape = next((each for each in shapes if None not in each), shapes[0])
    return "e.g. " + ", ".join(str(16 if size is None else size) for size in shape)


def _field(name: str, example: str, kind: str) -> Element:
    entry = el(
        "input.shape",
        type="text",
        placeholder=example,
        spellcheck="false",
        autocomplete="off",
        aria_label=f"{'Shape' if kind == 'tensor' else 'Value'} of {name}",
        data_name=name,
        data_kind=kind,
    )
    return el("label.asked", el("code", name), entry)


def _for_script(table: CacheTable, columns: list[Column]) -> dict[str, Any]:
    return {
        "id": min(row.id for row in table.rows),
        "tensors": table.tensors,
        "varying": [name for name in table.tensors if f"{name}.shape" in table.differing],
        "isOrdered": table.order != Order.NEWEST or table.compiler == Compiler.JIT,
        "hasUnseen": table.unseen != 0,
        "hasStrides": table.compiler != Compiler.JAX,
        "isCleared": table.is_cleared,
        "mayBeSkipped": table.is_skipped is None,
        "onMiss": _on_a_miss(table),
        "rows": [_judged(row, table, columns) for row in _held(table)],
    }


def _judged(row: CacheRow, table: CacheTable, columns: list[Column]) -> dict[str, Any]:
    needs = []
    for name, others in columns:
        # Only if a typed shape says nothing of one of them is the column still open.
        members = [each for each in (name, *others) if each not in row.judged or _is_stride(each)]
        if members and (name in row.key or table.compiler != Compiler.DYNAMO):
            inputs = [row.judged.get(each) for each in members]
            needs.append(
                {"text": _need(members, row), "unless": None if None in inputs else inputs}
            )
    # The strides of a tensor that cannot be typed are in the columns.
    conditions = [
        {"text": each.text, "test": each.expression, "isLayout": each.is_layout}
        for each in row.conditions
        if not each.is_layout or any(name in table.tensors for _, name in leaves(each.expression))
    ]
    read = {name for each in conditions for _, name in leaves(each["test"])} | {*table.tensors}  # type: ignore[arg-type]
    return {
        "id": row.id,
        "isValid": row.state == EntryState.VALID,
        "isUnderstood": row.is_understood,
        "shapes": [[name, sizes] for name, sizes in row.shapes.items() if name in read],
        "conditions": conditions,
        "needs": needs,
    }


def _is_stride(name: str) -> bool:
    return name.endswith(".stride")


def _need(names: list[str], row: CacheRow) -> str:
    subject = _spoken(shorten(names[0], 80)) + (f" (and {len(names) - 1} more)" * (len(names) > 1))
    value = row.key.get(names[0])
    if value in (None, NOT_SEEN):
        return f"{subject} is {'absent' if value is None else 'as when it was compiled'}"
    return f"{subject} is `{value}`"
