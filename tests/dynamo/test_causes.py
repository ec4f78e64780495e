import collections
import contextlib
import dataclasses
import enum
import functools
import gc
import random

import numpy as np
import pytest
import torch

import inspector

X = torch.ones(4)
LEVEL = 1


def last_causes(compiled, *calls):
    """Runs each call, given as a tuple of arguments, and returns the last one's causes."""
    with inspector.record() as rec:
        for args in calls:
            compiled(*args)
    assert rec.calls[-1].outcome == "recompile"
    return rec.calls[-1].causes


def told(causes):
    return {(str(cause.kind), cause.name, cause.before, cause.after) for cause in causes}


def compile_(fn=None, **options):
    return torch.compile(fn, backend="eager", **options)


class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 2

    def forward(self, left, right, word, items, extra):
        total = left.sum() + right.sum() * self.gain + LEVEL + len(word) + len(items)
        return total if extra is None else total + 1


CHANGES = {
    ("shape", "left"): {"size": 7},
    ("dtype", "left"): {"dtype": torch.float64},
    ("requires_grad", "left"): {"requires_grad": True},
    ("stride", "right"): {"right": torch.ones(3, 3).t()},
    ("value", "word"): {"word": "other"},
    ("container", "items"): {"items": [0, 0, 0]},
    ("type", "extra"): {"extra": X},
    ("value", "self.gain"): {"gain": 3},
    ("value", "LEVEL"): {"level": 5},
    ("grad_mode", "grad mode"): {"grad": False},
    ("autocast", "autocast"): {"autocast": True},
    ("global_state", "deterministic algorithms"): {"deterministic": True},
}


@pytest.mark.parametrize("seed", range(30))
def test_random_changes_come_back_exactly(seed, monkeypatch):
    rng = random.Random(seed)
    chosen = rng.sample(sorted(CHANGES), rng.randint(1, 3))
    module = Mixer()
    compiled = compile_(module)

    def call(changes):
        get = changes.get
        module.gain = get("gain", 2)
        monkeypatch.setitem(globals(), "LEVEL", get("level", 1))
        left = torch.ones(get("size", 4), 2, dtype=get("dtype"))
        left.requires_grad_(get("requires_grad", False))
        with contextlib.ExitStack() as stack:
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(get("deterministic", False))
            stack.enter_context(torch.set_grad_enabled(get("grad", True)))
            stack.enter_context(torch.autocast("cpu", enabled=get("autocast", False)))
            right = get("right", torch.ones(3, 3))
            compiled(left, right, get("word", "a"), get("items", [0]), get("extra"))

    with inspector.record() as rec:
        call({})
        call({key: value for name in chosen for key, value in CHANGES[name].items()})
    assert sorted((cause.kind, cause.name) for cause in rec.calls[1].causes) == sorted(chosen)


@pytest.mark.slow
def test_gpt2_blames_input_ids_and_folds_training_flags():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50257)
    model = transformers.GPT2LMHeadModel(config)
    compiled = compile_(model)
    with inspector.record() as rec:
        for length in (8, 9):
            compiled(torch.ones(2, length, dtype=torch.long))
        model.eval()
        with torch.no_grad():
            compiled(torch.ones(2, 9, dtype=torch.long))
    assert told(rec.calls[1].causes) == {("shape", "input_ids", "8", "9")}
    flags, grad = sorted(rec.calls[2].causes, key=lambda cause: cause.kind, reverse=True)
    assert (grad.kind, flags.kind) == ("grad_mode", "value")
    assert flags.name.endswith(".training") and len(flags.also) > 2
    modules = {node.module for node in rec.compilations[0].stages["dynamo"].nodes}
    assert "transformer.h.1.mlp.c_fc" in modules


def test_cause_points_at_the_line_that_read_it():
    def shift(x, amount):
        y = x.sin()
        return y + amount

    (cause,) = last_causes(compile_(shift), (X, 1), (X, 2))
    assert cause.location.code == "return y + amount"
    assert cause.location.file == __file__
    assert "amount" in cause.guard


