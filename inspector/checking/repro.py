"""A script of a cut-down graph, which is offered only once it was seen to fail."""

import subprocess
import sys
import tempfile
from pathlib import Path
from shutil import copyfile

import torch

from inspector.checking.cuts import Cut, GraphCall, keeping
from inspector.checking.subject import Build
from inspector.errors import InspectorError
from inspector.model import Compilation, repro
from inspector.observe import hub
from inspector.ops.writes import value_of
from inspector.rerun import random_state
from inspector.rerun.copies import Copier

_LONGEST_SECONDS = 600


def script(cut: Cut, function: str, backend: str, inputs: Path | None) -> str:
    """With `inputs`, the script reads that file, and it is written."""
    compilation, call = _traced(cut)
    compilation.function, compilation.backend = function, backend
    compilation.options = {name: repr(value) for name, value in cut.subject.options.items()}
    sizes = zip(call.module.graph.find_nodes(op="placeholder"), call.inputs, strict=True)
    compilation.hints = {str(value_of(n)): str(v) for n, v in sizes if isinstance(v, int)}
    context = [f"torch.set_grad_enabled({call.settings.has_grad})"]
    context += [f"torch.autocast({device!r}, {dtype})" for device, dtype in call.settings.autocast]
    with_grad = [getattr(each, "requires_grad", False) for each in call.inputs]
    given = repro.Given(with_grad, ", ".join(context), inputs.name if inputs else "")
    text = repro.script(compilation, given)
    with tempfile.TemporaryDirectory() as folder:
        if inputs:
            torch.save(call.inputs, Path(folder, inputs.name))
        _require_failure(text, Path(folder, "repro.py"), has_data=bool(inputs))
        if inputs:
            copyfile(Path(folder, inputs.name), inputs)
    return text


def _traced(cut: Cut) -> tuple[Compilation, GraphCall]:
    graphs: list[Compilation] = []
    calls: list[GraphCall] = []
    with (
        hub.muted(),
        random_state.restored(),
        cut.whole.settings.applied(),
        Build(cut.subject, cut.subject.observed(keeping(calls), graphs)) as build,
        build.in_use() as compiled,
    ):
        compiled(*map(Copier(tensors_only=True), cut.inputs))
    return graphs[-1], calls[-1]


def _require_failure(text: str, file: Path, has_data: bool) -> None:
    file.write_text(text, encoding="utf-8")
    try:
        ran = subprocess.run(
            [sys.executable, file], capture_output=True, text=True, timeout=_LONGEST_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InspectorError(f"The repro ran for over {_LONGEST_SECONDS} s.") from None
    if ran.returncode and repro.RAN in ran.stdout and "AssertionError" in ran.stderr:
        return
    if ran.returncode:
        problem = ran.stderr.strip().rpartition("\n")[2]
        raise InspectorError(f"The repro does not run by itself: {problem}")
    raise InspectorError(
        "The mismatch does not reproduce in a separate process. It depends on a setting or a patch."
        if has_data
        else "The mismatch does not reproduce on random inputs. Pass a path and `real_inputs=True`."
    )
