import re

import pytest
import torch
from torchgen.model import FunctionSchema

import inspector

aten = torch.ops.aten


@torch.library.custom_op("fx_schemas::spread", mutates_args=["total", "extra", "parts"])
def spread(
    x: torch.Tensor, total: torch.Tensor, extra: torch.Tensor | None, parts: list[torch.Tensor]
) -> torch.Tensor:
    return x.clone()


def mutable_aten_overloads():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if op._schema.is_mutable:
                yield op


@pytest.mark.slow
def test_every_mutable_aten_overload_has_a_functional_schema_that_agrees_with_torchgen():
    ops = list(mutable_aten_overloads())
    compared = twins = 0
    for op in ops:
        described = inspector.schema(op)
        functional = torch._C.parse_schema(described.functional)
        assert not functional.is_mutable and "!" not in described.functional, op
        assert described.mutates, op
        twins += described.twin is not None
        try:
            reference = FunctionSchema.parse(str(op._schema))
        except Exception:
            continue
        compared += 1
        # torchgen overlooks a written `self` unless the name ends in an underscore.
        assert reference.kind().name in (described.kind, "functional"), op
        ours = FunctionSchema.parse(described.functional).signature()
        assert ours == reference.signature(), op
    assert len(ops) > 1400
    assert compared > len(ops) - 30
    assert twins > len(ops) - 60


@pytest.mark.parametrize(
    ("op", "kind", "mutates", "twin"),
    [
        (aten.add_.Tensor, "inplace", ("self",), "aten.add.Tensor"),
        (aten.add.out, "out", ("out",), "aten.add.Tensor"),
        (aten.__iand__.Tensor, "inplace", ("self",), "aten.__and__.Tensor"),
        (aten.max.dim_max, "out", ("max", "max_values"), "aten.max.dim"),
        (aten._foreach_add_.List, "inplace", ("self",), "aten._foreach_add.List"),
        (aten.zeros.out, "out", ("out",), "aten.zeros.default"),
        (
            aten._native_batch_norm_legit.default,
            "mutable",
            ("running_mean", "running_var"),
            "aten._native_batch_norm_legit_functional.default",
        ),
        (aten.sin.default, "functional", (), None),
    ],
)
def test_kind_written_arguments_and_twin(op, kind, mutates, twin):
    described = inspector.schema(op)
    assert (described.kind, described.mutates, described.twin) == (kind, mutates, twin)
    assert described.original == str(op._schema)


@pytest.mark.parametrize("op", [aten.view.default, aten.split.Tensor, aten.add_.Tensor])
def test_aliased_arguments(op):
    assert inspector.schema(op).aliases == ("self",)


def test_a_packet_shows_every_overload():
    described = inspector.schema(aten.add_)
    assert {each.name for each in described.overloads} == {
        f"aten.add_.{name}" for name in aten.add_.overloads()
    }
    assert described.kind == "inplace"
    assert "aten::add_.Scalar" in repr(described)


def test_custom_op_with_optional_and_list_arguments():
    described = inspector.schema(spread)
    assert (described.kind, described.mutates) == ("mutable", ("total", "extra", "parts"))
    assert described.functional.endswith("-> (Tensor, Tensor, Tensor?, Tensor[])")
    assert described.twin is None


@pytest.mark.parametrize(
    ("text", "kind", "functional"),
    [
        ("f(Tensor(a!)?[] xs) -> ()", "mutable", "f_functional(Tensor?[] xs) -> Tensor?[]"),
        (
            'n::f(Tensor(a!) x, str s="(a!), )", int[2] k=[1, 2]) -> int',
            "mutable",
            'n::f_functional(Tensor x, str s="(a!), )", int[2] k=[1, 2]) -> (int, Tensor)',
        ),
        (
            "n::f(Tensor x, *, Tensor(a!) total) -> ()",
            "mutable",
            "n::f_functional(Tensor x, *, Tensor total) -> Tensor",
        ),
        ("n::f(Tensor x, *, Tensor(a!) out) -> ()", "out", "n::f(Tensor x) -> Tensor"),
        ("n::f_(Tensor(a!) x) -> Tensor(a!)", "inplace", "n::f(Tensor x) -> Tensor"),
        ("n::f(Tensor! x) -> ()", "mutable", "n::f_functional(Tensor x) -> Tensor"),
    ],
)
def test_schema_strings(text, kind, functional):
    described = inspector.schema(text)
    assert (described.kind, described.functional) == (kind, functional)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ("add_(Tensor", "add_(Tensor"),
        ("", "''"),
        (len, "len"),
        ("aten::nothing", "no operator"),
        (3, "3"),
    ],
)
def test_what_is_not_an_operator_is_refused(bad, named):
    with pytest.raises(inspector.InspectorError, match=re.escape(named)):
        inspector.schema(bad)


@pytest.mark.parametrize(
    ("given", "packet"),
    [
        ("aten::add_", torch.ops.aten.add_),
        ("aten.add_", torch.ops.aten.add_),
        (torch.add, torch.ops.aten.add),
        (torch.Tensor.mul_, torch.ops.aten.mul_),
        (torch.nn.functional.gelu, torch.ops.aten.gelu),
    ],
)
def test_a_name_or_a_function_lists_the_overloads(given, packet):
    assert inspector.schema(given) == inspector.schema(packet)
    assert len(inspector.schema(given).overloads) > 1
