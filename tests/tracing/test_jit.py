import gc
import random
import warnings
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.testing import assert_close

import inspector
from inspector.settings import settings
from inspector.tracing import specialize

pytestmark = pytest.mark.filterwarnings(
    "ignore::inspector.tracing.specialize.SpecializationWarning"
)


def jit(fn, backend="aot_eager", **options):
    return inspector.jit(fn, backend=backend, **options)


def blend(a, b, k, extras):
    if not a.requires_grad:
        a.mul_(2)
    total = a * k + b
    for extra in extras.values() if isinstance(extras, dict) else extras:
        total = total - (1 if extra is None else extra)
    return {"total": total, "kind": type(k).__name__, "same": a is b, "row": b[0]}


def random_call(seed):
    """Each trait is drawn from a few choices, so that a sequence both hits and misses."""
    rng = random.Random(seed // 4)
    torch.manual_seed(seed)
    size, dtype = rng.choice([1, 3]), rng.choice([torch.float32, torch.float64, torch.int64])
    base = (torch.randn(size + 1, size) * 9).to(dtype)
    a = rng.choice([base[:size], base[1:], base[:size].t(), base[1:].clone()])
    b = rng.choice([a, base[1:], base[:size].clone(), base[0].clone()])
    leaves = [t for t in (a, b) if t._base is None and t.is_floating_point() and rng.random() < 0.6]
    for leaf in leaves:
        leaf.requires_grad_()
    extra = torch.ones(size, dtype=dtype)
    extras = rng.choice([[], (extra,), [extra, None], {"p": extra, "q": 2}])
    return (a, b, rng.choice([1, 1.0, True, 2, -0.0]), extras), leaves, rng.random() < 0.8


def observe(fn, seed):
    args, leaves, grad = random_call(seed)
    with torch.set_grad_enabled(grad):
        result = fn(*args)
    tracked = result["total"].requires_grad
    gradients = torch.autograd.grad(result["total"].sum(), leaves) if tracked else ()
    return [result.pop("kind"), result.pop("same"), tracked], [result, args[:2], gradients]


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.parametrize(
    ("backend", "calls"), [("eager", 240), ("aot_eager", 160), ("inductor", 12)]
)
def test_jit_equals_eager_over_random_sequences_of_arguments(backend, calls):
    jitted = jit(blend, backend)
    seeds = random.Random(0).sample(range(calls), calls)
    with inspector.record() as rec:
        for seed in seeds:
            (facts, values), (expected_facts, expected) = (
                observe(jitted, seed),
                observe(blend, seed),
            )
            assert facts == expected_facts, seed
            assert_close(values, expected, msg=lambda text, seed=seed: f"seed {seed}: {text}")
    outcomes = [call.outcome for call in rec.calls]
    assert outcomes.count("hit") >= calls * 3 // 4 and "recompile" in outcomes
    assert all(call.causes for call in rec.calls if call.outcome == "recompile")


x, y = torch.ones(2, 3), torch.ones(2, 3)


@pytest.mark.parametrize(
    ("second", "kind", "name"),
    [
        ((torch.ones(4, 3), y, 1), "shape", "a"),
        ((torch.ones(3), y, 1), "rank", "a"),
        ((torch.ones(3, 2).t(), y, 1), "stride", "a"),
        ((x, y.double(), 1), "dtype", "b"),
        ((x, y.to("meta"), 1), "device", "b"),
        ((x, y.clone().requires_grad_(), 1), "requires_grad", "b"),
        ((x, x, 1), "aliasing", "a and b"),
        ((x, x[:], 1), "aliasing", "a and b"),
        ((x, y, 2), "value", "k"),
        ((x, y, 1.0), "type", "k"),
        ((x, y, True), "type", "k"),
        ((x, None, 1), "type", "b"),
        ((x, [y], 1), "type", "b"),
    ],
)
def test_a_new_specialization_warns_and_names_one_cause(second, kind, name):
    jitted = jit(lambda a, b, k: a * k, "eager")
    with inspector.record() as rec:
        with warnings.catch_warnings(action="error", category=specialize.SpecializationWarning):
            jitted(x, y, 1)
            jitted(x + 1, k=1, b=y)
        [cause] = inspector.would_recompile(jitted, *second)
        with pytest.warns(UserWarning, match=name) as caught:
            jitted(*second)
    assert (cause.kind, cause.name) == (kind, name)
    assert caught[0].filename == __file__
    assert [call.outcome for call in rec.calls] == ["compile", "hit", "recompile"]
    assert rec.calls[2].causes == [cause]
    assert inspector.would_recompile(jitted, *second) == []


def test_nesting_grad_mode_defaults_and_odd_floats():
    jitted = jit(lambda parts, k=1.0: sum(parts) * k, "eager")
    with inspector.record() as rec:
        jitted([x])
        jitted([x], 1.0)
        jitted([x, y])
        with torch.no_grad():
            jitted([x, y])
        for k in (float("nan"), float("nan"), 0.0, -0.0):
            result = jitted([x], k)
    kinds = [[cause.kind for cause in call.causes] for call in rec.calls]
    assert kinds == [[], [], ["container"], ["grad_mode"], ["value"], [], ["value"], ["value"]]
    assert result.signbit().all()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, weight):
        ctx.save_for_backward(weight)
        return value * weight

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0], gradient * 7


