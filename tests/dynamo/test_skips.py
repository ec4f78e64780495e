"""Less was compiled than the user thinks. Each finding goes away when its fix is followed."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode

import inspector

X = torch.ones(1, 4)


class Teller(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, state):
        return self.step(state).tanh()

    @torch.no_grad()
    def generate(self, state):
        return self(self(state))

    def unroll(self, state):
        return self.forward(state)

    def decode(self, state):
        return self.head(state)

    def width(self):
        return self.step.in_features


def compile_(thing):
    return torch.compile(thing, backend="eager")


@pytest.mark.parametrize("method", ["generate", "unroll", "decode"])
def test_a_method_goes_round_the_wrapper(method):
    wrapper = compile_(Teller())
    with inspector.record() as rec:
        getattr(wrapper, method)(X)
    (finding,) = rec.findings
    assert finding.kind == "uncompiled" and f"`{method}`" in finding.message
    assert finding.location.code == "getattr(wrapper, method)(X)" and not rec.compilations

    model, name = Teller(), "decode" if method == "decode" else "forward"
    assert f"model.{name} = torch.compile(model.{name})" in finding.fix
    setattr(model, name, compile_(getattr(model, name)))
    with inspector.record() as rec:
        getattr(model, method)(X)
    assert rec.compilations and not rec.findings


def test_a_method_that_runs_no_layer_is_no_finding():
    wrapper = compile_(Teller())
    with inspector.record() as rec:
        assert wrapper.width() == 4 and hasattr(wrapper, "generate")
        wrapper(X), wrapper.eval(), wrapper.state_dict()
    assert not rec.findings


@pytest.mark.parametrize("compiled_before", [False, True])
def test_the_original_is_called_too(compiled_before):
    model = Teller()
    wrapper = compile_(model) if compiled_before else None
    with inspector.record() as rec:
        (wrapper if compiled_before else compile_(model))(X)
        model(X), model(X)
    (finding,) = rec.findings
    assert "`Teller.forward` ran uncompiled 2 times" in finding.message and finding.seconds > 0
    assert [call.outcome for call in rec.calls] == ["compile"]
    assert "model.compile()" in finding.fix
    model = Teller()
    model.compile(backend="eager")
    with inspector.record() as rec:
        model(X), model(X)
    assert len(rec.calls) == 2 and not rec.findings


def test_watching_a_module_changes_nothing():
    class Wrapped(Teller):
        def __call__(self, *args):
            return super().__call__(*args)

    for model in (Teller(), Wrapped(), nn.Linear(4, 4)):
        wrapper, outer = compile_(model), compile_(lambda layer, x: layer(x) + 1)
        wrapper(X), outer(model, X)
        before = set(vars(model))
        with inspector.record() as rec:
            getattr(wrapper, "generate", None)
            wrapper(X), outer(model, X), wrapper(X)
            assert not model._compiled_call_impl
            clone = (
                pickle.loads(pickle.dumps(model)) if type(model) is Teller else copy.deepcopy(model)
            )
            assert set(vars(clone)) == before
            replica = model._replicate_for_data_parallel()
            replica.forward = lambda x: "replica"
            assert replica(X) == "replica"
        assert [call.outcome for call in rec.calls] == ["hit"] * 3
        assert set(vars(model)) == before and not rec.findings


def test_a_dispatch_mode():
    compiled = compile_(lambda x: x @ x.t())
    with inspector.record() as rec:
        with FlopCounterMode(display=False):
            compiled(X)
        assert "under the dispatch mode `FlopCounterMode`" in rec.findings[0].message
        compiled(X), compiled(X)
    (finding,) = rec.findings
    assert ("keeps skipping" in finding.message) == (rec.calls[-1].outcome == "eager")
    assert "torch.compiler.reset()" in finding.fix
    torch.compiler.reset()
    with inspector.record() as rec:
        compiled(X)
    assert rec.calls[0].outcome == "compile" and not rec.findings


def test_a_stance_is_named():
    compiled = compile_(lambda x: x + 1)
    with inspector.record() as rec, torch.compiler.set_stance("force_eager"):
        compiled(X), compiled(X)
    (finding,) = rec.findings
    assert "force_eager" in finding.message


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_no_compile_and_no_hit():
    query = torch.ones(1, 2, 16, 16)
    with inspector.record() as rec:
        for each in (query, query, query.double()):
            flex_attention(each, each, each)
    assert {(call.function, call.outcome) for call in rec.calls} == {("flex_attention", "eager")}
    (finding,) = rec.findings
    assert "torch.compile(flex_attention)" in finding.fix
    with inspector.record() as rec:
        compile_(flex_attention)(query, query, query)
    assert rec.calls[0].outcome == "compile" and not rec.findings


def test_code_that_needs_an_option():
    lstm = nn.LSTM(4, 4)
    with inspector.record() as rec:
        compile_(lambda x: lstm(x + 1)[0] + 1)(X)
    assert rec.findings and all("config.allow_rnn = True" in each.fix for each in rec.findings)
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True), inspector.record() as rec:
        compile_(lambda x: lstm(x + 1)[0] + 1)(X)
    assert len(rec.compilations) == 1 and not rec.findings


def test_lambdas_get_a_lane_each():
    def scaler(factor):
        return compile_(lambda x: x * factor)

    sine, cosine = compile_(lambda x: x.sin()), compile_(lambda x: x.cos())
    with inspector.record() as rec:
        sine(X), cosine(X), sine(X), cosine(X), sine(X)
    assert [call.function for call in rec.calls] == ["<lambda>", "<lambda> #2"] * 2 + ["<lambda>"]
    assert not rec.findings
    with inspector.record() as rec:
        scaler(2.0)(X), scaler(3.0)(X)
    (shared,) = [each for each in rec.findings if each.kind == "shared_cache"]
    assert "`<lambda>` and `<lambda> #2`" in shared.message
