"""Profiles of real compiles. A slow step is planted by moving the clock, so no test is timed."""

import collections
import copy
import itertools
import json
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from torch import nn

import inspector
from inspector.dynamo import calls
from inspector.profiling import clocks, measuring, sampler, trials
from inspector.rerun import timing
from inspector.views.graph.heat import Heat
from inspector.views.panels import profile as panel

X = torch.ones(64, 32)
# Its lock marks it as a service, which `profile` does not put back after each call.
planted = SimpleNamespace(seconds=0.0, lock=threading.Lock())


@pytest.fixture(autouse=True)
def quick_with_a_movable_clock(monkeypatch):
    def now():
        return time.perf_counter() + planted.seconds

    monkeypatch.setattr(measuring, "_SECONDS", 0.01)
    for module in (timing, clocks, measuring):
        monkeypatch.setattr(module, "perf_counter", now)
    for module in (calls, sampler):
        monkeypatch.setattr(module, "perf_counter_ns", lambda: int(now() * 1e9))


@torch.library.custom_op("profiled::spend", mutates_args=())
def spend(x: torch.Tensor, forward: float, backward: float) -> torch.Tensor:
    planted.seconds += forward
    return x.clone()


spend.register_fake(lambda x, forward, backward: torch.empty_like(x))
spend.register_autograd(
    lambda ctx, grad: (spend(grad, ctx.seconds, 0.0), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "seconds", inputs[2]),
)


def layer(x, w):
    product = x @ w
    wave = product.sin()
    return wave + 1


def only(rec):
    (profile,) = rec.profiles
    return profile


def by_code(timings):
    return {each.location.code: each for each in timings if each.location}


def assert_adds_up(profile):
    in_kernels = sum(each.seconds for each in profile.kernels)
    assert in_kernels + profile.outside_seconds == pytest.approx(profile.seconds)
    assert sum(each.seconds for each in profile.lines) == pytest.approx(in_kernels)
    assert sum(each.seconds for each in profile.outside) == pytest.approx(profile.outside_seconds)
    for timings in (profile.kernels, profile.lines, profile.modules):
        assert [t.seconds for t in timings] == sorted((t.seconds for t in timings), reverse=True)


@pytest.mark.slow
def test_real_calls_are_timed_with_no_recompile_and_the_same_results():
    compiled, w = torch.compile(layer), torch.ones(32, 16)
    expected = compiled(X, w)
    with inspector.record(profile=True) as rec:
        results = [compiled(X, w) for _ in range(9)]
    assert [call.outcome for call in rec.calls] == ["hit"] * 9
    assert all(each.equal(expected) for each in results)
    profile = only(rec)
    assert (profile.function, profile.eager_seconds, profile.speedup) == ("layer", None, None)
    assert by_code(profile.lines).keys() == {
        "product = x @ w",
        "wave = product.sin()",
        "return wave + 1",
    }
    assert_adds_up(profile)


def test_a_kernel_has_its_bytes_and_flops_and_a_share_of_the_limit():
    profile = only(inspector.profile(layer, X, torch.ones(32, 16)))
    kernels = by_code(profile.kernels)
    product, fused = kernels["product = x @ w"], kernels["wave = product.sin()"]
    assert (product.flops, product.bytes) == (2 * 64 * 32 * 16, 4 * (64 * 32 + 32 * 16 + 64 * 16))
    assert (fused.flops, fused.bytes) == (2 * 64 * 16, 2 * 4 * 64 * 16)
    assert 0 < product.of_limit <= 1 and fused.limit == "memory"
    lines = by_code(profile.lines)
    assert lines["wave = product.sin()"].seconds == pytest.approx(fused.seconds * 10 / 11)


@pytest.mark.slow
def test_a_kernel_that_adds_at_an_index_is_charged_mostly_to_that_line():
    def pool(x, index):
        wave = x.tanh()
        total = torch.zeros(8, 16).index_add(0, index, wave)
        return total.relu()

    profile = only(inspector.profile(pool, torch.ones(64, 16), torch.arange(64) % 8))
    assert all(each.location for each in profile.lines)
    assert "index_add" in profile.lines[0].location.code
    assert profile.kernels[0].bytes >= 64 * 16 * 4


@pytest.mark.slow
def test_a_write_into_a_large_cache_counts_only_what_is_written():
    def store(cache, at, row):
        cache[at] = row * 2

    arguments = torch.zeros(4096, 16), torch.tensor([3]), torch.ones(1, 16)
    (kernel,) = only(inspector.profile(store, *arguments)).kernels
    assert kernel.bytes == 8 + 2 * 16 * 4


