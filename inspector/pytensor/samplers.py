"""Notes on the calls that PyMC's samplers make out of our sight."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from inspector.compat import pytensor as private
from inspector.observe import hub, sources
from inspector.observe.patches import Patches

_IN_OTHER_PROCESSES = (
    "PyMC ran its chains in other processes, whose calls and compiles are not recorded. What is "
    "shown was built or called in this one. To record the chains, sample with `cores=1`."
)


def install(patches: Patches) -> None:
    with hub.contained("Noting the processes of PyMC's samplers"):
        patches.replace(private.start_process, _noting_processes)
        if private.external_sampler.exists():
            patches.replace(private.external_sampler, _noting_sampler)


def _noting_processes(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def start(process: Any) -> Any:
        files = (frame.f_code.co_filename for frame in sources.frames(sys._getframe()))
        if hub.listening() and any(sources.in_package(file, "pymc") for file in files):
            hub.note(_IN_OTHER_PROCESSES)
        return original(process)

    return start


def _noting_sampler(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def sample(sampler: str, *args: Any, **kwargs: Any) -> Any:
        if hub.listening():
            hub.note(
                f"The sampler `{sampler}` compiles and calls the model from its own code, which "
                'is not recorded. To record those calls, sample with `nuts_sampler="pymc"` and '
                "`cores=1`."
            )
        return original(sampler, *args, **kwargs)

    return sample
