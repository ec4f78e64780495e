"""What Triton's builds cost a recording of a 12-layer model's training step.

    python -m benchmarks.triton_builds

It needs a CUDA build of torch, and simulates the driver as scripts/simulated_cuda.py describes.
"""

import gzip
import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import inspector
from inspector.dynamo.triton_builds import TritonBuilds
from inspector.views.requests import RequestHandler
from scripts.simulated_cuda import simulated_cuda


def record(passes: bool) -> tuple[inspector.Recording, float]:
    """The recording, and the seconds that reading the kernels took."""
    spent, read = [], TritonBuilds.read

    def timed(self):
        start = time.perf_counter()
        read(self)
        spent.append(time.perf_counter() - start)

    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, 0.0, "gelu", batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    torch._dynamo.reset()
    with mock.patch.object(TritonBuilds, "read", timed), inspector.record(passes=passes) as rec:
        torch.compile(model)(torch.ones(2, 16, 64)).sum().backward()
    return rec, sum(spent)


def main() -> None:
    with simulated_cuda(), tempfile.TemporaryDirectory() as folder:
        for passes in (True, False):
            rec, seconds = record(passes)
            rec.save(file := Path(folder, str(passes)))
            codes = json.loads(gzip.decompress(file.read_bytes()))["codes"]
            packed = len(gzip.compress(json.dumps(codes, separators=(",", ":")).encode()))
            handler, name = RequestHandler(rec._journal), rec.compilations[0].id
            start = time.perf_counter()
            launches = handler.answer(["panel", name, "triton"])
            for level in handler.answer(["triton", name, "launch", 0])["levels"]:
                handler.answer(["triton", name, "origins", level["code"]])
                handler.answer(["triton", name, "text", level["code"], 0])
            print(
                f"passes={passes}: {len(launches)} launches, read in {1e3 * seconds:.0f} ms; "
                f"file {file.stat().st_size / 1e3:.0f} kB, of which code {packed / 1e3:.0f} kB; "
                f"the tab answers in {1e3 * (time.perf_counter() - start):.0f} ms"
            )


if __name__ == "__main__":
    main()