@pytest.mark.slow
@pytest.mark.parametrize("look_up", [torch.embedding, lambda table, rows: table[rows]])
def test_a_lookup_reads_only_its_rows(look_up):
    table, rows = torch.ones(500, 16), torch.tensor([3])
    (kernel,) = only(inspector.profile(lambda *given: look_up(*given), table, rows)).kernels
    assert kernel.bytes == 8 + 2 * 16 * 4
    assert kernel.flops <= 2 * 16


@pytest.mark.slow
def test_symbolic_sizes_count_with_their_real_values():
    profile = only(inspector.profile(torch.compile(layer, dynamic=True), X, torch.ones(32, 16)))
    assert by_code(profile.kernels)["product = x @ w"].flops == 2 * 64 * 32 * 16


@pytest.mark.slow
def test_profiling_changes_no_cache_key():
    def keyed(x):
        return x.cos() * 3

    torch.compile(keyed)(X)
    torch._dynamo.reset()
    with inspector.record(profile=True) as rec:
        torch.compile(keyed)(X)
    assert rec.compilations[0].disk_cache == "hit"
    assert rec.profiles == [] and "needs a call that compiles nothing" in rec.notes[0]


@pytest.mark.slow
def test_a_long_run_traces_few_of_its_calls(monkeypatch):
    traced, original = [], sampler._time_lines
    monkeypatch.setattr(sampler, "_time_lines", lambda *a: traced.append(1) or original(*a))
    compiled = torch.compile(lambda x: x + 1)
    with inspector.record(profile=True):
        for _ in range(5000):
            compiled(X)
    assert 5 < len(traced) < 60


class Planted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(32, 32), nn.Linear(32, 4)

    def forward(self, x):
        x = self.first(x).relu()
        x = spend(x, 100.0, 0.0)
        x = spend(x * 2, 0.0, 300.0)
        return self.last(x)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_a_slow_line_ranks_first_in_both_modes_and_both_passes(cache):
    profile = only(inspector.profile(Planted(), X, backward=True))
    first, second = profile.lines[:2]
    assert (first.location.code, second.location.code) == (
        "x = spend(x * 2, 0.0, 300.0)",
        "x = spend(x, 100.0, 0.0)",
    )
    assert (first.eager_seconds, second.eager_seconds) == pytest.approx((300, 100), rel=0.02)
    assert (first.seconds, second.seconds) == pytest.approx((300, 100), rel=0.02)
    assert profile.is_tie and profile.break_even is None and profile.backward
    assert {each.name for each in profile.modules} == {"first", "last"}
    assert all(each.seconds and each.eager_seconds for each in profile.modules)
    assert_adds_up(profile)


def test_a_share_of_a_fused_kernel_is_marked_as_an_estimate():
    rec = inspector.profile(layer, X, torch.ones(32, 16))
    estimated = {each.location.code: each.estimated for each in only(rec).lines if each.seconds}
    assert estimated == {"product = x @ w": 0, "wave = product.sin()": 1, "return wave + 1": 1}
    assert "(wave = product.sin()): ≈" in str(rec) and "(product = x @ w): ≈" not in str(rec)
    assert str(panel.profile(rec._journal)).count("estimated share of fused kernels") == 2
    heat = Heat(rec.compilations[0], rec.profiles)
    for node in rec.compilations[0].stages["dynamo"].nodes[2:-1]:
        keys = {("dynamo", node.name), (node.location.file, node.location.line)}
        assert keys & heat.estimated == (set() if node.op == "matmul" else keys)


def test_calls_that_another_process_holds_up_are_not_autograds_overhead(monkeypatch):
    count, backward = itertools.count(), trials._WithBackward.__call__

    def held_up(call):
        planted.seconds += 10.0 if next(count) % 3 == 0 else 0.0
        return backward(call)

    monkeypatch.setattr(trials._WithBackward, "__call__", held_up)
    monkeypatch.setattr(timing.Timer, "batch_size", lambda timer, trial: (3, 1.0))
    x = X.clone().requires_grad_()
    profile = only(inspector.profile(lambda x: spend(x, 1.0, 1.0), x, backward=True))
    assert profile.outside_seconds < 0.1 * profile.seconds


@pytest.mark.slow
def test_torchs_own_layers_are_named_and_kept_apart():
    inner = nn.Sequential(collections.OrderedDict(out=nn.Linear(16, 8)))
    rec = inspector.profile(nn.Sequential(nn.Linear(32, 16), nn.ReLU(), inner), X)
    profile, names = only(rec), {"layer 0 (Linear)", "layer 1 (ReLU)", "layer 2.out (Linear)"}
    assert {each.name for each in profile.lines if each.seconds and each.eager_seconds} == names
    assert {each.layer for each in profile.kernels} == names
    assert {each.layer for each in profile.at_peak} <= names and profile.at_peak
    for shown in (str(rec), str(panel.profile(rec._journal))):
        assert "linear.py line" not in shown and "layer 2.out (Linear)" in shown


