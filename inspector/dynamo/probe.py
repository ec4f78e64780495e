"""Looking at a compiled callable's cache without calling it."""

from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch

from inspector.dynamo import adopt, causes, entries
from inspector.errors import InspectorError
from inspector.model import Break, BreakKind, Cause, CauseKind, Journal
from inspector.observe import hub, sources
from inspector.observe.upstream import Private
from inspector.parsing.reasons import parse_reason

_stance = Private("torch._dynamo.eval_frame", "_stance")


def peek(
    compiled: object, name: str | None = None, frontend: hub.Frontend | None = None
) -> Journal:
    callee = entries.wrapped(compiled)
    name = name or entries.display_name(callee)
    journal = Journal(origin="peek", environment={"torch": str(torch.__version__)})
    first = entries.first_frame(callee)
    values = entries.closure_of(first[0]) if first else {}
    held = _entries_from(first[0].__code__, compiled) if first else ()
    for code, entry in sorted(held, key=lambda pair: _order(pair[1])):
        is_first = first is not None and code is first[0].__code__
        if is_first and entries.is_torchs_shim(code) and _is_for_another(first, entry, values):
            continue
        function = name if is_first or frontend else adopt.function_name(code)
        compilation, captured = adopt.adopt(code, entry, function, values)
        if entries.has_graph(entry.code):
            if frontend:
                frontend.adopt(compilation)
            journal.compilations.append(compilation)
        for site in captured.breaks if captured.ambient else _unseen_breaks(entry, name):
            journal.add_break(site)
        if captured.ambient is None:
            journal.note(adopt.UNSEEN)
    journal.note(
        f"This is what {name} holds now. Its calls were not observed."
        if journal.compilations
        else f"{name} holds no compiled graph: it has not been called, or it runs eagerly."
    )
    if journal.breaks:
        journal.note("Functions that are called across a graph break keep caches of their own.")
    return journal


def would_recompile(
    compiled: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[Cause]:
    callee = entries.wrapped(compiled)
    name = entries.display_name(callee)

    def unknown(why: str) -> list[Cause]:
        return [Cause(CauseKind.UNKNOWN, name, "", why)]

    first = entries.first_frame(callee)
    if first is None:
        return unknown("the function that it starts in cannot be told")
    function, bound = first
    try:
        values = entries.bind(function, (*bound, *args), kwargs)
    except TypeError as error:
        raise InspectorError(f"{name} cannot take these arguments: {error}") from None
    earlier = _usable(function.__code__, compiled)
    if not earlier:
        return unknown("nothing is compiled for it yet")
    if _stance.get().stance == "force_eager":
        return unknown("the compiler's stance is force_eager")
    module = entries.module_behind(callee)
    if bound and module is not None and (module._forward_pre_hooks or module._forward_hooks):
        return unknown("its hooks run outside the graph, and are compiled apart from it")
    wrapper = entries.wrapper_of(compiled)
    assert wrapper is not None
    backend = entries.backend_of(entries.closure_of(wrapper)["callback"])
    frame = causes.Frame(function.__code__, values, function.__globals__, backend)
    miss = causes.nearest(frame, earlier, stop_at=0)
    if miss.causes:
        return miss.causes
    if miss.unjudged:
        return unknown("judging one of its guards would run your code")
    if not miss.entry.guard_manager.check(values):
        failed = miss.entry.guard_manager.check_verbose(values).verbose_code_parts
        return [parse_reason(next(iter(failed), ""))]
    if _resumes(miss.entry) or not entries.has_graph(miss.entry.code):
        return unknown("the code after its graph break sees values that only a run can give")
    return []


def _usable(code: CodeType, compiled: object) -> list[Any]:
    region = getattr(entries.wrapper_of(compiled), "_isolate_recompiles_id", -1)
    found = entries.cache_entries(code)
    return [each for each in found if getattr(each, "isolate_recompiles_id", -1) in (-1, region)]


def _order(entry: Any) -> tuple[int, int]:
    return entry.compile_id.frame_id, entry.compile_id.frame_compile_id


def _resumes(entry: Any) -> list[CodeType]:
    """The code that continues after each of an entry's graph breaks."""
    namespace = entry.guard_manager.global_scope["G"]
    held = (namespace.get(name) for name in entry.code.co_names if name.startswith("__resume_at"))
    found = []
    for each in held:
        # Where the frame has free variables, the global is a factory that closes over the code.
        parts = [each, *entries.closure_of(each).values()] if type(each) is FunctionType else [each]
        codes = [getattr(part, "__code__", part) for part in parts]
        found += [c for c in codes if isinstance(c, CodeType) and "resume_in" in c.co_name]
    return found


def _entries_from(code: CodeType, compiled: object) -> Iterator[tuple[CodeType, Any]]:
    pending, seen = [code], {id(code)}
    while pending:
        code = pending.pop()
        for entry in _usable(code, compiled):
            if entry.code is not None:
                yield code, entry
                pending += [each for each in _resumes(entry) if id(each) not in seen]
                seen.update(map(id, pending))


def _is_for_another(first: Any, entry: Any, values: dict[str, Any]) -> bool:
    frame = causes.Frame(first[0].__code__, values, first[0].__globals__, entry.backend)
    return any(cause.name.startswith("self") for cause in causes.nearest(frame, [entry]).causes)


def _unseen_breaks(entry: Any, function: str) -> Iterator[Break]:
    for code in _resumes(entry):
        location = sources.locate(code.co_filename, int(code.co_name.rpartition("_")[2]))
        reason = "The reason was not observed, because this was compiled before recording."
        yield Break(BreakKind.OTHER, reason, location, function)
