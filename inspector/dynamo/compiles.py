"""Follows dynamo's compiles as they run, and adds to their events what only the process knows."""

import inspect
import re
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

import torch

from inspector.compat.torch import caches, callables, entries, exports, frames
from inspector.compat.torch.entries import Entry
from inspector.compat.torch.traced_calls import TracedCall
from inspector.dynamo import (
    bytecode,
    callers,
    capture,
    disk_cache,
    earlier_entries,
    frozen,
    global_state,
    held_entries,
    limits,
)
from inspector.dynamo.captured import Captured, recall, remember
from inspector.dynamo.guards import comparison, forms, sizes
from inspector.dynamo.guards.evaluate import Scope
from inspector.dynamo.guards.naming import frame_aliases, hidden_aliases
from inspector.dynamo.hazards import report_redefinition
from inspector.dynamo.names import Names
from inspector.dynamo.triton_builds import TritonBuilds
from inspector.model import Break, Cause, CauseKind, Compilation, Dispatch, Hazard, Limit, LimitKind
from inspector.observe import hub, sources, syntax
from inspector.observe.values import describe
from inspector.torch_trace.assembler import OPENERS, Assembler, Compile
from inspector.torch_trace.events import PHASE, SPECIALIZED, Event
from inspector.torch_trace.parsers.reasons import parse_reason, split_reasons
from inspector.torch_trace.splits import Splits


@dataclass
class Running:
    """A compile in progress."""

    compile: Compile
    captured: Captured
    code: CodeType
    status: ExitStack = field(default_factory=ExitStack)
    #: The causes against all entries, also those that other callables left in shared code.
    missed: tuple[Cause, ...] = ()
    attempt: int = 0
    #: These two come with their attempt, since an earlier one traced past the break that ended it.
    hazards: list[tuple[int, Hazard]] = field(default_factory=list)
    dispatches: list[tuple[int, Dispatch]] = field(default_factory=list)
    graph_module: Any = None
    #: How many modules were imported when it began.
    modules: int = field(default_factory=lambda: len(sys.modules))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: dict[str, Running] = {}
        #: Compiles that gave no graph. They matter only if the call then raises.
        self.abandoned: list[Compilation] = []
        #: True if a compile in this call was missed, so that its outcome cannot be told.
        self.lost_track = False


