import codecs
import gzip
import json
import os
import random
import re
import subprocess
import sys
from importlib import metadata

import pytest

import inspector
from inspector import InspectorError
from inspector.observe import limits
from inspector.storage import streams

portable = pytest.mark.portable
NOISE = [
    b"epoch 3: loss 0.25",
    b"",
    b'{"step": 4}',
    b"caf\xe9",
    b"W0101 10:00:00.0 1 a.py:1] warning",
]


def check_job(recording):
    """What data/job.py does, whichever torch logged it."""
    assert [(call.function, call.outcome) for call in recording.calls] == [
        ("Net.forward", "compile"),
        ("gate", "compile"),
        ("gate", "recompile"),
        ("label", "compile"),
        ("label", "recompile"),
        ("label", "recompile"),
        ("label", "eager"),
        ("chatty", "eager"),
        ("mismatch", "error"),
    ]
    causes = [
        {(c.kind, c.name, c.before, c.after) for c in call.causes} for call in recording.calls
    ]
    assert causes[2] == {("shape", "signal", "3", "5"), ("dtype", "signal", "float32", "float64")}
    assert causes[4] == {("value", "größe", "'a'", "'ä'"), ("value", "SHIFT", "1", "2")}
    # Torch 2.10 logs which setting changed, but not its values.
    is_untold = recording._journal.environment["torch"].startswith("2.10.")
    values = ("its earlier setting", "another") if is_untold else ("on", "off")
    assert causes[5] == {("grad_mode", "grad mode", *values)}
    assert [cause[:3] for cause in causes[6]] == [("value", "größe", "'ä'")]
    assert [(site.kind, site.location.code, site.skipped) for site in recording.breaks] == [
        ("data_branch", "if wave.sum() > 0:", ""),
        ("side_effect", 'print("step")', "chatty"),
    ]
    kinds = {finding.kind for finding in recording.findings}
    assert kinds >= {"recompile_limit", "graph_break", "uncompiled", "error", "varying_size"}
    (note,) = recording.notes
    assert "no cache hits" in note
    net = recording.compilations[0]
    relu = next(node for node in net.stages["dynamo"].nodes if node.op == "relu")
    assert relu.location.code == "return self.proj(tokens).relu()"
    assert "aten.relu.default" in [node.op for node in net.related("dynamo", relu.name)["aten"]]
    assert net.stages["backward"].nodes and net.seconds > 0
    assert any(guard.name == "tokens" for guard in net.guards)


@portable
@pytest.mark.parametrize("version", ["2.10", "2.11", "2.13", "2.16"])
def test_logs_of_each_torch_version(data, version):
    recording = inspector.load(data / f"torch-{version}.log.gz")
    check_job(recording)
    net = recording.compilations[0]
    assert (net.backend, net.device, net.disk_cache) == ("inductor", "cpu", "miss")
    assert any("relu" in node.fused for node in net.stages["kernels"].nodes)
    assert recording._journal.environment["torch"].startswith(version)


def logged(tmp_path, *arguments):
    folder = tmp_path / "my traces é"
    environment = {**os.environ, "TORCH_TRACE": str(folder)}
    subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
    return inspector.load(folder)


@pytest.mark.slow
def test_a_log_of_the_installed_torch(tmp_path, data):
    script = tmp_path / "my job é.py"
    script.write_bytes((data / "job.py").read_bytes())
    recording = logged(tmp_path, script, "aot_eager")
    check_job(recording)
    assert recording.breaks[0].location.file == str(script)
    assert recording.calls[2].causes[0].location.file == str(script)


IN_A_TRY_BLOCK = """
import contextlib, sys, torch

def guarded(x):
    try:
        print(end="")
    finally:
        x = x + 1
    return x

with contextlib.suppress(Exception):
    torch.compile(guarded, backend="eager", fullgraph=sys.argv[1] == "True")(torch.ones(2))
"""


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_log_says_that_no_break_is_allowed_only_if_that_is_so(tmp_path, fullgraph):
    (script := tmp_path / "job.py").write_text(IN_A_TRY_BLOCK)
    (finding,) = logged(tmp_path, script, str(fullgraph)).findings
    certain = "must compile without graph breaks" if fullgraph else "is NOT compiled"
    assert (
        certain if metadata.version("torch") >= "2.11" else "do not say which"
    ) in finding.message


