"""Times the lines of inductor's wrappers in some of their runs. The generated code is untouched."""

import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from statistics import median
from time import perf_counter_ns
from types import FrameType
from typing import Any

from inspector.compat.torch import profiling
from inspector.model.profiles import GraphSamples, MemorySamples, Samples
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.profiling import machine
from inspector.profiling.allocations import Allocations
from inspector.profiling.clocks import Clock, traced

FEATURE = "Timing kernels"
# Every other run is traced at first. The gap then grows with the runs, up to this many.
_LONGEST_GAP = 1000
_MOST_FOLLOWED_CALLS = 200

Run = Callable[[], Any]


class _Thread(threading.local):
    #: True inside a graph, where a second sampler must not measure the first.
    busy = False
    #: When the last graph on this thread ended.
    ended = 0
    #: If that graph was traced on a device: the device, and a mark in its queue after the graph.
    left: tuple[str, Any] | None = None


_thread = _Thread()


class _Graph:
    def __init__(self, compiled: Any) -> None:
        source, self.file, device = profiling.wrapper_of(compiled)
        self.samples = GraphSamples(source, device)
        self.clock = Clock(device)
        self.next_traced = 1
        self.last_call = 0

    @cached_property
    def assignments(self) -> dict[int, tuple[str, int]]:
        """By line: the buffer that it assigns, and the line of the first call that uses it."""
        found: dict[int, tuple[str, int]] = {}
        first_use: dict[str, int] = {}
        for number, line in reversed(list(enumerate(self.samples.source.split("\n"), 1))):
            target = re.match(r"\s*(\w*buf\d+) = ", line)
            if re.match(r"\s*(\w+ = )?(?!assert|del |return|reinterpret|empty_)[\w.]+\(", line):
                first_use.update(dict.fromkeys(re.findall(r"\w*buf\d+", line), number))
            elif target and target[1] in first_use:
                # A concatenation is first used through one of its parts.
                first_use.update(
                    dict.fromkeys(re.findall(r"\w*buf\d+", line), first_use[target[1]])
                )
            if target:
                found[number] = target[1], first_use.get(target[1], number)
        return found


class Sampler:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._graphs: dict[int, _Graph] = {}
        self._is_open = True
        #: The call whose memory is being followed, by its start.
        self._followed = 0
        self._allocations: Allocations[tuple[GraphSamples, int]] | None = None
        samples.limits = machine.limits

    def install(self, patches: Patches) -> None:
        patches.callback(self._close)
        patches.replace(profiling.run_graph, self._stand_in)

    def _close(self) -> None:
        self._is_open = False
        self._stop_following()

    def _stand_in(self, original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def run_graph(compiled: Any, inputs: Any) -> Any:
            graph = None
            if self._is_open and not _thread.busy and not hub.local.state.muted:
                graph = self._graphs.get(id(compiled)) or self._meet(compiled)
            if graph is None:
                return original(compiled, inputs)
            try:
                _thread.busy = True
                return self._measure(graph, lambda: original(compiled, inputs), inputs)
            finally:
                _thread.busy, _thread.ended = False, perf_counter_ns()

        return run_graph

    def _meet(self, compiled: Any) -> _Graph | None:
        with hub.contained(FEATURE):
            graph = self._graphs[id(compiled)] = _Graph(compiled)
            weakref.finalize(compiled, self._graphs.pop, id(compiled), None)
            self._samples.graphs.append(graph.samples)
            return graph
        return None

    def _measure(self, graph: _Graph, run: Run, inputs: Any) -> Any:
        samples, state, began = graph.samples, hub.local.state, perf_counter_ns()
        count, samples.runs = samples.runs, samples.runs + 1
        left, _thread.left, is_first = _thread.left, None, True
        if state.wrapper is not None or state.call is not None:
            samples.inside += 1
            samples.calls += graph.last_call != state.began
            graph.last_call = state.began
            is_first = _thread.ended <= state.began
            samples.leads.append((began - state.began) / 1e9 * is_first)
            # On the host, a gap would hold the wait for the graph before it.
            if is_first or not graph.clock.is_queued:
                samples.gaps.append((began - _thread.ended) / 1e9 * (not is_first))
            if state.began != self._followed:
                self._stop_following()
                if not count and len(self._samples.memory) < _MOST_FOLLOWED_CALLS:
                    self._followed, self._allocations = state.began, Allocations()
                    self._samples.memory.append(MemorySamples(self._allocations.totals))
        # A first run is slow anyway, so that is where memory is followed.
        if self._allocations is not None and (not count or state.began == self._followed):
            return self._follow_memory(graph, run, inputs, self._allocations)
        if count >= graph.next_traced:
            graph.next_traced = count + min(max(2, count // 6), _LONGEST_GAP)
            follows = left and not is_first and left[0] == samples.device
            return _time_lines(graph, run, left[1] if left and follows else None)
        result = run()
        if count and samples.device == "cpu":
            samples.seconds.append((perf_counter_ns() - began) / 1e9)
        return result

    def _stop_following(self) -> None:
        if self._allocations is not None:
            self._allocations.close()
            self._allocations = None

    def _follow_memory(
        self, graph: _Graph, run: Run, inputs: Any, seen: Allocations[tuple[GraphSamples, int]]
    ) -> Any:
        memory, last_line = self._samples.memory[-1], 0
        seen.add(inputs, None)

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            nonlocal last_line
            with hub.contained(FEATURE):
                # Reading them at every line keeps Python's copy from holding a deleted buffer.
                held = profiling.variables(frame)
                if last_line in graph.assignments:
                    name, used_at = graph.assignments[last_line]
                    seen.add(held.get(name), (graph.samples, used_at))
                last_line = frame.f_lineno
            return on_line

        with traced(_only_in(graph.file, on_line)):
            result = run()
        memory.graphs.add(graph.samples)
        memory.at_peak = [(*label, size) for label, size in seen.at_peak]
        return result


def _only_in(file: str, on_line: Any) -> Any:
    return lambda frame, *_: on_line if frame.f_code.co_filename.endswith(file) else None


def _time_lines(graph: _Graph, run: Run, previous: Any) -> Any:
    """`previous` marks the end of the graph before it in this call, on the same device."""
    mark, lines = graph.clock.mark, [0]
    sizes: dict[str, int] = {}

    def on_line(frame: FrameType, event: str, _: object) -> Any:
        marks.append(mark())
        if event == "line":
            lines.append(frame.f_lineno)
        else:
            lines.append(0)
            if not graph.samples.traces and event == "return":
                held = profiling.variables(frame).items()
                sizes.update({name: size for name, size in held if type(size) is int})
        return on_line

    with traced(_only_in(graph.file, on_line)):
        marks = [mark()]
        result = run()
        marks.append(mark())
    with hub.contained(FEATURE):
        if not (intervals := graph.clock.intervals(marks)):
            return result
        if previous is not None:
            graph.samples.gaps += graph.clock.intervals([previous, marks[0]])
        # Most lines do next to nothing, so the quickest of them show what tracing adds to each.
        added = median(sorted(intervals)[: max(len(intervals) // 4, 1)]) * (len(intervals) > 4)
        by_line: dict[int, float] = defaultdict(float)
        for line, seconds in zip(lines, intervals, strict=True):
            by_line[line] += max(seconds - added, 0.0)
        graph.samples.traces.append(dict(by_line))
        graph.samples.sizes |= sizes
        if graph.clock.is_queued:
            _thread.left = graph.samples.device, mark()
    return result
