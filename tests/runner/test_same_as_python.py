"""Each program runs with and without `inspector run`, and must print and end alike."""

import py_compile
import signal
import subprocess
import sys
import zipapp

import pytest

import inspector

pytestmark = pytest.mark.portable

# Stands in for a compiled call where torch is not the point, since importing it takes seconds.
CALL = "from inspector.observe import hub\ndef call():\n    with hub.call('step'): pass\ncall()\n"
HEAD = CALL + "import atexit, os, signal, sys, threading, time\n"


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def assert_alike(folder, command, *arguments):
    done, plain = command("run", "-o", "job.inspector", *arguments), python(folder, *arguments)
    theirs = [line for line in done.stderr.splitlines() if not line.startswith("inspector: ")]
    assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout), done.stderr
    assert theirs == plain.stderr.splitlines()
    return inspector.load(folder / "job.inspector")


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


KILL = "os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)"
PROGRAMS = {
    "exit": ("sys.exit()", 1),
    "exit with a code": ("sys.exit(7)", 1),
    "exit with words": ("sys.exit('why')", 1),
    "raise": ("1 / 0", 1),
    "raise our own error": ("import inspector; raise inspector.InspectorError('mine')", 1),
    "ctrl-c": ("raise KeyboardInterrupt", 1),
    "os._exit": ("call(); os._exit(4)", 2),
    "sigterm": (f"call(); {KILL}", 2),
    "handler over the default only": (
        "if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:\n"
        "    signal.signal(signal.SIGTERM, lambda *_: (print('checkpoint'), call(), sys.exit(3)))\n"
        + KILL,
        2,
    ),
    "handler that raises the signal again": (
        "def stop(number, _):\n"
        "    call(); signal.signal(number, signal.SIG_DFL); signal.raise_signal(number)\n"
        f"signal.signal(signal.SIGTERM, stop); {KILL}",
        2,
    ),
    "waiting for a blocked signal": (
        "time.sleep(0.2); signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
        "os.kill(os.getpid(), signal.SIGUSR1); time.sleep(0.2)\n"
        "print(signal.sigwait([signal.SIGUSR1]), signal.set_wakeup_fd(-1))",
        1,
    ),
    "joining all threads": (
        "time.sleep(1.5); print(threading.active_count())\n"
        "[each.join() for each in threading.enumerate() if each != threading.current_thread()]",
        1,
    ),
    "late thread": ("threading.Timer(0.5, call).start()", 2),
    "exit handler": ("atexit.register(call); atexit.register(print, 'bye')", 2),
    "excepthook that exits": ("sys.excepthook = lambda *_: sys.exit(9); 1 / 0", 1),
    "excepthook that raises": ("sys.excepthook = lambda *_: {}['key']; 1 / 0", 1),
    "closing every descriptor": (
        "os.closerange(3, 256); file = open('mine', 'w+'); call(); print(repr(file.read()))",
        2,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("body", "calls"), PROGRAMS.values(), ids=PROGRAMS)
def test_it_ends_as_the_script_does_and_saves(tmp_path, command, body, calls):
    (tmp_path / "job.py").write_text(f"{HEAD}{body}\n")
    assert len(assert_alike(tmp_path, command, "job.py").calls) == calls


@pytest.mark.slow
@pytest.mark.parametrize("program", ["-mjob", "job.pyc", "app.pyz", "app", "broken.py"])
def test_other_ways_to_start_fail_alike(tmp_path, command, program):
    source = "import atexit, sys\natexit.register(lambda: print(sys.modules['__main__'].x))\n"
    (tmp_path / "app").mkdir()
    for name in ("job.py", "app/__main__.py"):
        (tmp_path / name).write_text(source + "x = sys.argv\n1 / 0\n")
    (tmp_path / "broken.py").write_text("x = (1,\ny = = 2)\n")
    py_compile.compile(tmp_path / "job.py", tmp_path / "job.pyc")
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.pyz")
    assert_alike(tmp_path, command, program)


@pytest.mark.parametrize("folder", [".", "src"])
def test_a_script_gets_its_own_modules_whatever_their_names(tmp_path, command, folder):
    (tmp_path / folder).mkdir(exist_ok=True)
    names = "secrets", "statistics", "gzip", "json", "argparse", "tqdm", "cattrs"
    for name in names:
        (tmp_path / folder / f"{name}.py").write_text(f"print('my own {name}')")
    (tmp_path / folder / "job.py").write_text(f"import {', '.join(names)}")
    assert not assert_alike(tmp_path, command, f"{folder}/job.py").notes


def test_a_child_still_gets_its_sitecustomize_and_its_path(tmp_path, command, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    child = "import sitecustomize, sys; print(sitecustomize.MINE, sys.path, 'json' in sys.modules)"
    (tmp_path / "job.py").write_text(
        f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {child!r}], check=True)"
    )
    assert_alike(tmp_path, command, "job.py")


# Like a collective, this waits in C, where no Python handler can run.
HANG = """
import ctypes
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
libc.pthread_mutex_init(mutex, None)
libc.pthread_mutex_lock(mutex)
threading.Timer(0.3, lambda: print(flush=True)).start()
libc.pthread_mutex_lock(mutex)
"""
WAIT = "print(flush=True); time.sleep(120)"


@pytest.mark.parametrize(
    ("body", "number"), [(WAIT, signal.SIGINT), (WAIT, signal.SIGHUP), (HANG, signal.SIGTERM)]
)
def test_a_signal_from_outside_ends_it(tmp_path, body, number):
    # A shell starts background jobs, and so perhaps these tests, with these two ignored.
    listen = (
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
    )
    (tmp_path / "job.py").write_text(HEAD + listen + body)
    arguments = [sys.executable, "-m", "inspector", "run", "job.py"]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            job.send_signal(number)
            assert job.wait(60) == -number
        finally:
            job.kill()
    assert len(inspector.load(tmp_path / "job.inspector").calls) == 1
    left = {each.name for each in tmp_path.iterdir()} - {".job.inspector.lock"}
    assert left == {"job.inspector", "job.py"}


def test_a_failed_save_fails_a_program_that_succeeded(tmp_path, command):
    (tmp_path / "job.py").write_text(f"{HEAD}import shutil; shutil.rmtree('out'); call(); print(1)")
    done = command("run", "-o", "out/", "job.py")
    assert (done.returncode, done.stdout) == (2, "1\n") and "cannot save" in done.stderr