@pytest.mark.parametrize("wraps", [functools.wraps, lambda fn: lambda wrapper: wrapper])
def test_names_pass_through_decorators(wraps):
    def decorate(fn):
        @wraps(fn)
        def wrapper(*args, **kwargs):
            return fn(*args, **kwargs)

        return wrapper

    @compile_
    @decorate
    @decorate
    def blur(image, radius):
        return image * radius

    with inspector.record() as rec:
        blur(X, radius=1)
        blur(X.double(), radius=2)
    assert {cause.name for cause in rec.calls[1].causes} == {"image", "radius"}


def test_names_after_a_graph_break():
    def assigned(x):
        count = x.sum().item()
        return x / count

    def inline(x):
        return x.sin() / x.sum().item()

    assert last_causes(compile_(assigned), (X,), (X * 2,))[0].name == "count"
    assert last_causes(compile_(inline), (X,), (X * 2,))[0].name == "x.sum().item()"


def test_closures_defaults_numpy_and_optimizers():
    def scaler(factor, by=1):
        return lambda x, offset=by: x * factor + offset

    apply = compile_(lambda fn, array: fn(torch.from_numpy(array)))
    causes = last_causes(apply, (scaler(2), np.ones(2)), (scaler(3, 5), np.ones(2, "float32")))
    expected = {("value", "factor", "2", "3"), ("dtype", "array", "float64", "float32")}
    # Torch 2.11 sets no guard on a default value.
    guards = inspector.peek(apply).compilations[0].guards
    if any("__defaults__" in each.raw for each in guards):
        expected.add(("value", "offset", "1", "5"))
    assert told(causes) == expected

    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    adam = torch.optim.Adam([weight], lr=0.1)
    step = compile_(adam.step)
    with inspector.record() as rec:
        step()
        adam.param_groups[0]["lr"] = 0.2
        step()
    assert told(rec.calls[1].causes) == {("value", "adam.param_groups[0]['lr']", "0.1", "0.2")}
    assert not any(finding.kind == "graph_break" for finding in rec.findings)


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Options:
    depth: int


Pair = collections.namedtuple("Pair", "a b")


MANY = {f"option_{index}": 1 for index in range(9)}


def keyed(x, v):
    return x + sum(v.values())


def layers(count):
    return torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(count)))


def applied(x, v):
    return v(x)


