"""What people share holds no long value, no environment variable's value and no array's data."""

import base64
import contextlib
import gzip
import json
import os
import re
import runpy
import subprocess
import sys
import warnings
from argparse import Namespace
from functools import partial
from unittest import mock

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch

import inspector
from inspector.cli import main

X = torch.ones(3)
PROMPT = ""


@pytest.fixture
def shared(tmp_path, capsys):
    """All the text of a recording's saved file, HTML file, trace, repros and reports."""

    def text(rec):
        rec.save(tmp_path / "saved")
        capsys.readouterr()
        main(["show", str(tmp_path / "saved"), "--json", "--html", str(tmp_path / "page.html")])
        page = (tmp_path / "page.html").read_text()
        packed = [base64.b64decode(each) for each in re.findall(r">(H4sI[^<]+)<", page)]
        assert packed
        unpacked = map(gzip.decompress, [(tmp_path / "saved").read_bytes(), *packed])
        rec.to_trace(tmp_path / "trace.json")
        texts = [str(rec), capsys.readouterr().out, page, (tmp_path / "trace.json").read_text()]
        for compilation in rec.compilations:
            with contextlib.suppress(inspector.InspectorError):
                texts.append(compilation.repro())
        return "".join([*texts, *map(bytes.decode, unpacked)])

    return text


def long_text(seed):
    """320 characters, of which the source of this file holds none."""
    return " ".join(f"w{seed}x{number:03}y" for number in range(40))


def leaks(text, seed):
    """Whether more of `long_text` is there than one short repr holds."""
    return len(set(re.findall(rf"w{seed}x(\d+)y", text, re.IGNORECASE))) > 16


@torch.library.custom_op("private_data::tagged", mutates_args=[])
def tagged(x: torch.Tensor, tag: str) -> torch.Tensor:
    return x + len(tag)


tagged.register_fake(lambda x, tag: torch.empty_like(x))


def in_a_global(value):
    globals()["PROMPT"] = value
    return ()


USES = {
    "argument": (lambda x, v: x + len(v), lambda v: (v,)),
    "quotes": (lambda x, v: x + len(v), lambda v: (v.replace(" ", "'"),)),
    "both quotes": (lambda x, v: x + len(v), lambda v: (v.replace(" ", "'\"\n  # "),)),
    "bytes": (lambda x, v: x + len(v), lambda v: (v.encode(),)),
    "global": (lambda x: x + len(PROMPT), in_a_global),
    "set": (lambda x, v: x + len(v), lambda v: (frozenset(v.split()),)),
    "key": (lambda x, v: x + sum(v.values()), lambda v: ({v: X + 1},)),
    "written under a key": (lambda x, v: next(iter(v.values())).add_(x), lambda v: ({v: X + 1},)),
    "member": (lambda x, v, d: x + (v in d), lambda v: (v, {"a": 1})),
    "operand": (lambda x, v: tagged(x, v), lambda v: (v,)),
    "break": (lambda x, v: (x + 1, print(v, end="")), lambda v: (v,)),
}


@pytest.mark.parametrize("use", USES)
def test_a_long_value_is_cut_everywhere(use, shared):
    fn, arguments = USES[use]
    compiled = torch.compile(fn, backend="inductor" if use == "operand" else "aot_eager")
    with inspector.record() as rec:
        for seed in (1, 2):
            compiled(X, *arguments(long_text(seed)))
        with torch.compiler.set_stance("fail_on_recompile"), contextlib.suppress(RuntimeError):
            compiled(X, *arguments(long_text(3)))
    text = shared(rec)
    assert [leaks(text, seed) for seed in (1, 2, 3)] == [False] * 3
    assert rec.calls[1].causes or use == "break"
    stages = [stage for each in rec.compilations for stage in each.stages.values()]
    assert all(stage.nodes or stage.name == "bytecode" for stage in stages)


def test_long_values_that_start_alike_still_have_different_guards():
    compiled = torch.compile(lambda x, v: x + len(v), backend="eager")
    with inspector.record() as rec:
        for ending in "ab":
            compiled(X, long_text(1) + ending)
    first, second = ([g.text for g in each.guards if g.name == "v"] for each in rec.compilations)
    assert first != second


