"""Experiments under CUDA graphs, with static addresses, hidden writes and too little memory."""

import ctypes
import gc
from contextlib import nullcontext
from textwrap import dedent
from types import SimpleNamespace

import numpy as np
import pytest
import simulated_graphs
import torch
import torch._dynamo.testing
from simulated_graphs import Memory, counts, launch_add, out_of_memory
from torch import nn
from torch._inductor.cudagraph_trees import MarkStepBox

import inspector
from inspector.compat.torch import configs
from inspector.tuning.settings import Eager, Edits, Setting

X = torch.linspace(-1, 1, 12).view(3, 4)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """No test here depends on a time."""
    monkeypatch.setattr("inspector.fixing.gains.loss", lambda proof, is_cut_short: "")
    monkeypatch.setattr("inspector.rerun.replay._SECONDS", 0)
    monkeypatch.setattr("inspector.profiling.measuring._SECONDS", 0)
    monkeypatch.setattr("inspector.tuning.search._ROUND_SECONDS", 0)
    monkeypatch.setattr("inspector.tuning.search._FINAL_SECONDS", 0)
    monkeypatch.setattr("inspector.rerun.timing._BATCH_SECONDS", 1e-3)
    monkeypatch.setattr(Setting, "known", {(e.key, e.value): e for e in (Edits, Eager)})
    monkeypatch.setattr("inspector.fixing.unseen._SECONDS", 0)
    with configs.restored():
        yield


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setattr("inspector.devices.may_hold_graphs", lambda: True)
    with simulated_graphs.graphs() as keywords:
        yield SimpleNamespace(device="cpu", keywords=keywords)


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def graphs(request):
    if request.param == "simulated":
        return request.getfixturevalue("simulated")
    return SimpleNamespace(device="cuda", keywords={"mode": "reduce-overhead"})


@pytest.fixture
def cell(shell, monkeypatch):
    """Runs a cell under a flag, with some variables, and gives its recording."""
    monkeypatch.setattr(inspector.Recording, "_ipython_display_", lambda self: None)

    def run(flag, text, **names):
        shell.user_ns.update(names, nn=nn)
        shell.run_cell(
            f"%%inspect {flag}\n{dedent(text).strip()}", store_history=True
        ).raise_error()
        return inspector.last()

    return run


def is_proven(recording):
    return any(each.proof for each in recording.findings)


def is_merged(module):
    """Whether the graph holds a branch that an edit has brought into it."""
    return "torch.where" in module.code or "higher_order.cond" in module.code


def reasons(recording):
    repair = recording._journal.repair
    return f"{repair.note} {repair.skipped} {repair.attempts}"


# Outputs that a replay overwrites or invalidates.


def test_the_simulation_overwrites_a_result_in_place(simulated):
    compiled = torch.compile(lambda x: x + 1, **simulated.keywords)
    *_, first, second = (compiled(X + step) for step in range(4))
    assert first is second and first._version == 0 and first.equal(X + 3 + 1)


@pytest.mark.slow
@pytest.mark.notebook
def test_a_large_result_is_compared_after_each_replay(simulated, cell):
    """The backend gets only the edited graph wrong, and the last input alone shows that."""
    backend = simulated.keywords["backend"]

    def wrong_once_merged(module, inputs):
        if is_merged(module):
            for node in module.graph.find_nodes(op="call_function", target=torch.relu):
                node.target = torch.abs
            module.recompile()
        return backend(module, inputs)

    text = """
    @torch.compile(backend=backend)
    def clip(x, limit):
        if limit.sum() > 1:
            x = x / 2
        return torch.relu(x)
    for sign in (1, 1, 1, -1):
        total = clip(torch.full((101, 1000), sign * 1.0), torch.ones(2)).sum().item()
    """
    recording = cell("--fix", text, backend=wrong_once_merged)
    assert not is_proven(recording) and "`result`" in reasons(recording)


TRAINING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
    def forward(self, x):
        if x.sum() > 1:
            x = x / 2
        return self.layer(x).square().mean()
net = Net().to(graphs.device)
compiled = torch.compile(net, **graphs.keywords)
for step in range(4):
    loss = compiled(torch.full((3, 4), step + 1.0, device=graphs.device))
    net.zero_grad()
    loss.backward()
    net.first = vars(net).get("first", loss)
    expected = net.layer.weight.grad.clone()