@pytest.mark.parametrize(
    ("fn", "old", "new", "expected"),
    [
        (lambda x, v: x + v, 1, 1.0, ("type", "v", "int", "float")),
        (lambda x, v: x + v, 1, X + 1, ("type", "v", "int", "Tensor")),
        (lambda x, v: x + v, X + 1, 1, ("type", "v", "Tensor", "int")),
        (lambda x, v: x + 1 if v else x - 1, True, False, ("value", "v", "True", "False")),
        (lambda x, v: x + (v is Colour.RED), Colour.RED, Colour.BLUE, ("value", "v", "Colour.RED", "Colour.BLUE")),
        (lambda x, v: x.to(v) + 1, torch.half, torch.int32, ("value", "v", "torch.float16", "torch.int32")),
        (lambda x, v: x + v.depth, Options(1), Options(2), ("value", "v.depth", "1", "2")),
        (lambda x, v: x + v[1], (1, 2), (1, 3), ("value", "v[1]", "2", "3")),
        (lambda x, v: x + v["a"], {"a": 1}, {"a": 2}, ("value", "v['a']", "1", "2")),
        (keyed, {"a": 1}, {"b": 1}, ("container", "v", "['a']", "['b']")),
        (keyed, {"a": 1}, {"a": 1, "b": 1}, ("container", "v", "['a']", "['a', 'b']")),
        (lambda x, v: x + ("k" in v), {}, {"k": 1}, ("container", "v", "not having 'k'", "having 'k'")),
        (lambda x, v: x + sum(v), [1, 2, 3], [1], ("container", "v", "3", "1")),
        (lambda x, v: x * v.b, Pair(0, 1), Pair(0, 2), ("value", "v.b", "1", "2")),
        (lambda x, v: x * len(v), {1}, {1, 2}, ("container", "v", "{1}", "{1, 2}")),
        (lambda x, v: x + ("a" in v), {"a"}, {"b"}, ("container", "v", "{'a'}", "{'b'}")),
        (applied, layers(1), layers(2), ("container", "v", "1", "2")),
        (keyed, {"a": 1, "b": 1}, {"b": 1, "a": 1}, ("container", "v", "['a', 'b']", "['b', 'a']")),
        (keyed, MANY, MANY | {"new": 1}, ("container", "v", "[9 others]", "['new', 9 others]")),
        (keyed, {"a": 1, "b": 1}, {"a": 1}, ("container", "v", "['a', 'b']", "['a']")),
        (applied, lambda t: t + 1, lambda t: t + 2, ("identity", "v", "one function", "another lambda")),
        (applied, torch.sin, torch.cos, ("identity", "v", "sin", "cos")),
        (applied, torch.nn.ReLU(), torch.nn.Tanh(), ("type", "v", "ReLU", "Tanh")),
        (lambda x, v: v + 1, X + 1, X.to("meta"), ("device", "v", "cpu", "meta")),
        (lambda x, v: x + v, X + 1, X, ("aliasing", "v", "a separate tensor", "the same tensor as x")),
        (lambda x, v: x + v, X, X + 1, ("aliasing", "v", "the same tensor as x", "a separate tensor")),
        (lambda x, v: v + 1, X * 1j, (X * 1j).conj(), ("type", "v", "a plain tensor", "a conjugate view")),
    ],
)  # fmt: skip
def test_one_change_is_one_cause(fn, old, new, expected):
    assert told(last_causes(compile_(fn), (X, old), (X, new))) == {expected}


def test_an_attribute_that_now_shadows_its_classes():
    class Tally:
        seen = 0

        def scale(self, x):
            self.seen += 1
            return x * self.seen

    causes = last_causes(compile_(Tally().scale), (X,), (X,))
    assert told(causes) == {("value", "self.seen", "0", "1")}


def test_strides_count_only_when_the_shape_does_not_explain_them():
    def kinds(first, second):
        torch._dynamo.reset()
        return {c.kind for c in last_causes(compile_(lambda x: x + 1), (first,), (second,))}

    assert kinds(torch.ones(2, 3), torch.ones(4, 5)) == {"shape"}
    assert kinds(torch.ones(2, 3).t(), torch.ones(4, 5).t()) == {"shape"}
    assert kinds(torch.ones(2, 3), torch.ones(4, 5).t()) == {"shape", "stride"}
    assert kinds(torch.ones(2, 3), torch.ones(2, 1)) == {"shape"}
    assert kinds(torch.ones(2, 3), torch.ones(2, 3, 4)) == {"rank"}


def test_causes_are_against_the_nearest_entry():
    compiled = compile_(lambda x, tag: x + len(tag))
    causes = last_causes(compiled, (X, "a"), (X.double(), "bb"), (X.int(), "a"))
    assert told(causes) == {("dtype", "x", "float32", "int32")}


def test_sizes_that_were_equal_blame_the_one_that_moved():
    compiled = compile_(lambda a, b: a.sum() + b.sum(), dynamic=True)
    causes = last_causes(compiled, (X, X + 1), (X, torch.ones(5)))
    assert told(causes) == {("shape", "b", "4", "5")}


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        (torch.inference_mode, ("inference_mode", "inference mode", "off", "on")),
        (lambda: torch.autocast("cpu"), ("autocast", "autocast", "off", "on (bfloat16)")),
        (
            lambda: torch.device("cpu"),
            ("function_mode", "the __torch_function__ mode stack", "empty", "DeviceContext (default device cpu)"),
        ),
    ],
)  # fmt: skip
@pytest.mark.parametrize("seen", [True, False])
def test_settings_in_english(context, expected, seen):
    compiled = compile_(lambda x: x + 1)
    with inspector.record() if seen else contextlib.nullcontext() as earlier:  # noqa: F841
        compiled(X)
    with context():
        assert told(last_causes(compiled, (X,))) == {expected}


