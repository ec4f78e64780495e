"""What `inspector run` leaves of a job that is running or killed, and of its children."""

import gzip
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

import inspector

pytestmark = pytest.mark.portable

CALL = "from inspector.observe import hub\ndef call(name):\n    with hub.call(name): pass\n"
DOUBLE = """
import torch
@torch.compile(backend="aot_eager")
def double(batch):
    return batch * 2
"""


@contextmanager
def running(folder, source):
    """Until the block ends, and then by SIGKILL. The block begins at the job's first line."""
    (folder / "job.py").write_text(source)
    arguments = [sys.executable, "-m", "inspector", "run", "job.py"]
    pipes = {"stdout": subprocess.PIPE, "stdin": subprocess.PIPE}
    with subprocess.Popen(arguments, cwd=folder, **pipes) as job:
        try:
            assert job.stdout.readline()
            yield folder / "job.inspector"
        finally:
            job.kill()


def once(path, condition):
    for _ in range(600):
        if condition(recording := inspector.load(path)):
            return recording
        time.sleep(0.1)
    raise AssertionError(f"it stayed like this:\n{recording}")


@pytest.mark.slow
def test_a_killed_job_opens_with_its_compilations(tmp_path):
    source = DOUBLE + (
        "for size in [2, 3] + [4] * 500:\n"
        "    double(torch.ones(size))\n"
        "def stuck(graph, inputs):\n"
        "    print(flush=True); input()\n"
        "@torch.compile(backend=stuck)\n"
        "def never_done(x):\n"
        "    return x + 1\n"
        "never_done(torch.ones(1))\n"
    )
    with running(tmp_path, source) as path:
        once(path, lambda rec: "was compiling `never_done`" in rec.notes[-1])
    rec = inspector.load(path)
    assert [call.outcome for call in rec.calls] == ["compile", "recompile", *["hit"] * 500]
    assert str(rec.calls[1].causes[0]) == "dimension 0 of batch went from 2 to 3"
    assert [call.started for call in rec.calls] == sorted(call.started for call in rec.calls)
    for each in rec.compilations[:2]:
        (node,) = [node for node in each.stages["aten"].nodes if node.kind == "op"]
        assert node.location.code == "return batch * 2" and each.guards


@pytest.mark.slow
def test_a_write_that_was_cut_costs_only_itself(tmp_path):
    with running(tmp_path, CALL + "call('a'); call('b'); print(flush=True); input()") as path:
        whole = path.read_bytes()
    last = whole.rindex(b"\x1f\x8b\x08")
    for size in range(last, len(whole) - 12, 7):
        path.write_bytes(whole[:size])
        assert [call.function for call in inspector.load(path).calls] == ["a"]
    path.write_bytes(whole + gzip.compress(b'{"calls":7}\n'))
    with pytest.raises(inspector.InspectorError, match="an update does not fit"):
        inspector.load(path)


def test_a_file_that_the_program_deletes_is_written_anew(tmp_path):
    source = (
        "import os; call('a'); os.remove('job.inspector'); call('b'); call('c'); print(flush=True)"
    )
    with running(tmp_path, f"{CALL}{source}; input()") as path:
        assert [call.function for call in inspector.load(path).calls] == ["a", "b", "c"]


@pytest.mark.slow
def test_it_ends_with_the_totals_the_first_finding_and_the_way_to_the_rest(tmp_path, command):
    (tmp_path / "my job.py").write_text(DOUBLE + "double(torch.ones(2)); double(torch.ones(2, 2))")
    done = command("run", "my job.py")
    rec = inspector.load(tmp_path / "my job.inspector")
    assert done.stdout == "" and not rec.notes
    assert "2 calls" in done.stderr and rec.findings[0].message in done.stderr
    *_, show, fix = done.stderr.splitlines()
    assert show.endswith("inspector show 'my job.inspector'")
    assert fix.endswith("inspector fix 'my job.py'")
    assert json.loads(gzip.decompress((tmp_path / "my job.inspector").read_bytes()))["calls"]


