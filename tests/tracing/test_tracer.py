import pytest
import torch
from torch import nn

import inspector
from inspector.model.links import Links

aten = torch.ops.aten


def ops(stage):
    return [node.op.split(".")[1] for node in stage.nodes if node.op.count(".") == 2]


def became(stage, before_op):
    [old] = [node for node in stage.before.nodes if before_op in node.op]
    links = Links({"before": stage.before, "after": stage})
    return [node.op for node in links.related("before", old.name).get("after", [])]


def test_nested_arguments_are_named_and_nodes_know_their_lines():
    def mix(batch, scale, *, shift):
        product = batch["x"] * batch["pair"][1]
        return {"y": product.sin() * scale + shift}

    x = torch.ones(3)
    stage = inspector.trace(
        mix, {"x": x, "pair": (None, x + 1)}, 2.0, kwargs={"shift": torch.ones(1)}
    )
    inputs = [node for node in stage.nodes if node.kind == "input"]
    assert [node.label for node in inputs] == ["batch['x']", "batch['pair'][1]", "shift"]
    assert ops(stage) == ["mul", "sin", "mul", "add"]
    assert stage.node("mul").location.code.startswith("product =")
    assert stage.node("sin").location.file == __file__
    assert stage.node("sin").type == "f32[3]"
    assert stage.before is None


def test_parameters_are_named_constants_and_a_module_is_left_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    state = {name: value.clone() for name, value in model.state_dict().items()}
    stage = inspector.trace(model, torch.randn(5, 4))
    constants = {node.label for node in stage.nodes if node.kind == "constant"}
    assert constants == set(state)
    assert stage.node("addmm").module == "0"
    torch.testing.assert_close(model.state_dict(), state)


def test_captured_tensors_take_the_names_of_their_variables():
    layer, offsets = nn.Linear(2, 2), {"a": torch.ones(2)}
    stage = inspector.trace(lambda x: layer(x) + offsets["a"], torch.ones(2))
    constants = {node.label for node in stage.nodes if node.kind == "constant"}
    assert constants == {"layer.weight", "layer.bias", "offsets['a']"}


def test_a_gradient_points_at_the_line_that_it_differentiates():
    def loss(w):
        wave = w.sin()
        return wave.sum()

    stage = inspector.trace(torch.func.grad(loss), torch.ones(3))
    assert stage.node("cos").location.code == "wave = w.sin()"


def test_tracing_changes_no_argument_state_or_random_stream():
    class Counter(nn.Linear):
        def forward(self, x, log):
            log.append(x.add_(1).t_())
            self.last = super().forward(x) + torch.rand(2)
            self.last.sum().backward()
            return self.weight.grad

    model, x, log = Counter(2, 2), torch.zeros(3, 2).t(), []
    random_state = torch.get_rng_state()
    assert "mm" in ops(inspector.trace(model, x, log))
    assert x.shape == (2, 3) and not x.any() and not log
    assert model.weight.grad is None and not hasattr(model, "last")
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("options", [{}, {"decompose": True}, {"functionalize": True}])
def test_symbolic_sizes(options):
    def flatten(x):
        return nn.functional.silu(x).reshape(x.shape[0] * x.shape[1]).add_(1)

    stage = inspector.trace(flatten, torch.ones(3, 5), symbolic=True, **options)
    assert "*" in stage.nodes[-2].type and "15" not in stage.nodes[-2].type


def test_decomposition_tells_what_each_operation_became():
    def gate(x):
        return nn.functional.silu(x).cos()

    core = inspector.trace(gate, torch.ones(3), decompose=True)
    assert ops(core.before) == ["silu", "cos"] and "silu" not in ops(core)
    assert "aten.mul.Tensor" in became(core, "silu")
    assert became(core, "cos") == ["aten.cos.default"]
    own = inspector.trace(gate, torch.ones(3), decompose={aten.cos: lambda x: (x + 1.57).sin()})
    assert became(own, "cos") == ["aten.add.Tensor", "aten.sin.default"]
    assert own.node("sin").location.code.startswith("return nn.functional")


def test_functionalization_ends_in_a_copy_into_the_input():
    def bump(x):
        x[1:].add_(1)
        return x * 2

    x = torch.zeros(3)
    stage = inspector.trace(bump, x, functionalize=True)
    assert "add_" in ops(stage.before) and "add_" not in ops(stage)
    assert {"aten.add.Tensor", "aten.slice_scatter.default", "aten.copy_.default"} <= set(
        became(stage, "add_")
    )
    assert not x.any()


def test_functionalization_of_buffers_and_mutable_custom_ops():
    @torch.library.custom_op("fx_tracer::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    norm = nn.BatchNorm1d(2)

    def step(x):
        bump(x)
        return norm(x)

    stage = inspector.trace(step, torch.ones(3, 2), functionalize=True, decompose=True)
    assert any("auto_functionalized" in op for op in became(stage, "bump"))
    written = {stage.node(n.inputs[0]).label for n in stage.nodes if n.op == "aten.copy_.default"}
    assert written == {"x", "norm.running_mean", "norm.running_var", "norm.num_batches_tracked"}


def test_awkward_names():
    stage = inspector.trace(lambda self, σ, input: self + σ + input, *torch.ones(3))
    assert [node.label for node in stage.nodes[:3]] == ["self", "σ", "input"]


def test_a_compiled_function_is_traced_through():
    compiled = torch.compile(lambda x: x.sin(), backend="eager")
    assert ops(inspector.trace(compiled, torch.ones(2))) == ["sin"]
    assert ops(inspector.trace(inspector.jit(lambda x: x.cos()), torch.ones(2))) == ["cos"]


def branch(x):
    if x.sum() > 0:
        return x
    return -x


def loop(x):
    return [x for _ in range(int(x.sum()))]


def leave(x):
    return x.numpy()


@pytest.mark.parametrize("fn", [branch, loop, leave])
@pytest.mark.parametrize("run", [inspector.trace, lambda fn, x: inspector.jit(fn)(x)])
def test_dependence_on_data_names_the_line(fn, run):
    line = fn.__code__.co_firstlineno + 1
    with pytest.raises(inspector.InspectorError, match=f"test_tracer.py line {line}, `"):
        run(fn, torch.ones(2))


@pytest.mark.parametrize(
    ("options", "named"),
    [({"decompose": "all"}, "'all'"), ({"decompose": {1: 2}}, "maps 1"), ({"kwargs": 3}, "kwargs")],
)
def test_bad_options(options, named):
    with pytest.raises(inspector.InspectorError, match=named):
        inspector.trace(torch.sin, torch.ones(1), **options)