def test_jit_cuts_long_values_too(shared):
    with inspector.record() as rec:
        inspector.jit(lambda x, v: tagged(x, v), backend="aot_eager")(X, long_text(1))
    assert not leaks(shared(rec), 1)


@pytest.mark.parametrize(
    ("fn", "length"),
    [
        (lambda x: x + len(os.environ["PRIVATE_TOKEN"]), 3),
        (lambda x: x + len(os.environ.get("PRIVATE_TOKEN", "")), 60),
        (lambda x: x + len(PROMPT), 3),
    ],
)
def test_an_environment_variables_value_is_never_kept(fn, length, shared, monkeypatch):
    compiled, values = torch.compile(fn, backend="eager"), []
    with inspector.record() as rec:
        for stance in ("default", "default", "fail_on_recompile"):
            values.append(f"q{len(values)}z")
            monkeypatch.setenv(f"COPY_{len(values)}", values[-1] * length)
            monkeypatch.setenv("PRIVATE_TOKEN", values[-1] * length)
            in_a_global(os.environ["PRIVATE_TOKEN"])
            with torch.compiler.set_stance(stance), contextlib.suppress(RuntimeError):
                compiled(X)
    text = shared(rec)
    assert not [value for value in values if value * 2 in text]
    (cause,) = rec.calls[1].causes
    assert cause.before != cause.after and cause.name in ("os.environ['PRIVATE_TOKEN']", "PROMPT")


def refuse(x, v):
    raise ValueError(f"bad token {v}")


def warn(x, v):
    warnings.warn("signed in with " + v, stacklevel=1)
    return x + 1


def named_layer(v):
    return (torch.nn.ModuleDict({v.replace(".", ""): torch.nn.Linear(3, 3)}),)