@pytest.mark.slow
def test_children_are_recorded_however_they_start(tmp_path, command):
    (tmp_path / "job.py").write_text(
        DOUBLE + "import multiprocessing, subprocess, sys\n"
        "def work(size):\n"
        "    for _ in range(50):\n"
        "        double(torch.ones(size))\n"
        "if sys.argv[1:] == ['child']:\n"
        "    work(4)\n"
        "elif __name__ == '__main__':\n"
        "    for size, method in [(2, 'fork'), (3, 'spawn')]:\n"
        "        worker = multiprocessing.get_context(method).Process(target=work, args=[size])\n"
        "        worker.start(); worker.join()\n"
        "    subprocess.run([sys.executable, 'job.py', 'child'], check=True)\n"
        "    list(torch.utils.data.DataLoader(range(4), num_workers=1))\n"
        "    work(5)\n"
    )
    done = command("run", "job.py")
    assert done.returncode == 0 and "200 calls" in done.stderr, done.stderr
    assert sorted(os.listdir(tmp_path)) == ["job.inspector", "job.py"]
    rec = inspector.load(tmp_path / "job.inspector")
    inputs = [each.stages["dynamo"].nodes[0].type for each in rec.compilations]
    assert inputs == ["f32[5]", "f32[2]", "f32[3]", "f32[4]"]
    assert rec.notes == ["This holds 4 processes, shown one after the other."]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("node", "file"),
    [({}, "job"), ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, "job.rank1")],
    ids=["alone", "on_a_node_of_slurms"],
)
def test_spawned_ranks_get_their_lanes(tmp_path, command, node, file):
    (tmp_path / "job.py").write_text(
        DOUBLE + "import os, torch.distributed as dist\n"
        "def work(rank):\n"
        "    store = 'file://' + os.path.abspath('store')\n"
        "    dist.init_process_group('gloo', store, rank=rank, world_size=2)\n"
        "    double(torch.ones(2 + rank))\n"
        "    dist.destroy_process_group()\n"
        "if __name__ == '__main__':\n"
        "    torch.multiprocessing.spawn(work, nprocs=2)\n"
    )
    done = command("run", "job.py", env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | node)
    rec = inspector.load(tmp_path / f"{file}.inspector")
    assert [call.rank for call in rec.calls] == [0, 1], done.stderr
    assert [each.kind for each in rec.findings] == ["rank_divergence"] and not rec.notes


@pytest.mark.slow
def test_the_children_of_a_killed_job_are_kept_until_the_next_run(tmp_path, command):
    source = CALL + (
        "import multiprocessing, time\n"
        "def work(done):\n"
        "    call('in_worker'); done.set(); time.sleep(60)\n"
        "context = multiprocessing.get_context('fork')\n"
        "worker = context.Process(target=work, args=[done := context.Event()])\n"
        "worker.start(); done.wait(); worker.terminate(); worker.join()\n"
        "assert worker.exitcode == -15\n"
        "print(flush=True); input()\n"
    )
    with running(tmp_path, source) as path:
        pass
    rec = inspector.load(path)
    assert [call.function for call in rec.calls] == ["in_worker"]
    assert sorted(note.split()[0] for note in rec.notes) == ["Process", "The"]
    (tmp_path / "job.py").write_text(CALL + "call('alone')")
    command("run", "job.py")
    assert [call.function for call in inspector.load(path).calls] == ["alone"]
    assert sorted(os.listdir(tmp_path)) == ["job.inspector", "job.py"]


def functions_in(path):
    return [call.function for call in inspector.load(path).calls]


def run_job(command, folder, source, *options, **more):
    (folder / "job.py").write_text(CALL + source)
    return command("run", *options, "job.py", **more)


