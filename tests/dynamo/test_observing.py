import contextlib
import dis
import gc
import logging.handlers
import random
import subprocess
import sys
import tracemalloc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo import config

import inspector
from inspector.compat.torch import hits, private
from inspector.dynamo import calls, limits, plans
from inspector.observe import hub
from inspector.observe.upstream import Private
from inspector.rerun.capture import Capture
from inspector.settings import settings

X = torch.ones(4)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.proj(x).relu()


def outcomes(rec):
    return [call.outcome for call in rec.calls]


@pytest.mark.slow
def test_results_and_compiles_are_the_same_with_and_without():
    def run(recorder):
        torch._dynamo.reset()
        torch.manual_seed(0)
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph.code)
            return graph

        def step(x, scale):
            y = x + torch.rand(())
            return y * scale if y.sum() > 5 else y

        compiled = torch.compile(step, backend=backend)
        with recorder():
            results = [compiled(torch.ones(n), s).tolist() for n in (2, 6, 1) for s in (1, 2.0)]
        return results, graphs

    assert run(inspector.record) == run(contextlib.nullcontext)


def test_every_hook_is_restored():
    import pytensor  # noqa: F401

    def hooks():
        present = (n for n in Private.declared if n.module.startswith(("torch", "pyt")))
        names = {str(n): n.get() for n in present if n.exists()}
        callback = getattr(torch._C._dynamo.eval_frame, "get_bytecode_debugger_callback", dict)()
        handlers = [
            h for h in logging.getLogger("torch.__trace").handlers if "inspector" in repr(type(h))
        ]
        return (
            {key: value for key, value in names.items() if callable(value)},
            callback,
            handlers,
            list(sys.meta_path),
        )

    with inspector.record():
        torch.compile(lambda x: x + 1, backend="eager")(X)
    before = hooks()
    with pytest.raises(ZeroDivisionError), inspector.record():
        assert hooks() != before
        raise ZeroDivisionError
    assert hooks() == before
    assert not any(before[1:3])


def test_without_the_callback_hits_are_seen_and_graphs_are_put_back(monkeypatch):
    def graphs():
        return {name: each for name, each in globals().items() if name.startswith("__compiled_fn")}

    monkeypatch.setattr(hits, "has_free_callback", lambda: False)
    compiled = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)
    compiled(X)
    before = graphs()
    with inspector.record() as rec:
        compiled(X), compiled(X.double()), compiled(X.double()), compiled(X)
    assert [call.outcome for call in rec.calls] == ["hit", "recompile", "hit", "hit"]
    assert rec.calls[0].compilations == rec.calls[3].compilations != rec.calls[2].compilations
    assert before.items() <= graphs().items()
    assert not [each for each in graphs().values() if hasattr(each, "undo")]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_recording_keeps_no_tensor_or_module(backend):
    net, tensors = Net(), [torch.ones(4), torch.ones(4), torch.ones(2, 4)]
    references = [weakref.ref(each) for each in (net, net.proj.weight, *tensors)]
    compiled = torch.compile(net, backend=backend)
    with inspector.record() as rec:
        for tensor in tensors:
            compiled(tensor)
        del tensor, tensors
        gc.collect()
        assert [reference() for reference in references[2:]] == [None] * 3
    del net, compiled
    torch._dynamo.reset()
    gc.collect()
    assert [reference() for reference in references[:2]] == [None] * 2
    assert rec.compilations[0].stages["aten"].nodes


def test_modules_methods_and_module_compile():
    class Model:
        @torch.compile(backend="eager")
        def predict(self, x):
            return x * 2

    in_place = Net()
    in_place.compile(backend="eager")
    builtins = [torch.compile(m, backend="eager") for m in (torch.nn.ReLU(), torch.nn.Tanh())]
    with inspector.record() as rec:
        for compiled in (in_place, Model().predict, *builtins):
            compiled(X), compiled(X)
    assert outcomes(rec) == ["compile", "hit"] * 4
    names = ["Net.forward", "Model.predict", "ReLU.forward", "Tanh.forward"]
    assert [call.function for call in rec.calls[::2]] == names


@pytest.mark.slow
def test_entries_from_before_the_recording():
    compiled = torch.compile(lambda signal: signal.sin() + 1)
    compiled(X)
    with inspector.record() as rec:
        compiled(X), compiled(torch.ones(6))
    assert outcomes(rec) == ["hit", "recompile"]
    old, new = rec.compilations
    assert rec.calls[0].compilations == [old] and new.previous == old.id
    assert {"dynamo", "inductor", "kernels"} <= old.stages.keys()
    assert old.related("dynamo", "sin")["kernels"]
    assert "before recording" in rec.notes[0]


