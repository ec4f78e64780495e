import subprocess
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import inspector
from inspector.rerun.accuracy import Exact, judge
from inspector.rerun.float64 import Float64
from inspector.rerun.sandbox import Sandbox

on_2_13 = pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="needs torch 2.13")


def behind(change):
    """A backend whose results go through `change`."""
    return lambda module, _: lambda *inputs: change(module(*inputs), inputs)


@pytest.mark.slow
def test_equal_rounding_wrong_and_not_compared():
    def verdict(factor):
        backend = behind(lambda results, _: [each * factor for each in results])
        return inspector.check(torch.compile(lambda x: x.sin(), backend=backend), torch.ones(3))

    equal, rounding, wrong = map(verdict, (1, 1 + 3e-7, 1.01))
    assert [e.verdict for e in (equal, rounding, wrong)] == ["equal", "rounding", "wrong"]
    assert equal and rounding and not wrong and "float64" in rounding.message
    assert wrong.results[0].compiled.relative == pytest.approx(0.01, rel=1e-3)
    assert wrong.results[0].eager.relative < 1e-7
    assert inspector.check(lambda x: 3, torch.ones(3)).verdict == "not_compared"


@pytest.mark.slow
@on_2_13
def test_eager_is_the_worse_side_where_its_epsilon_underflows():
    def normalize(rows):
        power = rows.square().mean(-1, keepdim=True)
        guarded = power + 1e-9
        return rows * guarded.rsqrt()

    result = inspector.check(normalize, torch.tensor([[1.0, 2.0], [0.0, 0.0]]).half())
    assert result.verdict == "rounding" and "eager is the less accurate" in result.message
    assert result.node.location.code == "guarded = power + 1e-9"
    assert (result.results[0].eager.non_finite, result.results[0].compiled.non_finite) == (2, 0)
    assert "begins here" in result._repr_mimebundle_()["text/html"]


def test_the_float64_twin_follows_views_writes_draws_and_gradients():
    def fn(x):
        y = x / 3
        y[1:].mul_(x[:-1]).add_(1e-9)
        return (y * (torch.rand(4, dtype=torch.float32) > 0.3)).cumsum(0)

    x = torch.linspace(1, 2, 4).bfloat16()
    sandbox = Sandbox(fn, [x.clone().requires_grad_()], {})
    sandbox.eager(fn)
    got = sandbox.in_float64(fn)
    wanted = Sandbox(fn, [x.double().requires_grad_()], {}).eager(fn)
    torch.testing.assert_close(got.values, wanted.values, rtol=1e-14, atol=0)
    torch.testing.assert_close(got.gradients, wanted.gradients, rtol=1e-6, atol=0)


@pytest.mark.slow
def test_a_write_that_no_mode_sees_cannot_make_eager_look_wrong():
    def fn(x):
        y = x / 3
        if not torch.compiler.is_compiling():
            y.numpy()[0] += 1
        return y * 2

    assert inspector.check(torch.compile(fn, backend="eager"), torch.ones(3)).verdict == "wrong"


@torch.library.custom_op("verdicts::narrow", mutates_args=[])
def narrow(x: torch.Tensor) -> torch.Tensor:
    return x.float() * 2


narrow.register_fake(torch.empty_like)
slightly_off = behind(lambda results, _: [each * (1 + 3e-7) for each in results])


def test_an_operation_with_no_float64_form_is_named_and_is_no_mismatch():
    result = inspector.check(
        torch.compile(lambda x: narrow(x), backend=slightly_off), torch.ones(3)
    )
    assert result.verdict == "rounding" and "verdicts.narrow" in result.notes[0]


@pytest.mark.slow
def test_running_out_of_memory_is_no_mismatch(monkeypatch):
    def greedy(*_):
        return torch.empty(2**50)

    result = inspector.check(torch.compile(torch.sin, backend=behind(greedy)), torch.ones(3))
    assert result.verdict == "not_compared" and "out of memory" in result.message
    monkeypatch.setattr(Float64, "_add_twin", greedy)
    result = inspector.check(torch.compile(torch.sin, backend=slightly_off), torch.ones(3))
    assert result.verdict == "rounding" and "out of memory" in result.notes[0]


@pytest.mark.parametrize("mask", [0, -1e9])
def test_eagers_error_excuses_its_like_and_nothing_else(mask):
    generator = np.random.default_rng(0)
    true = generator.normal(size=4000)
    eager, compiled = (true + generator.normal(size=4000) * 0.01 for _ in range(2))
    if mask:
        true[1000:], eager[1000:], compiled[1000:] = mask, mask * 1.002, mask * 1.002
    exact = Exact(true, "bfloat16", max(-mask, 4))
    assert judge(eager, compiled, "float32", (), exact).mismatch is None
    compiled[7] += 0.5
    assert judge(eager, compiled, "float32", (), exact).mismatch


