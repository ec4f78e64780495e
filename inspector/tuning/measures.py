"""What a trial reports besides its times: kernels, memory, and the error against float64."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator

import torch

from inspector import devices
from inspector.compat.torch import private
from inspector.model import Compilation, KernelKind, Node
from inspector.observe.privacy import shorten
from inspector.rerun import accuracy, effects
from inspector.rerun.departures import as_array
from inspector.rerun.runs import Run
from inspector.rerun.timing import Trial


def launches(compilations: Iterable[Compilation]) -> Iterator[Node]:
    for compilation in compilations:
        stages = (compilation.stages.get(name) for name in ("kernels", "backward_kernels"))
        yield from (node for stage in stages if stage for node in stage.nodes if node.kernel)


def kernel_counts(nodes: Iterable[Node]) -> dict[str, int]:
    return dict(Counter(map(_described, nodes)))


def _described(node: Node) -> str:
    assert node.kernel is not None
    if node.kernel.kind == KernelKind.LIBRARY or not node.fused:
        return f"{node.kernel.kind}: {node.op}"
    names = sorted({each.removeprefix("aten.").partition(".")[0] for each in node.fused})
    kind = "template" if node.kernel.kind == KernelKind.TEMPLATE else "fused"
    return shorten(f"{kind}: {', '.join(names)}", 120)


def peak_bytes(trial: Trial, device: str) -> int | None:
    """The most that one call has allocated at a time. The profiler sees inside C++ wrappers too."""
    if private.is_profiling():
        return None  # The user's own profiler would be ended.
    # The profiler prints as it starts and stops.
    with trial() as call, effects.into_nothing(sys.__stderr__):
        return devices.peak_bytes(call, device)


def error(run: Run, exact: Run) -> float | None:
    """Over the results, or over what the call wrote if it has none."""
    names = [name for name, value in run.values.items() if _is_comparable(value, exact, name)]
    errors = (
        accuracy.deviation(as_array(run.values[name]), as_array(exact.values[name]))
        for name in [name for name in names if name in run.results] or names
    )
    return max((1.0 if each.non_finite else each.relative for each in errors), default=None)


def _is_comparable(value: object, exact: Run, name: str) -> bool:
    true = exact.values.get(name)
    if not (isinstance(value, torch.Tensor) and isinstance(true, torch.Tensor)):
        return False
    return value.is_floating_point() and not value.is_nested and value.shape == true.shape
