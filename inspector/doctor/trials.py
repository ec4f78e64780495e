"""Small programs whose answers are known, run on the selected device."""

import secrets
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

from inspector import api, recording
from inspector.doctor.report import Line, Report, Section, Status

INDUCTOR, RECORD, PROFILE, CHECK, PYTENSOR = "inductor", "record", "profile", "check", "mode"
# New in each run, so that a kernel in the disk cache cannot hide a compiler that has since broken.
_SHIFT = 1 + secrets.randbelow(2**20)


class WrongAnswer(Exception):
    pass


def _expect(what: str, found: object, known: object) -> None:
    if found != known:
        raise WrongAnswer(f"{what}: expected {known}, got {found}")


def _shifted(x: Any) -> Any:
    return x.relu() * 2 + _SHIFT


def _start(report: Report, backend: str | Callable[..., Any]) -> tuple[Any, Any]:
    """The function, compiled anew, and its argument."""
    import torch

    torch.compiler.reset()
    x = torch.tensor([-2.0, -1.0, 1.0, 3.0], device=report.device)
    return torch.compile(_shifted, backend=backend, dynamic=False), x


def _expect_values(result: Any) -> None:
    _expect("the result", [value - _SHIFT for value in result.tolist()], [0, 0, 2, 6])


def _backend(report: Report) -> str:
    """Where inductor cannot compile, one that needs no compiler still tries the rest."""
    return INDUCTOR if report.works(INDUCTOR) else "aot_eager"


def _passed(report: Report, name: str, detail: str) -> Line:
    instead = "" if report.works(INDUCTOR) else " (on aot_eager, without inductor)"
    return Line(Section.TRIALS, name, Status.OK, detail + instead)


def _notes(name: str, notes: list[str]) -> Iterator[Line]:
    return (Line(Section.TRIALS, name, Status.NOTE, message=note) for note in notes)


def inductor(report: Report) -> Iterator[Line]:
    """Torch alone, so that its faults are told from ours."""
    from inspector.compat.torch.private import patch_dynamo

    graphs = []

    def counting(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return graph

    compiled, x = _start(report, counting)
    compiled(x)
    _expect("the graphs that torch.compile made", len(graphs), 1)
    compiled, x = _start(report, INDUCTOR)
    # Otherwise a failed compile may run eagerly, and pass.
    with patch_dynamo(suppress_errors=False):
        _expect_values(compiled(x))
    yield Line(Section.TRIALS, INDUCTOR, Status.OK, f"built and ran a kernel on {report.device}")


def record(report: Report) -> Iterator[Line]:
    compiled, x = _start(report, _backend(report))
    with recording.record(passes=True) as seen:
        compiled(x)
        result = compiled(x)
    yield from _notes(RECORD, seen.notes)
    _expect_values(result)
    _expect("the calls", [str(call.outcome) for call in seen.calls], ["compile", "hit"])
    last = "kernels" if report.works(INDUCTOR) else "aten"
    stage = seen.compilations[0].stages.get(last)
    _expect(f"nodes in the stage `{last}`", bool(stage and stage.nodes), True)

    # A second kernel would take longer than all the rest, and dynamo finds the cause.
    compiled, x = _start(report, "eager")
    with recording.record() as seen:
        compiled(x)
        compiled(x.half())
    causes = [str(cause.kind) for cause in seen.calls[-1].causes]
    _expect("the causes of a recompile", causes, ["dtype"])
    yield _passed(report, RECORD, "saw a compile, a hit, and a recompile with its cause")


def check(report: Report) -> Iterator[Line]:
    compiled, x = _start(report, _backend(report))
    _expect("the verdict on right code", str(api.check(compiled, x).verdict), "equal")

    def off_by_half(graph: Any, inputs: Any) -> Any:
        return lambda *given: [result * 1.5 for result in graph(*given)]

    compiled, x = _start(report, off_by_half)
    _expect("the verdict on wrong code", str(api.check(compiled, x).verdict), "wrong")
    yield _passed(report, CHECK, "passed right code, and caught a planted fault")


def profile(report: Report) -> Iterator[Line]:
    compiled, x = _start(report, _backend(report))
    seen = api.profile(compiled, x)
    yield from _notes(PROFILE, seen.notes)
    _expect("the number of profiles", len(seen.profiles), 1)
    found = seen.profiles[0]
    _expect("both sides were timed", bool(found.seconds and found.eager_seconds), True)
    detail = "timed compiled and eager calls"
    if report.works(INDUCTOR):
        timed = [kernel for kernel in found.kernels if kernel.seconds is not None]
        # It reads four floats and writes four.
        _expect("the bytes of each timed kernel", [kernel.bytes for kernel in timed], [32])
        detail += ", and the one kernel"
    yield _passed(report, PROFILE, detail)


def pytensor_mode(report: Report) -> Iterator[Line]:
    if not find_spec("pytensor"):
        yield Line(Section.TRIALS, PYTENSOR, Status.OFF, "needs pytensor")
        return
    import pytensor
    import pytensor.tensor as pt

    from inspector.pytensor import modes

    x = pt.fvector("x")
    mode = modes.mode(backend="eager", device=report.device)
    # Otherwise PyTensor builds C code to fold constants, which takes seconds.
    with pytensor.config.change_flags(cxx=""):
        function = pytensor.function([x], (x * x).cumsum(), mode)
    _expect("the result", function([1, 2, 3]).tolist(), [1, 5, 14])
    yield Line(Section.TRIALS, PYTENSOR, Status.OK, "ran a PyTensor graph in torch")