def test_a_small_steady_error_in_16_bits_is_wrong():
    backend = behind(lambda results, _: [each * 1.02 for each in results])
    x = torch.linspace(1, 2, 100).bfloat16()
    assert inspector.check(torch.compile(torch.exp, backend=backend), x).verdict == "wrong"


@pytest.mark.slow
def test_a_sound_network_under_autocast_is_rounding():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.LayerNorm(64), nn.Linear(64, 4))
    with torch.autocast("cpu", torch.bfloat16):
        assert inspector.check(net, torch.randn(16, 32)).verdict == "rounding"


@pytest.mark.slow
def test_near_ties_in_16_bits_may_go_either_way():
    torch.manual_seed(0)
    scores = torch.randn(512, 32).bfloat16()
    tipped = lambda module, _: lambda x: module(x.float() + torch.linspace(0, 2e-3, 32))  # noqa: E731
    compiled = torch.compile(lambda x: (x + 0.1).argmax(-1), backend=tipped)
    assert inspector.check(compiled, scores).verdict == "rounding"
    shifted = torch.compile(compiled, backend=behind(lambda results, _: [results[0] + 1]))
    assert inspector.check(shifted, scores).verdict == "wrong"


def test_a_fault_that_the_users_own_backend_does_not_have_is_none():
    def fn(x):
        return checkpoint(lambda v: nn.functional.dropout(v.sin()), x, use_reentrant=False)

    x = torch.linspace(0, 1, 64, requires_grad=True)
    assert inspector.check(torch.compile(fn, backend="aot_eager"), x).ok


@pytest.mark.slow
def test_backward_runs_outside_the_callers_autocast():
    def precise(x, w):
        with torch.autocast("cpu", enabled=False):
            return x @ w

    torch.manual_seed(0)
    args = [torch.randn(8, 8, requires_grad=True) for _ in range(2)]
    with torch.autocast("cpu", torch.bfloat16):
        result = inspector.check(torch.compile(precise, backend="aot_eager"), *args)
    assert (result.verdict, result.stage) == ("wrong", "aten")
    assert result.node.location.code == "return x @ w"
    assert "backward_pass_autocast = 'off'" in result.workaround and result.workaround_cost > 0


@pytest.mark.slow
@on_2_13
def test_a_dropped_tangent_is_wrong_and_is_a_finding():
    compiled = torch.compile(lambda position: position * position)
    with inspector.record() as rec, forward_ad.dual_level():
        compiled(dual := forward_ad.make_dual(torch.ones(3), torch.ones(3)))
        result = inspector.check(compiled, dual)
    assert "tangent of `result` is missing" in result.message and "aot_eager" in result.workaround
    assert "`position` is a dual tensor" in rec.findings[0].message


def test_a_result_that_shares_memory_with_an_input():
    compiled = torch.compile(lambda x: x * 1, backend=behind(lambda _, inputs: inputs))
    result = inspector.check(compiled, torch.ones(3))
    assert "`result` now shares memory with `x`" in result.message
    assert ".clone()" in result.workaround


def test_a_result_that_a_later_call_overwrites():
    kept = torch.empty(3)
    backend = behind(lambda results, _: [kept.copy_(results[0])])
    result = inspector.check(torch.compile(lambda x: x + 1, backend=backend), torch.ones(3))
    assert "`result` of call 2 now shares memory with `result` of call 1" in result.message


def test_state_that_goes_wrong_only_on_a_later_call_and_is_put_back():
    class Warming(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = 0

        def forward(self, x):
            self.steps += not torch.compiler.is_compiling() or self.steps < 1
            return x * self.steps

    result = inspector.check(torch.compile(net := Warming(), backend="eager"), torch.ones(3))
    assert result.verdict == "wrong" and "of call 2" in result.message and net.steps == 0


@pytest.mark.slow
@on_2_13
def test_a_wrong_gradient_gets_its_forward_line_and_the_buffer():
    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.full((4,), 4.0))

        def forward(self, x):
            scaled = x.sin() * (self.gain + 1)
            self.gain.mul_(0.5)
            return scaled + 1

    compiled = torch.compile(Decaying(), backend="aot_eager")
    result = inspector.check(compiled, torch.ones(4, requires_grad=True))
    assert result.node.location.code.startswith("scaled =") and result.workaround
    assert "writes `self.gain`" in result.message


