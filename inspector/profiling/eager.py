"""Where an eager call spends its time and its memory."""

import linecache
from bisect import bisect_right
from collections import defaultdict
from functools import cache
from pathlib import PureWindowsPath
from statistics import median
from types import FrameType
from typing import Any

import torch

from inspector.analysis.profiles.beside_eager import Eager
from inspector.compat.torch import private, profiling
from inspector.compat.torch.distributed import is_wrapper_subclass
from inspector.model import Location
from inspector.model.graph import layer_name
from inspector.observe import sources
from inspector.profiling.allocations import Allocations
from inspector.profiling.clocks import Clock, traced
from inspector.profiling.trials import Trials, between_passes
from inspector.torch_trace import handlers

#: A line's file and number, or None outside any; and the innermost module.
Place = tuple[tuple[str, int] | None, str]
_OUR_OWN: Place = ("", 0), ""


def measure(trials: Trials, runs: int) -> Eager:
    traces = [_LineTimer(trials).run() for _ in range(runs)] if trials.uses_torch else []
    lines: dict[tuple[Location | None, str], float] = defaultdict(float)
    modules: dict[str, float] = defaultdict(float)
    for line, module in {place for each in traces for place in each}:
        seconds = median(each.get((line, module), 0.0) for each in traces)
        at = line and (trials.lines.get(line) if trials.lines else sources.locate(*line))
        is_torchs = line and module and not trials.lines and not sources.is_users(line[0])
        lines[at, layer_name(module, trials.kinds[module]) if is_torchs else ""] += seconds
        modules[module] += seconds
    modules.pop("", None)
    memory, saved = _memory(trials) if trials.uses_torch else ([], None)
    return Eager(sum(lines.values()), lines, modules, memory, saved)


class _LineTimer:
    """Charges time to the user's innermost line, as a graph's nodes are. No op is wrapped."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._clock = trials, Clock(trials.timer.device)
        self._files = trials.lines and {file for file, _ in trials.lines}
        self._lines: list[tuple[str, int] | None] = [None]
        self._modules = [""]
        self._users_frames = 0
        #: For each `__torch_function__` handler that is running, the line that it serves.
        self._served: list[tuple[str, int] | None] = []
        #: True in an operator or a backward pass, whose own lines a graph does not have.
        self._is_opaque = False
        self._marks: list[Any] = []
        self._places: list[Place] = []
        #: At each mark, the number that autograd would give the next operation.
        self._numbers: list[int] = []
        self._next_number = private.next_sequence_number.get()

    def run(self) -> dict[Place, float]:
        with self._trials.eager() as call, traced(self._on_call):
            self._move()
            call()
            self._move()
        spent: dict[Place, float] = defaultdict(float)
        for place, seconds in zip(self._places, self._clock.intervals(self._marks), strict=False):
            spent[place] += seconds
        spent.pop(_OUR_OWN, None)
        return spent

    def _move(self, place: Place | None = None) -> None:
        self._marks.append(self._clock.mark())
        self._places.append(place or self._place())
        self._numbers.append(self._numbers[-1] if place else self._next_number())

    def _place(self) -> Place:
        # Around a torch callable there is only our own code. PyTensor has its own there.
        is_outside = len(self._lines) == len(self._modules) == 1 and not self._files
        return _OUR_OWN if is_outside else (self._lines[-1], self._modules[-1])

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        file = frame.f_code.co_filename
        if self._is_opaque:
            return None
        if file in self._files if self._files else sources.is_users(file):
            self._users_frames += 1
            if frame.f_code.co_name == handlers.HANDLER:
                self._served.append(self._lines[-1])
            return self._enter_lines()
        if (module := profiling.called_module(frame)) is not None:
            return self._enter_module(frame, module)
        if (roots := profiling.backward_roots(frame)) or profiling.calls_operator(frame):
            return self._enter_opaque(frame, roots)
        has_own_lines = self._users_frames or self._files
        return self._enter_lines() if _is_layer(file) and not has_own_lines else None

    def _enter_lines(self) -> Any:
        self._lines.append(self._lines[-1])
        return self._on_line

    def _enter_module(self, frame: FrameType, module: object) -> Any:
        self._modules.append((self._trials.modules or {}).get(id(module), self._modules[-1]))
        frame.f_trace_lines = False
        self._move()
        return self._in_module

    def _enter_opaque(self, frame: FrameType, backward_roots: Any) -> Any:
        if backward_roots:
            self._charge_backward(backward_roots)
        self._is_opaque, frame.f_trace_lines = True, False
        return self._in_opaque

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            line = frame.f_code.co_filename, frame.f_lineno
            is_passed_on = self._served and handlers.passes_on(linecache.getline(*line))
            self._lines[-1] = self._served[-1] if is_passed_on else line
        elif event == "return":
            self._lines.pop()
            if frame.f_code.co_name == handlers.HANDLER:
                del self._served[-1:]
            self._users_frames -= not _is_layer(frame.f_code.co_filename)
        self._move()
        return self._on_line

    def _in_module(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "return":
            self._modules.pop()
            self._move()
        return self._in_module

    def _in_opaque(self, frame: FrameType, event: str, _: object) -> Any:
        self._is_opaque = event != "return"
        return self._in_opaque

    def _charge_backward(self, roots: Any) -> None:
        """A gradient goes to the line of its forward operation, as a backward kernel does."""
        self._move(_OUR_OWN)
        for node, number in profiling.autograd_nodes(roots):
            if (index := bisect_right(self._numbers, number) - 1) >= 0:
                node.register_prehook(lambda _, place=self._places[index]: self._move(place))
        self._move((None, ""))


@cache
def _is_layer(file: str) -> bool:
    """A model that is all torch's own has its lines there."""
    path = PureWindowsPath(file)
    return path.match("torch/nn/modules/*") and path.stem not in ("module", "container")


class _Allocating(private.TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.seen: Allocations[bool] = Allocations()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented  # The subclass then runs its operations on plain tensors.
        self.seen.add([args, list((kwargs or {}).values())], None)
        result = op(*args, **kwargs or {})
        self.seen.add(result, True)
        return result


def _memory(trials: Trials) -> tuple[list[int], int | None]:
    """The bytes in use over a call, and those that its forward pass leaves for its backward."""
    mode, saved = _Allocating(), []

    def note_saved(results: list[torch.Tensor]) -> None:
        saved.append(max(mode.seen.totals[-1] - sum(each.nbytes for each in results), 0))

    with trials.eager() as call, mode:
        between_passes(call, note_saved)
        call()
        totals = list(mode.seen.totals)
    mode.seen.close()
    return totals, next(iter(saved), None)