class Compiles:
    def __init__(self) -> None:
        self.thread = _Thread()
        self._assembler = Assembler(Captured, exports.file_of)
        #: By `id` of the code that dynamo generated. None marks code without a graph.
        self._by_code: dict[int, tuple[weakref.ref[CodeType], Compilation | None]] = {}
        self._backward_status = ExitStack()
        self._splits = Splits()
        self.names = Names()
        self.limits = limits.LimitWatch()
        self.triton = TritonBuilds()

    def receive(self, event: Event) -> None:
        if event.compile_id and hub.listening():
            try:
                self._route(event)
            except Exception:
                self.thread.lost_track |= event.name in OPENERS
                raise
        if hub.listening():
            self.triton.receive(event, self._assembler.compiles.get(event.compile_id))

    def _route(self, event: Event) -> None:
        known = self._assembler.compiles.get(event.compile_id)
        if known is None and event.name not in (*OPENERS, PHASE):
            return
        if known and event.name == "compilation_metrics":
            known.allows_breaks = frames.allows_breaks()
        compile_ = self._assembler.take(event) or known
        if compile_ is None or event.name == PHASE:
            return
        running = (
            self._begin(compile_) if compile_ is not known else self.thread.running.get(compile_.id)
        )
        if running is None:
            self._continue_backward(compile_, event)
            return
        for site, stack in compile_.breaks[len(running.captured.breaks) :]:
            self._add_break(running, site, stack)
        if compile_.finished:
            del self.thread.running[compile_.id]
            with running.status:
                self._finish(running)
        elif event.name in ("guard_added_fast", "guard_added"):
            with hub.contained("Locating conditions on sizes"):
                sizes.note_condition(running.captured, event.data["expr"])
        elif event.name == SPECIALIZED:
            with hub.contained("Locating conditions on sizes"):
                sizes.locate_fixed(compile_.fixed, event.data["sources"])
        elif event.name == "dynamo_cpp_guards_str":
            running.attempt = event.attempt
            with hub.contained("Locating guards"):
                _snapshot_guards(running.captured)
            with hub.contained("Detecting dropped guards"):
                running.hazards += ((event.attempt, e) for e in frozen.filtered(running.captured))
        elif event.name == "fx_graph_cache_miss":
            with hub.contained("Explaining misses of the disk cache"):
                known_changes, call = compile_.compilation.cache_changes, hub.current()
                compile_.compilation.cache_changes = known_changes or disk_cache.changes(
                    compile_, event.payload, is_generated=bool(call and call.frontend)
                )
        elif event.name == "dynamo_output_graph":
            running.attempt, running.graph_module = event.attempt, capture.snapshot(compile_, event)
        else:
            capture.snapshot(compile_, event)

    def add_dispatch(self, attempt: int, dispatch: Dispatch) -> None:
        if self.thread.running:
            next(reversed(self.thread.running.values())).dispatches.append((attempt, dispatch))

    def add_traced_call(self, call: TracedCall) -> None:
        if self.thread.running and (hazard := frozen.hazard_in(call)):
            next(reversed(self.thread.running.values())).hazards.append((call.attempt, hazard))

    def end_call(self) -> list[Compilation]:
        """The compiles of this call that gave no graph, those that an interrupt cut included."""
        self.triton.end_call()
        thread = self.thread
        for running in thread.running.values():
            running.status.close()
            self._assembler.compiles.pop(running.compile.id, None)
            thread.abandoned.append(running.compile.compilation)
        abandoned, thread.abandoned, thread.running = thread.abandoned, [], {}
        thread.lost_track = False
        return abandoned

    def compilation_of(
        self, transformed: CodeType, values: Callable[[], dict[str, Any]]
    ) -> Compilation | None:
        """The compilation behind code that ran, or None if it holds no graph."""
        known = self._by_code.get(id(transformed))
        if known is not None and known[0]() is transformed:
            return known[1]
        found = entries.find_entry(transformed) if entries.has_graph(transformed) else None
        compilation = None
        if found is not None:
            name = self._name_for(found[0])
            compilation, captured = earlier_entries.read_entry(
                self._assembler, *found, name, values()
            )
            self._register(compilation)
            self.triton.add_entry(compilation, captured, found[1])
            if not self.thread.running:  # Otherwise the entry was missed, and did not run.
                _note_settings(compilation)
            if captured.state is None:
                hub.note(earlier_entries.UNSEEN)
            for site in captured.breaks:
                hub.add_break(site)
            for hazard in captured.hazards:
                hub.add_hazard(hazard)
        self._by_code[id(transformed)] = weakref.ref(transformed), compilation
        return compilation

    def _register(self, compilation: Compilation) -> None:
        compilation.id = hub.unique_id(compilation.id)
        if (call := hub.current()) and call.frontend:
            compilation.generated = True
            with hub.contained("Adding PyTensor's stages"):
                call.frontend.adopt(compilation)
        # The assembler would otherwise keep alive the texts that the recording has let go.
        for key, each in list(self._assembler.compiles.items()):
            if each.compilation.dropped:
                self._assembler.compiles.pop(key, None)

    def _begin(self, compile_: Compile) -> Running | None:
        frame, captured = frames.frame_being_compiled(), compile_.artifacts
        if frame is None or not isinstance(captured, Captured):
            return None
        with hub.contained("Reading the settings of a call"):
            captured.state = global_state.current()
        _note_settings(compile_.compilation)
        with hub.contained("Naming arguments"):
            scope = Scope(frame.locals, frame.globals)
            captured.aliases = frame_aliases(frame.code, scope, frame.caller)
        name = self._name_for(frame.code)
        earlier_entries.describe_frame(compile_, captured, frame.code, frame.backend, name)
        running = self.thread.running[compile_.id] = Running(compile_, captured, frame.code)
        running.status.enter_context(hub.compiling(compile_.compilation.function))
        with hub.contained("Finding the caller"):
            self._place(running, frame, is_first=name is not None)
        aside = caches.entries_set_aside.get(id(frame.code), [])
        # It is no recompile if an entry that was set aside would have served.
        if aside and not comparison.nearest_entry(frame, aside, may_hit=True).causes:
            return running
        if earlier := [*frames.missed_entries(frame), *aside]:
            self._explain(running, frame, earlier)
        return running

    def _place(self, running: Running, frame: frames.Frame, is_first: bool) -> None:
        compile_, call, wrapper = running.compile, hub.current(), hub.local.state.frame
        compilation, code = compile_.compilation, frame.code
        compile_.outside = [(f.f_code.co_filename, f.f_lineno) for f in sources.frames(wrapper)]
        compilation.caller = callers.caller_at(wrapper)
        instance = frame.locals.get("fn" if callables.is_torchs_shim(code) else "self")
        if issubclass(type(instance), torch.nn.Module):
            running.captured.instance = weakref.ref(instance)
        if call and not is_first and not callables.is_autograd_graph(code):
            where = code.co_filename, code.co_name
            compilation.split_at = self._splits.find(call.function, compile_.frame, *where)

    def _name_for(self, code: CodeType) -> str | None:
        """The name of the callable being called, if this is its first frame."""
        call, frame = hub.current(), hub.local.state.frame
        if call and call.frontend:
            return call.function
        if call and frame is not None:
            callee = frames.callee_of(frame)
            call.function = call.function or self.names.of(callee)
            first = callables.first_frame(callee)
            if first and first[0].__code__ is code and not _is_running(code, frame):
                return self.names.of(callee)
        return None

    def _explain(self, running: Running, frame: frames.Frame, earlier: list[Entry]) -> None:
        found: list[Cause] = []
        incomplete, position, is_foreign = True, 0, False
        compilation = running.compile.compilation
        with hub.contained("Explaining recompiles"):
            miss = comparison.nearest_entry(frame, earlier)
            found, position = miss.causes, earlier.index(miss.entry)
            incomplete = miss.uncertain or not found
            is_foreign = _is_foreign(frame.code, found)
            if not is_foreign and (missed := self._compilation(miss.entry, frame)):
                is_foreign = _compare_owners(running, missed, recall(frame.code, miss.entry))
                if not is_foreign:
                    hub.keep(missed)
                    compilation.previous = missed.id
        if incomplete and running.compile.reasons:
            # Torch ran the guards that we could not, and names the first that failed.
            for told in map(parse_reason, split_reasons(running.compile.reasons)[position:][:1]):
                is_new = all(c.name != told.name and c.guard != told.guard for c in found)
                # Torch knows a decorated function's argument only by its position.
                change = told.kind, told.before, told.after
                is_new = is_new and all((c.kind, c.before, c.after) != change for c in found)
                found += [told] if is_new and not (found and told.kind == CauseKind.OTHER) else []
        found = found or [Cause.other("a guard that torch did not name")]
        with hub.contained("Distinguishing arguments from locals"):
            is_split = entries.is_resume(frame.code) or callables.is_autograd_graph(frame.code)
            is_split = is_split or compilation.split_at is not None
            found = callers.with_owners(found, frame, hub.local.state.frame, is_split)
        running.missed = translate(found)
        had_graph = any(entries.has_graph(entry.code) for entry in earlier)
        if had_graph and not is_foreign:
            compilation.causes = running.missed

    def _compilation(self, entry: Entry, frame: frames.Frame) -> Compilation | None:
        if entry.code is not None:
            return self.compilation_of(entry.code, lambda: frame.locals)
        invalidated = self._assembler.compiles.get(entry.id)
        return invalidated.compilation if invalidated else None

    def _finish(self, running: Running) -> None:
        compile_, captured = running.compile, running.captured
        compilation, call = compile_.compilation, hub.current() or hub.OpenCall()
        compilation.starts_up = len(sys.modules) > running.modules
        compilation.dispatches = captured.dispatches = [
            d for attempt, d in running.dispatches if attempt == running.attempt
        ]
        with hub.contained("Detecting the recompile limit"):
            if compilation.limit_kind == LimitKind.CONFIG and frames.own_limit() is not None:
                compilation.limit_kind = LimitKind.OWN
        code = frames.compiled_code()
        built = code is not None and entries.has_graph(code)
        if code is not None:
            remember(captured, running.code, compile_.id, code)
            with hub.contained("Detecting dropped tangents"):
                frame = frames.frame_being_compiled() if built else None
                lost = frozen.dropped_tangents(frame.locals if frame else {}, compilation)
                running.hazards += ((running.attempt, each) for each in lost)
            _keep_hazards(running, call)
            self._by_code[id(code)] = weakref.ref(code), compilation if built else None
        elif compile_.refused_at is None:
            held_entries.note_empty(running.code, compile_)
        if (failure := compilation.failure) and (at := failure.location):
            compilation.failure = replace(failure, location=sources.locate(at.file, at.line))
        if built:
            earlier_entries.find_mutations(compile_, running.graph_module)
            if code and captured.breaks and not call.frontend:
                # A copy, so that the recording does not keep a cache entry's own code alive.
                hub.defer(
                    compilation, "Reading bytecode", partial(bytecode.add_stage, code.replace())
                )
            self._register(compilation)
            compilation.causes = tuple(
                sizes.in_hindsight(each, captured, compile_.fixed) for each in compilation.causes
            )
            call.built(compilation)
            if not compilation.causes and not call.frontend:
                with hub.contained("Detecting re-run cells"):
                    report_redefinition(running.code, compilation)
        elif compilation.error and "dynamo" in captured.texts and not compile_.unsupported:
            self._register(compilation)
            call.failed(compilation)
        else:
            self._assembler.compiles.pop(compile_.id, None)
            self.thread.abandoned += [compilation] if compilation.error else []
        if compile_.refused_at is not None:
            call.blame(running.missed)
            kind = compilation.limit_kind
            limit = compile_.refused_at or limits.in_force(kind)
            self.limits.refuse(
                running.code, Limit(compilation.function, limit, running.missed, kind)
            )

    def _add_break(self, running: Running, site: Break, stack: list[tuple[str, int]]) -> None:
        call, captured = hub.current() or hub.OpenCall(), running.captured
        # It is listed at once, so that a fault below does not have it tried again at every event.
        captured.breaks.append(site)
        site = replace(site, function=call.function or running.compile.compilation.function)
        if caller := running.compile.compilation.caller:
            site = replace(site, called_at=caller.location)
        if running.code.co_name.endswith("comp>") and "tp_iternext" in site.title:
            # Up to Python 3.11 a comprehension is a frame. Where the code around it runs eagerly,
            # it is handed a running iterator, which dynamo never traces.
            site = replace(site, internal=True, skipped="")
        if at := site.location:
            captured.keep_sources({at.file})
            site = replace(site, location=captured.locate(at.file, at.line, at.code))
        if site.inner:
            site = replace(site, layer=syntax.definition_at(site.inner) or site.layer)
        if site.skipped:
            site = replace(site, skipped=_left_uncompiled(running, site, stack))
        with hub.contained("Linking a graph break to its class"):
            site = replace(site, culprit=site.culprit or _handler_at(stack))
        if call.frontend:
            with hub.contained("Mapping a graph break to PyTensor's names"):
                site = call.frontend.translate_break(site, stack)
        captured.breaks[-1], running.compile.compilation.ends_at = site, site.origin
        self._splits.add(site, stack)
        hub.add_break(site)

    def _continue_backward(self, compile_: Compile, event: Event) -> None:
        if event.name == "fx_graph_runnable":
            status = hub.compiling(f"the backward of {compile_.compilation.function}")
            self._backward_status.enter_context(status)
        elif event.name == "bwd_compilation_metrics":
            self._backward_status.close()
        elif event.name == "inductor_output_code":
            capture.snapshot(compile_, event)