def test_our_own_code_around_an_eager_call_is_charged_to_nothing():
    (profile,) = inspector.profile(torch.compile(lambda x: x + 1, backend="eager"), X).profiles
    assert profile.lines and all(line.location for line in profile.lines)


def test_a_backward_pass_in_the_users_own_loop_is_timed():
    model = torch.compile(Planted())
    with inspector.record(profile=True) as rec:
        for _ in range(6):
            model(X).sum().backward()
    profile = only(rec)
    assert profile.backward and profile.kernels[0].stage == "backward_kernels"
    assert (profile.seconds, profile.kernels[0].seconds) == pytest.approx((400, 300), rel=0.02)
    assert_adds_up(profile)


def slow_in(mode):
    def function(x):
        return spend(x, 300.0 if torch.compiler.is_compiling() == mode else 100.0, 0.0)

    return function


def test_the_speed_up_and_the_call_at_which_it_pays():
    rec = inspector.profile(slow_in(False), X)
    profile = only(rec)
    assert profile.speedup == pytest.approx(3, rel=0.02) and not profile.is_tie
    assert profile.spread[0] <= profile.speedup <= profile.spread[1]
    assert profile.break_even == 1 and rec.findings == []
    assert "faster than eager" in str(rec)


def test_a_kernel_that_is_slower_than_eager_is_named():
    rec = inspector.profile(slow_in(True), X)
    found = {each.kind: each for each in rec.findings}
    assert found.keys() == {"slower_than_eager", "never_pays"}
    assert found["slower_than_eager"].seconds == pytest.approx(200, rel=0.02)
    assert "spend" in found["slower_than_eager"].location.code


@torch.compiler.disable
def dawdle(seconds):
    planted.seconds += seconds


@pytest.mark.slow
def test_python_between_graphs_is_told_apart():
    def broken(x):
        x = x.sin()
        dawdle(50.0)
        return x.cos()

    profile = only(inspector.profile(broken, X))
    assert len(profile.compilations) == len(profile.kernels) == 2
    outside = {each.kind: each.seconds for each in profile.outside}
    assert outside["between"] == pytest.approx(50, rel=0.02)
    assert_adds_up(profile)


def test_eager_code_after_the_last_graph_is_not_called_guards():
    eagerly = torch.compiler.disable(lambda y: spend(y, 1.0, 0.0))
    (profile,) = inspector.profile(lambda x: eagerly(x.sin()), X).profiles
    assert max(profile.outside, key=lambda each: each.seconds).kind == "between"


@pytest.mark.slow
def test_memory_at_the_peak_and_saved_for_backward():
    def chain(x, w):
        hidden = x @ w
        wave = hidden.sin()
        return (wave @ w).sum()

    x, w, size = torch.ones(256, 32), torch.ones(32, 32, requires_grad=True), 4 * 256 * 32
    with torch.no_grad():
        profile = only(inspector.profile(chain, x, w))
    # Eager keeps all three; inductor takes the sine in place.
    assert profile.peak_bytes == pytest.approx(2 * size, abs=16)
    assert profile.eager_peak_bytes == pytest.approx(3 * size, abs=16)
    assert sum(each.bytes for each in profile.at_peak) == profile.peak_bytes == max(profile.memory)
    assert profile.saved_for_backward == []
    profile = only(inspector.profile(chain, x, w, backward=True))
    assert by_code(profile.saved_for_backward)["hidden = x @ w"].bytes == size
    assert profile.eager_saved_bytes == 2 * size


@pytest.mark.slow
def test_parameters_buffers_gradients_and_random_state_stay():
    model = nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Dropout())
    model(X).sum().backward()
    before, gradient = copy.deepcopy(model.state_dict()), model[0].weight.grad.clone()
    random = torch.get_rng_state()
    assert only(inspector.profile(model, X, backward=True)).kernels
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.grad.equal(gradient) and torch.get_rng_state().equal(random)


def test_a_plain_function_or_module_keeps_an_empty_cache():
    for fn in (slow_in(True), Planted()):
        inspector.profile(fn, X)
        with inspector.record() as rec:
            torch.compile(fn, backend="eager")(X)
        assert rec.calls[0].outcome == "compile" and "forward" not in vars(fn)


