import json
import os
import subprocess
import sys

import pytest

import inspector
from inspector.cli import main

portable = pytest.mark.portable

# Stands in for a compiled call where torch is not the point, since importing it takes seconds.
CALL = "from inspector.observe import hub\ndef call():\n    with hub.call('step'): pass\ncall()\n"


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
def test_an_unchanged_script_is_recorded_and_shown(tmp_path, command):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "@torch.compile(backend='eager')\n"
        "def double(batch):\n"
        "    return batch * 2\n"
        "for size in (2, 2, 3):\n"
        "    double(torch.ones(size))\n"
    )
    assert command("run", "train.py").returncode == 0
    (tmp_path / "train.py").unlink()
    shown = command("show", "train.inspector", "--json", "--html", "out.html")
    report = json.loads(shown.stdout)
    assert [call["outcome"] for call in report["calls"]] == ["compile", "hit", "recompile"]
    assert report["calls"][2]["causes"][0]["name"] == "batch"
    assert "double" in (tmp_path / "out.html").read_text()
    (lines,) = inspector.load(tmp_path / "train.inspector").compilations[0].sources.values()
    assert "    return batch * 2\n" in lines
    assert "dimension 0 of batch went from 2 to 3" in command("show", "train.inspector").stdout


@portable
@pytest.mark.parametrize(
    ("output", "written"),
    [
        ([], "job.rank1.inspector"),
        (["-o", "out"], "out/job.rank1.inspector"),
        (["-o", "out/run.json.gz"], "out/run.rank1.json.gz"),
    ],
)
def test_each_rank_has_a_file_of_its_own(tmp_path, command, output, written):
    (tmp_path / "job.py").write_text(CALL)
    command("run", *output, "job.py", env={**os.environ, "RANK": "1", "WORLD_SIZE": "2"})
    assert len(inspector.load(tmp_path / written).calls) == 1


@portable
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "absent"], "absent: no such file"),
        (["show", "job.py"], "job.py: it is neither"),
        (["run", "absent.py"], "absent.py: there is no such file"),
        (["run", "-m", "absent.job"], "absent.job: there is no such module"),
        (["run", "-o", "job.py", "job.py"], "it is the script"),
        (["run", "-o", "job.py/out", "job.py"], "cannot make its folder"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, command, arguments, message):
    (tmp_path / "job.py").write_text("print('ran')")
    done = command(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert message in line


@portable
def test_html_that_cannot_be_written_gets_one_line(tmp_path, data, capsys):
    log = tmp_path / "log"
    log.write_bytes((data / "torch-2.13.log.gz").read_bytes())
    for target in (log, log / "out.html"):
        assert main(["show", str(log), "--html", str(target)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert str(target) in line


@pytest.mark.slow
@portable
@pytest.mark.parametrize("name", ["version-1.inspector", "torch-2.16.log.gz"])
def test_files_open_and_draw_without_a_compiler(tmp_path, data, name):
    done = python(
        tmp_path,
        "-c",
        "import sys, inspector\n"
        "recording = inspector.load(sys.argv[1])\n"
        "str(recording), recording.to_html('out.html'), recording.view('stages')\n"
        "print({'torch', 'pytensor', 'jax'} & set(sys.modules))",
        data / name,
    )
    assert done.stdout == "set()\n", done.stderr