def translate(found: list[Cause]) -> tuple[Cause, ...]:
    if (call := hub.current()) and call.frontend:
        with hub.contained("Mapping a recompile cause to PyTensor's names"):
            return tuple(map(call.frontend.translate_cause, found))
    return tuple(found)


def _is_running(code: CodeType, wrapper: FrameType) -> bool:
    """Whether the call is inside this code already, as when two functions share a decorator."""
    inside = takewhile(lambda each: each is not wrapper, sources.frames(inspect.currentframe()))
    # Dynamo runs a rewritten copy, which keeps the name and the file.
    return any(
        (each.f_code.co_qualname, each.f_code.co_filename) == (code.co_qualname, code.co_filename)
        for each in inside
    )


def _note_settings(compilation: Compilation) -> None:
    with hub.contained("Reading the settings of a call"):
        compilation.settings = global_state.unguarded(hub.local.state.frame)


def _left_uncompiled(running: Running, site: Break, stack: list[tuple[str, int]]) -> str:
    """What runs eagerly when dynamo gives up on the frame that it is tracing."""
    code, compilation = running.code, running.compile.compilation
    lines = sources.lines_of(code)
    passes_on = code.co_flags & inspect.CO_VARARGS and not callables.is_torchs_shim(code)
    if passes_on and stack and stack[-1] not in lines:
        return ""  # This is a decorator's wrapper, and the function inside is compiled on its own.
    own = [line for file, line in stack if (file, line) in lines]
    if own and site.skips_rest:
        return f"{compilation.continues or compilation.function} after line {own[-1]}"
    return compilation.function


