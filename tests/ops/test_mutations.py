import pytest
import torch
from torch import nn

import inspector


@torch.library.custom_op("fx_writes::accumulate", mutates_args=["total", "counts"])
def accumulate(total: torch.Tensor, update: torch.Tensor, counts: list[torch.Tensor]) -> None:
    total.add_(update)
    torch._foreach_add_([*counts, update.clone()], 1)


def mutations(fn, *args, **options):
    with inspector.record() as rec:
        torch.compile(fn, fullgraph=True, **options)(*args)
    return rec.mutations


def test_every_spelling_of_a_write_is_found_with_its_target():
    def writer(x, grid, out, top, index):
        x.add_(1)
        grid[1:].mul_(x)
        hidden = x.sin()
        hidden += 2
        nn.functional.relu(hidden, inplace=True)
        grid[0] = hidden
        torch.cos(hidden, out=out)
        torch.max(grid, 0, out=(top, index))
        torch._foreach_mul_([x, out], 2)
        torch.ops.aten.sub_(x, 1)
        return hidden.requires_grad_(False)

    args = torch.ones(2), torch.ones(3, 2), torch.ones(2), torch.ones(2), torch.ones(2).long()
    found = mutations(writer, *args, backend="aot_eager")
    assert [(m.op.split(".")[1], m.target, m.target_kind) for m in found] == [
        ("add_", "x", "input"),
        ("mul_", "grid", "view"),
        ("add_", "hidden", "intermediate"),
        ("relu_", "hidden", "intermediate"),
        ("copy_", "grid", "input"),
        ("cos", "out", "input"),
        ("max", "top", "input"),
        ("max", "index", "input"),
        ("_foreach_mul_", "x", "input"),
        ("_foreach_mul_", "out", "input"),
        ("sub_", "x", "input"),
    ]
    assert found[1].became == ("mul", "slice_scatter", "copy_")
    assert found[1].location.code == "grid[1:].mul_(x)"
    assert found[1].schema == str(torch.ops.aten.mul_.Tensor._schema)
    assert found[2].became == ("add",)
    assert {m.copied for m in found} == {None}


def test_running_statistics_are_buffers_and_evaluation_writes_nothing():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(inplace=True))
    found = mutations(model, torch.randn(3, 2), backend="aot_eager")
    buffers = {m.target.rpartition(".")[2] for m in found if m.target_kind == "buffer"}
    assert buffers == {"running_mean", "running_var", "num_batches_tracked"}
    torch._dynamo.reset()
    assert mutations(model.eval(), torch.randn(3, 2), backend="aot_eager") == []


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_left_copy_is_a_finding_with_its_size_cold_and_warm(dynamic):
    def keep_old(buffer, state, count, x):
        accumulate(buffer[1], x, [])
        old = x.sin()
        new = old.clone()
        accumulate(new, x, [count])
        state[:2].add_(1)
        return old, new

    for _ in ("cold", "warm"):
        torch._dynamo.reset()
        args = torch.zeros(3, 512), torch.zeros(5), torch.zeros(1), torch.ones(512)
        with inspector.record() as rec:
            torch.compile(keep_old, dynamic=dynamic)(*args)
        found = {m.target: m for m in rec.mutations}
        copied = {target: m.copied for target, m in found.items()}
        assert copied == {"buffer": False, "new": True, "count": False, "state": False}
        assert found["buffer"].became == ("auto_functionalized_v2", "copy_")
        [finding] = [each for each in rec.findings if each.kind == "left_copy"]
        assert "2 KiB" in finding.message and "`new`" in finding.message


@pytest.mark.slow
def test_a_library_call_into_an_input_is_copied():
    def project(a, out):
        torch.mm(a, a, out=out)

    [mutation] = mutations(project, torch.ones(8, 8), torch.ones(8, 8))
    assert mutation.copied and mutation.size.startswith("256 bytes")
