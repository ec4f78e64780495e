"""Every release must open data/version-1.inspector whole. Change the code, never that file."""

import gzip
import json
from dataclasses import is_dataclass
from pathlib import Path
from typing import get_type_hints

import pytest

import inspector
from inspector.model import Call, Compilation, Journal, Location
from inspector.model.checks import Spread
from inspector.model.compilation import Detail
from inspector.model.profiles import Samples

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

    seen, pending = {Samples, Spread}, [Journal, Call, Detail]
    while pending:
        if (kind := pending.pop()) not in seen:
            seen.add(kind)
            pending += (each for hint in get_type_hints(kind).values() for each in records(hint))
    names = {name for kind in seen - {Samples, Spread} for name in kind.__dataclass_fields__}
    names -= {"compiling", "live", "read_held", "samples", "spreads"}
    assert not [name for name in names if f"`{name}`" not in page]


def test_its_causes_gain_their_typed_facts(recording):
    causes = {cause.kind: cause for call in recording.calls for cause in call.causes}
    assert (causes["shape"].path.name, causes["shape"].old, causes["shape"].new) == ("tokens", 2, 3)
    assert (causes["value"].old, causes["value"].new) == ("a", "ä")
    assert causes["function_mode"].path.root == "setting"
    assert [each.continues for each in recording.compilations if each.continues] == ["gate"]


@pytest.mark.parametrize(
    ("kind", "name", "before", "after", "more", "advice"),
    [
        ("shape", "argument 2", "2", "3", {"dims": [0]}, "mark_dynamic(arg2, 0)"),
        ("shape", "x", "2", "1", {"dims": [0], "detail": "zero_one"}, "mark_unbacked(x, 0)"),
        ("value", "self.n", "1", "2", {"detail": "attribute"}, "self.register_buffer('n'"),
        ("value", "n", "1", "2", {"detail": "argument"}, "Pass `n` as a 0-d tensor"),
        ("value", "n", "1", "2", {"detail": "after_break"}, "Keep `n` a tensor"),
        ("container", "cfg", "having 'a'", "not", {"detail": "attribute"}, "all its attributes"),
        ("container", "xs", "2", "3", {"aspect": "length"}, "Keep the length"),
        ("container", "m._forward_hooks", "0", "1", {"aspect": "length"}, "Register the hooks"),
        ("dtype", "a", "float32", "int64", {"guard": "___from_numpy(L['a'])"}, "astype"),
        ("inference_mode", "inference mode", "off", "on", {"detail": "setting"}, "is needed"),
    ],
)
def test_a_cause_in_words_gets_the_advice_that_it_got(
    tmp_path, kind, name, before, after, more, advice
):
    cause = {"kind": kind, "name": name, "before": before, "after": after, **more}
    document = {"format": "compile-inspector recording", "version": 1, "calls": {}}
    document |= {"locations": [], "sources": []}
    document["compilations"] = [{"id": "0/1", "function": "f", "causes": [cause]}]
    (tmp_path / "old.json").write_text(json.dumps(document))
    recording = inspector.load(tmp_path / "old.json")
    assert advice in recording.findings[0].fix
    assert recording.compilations[0].causes[0].detail == more.get("detail", "")