SECRET_USES = USES | {
    "key of a number": (lambda x, v: x * sum(v.values()), lambda v: ({"k": 1, v: len(v)},)),
    "number under one key": (lambda x, v: x * sum(v.values()), lambda v: ({v[:-1]: int(v[-1])},)),
    "attribute": (lambda x, v: x + sum(vars(v).values()), lambda v: (Namespace(**{v: X + 1}),)),
    "layer": (lambda x, v: next(iter(v.values()))(x), named_layer),
    "in a tuple": (lambda x, v: x + len(v[0]), lambda v: ((v, 1),)),
    "returned": (lambda x, v: (x + 1, {v: v + "!"}), lambda v: (v,)),
    "raised": (refuse, lambda v: (v,)),
    "missing key": (lambda x, v: x + {"a": 1}[v], lambda v: (v,)),
    "failed operation": (lambda x, v: torch.nn.functional.gelu(x, approximate=v), lambda v: (v,)),
    "warned": (warn, lambda v: (v,)),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:signed in")
@pytest.mark.parametrize("compiler", ["compile", "jit"])
@pytest.mark.parametrize("use", SECRET_USES)
def test_a_secret_is_hidden_inside_any_text_even_once_its_variable_is_gone(use, compiler, shared):
    fn, arguments = SECRET_USES[use]
    core = "Zq" + str(7**20)
    for index, around in enumerate(["{}{}", "Bearer {}{}", "x" * 40 + "{}" + "y" * 80 + "{}"]):
        torch.compiler.reset()
        compiled = torch.compile(fn, backend="aot_eager", fullgraph=index == 1)
        if compiler == "jit":
            compiled = inspector.jit(fn, backend="aot_eager")
        secret = f"sk-{core}/+'x"[: 22 + 2 * index]
        with inspector.record() as rec, mock.patch.dict(os.environ, SERVICE=secret):
            for number in (2, 3):
                with contextlib.suppress(Exception):
                    compiled(X, *arguments(around.format(secret, number)))
        text = shared(rec).lower()
        assert rec.calls or compiler == "jit"
        assert not [text[at.start() - 99 : at.end() + 40] for at in re.finditer(core[2:10], text)]


def test_words_and_paths_that_the_environment_holds_stay_in_messages(tmp_path, monkeypatch):
    monkeypatch.setenv("BACKEND", "inductor")
    monkeypatch.setenv("DATA", str(tmp_path))
    monkeypatch.setenv("DB_PASSWORD", "swordfish")
    with inspector.record() as rec, pytest.raises(ValueError):
        torch.compile(refuse, backend="eager")(X, f"inductor {tmp_path}/a swordfish")
    assert re.search(rf"inductor {tmp_path}/a <hidden value \d+>", rec.calls[0].error)


PROGRAM = """import torch
TOKEN = "{}1"

def login():
    return "{}2"

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.key = "{}3"

    def forward(self, x):
        # A remark.

        return helper(x) + 1

def helper(x):
    print(end="")
    return x.sin()

def main(compile):
    password = "{}4"
    for fn in (Net(), lambda x: x * 2):
        compile(fn)(torch.ones(2))
"""


@pytest.mark.parametrize("compiler", [torch.compile, inspector.jit])
def test_only_the_functions_that_were_compiled_are_kept_of_a_file(compiler, tmp_path, shared):
    token = "t" + str(3**30)
    (tmp_path / "job.py").write_text(PROGRAM.replace("{}", token))
    main = runpy.run_path(str(tmp_path / "job.py"))["main"]
    with inspector.record() as rec:
        main(partial(compiler, backend="aot_eager"))
    assert token not in shared(rec)
    loaded = inspector.load(tmp_path / "saved")
    files = [each.sources.get(str(tmp_path / "job.py"), []) for each in loaded.compilations]
    kept = {(number, line) for lines in files for number, line in enumerate(lines, 1) if line}
    whole = PROGRAM.splitlines(keepends=True)
    assert kept == {(n, whole[n - 1]) for n in (7, *range(12, 16), 17, 18, 19, 23)}
    loaded.save(tmp_path / "again")
    assert (
        inspector.load(tmp_path / "again").compilations[0].sources == loaded.compilations[0].sources
    )


@pytest.mark.slow
def test_a_log_gives_up_neither(tmp_path, shared):
    program = (
        "import json, os, sys, torch\n"
        "f = torch.compile(lambda x, v: x + len(v) + len(os.environ['PIN']), backend='eager')\n"
        "for pin, text in json.loads(sys.argv[1]):\n"
        "    os.environ['PIN'] = pin\n"
        "    f(torch.ones(2), text)\n"
    )
    calls = [(f"q{n}zq{n}z", long_text(0) + str(n)) for n in (1, 2)]
    environment = {**os.environ, "TORCH_TRACE": str(tmp_path / "logs")}
    subprocess.run([sys.executable, "-c", program, json.dumps(calls)], env=environment, check=True)
    rec = inspector.load(tmp_path / "logs")
    text = shared(rec)
    assert not leaks(text, 0) and not [pin for pin, _ in calls if pin in text]
    assert {cause.name for cause in rec.calls[1].causes} == {"v", "os.environ['PIN']"}
    assert all(cause.before != cause.after for cause in rec.calls[1].causes)


MODES = {
    "ours": lambda: inspector.mode(backend="aot_eager", fallback=True),
    "stock": lambda: "PYTORCH",
    "jax": lambda: inspector.mode("jax"),
    "stock jax": lambda: "JAX",
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The given NumPy array")
@pytest.mark.parametrize("mode", MODES)
def test_a_pytensor_array_keeps_its_type_and_shape_only(mode, shared):
    if "jax" in mode:
        pytest.importorskip("jax")
    # Its digits are in no source line, whatever the notation.
    datum = 1000 / 7
    w = pt.dvector("w")
    outputs = [(w.sum() - np.full(shape, datum)) * 2.5 for shape in (1, 3, (2, 2), 500)]
    outputs.append(w + (datum + np.arange(2) / 1e9))
    with inspector.record() as rec:
        fn = pytensor.function([w], outputs, mode=MODES[mode]())
        fn(np.ones(2))
        with pytest.raises(Exception):  # noqa: B017
            fn(np.ones(3))
    text = shared(rec)
    # The number must start there, since a recording's times hold any few digits by chance.
    assert not re.search(r"(?<!\d)(142\.85|1\.4285\d*e\+)", text)
    assert np.float64(datum).tobytes().hex().upper() not in text
    for name in ("pytensor", "rewritten", "funcified"):
        labels = {node.label for node in rec.compilations[0].stages[name].nodes}
        assert {"f64[2]", "2.5"} <= labels
