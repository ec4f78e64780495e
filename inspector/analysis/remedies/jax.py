"""Remedies for a PyTensor function that runs on JAX."""

from inspector.analysis.remedies.base import CauseRemedy
from inspector.model import CauseKind


class PadForJax(CauseRemedy, kind=CauseKind.SHAPE, on_jax=True):
    wording = "JAX compiles for each shape. Pad `{target}` to a few fixed shapes."


class FewStaticValues(CauseRemedy, kind=CauseKind.VALUE, on_jax=True):
    wording = "`{target}` sets a shape, so JAX compiles for each value. Limit it to a few values."


class OneArrayType(CauseRemedy, kind=(CauseKind.DTYPE, CauseKind.TYPE), on_jax=True):
    wording = "Pass `{target}` as a NumPy array of one dtype in every call."