def _is_foreign(code: CodeType, found: list[Cause]) -> bool:
    """Whether the nearest entry belongs to another callable that shares torch's shim."""
    replaced = (cause for cause in found if cause.kind in (CauseKind.TYPE, CauseKind.IDENTITY))
    return callables.is_torchs_shim(code) and any(cause.name == "self" for cause in replaced)


def _compare_owners(running: Running, missed: Compilation, known: Captured | None) -> bool:
    """Notes whose entry was missed, and says whether that makes this a first compile."""
    compilation, own = running.compile.compilation, running.captured.instance
    compilation.other_instance = bool(
        own and known and known.instance and own() is not known.instance()
    )
    is_first_frame = not (compilation.split_at or compilation.continues)
    if is_first_frame and missed.function != compilation.function and not compilation.generated:
        compilation.shares_with = missed.function
    return bool(compilation.shares_with) and callables.is_torchs_shim(running.code)


def _keep_hazards(running: Running, call: hub.OpenCall) -> None:
    captured, backend = running.captured, running.compile.compilation.backend
    for attempt, hazard in running.hazards:
        if attempt == running.attempt and frozen.stands(hazard, captured.guard_tree, backend):
            captured.hazards.append(replace(hazard, function=call.function))
            hub.add_hazard(captured.hazards[-1])