"""


@pytest.mark.slow
@pytest.mark.notebook
def test_an_edit_is_proven_though_the_program_holds_invalidated_outputs(graphs, cell, shell):
    recording = cell("--fix", TRAINING, graphs=graphs)
    assert is_proven(recording), reasons(recording)
    assert shell.user_ns["net"].layer.weight.grad.equal(shell.user_ns["expected"])


def test_check_passes_over_an_invalidated_argument_that_is_not_read():
    simulated_graphs.invalidate(last := X.clone())
    assert inspector.check(torch.compile(lambda x, last: x + 1, backend="eager"), X, last).ok


@pytest.mark.slow
@pytest.mark.notebook
def test_tune_compares_gradients_that_a_later_replay_overwrites(graphs, cell):
    text = """
    layer = nn.Linear(4, 4).to(graphs.device)
    compiled = torch.compile(lambda x: layer(x).square().mean(), **graphs.keywords)
    for step in range(3):
        layer.zero_grad()
        compiled(torch.full((3, 4), step + 1.0, device=graphs.device)).backward()
    """
    (tuning,) = cell("--tune", text, graphs=graphs).tunings
    assert not tuning.baseline.problem and tuning.baseline.verdict in ("equal", "rounding")


@pytest.mark.parametrize("experiment", [inspector.check, inspector.profile, inspector.tune])
def test_an_experiment_overwrites_no_result_of_the_users(graphs, experiment):
    compiled, x = torch.compile(lambda x: x.sin(), **graphs.keywords), X.to(graphs.device)
    for _ in range(3):
        held = compiled(x)
    experiment(compiled, x + 1)
    torch.testing.assert_close(held, x.sin())


@pytest.mark.parametrize("experiment", [inspector.profile, inspector.tune])
@pytest.mark.parametrize("is_marked", [False, True])
def test_a_forward_pass_alone_is_replayed_and_not_recorded_each_time(
    simulated, experiment, is_marked
):
    if is_marked:
        torch.compiler.cudagraph_mark_step_begin()
    experiment(torch.compile(nn.Linear(4, 4), **simulated.keywords), X)
    assert counts["recorded"] == 1 and counts["replayed"] > 5 and counts["shut down"] == 1
    assert MarkStepBox.mark_step_counter == -is_marked


def test_a_fresh_recording_leaves_the_programs_graphs_able_to_run(simulated):
    layer = nn.Linear(4, 4)
    with inspector.record(fresh=True):
        torch.compiler.cudagraph_mark_step_begin()
        loss = torch.compile(layer, **simulated.keywords)(X).sum()
    assert not counts["shut down"] and loss.isfinite()
    assert MarkStepBox.mark_step_counter == -1


# Static addresses.


def add_to(x, cache):
    return cache.add_(x) * 2


def test_an_argument_with_a_guarded_address_compiles_once():
    torch._dynamo.mark_static_address(cache := torch.zeros(3, 4), guard=True)
    compiled = torch.compile(add_to, backend=(backend := torch._dynamo.testing.CompileCounter()))
    inspector.profile(compiled, X, cache)
    assert backend.frame_count == 1 and not cache.any()
    assert compiled(X, cache).equal(2 * X) and backend.frame_count == 1


def test_a_static_argument_still_shares_memory_with_its_view():
    def note(cache, row):
        cache.add_(1)
        assert row.sum() == 4 * cache[0, 0]
        return row * 2

    torch._dynamo.mark_static_address(cache := torch.zeros(3, 4), guard=True)
    assert inspector.check(torch.compile(note, backend="eager"), cache, cache[0]).ok
    assert not cache.any()


@pytest.mark.parametrize("holder", ["argument", "object", "parameter"])
def test_a_static_argument_is_recorded_for_once(simulated, holder):
    cache = nn.Parameter(torch.zeros(3, 4), False) if holder == "parameter" else torch.zeros(3, 4)
    if holder != "parameter":
        torch._dynamo.mark_static_address(cache, guard=False)
    if holder == "object":
        fn, given = lambda x, held: add_to(x, held.layers[0]), SimpleNamespace(layers=[cache])
    else:
        fn, given = add_to, cache
    inspector.profile(torch.compile(fn, **simulated.keywords), X, given)
    assert counts["recorded"] == 1 and not cache.any()


@pytest.mark.slow
@pytest.mark.notebook
def test_calls_with_a_guarded_address_are_replayed_for_a_fix(cell, shell):
    text = """
    @torch.compile(backend="eager")
    def step(x, cache):
        if x.sum() > 1:
            x = x / 2
        return cache.add_(x) * 2
    cache = torch.zeros(3)
    torch._dynamo.mark_static_address(cache, guard=True)
    for _ in range(3):
        step(torch.ones(3), cache)
    """
    recording = cell("--fix", text)
    assert is_proven(recording), reasons(recording)
    assert shell.user_ns["cache"].tolist() == [1.5] * 3


# Writes that pass no dispatcher.


class Launching(nn.Module):
    def __init__(self, launch):
        super().__init__()
        self.launch, self.step = launch, nn.Parameter(torch.ones(4), requires_grad=False)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.launch(self.total, self.step)
        return x * self.total


def triton_launch():
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # Triton looks a kernel's names up among its globals.

    @triton.jit
    def add(target, source):
        at = tl.arange(0, 4)
        tl.store(target + at, tl.load(target + at) + tl.load(source + at))

    def launch(target, source):
        add[(1,)](target, source)

    return torch.compiler.disable(launch)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_plain_launchs_write_is_undone(device):
    model = Launching(launch_add if device == "cpu" else triton_launch()).to(device)
    result = inspector.check(torch.compile(model, backend="aot_eager"), X.to(device))
    assert not model.total.any() and result.ok, result
    assert "data_ptr" not in vars(torch.Tensor)


@pytest.mark.parametrize("view", [lambda t: t.numpy(), np.asarray, np.from_dlpack])
def test_a_write_through_an_array_is_undone(view):
    @torch.compiler.disable
    def launch(target, source):
        ctypes.memset(view(target).ctypes.data, 63, target.nbytes)

    model = Launching(launch)
    result = inspector.check(torch.compile(model, backend="eager"), X)
    assert not model.total.any() and result.ok, result
    assert "numpy" not in vars(torch.Tensor)


@pytest.mark.parametrize("experiment", [inspector.check, inspector.profile, inspector.tune])
def test_a_call_that_replays_the_users_own_graph_is_refused(monkeypatch, experiment):
    class Graph:
        def replay(self):
            replays.append(self)

    replays = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    launch = torch.compiler.disable(lambda *_: Graph().replay())
    with pytest.raises(inspector.InspectorError, match="replays a `Graph`, whose writes"):
        experiment(torch.compile(Launching(launch), backend="eager"), X)
    assert not replays
    launch()
    assert replays


def test_a_weight_that_a_launch_only_reads_is_not_taken_for_written():
    from inspector.rerun.sandbox import explored

    sandbox, run = explored(Launching(launch_add), [X], {}, "")
    assert not sandbox.writes_weights and len([n for n in run.values if "total" in n]) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_sync_batch_norms_statistics_are_undone(device):
    mean, variance = torch.zeros(4, device=device), torch.ones(4, device=device)

    @torch.compiler.disable
    def gather(x):
        own, sizes = x[:1].exp(), x.new_full((1,), 3)
        gathered = torch.batch_norm_gather_stats_with_counts
        return gathered(x, own, own, mean, variance, 0.1, 1e-5, sizes)[0]

    with simulated_graphs.sync_batch_norm_kernel() if device == "cpu" else nullcontext():
        result = inspector.check(
            torch.compile(lambda x: x - gather(x), backend="eager"), X.to(device)
        )
    assert not mean.any() and variance.eq(1).all() and result.ok, result


# Random numbers.


@pytest.mark.slow
@pytest.mark.notebook
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_merging_two_graphs_with_dropout_is_proven(cell, device):
    text = """
    @torch.compile(backend=backend)
    def noisy(x, limit):
        x = nn.functional.dropout(x, 0.5)
        if limit.sum() > 1:
            x = x / 2
        return nn.functional.dropout(x, 0.5)
    for _ in range(2):
        result = noisy(torch.ones(64, device=device), torch.ones(2, device=device))
    """
    backend = simulated_graphs.seeded_per_graph if device == "cpu" else "inductor"
    recording = cell("--fix", text, backend=backend, device=device)
    assert is_proven(recording), reasons(recording)


# Memory.


@pytest.fixture
def memory():
    """Python's collector is off, so that what is freed is freed by us."""
    gc.disable()
    yield Memory()
    gc.enable()