CHANGES = """
import torch
from torch import ones

def run(*calls, **options):
    torch._dynamo.reset()
    compiled = torch.compile(f, backend="eager", **options)
    for arguments in calls:
        compiled(*arguments)

def f(x, y):
    return x * len(y) if isinstance(y, list) else x + 1 if y is None else x + y

v = ones(2)
run((v, 2), (v, 3))
run((v, None), (v, ones(2)))
run((v, [1]), (v, [1, 2]))
run((v, ones(2)), (v, v))
run((ones(2, 3), 1), (ones(3, 2).t(), 1))
run((ones(4), 1), (ones(1), 1), dynamic=True)
run((v, 1), (ones(2, 2).double(), 5), (ones(2, requires_grad=True), 1), dynamic=False)

def f(x):
    if x.shape[0] > 8:
        return x + 1
    return x - 1

run((ones(4),), (ones(12),), dynamic=True)

def logged(forward):
    def wrapper(self, *args):
        return forward(self, *args)
    return wrapper

class Net(torch.nn.Module):
    @logged
    def forward(self, x):
        return self.twice(x)

    def twice(self, x):
        return x * 2

def inner(x):
    print()
    return x.cos()

def outer(x):
    return inner(x + 1) * 2

torch.compile(outer, backend="eager")(v)
torch.compile(Net(), backend="eager")(v)
torch.export.export(Net(), (v,))
"""


@pytest.mark.slow
def test_causes_come_from_comparing_guards_with_the_nearest_entry(tmp_path):
    (tmp_path / "changes.py").write_text(CHANGES)
    recording = logged(tmp_path, tmp_path / "changes.py")
    told = [[(c.kind, c.name, c.before, c.after) for c in call.causes] for call in recording.calls]
    told = [causes for causes in told if causes]
    assert told[:3] == [
        [("value", "y", "2", "3")],
        [("type", "y", "None", "Tensor")],
        [("container", "y", "1", "2")],
    ]
    assert [cause[0] for cause in told[3]] == ["aliasing"]
    assert told[4:6] == [[("stride", "x", "(3, 1)", "(1, 2)")], [("shape", "x", "4", "1")]]
    assert {cause[0] for cause in told[6]} == {"rank", "dtype", "value"}
    assert told[7:] == [[("requires_grad", "x", "False", "True")], [("shape", "x", "4", "12")]]
    ids = [each.id for each in recording.compilations]
    assert len(set(ids)) == len(ids)
    last = [(call.function, len(call.compilations)) for call in recording.calls[-2:]]
    assert last == [("outer", 3), ("Net.forward", 1)]
    assert [note for note in recording.notes if "TORCH_DTRACE" not in note] == recording.notes[:1]


def each_line(log, prefix):
    return b"".join(prefix(n) + line + b"\n" for n, line in enumerate(log.split(b"\n")[:-1]))


def noisy(log):
    rng = random.Random(0)
    return each_line(log, lambda n: rng.choice(NOISE) + b"\n" if n % 7 == 0 else b"")


def before_headers(log, text):
    return re.sub(rb"(?m)^(?=V\d{4} )", text, log)


