"""Writes tests/storage/data/version-N.inspector, for the format version of this release.

Run it once, when a format version is new. The file is what later releases must still open, so
it is never made again. The recording is real; only this machine's folders are renamed.
"""

import gzip
import linecache
import os
import sys
import tempfile
from pathlib import Path

import inspector
from inspector.storage.document import VERSION

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "tests" / "storage" / "data" / f"version-{VERSION}.inspector"

JOB = """\
import numpy as np
import pytensor
import pytensor.tensor as pt
import torch

import inspector


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(4, 4)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, tokens):
        self.steps.add_(1)
        return self.proj(tokens).relu()


class Quiet(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def gate(signal):
    if signal.sum() > 0:
        return signal.sin()
    return signal.cos()


def label(x, größe):
    return x * len(größe)


def mismatch(x):
    return x @ torch.ones(7, 7)


net = torch.compile(Net())
for batch in (2, 2, 3, 5):
    net(torch.ones(batch, 4)).sum().backward()

torch.compile(gate, backend="aot_eager")(torch.ones(3))

labelled, ones = torch.compile(label, backend="eager"), torch.ones(2)
with torch._dynamo.config.patch(recompile_limit=2):
    with Quiet():
        labelled(ones, "a")
    labelled(ones, "a")
    labelled(ones, "ä")

try:
    torch.compile(mismatch, backend="eager")(ones)
except RuntimeError:
    pass

v = pt.vector("v")
softplus = pytensor.function([v], pt.log(1 + pt.exp(v)).sum(), mode=inspector.mode())
for _ in range(2):
    softplus(np.ones(3))
"""


def main() -> None:
    if TARGET.exists():
        sys.exit(f"{TARGET.name} exists, and a fixture of a released version must not change.")
    name = "/project/job.py"
    linecache.cache[name] = (len(JOB), None, JOB.splitlines(keepends=True), name)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/cache"
        temporary, tempfile.tempdir = tempfile.gettempdir(), scratch
        with inspector.record() as recording:
            exec(compile(JOB, name, "exec"), {"__name__": "job"})
        recording.save(Path(scratch, "saved"))
        text = gzip.decompress(Path(scratch, "saved").read_bytes()).decode()
    renamed = {
        scratch: "/scratch",
        temporary: "/scratch",
        sys.prefix: "/venv",
        sys.base_prefix: "/usr",
        str(ROOT): "/project",
    }
    for folder, stand_in in renamed.items():
        text = text.replace(f"{folder}/", f"{stand_in}/")
    TARGET.write_bytes(gzip.compress(text.encode(), mtime=0))
    print(inspector.load(TARGET))


if __name__ == "__main__":
    main()
