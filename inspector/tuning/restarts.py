"""Times the warm-up of a function in new processes, with each cache that torch can keep."""

import copy
import io
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from inspector.compat.torch import callables
from inspector.compat.torch.private import pytree
from inspector.model import Restart, Trial
from inspector.observe import sources
from inspector.observe.values import error_text
from inspector.rerun.capture import CapturedCall
from inspector.rerun.interrupts import OutOfTime
from inspector.rerun.variant import Variant, staged
from inspector.tuning.settings import recipe_for
from inspector.tuning.subject import Subject
from inspector.tuning.workload import Workload

_SAVE = 'Path("compiled.bin").write_bytes(torch.compiler.save_cache_artifacts()[0])'
_LOAD = 'torch.compiler.load_cache_artifacts(Path("compiled.bin").read_bytes())'
_PRECOMPILE = "torch._dynamo.config.caching_precompile = True"
_IMPORT = "from pathlib import Path"


@dataclass(frozen=True)
class _Way:
    #: Empty for a start that only fills a cache.
    name: str
    #: The folder that stands for the machine's disk cache.
    disk: str
    #: What runs before the function is compiled, and after its warm-up.
    first: str = ""
    last: str = ""
    code: str = ""


_WAYS = [
    _Way("cold", "kept", last=_SAVE),
    _Way(
        "with the disk cache kept",
        "kept",
        code="# Set TORCHINDUCTOR_CACHE_DIR to a folder that survives a restart.",
    ),
    _Way(
        "with cache artifacts, on an empty disk",
        "new",
        _LOAD,
        code=f"{_IMPORT}\n{_SAVE}  # Once, after the warm-up.\n{_LOAD}  # At each start.",
    ),
    _Way("", "kept", _PRECOMPILE, _SAVE),
    _Way(
        "precompiled, with the disk cache kept",
        "kept",
        f"{_PRECOMPILE}\n{_LOAD}",
        code=(
            f"{_IMPORT}\n{_PRECOMPILE}  # It drops the guards on which functions are called.\n"
            f"{_SAVE}  # Once, after the warm-up.\n{_LOAD}  # At each start, before torch.compile."
        ),
    ),
]


def timed(
    workload: Workload, trial: Trial, calls: list[CapturedCall], deadline: float
) -> Iterator[Restart]:
    """Each way to start, with the time of `calls` under the trial. Raises `OutOfTime`."""
    with tempfile.TemporaryDirectory(prefix="inspector-") as folder:
        first, edits = calls[0], workload.edits_for(trial.settings)
        with (
            staged(first, edits),
            open(Path(folder, "job"), "wb") as file,
        ):
            pickle.dump(sys.path, file)
            _Sender(file).send(
                {
                    "function": first.target,
                    "keywords": workload.subject(trial.settings, first).keywords,
                    "settings": trial.settings,
                    "calls": [(*_arguments(each, edits), each.settings) for each in calls],
                    "threads": torch.get_num_threads(),
                }
            )
        expected, problem = None, ""
        for way in _WAYS:
            answer = problem or _start(way, folder, deadline)
            if isinstance(answer, str):
                if expected is None:
                    raise ChildProcessError(answer)
                yield from [Restart(way.name, None, way.code, answer)] * bool(way.name)
                problem = "" if way.name else answer
                continue
            seconds, results = answer
            expected = results if expected is None else expected
            is_same = len(results) == len(expected) and all(map(_agree, results, expected))
            if way.name:
                yield Restart(way.name, seconds, way.code, "" if is_same else "its results differ")


def _arguments(call: CapturedCall, edits: Variant) -> Any:
    """As the fixes pass them. A mark goes on an alias, so that the kept tensor has none."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, copy.copy, (call.args, call.kwargs))
    return edits.converting(call, lambda *args, **kwargs: (args, kwargs))(*args, **kwargs)


def _agree(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """The autotuner may have picked another kernel."""
    is_alike = ours.shape == theirs.shape
    return is_alike and bool((ours - theirs).norm() <= 1e-2 * theirs.norm())


def _start(way: _Way, folder: str, deadline: float) -> Any:
    """The seconds and the results of the warm-up, or why there are none."""
    disk = os.path.join(folder, way.disk)
    caches = {"TORCHINDUCTOR_CACHE_DIR": disk, "TRITON_CACHE_DIR": os.path.join(disk, "triton")}
    own = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, way.first, way.last],
            cwd=folder,
            env=os.environ | caches | own,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=deadline - perf_counter(),
        )
    except subprocess.TimeoutExpired:
        raise OutOfTime from None
    if child.returncode:
        return f"its process ended with status {child.returncode}"
    return pickle.loads(Path(folder, "answer").read_bytes())


class _Sender(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the user's code by value, since importing it would run the program again.

    Precompilation finds code through its module, so the new process gets a stand-in for each.
    """

    def __init__(self, file: io.BufferedWriter) -> None:
        super().__init__(file)
        self._own = [each for each in list(sys.modules.values()) if _is_users(each)]
        self._sent: list[Any] = []
        for module in self._own:
            self.globals_ref[id(vars(module))] = _Globals(module.__name__)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and callables.is_compiled(value):
            return _same, (callables.original(value),)
        if isinstance(value, type | FunctionType) and _is_users(sys.modules.get(value.__module__)):
            self._sent += [value] * (value.__name__ == value.__qualname__)
        return super().reducer_override(value)

    def send(self, job: dict[str, Any]) -> None:
        known = set(cloudpickle.list_registry_pickle_by_value())
        new = [each for each in self._own if each.__name__ not in known]
        try:
            for module in new:
                cloudpickle.register_pickle_by_value(module)
            self.dump(job)
            self.dump(list(self._sent))
        finally:
            for module in new:
                cloudpickle.unregister_pickle_by_value(module)


def _is_users(module: object) -> bool:
    own = getattr(module, "__dict__", {})
    file, name = own.get("__file__"), own.get("__name__")
    is_own = name == "__main__" or (isinstance(file, str) and sources.is_editable(file))
    return is_own and sys.modules.get(name) is module  # type: ignore[arg-type]


class _Globals(dict[str, Any]):
    def __init__(self, module: str) -> None:
        self.module = module

    def __reduce__(self) -> Any:
        return _globals_of, (self.module,)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(sys.modules.setdefault(module, ModuleType(module)))


def _same(value: Any) -> Any:
    return value


def _warm_up(first: str, last: str) -> tuple[float, list[torch.Tensor]]:
    with open("job", "rb") as file:
        sys.path[:] = pickle.load(file)
        reader = pickle.Unpickler(file)
        job = reader.load()
        for each in reader.load():
            _globals_of(each.__module__).setdefault(each.__name__, each)
    torch.set_num_threads(job["threads"])
    torch.manual_seed(0)
    results: list[torch.Tensor] = []
    began = perf_counter()
    exec(first, scope := {"torch": torch, "Path": Path})
    fn = recipe_for(Subject.of(job["function"], job["keywords"]), job["settings"]).run()
    for args, kwargs, settings in job["calls"]:
        with settings.applied():
            leaves = pytree.tree_leaves(fn(*args, **kwargs))
        results += (t.detach().cpu().double().nan_to_num() for t in leaves if torch.is_tensor(t))
    seconds = perf_counter() - began
    exec(last, scope)
    return seconds, results


def _answer_parent() -> None:
    answer: object
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        answer = _warm_up(*sys.argv[1:])
    except Exception as error:
        answer = f"it raises {error_text(error, lines=1).rstrip('.')}"
    Path("answer").write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    _answer_parent()
