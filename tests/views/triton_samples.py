"""Recordings of kernels that the real Triton built for sm_90, with a stand-in for the driver."""

import json
import lzma
from functools import cache
from pathlib import Path

import inspector

DATA = Path(__file__).parents[1] / "torch_trace" / "data"
RELEASES = ("2.11", "2.16")


@cache
def cases(file):
    """By name, as scripts/make_triton_fixture.py wrote them."""
    return json.loads(lzma.decompress(file.read_bytes()))


def fixture_file(release=RELEASES[-1]):
    return DATA / f"triton-{release}.json.xz"


def write(name, folder, file=None):
    path = folder / f"{name}.inspector"
    path.write_text(json.dumps(cases(file or fixture_file())[name]["recording"]))
    return path


def load(name, folder, file=None):
    return inspector.load(write(name, folder, file))


def kernels(rec):
    """The launches of Triton kernels, forward and then backward."""
    stages = rec.compilations[0].stages.values()
    return [node for stage in stages for node in stage.nodes if node.kernel and node.kernel.builds]