def _snapshot_guards(captured: Captured) -> None:
    """Notes what causes need and guards forget: old values, and where each was read."""
    guards, frame = frames.logged_guards(), frames.frame_being_compiled()
    assert frame is not None
    captured.guard_tree = entries.with_settings(captured.guard_tree, guards.helpers)
    scope = Scope(frame.locals, frame.globals, guards.helpers)
    captured.terms = sizes.term_values("\n".join(sizes.conditions_in(captured.guard_tree)), scope)
    for source in re.findall(r"DictGuardManager: source=(.*?), (?:acc|type=)", captured.guard_tree):
        if isinstance(mapping := scope.get(source), dict):
            captured.terms[f"len({source})"] = dict.__len__(mapping)
    captured.states = forms.hidden_states(captured.guard_tree, scope)
    captured.aliases |= hidden_aliases(captured.guard_tree, scope)
    captured.objects = {key: describe(held) for key, held in guards.objects.items()}
    for source, stack in guards.stacks.items():
        captured.reads.setdefault(source, sources.users_frame(stack) or stack[-1])
        if (own := sources.editable_frame(stack)) and own != captured.reads[source]:
            captured.entered[source] = own
    lines = (*captured.reads.values(), *captured.entered.values())
    captured.keep_sources({file for file, _ in lines})


def _handler_at(stack: list[tuple[str, int]]) -> str:
    """The class whose `__torch_function__` the break is inside of, if any."""
    pending: list[type] = [torch.Tensor, torch.overrides.TorchFunctionMode]
    while pending:
        kind = pending.pop()
        pending += type.__subclasses__(kind)
        handler = vars(kind).get("__torch_function__")
        code = getattr(getattr(handler, "__func__", handler), "__code__", None)
        is_users = isinstance(code, CodeType) and not sources.in_package(code.co_filename, "torch")
        if is_users and code and sources.lines_of(code).intersection(stack):
            return kind.__name__
    return ""
