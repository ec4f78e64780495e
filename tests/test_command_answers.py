"""What the commands print: one JSON document that fits the schema, or a short text."""

import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import psutil
import pytest
import yaml

import inspector
from inspector.cli import main, options
from inspector.cli.commands import SKILL
from inspector.doctor import examination
from inspector.doctor.report import Line, Report, Section, Status
from inspector.model import (
    Attempt,
    Break,
    BreakKind,
    Call,
    Cause,
    CauseKind,
    Compilation,
    Journal,
    Location,
    Outcome,
    Profile,
    Proof,
    Repair,
    Trial,
    Tuning,
)
from inspector.model import Path as ValuePath
from inspector.recording import Recording
from inspector.views import search_reports

pytestmark = pytest.mark.portable

ROOT = Path(__file__).parents[1]
# Stands in for a compiled call, since importing torch takes seconds.
CALL = "from inspector.observe import hub\nwith hub.call('step'): pass\nimport os, sys\n"


@pytest.fixture
def ask(capsys, parsed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        code = main([*map(str, words), "--json"])
        return parsed(capsys.readouterr().out, code)

    return run


@pytest.mark.slow
def test_the_shipped_schema_matches_the_records():
    script = runpy.run_path(str(ROOT / "scripts" / "make_json_schema.py"))
    shipped = json.loads((SKILL / "schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(shipped)
    assert shipped == script["schema"](), "run scripts/make_json_schema.py, and review the change"


def test_show_gives_typed_causes_and_remedies(ask, data):
    shown = ask("show", data / "torch-2.13.log.gz")
    by_kind = {finding["kind"]: finding for finding in shown["findings"]}
    (cause,) = by_kind["varying_size"]["causes"]
    assert (cause["kind"], cause["path"], cause["dims"]) == ("shape", "signal", [0])
    assert by_kind["varying_size"]["remedy"]["kind"] == "mark_dynamic"
    assert [site["kind"] for site in by_kind["graph_break"]["breaks"]] == ["data_branch"]
    assert ask("show", data / "version-1.inspector")["error"] is None


def test_numbers_that_json_lacks_become_null(ask, monkeypatch):
    trial = Trial(seconds=1.0, error=float("inf"))
    journal = Journal(tunings=[Tuning("f", [trial])], profiles=[Profile("f", float("nan"))])
    monkeypatch.setattr("inspector.recording.load", lambda _: Recording(journal))
    shown = ask("show", "any")
    assert shown["tunings"][0]["best"]["error"] is None and shown["profiles"][0]["seconds"] is None


def test_diff_exits_with_1_only_if_the_second_run_is_worse(ask):
    for name, recompiles in (("few", 1), ("many", 2)):
        Recording(large(1, recompiles, 0, 1)).save(name)
    worse, better = ask("diff", "few", "many"), ask("diff", "many", "few")
    assert (worse["exit_code"], worse["is_worse"], worse["graphs"]) == (1, True, [2, 3])
    assert (better["exit_code"], better["is_worse"]) == (0, False)


@pytest.mark.parametrize(("status", "code"), [(Status.OK, 0), (Status.FAILED, 1)])
def test_doctor_exits_with_1_if_a_check_failed(ask, monkeypatch, status, code):
    report = Report(lines=[Line(Section.MACHINE, "torch", status)])
    monkeypatch.setattr(examination, "examine", lambda *_: report)
    assert ask("doctor")["exit_code"] == code


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        (["show", "absent"], "bad_input"),
        (["diff", "absent", "absent"], "bad_input"),
        (["show"], "usage"),
        (["run"], "usage"),
        (["tune", "--allow", "anything"], "usage"),
        (["doctor", "--timeout", "0"], "usage"),
        (["misspelled"], "usage"),
    ],
)
def test_bad_input_is_json_too(ask, words, kind):
    answer = ask(*words)
    assert (answer["exit_code"], answer["error"]["kind"]) == (2, kind)


def test_a_bug_of_ours_is_not_mistaken_for_a_worse_run(ask, monkeypatch):
    monkeypatch.setattr("inspector.recording.compare", lambda *_: 1 / 0)
    answer = ask("diff", "a", "b")
    assert (answer["exit_code"], answer["error"]["kind"]) == (2, "internal")


NOISY = """
import atexit, ctypes, subprocess
print("python")
ctypes.CDLL(None).puts(b"native")
subprocess.run(["echo", "child"])
atexit.register(print, "handler")
if not os.fork():
    sys.exit()
os.wait()
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "fix", "tune"])
def test_all_of_the_programs_output_goes_to_stderr(tmp_path, command, parsed, name):
    (tmp_path / "job.py").write_text(CALL + NOISY)
    done = command(name, "--json", "job.py")
    assert parsed(done.stdout, 0)["totals"]["calls"] == 1 and done.returncode == 0
    assert {"python", "native", "child", "handler"} <= set(done.stderr.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ending", "code", "kind"),
    [
        ("run", "1 / 0", 1, "program_failed"),
        ("run", "sys.exit(7)", 7, "program_failed"),
        ("run", "raise KeyboardInterrupt", 130, "interrupted"),
        ("run", "os._exit(3)", 3, "killed"),
        ("run", "os.kill(os.getpid(), 9)", 137, "killed"),
        ("fix", "sys.exit(7)", 2, "program_failed"),
        ("fix", "os._exit(0)", 2, "killed"),
    ],
)
def test_a_program_that_fails_gets_a_document(tmp_path, command, parsed, name, ending, code, kind):
    (tmp_path / "job.py").write_text(CALL + ending)
    done = command(name, "--json", "job.py")
    answer = parsed(done.stdout, code)
    assert (done.returncode, answer["error"]["kind"]) == (code, kind)
    assert name == "fix" or (answer["recording"], answer["totals"]["calls"]) == ("job.inspector", 1)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_supervised_program(tmp_path, parsed, number):
    (tmp_path / "job.py").write_text("import os, signal; print(os.getpid()); signal.pause()")
    words = [sys.executable, "-m", "inspector", "run", "--json", "job.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, cwd=tmp_path, **pipes) as job:
        program = psutil.Process(int(job.stderr.readline()))
        job.send_signal(number)
        try:
            # The pipes close only once the program has ended too.
            printed, _ = job.communicate(timeout=60)
        except subprocess.TimeoutExpired:
            program.kill()
            raise
    assert number == signal.SIGKILL or parsed(printed, 143)["error"]["kind"] == "killed"


@pytest.mark.slow
def test_only_rank_0_answers_and_its_next_command_shows_all_ranks(tmp_path, command, parsed, ask):
    (tmp_path / "my job.py").write_text(CALL)
    first, second = (
        command("run", "--json", "my job.py", env=os.environ | {"RANK": rank, "WORLD_SIZE": "2"})
        for rank in "01"
    )
    assert (second.returncode, second.stdout) == (0, "")
    (step,) = parsed(first.stdout, 0)["next"]
    shown = ask(*step["argv"][step["argv"].index("show") :])
    assert [call["rank"] for call in shown["calls"]] == [0, 1]


@pytest.mark.slow
def test_a_run_that_saved_nothing_names_no_recording(tmp_path, command, parsed):
    Recording(large(1, 1, 0, 1)).save(tmp_path / "job.inspector")
    (tmp_path / "job.py").write_text("")
    answer = parsed(command("run", "--json", "job.py").stdout, 0)
    assert (answer["recording"], answer["totals"]["calls"]) == (None, 0)


def large(functions, recompiles, breaks, ranks, name="step"):
    """Every function recompiles `recompiles` times, and the last one twice as often."""
    journal = Journal()
    for index in range(functions):
        function, rank = f"{name}{index}", index % ranks if ranks > 1 else None
        is_worst = functions > 1 and index == functions - 1
        for size in range(1 + recompiles * (2 if is_worst else 1)):
            cause = Cause.of(CauseKind.SHAPE, ValuePath.of(name), size + 1, size + 2, dims=(0,))
            causes = (cause,) if size else ()
            graph = Compilation(f"{index}/{size}", function, seconds=1.0, causes=causes, rank=rank)
            journal.compilations.append(graph)
            outcome = Outcome.RECOMPILE if size else Outcome.COMPILE
            journal.calls.add(Call(function, outcome, [*causes], [graph], rank=rank))
    for line in range(breaks):
        at = Location("model.py", line + 1, f"{name}{line}.item()")
        journal.breaks.append(Break(BreakKind.ITEM, "Tensor.item " * 200, at, f"{name}0"))
    return journal


def assert_short(text):
    assert len(text.splitlines()) <= 120 and len(text) < 25_000


def test_the_text_of_a_large_run_is_short_and_counts_everything():
    name = "block" * 60
    journal = large(70, 5, 100, 64, name)
    text = str(Recording(journal))
    assert_short(text)
    assert "425 calls: 70 compiles, 355 recompiles" in text
    assert "70 functions, 425 compilations, 100 graph breaks, 64 ranks" in text
    assert re.search(r"Calls\n.*block69 .*10 recompiles", text)
    assert f"\n        torch._dynamo.mark_dynamic({name}, 0)\n" in text
    for rest in ("65 more functions", "420 more compilations", "95 more graph breaks"):
        assert rest in text
    comparison = str(inspector.compare(Recording(large(70, 1, 0, 1, name)), Recording(journal)))
    assert_short(comparison)
    assert "block69` compiles 11 graphs" in comparison and "64 more" in comparison


def test_the_text_of_a_long_search_is_short():
    journal = large(30, 1, 30, 1)
    attempts = tuple(Attempt(f"Edit {n}.", objection="Slower." * (n % 2)) for n in range(200))
    proof = Proof((9, 1), (8, 0), (2.0, 1.0), (None, None), 3)
    journal.repair = Repair(attempts, "+x\n" * 5000, proof)
    text = search_reports.of_fix(journal, journal.repair)
    assert_short(text)
    assert "4,940 more lines of the patch" in text and "--json" in text


def test_the_suggested_commands_run_and_all_leaves_nothing_out(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Recording(large(12, 1, 0, 1)).save("-it's $mine")
    assert main(["show", "--", "-it's $mine"]) == 0
    for line in capsys.readouterr().out.splitlines()[-2:]:
        words = shlex.split(line.partition(": ")[2])
        assert main(words[words.index("show") :]) == 0
        whole = capsys.readouterr().out
        assert ("… and" in whole) == ("--all" not in words)
    assert (tmp_path / "-it's $mine.html").exists()


@pytest.mark.parametrize("name", options.COMMANDS)
def test_the_help_and_the_manual_cover_each_command(name):
    parser = options.parsers()[1][name]
    assert f"  inspector {name}" in parser.epilog and "exit codes:\n  0" in parser.epilog
    manual = (ROOT / "docs" / "cli.md").read_text()
    section = manual.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    flags = set(re.findall(r"(?<![\w-])--?[a-z]+", parser.format_help().partition("examples:")[0]))
    assert section and all(flag in section for flag in flags - {"-h", "--help", "--json"})


def test_the_skill_is_valid_and_installs(ask, tmp_path):
    copied = Path(ask("skill", tmp_path / "skills")["skill"])
    assert copied.read_text() == Path(ask("skill")["skill"]).read_text()
    assert copied.with_name("schema.json").exists()
    _, head, body = copied.read_text().split("---\n", 2)
    front = yaml.safe_load(head)
    assert front["name"] == copied.parent.name and len(front["name"]) <= 64
    assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", front["name"])
    assert 0 < len(front["description"]) <= 1024 and len(front["compatibility"]) <= 500
    assert len(body.splitlines()) < 500


@pytest.mark.parametrize("page", [SKILL / "SKILL.md", ROOT / "docs" / "agents.md"])
def test_the_commands_and_flags_that_agents_are_taught_exist(page):
    text = page.read_text()
    lines = re.findall(r"(?:^|-m |`)inspector ([a-z][^`>\n]*)", text, re.MULTILINE)
    assert lines
    for line in lines:
        options.parse(*options.split(shlex.split(line)))
    known = " ".join(parser.format_help() for parser in options.parsers()[1].values())
    assert set(re.findall(r"--[a-z][a-z-]+", text)) <= set(re.findall(r"--[a-z][a-z-]+", known))


def test_llms_txt_links_to_every_page():
    text = (ROOT / "docs" / "llms.txt").read_text()
    assert re.match(r"# .+\n\n> .+", text)
    linked = set(re.findall(r"^- \[.+\]\((.+?)\): ", text, re.MULTILINE))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}
