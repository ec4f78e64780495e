"""Turning the trace events of dynamo's compiles into compilations, causes and breaks."""

import inspect
import re
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType
from typing import Any

import torch

from inspector.dynamo import adopt, ambient, causes, entries, graph_facts, size_causes
from inspector.dynamo.capture import Event, absorb
from inspector.dynamo.captured import Captured, remember
from inspector.dynamo.evaluate import Scope
from inspector.dynamo.naming import frame_aliases, hidden_aliases
from inspector.dynamo.surprises import report_redefinition
from inspector.model import Cause, CauseKind, Compilation, Dispatch, Limit
from inspector.observe import hub, sources
from inspector.observe.privacy import redact
from inspector.observe.upstream import Private
from inspector.observe.values import describe, shorten
from inspector.parsing.break_text import is_prelude, parse_break
from inspector.parsing.metrics import timings
from inspector.parsing.names import user_name
from inspector.parsing.reasons import parse_reasons

_compile_frame = Private("torch._dynamo.convert_frame", "_compile")

_OPENING = ("recompile_reasons", "dynamo_start", "compilation_metrics")


@dataclass
class Running:
    """A compile in progress."""

    compilation: Compilation
    captured: Captured
    code: CodeType
    began: float = field(default_factory=time.perf_counter)
    status: ExitStack = field(default_factory=ExitStack)
    dispatches: list[tuple[int, Dispatch]] = field(default_factory=list)
    #: The causes against all entries, also those that other callables left in shared code.
    missed: tuple[Cause, ...] = ()
    attempt: int = 0
    graph_module: Any = None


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
        #: By `id` of the code that dynamo generated. None marks code without a graph.
        self._by_code: dict[int, tuple[weakref.ref[CodeType], Compilation | None]] = {}
        #: By torch's id, for the backward graph, which is compiled later.
        self._by_id: dict[str, tuple[Compilation, weakref.ref[Captured]]] = {}
        self._backward_status = ExitStack()

    def receive(self, event: Event) -> None:
        if event.compile_id and hub.listening():
            try:
                self._route(event)
            except Exception:
                self.thread.lost_track |= event.name in _OPENING
                raise

    def _route(self, event: Event) -> None:
        running = self.thread.running.get(event.compile_id)
        if running is None and event.name in _OPENING:
            running = self._begin(event)
        if running is None:
            self._continue_backward(event)
        elif event.name == "compilation_metrics":
            del self.thread.running[event.compile_id]
            with running.status:
                self._finish(running, event)
        elif event.name == "dynamo_graph_break_reason":
            self._add_break(running, event.payload or "")
        elif event.name == "create_symbol":
            running.captured.symbols[event.data["symbol"]] = event.data["source"]
        elif event.name in ("guard_added_fast", "guard_added"):
            with hub.contained("Locating conditions on sizes"):
                size_causes.note_condition(running.captured, event.data["expr"])
        else:
            graph_module = absorb(event, running.captured, running.compilation)
            if event.name == "dynamo_output_graph":
                running.attempt, running.graph_module = event.attempt, graph_module
            elif event.name == "dynamo_cpp_guards_str":
                with hub.contained("Locating guards"):
                    _snapshot_guards(running.captured)

    def add_dispatch(self, attempt: int, dispatch: Dispatch) -> None:
        if self.thread.running:
            next(reversed(self.thread.running.values())).dispatches.append((attempt, dispatch))

    def end_call(self) -> list[Compilation]:
        """The compiles of this call that gave no graph, those that an interrupt cut included."""
        thread = self.thread
        for running in thread.running.values():
            running.status.close()
            thread.abandoned.append(running.compilation)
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
            code, entry = found
            compilation, captured = adopt.adopt(code, entry, _name_for(code), values())
            self._register(compilation, captured)
            if captured.ambient is None:
                hub.note(adopt.UNSEEN)
            for journal in hub.journals:
                for site in captured.breaks:
                    journal.add_break(site)
        self._by_code[id(transformed)] = weakref.ref(transformed), compilation
        return compilation

    def _register(self, compilation: Compilation, captured: Captured) -> None:
        self._by_id[compilation.id] = compilation, weakref.ref(captured)
        compilation.id = hub.unique_id(compilation.id)
        if (call := hub.current()) and call.frontend:
            compilation.generated = True
            with hub.contained("Adding PyTensor's stages"):
                call.frontend.adopt(compilation)

    def _begin(self, event: Event) -> Running | None:
        variables, frame = _compile_variables()
        if frame is None:
            return None
        captured = Captured()
        with hub.contained("Reading the settings of a call"):
            captured.ambient = ambient.current()
        with hub.contained("Naming arguments"):
            scope = Scope(frame.locals, frame.globals)
            captured.aliases = frame_aliases(frame.code, scope, frame.caller)
        compilation = adopt.new_compilation(
            event.compile_id, _name_for(frame.code), frame.code, frame.backend, captured
        )
        running = self.thread.running[event.compile_id] = Running(compilation, captured, frame.code)
        running.status.enter_context(hub.compiling(compilation.function))
        earlier = variables.get("cache_entries_for_reasons")
        earlier = entries.cache_entries(frame.code) if earlier is None else earlier
        if earlier:
            self._explain(running, frame, earlier, event)
        return running

    def _explain(
        self, running: Running, frame: causes.Frame, earlier: list[Any], event: Event
    ) -> None:
        found: list[Cause] = []
        incomplete, position = True, 0
        compilation = running.compilation
        with hub.contained("Explaining recompiles"):
            miss = causes.nearest(frame, earlier)
            found, position = miss.causes, earlier.index(miss.entry)
            incomplete = bool(miss.unjudged) or not found
            missed = self._by_id.get(str(miss.entry.compile_id), (None,))[0]
            if miss.entry.code is not None and not _is_foreign(frame.code, found):
                missed = self.compilation_of(miss.entry.code, lambda: frame.locals)
            if missed is not None and not _is_foreign(frame.code, found):
                hub.keep(missed)
                compilation.previous = missed.id
        if incomplete and event.name == "recompile_reasons":
            # Torch ran the guards that we could not, and names the first that failed.
            told = parse_reasons(event.payload or "")[position : position + 1]
            names = {cause.name for cause in found}
            found += [
                c for c in told if c.name not in names and (not found or c.kind != CauseKind.OTHER)
            ]
        found = found or [
            Cause(CauseKind.OTHER, "a guard that torch did not name", "true", "false")
        ]
        running.missed = retell(found)
        had_graph = any(entries.has_graph(entry.code) for entry in earlier)
        if had_graph and not _is_foreign(frame.code, found):
            compilation.causes = running.missed

    def _finish(self, running: Running, event: Event) -> None:
        compilation, captured, metrics = running.compilation, running.captured, event.data
        compilation.seconds = time.perf_counter() - running.began
        compilation.timings = timings(metrics)
        compilation.symbols = adopt.name_symbols(captured)
        compilation.dispatches = [
            d for attempt, d in running.dispatches if attempt == running.attempt
        ]
        call = hub.current() or hub.OpenCall()
        result = getattr(_compile_variables()[0].get("guarded_code"), "guarded_code", None)
        if result is not None:
            remember(captured, running.code, event.compile_id, result.code)
            built = entries.has_graph(result.code)
            self._by_code[id(result.code)] = (
                weakref.ref(result.code),
                compilation if built else None,
            )
            if built:
                if running.graph_module is not None:
                    adopt.find_mutations(compilation, running.graph_module, captured)
                self._register(compilation, captured)
                compilation.entries = (metrics.get("cache_size") or 0) + 1
                compilation.limit = torch._dynamo.config.recompile_limit
                name = partial(user_name, aliases=captured.aliases)
                compilation.causes = tuple(
                    size_causes.in_hindsight(cause, captured, name) for cause in compilation.causes
                )
                call.built(compilation)
                if not compilation.causes and not call.frontend:
                    with hub.contained("Noticing re-run cells"):
                        report_redefinition(running.code, compilation)
            return
        reason = str(metrics.get("fail_reason") or "")
        if re.search("recompile limit|RecompileLimit", f"{metrics.get('fail_type')} {reason[:80]}"):
            call.blame(running.missed)
            limit = Limit(
                compilation.function, torch._dynamo.config.recompile_limit, running.missed
            )
            for journal in hub.journals:
                journal.limits.append(limit)
        elif metrics.get("fail_type"):
            kind = re.sub(r"<class '(?:.*\.)?(\w+)'>", r"\1", metrics["fail_type"])
            compilation.error = shorten(redact(f"{kind}: {reason.strip()}"), 2000)
            if not captured.breaks and "Explanation:" in reason and kind == "Unsupported":
                # Under fullgraph=True a break is raised, and not logged.
                self._add_break(running, _as_break_payload(reason, metrics))
            if "dynamo" in captured.texts and kind != "Unsupported":
                self._register(compilation, captured)
                call.failed(compilation)
            else:
                self.thread.abandoned.append(compilation)

    def _add_break(self, running: Running, payload: str) -> None:
        if is_prelude(payload):
            return
        site, stack = parse_break(payload)
        call = hub.current() or hub.OpenCall()
        site = replace(site, function=call.function or running.compilation.function)
        if at := site.location:
            graph_facts.keep_sources(running.captured, {at.file})
            site = replace(site, location=running.captured.locate(at.file, at.line, at.code))
        if site.skipped:
            site = replace(site, skipped=_left_uncompiled(running, payload, stack))
        with hub.contained("Tying a break to its class"):
            site = replace(site, culprit=_handler_at(stack))
        if call.frontend:
            with hub.contained("Telling a break in PyTensor's names"):
                site = call.frontend.retell_break(site, stack)
        running.captured.breaks.append(site)
        for journal in hub.journals:
            journal.add_break(site)

    def _continue_backward(self, event: Event) -> None:
        compilation, held = self._by_id.get(event.compile_id, (None, None))
        captured = held() if held else None
        if compilation is None or captured is None:
            return
        if event.name == "fx_graph_runnable":
            status = hub.compiling(f"the backward of {compilation.function}")
            self._backward_status.enter_context(status)
        elif event.name == "bwd_compilation_metrics":
            self._backward_status.close()
            spent = (event.data.get("duration_us") or 0) / 1e6
            compilation.timings["backward"] = spent
            compilation.seconds += spent
        elif event.name == "inductor_post_grad_graph" and event.payload:
            captured.texts["backward_inductor"] = event.payload
        elif event.name == "inductor_output_code":
            absorb(event, captured, compilation)


