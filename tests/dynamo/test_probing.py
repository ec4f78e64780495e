import pytest
import torch

import inspector

X = torch.ones(4)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Linear(4, 2)

    def forward(self, tokens, scale=1):
        return self.proj(tokens) * scale


def kinds(causes):
    return {(cause.kind, cause.name) for cause in causes}


def in_place():
    net = Net()
    net.compile(backend="eager")
    return net


@pytest.mark.parametrize("make", [lambda: torch.compile(Net(), backend="eager"), in_place])
def test_predictions_for_modules(make):
    compiled = make()
    assert kinds(inspector.would_recompile(compiled, X)) == {("unknown", "Net.forward")}
    compiled(X)
    assert inspector.would_recompile(compiled, tokens=X + 1) == []
    with torch.no_grad():
        causes = inspector.would_recompile(compiled, X.double(), scale=2)
    assert kinds(causes) == {("dtype", "tokens"), ("value", "scale"), ("grad_mode", "grad mode")}
    assert [each.function for each in inspector.peek(compiled).compilations] == ["Net.forward"]


def test_builtin_modules_see_only_their_own_entries():
    linear, tanh = (
        torch.compile(m, backend="eager") for m in (torch.nn.Linear(4, 2), torch.nn.Tanh())
    )
    linear(X), tanh(X)
    assert inspector.would_recompile(linear, X) == []
    assert kinds(inspector.would_recompile(linear, torch.ones(2, 4))) == {("rank", "input")}
    (compilation,) = inspector.peek(tanh).compilations
    assert "tanh" in [node.op for node in compilation.stages["dynamo"].nodes]


def test_probing_compiles_nothing_and_keeps_the_order():
    graphs = []

    def fn(x):
        return x + 1

    compiled = torch.compile(fn, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for x in (X, X.double(), X.int()):
        compiled(x)

    def order():
        return [str(e.compile_id) for e in torch._dynamo.eval_frame._debug_get_cache_entry_list(fn)]

    before = order()
    assert inspector.would_recompile(compiled, X) == []
    assert inspector.would_recompile(compiled, X.half())
    peeked = inspector.peek(compiled)
    assert (order(), len(graphs)) == (before, 3)
    assert [each.id for each in peeked.compilations] == sorted(before)
    assert not peeked.calls and all(each.guards for each in peeked.compilations)


def test_code_after_a_break_cannot_be_judged():
    offset = 1

    def fn(x):
        y = x + 1
        print(end="")
        return y + offset

    compiled = torch.compile(fn, backend="eager")
    compiled(X)
    assert [cause.kind for cause in inspector.would_recompile(compiled, X)] == ["unknown"]
    assert kinds(inspector.would_recompile(compiled, X.double())) == {("dtype", "x")}
    peeked = inspector.peek(compiled)
    assert len(peeked.compilations) == 2
    assert [site.location.code for site in peeked.breaks] == ['print(end="")']


def test_symbolic_sizes_are_judged():
    compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=True)
    compiled(X)
    assert inspector.would_recompile(compiled, torch.ones(9)) == []
    assert kinds(inspector.would_recompile(compiled, torch.ones(1))) == {("shape", "x")}


def test_bad_input_is_refused():
    with pytest.raises(inspector.InspectorError, match=r"torch\.compile.*got function"):
        inspector.peek(lambda x: x)
    with pytest.raises(inspector.InspectorError, match="cannot take these arguments"):
        inspector.would_recompile(torch.compile(lambda x: x), X, X)


def test_an_entry_from_before_the_recording_names_its_inputs_as_the_user_would():
    compiled = torch.compile(torch.nn.Sequential(torch.nn.BatchNorm1d(4)), backend="aot_eager")
    compiled(torch.randn(3, 4))
    assert "self[0].running_mean" in [each.target for each in inspector.peek(compiled).mutations]