FORMS = {
    "gzip": lambda log: gzip.compress(log, 1),
    "gzip in parts": lambda log: gzip.compress(log[:9999], 1) + gzip.compress(log[9999:], 1),
    "crlf": lambda log: log.replace(b"\n", b"\r\n"),
    "cr": lambda log: log.replace(b"\n", b"\r"),
    "bom": lambda log: codecs.BOM_UTF8 + log,
    "utf-16": lambda log: log.decode().replace("\n", "\r\n").encode("utf-16"),
    "cp1252": lambda log: log.decode().encode("cp1252", "replace"),
    "no final newline": lambda log: log[:-1],
    "rank prefix": lambda log: each_line(log, lambda n: b"[rank0]:"),
    "rank prefix and space": lambda log: each_line(log, lambda n: b"[rank3]: "),
    "rank prefix on headers": lambda log: before_headers(log, b"[rank0]:"),
    "rank prefix later on": lambda log: each_line(log, lambda n: b"[rank0]:" * (n > 20)),
    "tee prefix": lambda log: each_line(log, lambda n: b"[default0]:[rank0]:"),
    "srun label": lambda log: each_line(log, lambda n: b" 2: "),
    "time stamps": lambda log: each_line(log, lambda n: b"2026-01-01T10:00:00.%07dZ " % n),
    "other output": lambda log: noisy(log) + b"Validation done",
    "indented output": lambda log: before_headers(log, b"Error\n\tat Main.run\n"),
    "progress bar": lambda log: before_headers(log, b"\r[epoch 3] 50%|###   | 5/10"),
    "all at once": lambda log: gzip.compress(
        codecs.BOM_UTF8 + noisy(each_line(log, lambda n: b"[rank0]:")).replace(b"\n", b"\r\n"), 1
    ),
}


@pytest.fixture(scope="module")
def clean(data, facts):
    return facts(inspector.load(data / "torch-2.13.log.gz"))


@portable
@pytest.mark.parametrize("form", FORMS)
def test_logs_as_people_bring_them(tmp_path, log_bytes, clean, facts, form):
    (tmp_path / "trace é 1.txt").write_bytes(FORMS[form](log_bytes))
    assert facts(inspector.load(tmp_path / "trace é 1.txt")) == clean


@portable
def test_chunk_boundaries_do_not_matter(tmp_path, log_bytes, clean, facts, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 331)
    (tmp_path / "log").write_bytes(FORMS["all at once"](log_bytes))
    assert facts(inspector.load(tmp_path / "log")) == clean


@portable
def test_a_log_saved_as_a_recording_keeps_everything(tmp_path, data, clean, facts):
    inspector.load(data / "torch-2.13.log.gz").save(tmp_path / "saved")
    assert facts(inspector.load(tmp_path / "saved")) == clean


@pytest.mark.slow
@portable
def test_a_cut_log_gives_what_is_whole_and_a_note(tmp_path, log_bytes, data):
    whole = {each.id: each for each in inspector.load(data / "torch-2.13.log.gz").compilations}
    rng, path = random.Random(1), tmp_path / "cut.log"
    in_graph = log_bytes.rindex(b"def forward") + 40
    for end in [in_graph, *(rng.randrange(1000, len(log_bytes)) for _ in range(25))]:
        path.write_bytes(log_bytes[:end])
        recording = inspector.load(path)
        assert any("cut off" in note for note in recording.notes), end
        finished = re.findall(
            rb'\{"compilation_metrics": \{"compile_id": "(.*?)".*\n', log_bytes[:end]
        )
        found = {each.id: each for each in recording.compilations}
        assert {name.decode() for name in finished} & whole.keys() <= found.keys()
        for name, each in found.items():
            assert all(s.text == whole[name].stages[s.name].text for s in each.stages.values())


@portable
def test_an_edited_log_is_not_taken_for_a_cut_one(tmp_path, log_bytes):
    edited = log_bytes.replace(b"/project", b"/my files").replace(b"\n", b" \n")
    (tmp_path / "log").write_bytes(edited)
    check_job(inspector.load(tmp_path / "log"))


