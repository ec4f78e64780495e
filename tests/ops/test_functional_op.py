import pytest
import torch
from torch.testing import assert_close

import inspector

SPREAD = (
    "spread(Tensor x, Tensor(a!) one, Tensor(b!)? maybe, Tensor(c!)[] many, *, Tensor(d!) last)"
)


def spread(x, one, maybe, many, *, last):
    for factor, target in enumerate([one, maybe, *many, last], 1):
        if target is not None:
            target.add_(x * factor)
    return x * 2


@pytest.fixture
def lib():
    with torch.library._scoped_library("fx_link", "FRAGMENT") as library:
        library.define(SPREAD + " -> Tensor")
        library.impl("spread", spread, "CompositeExplicitAutograd")
        library.define("bump(Tensor(a!) x, Tensor(b!)? y=None) -> ()")
        library.impl(
            "bump", lambda x, y=None: [x.add_(1), y is None or y.mul_(2)][2:] or None, "CPU"
        )
        yield library


def program(x, grid, maybe, last):
    fresh = torch.zeros_like(x)
    doubled = torch.ops.fx_link.spread(
        x, grid[0], maybe, [grid[1:, 1:][0:1].t()[:, 0], fresh], last=last
    )
    torch.ops.fx_link.bump(grid.t()[0])
    return doubled + fresh + grid.sum()


def arguments(optional):
    return torch.ones(1), torch.zeros(2, 2), torch.zeros(1) if optional else None, torch.zeros(1)


def link(lib):
    inspector.register_functional_op(lib, "spread_new", torch.ops.fx_link.spread.default)
    inspector.register_functional_op(lib, "bump_new", torch.ops.fx_link.bump)


@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize(
    "transform",
    [
        torch.func.functionalize,
        lambda fn: torch.compile(fn, backend="aot_eager", fullgraph=True),
        lambda fn: torch.compile(fn, fullgraph=True),
        lambda fn: inspector.jit(fn, backend="aot_eager"),
    ],
    ids=["functionalize", "aot_eager", "inductor", "jit"],
)
def test_the_mutation_arrives(lib, transform, optional):
    link(lib)
    expected, actual = arguments(optional), arguments(optional)
    assert_close(transform(program)(*actual), program(*expected))
    assert_close(actual, expected)
    assert actual[1].sum() > 0 and actual[3].item() == 5


def test_a_trace_uses_the_functional_op_and_copies_back(lib):
    link(lib)
    stage = inspector.trace(program, *arguments(True), functionalize=True)
    ops = {node.op for node in stage.nodes}
    assert {"fx_link.spread_new.default", "fx_link.bump_new.default"} <= ops
    assert "fx_link.spread.default" not in ops
    written = {stage.node(n.inputs[0]).label for n in stage.nodes if n.op == "aten.copy_.default"}
    assert written == {"grid", "maybe", "last"}
    assert inspector.schema(torch.ops.fx_link.bump).twin == "fx_link.bump_new.default"


def test_the_functional_op_returns_clones_and_has_no_backward(lib):
    link(lib)
    x = torch.zeros(2)
    new, absent = torch.ops.fx_link.bump_new(x)
    assert (x.tolist(), new.tolist(), absent) == ([0, 0], [1, 1], None)
    new, _ = torch.ops.fx_link.bump_new(x.requires_grad_())
    with pytest.raises(inspector.InspectorError, match=r"Backward through fx_link\.bump_new"):
        new.sum().backward()


def test_one_tensor_written_twice_gets_both_writes_and_an_overlap_is_refused(lib):
    link(lib)
    x = torch.ones(3)
    torch.func.functionalize(lambda x: torch.ops.fx_link.bump(x, x))(x)
    assert x.tolist() == [4, 4, 4]
    with pytest.raises(inspector.InspectorError, match="overlap"):
        torch.func.functionalize(lambda x: torch.ops.fx_link.bump(x[:2], x[1:]))(x)


@pytest.mark.slow
def test_a_custom_op_of_another_namespace_is_linked_while_the_library_lives():
    @torch.library.custom_op("fx_link_other::double", mutates_args=["x"])
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    for _ in range(2):
        torch._dynamo.reset()
        with torch.library._scoped_library("fx_link", "FRAGMENT") as library:
            inspector.register_functional_op(library, "doubled", double)
            x = torch.ones(2)
            assert torch.func.functionalize(lambda x: double(x[1:]) or x.sum())(x) == 3
            with inspector.record() as rec:
                torch.compile(lambda x: double(x))(x)
            assert x.tolist() == [2, 4]
            [mutation] = rec.mutations
            assert (mutation.became, mutation.copied) == (("doubled", "copy_"), True)
        assert inspector.schema(double).twin is None


@pytest.mark.parametrize(
    ("definition", "name", "reason"),
    [
        ("op(Tensor x) -> Tensor", "new", "functional, not mutable"),
        ("op_(Tensor(a!) self) -> Tensor(a!)", "new", "inplace, not mutable"),
        ("op(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", "new", "out, not mutable"),
        ("op(Tensor(a!) x, Tensor(b) y) -> Tensor(b)", "new", "returns an alias"),
        ("op(Tensor(a!) x) -> Tensor(a!)", "new", "returns an alias"),
        ("op(Tensor(a!) x) -> ()", "bump", "already defined"),
        ("op(Tensor(a!) x) -> ()", "not a name", "identifier"),
    ],
)
def test_refusals_leave_nothing_registered(lib, definition, name, reason):
    op = getattr(torch.ops.fx_link, lib.define(definition)).default
    before = set(torch._C._dispatch_get_all_op_names())
    with pytest.raises(inspector.InspectorError, match=reason):
        inspector.register_functional_op(lib, name, op)
    assert set(torch._C._dispatch_get_all_op_names()) == before
    assert not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Functionalize")


def test_a_late_failure_is_taken_back_and_a_second_link_is_refused(lib, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(torch.library, "register_fake", lambda *a, **k: 1 / 0)
        with pytest.raises(inspector.InspectorError, match="nothing was registered"):
            inspector.register_functional_op(lib, "bump_new", torch.ops.fx_link.bump)
    link(lib)
    with pytest.raises(inspector.InspectorError, match="already has"):
        inspector.register_functional_op(lib, "again", torch.ops.fx_link.bump)
    assert not hasattr(torch.ops.fx_link, "again")