@pytest.mark.slow
def test_a_wrong_gradient_gets_the_draw_that_was_made_again():
    def redrawing(module, _):
        return lambda *x: checkpoint(module, *x, use_reentrant=False, preserve_rng_state=False)

    def fn(x):
        noise = torch.rand_like(x)
        noisy = x * noise
        return noisy + 1

    result = inspector.check(torch.compile(fn, backend=redrawing), torch.ones(9).requires_grad_())
    assert result.node.location.code == "noisy = x * noise"
    line = fn.__code__.co_firstlineno + 1
    assert f"random draw at test_verdicts.py line {line}" in result.message


@pytest.mark.slow
def test_a_fault_that_extra_outputs_hide_is_found_by_cutting():
    def fusing(module, inputs):
        for node in module.graph.find_nodes(op="call_method", target="cos"):
            if len(node.args[0].users) == 1 and node.args[0].target == "exp":
                node.target = "sin"
        module.recompile()
        return module

    def fn(x):
        grown = (x + 1).tanh().exp()
        wave = grown.cos()
        return (wave * 2).sum()

    code = fn.__code__
    result = inspector.check(torch.compile(fn, backend=fusing), torch.ones(3))
    assert result.node.location.code == "wave = grown.cos()" and "grown = " in result.message
    assert result.workaround.endswith("torch._dynamo.graph_break()\nwave = grown.cos()")
    assert fn.__code__ is code and "run_eagerly" not in globals()


@pytest.mark.slow
def test_a_cut_keeps_the_contexts_around_its_nodes_and_leaves_none_open():
    def doubling(module, inputs):
        for node in module.graph.find_nodes(op="call_function", target=torch.mm):
            if node.meta["example_value"].dtype == torch.bfloat16:
                node.target = lambda a, b: (c := a @ b) + (c - c.detach())
        module.recompile()
        return module

    def fn(x):
        with torch.no_grad():
            scale = x.cos()
        with torch.autocast("cpu", torch.bfloat16):
            product = torch.mm(x.sin(), scale)
        return product.float().exp()

    result = inspector.check(torch.compile(fn, backend=doubling), torch.eye(3, requires_grad=True))
    assert result.node.location.code.startswith("product =")
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


@pytest.mark.slow
def test_one_option_is_preferred_to_an_edit():
    def flip(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            node.target = torch.ops.aten.sub.Tensor

    def shift(x):
        return x + 1

    with torch._inductor.config.patch(post_grad_custom_post_pass=flip):
        result = inspector.check(torch.compile(shift), torch.ones(2))
        assert eval(result.workaround)(torch.ones(2)).tolist() == [2, 2]
    assert "options={'post_grad_custom_post_pass': None}" in result.workaround


def test_a_stale_entry_gets_the_line_that_read_the_stale_value():
    settings = {"gain": 2}
    gain = torch.compiler.assume_constant_result(lambda: settings["gain"])

    def fn(x):
        y = x.sin()
        y = y * gain()
        return y + 1

    (compiled := torch.compile(fn, backend="aot_eager"))(torch.ones(3))
    settings["gain"] = 3
    result = inspector.check(compiled, torch.ones(3))
    assert result.node.location.code == "y = y * gain()" and "reset" in result.workaround


@pytest.mark.slow
@on_2_13
@pytest.mark.portable
def test_a_repro_is_cut_down_was_seen_to_fail_and_has_data_only_if_asked(tmp_path):
    def fn(x):
        return ((x.abs() + 1).std(1).log() * 2).cumsum(0)

    result = inspector.check(fn, torch.linspace(0, 1e26, 128).view(4, 32))
    with pytest.raises(inspector.InspectorError, match="real_inputs=True"):
        result.repro(script := tmp_path / "repro.py")
    assert not list(tmp_path.iterdir())
    text = result.repro(script, real_inputs=True)
    assert ".std(" in text and "cumsum" not in text and "inspector" not in text
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd="/")
    assert "AssertionError: result 0 has" in ran.stderr
    with pytest.raises(inspector.InspectorError, match="no repro"):
        inspector.check(torch.compile(fn, backend="eager"), torch.ones(3, 3)).repro()


@pytest.mark.slow
@pytest.mark.portable
def test_pytensor_gets_the_same_verdicts():
    x = pt.vector("x", dtype="float32")

    def checked(output, values):
        function = pytensor.function([x], output, mode=inspector.mode())
        return inspector.check(function, np.asarray(values, "float32"))

    assert checked(-x, [1, 2]).verdict == "equal"
    rounding = checked(pt.tanh(x * 0.3) / (x + 7), np.linspace(1, 2, 99))
    assert rounding.verdict == "rounding" and rounding.results[0].compiled.relative < 1e-6
    # As written, `exp` overflows. A rewrite makes it `softplus`.
    better = checked(pt.log(1 + pt.exp(x)), [100])
    assert better.verdict == "rounding" and "FAST_COMPILE is the less accurate" in better.message