def test_a_batch_is_copied_without_its_data_set():
    @torch.compiler.disable
    def alone(x):
        assert x.untyped_storage().nbytes() == x.nbytes
        return x

    batch = torch.empty(20_000, 1000)[8:16].zero_()
    assert inspector.check(torch.compile(lambda x: alone(x) + 1, backend="eager"), batch).ok


@pytest.mark.parametrize(
    "rows",
    [[(0, 8), (1, 9)], [(4, 8), (0, 20_000)], [(0, 20_000), (4, 8)], [(0, 2), (6, 9), (1, 7)]],
)
def test_batches_that_overlap_in_a_data_set_still_share_memory(rows):
    from inspector.rerun.copies import Copier

    data = torch.zeros(20_000, 301)
    batches = [data[start:end] for start, end in rows]
    copies = list(map(Copier(), batches))
    for step, each in enumerate(copies):
        each.add_(10**step)
    assert not data.any()
    for step, each in enumerate(batches):
        each.add_(10**step)
    assert all(map(torch.equal, copies, batches))


@pytest.mark.slow
def test_out_of_memory_is_no_mismatch():
    def full(module, inputs):
        def run(*args):
            raise out_of_memory()

        return run

    result = inspector.check(torch.compile(lambda x: x + 1, backend=full), X)
    assert "ran out of memory" in result.message and "first differs" not in result.message