@pytest.mark.slow
def test_arguments_that_are_written_are_copied_for_each_call():
    seen, x = [], torch.zeros(4)

    def bump(x, log):
        log.append(1)
        return x.add_(1)

    assert only(inspector.profile(bump, x, kwargs={"log": seen})).speedup
    assert seen == [] and x.sum() == 0


@pytest.mark.slow
def test_a_debuggers_trace_function_comes_back():
    def debugger(*_):
        return None

    compiled, before = torch.compile(lambda x: x + 2), sys.gettrace()
    compiled(X)
    with inspector.record(profile=True):
        sys.settrace(debugger)
        for _ in range(3):
            compiled(X)
        found = sys.gettrace()
        sys.settrace(before)
    assert found is debugger


def test_another_backend_has_totals_and_says_why_it_has_no_kernels():
    profile = only(inspector.profile(torch.compile(slow_in(False), backend="aot_eager"), X))
    assert profile.speedup == pytest.approx(3, rel=0.02)
    assert (profile.kernels, profile.peak_bytes, profile.outside_seconds) == ([], None, None)
    assert "`aot_eager` has no kernels" in profile.note


def test_a_jit_function():
    profile = only(inspector.profile(inspector.jit(layer), X, torch.ones(32, 16)))
    assert by_code(profile.lines)["product = x @ w"].eager_seconds
    assert_adds_up(profile)


@pytest.mark.parametrize("target", ["torch", "jax"])
@pytest.mark.slow
@pytest.mark.portable
def test_a_pytensor_function_keeps_its_shared_variables(target):
    x, total = pt.vector("x"), pytensor.shared(np.zeros(3))
    wave = pt.sin(x) * 2
    fn = pytensor.function([x], wave, updates={total: total + x}, mode=inspector.mode(target))
    profile = only(inspector.profile(fn, np.ones(3)))
    assert profile.speedup and np.asarray(total.get_value()).tolist() == [0, 0, 0]
    if target == "torch":
        assert any(t.seconds and t.eager_seconds for t in profile.lines if t.location)
    else:
        assert "no kernels" in profile.note


@pytest.mark.parametrize(
    ("fn", "args", "options", "message"),
    [
        (
            layer,
            (X, X),
            {},
            "layer cannot be timed: it fails in eager mode.*shapes cannot be multiplied",
        ),
        (lambda x, lock: x + 1, (X, threading.Lock()), {}, "`lock` cannot be copied"),
        (lambda x: x + 1, (X,), {"backward": True}, "no backward pass to time"),
        (lambda x: x + 1, (X.to("meta"),), {}, "`meta`"),
        (3, (), {}, "a function or a module"),
    ],
)
def test_bad_input_gets_one_clear_error(fn, args, options, message):
    with pytest.raises(inspector.InspectorError, match=message):
        inspector.profile(fn, *args, **options)


def test_a_function_that_fails_only_when_compiled():
    compiled = torch.compile(lambda x: x + 1 if x.sum() > 0 else x, fullgraph=True)
    with pytest.raises(inspector.InspectorError, match="raises when it is compiled"):
        inspector.profile(compiled, X)


def test_an_open_recording_sets_the_compile_against_the_users_own_calls():
    compiled = torch.compile(slow_in(True))
    with inspector.record() as rec:
        for _ in range(4):
            compiled(X)
        inspector.profile(compiled, X)
    (slower,) = [each for each in rec.findings if each.kind == "slower_than_eager"]
    assert slower.seconds == pytest.approx(4 * 200, rel=0.02)


def test_a_profile_is_saved_whole(tmp_path, facts):
    rec = inspector.profile(Planted(), X, backward=True)
    rec.save(tmp_path / "run.inspector")
    again = inspector.load(tmp_path / "run.inspector")
    assert facts(again) == facts(rec) and str(again) == str(rec)


@pytest.mark.slow
@pytest.mark.portable
def test_the_command_profiles_a_script(tmp_path, command):
    script = "import torch\nf = torch.compile(lambda x: x + 1)\n" + "f(torch.ones(4))\n" * 4
    (tmp_path / "loop.py").write_text(script)
    assert command("run", "--profile", "loop.py").returncode == 0
    (profile,) = json.loads(command("show", "loop.inspector", "--json").stdout)["profiles"]
    assert profile["kernels"][0]["location"]["line"] == 2


@pytest.mark.cuda
def test_on_a_gpu():
    x = torch.ones(4096, 4096, device="cuda")
    profile = only(inspector.profile(layer, x, x))
    assert profile.lines[0].location.code == "product = x @ w"
    assert_adds_up(profile)
