"""Whatever goes wrong, the user's program goes on as it would, and the recording stays true."""

import contextlib
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from workload import record_every_hook

import inspector
from inspector.compat.torch import graphs, private
from inspector.dynamo import calls, compiles, global_state, limits
from inspector.dynamo.guards import sizes as size_causes
from inspector.observe import hub

X = torch.ones(4)
EXPECTED = ["compile", "hit", "recompile", "recompile"]


def outcomes(rec):
    return [call.outcome for call in rec.calls]


def compile_(fn, **options):
    return torch.compile(fn, backend="eager", **options)


@pytest.mark.parametrize(
    ("owner", "hook"),
    [
        (calls.Calls, "_first_on_thread"),
        (calls.Calls, "_complete"),
        (calls.Calls, "_add_entries"),
        (limits.LimitWatch, "update"),
        (compiles.Compiles, "_route"),
        (compiles.Compiles, "_finish"),
        (compiles.Compiles, "_add_break"),
        (compiles.Compiles, "add_dispatch"),
        (compiles, "_snapshot_guards"),
        (compiles, "frame_aliases"),
        (compiles, "report_redefinition"),
        (compiles.comparison, "nearest_entry"),
        (global_state, "current"),
        (size_causes, "note_condition"),
        (graphs, "snapshot"),
        (compiles.earlier_entries, "describe_frame"),
        (hub, "log"),
    ],
)
def test_a_fault_in_a_hook_becomes_a_note(owner, hook, monkeypatch):
    def fault(*args, **kwargs):
        raise RuntimeError("injected")

    monkeypatch.setattr(hub, "strict", False)
    monkeypatch.setattr(owner, hook, fault)
    rec = record_every_hook()
    assert str(rec) and all(each.stages is not None for each in rec.compilations)
    assert any("injected" in note for note in rec.notes)
    remaining = iter(EXPECTED)
    assert all(outcome in remaining for outcome in outcomes(rec)), outcomes(rec)
    assert hub.current() is None


def test_a_fault_in_torchs_own_clean_up_reaches_the_program(monkeypatch):
    def fault(depth):
        raise RuntimeError("torch's own")

    compiled = compile_(lambda x: x + 1)
    compiled(X)
    monkeypatch.setattr(hub, "strict", False)
    monkeypatch.setattr(*private.after_call.locate(), fault)
    with inspector.record(), pytest.raises(RuntimeError, match="torch's own"):
        compiled(X)


def test_a_backend_that_raises():
    def broken(graph, inputs):
        raise ValueError("no kernels today")

    with inspector.record() as rec:
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="no kernels today"):
            torch.compile(lambda x: x + 1, backend=broken)(X)
        with torch._dynamo.config.patch(suppress_errors=True):
            assert torch.compile(lambda x: x + 2, backend=broken)(X).sum() == 12
    assert outcomes(rec) == ["error", "eager"]
    for call in rec.calls:
        assert "no kernels today" in call.compilations[0].error
        assert list(call.compilations[0].stages) == ["dynamo"]


def test_fullgraph_failing():
    with inspector.record() as rec, pytest.raises(torch._dynamo.exc.Unsupported):
        compile_(lambda x: x + 1 if x.sum() > 0 else x, fullgraph=True)(X)
    assert outcomes(rec) == ["error"]
    assert [site.kind for site in rec.breaks] == ["data_branch"]


def test_reset_in_mid_recording():
    compiled = compile_(lambda x: x + 1)
    with inspector.record() as rec:
        compiled(X), compiled(X)
        torch._dynamo.reset()
        compiled(X), compiled(X), compiled(X.double())
    assert outcomes(rec) == ["compile", "hit", "compile", "hit", "recompile"]
    first, second, third = rec.compilations
    assert first.id != second.id == third.previous
    assert rec.calls[3].compilations == [second]


def test_stances():
    compiled = compile_(lambda x: x + 1)
    with inspector.record() as rec:
        compiled(X)
        for stance, x in [("force_eager", X), ("eager_on_recompile", X.int()), ("default", X)]:
            with torch.compiler.set_stance(stance):
                compiled(x)
        with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError):
            compiled(X.double())
    assert outcomes(rec) == ["compile", "eager", "eager", "hit", "error"]