@pytest.mark.parametrize("room", [1, 5])
@pytest.mark.parametrize("experiment", [inspector.check, inspector.profile, inspector.tune])
def test_out_of_memory_frees_what_an_experiment_took(memory, experiment, room):
    allocate = torch.compiler.disable(lambda x: (memory.track(x), memory.allocate(x))[1])
    compiled = torch.compile(lambda x: allocate(x + 1) * allocate(x + 2), backend="eager")
    memory.room = room
    try:
        told = experiment(compiled, X)
    except Exception as error:
        told = error  # A notebook keeps it, with its traceback.
    assert getattr(told, "verdict", None) != "wrong" and not memory.held, told
    memory.room = 2
    assert compiled(X).equal((X + 1) * (X + 2))


def test_a_watched_program_goes_on_after_a_comparison_ran_out_of_memory(memory):
    @torch.compiler.disable
    def allocate(x):
        if x is not X:
            memory.track(x)
            raise out_of_memory()
        return x

    compiled = torch.compile(lambda x: allocate(x) + 1, backend="eager")
    with inspector.record(check=True) as recording:
        for _ in range(3):
            assert compiled(X).equal(X + 1) and not memory.held
    assert any("it ran out of memory" in note for note in recording.notes)
    assert not [each for each in recording.findings if each.kind == "mismatch"]


@pytest.mark.slow
@pytest.mark.notebook
@pytest.mark.parametrize("is_in_backward", [False, True])
def test_an_edit_that_runs_out_of_memory_is_not_said_to_change_a_call(cell, is_in_backward):
    def fail(*_):
        raise out_of_memory()

    def full_once_merged(module, inputs):
        def run(*args):
            (result,) = module(*args)
            result.register_hook(fail) if is_in_backward else fail()
            return (result,)

        return run if is_merged(module) else module

    text = """
    @torch.compile(backend=backend)
    def clip(x):
        if x.sum() > 1:
            x = x / 2
        return x + 1
    clip(torch.ones(3, requires_grad=True)).sum().backward()
    """
    recording = cell("--fix", text, backend=full_once_merged)
    assert not is_proven(recording) and "`clip` ran out of memory" in reasons(recording)
    assert "It changes" not in reasons(recording)


def test_copies_of_calls_are_freed_when_there_is_no_memory_for_another(memory, monkeypatch):
    from inspector.rerun.capture import Capture
    from inspector.rerun.copies import Copier

    monkeypatch.setattr(Copier, "_tensor", lambda self, tensor: memory.allocate(tensor))
    compiled, capture, memory.room = torch.compile(lambda x: x + 1, backend="eager"), Capture(), 2
    with inspector.record(), capture.watching():
        for _ in range(5):
            assert compiled(X).equal(X + 1)
        assert not memory.held
    assert not capture.calls and "no memory" in str(capture.refused)
