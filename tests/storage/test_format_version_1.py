"""Every release must open data/version-1.inspector whole. Change the code, never that file."""

import gzip
import json
from dataclasses import is_dataclass
from pathlib import Path

import pytest

import inspector
from inspector.model import Call, Compilation, Journal, Location
from inspector.model.compilation import Detail
from inspector.storage.codec import fields_of

pytestmark = pytest.mark.portable


@pytest.fixture(scope="module")
def recording(data):
    return inspector.load(data / "version-1.inspector")


def test_nothing_in_the_file_is_lost(data, recording):
    """Readers pass over unknown fields, so a field that was renamed would vanish silently."""
    document = json.loads(gzip.decompress((data / "version-1.inspector").read_bytes()))
    assert (document.pop("format"), document.pop("version")) == ("compile-inspector recording", 1)
    locations, sources, calls = (document.pop(name) for name in ("locations", "sources", "calls"))

    def check(stored, loaded, name=""):
        if isinstance(loaded, Location):
            stored = locations[stored]
        if name == "sources":
            assert {file: sources[index] for file, index in stored.items()} == loaded
        elif isinstance(loaded, Compilation) and isinstance(stored, int):
            assert loaded is recording.compilations[stored]
        elif isinstance(stored, dict):
            for key, value in stored.items():
                check(value, getattr(loaded, key) if is_dataclass(loaded) else loaded[key], key)
        elif isinstance(stored, list):
            for pair in zip(stored, loaded, strict=True):
                check(*pair)
        else:
            assert stored == loaded, name

    check(document, recording._journal)
    for index, spent, call in zip(
        calls["order"], calls["nanoseconds"], recording.calls, strict=True
    ):
        check(calls["runs"][index] | {"seconds": spent / 1e9}, call)


def test_it_still_means_the_same(recording):
    outcomes = [call.outcome for call in recording.calls]
    assert outcomes[:4] == ["compile", "hit", "recompile", "hit"]
    assert {"eager", "error"} < set(outcomes)
    (cause,) = recording.calls[2].causes
    assert (cause.kind, cause.name, cause.before, cause.after) == ("shape", "tokens", "2", "3")
    assert [site.location.code for site in recording.breaks] == ["if signal.sum() > 0:"]
    assert "self.steps" in [mutation.target for mutation in recording.mutations]
    assert "Quiet" in [dispatch.handler for dispatch in recording.dispatches]
    assert {"recompile_limit", "graph_break"} < {finding.kind for finding in recording.findings}

    net, softplus = recording.compilations[0], recording.compilations[-1]
    assert {"aten", "backward", "kernels"} < net.related("dynamo", "relu").keys()
    assert "class Net(torch.nn.Module):\n" in net.sources["/project/job.py"]
    assert "Exp" in [node.op for node in softplus.stages["pytensor"].nodes]
    assert softplus.rewrites and softplus.stages["kernels"].nodes


def test_the_docs_name_every_saved_field():
    page = (Path(__file__).parents[2] / "docs" / "file-format.md").read_text(encoding="utf-8")

    def records(hint):
        for inner in getattr(hint, "__args__", ()):
            yield from records(inner)
        if is_dataclass(hint):
            yield hint

    seen, pending = set(), [Journal, Call, Detail]
    while pending:
        if (kind := pending.pop()) not in seen:
            seen.add(kind)
            pending += (each for field in fields_of(kind) for each in records(field.hint))
    names = {field.name for kind in seen for field in fields_of(kind)} - {"compiling", "live"}
    assert not [name for name in names if f"`{name}`" not in page]
