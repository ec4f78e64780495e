"""Each setting on the real compiler: when it is tried, and what its code does."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import inspector
from inspector import Trial, Tuning
from inspector.tuning import settings as s
from inspector.tuning.combinations import Combinations
from inspector.tuning.facts import Facts, Habits
from inspector.tuning.subject import Subject

X = torch.randn(4, 8)
ALL = dict(s.Setting.known)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def by_settings(recording):
    return {" ".join(each.settings): each for each in recording.tunings[0].trials}


def proposals(allow=(), **changes):
    known = dict.fromkeys(("has_plain_results", "is_float32", "has_products"), True)
    unset = ["has_grad", "has_backward", "is_random", "writes_weights", "changes_python_state"]
    known |= dict.fromkeys([*unset, "has_convolutions", "counts_compiling"], False)
    facts = Facts(
        Subject.of(Stack()), Habits(), "cpu", **known, seconds=5e-3, launches=50, graphs=1
    )
    tuning = Tuning("f", [Trial(seconds=1.0)], allow=allow)
    found = Combinations(replace(facts, **changes), {}, lambda _: True).in_order(tuning)
    return list(dict.fromkeys(" ".join(sorted(each)) for each in found))


def test_likely_settings_are_tried_together_and_then_apart():
    found = proposals(allow=("frozen_weights",))
    assert found[:3] == ["compile", "", "cpp_wrapper freezing max_autotune"]
    assert {"cpp_wrapper freezing", "freezing max_autotune", "cpp_wrapper"} <= set(found)
    assert "cpp_wrapper max_autotune" not in found


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"has_backward": True}, "activation_memory_budget"),
        ({"counts_compiling": True}, "blocks"),
        ({"has_symbols": True}, "dynamic"),
        ({"is_random": True}, "fallback_random"),
        ({"seconds": 1e-5}, "function"),
        ({"seconds": 1e-5, "habits": Habits(needs_module=True)}, "forward"),
        ({"break_flags": {"capture_scalar_outputs"}}, "capture_data_dependent"),
        ({"device": "cuda", "is_float32": False}, "cuda_graphs"),
    ],
)
def test_a_setting_is_tried_only_where_it_can_help(changes, key):
    assert key in " ".join(proposals(**changes)).split()
    assert key not in " ".join(proposals()).split()


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"has_grad": True}, "freezing"),
        ({"habits": Habits(changes_weights=True)}, "freezing"),
        ({"has_symbols": True, "habits": Habits(sizes=None)}, "dynamic"),
        ({"device": "cuda", "changes_python_state": True}, "cuda_graphs"),
        ({"device": "cuda", "has_plain_results": False}, "cuda_graphs"),
        ({"device": "cuda", "has_backward": True, "habits": Habits(1, False, True)}, "cuda_graphs"),
    ],
)
def test_a_setting_that_would_harm_is_not_tried_even_if_allowed(changes, key):
    found = proposals(allow=("frozen_weights",), is_float32=False, **changes)
    assert key not in " ".join(found).split()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Block, lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh())])
def test_forward_as_a_function_is_compiled_and_sees_new_weights(only, kind):
    only(s.AsFunction)
    model = kind()
    trial = by_settings(inspector.tune(torch.compile(model, backend="eager"), X))["function"]
    assert trial.code == 'forward = torch.compile(model.forward, backend="eager")'
    with inspector.record() as recording, torch.no_grad():
        (forward := trial.apply(model))(X)
        next(model.parameters()).add_(1)
        torch.testing.assert_close(forward(X), model(X))
    assert len(recording.compilations) == 1


@pytest.mark.slow
@torch.no_grad()
def test_frozen_weights_reach_no_other_function(only):
    only(s.Freezing)
    model, other = Block().eval(), Block().eval()
    recording = inspector.tune(model, X)
    trial, (tuning,) = by_settings(recording)["freezing"], recording.tunings
    assert trial.seconds and not trial.problem and trial is not tuning.best
    assert "must not change" in trial.conditions[0] and trial.kernels and tuning.baseline.kernels
    frozen, plain, before = trial.apply(model), torch.compile(other), model(X)
    frozen(X), plain(X)
    model.linear.weight.add_(1), other.linear.weight.add_(1)
    torch.testing.assert_close(frozen(X), before)
    torch.testing.assert_close(plain(X), other(X))
    assert not torch._inductor.config.freezing


@pytest.mark.slow
def test_dropout_is_compared_under_eagers_draws(only):
    (tuning,) = inspector.tune(nn.Dropout(), X.clone().requires_grad_(), backward=True).tunings
    assert tuning.baseline.verdict in ("equal", "rounding") and tuning.baseline.error < 1e-6


@pytest.mark.slow
def test_a_layout_is_tried_on_the_users_weights_and_taken_back(only):
    only(s.ChannelsLast)
    model, images = nn.Conv2d(4, 4, 3), torch.randn(1, 4, 8, 8)
    model(images).sum().backward()
    held = [(t.data_ptr(), t.stride()) for t in (model.weight, model.weight.grad)]
    compiled = torch.compile(model, backend="eager")
    trial = by_settings(inspector.tune(compiled, images, backward=True))["compile channels_last"]
    assert not trial.problem and trial.seconds
    assert held == [(t.data_ptr(), t.stride()) for t in (model.weight, model.weight.grad)]
    assert trial.apply(model).weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.slow
@torch.no_grad()
def test_blocks_share_one_graph(only):
    only(s.Blocks)
    model = Stack()
    trial = by_settings(inspector.tune(torch.compile(model, backend="eager"), X, calls=5))["blocks"]
    assert trial.code == 'for block in model.layers:\n    block.compile(backend="eager")'
    with inspector.record() as recording:
        model(X)
        trial.apply(model)(X)
    assert [call.outcome for call in recording.calls] == ["compile", "hit", "hit"]


@pytest.mark.slow
def test_bfloat16_shows_its_error_and_gives_float32(only):
    only(s.Bfloat16)
    model = Block()
    trial = by_settings(inspector.tune(torch.compile(model, backend="eager"), X))["bfloat16"]
    assert trial.needs == ("lower_precision",) and 1e-4 < trial.error < 0.05 and not trial.problem
    assert trial.apply(model)(X).dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_an_optimizers_step_is_fused_or_compiled_on_copies(only, device):
    only(s.Compile, s.FusedOptimizer)
    model = Block().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    model(X.to(device)).sum().backward(), optimizer.step()
    before = copy.deepcopy(optimizer.state_dict())
    trials = by_settings(inspector.tune(optimizer.step))
    assert {"", "fused_optimizer"} < trials.keys() and not any(t.problem for t in trials.values())
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)
    trials["fused_optimizer"].apply(optimizer.step)()
    assert inspector.tune(optimizer.step).tunings[0].baseline.error < 1e-4
    assert optimizer.param_groups[0]["fused"] and optimizer.state[model.linear.bias]["step"] == 2


@pytest.mark.slow
@pytest.mark.portable
def test_generate_gets_a_static_cache(only):
    transformers = pytest.importorskip("transformers")
    only(s.StaticCache)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[5, 6, 7]])
    options = {"max_new_tokens": 3, "do_sample": False}
    trial = by_settings(inspector.tune(model.generate, ids, kwargs=options))["static_cache"]
    assert trial.verdict == "equal" and 'cache_implementation="static"' in trial.code
    assert trial.apply(model.generate)(ids, **options).equal(model.generate(ids, **options))


def in_place(model):
    model.compile(backend="eager", dynamic=True)
    return model


def with_forward(model):
    model.forward = torch.compile(model.forward, backend="eager", dynamic=True)
    return model


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.parametrize(
    "compiled",
    [
        lambda model: torch.compile(model, backend="eager", dynamic=True),
        lambda model: torch.compile(model.forward, backend="eager", dynamic=True),
        lambda model: torch.compile(lambda x: model(x), backend="eager", dynamic=True),
        in_place,
        with_forward,
    ],
)
def test_each_way_to_compile_is_kept_changed_or_undone(only, compiled):
    only(s.StaticSizes)
    fn = compiled(Block())
    trials = by_settings(inspector.tune(fn, X))
    assert 'backend="eager", dynamic=False' in trials["dynamic"].code
    assert trials["compile"].compile_seconds == 0 < trials["dynamic"].compile_seconds

    def symbols(fn):
        with inspector.record(fresh=True) as recording:
            fn(X)
        return [bool(each.symbols) for each in recording.compilations]

    assert symbols(fn) == [True]
    assert symbols(trials["dynamic"].apply(fn)) == [False]
    assert symbols(trials["compile"].apply(fn)) == []


@pytest.mark.parametrize("item", [each for each in ALL if each[0] != "edits"], ids=str)
def test_the_code_of_each_setting_is_python(item):
    code = s.recipe_for(Subject.of(Stack()), dict([item])).code()
    assert compile(code, "<pasted>", "exec") and code


@pytest.mark.cuda
@pytest.mark.parametrize("backward", [False, True])
def test_cuda_graphs_overwrite_nothing_of_the_users(only, backward):
    only(s.CudaGraphs, s.MemoryBudget)
    model, x = Stack().cuda(), X.cuda()
    users = torch.compile(lambda x: x.sin(), mode="reduce-overhead")
    for _ in range(3):
        held = users(x)
    with torch.set_grad_enabled(backward):
        recording = inspector.tune(model, x, backward=backward)
        assert not any(each.problem for each in recording.tunings[0].trials)
        torch.testing.assert_close(held, x.sin())
    with torch.no_grad():
        fn = by_settings(recording)["cuda_graphs"].apply(model)
        results = [fn(x + step) for step in range(4)]
        torch.testing.assert_close(results, [model(x + step) for step in range(4)])


@pytest.mark.cuda
def test_tf32_convolutions_in_another_layout_are_only_rounding(only):
    only(s.ChannelsLast)
    layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)
    model, images = nn.Sequential(*layers).cuda(), torch.randn(64, 3, 32, 32, device="cuda")
    (tuning,) = inspector.tune(model, images, backward=True).tunings
    assert len(tuning.trials) > 2 and not any(each.problem for each in tuning.trials)