WEIGHT = torch.full((3,), 2.0, requires_grad=True)


class Flip(torch.autograd.Function):
    @staticmethod
    def forward(value, factor=3):
        return value

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


flip = Flip.apply


def defined_inside(v):
    class Local(Reverse):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * 5, None

    with torch.no_grad():
        still = flip(v.cos())
    return Local.apply(v, v * 2) * still


def held_still(v):
    with torch.no_grad():
        scale = v.exp()
    return v * scale * v.detach() * v.data


def written_in_place(v):
    made = v * 2
    made[1:].mul_(v[:2])
    return made


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        held_still,
        defined_inside,
        lambda v: flip(v) * v.sin(),
        lambda v: torch.utils.checkpoint.checkpoint(torch.sin, v * WEIGHT, use_reentrant=False),
        written_in_place,
        lambda v: nn.functional.silu(v * WEIGHT),
        lambda v: Reverse.apply(v.sin(), WEIGHT).cos(),
        torch.func.grad(lambda v: v.exp().tanh().sum()),
        lambda v: v * torch.autograd.grad(v.sin().sum(), v)[0],
        lambda v: v[v > 0.15] * v.sum().item(),
    ],
)
def test_gradients_are_those_of_eager(fn, decompose):
    def run(fn):
        v = torch.tensor([0.1, 0.2, 0.3], requires_grad=True)
        result = fn(v)
        return result, torch.autograd.grad(result.sum(), [v, WEIGHT], materialize_grads=True)

    assert_close(run(jit(fn, decompose=decompose)), run(fn))


def test_a_module_trains_and_follows_its_state():
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    jitted, batch = jit(models[0]), torch.randn(4, 3)
    with inspector.record() as rec:
        for step in range(3):
            for model, fn in zip(models, [jitted, models[1]], strict=True):
                model[0].weight = nn.Parameter(torch.eye(3) + step)
                model.train(step < 2)
                fn(batch).pow(3).sum().backward()
            assert_close(*[(m.state_dict(), [p.grad for p in m.parameters()]) for m in models])
    assert [call.outcome for call in rec.calls] == ["compile", "hit", "recompile"]
    assert [cause.name for cause in rec.calls[2].causes] == ["self.training"]
    assert ("self.1.running_mean", "buffer") in {(m.target, m.target_kind) for m in rec.mutations}


LAYER = nn.Linear(3, 2)


def borrowed_loss(parameters):
    return torch.func.functional_call(LAYER, parameters, (x,)).sin().sum()


@pytest.mark.parametrize(
    ("fn", "argument"),
    [
        (torch.func.grad(borrowed_loss), dict(LAYER.named_parameters())),
        (torch.func.jacfwd(lambda v: LAYER(v).sin()), x[0]),
        (lambda v: torch.func.grad(lambda w: (w * v).sin().sum())(LAYER.weight), x[0]),
        (torch.inference_mode()(lambda v: LAYER(v)), x),
        (nn.LSTM(3, 2), x),
        (lambda v: torch.cond(v.sum() > 0, torch.sin, torch.cos, (v,)), x),
        (lambda v: (v.shape, v.max(0), v + torch.tensor([1.0, 2, 3])), x),
    ],
)
def test_transforms_and_library_code_match_eager(fn, argument):
    weight = LAYER.weight
    result, expected = jit(fn)(argument), fn(argument)
    assert_close(result, expected)
    assert str(result).count("Size") == str(expected).count("Size") and LAYER.weight is weight


def test_a_modules_numbers_and_a_captured_tensors_dtype_are_followed():
    leaky, scale = nn.LeakyReLU(0.5), nn.Parameter(torch.ones(()))
    jitted = jit(lambda v, layer: layer(v)[0, 0] * scale, "eager")
    jitted(-x, leaky)
    leaky.negative_slope, scale.data = 0.25, scale.data.double()
    causes = inspector.would_recompile(jitted, -x, leaky)
    assert {cause.name for cause in causes} == {"layer.negative_slope", "scale"}
    assert_close(jitted(-x, leaky), -0.25 * scale)


def test_an_argument_that_is_also_a_global():
    state = torch.ones(2)

    def step(v):
        v.add_(1)
        return v + state

    for first_is_state in (True, False):
        jitted = jit(step)
        for is_state in (first_is_state, not first_is_state):
            state.fill_(1)
            assert jitted(state if is_state else torch.ones(2))[0] == (4 if is_state else 3)


def test_autocast_is_in_the_key_and_leaks_nothing():
    layer = nn.Linear(3, 3)
    jitted = jit(lambda v: layer(v))
    assert jitted(x).dtype == torch.float32
    with torch.autocast("cpu"):
        assert_close(jitted(x), layer(x))


@dataclass(frozen=True)
class Config:
    power: int


