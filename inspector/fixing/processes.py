"""Runs a child to its end, or ends it together with all that it started."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

#: A child that uses no processor for this long is waiting for something that will not come.
IDLE_SECONDS = 60.0
_POLL_SECONDS = 0.25


def supervise(
    command: list[str], progress: Callable[[], int], patience: float, **options: Any
) -> tuple[int | None, str]:
    """The exit code, or else None and why it was ended. `progress` must grow within `patience`."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    family: set[psutil.Process] = set()
    done, used = 0, 0.0
    advanced = worked = time.monotonic()
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return child.wait(_POLL_SECONDS), ""
            now, total = time.monotonic(), _processor_seconds(child.pid, family)
            if (count := progress()) != done:
                done, advanced, worked = count, now, now
            if abs(total - used) > 0.5:
                used, worked = total, now
            if now - worked > min(IDLE_SECONDS, patience):
                return None, f"it did no work for {min(IDLE_SECONDS, patience):.0f} s"
            if now - advanced > patience:
                return None, f"it made no compiled call for {patience:.0f} s"
    finally:
        if hasattr(os, "killpg"):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        child.kill()
        child.wait()


def _processor_seconds(pid: int, family: set[psutil.Process]) -> float:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        family.update([root, *root.children(recursive=True)])
    total = 0.0
    for member in list(family):
        try:
            total += sum(member.cpu_times()[:4])
        except psutil.Error:
            family.remove(member)
    return total
