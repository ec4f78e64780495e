"""`Compilation.repro` gives a script that needs only torch."""

import ast
import math

import pytest
import torch
from torch import nn

import inspector


def repro_of(fn, *args, backend="aot_eager", **options):
    with inspector.record() as rec:
        torch.compile(fn, backend=backend, **options)(*args)
    return rec.compilations[0].repro()


def ran(script):
    imports = [n for n in ast.walk(ast.parse(script)) if isinstance(n, ast.Import | ast.ImportFrom)]
    homes = {getattr(each, "module", None) or each.names[0].name for each in imports}
    assert {each.partition(".")[0] for each in homes} <= {"torch", "math", "operator"}
    torch._dynamo.reset()
    with inspector.record() as rec, torch._dynamo.config.patch(capture_scalar_outputs=False):
        exec(script, namespace := {"__name__": "__main__"})
    assert [call.outcome for call in rec.calls] == ["compile"] and not rec.breaks
    return namespace["make_inputs"](), rec.compilations[0]


def test_a_module_keeps_its_types_strides_and_gradients():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2), nn.BatchNorm1d(3), nn.Dropout())
    ids = torch.tensor([[7, 8], [5, 6], [3, 4]]).T
    inputs, again = ran(repro_of(model, ids))
    (made,) = [each for each in inputs if each.shape == ids.shape and not each.is_floating_point()]
    assert made.stride() == ids.stride() and made.dtype == torch.int64
    assert sum(each.requires_grad for each in inputs) == 5 and "backward" in again.stages


def test_symbolic_sizes_get_the_values_that_they_had():
    def scaled(x, count):
        return x[:count] * math.sqrt(x.shape[1]) + torch.full((1,), math.inf, device="cpu")

    inputs, again = ran(repro_of(scaled, torch.ones(7, 5).bfloat16(), 3, dynamic=True))
    (made,) = filter(torch.is_tensor, inputs)
    assert (made.shape, made.dtype) == ((7, 5), torch.bfloat16) and 3 in filter(is_int, inputs)
    assert again.symbols


def is_int(value):
    return isinstance(value, int)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@torch.compiler.allow_in_graph
def opaque(x):
    return x.cos() + torch.tensor([1.0, 2.0])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda x: Double.apply(x).sum(),
        lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False),
        lambda x: opaque(x) + 1,
    ],
)
def test_inner_graphs_and_the_users_own_functions(fn):
    ran(repro_of(fn, torch.ones(2, requires_grad=True)))


@pytest.mark.slow
def test_grad_mode_autocast_and_options_are_kept():
    with torch.no_grad(), torch.autocast("cpu"):
        options = {"pattern_matcher": False}
        script = repro_of(nn.Linear(2, 2), torch.ones(2, 2), backend="inductor", options=options)
    _, again = ran(script)
    assert "backward" not in again.stages and "bf16" in again.stages["aten"].text
    assert again.options["pattern_matcher"] == "False"


@pytest.mark.slow
def test_a_transformer_from_a_saved_file(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, use_cache=False)
    with inspector.record() as rec:
        torch.compile(transformers.GPT2Model(config), backend="eager")(torch.ones(2, 5).long())
    rec.save(tmp_path / "run.inspector")
    ran(max(inspector.load(tmp_path / "run.inspector").compilations, key=size).repro())


def size(compilation):
    return compilation.operations


def test_a_log_and_an_export_have_one_too(data):
    ran(
        inspector.load(data / "torch-2.13.log.gz")
        .compilations[0]
        .repro()
        .replace("inductor", "eager")
    )
    with inspector.record() as rec:
        torch.export.export(nn.Linear(2, 3), (torch.ones(4, 2),))
    ran(rec.compilations[0].repro().replace("inductor", "eager"))


def test_a_graph_that_cannot_stand_alone_says_why():
    with pytest.raises(inspector.InspectorError, match=r"calls `\w*opaque`, which is not part of"):
        repro_of(lambda x: opaque(x) + 1, torch.ones(2), backend="eager")
