"""Looking at a compiled callable's cache without calling it."""

from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType

import torch

from inspector.compat.torch import callables, entries, modules, private
from inspector.compat.torch.entries import Entry
from inspector.compat.torch.frames import Frame
from inspector.dynamo import limits
from inspector.dynamo.captured import Captured
from inspector.dynamo.earlier_entries import UNSEEN, read_entry
from inspector.dynamo.guards.comparison import nearest_entry
from inspector.errors import InspectorError
from inspector.model import Break, BreakKind, Cause, Forecast, Journal, Outcome
from inspector.observe import hub, sources
from inspector.observe.functions import closure_of
from inspector.torch_trace.assembler import Assembler
from inspector.torch_trace.parsers.reasons import parse_reason


def peek(
    compiled: object, name: str | None = None, frontend: hub.Frontend | None = None
) -> Journal:
    callee = callables.wrapped(compiled)
    name = name or callables.display_name(callee)
    journal = Journal(origin="peek", environment={"torch": str(torch.__version__)})
    first = callables.first_frame(callee)
    values = closure_of(first[0]) if first else {}
    held = _entries_from(first[0].__code__, compiled) if first else ()
    for code, entry in sorted(held, key=lambda pair: pair[1].order):
        is_first = first is not None and code is first[0].__code__
        if first and is_first and _is_for_another(first[0], entry):
            continue
        function = name if is_first or frontend else None
        compilation, captured = read_entry(Assembler(Captured), code, entry, function, values)
        if entries.has_graph(entry.code):
            if frontend:
                frontend.adopt(compilation)
            journal.compilations.append(compilation)
        for site in captured.breaks if captured.state else _unseen_breaks(entry, name, frontend):
            journal.add_break(site)
        if captured.state is None:
            journal.note(UNSEEN)
    journal.note(
        f"This is what {name} holds now. Its calls were not observed."
        if journal.compilations
        else f"{name} holds no compiled graph: it has not been called, or it runs eagerly."
    )
    if journal.breaks:
        journal.note("Functions that are called across a graph break have separate caches.")
    return journal


def forecast(
    compiled: object, args: Sequence[object], kwargs: Mapping[str, object], name: str | None = None
) -> Forecast:
    callee = callables.wrapped(compiled)
    name = name or callables.display_name(callee)

    def unknown(why: str, outcome: Outcome | None = None) -> Forecast:
        return Forecast(outcome, [Cause.unknown(name, why)])

    if (first := callables.first_frame(callee)) is None:
        return unknown("its entry function cannot be identified")
    function, bound = first
    try:
        values = callables.bind(function, (*bound, *args), kwargs)
    except TypeError as error:
        raise InspectorError(f"{name} cannot take these arguments: {error}") from None
    if private.stance.get() == "force_eager":
        return unknown("the compiler's stance is force_eager", Outcome.EAGER)
    modules.detach_watchers()
    module = callables.module_behind(callee)
    earlier = _usable(function.__code__, compiled)
    if not any(entries.has_graph(each.code) or each.resumes() for each in earlier):
        if any(map(_has_refused_layer, (module, *bound))):
            return unknown("dynamo does not trace recurrent layers, unless `allow_rnn` is set")
        return unknown("nothing is compiled for it yet", None if earlier else Outcome.COMPILE)
    if bound and module is not None and private.has_forward_hooks(module):
        return unknown("its hooks run outside the graph, and are compiled separately")
    frame = Frame(
        function.__code__, values, function.__globals__, callables.options_of(compiled)[0]
    )
    miss = nearest_entry(frame, earlier, may_hit=True)
    missed = Outcome.EAGER if limits.is_full(function.__code__, earlier) else Outcome.RECOMPILE
    if miss.causes:
        # A frame that only leads to a break has no graph, and its callees may have theirs.
        return Forecast(missed if entries.has_graph(miss.entry.code) else None, miss.causes)
    if miss.uncertain:
        return unknown("evaluating one of its guards would run your code")
    if (failure := miss.entry.first_failure(values)) is not None:
        return Forecast(missed, [parse_reason(failure)])
    if miss.entry.resumes() or not entries.has_graph(miss.entry.code):
        return unknown(
            "the code after its graph break depends on values that are only known at run time"
        )
    return Forecast(Outcome.HIT, [])


def _has_refused_layer(thing: object) -> bool:
    layers = thing.modules() if isinstance(thing, torch.nn.Module) else ()
    return (
        any(isinstance(each, torch.nn.RNNBase) for each in layers) and not private.allow_rnn.get()
    )


def _usable(code: CodeType, compiled: object) -> list[Entry]:
    regions = -1, callables.options_of(compiled)[2]
    return [each for each in entries.cache_entries(code) if each.region in regions]


def _entries_from(code: CodeType, compiled: object) -> Iterator[tuple[CodeType, Entry]]:
    pending, seen = [code], {id(code)}
    while pending:
        code = pending.pop()
        for entry in _usable(code, compiled):
            if entry.code is not None:
                yield code, entry
                pending += [each for each in entry.resumes() if id(each) not in seen]
                seen.update(map(id, pending))


def _is_for_another(function: FunctionType, entry: Entry) -> bool:
    """Whether an entry belongs to another callable that shares torch's shim."""
    if not callables.is_torchs_shim(function.__code__):
        return False
    frame = Frame(function.__code__, closure_of(function), function.__globals__, entry.backend)
    return any(cause.path.name == "self" for cause in nearest_entry(frame, [entry]).causes)


def _unseen_breaks(entry: Entry, function: str, frontend: hub.Frontend | None) -> Iterator[Break]:
    for code in entry.resumes():
        location = sources.locate(code.co_filename, int(code.co_name.rpartition("_")[2]))
        reason = "The reason was not observed, because this was compiled before recording."
        site = Break(BreakKind.OTHER, reason, location, function)
        yield frontend.translate_break(site, [(location.file, location.line)]) if frontend else site