def retell(found: list[Cause]) -> tuple[Cause, ...]:
    if (call := hub.current()) and call.frontend:
        with hub.contained("Telling a cause in PyTensor's names"):
            return tuple(map(call.frontend.retell_cause, found))
    return tuple(found)


def _as_break_payload(reason: str, metrics: dict[str, Any]) -> str:
    file, line = metrics.get("fail_user_frame_filename"), metrics.get("fail_user_frame_lineno")
    return f"Graph break in user code at {file}:{line}\nGraph Break Reason: {reason}"


def _left_uncompiled(running: Running, payload: str, stack: list[tuple[str, int]]) -> str:
    """What runs eagerly when dynamo gives up on the frame that it is tracing."""
    code, function = running.code, running.compilation.function
    lines = {(code.co_filename, line) for _, _, line in code.co_lines()}
    passes_on = code.co_flags & inspect.CO_VARARGS and not entries.is_torchs_shim(code)
    if passes_on and stack and stack[-1] not in lines:
        return ""  # Only a decorator's wrapper: the function inside is compiled as its own frame.
    own = [line for file, line in stack if (file, line) in lines]
    if own and "skipping the rest" in payload:
        return f"{function.partition(' after line ')[0]} after line {own[-1]}"
    return function


def _is_foreign(code: CodeType, found: list[Cause]) -> bool:
    """Whether the nearest entry belongs to another callable that shares torch's shim."""
    replaced = (CauseKind.TYPE, CauseKind.IDENTITY)
    return entries.is_torchs_shim(code) and any(
        cause.name == "self" and cause.kind in replaced for cause in found
    )


