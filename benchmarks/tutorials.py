"""The peak memory of each tutorial: its kernel and the compilers that it starts, together."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

RUN = "import sys, nbclient, nbformat; nbclient.execute(nbformat.read(sys.argv[1], 4), timeout=900)"


def proportional_bytes(process: psutil.Process) -> int:
    """Pages that forked workers share count once, as they do against a container's limit."""
    total = 0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += each.memory_full_info().pss
    return total


def main() -> None:
    for notebook in sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb")):
        runner = psutil.Popen(
            [sys.executable, "-c", RUN, notebook], cwd=notebook.parent, stderr=subprocess.DEVNULL
        )
        peak = 0
        while runner.poll() is None:
            peak = max(peak, proportional_bytes(runner))
            time.sleep(0.2)
        verdict = "" if runner.returncode == 0 else "  FAILED"
        print(f"{notebook.stem:22} {peak / 2**20:5.0f} MiB{verdict}", flush=True)


if __name__ == "__main__":
    main()