def test_nested_and_overlapping_recordings():
    compiled = compile_(lambda x: x + 1)
    first, second = inspector.record(), inspector.record()
    early = first.__enter__()
    compiled(X), compiled(X)
    late = second.__enter__()
    with inspector.record() as inner:
        compiled(X)
    compiled(X.double())
    first.__exit__(None, None, None)
    compiled(X)
    second.__exit__(None, None, None)
    assert outcomes(early) == ["compile", "hit", "hit", "recompile"]
    assert outcomes(inner) == ["hit"] and len(inner.compilations) == 1
    assert outcomes(late) == ["hit", "recompile", "hit"]


def test_threads_keep_their_calls_apart():
    def sine(x):
        return x.sin()

    def cosine(x):
        return x.cos()

    def repeat(compiled):
        for _ in range(300):
            compiled(X)

    threads = [threading.Thread(target=repeat, args=(compile_(fn),)) for fn in (sine, cosine)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with inspector.record() as rec:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert sorted(outcomes(rec)) == ["compile"] * 2 + ["hit"] * 598
    assert all([c.function for c in call.compilations] == [call.function] for call in rec.calls)


@contextlib.contextmanager
def paused_call():
    """Starts a call on another thread. The function given lets it run its second graph and end."""
    inside, go = threading.Event(), threading.Event()
    pause = torch.compiler.disable(lambda: (inside.set(), go.wait()))

    def halves(x):
        x = x.sin()
        pause()
        return x.cos()

    compiled = compile_(halves)
    with ThreadPoolExecutor(1) as pool:
        go.set(), pool.submit(compiled, X).result(), go.clear(), inside.clear()
        future = pool.submit(compiled, X)
        inside.wait()
        try:
            yield lambda again=0: (
                go.set(),
                future.result(),
                [pool.submit(compiled, X).result() for _ in range(again)],
            )
        finally:
            go.set()


def test_a_call_that_was_running_before_the_recording_lends_no_graph_to_another():
    with paused_call() as finish:
        wait = torch.compiler.disable(finish)
        with inspector.record() as rec:
            compile_(lambda x: (x + 1, wait())[0])(X)
    assert [len(call.compilations) for call in rec.calls] == [1]


def test_a_call_that_outlives_its_recording_is_no_call_of_the_next():
    with contextlib.ExitStack() as stack:
        with inspector.record():
            finish = stack.enter_context(paused_call())
        with inspector.record() as rec:
            finish(again=2)
    assert outcomes(rec) == ["hit", "hit"]


def test_each_change_is_noticed_after_many_repeats():
    @compile_
    def compiled(x):
        return x + 1

    @compile_
    def other(x):
        return x + 2

    def repeat(function=compiled):
        for _ in range(5):
            function(X)

    with inspector.record() as rec:
        repeat(), repeat(other), repeat()
        with inspector.record() as inner:
            repeat()
        repeat()
        with hub.muted():
            repeat()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(repeat, other).result()
        repeat()
    first, second = rec.compilations
    expected = [first, second, first, first, first, second, first]
    assert [call.compilations for call in rec.calls] == [[e] for e in expected for _ in range(5)]
    assert outcomes(inner) == ["hit"] * 5
    assert [run.count for run in rec._journal.calls.runs] == [1, 24, 1, 9]
    starts = [call.started for call in rec.calls]
    assert starts == sorted(starts)


@pytest.mark.skipif(not private.before_no_frames.exists(), reason="this torch runs it eagerly")
def test_fullgraph_finding_no_frame_is_an_error_of_that_function():
    def skipped(x):
        return x + 1

    private.skip_code(skipped.__code__)
    with inspector.record() as rec, pytest.raises(RuntimeError, match="no compiled frames"):
        compile_(skipped, fullgraph=True)(X)
    assert [(call.function, call.outcome) for call in rec.calls] == [("skipped", "error")]


def test_dynamo_as_a_context_manager_is_no_call():
    compiled = compile_(lambda x: x + 1)
    with inspector.record() as rec:
        with torch._dynamo.config.patch(raise_on_ctx_manager_usage=False):
            context = torch._dynamo.optimize("eager")
            context.__enter__(), (lambda x: x * 2)(X), context.__exit__(None, None, None)
        compiled(X), compiled(X)
    assert outcomes(rec) == ["compile", "hit"]
    assert [len(call.compilations) for call in rec.calls] == [1, 1]


def test_a_compiled_function_calling_another_is_one_call():
    inner = compile_(lambda x: x.sin())
    hidden = torch.compiler.disable(lambda x: inner(x))
    outer = compile_(lambda x: hidden(inner(x) + 1) * 2)
    with inspector.record() as rec:
        outer(X), outer(X), inner(X)
    assert outcomes(rec) == ["compile", "hit", "hit"]
    assert [len(call.compilations) for call in rec.calls] == [3, 3, 1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_run_without_hooks():
    double = compile_(lambda x: x * 2)

    def collate(items):
        return double(torch.tensor(items)), bool(hub.journals)

    with inspector.record() as rec:
        loader = torch.utils.data.DataLoader(
            [1.0, 2.0], num_workers=2, collate_fn=collate, multiprocessing_context="fork"
        )
        batches = [(double(batch).item(), observed) for batch, observed in loader]
    assert batches == [(4, False), (8, False)]
    assert outcomes(rec) == ["compile", "hit"]


def run_python(program, **environment):
    done = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.mark.slow
def test_the_users_own_logs_still_work(tmp_path):
    program = """
import torch, inspector
f = torch.compile(lambda x: x + 1, backend="eager")
with inspector.record() as rec:
    f(torch.ones(2))
    torch._logging.set_logs(graph_breaks=True)
    f(torch.ones(3))
print(*[call.outcome for call in rec.calls], rec.notes)
"""
    done = run_python(program, TORCH_LOGS="recompiles", TORCH_TRACE=str(tmp_path))
    assert done.stdout == "compile recompile []\n"
    assert "Recompiling function" in done.stderr
    assert len(inspector.load(tmp_path).compilations) == 2


INTERRUPTS = """
import random, signal, torch, inspector
from concurrent.futures import ThreadPoolExecutor
from torch._C._dynamo.eval_frame import set_eval_frame

armed = False
def interrupt(*_):
    global armed
    if armed:
        armed = False
        raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)

def repeat(action):
    # Torch swallows an interrupt that lands in a guard, so do not wait for the exception.
    while armed:
        action()

def under_fire(action, longest):
    global armed
    try:
        armed = True
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, longest))
        repeat(action)
    except BaseException:
        # Torch itself can be cut short before it turns frame evaluation off.
        set_eval_frame(None)

def make():
    namespace = {}
    exec(f"def fresh(x): return x.cos() + {rng.random()}", namespace)
    return torch.compile(namespace["fresh"], backend="eager")

def hit():
    global finished
    steady(x)
    finished += 1

torch._dynamo.eval_frame.skip_code(interrupt.__code__)
rng, x, finished = random.Random(0), torch.ones(4), 0
steady = torch.compile(lambda x: x.sin() + 1, backend="eager")
with inspector.record() as rec:
    steady(x)
    for _ in range(300):
        under_fire(hit, 0.002)
    returned = sum(call.outcome != "error" for call in rec.calls[1:])
    assert finished <= returned <= finished + 300, (finished, returned)
    assert not rec.notes, rec.notes
    for _ in range(100):
        under_fire(lambda: make()(x), 0.03)
    # An interrupted compile can leave torch's own state on this thread broken, with or without us.
    logged = len(rec.calls)
    with torch.compiler.set_stance("eager_on_recompile"), ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: steady(x).equal(x.sin() + 1)).result()
    assert [call.function for call in rec.calls[logged:]] == ["<lambda>"]
assert not rec._journal.compiling and inspector.observe.hub.current() is None
assert str(rec) and [each.stages for each in rec.compilations]
print("whole")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs interval timers")
def test_hundreds_of_interrupts():
    assert run_python(INTERRUPTS).stdout == "whole\n"


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.notebook
def test_an_interrupt_in_a_real_kernel():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(startup_timeout=120)
    printed = []

    def run(code, interrupt_on=None):
        def watch(message):
            if message["msg_type"] == "stream":
                printed.append(message["content"]["text"])
                if interrupt_on and interrupt_on in printed[-1]:
                    manager.interrupt_kernel()

        return client.execute_interactive(code, output_hook=watch, timeout=300)["content"]

    try:
        run(
            "%load_ext inspector\nimport torch\nf = torch.compile(lambda x: x + 1, backend='eager')"
        )
        # Torch swallows an interrupt that lands in a guard, so the cell keeps asking for one.
        cell = "%%inspect -o rec\nx = f(torch.ones(2))\nwhile 1:\n  print('going', flush=True)"
        cell += "\n  for _ in range(200_000): f(x)"
        assert run(cell, interrupt_on="going")["ename"] == "KeyboardInterrupt"
        while (reply := run("print(rec.calls[0].outcome, f(torch.ones(2)).sum().item())"))[
            "status"
        ] == "aborted":
            pass
        assert reply["status"] == "ok" and "compile 4.0" in "".join(printed)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