def test_another_backend():
    def fn(x):
        return x + 1

    compile_(fn)(X)
    causes = last_causes(torch.compile(fn, backend="aot_eager"), (X,))
    assert told(causes) == {("backend", "the backend", "eager", "aot_eager")}


@pytest.mark.slow
def test_an_invalidated_entry_still_gives_every_cause():
    namespace = {}
    source = "class Scale:\n    factor = 2"
    compiled = compile_(lambda x, scale: x * scale.factor)
    with inspector.record() as rec:
        for x in (X, X.double()):
            exec(source, namespace)
            gc.collect()
            compiled(x, namespace["Scale"]())
    assert {(c.kind, c.name) for c in rec.calls[1].causes} == {("type", "scale"), ("dtype", "x")}


def test_eager_calls_after_the_limit_have_the_values_of_their_start():
    class Counter(torch.nn.Module):
        seen = 0

        def forward(self, x):
            self.seen += 1
            return x / self.seen

    module = Counter()
    module.seen = 0
    compiled = compile_(module)
    with torch._dynamo.config.patch(recompile_limit=2):
        with inspector.record() as rec:
            for _ in range(4):
                compiled(X)
        with inspector.record() as later:
            compiled(X)
    assert [call.causes[0].after for call in [*rec.calls[1:], *later.calls]] == ["1", "2", "3", "4"]
    assert rec.findings[0].kind == later.findings[0].kind == "recompile_limit"


def test_reading_a_value_runs_none_of_the_users_code():
    def run(recorder):
        torch._dynamo.reset()
        reads = []

        class Loud:
            def __init__(self, size):
                self._size = size

            @property
            def size(self):
                if not torch.compiler.is_compiling():
                    reads.append("size")
                return self._size

            def __repr__(self):
                reads.append("repr")
                raise RuntimeError

        compiled = compile_(lambda x, loud: x * (loud.size if loud else 0))
        with recorder() as rec:
            for loud in (None, Loud(1), Loud(2)):
                compiled(X, loud)
        return rec, reads.count("size")

    rec, reads = run(inspector.record)
    assert reads == run(contextlib.nullcontext)[1]
    assert told(rec.calls[1].causes) == {("type", "loud", "None", "Loud")}
    assert told(rec.calls[2].causes) == {("value", "loud._size", "1", "2")}


def test_values_are_whole_to_sixty_characters_and_differ_when_cut():
    compiled = compile_(lambda x, text: x + len(text))
    (cause,) = last_causes(compiled, (X, "a" * 60), (X, "b" * 60))
    assert (cause.before, cause.after) == (repr("a" * 60), repr("b" * 60))
    torch._dynamo.reset()
    (cause,) = last_causes(compiled, (X, "a" * 9000 + "x"), (X, "a" * 9000 + "y"))
    assert len(cause.after) <= 62 and "x" in cause.before and "y" in cause.after


def test_an_unknown_guard_is_shown_raw():
    compiled = compile_(lambda x, steps: x + next(steps))
    causes = last_causes(compiled, (X, iter(range(3))), (X, iter(range(1, 9))))
    assert causes and all(cause.guard for cause in causes)
    assert all(cause.guard in str(cause) for cause in causes if cause.kind == "other")


def test_guards_symbols_and_timings():
    with inspector.record() as rec:
        compile_(Mixer(), dynamic=True)(torch.ones(5, 2), X, "hi", [0], None)
    (compilation,) = rec.compilations
    shown = [str(guard) for guard in compilation.guards if not guard.boilerplate]
    assert "word: is 'hi'" in shown and "items: has length 1" in shown
    assert any(guard.boilerplate for guard in compilation.guards)
    assert "left.shape[0]" in compilation.symbols.values()
    assert 0 < sum(compilation.timings.values()) <= compilation.seconds * 1.5
