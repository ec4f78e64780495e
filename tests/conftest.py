import atexit
import dataclasses
import gc
import gzip
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from inspector.cli.commands import SKILL
from inspector.model import Compilation
from inspector.observe import excerpts, hub

pytest_plugins = ["pytester"]
DATA = Path(__file__).parent / "storage" / "data"
# With the compilers loaded, the collector's default pace takes a fifteenth of the tests' time.
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def fresh_compilers(monkeypatch):
    """Faults in our hooks raise, and no test sees another's cache entries."""
    monkeypatch.setattr(hub, "strict", True)
    if "torch._dynamo" in sys.modules:
        dynamo = sys.modules["torch._dynamo"]
        dynamo.reset()
        # Building a stock PyTensor function turns this on for good.
        dynamo.config.capture_dynamic_output_shape_ops = False
    yield
    assert not hub.journals, "the test left a recording open"


def _plain(value):
    if isinstance(value, Compilation):
        return value.id
    if dataclasses.is_dataclass(value):
        return _fields(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return type(value), value


def _fields(record):
    return {each.name: _plain(getattr(record, each.name)) for each in dataclasses.fields(record)}


@pytest.fixture(scope="session")
def facts():
    """All that a recording holds, as values that compare by content."""

    def of(recording):
        journal = recording._journal
        return {
            "calls": _plain(list(journal.calls)),
            "runs": [(run.first, run.count) for run in journal.calls.runs],
            "compilations": [
                _fields(each)
                | _fields(each._build()[0])
                | {"sources": excerpts.of_compilation(each, journal.breaks)}
                for each in journal.compilations
            ],
            "rest": _plain([journal.breaks, journal.limits, journal.reported, journal.notes]),
            "problems": _plain([journal.skips, journal.hazards, journal.profiles, journal.watched]),
            "fixes": _plain([journal.repair, journal.began, journal.spared, journal.held]),
            "tunings": _plain([journal.tunings, journal.tuned_patch, journal.job]),
            "origin": (journal.origin, journal.passes),
            "environment": {k: v for k, v in journal.environment.items() if k != "rank"},
        }

    return of


@pytest.fixture(scope="session")
def data():
    return DATA


@pytest.fixture(scope="session")
def log_bytes():
    return gzip.decompress((DATA / "torch-2.13.log.gz").read_bytes())


@pytest.fixture
def command(tmp_path):
    """Runs `python -m inspector` in the test's folder."""

    def run(*arguments, **options):
        return subprocess.run(
            [sys.executable, "-m", "inspector", *map(str, arguments)],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
            **options,
        )

    return run


def _closed(schema):
    """The same schema, except that it rejects keys that it does not list."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict):
        return schema
    inner = {key: _closed(value) for key, value in schema.items()}
    return {"additionalProperties": False} | inner if schema.get("type") == "object" else inner


@pytest.fixture(scope="session")
def parsed():
    """Reads exactly one strict JSON document, and validates it against the shipped schema."""
    import jsonschema

    schema = json.loads((SKILL / "schema.json").read_text())
    for name, definition in schema["$defs"].items():
        if name.endswith("Result"):
            definition["properties"] |= dict.fromkeys(schema["properties"], True)
    validator = jsonschema.Draft202012Validator(schema | {"$defs": _closed(schema["$defs"])})

    def parse(text, exit_code):
        document = json.loads(text, parse_constant=pytest.fail)
        validator.validate(document)
        assert document["exit_code"] == exit_code
        assert all(shlex.split(step["command"]) == step["argv"] for step in document["next"])
        return document

    return parse


@pytest.fixture
def shell():
    import torch

    main = sys.modules["__main__"]
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.user_ns["torch"] = torch
    shell.run_line_magic("load_ext", "inspector")
    yield shell
    shell.extension_manager.unload_extension("inspector")
    InteractiveShell.clear_instance()
    # Emptying the namespace at exit makes torch print a traceback for each graph left in it.
    atexit.unregister(shell.atexit_operations)
    sys.modules["__main__"] = main