@pytest.mark.slow
def test_a_growing_file_that_ends_in_zeros_reads_as_cut_there(tmp_path):
    with running(tmp_path, CALL + "call('a'); call('b'); print(flush=True); input()") as path:
        whole = path.read_bytes()
    for size in range(whole.rindex(b"\x1f\x8b\x08"), len(whole) + 1):
        path.write_bytes(whole[:size] + bytes(4096))
        assert functions_in(path) in (["a"], ["a", "b"])
    assert functions_in(path) == ["a", "b"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["raise SystemExit(2)", "pass"])
def test_a_run_that_compiles_nothing_leaves_the_earlier_recording(tmp_path, command, ending):
    run_job(command, tmp_path, "call('yesterday')")
    done = run_job(command, tmp_path, ending)
    assert functions_in(tmp_path / "job.inspector") == ["yesterday"]
    assert "still the earlier recording" in done.stderr and "inspector: saved" not in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["job.inspector", "job.py"]


@pytest.mark.slow
def test_a_run_that_fails_or_is_killed_keeps_the_earlier_one_beside_it(tmp_path, command):
    run_job(command, tmp_path, "call('yesterday')")
    done = run_job(command, tmp_path, "call('today'); 1 / 0")
    assert "job.inspector.bak" in done.stderr
    assert functions_in(tmp_path / "job.inspector.bak") == ["yesterday"]
    assert functions_in(tmp_path) == ["today"]
    for _ in range(2):
        run_job(command, tmp_path, "import os; os._exit(1)")
    assert functions_in(tmp_path / "job.inspector.bak") == ["today"]


@pytest.mark.slow
def test_an_empty_rank_does_not_bring_back_the_rank_of_another_run(tmp_path, command):
    rank = {"env": os.environ | {"RANK": "1", "WORLD_SIZE": "2"}}
    run_job(command, tmp_path, "call('yesterday')", **rank)
    run_job(command, tmp_path, "pass", **rank)
    assert functions_in(tmp_path / "job.rank1.inspector") == []
    assert functions_in(tmp_path / "job.rank1.inspector.bak") == ["yesterday"]


@pytest.mark.slow
def test_two_runs_at_once_get_a_file_each(tmp_path, command):
    (tmp_path / "job-2.inspector").write_text("taken")
    with running(tmp_path, CALL + "call('first'); print(flush=True); input()") as path:
        done = run_job(command, tmp_path, "call('second')")
    assert f"saved {tmp_path / 'job-3.inspector'}" in done.stderr
    assert functions_in(path) == ["first"]
    assert functions_in(tmp_path / "job-3.inspector") == ["second"]


@pytest.mark.slow
def test_a_checkpoint_is_not_replaced_whenever_it_is_written(tmp_path, command):
    source = "call('a'); file = open('model.pt', 'w'); call('b'); file.write('weights')"
    done = run_job(command, tmp_path, source, "-o", "model.pt")
    assert f"saved {tmp_path / 'model-2.inspector'}" in done.stderr
    assert functions_in(tmp_path / "model-2.inspector") == ["a", "b"]
    done = run_job(command, tmp_path, "print('ran')", "-o", "model.pt")
    assert (done.returncode, done.stdout) == (2, "") and "is not a recording" in done.stderr
    assert (tmp_path / "model.pt").read_text() == "weights"


def test_a_full_disk_is_reported_at_once_and_not_tried_on_every_call(tmp_path, command):
    source = (
        "import resource, sys\n"
        "from inspector.storage.document import Writer\n"
        "tries, whole = [], Writer.whole\n"
        "Writer.whole = lambda *given: (tries.append(1), whole(*given))[1]\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, -1))\n"
        "for number in range(300): call(f'f{number}')\n"
        "print('looped', len(tries), file=sys.stderr, flush=True)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))\n"
    )
    warning, looped, saved = run_job(command, tmp_path, source).stderr.splitlines()[:3]
    assert "cannot save" in warning and "file too large" in warning
    assert int(looped.split()[1]) < 30 and "saved" in saved
    assert len(functions_in(tmp_path / "job.inspector")) == 300
