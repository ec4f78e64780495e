import dataclasses
import enum
import gzip
import json
import os
import pickle
import random
import types
import typing
from collections.abc import Mapping

import pytest

import inspector
from inspector import InspectorError, Recording
from inspector.model import (
    Break,
    Call,
    Compilation,
    Finding,
    Hazard,
    Job,
    Journal,
    Limit,
    Outcome,
    Profile,
    Repair,
    Skip,
    Tuning,
    Watched,
)
from inspector.model.cache_keys import HeldCache
from inspector.model.compilation import Detail
from inspector.model.problems import SparedRecompile
from inspector.observe import limits

pytestmark = pytest.mark.portable

WORDS = [
    "",
    "x",
    "größe",
    "模型",
    "a b",
    '"\\',
    "[{" * 80,
    "\n\t\r",
    "\0",
    "\udc80",
    "🙂",
    "</script>",
]


def invent(rng, hint, pool, depth=0):
    """A random value of a type, so that fields added to the model are covered unasked."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)

    def inner(kind):
        return invent(rng, kind, pool, depth + 1)

    count = rng.randrange(3) if depth < 6 else 0
    if hint is typing.Any:
        return rng.choice([None, 1.5, "x", [1, ["y"]], {"line": 3}])
    if hint is str:
        return rng.choice(WORDS)
    if hint is bool:
        return rng.random() < 0.5
    if hint is int:
        return rng.choice([0, 1, 7, 2**40])
    if hint is float:
        return rng.choice([0.0, 1e-9, rng.random() * 100])
    if hint is Compilation:
        return rng.choice(pool)
    if origin in (types.UnionType, typing.Union):
        present = [each for each in arguments if each is not types.NoneType]
        return inner(rng.choice(present)) if count or len(present) == len(arguments) else None
    if origin in (dict, Mapping):
        return {inner(str): inner(arguments[1]) for _ in range(count)}
    if origin is tuple and arguments[-1] is not ...:
        return tuple(map(inner, arguments))
    if origin in (list, tuple):
        return origin(inner(arguments[0]) for _ in range(count))
    if issubclass(hint, enum.Enum):
        return rng.choice(list(hint))
    return invent_record(rng, hint, pool, depth)


def invent_record(rng, kind, pool, depth=0):
    hints = typing.get_type_hints(kind)
    names = [each.name for each in dataclasses.fields(kind) if not each.metadata.get("is_data")]
    values = {name: invent(rng, hints[name], pool, depth + 1) for name in names}
    if kind is Tuning:
        values["chosen"] = max(len(values["trials"]) - 1, 0)
    return kind(**values)


def invent_recording(rng):
    journal = Journal(origin=rng.choice(["live", "peek", "log"]))
    journal.repair, journal.began = invent_record(rng, Repair, []), rng.random()
    for number in range(rng.randint(1, 4)):
        compilation = invent_record(rng, Compilation, [])
        compilation.id, compilation.dropped = f"{number}/0", False
        made = invent_record(rng, Detail, [])

        def fill(detail, made=made):
            for each in dataclasses.fields(made):
                setattr(detail, each.name, getattr(made, each.name))

        compilation._add_step(fill)
        if rng.random() < 0.2:
            compilation._without_detail()
        journal.compilations.append(compilation)
    calls = [invent(rng, Call, journal.compilations) for _ in range(4)]
    for _ in range(rng.randrange(40)):
        journal.calls.add(dataclasses.replace(rng.choice(calls), seconds=rng.random()))
    journal.breaks = invent(rng, list[Break], [])
    journal.limits = invent(rng, list[Limit], [])
    journal.skips = invent(rng, list[Skip], [])
    journal.hazards = invent(rng, list[Hazard], [])
    journal.spared = invent(rng, list[SparedRecompile], [])
    journal.watched = invent(rng, list[Watched], [])
    journal.job, journal.tuned_patch = invent(rng, Job | None, []), invent(rng, str, [])
    journal.tunings = invent(rng, list[Tuning], [])
    journal.profiles = invent(rng, list[Profile], [])
    journal.reported = invent(rng, list[Finding], [])
    journal.notes = invent(rng, list[str], [])
    journal.environment = invent(rng, dict[str, str], [])
    journal.passes = invent(rng, bool, [])
    journal.held = invent(rng, list[HeldCache], [])
    return Recording(journal)


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "run.inspector"
    invent_recording(random.Random(3)).save(path)
    return path


def rewrite(path, change):
    document = json.loads(gzip.decompress(path.read_bytes()))
    change(document)
    path.write_bytes(gzip.compress(json.dumps(document).encode()))


def refusal(path):
    with pytest.raises(InspectorError) as caught:
        inspector.load(path)
    message = str(caught.value)
    assert path.name in message and "\n" not in message
    return message


@pytest.mark.slow
def test_random_recordings_round_trip(tmp_path, facts):
    path = tmp_path / "größe und 模型.inspector"
    for seed in range(60):
        recording = invent_recording(random.Random(seed))
        recording.save(path)
        first = path.read_bytes()
        loaded = inspector.load(path)
        assert facts(loaded) == facts(recording), seed
        loaded.save(path)
        assert path.read_bytes() == first, seed


def test_every_field_of_every_record_is_in_the_round_trip():
    """`invent` and `facts` go by type hints, and so see new fields, except those of a journal."""
    assert {each.name for each in dataclasses.fields(Journal)} == {
        *("calls", "compilations", "breaks", "limits", "reported", "notes"),
        *("skips", "hazards", "profiles", "origin", "environment", "repair", "began", "watched"),
        *("job", "tunings", "tuned_patch", "spared", "held", "passes"),
        # These are about the recording itself, and not the program.
        *("compiling", "live", "raised", "samples", "read_held"),
    }


def test_calls_point_at_the_recordings_own_compilations(saved):
    recording = inspector.load(saved)
    called = [each for call in recording.calls for each in call.compilations]
    assert called and all(each in recording.compilations for each in called)


def test_an_empty_recording_round_trips(tmp_path, facts):
    Recording(Journal()).save(tmp_path / "none")
    assert facts(inspector.load(tmp_path / "none")) == facts(Recording(Journal()))


@pytest.mark.slow
def test_repeated_calls_cost_a_few_bytes_each(tmp_path):
    journal, rng = Journal(), random.Random(0)
    run = journal.calls.add(Call("step", Outcome.HIT))
    for _ in range(99_999):
        journal.calls.repeat(run, rng.randrange(20_000, 90_000))
    Recording(journal).save(tmp_path / "long")
    assert (tmp_path / "long").stat().st_size < 300_000
    (loaded,) = inspector.load(tmp_path / "long")._journal.calls.runs
    assert loaded.count == 100_000


def test_fields_and_kinds_of_a_later_release_are_passed_over(saved, facts):
    before = facts(inspector.load(saved))

    def add_fields(document):
        document["future"] = {"a": [1]}
        for each in (*document["compilations"], *document["locations"], *document["calls"]["runs"]):
            each["future"] = 1

    rewrite(saved, add_fields)
    assert facts(inspector.load(saved)) == before
    rewrite(saved, lambda document: document.update(breaks=[{"kind": "future", "reason": "r"}]))
    assert inspector.load(saved).breaks[0].kind == "other"


def test_it_opens_unpacked_and_reformatted(saved, facts):
    before = facts(inspector.load(saved))
    document = json.loads(gzip.decompress(saved.read_bytes()))
    saved.write_text(json.dumps(document, indent=2, sort_keys=True), encoding="utf-8-sig")
    assert facts(inspector.load(saved))["calls"] == before["calls"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (gzip.compress(b""), "empty"),
        (b"hello\n", "neither a recording nor"),
        (b'{"cells": []}', "neither a recording nor"),
        (pickle.dumps({"format": 1}), "neither a recording nor"),
        (b"PK\x03\x04rest", "zip archive"),
        (b"\x1f\x8bnot gzip at all", "damaged"),
        (b"V0101 10:00:00.0 1 torch/_dynamo/guards.py:1] [0/1] Recompiling", "set TORCH_TRACE"),
        (b'{"format": "compile-inspector recording", "version": 2}', "version 2 is newer"),
        (b'{"format": "compile-inspector recording", "version": 1}', "sources is missing"),
        (b'{"format": "compile-inspector recording", "x": ' + b"[" * 10**6, "nested deeper"),
    ],
    ids=range(11),
)
def test_a_bad_file_gets_one_line_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.bin").write_bytes(content)
    assert cause in refusal(tmp_path / "bad.bin")


def test_a_cut_file_says_so_wherever_it_is_cut(saved):
    whole = saved.read_bytes()
    for data in (whole, gzip.decompress(whole)):
        for end in [*range(2, 120, 3), len(data) // 2, len(data) - 1]:
            saved.write_bytes(data[:end])
            assert "cut off" in refusal(saved), end


def test_a_wrong_type_is_named_by_its_place(saved):
    rewrite(saved, lambda document: document["compilations"][0].update(seconds="long"))
    assert "compilations[0].seconds is not a number" in refusal(saved)


def test_missing_paths_and_non_paths(tmp_path):
    assert "no such file" in refusal(tmp_path / "absent")
    assert "holds no recording" in refusal(tmp_path)
    with pytest.raises(InspectorError, match="expected a path"):
        inspector.load(3)


@pytest.mark.parametrize(("depth", "opens"), [(limits.NESTING - 1, True), (limits.NESTING, False)])
def test_the_nesting_limit_is_exact(saved, depth, opens):
    rewrite(
        saved, lambda document: document.update(x=json.loads("[0," * depth + "0" + "]" * depth))
    )
    assert inspector.load(saved).compilations if opens else "nested deeper" in refusal(saved)


def test_a_file_that_unpacks_without_end_is_refused(tmp_path):
    start = gzip.compress(b'{"format":"compile-inspector recording",')
    (tmp_path / "huge").write_bytes(start + gzip.compress(b" " * 2**24) * 500)
    assert "times its compressed size" in refusal(tmp_path / "huge")


def test_the_size_limit_holds_for_loading_and_saving(saved, monkeypatch):
    recording = inspector.load(saved)
    monkeypatch.setattr(limits, "RECORDING_BYTES", 100)
    assert "limit of 100 bytes" in refusal(saved)
    with pytest.raises(InspectorError, match="limit of 100 bytes"):
        recording.save(saved)


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file_whole(saved, monkeypatch, step, fault):
    earlier = saved.read_bytes()

    def fail(*_):
        raise fault

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(InspectorError if isinstance(fault, OSError) else KeyboardInterrupt):
        Recording(Journal()).save(saved)
    assert saved.read_bytes() == earlier
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_links_and_permissions_and_replaces_only_files(saved, tmp_path):
    saved.chmod(0o600)
    (tmp_path / "link").symlink_to(saved)
    Recording(Journal()).save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and not inspector.load(saved).compilations
    assert saved.stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("pipe", "regular file"), (".", "a folder"), ("a/b", "does not exist")]:
        with pytest.raises(InspectorError, match=cause):
            Recording(Journal()).save(tmp_path / name)
