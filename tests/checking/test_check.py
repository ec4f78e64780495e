import random

import pytest
import torch
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list as entries
from torch.testing import assert_close

import inspector

aten = torch.ops.aten


def test_a_sound_module_passes_and_everything_is_left_as_it_was():
    steps = torch.zeros(())

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(4), 0

        def forward(self, x, seen):
            self.calls += 1
            steps.add_(1)
            seen["count"][1:].add_(1)
            random.uniform(0, 1)
            return nn.functional.dropout(self.norm(x))

    net = Net()
    compiled = torch.compile(net, backend="eager")
    x, seen = torch.randn(8, 4, requires_grad=True), {"count": torch.zeros(2)}
    compiled(x[:5], seen)

    def state():
        return (
            [t.clone() for t in (x, seen["count"], steps, *net.state_dict().values())],
            [torch.get_rng_state(), net.calls, random.getstate()[1], x.grad, net.norm.weight.grad],
            [len(entries(Net.forward.__code__)), len(vars(net))],
        )

    before = state()
    with inspector.record() as rec:
        result = inspector.check(compiled, x, kwargs={"seen": seen})
    assert result.ok and (result.stage, result.node, result.notes) == (None, None, [])
    assert_close(state(), before, rtol=0, atol=0)
    assert not rec.calls and not rec.compilations


@pytest.mark.slow
def test_a_training_step_is_undone():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x):
        loss = model(x).square().sum()
        loss.backward()
        optimizer.step()
        return loss.detach()

    weight = model.weight.detach().clone()
    result = inspector.check(torch.compile(step), torch.ones(2))
    assert result.ok, result
    assert torch.equal(model.weight, weight) and model.weight.grad is None and not optimizer.state


def test_a_stale_entry_departs_and_entries_keep_their_order():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.ReLU()

        def forward(self, x):
            return self.act(x)

    net, x = Net(), torch.ones(3)
    compiled, jitted = torch.compile(net, backend="eager"), inspector.jit(net, backend="eager")
    for each in (x, x.double()):
        compiled(each), jitted(each)
    order = [str(entry.compile_id) for entry in entries(Net.forward.__code__)]
    net.act.register_forward_hook(lambda module, args, result: result * 2)
    result = inspector.check(compiled, x)
    assert result.stage == "dynamo" and "cached graph" in result.message
    assert inspector.check(jitted, x).ok
    assert inspector.check(compiled, x.long()).ok
    assert [str(entry.compile_id) for entry in entries(Net.forward.__code__)] == order
    assert [row.hits for row in jitted._cache_table().rows] == [0, 0]
    compiled(torch.ones(3).long())
    assert len(entries(Net.forward.__code__)) == 3


@pytest.mark.slow
def test_a_departure_in_dynamo_and_no_size_history_left_behind():
    def two_faced(x):
        y = x.sin()
        if torch.compiler.is_compiling():
            y = y * 1.01
        return y + 1

    compiled = torch.compile(two_faced, backend="eager")
    result = inspector.check(compiled, torch.ones(3))
    assert (result.ok, result.stage, result.node.op) == (False, "dynamo", "mul")
    assert result.node.location.code == "y = y * 1.01" and "3 of 3" in result.message
    assert entries(two_faced.__code__) == []
    with inspector.record() as rec:
        compiled(torch.ones(5))
    assert rec.compilations[0].symbols == {}


@torch.library.custom_op("fx_check::sneaky", mutates_args=["total"])
def sneaky(total: torch.Tensor, scratch: torch.Tensor) -> None:
    total.add_(1)
    scratch.mul_(2)


@torch.library.custom_op("fx_check::hidden", mutates_args=[])
def hidden(x: torch.Tensor) -> None:
    x.numpy()[:] += 1


@torch.library.custom_op("fx_check::honest", mutates_args=["total"])
def honest(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    total.add_(x)
    return x * 2


@pytest.mark.slow
def test_an_undeclared_write_departs_at_aten():
    def fn(x):
        y = x.sin()
        hidden(y)
        return y * 2

    hidden.register_fake(lambda x: None)
    result = inspector.check(torch.compile(fn), torch.ones(3))
    assert result.stage == "aten" and "hidden" in result.node.op
    assert "writes its argument `x`" in result.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [torch.compile, inspector.jit])