def test_a_call_lists_the_entries_that_ran():
    def clip(x):
        if x.sum() > 0:
            return x.sin()
        return x.cos()

    compiled = torch.compile(clip, backend="eager")
    with inspector.record() as rec:
        for x in (X, -X, X, -X):
            compiled(x)
    head, sine, cosine = rec.compilations
    assert [call.compilations for call in rec.calls] == [[head, sine], [head, cosine]] * 2
    assert all(call.seconds > 0 for call in rec.calls)


def test_errors_are_calls_but_a_handled_exception_is_not():
    def fail(x, really):
        x = x + 1
        torch._dynamo.graph_break()
        if really:
            raise KeyError("boom")
        return x

    compiled = torch.compile(fail, backend="eager")
    with inspector.record() as rec:
        try:
            compiled(X, True)
        except KeyError:
            compiled(X, False), compiled(X, False)
    assert outcomes(rec) == ["error", "hit", "hit"]
    assert rec.calls[0].error == "KeyError: 'boom'"


def test_errors_and_nested_calls_among_repeated_hits():
    pick = torch.compile(lambda x, index: x[index] + 1, backend="eager")
    inner = torch.compiler.disable(lambda *args: pick(*args))
    outer = torch.compile(lambda x: inner(x, good), backend="eager")
    good, bad = torch.tensor([0]), torch.tensor([99])
    ways = {"h": lambda: pick(X, good), "e": lambda: pick(X, bad), "n": lambda: outer(X)}
    ways["h"](), ways["n"]()
    order = random.Random(0).choices("hen", (4, 1, 1), k=200)
    with inspector.record() as rec:
        for each in order:
            with contextlib.suppress(IndexError):
                ways[each]()
    assert outcomes(rec) == ["error" if each == "e" else "hit" for each in order]


def test_calls_that_take_turns_are_each_logged_as_their_own():
    def sine(x):
        return x.sin()

    def cosine(x):
        return x.cos()

    compiled = [torch.compile(fn, backend="eager", dynamic=False) for fn in (sine, cosine)]
    ways = [(fn, torch.ones(size)) for fn in compiled for size in (2, 3)]
    order = [0, 1, 2, 3] * 10 + [0, 0, 2] * 10 + random.Random(0).choices(range(4), k=100)
    with inspector.record() as rec:
        for fn, x in map(ways.__getitem__, order):
            fn(x)
    assert [call.compilations for call in rec.calls] == [[rec.compilations[n]] for n in order]


def test_the_first_hook_of_a_program_is_noticed_after_many_repeats(monkeypatch):
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    net = Net()
    compiled = torch.compile(net, backend="eager")
    with inspector.record() as rec:
        for _ in range(5):
            compiled(X)
        net.proj.register_forward_hook(lambda *_: None)
        compiled(X)
    assert "ignored_hook" in [finding.kind for finding in rec.findings]


def test_a_hook_on_another_instance_is_noticed_after_many_repeats():
    plain, hooked = Net(), Net()
    hooked.proj.register_forward_hook(lambda *_: None)
    compiled = [torch.compile(net, backend="eager") for net in (plain, hooked)]
    with inspector.record() as rec:
        for _ in range(5):
            compiled[0](X)
        compiled[1](X)
    assert outcomes(rec)[-1] == "hit"
    assert "ignored_hook" in [finding.kind for finding in rec.findings]


def watching():
    return Capture().watching()


@contextlib.contextmanager
def past_the_limit():
    @torch.compile(backend="eager")
    def compiled(x, word):
        return x + len(word)

    with mock.patch.object(limits, "EXPLAINED_CALLS", 2), config.patch(recompile_limit=1):
        yield [compiled(X, word) for word in ("a", "bb", "ccc", "dddd")]


@contextlib.contextmanager
def asking_for_a_method():
    class Generator(Net):
        def generate(self):
            return self(X)

    yield torch.compile(Generator(), backend="eager").generate


