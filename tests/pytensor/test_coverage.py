"""Which of the Ops that PyTensor converts to JAX we convert. `pytest -s` prints the table."""

from pathlib import Path

import pytest
from pytensor.graph.op import Op
from pytensor.link.pytorch.dispatch import pytorch_funcify
from pytensor.scalar import ScalarOp

from inspector.pytensor.torch.conversions import elementwise
from inspector.pytensor.torch.conversions.base import CONVERSIONS, is_pytensors

MANUAL = Path(__file__).parents[2] / "docs" / "pytensor.md"


def converter(kind):
    if issubclass(kind, ScalarOp):
        known = {*elementwise.FUNCTIONS, *elementwise.ON_OPERANDS, "Composite", "ScalarOp"}
        return "ours" if kind.__name__ in known else "none"
    if any(each.__name__ in CONVERSIONS for each in kind.__mro__):
        return "ours"
    return "none" if pytorch_funcify.dispatch(kind) is pytorch_funcify.dispatch(object) else "stock"


def test_the_manual_names_every_op_that_is_left():
    pytest.importorskip("jax")
    from pytensor.link.jax.dispatch import jax_funcify

    kinds = [k for k in jax_funcify.registry if issubclass(k, Op) and is_pytensors(k)]
    kinds = [kind for kind in kinds if "JAX" not in kind.__name__]
    table = {kind.__name__: converter(kind) for kind in kinds}
    left = sorted(name for name, how in table.items() if how == "none")
    print(*(f"{name:24}{how}" for name, how in sorted(table.items())), sep="\n")
    print(f"{len(table) - len(left)} of {len(table)} are converted")
    text = MANUAL.read_text(encoding="utf-8")
    assert len(table) > 70 and [name for name in left if f"`{name}`" not in text] == []
