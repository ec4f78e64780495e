"""Time and memory to read TORCH_TRACE logs of 10 to 100 MB, beside tlparse on the same logs.

The logs are real ones, repeated under new frame ids. `transformer` is mostly guards and graphs,
which we keep and compare; `small functions` is mostly records that we pass over.
"""

import gzip
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES_MB = (10, 30, 100)
SMALL = Path(__file__).parent.parent / "tests" / "storage" / "data" / "torch-2.13.log.gz"

TRANSFORMER = """
import torch
layers = [torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(4)]
model = torch.compile(torch.nn.Sequential(*layers), backend="aot_eager", dynamic=False)
for length in (8, 9, 10):
    model(torch.ones(2, length, 32)).sum().backward()
"""

# Prints the number of compilations, then the peak memory after the imports and at the end.
READER = """
import resource, sys
import inspector.recording, inspector.storage.files, inspector.torch_trace.log.reader
def peak():
    unit = 1 if sys.platform == "darwin" else 1024
    if sys.platform == "linux":  # There, getrusage inherits the parent's peak.
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * unit
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
before = peak()
recording = inspector.load(sys.argv[1])
recording.findings
print(len(recording.compilations), before, peak())
"""


def transformer_log(scratch: Path) -> bytes:
    folder = scratch / "trace"
    environment = {**os.environ, "TORCH_TRACE": str(folder)}
    subprocess.run([sys.executable, "-c", TRANSFORMER], env=environment, check=True)
    return next(folder.iterdir()).read_bytes()


def repeat(seed: bytes, size: int, path: Path) -> None:
    frame = re.compile(rb'("frame_id": |\n\t"?(?=\d+/\d+: ))(\d+)')
    with path.open("wb") as log:
        for copy in range(max(1, round(size / len(seed)))):
            log.write(frame.sub(lambda m, n=100 * copy: b"%s%d" % (m[1], int(m[2]) + n), seed))


def best_of_two(command: list[str]) -> tuple[float, str]:
    runs = []
    for _ in range(2):
        began = time.perf_counter()
        done = subprocess.run(command, check=True, capture_output=True, text=True)
        runs.append((time.perf_counter() - began, done.stdout))
    return min(runs)


def main() -> None:
    tlparse = shutil.which("tlparse", path=f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}")
    tlparse = tlparse or shutil.which("tlparse")
    print("Time and peak memory are of the whole process; growth leaves out Python and imports.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        seeds = {
            "transformer": transformer_log(scratch),
            "small functions": gzip.decompress(SMALL.read_bytes()),
        }
        for title, seed in seeds.items():
            print(f"\n{title}")
            print("    MB  compiles  seconds  ms/MB  peak/size  growth/size  tlparse s  vs tlparse")
            for megabytes in SIZES_MB:
                log = scratch / "big.log"
                repeat(seed, megabytes * 10**6, log)
                size = log.stat().st_size
                seconds, output = best_of_two([sys.executable, "-c", READER, str(log)])
                compiles, before, peak = map(int, output.split())
                row = (
                    f"{size / 1e6:6.0f}  {compiles:8}  {seconds:7.2f}  {seconds * 1e9 / size:5.1f}"
                    f"  {peak / size:9.2f}  {(peak - before) / size:11.2f}"
                )
                if tlparse:
                    options = ["--no-browser", "--overwrite", "-o", str(scratch / "report")]
                    theirs, _ = best_of_two([tlparse, str(log), *options])
                    row += f"  {theirs:9.2f}  {seconds / theirs:9.2f}x"
                print(row)
    if not tlparse:
        print("\ntlparse is not installed: pip install tlparse")


if __name__ == "__main__":
    main()