@pytest.mark.parametrize(
    ("block", "logged"),
    [(hub.muted, []), (partial(hub.call, "outer"), ["outer"]), (watching, ["<lambda>"] * 3)],
)
def test_a_block_around_repeated_hits_is_heeded(block, logged):
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    with inspector.record() as rec:
        for _ in range(5):
            compiled(X)
        with block():
            watchers = list(calls.watchers)
            for _ in range(3):
                compiled(X)
    assert [call.function for call in rec.calls[5:]] == logged
    assert all(each.count == 3 for each in watchers)


@pytest.mark.parametrize(
    "earlier",
    [
        contextlib.nullcontext,
        hub.muted,
        partial(hub.call, "outer"),
        watching,
        past_the_limit,
        asking_for_a_method,
    ],
)
def test_a_repeated_hit_takes_no_frame_and_no_ids(earlier, monkeypatch):
    """Each of those runs the audit hooks, which cost more than all the rest of a hit."""
    compiled, asked = torch.compile(lambda x: x + 1, backend="eager"), []

    def frame(depth, original=sys._getframe):
        asked.append("frame")
        return original(depth + 1)

    with inspector.record(), monkeypatch.context() as patch:
        with earlier():
            pass
        for _ in range(100):
            compiled(X)
        private.skip_code(frame.__code__)
        patch.setattr(sys, "_getframe", frame)
        for module in (calls, plans):
            patch.setattr(module, "id", lambda each: asked.append("id") or id(each), raising=False)
        compiled(X)
    assert asked == []


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it logs no bytecode")
@pytest.mark.parametrize("is_shared", [False, True])
def test_torch_prints_bytecode_only_for_another_listener(is_shared, monkeypatch):
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    printed, other = [], logging.handlers.BufferingHandler(10_000)
    monkeypatch.setattr(dis.Bytecode, "dis", lambda each: printed.append(each) or "RESUME")
    monkeypatch.setattr(private.trace_log.get(), "handlers", [other] * is_shared)
    with inspector.record() as rec:
        torch.compile(broken, backend="eager")(X)
    assert rec.breaks and len(printed) == 2 * is_shared
    assert [record.payload for record in other.buffer].count("RESUME") == 2 * is_shared


def test_a_hit_takes_few_bytes():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    with inspector.record() as rec:
        compiled(X), compiled(X)
        tracemalloc.start()
        for _ in range(5000):
            compiled(X)
        held = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, "*/inspector/*")]
        )
        tracemalloc.stop()
    assert len(rec.calls) == 5002
    assert sum(trace.size for trace in held.traces) / 5000 < 32


def test_old_detail_is_dropped_at_the_cap(monkeypatch):
    monkeypatch.setattr(settings, "max_compilations", 2)
    compiled = torch.compile(lambda x, tag: x + len(tag), backend="eager")
    with inspector.record() as rec:
        for tag in "abcd":
            compiled(X, tag)
    assert [bool(each.stages) for each in rec.compilations] == [False, False, True, True]
    assert rec.calls[1].causes and "max_compilations" in rec.notes[0]
    assert "4 calls" in str(rec)


@pytest.mark.slow
def test_a_compiler_imported_inside_the_recording_is_observed():
    program = """
import sys, inspector
with inspector.record() as rec:
    assert not {"torch", "pytensor"} & sys.modules.keys()
    import torch
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    # Enough for Python to specialize the bytecode that calls our hook.
    for _ in range(200):
        compiled(torch.ones(2))
assert len(rec.calls) == 200
assert "inspector" not in repr(sys.meta_path) + repr(torch._dynamo.__loader__)
print(rec.calls[0].outcome, rec.notes)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "compile []\n", done.stderr


def test_the_public_surface():
    records = "Break Call Cause Check Compilation Dispatch Finding Location Mutation Node OpSchema"
    functions = "record last peek load would_recompile mode check trace jit schema explore"
    functions += " profile Profile Timing Proof compare Comparison tune Trial Tuning"
    others = "register_functional_op Recording Stage InspectorError"
    assert sorted(inspector.__all__) == sorted(f"{records} {functions} {others}".split())
    assert all(callable(getattr(inspector, name)) for name in inspector.__all__)


def test_none_of_dynamos_weak_references_outlives_a_reset():
    """Its callback would raise when the code is freed."""

    def fleeting(x):
        return x + 1

    def trackers():
        callbacks = (each.__callback__ for each in weakref.getweakrefs(fleeting.__code__))
        return [each for each in callbacks if each and "Tracker" in each.__qualname__]

    with inspector.record():
        torch.compile(fleeting, backend="eager")(X)
    assert trackers()
    torch._dynamo.reset()
    assert not trackers()