@portable
def test_a_cut_gzip_gives_what_is_whole(tmp_path, data):
    packed = (data / "torch-2.13.log.gz").read_bytes()
    (tmp_path / "cut.gz").write_bytes(packed[: len(packed) * 3 // 4])
    recording = inspector.load(tmp_path / "cut.gz")
    assert recording.compilations[0].stages["kernels"].nodes
    assert any("cut off" in note for note in recording.notes)


@portable
def test_graph_text_is_never_run(tmp_path, log_bytes):
    marker = tmp_path / "ran"
    call = f"open({str(marker)!r}, 'w')".encode()
    (tmp_path / "log").write_bytes(log_bytes.replace(b"l_signal_.sin()", call))
    nodes = inspector.load(tmp_path / "log").compilations[1].stages["dynamo"].nodes
    assert "open" in [node.op for node in nodes] and not marker.exists()


@portable
def test_damaged_records_are_counted(tmp_path, log_bytes):
    (tmp_path / "log").write_bytes(log_bytes.replace(b'{"stack": [', b'{"stack": [[', 1))
    recording = inspector.load(tmp_path / "log")
    assert recording.compilations[0].function == "Net.forward"
    assert "records that were skipped: 1" in recording.notes[-1]


@portable
@pytest.mark.parametrize(
    ("limit", "tail", "cause"),
    [
        ("LINE_BYTES", b"x" * 2**22, "lines is longer"),
        ("PAYLOAD_BYTES", b"\tx\n" * 2**21, "records is larger"),
        ("LOG_BYTES", b"other output\n" * 2**18, "larger unpacked"),
        (None, b'V0101 10:00:00.0 1 a.py:1] {"str": ' + b"[" * 10**5 + b"\n", "nested deeper"),
    ],
    ids=range(4),
)
def test_limits(tmp_path, log_bytes, monkeypatch, limit, tail, cause):
    if limit:
        monkeypatch.setattr(limits, limit, 3 * 2**20)
    (tmp_path / "big.log").write_bytes(log_bytes + tail)
    with pytest.raises(InspectorError, match=rf"big\.log: .*{cause}.* limit"):
        inspector.load(tmp_path / "big.log")


@portable
def test_long_work_draws_a_progress_bar_in_a_terminal_only(data, monkeypatch, capsys):
    monkeypatch.setattr(streams, "PATIENCE_SECONDS", 0)
    inspector.load(data / "torch-2.13.log.gz")
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    inspector.load(data / "torch-2.13.log.gz")
    assert "Reading" in capsys.readouterr().err


@portable
def test_a_log_that_gives_no_reasons(data):
    rec = inspector.load(data / "torch-2.4.log.gz")
    gate = [call for call in rec.calls if call.function == "gate"]
    assert [call.outcome for call in gate] == ["compile", "recompile"]
    assert {"dtype", "shape"} <= {cause.kind for cause in gate[1].causes}
    assert (rec.breaks[0].function, rec.breaks[0].location.line) == ("gate", 22)


@portable
@pytest.mark.parametrize("version", [{}, {"pytorch_version": "2.6.0"}])
@pytest.mark.parametrize("has_line", [False, True])
def test_each_break_that_an_old_torch_failed_on_has_its_own_reason(tmp_path, version, has_line):
    reasons = {"loud": "builtin: print [] True", "recurrent": "No tracing of RNN, GRU, LSTMs"}
    with open(tmp_path / "job.log", "w") as log:
        for frame, (name, reason) in enumerate(reasons.items()):
            code = {"co_name": name, "co_filename": "job.py", "co_firstlineno": 1}
            failure = {"fail_type": "Unsupported", "fail_reason": reason}
            if has_line:
                failure |= {
                    "fail_user_frame_filename": "job.py",
                    "fail_user_frame_lineno": frame + 2,
                }
            ids = {"frame_id": frame, "frame_compile_id": 0, "attempt": 0}
            record = json.dumps({"compilation_metrics": code | failure | version} | ids)
            print("V0101 10:00:00.000000 1 torch/_dynamo/utils.py:1]", record, file=log)
    found = {f.message.split("`")[1]: f for f in inspector.load(tmp_path / "job.log").findings}
    assert "printing" in found["loud"].fix and "allow_rnn" in found["recurrent"].fix
    assert all("do not say which" in each.message for each in found.values())


def test_ids_that_are_null_are_no_damage(log_bytes, tmp_path):
    edited = log_bytes.replace(b'"frame_id"', b'"compiled_autograd_id": null, "frame_id"')
    edited = edited.replace(b'"stack": [{"line"', b'"frame_id": null, "stack": [{"line"')
    for name, content in (("plain.log", log_bytes), ("null.log", edited)):
        (tmp_path / name).write_bytes(content)
    plain, null = (inspector.load(tmp_path / name) for name in ("plain.log", "null.log"))
    assert edited != log_bytes and str(null) == str(plain)
