import json
import os
import signal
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
@pytest.mark.parametrize("program", [["sub/my job.py"], ["-m", "sub.job"], ["-msub.job"], ["sub"]])
def test_the_program_sees_what_python_would_show_it(tmp_path, command, program):
    (tmp_path / "sub").mkdir()
    for name in ("my job.py", "job.py", "__main__.py"):
        (tmp_path / "sub" / name).write_text(
            "import os, pickle, sys\n"
            "class Point: pass\n"
            "pickle.dumps(Point())\n"
            "print(__name__, __file__, sys.argv[1:], os.path.abspath(sys.path[0]))\n"
            "os.chdir('sub')\n"
        )
    arguments = [*program, "-o", "x", "--", "-m", "--help", "a b"]
    done = command("run", "-o", "out.rec", *arguments)
    assert done.stdout == python(tmp_path, *arguments).stdout != ""
    assert done.returncode == 0 and not inspector.load(tmp_path / "out.rec").calls


@portable
@pytest.mark.parametrize(
    "ending",
    ["sys.exit()", "sys.exit(7)", "sys.exit('why')", "1 / 0", "raise KeyboardInterrupt"],
)
def test_it_ends_as_the_script_does_and_saves(tmp_path, command, ending):
    (tmp_path / "job.py").write_text(f"{CALL}import sys\n{ending}\n")
    done, plain = command("run", "job.py"), python(tmp_path, "job.py")
    assert done.returncode == plain.returncode
    assert done.stderr.replace(f"inspector: saved {tmp_path}/job.inspector\n", "") == plain.stderr
    assert len(inspector.load(tmp_path / "job.inspector").calls) == 1


WAIT = "import time\nprint(flush=True)\ntime.sleep(120)\n"
# Like a collective, this waits in C, where no Python handler can run.
HANG = """
import ctypes
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
libc.pthread_mutex_init(mutex, None)
libc.pthread_mutex_lock(mutex)
import threading
threading.Timer(0.3, lambda: print(flush=True)).start()
libc.pthread_mutex_lock(mutex)
"""
OWN_HANDLER = """
import signal, sys
def stop(*arguments):
    if callable(earlier): earlier(*arguments)
    sys.exit(5)
earlier = signal.signal(signal.SIGTERM, stop)
"""


@portable
@pytest.mark.parametrize(
    ("body", "number", "code"),
    [
        (WAIT, signal.SIGTERM, -signal.SIGTERM),
        (WAIT, signal.SIGINT, -signal.SIGINT),
        (HANG, signal.SIGTERM, 128 + signal.SIGTERM),
        (OWN_HANDLER + WAIT, signal.SIGTERM, 5),
    ],
    ids=["sigterm", "ctrl-c", "hung in C", "own handler"],
)
def test_it_saves_after_a_signal(tmp_path, body, number, code):
    # A shell starts background jobs, and so perhaps these tests, with Ctrl-C ignored.
    listen = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    (tmp_path / "job.py").write_text(CALL + listen + body)
    arguments = [sys.executable, "-m", "inspector", "run", "job.py"]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            job.send_signal(number)
            assert job.wait(60) == code
        finally:
            job.kill()
    assert len(inspector.load(tmp_path / "job.inspector").calls) == 1
    assert sorted(os.listdir(tmp_path)) == ["job.inspector", "job.py"]


@portable
def test_workers_and_late_threads(tmp_path, command):
    (tmp_path / "job.py").write_text(
        f"{CALL}import multiprocessing, threading, time\n"
        "def work(started):\n"
        "    started.set()\n"
        "    time.sleep(60)\n"
        "if __name__ == '__main__':\n"
        "    for method in ('fork', 'spawn'):\n"
        "        context = multiprocessing.get_context(method)\n"
        "        started = context.Event()\n"
        "        worker = context.Process(target=work, args=[started])\n"
        "        worker.start(); started.wait(); worker.terminate(); worker.join()\n"
        "        print(worker.exitcode)\n"
        "    threading.Timer(1.5, call).start()\n"
    )
    done = command("run", "job.py")
    assert (done.returncode, done.stdout.split()) == (0, ["-15", "-15"])
    assert len(inspector.load(tmp_path / "job.inspector").calls) == 2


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