def test_static_arguments_are_keyed_whole():
    jitted = jit(
        lambda v, config, dims: (v**config.power).sum(dims), "eager", static_argnums=(1, 2)
    )
    with inspector.record() as rec:
        jitted(x, Config(2), (0,))
        jitted(x, config=Config(2), dims=(0,))
        assert_close(jitted(x * 2, Config(3), (1,)), torch.full((2,), 24.0))
    assert rec.calls[1].outcome == "hit"
    assert [(c.name, c.after) for c in rec.calls[2].causes] == [
        ("config", "Config(power=3)"),
        ("dims", "(1,)"),
    ]
    for dims, reason in [([0], "unhashable"), (x, "tensor"), ((x,), "tensor")]:
        with pytest.raises(inspector.InspectorError, match=f"`dims`.*{reason}"):
            jitted(x, Config(2), dims)


def test_skip_specialization_runs_the_first_entry():
    jitted = jit(lambda v, k: v * k, "eager", skip_specialization=True)
    jitted(x, 2)
    assert_close(jitted(x * 3, 5), x * 6)
    assert len(inspector.peek(jitted).compilations) == 1


@pytest.mark.slow
def test_the_cache_is_bounded_and_dies_with_the_function(monkeypatch):
    monkeypatch.setattr(specialize, "CACHE_SIZE", 2)
    jitted, argument = jit(lambda v, k: v * k), torch.ones(2)
    with inspector.record() as rec:
        for k in (1, 2, 1, 3):
            jitted(argument, k)
    assert [row.key["k"] for row in jitted._cache_table().rows] == ["1", "3"]
    references = [weakref.ref(next(iter(jitted._entries.values()))), weakref.ref(argument)]
    del argument
    gc.collect()
    assert references[1]() is None
    del jitted
    gc.collect()
    assert references[0]() is None and len(rec.compilations) == 3


@pytest.mark.slow
def test_inductor_is_the_default_and_the_table_shows_its_loops():
    def wave(v):
        v.add_(1)
        return v.sin()

    jitted = inspector.jit(wave)
    with inspector.record() as rec:
        for size in (4, 4, 4, 40):
            v = torch.zeros(size)
            assert_close(jitted(v), v.sin())
    table = jitted._cache_table()
    assert [row.hits for row in table.rows] == [2, 0]
    assert table.differing == ["v.shape"]
    assert table.rows[1].code.startswith('extern "C"') and table.rows[1].code.endswith("}")
    assert "for(" in table.rows[1].code and "sin" in table.rows[1].code
    compilation = rec.compilations[0]
    assert list(compilation.stages) == ["traced", "aten", "inductor", "kernels"]
    [kernel] = compilation.related("traced", "sin")["kernels"]
    assert kernel.location.code == "return v.sin()"
    assert [(m.target, m.copied) for m in compilation.mutations] == [("v", False)]
    assert any(guard.name == "v" for guard in compilation.guards)


def placed(v):
    v.add_(1)
    return v * WEIGHT + torch.ones(3)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_inputs_constants_and_new_tensors_land_on_the_device(device, monkeypatch):
    v = torch.zeros(6)[::2]
    result = inspector.jit(placed, device=device)(v)
    assert result.device.type == device and result.shape == (3,) and result.requires_grad
    assert v.device.type == "cpu" and v.sum() == (0 if device == "meta" else 3)
    monkeypatch.setattr(settings, "device", device)
    assert inspector.jit(placed)(v).device.type == device


def test_writes_are_copied_back(monkeypatch):
    monkeypatch.setattr(specialize.Specialized, "_place", lambda _, ts, *a: [t.clone() for t in ts])
    v = torch.zeros(3)
    assert_close(jit(placed, device="cpu")(v), v * WEIGHT + 1)
    assert v.tolist() == [1, 1, 1]


def test_jit_inside_other_transforms_and_as_a_method():
    class Scaler:
        @jit
        def scale(self, v):
            return (v * 3).sum()

    scale = Scaler().scale
    assert scale(x) == 18
    assert_close(torch.func.grad(scale)(x), x * 3)
    assert_close(torch.compile(lambda v: scale(v) + 1, backend="eager")(x), x.sum() * 3 + 1)


@dataclass
class Box:
    value: object


@pytest.mark.parametrize(
    ("fn", "argument", "message"),
    [
        (lambda v: v, {"mask": {1}}, r"`v\['mask'\]` is unhashable"),
        (lambda v: v, np.ones(2), "`v` is unhashable"),
        (lambda v: v, x.to_sparse(), "dense"),
        (nn.LazyLinear(2), x, "not initialized"),
        (lambda v: v.append(v[0] + 1), [x], "resizes `v`"),
        (lambda v: Box(v + 1), x, "inside a Box"),
        (lambda v: v.sum().backward(), WEIGHT, "backward"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(fn, argument, message):
    with inspector.record() as rec, pytest.raises(inspector.InspectorError, match=message):
        jit(fn)(argument)
    assert rec.calls[0].outcome == "error"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "present are: cpu"),
        ({"device": "gpu"}, "'gpu'"),
        ({"backend": "indutcor"}, "indutcor"),
        ({"static_argnums": 3}, "has 3"),
        ({"static_argnums": "v"}, "positions"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(inspector.InspectorError, match=message):
        inspector.jit(lambda v: v, **options)
