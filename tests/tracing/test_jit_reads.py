"""`jit` follows all that the traced code read, or refuses. It never returns a stale result."""

import argparse
import collections
import dataclasses
import os
import random
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import inspector

pytestmark = pytest.mark.filterwarnings("ignore:.* is specialized again")

X = torch.arange(6.0).view(2, 3) - 2
SCALE, CALLS = 2, 0


def with_forward(forward, **attributes):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2


class Plain:
    scale = 2

    def apply(self, x):
        return x * self.doubled

    @property
    def doubled(self):
        return self.scale * 2


def changes(patch):
    """By name: a callable, and what changes its result."""
    net = nn.Sequential(nn.Tanh(), nn.AdaptiveAvgPool1d((1,)))
    private = with_forward(lambda self, x: x * self._scales[0], _scales=[2])
    computed = with_forward(lambda self, x: x * getattr(self, f"s{x.dim()}")[0], s2=(2,))
    options, plain, slotted = argparse.Namespace(inner={"scale": [2]}), Plain(), Slotted()
    settings = types.ModuleType("settings")
    settings.__file__, settings.scale = __file__, 2
    scale, weight, array, members, order = 2, torch.ones(3), np.ones(3), {1}, {"a": 2, "b": 3}
    tensors, tied = [weight, torch.zeros(3)], [weight, weight]
    patch.setenv("JIT_SCALE", "2")

    def rebind(**new):
        nonlocal scale, weight
        scale, weight = new.get("scale", scale), new.get("weight", weight)

    def helper(x, by=2):
        return x * by

    def hook_all():
        hooks = nn.modules.module._global_forward_hooks
        patch.setitem(hooks, -1, lambda module, args, result: result + 1)

    return {
        "layer": (net, lambda: net.__setitem__(0, nn.Sigmoid())),
        "added layer": (net, lambda: net.append(nn.ReLU())),
        "hook": (net, lambda: net[0].register_forward_hook(lambda m, a, result: result * 0)),
        "pre-hook": (net, lambda: net.register_forward_pre_hook(lambda m, args: args[0] + 1)),
        "global hook": (net, hook_all),
        "tuple": (net, lambda: setattr(net[1], "output_size", (2,))),
        "own forward": (net, lambda: setattr(net[0], "forward", torch.sin)),
        "class": (net, lambda: setattr(net[0], "__class__", nn.Sigmoid)),
        "layer of a closure": (lambda x: net(x), lambda: net.__setitem__(0, nn.Sigmoid())),
        "private list": (private, lambda: private._scales.insert(0, 3)),
        "method": (private, lambda: setattr(type(private), "forward", lambda self, x: x)),
        "computed name": (computed, lambda: setattr(computed, "s2", (3,))),
        "global": (lambda x: x * SCALE, lambda: patch.setitem(globals(), "SCALE", 3)),
        "global's type": (
            lambda x: x.long() * SCALE,
            lambda: patch.setitem(globals(), "SCALE", 2.0),
        ),
        "closure": (lambda x: x * scale, lambda: rebind(scale=3)),
        "tensor": (lambda x: x * weight, lambda: rebind(weight=torch.zeros(3))),
        "tensor's size": (lambda x: x * len(weight), lambda: rebind(weight=torch.zeros(5))),
        "tensor in a list": (lambda x: x * tensors[0], tensors.reverse),
        "untied": (lambda x: x * tied[0] + tied[1], lambda: tied.__setitem__(1, X[0])),
        "default": (lambda x: helper(x), lambda: setattr(helper, "__defaults__", (3,))),
        "nested": (
            lambda x: x * options.inner["scale"][-1],
            lambda: options.inner["scale"].append(3),
        ),
        "module": (lambda x: x * settings.scale, lambda: setattr(settings, "scale", 3)),
        "new attribute": (plain.apply, lambda: setattr(plain, "scale", 3)),
        "class attribute": (plain.apply, lambda: patch.setattr(Plain, "scale", 3)),
        "slot": (lambda x: x * slotted.scale, lambda: setattr(slotted, "scale", 3)),
        "array": (lambda x: x * float(array.sum()), lambda: array.fill(2)),
        "set": (lambda x: x * (2 in members), lambda: members.add(2)),
        "order": (lambda x: x * next(iter(order.values())), lambda: order.update(a=order.pop("a"))),
        "environment": (
            lambda x: x * int(os.getenv("JIT_SCALE")),
            lambda: patch.setenv("JIT_SCALE", "3"),
        ),
        "branch of cond": (
            lambda x: torch.cond(x.sum() > 0, lambda v: v * SCALE, torch.cos, (x,)),
            lambda: patch.setitem(globals(), "SCALE", 3),
        ),
    }


with pytest.MonkeyPatch.context() as _patch:
    NAMES = list(changes(_patch))


@pytest.mark.parametrize("name", NAMES)
def test_a_change_to_what_was_read_is_followed(name, monkeypatch):
    fn, change = changes(monkeypatch)[name]
    jitted = inspector.jit(fn, backend="eager")
    with inspector.record() as rec:
        before = jitted(X)
        jitted(X)
        change()
        causes, after = inspector.would_recompile(jitted, X), jitted(X)
        jitted(X)
    assert repr(after) == repr(fn(X)) != repr(before)
    is_passed_in = name in ("tensor", "tensor in a list")
    outcomes = [call.outcome for call in rec.calls]
    assert outcomes == ["compile", "hit", "hit" if is_passed_in else "recompile", "hit"]
    assert causes == rec.calls[2].causes and len(jitted._cache_table().rows) == 2 - is_passed_in


