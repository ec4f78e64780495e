"""Products, factorizations and solves. Where LAPACK fails, PyTensor gives NaN, and so do these."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from inspector.compat.torch.private import check_size
from inspector.pytensor.graphs import Apply
from inspector.pytensor.torch.conversions import bounds
from inspector.pytensor.torch.conversions.base import (
    Functor,
    Linking,
    NoConversion,
    converts,
    dtype_of,
    results,
)
from inspector.pytensor.torch.conversions.operators import required


def _batched(*names: str) -> Callable[[Callable[[Any], Functor]], Any]:
    """For a functor that takes floats of one dtype, with any batch dimensions."""

    def register(make: Callable[[Any], Functor]) -> Any:
        def convert(op: Any, node: Apply, linking: Linking) -> Functor:
            function, dtypes = make(op), list(map(dtype_of, node.outputs))
            given = [v.type.dtype for v in node.inputs if hasattr(v.type, "dtype")]
            dtype = getattr(torch, np.result_type(*given, "float32").name)

            def in_dtype(*operands: Any) -> Any:
                found = function(*[each.to(dtype) for each in operands if each is not None])
                found = [found] if isinstance(found, torch.Tensor) else found
                return results([each.to(dtypes[n]) for n, each in enumerate(found)])

            return in_dtype

        return converts(*names, is_batched=True)(convert)

    return register


def _nan_where(failed: Any, x: Any) -> Any:
    return torch.where(failed[..., None, None] != 0, math.nan, x)


def _triangle(a: Any, lower: bool) -> Any:
    return a.tril() if lower else a.triu()


def _mirrored(a: Any, lower: bool, conjugate: bool = True) -> Any:
    off = a.tril(-1) if lower else a.triu(1)
    return _triangle(a, lower) + (off.mH if conjugate else off.mT)


def _for_vectors_too(op: Any, solve: Functor) -> Functor:
    return solve if op.b_ndim == 2 else lambda a, b: solve(a, b.unsqueeze(-1)).squeeze(-1)


@converts("Dot", "BatchedDot", is_batched=True)
def dot(op: Any, node: Apply, linking: Linking) -> Functor:
    dtype, is_stacked = dtype_of(node.outputs[0]), type(op).__name__ == "BatchedDot"
    is_float = dtype.is_floating_point or dtype.is_complex

    def product(a: Any, b: Any) -> Any:
        if is_stacked:
            check_size(a.shape[-3] == b.shape[-3])
        if is_float:
            return a.to(dtype) @ b.to(dtype)
        # A GPU has no product of integer matrices.
        check_size(a.shape[-1] == b.shape[-2])
        return (a.to(dtype).unsqueeze(-1) * b.to(dtype).unsqueeze(-3)).sum(-2).to(dtype)

    return product


@_batched("Cholesky")
def cholesky(op: Any) -> Functor:
    lower = op.lower

    def factor(a: Any) -> Any:
        found, failed = torch.linalg.cholesky_ex(_mirrored(a, lower), upper=not lower)
        return _nan_where(failed, found)

    return factor


@_batched("Solve")
def solve(op: Any) -> Functor:
    kind, lower = op.assume_a, op.lower
    # SciPy reads only the part of the matrix that the assumption leaves open.
    readings: dict[str, Functor] = {
        "gen": lambda a: a,
        "banded": lambda a: a,
        "sym": lambda a: _mirrored(a, lower, conjugate=False),
        "her": lambda a: _mirrored(a, lower),
        "pos": lambda a: _mirrored(a, lower),
        "tridiagonal": lambda a: a.tril(1).triu(-1),
    }
    if (read := readings.get(kind)) is None:
        raise NoConversion

    def solved(a: Any, b: Any) -> Any:
        if kind == "pos":
            factor, failed = torch.linalg.cholesky_ex(read(a))
            return _nan_where(failed, torch.cholesky_solve(b, factor))
        factors, pivots, failed = torch.linalg.lu_factor_ex(read(a))
        return _nan_where(failed, torch.linalg.lu_solve(factors, pivots, b))

    return _for_vectors_too(op, solved)


@_batched("SolveTriangular")
def solve_triangular(op: Any) -> Functor:
    upper, unit = not op.lower, bool(op.unit_diagonal)

    def solved(a: Any, b: Any) -> Any:
        x = torch.linalg.solve_triangular(a, b, upper=upper, unitriangular=unit)
        return x if unit else _nan_where((a.diagonal(0, -2, -1) == 0).any(-1), x)

    return _for_vectors_too(op, solved)


@_batched("CholeskySolve")
def cholesky_solve(op: Any) -> Functor:
    lower = op.lower
    return _for_vectors_too(
        op, lambda c, b: torch.cholesky_solve(b, _triangle(c, lower), not lower)
    )


@_batched("MatrixInverse")
def inverse(op: Any) -> Functor:
    def invert(a: Any) -> Any:
        found, failed = torch.linalg.inv_ex(a)
        return required(found, (failed == 0).all(), np.linalg.LinAlgError, "Singular matrix")

    return invert


@_batched("MatrixPinv")
def pseudoinverse(op: Any) -> Functor:
    hermitian = bool(op.hermitian)
    return lambda a: torch.linalg.pinv(a, rtol=1e-15, hermitian=hermitian)


_batched("Det")(lambda op: torch.linalg.det)
_batched("SLogDet")(lambda op: torch.linalg.slogdet)
_batched("Eig")(lambda op: torch.linalg.eig)
_batched("Expm")(lambda op: lambda a: torch.linalg.matrix_exp(a.contiguous()))


@_batched("Eigh", "Eigvalsh")
def eigh(op: Any) -> Functor:
    lower = op.lower if hasattr(op, "lower") else op.UPLO == "L"
    count = 2 if type(op).__name__ == "Eigh" else 1

    def decompose(a: Any, b: Any = None) -> Any:
        a = _mirrored(a, lower)
        if b is None:
            return torch.linalg.eigh(a) if count == 2 else torch.linalg.eigvalsh(a)
        factor, failed = torch.linalg.cholesky_ex(_mirrored(b, lower))
        error = np.linalg.LinAlgError
        factor = required(factor, (failed == 0).all(), error, "b is not positive definite")
        half = torch.linalg.solve_triangular(factor, a, upper=False)
        values, vectors = torch.linalg.eigh(
            torch.linalg.solve_triangular(factor, half.mH, upper=False)
        )
        return [values, torch.linalg.solve_triangular(factor.mH, vectors, upper=True)][:count]

    return decompose


@_batched("SVD")
def svd(op: Any) -> Functor:
    full = bool(op.full_matrices)
    return (lambda a: torch.linalg.svd(a, full)) if op.compute_uv else torch.linalg.svdvals


@_batched("QR")
def qr(op: Any) -> Functor:
    if op.pivoting or op.mode == "raw":
        raise NoConversion
    mode, first = "reduced" if op.mode == "economic" else "complete", int(op.mode == "r")
    return lambda a: list(torch.linalg.qr(a, mode))[first:]


@_batched("LU")
def lu(op: Any) -> Functor:
    permutes, as_indices = op.permute_l, op.p_indices

    def factor(a: Any) -> Any:
        order, lower, upper = torch.linalg.lu(a)
        if permutes:
            return order @ lower, upper
        indices = (order.real * torch.arange(order.shape[-1], device=a.device)).sum(-1)
        return indices if as_indices else order.real, lower, upper

    return factor


@_batched("LUFactor")
def lu_factor(op: Any) -> Functor:
    def factor(a: Any) -> Any:
        found, pivots, failed = torch.linalg.lu_factor_ex(a)
        return _nan_where(failed, found), pivots - 1

    return factor


@converts("PivotToPermutations", is_batched=True)
def permutation(op: Any, node: Apply, linking: Linking) -> Functor:
    axis, is_checked = -2 if op.inverse else -1, bounds.is_accelerator(linking.device)

    def order(pivots: Any) -> Any:
        if not pivots.shape[-1]:
            return pivots.long().clone()
        if is_checked:
            fits = ((pivots >= 0) & (pivots < pivots.shape[-1])).all()
            pivots = required(pivots, fits, IndexError, "a pivot is out of bounds")
        blank = torch.zeros((*pivots.shape, pivots.shape[-1]), device=pivots.device)
        return torch.lu_unpack(blank, (pivots + 1).int(), unpack_data=False)[0].argmax(axis)

    return order


@converts("BlockDiagonal", is_batched=True)
def block_diagonal(op: Any, node: Apply, linking: Linking) -> Functor:
    dtype = dtype_of(node.outputs[0])

    def stacked(*blocks: Any) -> Any:
        widths = [each.shape[-1] for each in blocks]
        margins = [(sum(widths[:n]), sum(widths[n + 1 :])) for n in range(len(blocks))]
        rows = [torch.nn.functional.pad(b.to(dtype), margins[n]) for n, b in enumerate(blocks)]
        return torch.cat(rows, -2)

    return stacked