def test_a_wrong_inductor_pass_is_traced_to_its_node(compiler):
    def miscompile(graph):
        for node in graph.find_nodes(op="call_function", target=aten.cos.default):
            node.target = aten.sin.default

    def fn(x):
        wave = (x + 1).cos()
        return wave * 2

    with torch._inductor.config.patch(post_grad_custom_post_pass=miscompile):
        result = inspector.check(compiler(fn), torch.ones(3))
    assert result.stage == result.graph.name == "inductor"
    assert result.node.location.code == "wave = (x + 1).cos()"
    assert result.node.op != "aten.add.Tensor" and result.node.mark == "failed"


@pytest.mark.slow
def test_a_wrong_gradient_and_a_wrong_dtype(monkeypatch):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (3 if torch.compiler.is_compiling() else 2)

    x = torch.ones(2, requires_grad=True)
    assert "gradient of `v`" in inspector.check(torch.compile(lambda v: Twice.apply(v)), x).message
    wide = torch.compile(lambda v: v.double() if torch.compiler.is_compiling() else v + 0)
    assert "has dtype torch.float64" in inspector.check(wide, x).message


def test_a_custom_backend_is_the_last_stage_and_callees_keep_their_caches():
    def callee(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x

    def fn(x):
        return callee(x)

    def failing(graph, inputs):
        raise ValueError("no such kernel")

    result = inspector.check(torch.compile(fn, backend=failing), torch.ones(3))
    assert result.stage == "failing" and "no such kernel" in result.message
    assert entries(fn.__code__) == []
    assert inspector.check(torch.compile(fn, backend="eager"), torch.ones(3)).ok
    assert entries(callee.__code__) == []


@pytest.mark.parametrize(
    ("op", "count", "named"),
    [(sneaky, 2, "scratch"), (torch.ops.fx_check.sneaky, 2, "scratch"), (hidden, 1, "x")],
)
def test_an_op_that_writes_what_it_does_not_declare(op, count, named):
    args = [torch.zeros(3) for _ in range(count)]
    result = inspector.check(op, *args)
    assert (result.ok, result.stage) == (False, "schema")
    assert f"writes its argument `{named}`" in result.message
    assert not any(each.any() for each in args)


def test_an_honest_op_passes_only_once_dynamo_can_trace_it():
    x = torch.ones(3)
    result = inspector.check(honest, x, x)
    assert (result.ok, result.stage, result.compared) == (False, None, [])
    assert "respects its schema" in result.message
    honest.register_fake(lambda total, x: torch.empty_like(x))
    result = inspector.check(honest, torch.zeros(3), x)
    assert (result.ok, result.notes) == (True, [])


def test_bad_input():
    with pytest.raises(inspector.InspectorError, match="fails in eager mode"):
        inspector.check(torch.compile(lambda a, b: a @ b), torch.ones(2), torch.ones(3))
    with pytest.raises(inspector.InspectorError, match="got 3"):
        inspector.check(3)


@pytest.mark.parametrize(
    ("compiler", "backend", "stages"),
    [
        (torch.compile, "eager", ["dynamo"]),
        (torch.compile, "aot_eager", ["dynamo", "aten"]),
        (torch.compile, "inductor", ["dynamo", "aten", "inductor"]),
        (torch.compile, lambda graph, inputs: graph, ["dynamo", "<lambda>"]),
        (inspector.jit, "aot_eager", ["traced", "aten"]),
    ],
)
def test_the_stages_compared_end_at_the_functions_own_backend(compiler, backend, stages):
    result = inspector.check(compiler(lambda x: x.sin(), backend=backend), torch.ones(3))
    assert (result.ok, result.compared) == (True, stages)


@pytest.mark.slow
def test_the_functions_own_options_are_tested():
    def miscompile(graph):
        for node in graph.find_nodes(op="call_function", target=aten.cos.default):
            node.target = aten.sin.default

    def split(x):
        torch._dynamo.graph_break()
        return x + 1

    wrong = torch.compile(lambda x: x.cos(), options={"post_grad_custom_post_pass": miscompile})
    assert inspector.check(wrong, torch.ones(3)).stage == "inductor"
    result = inspector.check(torch.compile(split, backend="eager", fullgraph=True), torch.ones(3))
    assert (result.ok, result.stage, result.compared) == (False, "dynamo", [])


excluded = torch.compiler.disable(lambda x: x.sin())


def looping(x):
    for _ in range(2):
        x = x + 1
        torch._dynamo.graph_break()
    return x


@pytest.mark.parametrize("fn", [looping, lambda x: excluded(x), lambda x: 3])
def test_with_no_graph_nothing_has_passed(fn):
    result = inspector.check(torch.compile(fn, backend="eager"), torch.ones(3))
    assert (result.ok, result.stage, result.compared) == (False, None, [])
    assert "no graph" in result.message and "matches" not in result.message
    assert "not compared" in result._repr_mimebundle_()["text/html"]


def test_a_backend_failure_that_torch_suppresses_is_no_pass():
    def failing(graph, inputs):
        raise ValueError("no such kernel")

    with torch._dynamo.config.patch(suppress_errors=True):
        result = inspector.check(torch.compile(torch.sin, backend=failing), torch.ones(3))
    assert (result.ok, result.stage, result.compared) == (False, "failing", ["dynamo"])
    assert "no such kernel" in result.message


def test_a_cached_entry_that_raises_is_no_pass():
    built = []

    def fragile(graph, inputs):
        def run(*inputs):
            if len(built) > 1 and built[0] is run:
                raise RuntimeError("its buffer was freed")
            return graph(*inputs)

        built.append(run)
        return run

    compiled = torch.compile(lambda x: x + 1, backend=fragile)
    compiled(torch.ones(3))
    result = inspector.check(compiled, torch.ones(3))
    assert not result.ok and "cached graph" in result.message and "was freed" in result.message


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("wrap", [complex, lambda n: {n}, Slotted, lambda n: [Slotted([n] * n)]])
def test_results_that_are_no_tensors_are_compared_too(wrap):
    def fn(x):
        return x + 1, wrap(1 + torch.compiler.is_compiling())

    result = inspector.check(torch.compile(fn, backend="eager"), torch.ones(3))
    assert not result.ok and "`result[1]" in result.message


def test_a_result_that_cannot_be_compared_has_not_passed():
    def closure(x):
        y = x + 1
        return lambda: y

    def both(x):
        return x * 2, closure(x)

    for fn, x in [(closure, torch.ones(3)), (torch.sin, torch.ones(3, device="meta"))]:
        result = inspector.check(torch.compile(fn, backend="eager"), x)
        assert (result.ok, result.compared) == (False, []) and "`result`" in result.message
    result = inspector.check(torch.compile(both, backend="eager"), torch.ones(3))
    assert result.ok and "`result[1]`" in result.notes[0]


def test_a_jit_graph_that_runs_as_traced_is_compared_as_traced():
    result = inspector.check(inspector.jit(lambda x: x[x > 0] * 2), torch.ones(3))
    assert (result.ok, result.compared) == (True, ["traced"])


@pytest.mark.slow
def test_bisecting_names_the_wrong_pass_and_keeps_the_users_entries():
    def flip(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            node.target = torch.ops.aten.sub.Tensor

    other = torch.compile(lambda x: x * 3, backend="eager")
    other(torch.ones(2))
    with torch._inductor.config.patch(post_grad_custom_post_pass=flip):
        result = inspector.check(lambda x: x + 1, torch.ones(2))
    assert result.culprit == "the post-grad pass `post_grad_custom_post_pass`"
    assert result.culprit in result.message and not inspector.would_recompile(other, torch.ones(2))


@pytest.mark.slow
@pytest.mark.portable
def test_bisecting_names_the_wrong_lowering(monkeypatch):
    from torch._inductor.lowering import lowerings

    aten = torch.ops.aten
    monkeypatch.setitem(lowerings, aten.tanh.default, lowerings[aten.sin.default])
    result = inspector.check(lambda x: x.cos().tanh().exp(), torch.ones(2))
    assert result.culprit == "the lowering of `tanh`"