def test_the_cause_is_in_the_users_names_and_the_old_entry_serves_again(monkeypatch):
    net = nn.Sequential(nn.AdaptiveAvgPool1d((1,)))
    jitted = inspector.jit(lambda x: net(x) * SCALE, backend="eager")
    jitted(X)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "SCALE", 3)
        patch.setattr(net[0], "output_size", (2,))
        assert set(map(str, inspector.would_recompile(jitted, X))) == {
            "SCALE went from 2 to 3",
            "net.0.output_size went from (1,) to (2,)",
        }
        jitted(X)
    assert inspector.would_recompile(jitted, X) == []
    assert set(jitted._cache_table().differing) == {"SCALE", "net.0.output_size"}


@dataclasses.dataclass(frozen=True)
class Frozen:
    k: object


class Equal:
    def __init__(self, k):
        self.k = k

    def __eq__(self, other):
        return self.k == other.k

    def __hash__(self):
        return hash(self.k)


@pytest.mark.parametrize("static", [(), (1,)])
@pytest.mark.parametrize("kind", [Frozen, Equal, collections.namedtuple("Named", "k")])
def test_equal_arguments_that_hold_other_types_have_an_entry_each(kind, static):
    jitted = inspector.jit(lambda x, c: x * c.k, backend="eager", static_argnums=static)
    small = torch.tensor([100], dtype=torch.int8)
    assert [jitted(small, kind(k)).item() for k in (2, 2.0, 2)] == [-56, 200, -56]
    assert len(jitted._cache_table().rows) == 2


def test_an_argument_that_hashes_by_identity_is_looked_into():
    jitted, plain = inspector.jit(lambda x, c: x * c.scale, backend="eager"), Plain()
    jitted(X, plain)
    plain.scale = 5
    assert torch.equal(jitted(X, plain), X * 5)


def recurrent(self, x):
    self.h = x if self.h is None else self.h + x
    return self.h


def delayed(self, x):
    last, self.h = self.h, x * 1
    return last


def summed(self, x):
    self.h += x
    return x


def stepping(self, x):
    self.h += 1
    return x * (self.h > 5)


def queued(self, x):
    self.h.append(x)
    return sum(self.h)


def counting(self, x):
    global CALLS
    CALLS += 1
    return x * CALLS


@pytest.mark.parametrize(
    ("forward", "start", "named"),
    [
        (recurrent, X, "changes `self.h`"),
        (recurrent, None, "changes `self.h`"),
        (delayed, X, "changes `self.h`"),
        (summed, 0, "changes `self.h`"),
        (stepping, 0, "changes `self.h`"),
        (queued, [], r"changes `self.h\[0\]`"),
        (counting, None, "changes `CALLS`"),
        (lambda self, x: x * random.random(), None, "draws from `random`"),
        (lambda self, x: x * np.random.rand(), None, "draws from `np.random`"),
        (lambda self, x: x * self.h.random(), np.random.default_rng(0), "draws from `self.h`"),
        (lambda self, x: x * time.perf_counter(), None, "reads `time`"),
        (lambda self, x: x * next(self.h), iter(range(9)), "reads `self.h`"),
    ],
)
def test_state_that_a_graph_cannot_advance_is_refused(forward, start, named):
    module = with_forward(forward, h=start)
    with pytest.raises(inspector.InspectorError, match=named):
        inspector.jit(module, backend="eager")(X)
    assert module.h is start and CALLS == 0 and not (isinstance(start, list) and start)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_changes_that_reach_no_result_are_allowed_and_cost_no_entry():
    traces, outputs = [], {}

    def forward(self, x):
        traces.append(1)
        self.calls += 1
        self.scores = self.layer(x).softmax(-1)
        return self.scores * 2

    layer = nn.utils.weight_norm(nn.Linear(3, 3))
    layer.register_forward_hook(lambda module, args, result: outputs.update(last=result))
    module = with_forward(forward, calls=0, layer=layer, losses=[])
    jitted = inspector.jit(module, backend="eager")
    results = []
    for _ in range(3):
        results.append(jitted(X))
        module.losses.append(1.0)
    assert not outputs and [row.hits for row in jitted._cache_table().rows] == [2]
    torch.testing.assert_close(results[-1], module(X))


@pytest.mark.slow
@pytest.mark.portable
def test_a_model_from_a_library_hits_and_follows_its_layers():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=20, use_cache=False)
    model, ids = transformers.GPT2Model(config).eval(), torch.arange(6).view(2, 3)
    jitted = inspector.jit(lambda ids: model(ids).last_hidden_state, backend="eager")
    for layers in (2, 2, 1, 1):
        if layers < len(model.h):
            del model.h[layers:]
        torch.testing.assert_close(jitted(ids), model(ids).last_hidden_state)
    assert [row.hits for row in jitted._cache_table().rows] == [1, 1]


def test_a_module_that_is_first_imported_in_a_trace_stays_whole(tmp_path, monkeypatch):
    (tmp_path / "jit_late.py").write_text("def get(): return SCALE\nSCALE = 1\nSCALE = get() + 1")
    monkeypatch.syspath_prepend(tmp_path)

    def scaled(x):
        import jit_late

        return x * jit_late.SCALE

    jitted = inspector.jit(scaled, backend="eager")
    assert torch.equal(jitted(X), X * 2)
    monkeypatch.setattr("jit_late.SCALE", 3)
    assert torch.equal(jitted(X), X * 3)