def _name_for(code: CodeType) -> str:
    """A frame goes by its own name, unless it is the wrapper of the callable being called."""
    call = hub.current()
    frame = hub.local.state.frame
    if call and call.frontend:
        return call.function
    if call and frame is not None:
        callee = frame.f_locals["fn"]
        call.function = call.function or entries.display_name(callee)
        first = entries.first_frame(callee)
        if first and first[0].__code__ is code:
            return entries.display_name(callee)
    return adopt.function_name(code)


def _compile_variables() -> tuple[dict[str, Any], causes.Frame | None]:
    wanted = getattr(_compile_frame.get(), "__code__", None)
    for caller in graph_facts.stack():
        if caller.f_code is wanted:
            variables = caller.f_locals
            backend = entries.backend_of(variables["compiler_fn"])
            code, local_values = variables["code"], dict(variables["locals"])
            return variables, causes.Frame(
                code, local_values, variables["globals"], backend, caller
            )
    return {}, None


def _snapshot_guards(captured: Captured) -> None:
    """Notes what causes need and guards forget: old values, and where each was read."""
    builder = graph_facts.emitter_locals()["self"]
    frame = _compile_variables()[1]
    assert frame is not None
    scope = Scope(frame.locals, frame.globals, builder.guard_manager.closure_vars)
    conditions = size_causes.conditions_in(captured.guard_tree)
    captured.terms = size_causes.term_values("\n".join(conditions), scope)
    for source in re.findall(r"DictGuardManager: source=(.*?), (?:acc|type=)", captured.guard_tree):
        if isinstance(mapping := scope.get(source), dict):
            captured.terms[f"len({source})"] = str(dict.__len__(mapping))
    captured.aliases |= hidden_aliases(captured.guard_tree, scope)
    captured.objects = {
        key: describe(held) for key, ref in builder._weakrefs.items() if (held := ref()) is not None
    }
    for guard in builder.output_graph.guards:
        if guard.user_stack and guard.name not in captured.reads:
            stack = [(each.filename, each.lineno) for each in guard.user_stack]
            captured.reads[guard.name] = sources.users_frame(stack) or stack[-1]
    graph_facts.keep_sources(captured, {file for file, _ in captured.reads.values()})


def _handler_at(stack: list[tuple[str, int]]) -> str:
    """The class whose `__torch_function__` the break is inside of, if any."""
    pending: list[type] = [torch.Tensor, torch.overrides.TorchFunctionMode]
    while pending:
        kind = pending.pop()
        pending += type.__subclasses__(kind)
        handler = vars(kind).get("__torch_function__")
        code = getattr(getattr(handler, "__func__", handler), "__code__", None)
        if isinstance(code, CodeType) and not sources.in_package(code.co_filename, "torch"):
            lines = {(code.co_filename, line) for _, _, line in code.co_lines()}
            if lines.intersection(stack):
                return kind.__name__
    return ""
