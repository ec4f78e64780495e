"""Whatever a file holds, opening and reporting it gives a result or our own error."""

import gzip
import json
import os
import random
import re

import pytest

import inspector
from inspector.storage.summary import summary

pytestmark = [pytest.mark.portable, pytest.mark.slow]

ROUNDS = int(os.environ.get("INSPECTOR_FUZZ_ROUNDS", "80"))
ODD = [
    None,
    True,
    -1,
    0,
    3,
    10**30,
    1e308,
    float("nan"),
    "",
    "x",
    "\udc80",
    "9" * 5000,
    [],
    {},
    [[]],
]


def damage_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 3, 40])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        size = rng.choice([1, 1, 8, 300])
        pieces = [b"", rng.randbytes(size), data[other : other + size], b"\n", b"\t", b"9" * 30]
        data[at : at + rng.choice([0, size])] = rng.choice(pieces)
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data)


def damage_value(rng, value):
    """Changes one place. A value of the same type gets past the type checks, so goes deeper."""
    if isinstance(value, dict | list) and value and rng.random() < 0.93:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.05:
            del value[key]
        else:
            value[key] = damage_value(rng, value[key])
        return value
    alike = [each for each in ODD if type(each) is type(value)]
    return json.loads(json.dumps(rng.choice(alike if alike and rng.random() < 0.7 else ODD)))


def opens(path, draw):
    try:
        recording = inspector.load(path)
    except inspector.InspectorError as error:
        assert path.name in str(error) and "\n" not in str(error)
        return False
    assert str(recording)
    json.dumps(summary(recording._journal), allow_nan=False)
    recording.save(path.with_suffix(".again"))
    assert len(inspector.load(path.with_suffix(".again")).calls) == len(recording.calls)
    if draw:
        recording.to_html(path.with_suffix(".html"))
    return True


def test_damaged_recordings(tmp_path, data):
    packed = (data / "version-1.inspector").read_bytes()
    text, path = gzip.decompress(packed), tmp_path / "fuzzed"
    opened = 0
    for seed in range(ROUNDS * 2):
        rng = random.Random(seed)
        if seed % 4 == 0:
            path.write_bytes(damage_bytes(rng, rng.choice([packed, text])))
        else:
            document = json.loads(text)
            for _ in range(rng.randint(1, 3)):
                document = damage_value(rng, document)
            path.write_text(json.dumps(document))
        opened += opens(path, draw=seed % 60 == 1)
    assert ROUNDS / 10 < opened < ROUNDS * 2


def test_damaged_logs(tmp_path, log_bytes):
    # Without the records that the reader passes over, nearly all damage lands on what it reads.
    unread = re.compile(rb'\] \{"(chromium|describe_stor)|"name": "(fx_graph_|aotauto|torch\._f)')
    records = [r for r in re.split(rb"\n(?!\t)", log_bytes) if r and not unread.search(r[:200])]
    records = [re.sub(rb'"(inductor|functorch)_config": ".*?[^\\]", ', b"", r) for r in records]
    path = tmp_path / "fuzzed"
    opened = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        changed = list(records)
        for _ in range(rng.choice([1, 10, 40])):
            at, way = rng.randrange(len(changed)), rng.randrange(4)
            record = rng.choice(records) if way == 0 else records[at]
            if way == 1:
                record = damage_bytes(rng, record)
            elif way == 2:
                header, newline, payload = record.partition(b"\n")
                start, _, metadata = header.partition(b"] ")
                metadata = json.dumps(damage_value(rng, json.loads(metadata))).encode()
                record = start + b"] " + metadata + newline + payload
            changed[at] = b"" if way == 3 else record
        log = b"\n".join(changed)
        path.write_bytes(damage_bytes(rng, gzip.compress(log, 1)) if seed % 10 == 0 else log)
        opened += opens(path, draw=seed % 60 == 1)
    assert opened > ROUNDS / 2
