"""Remedies for a compile that failed, and for an error in a compiled backward pass."""

import ast
import re
from contextlib import suppress

from inspector.analysis.remedies.base import Remedy
from inspector.model import Failure, FailureKind, Location


class MatchOperands(Remedy):
    wording = "Pass compatible inputs to that operation. No compiler option avoids this error."


class DropMark(Remedy):
    wording = (
        "Remove the mark, or use `torch._dynamo.maybe_mark_dynamic`, which lets the code "
        "specialize on the size."
    )


class RedefineDims(Remedy):
    suggested: str
    wording = (
        "Change that line so that it works for every size, or allow only the sizes that it "
        "supports: {suggested}."
    )


class AvoidBackend(Remedy):
    wording = (
        "The code was traced, and only the backend failed. `backend='aot_eager'` runs without it. "
        "To report it, send the script from this compilation's `repro()`."
    )


class KeepLineFromDynamo(Remedy):
    wording = (
        "If that line runs uncompiled, this is a bug in torch. Move it out of the compiled "
        "function, or into one under `@torch.compiler.disable`."
    )


class CallApplyOnClass(Remedy):
    wording = (
        "Dynamo cannot trace an `autograd.Function` that is called indirectly, such as through an "
        "instance. Call it on its class, as in `MyFunction.apply(x)`."
    )


def for_apply(message: str, at: Location | None) -> Remedy | None:
    """Dynamo reads `setup_context` only if it took `apply` for a plain method."""
    return CallApplyOnClass(at) if "AutogradFunctionVariable(), setup_context" in message else None


class MoveOutOfOperator(Remedy):
    wording = (
        "Use only tensor operations in those functions: return the values that you need, and do "
        "the rest before or after the operator."
    )


class WriteOutOfPlace(Remedy):
    wording = (
        "Eager mode raises this too, but only in `backward()`. Drop the `inplace=True`, `+=` or "
        "`_` operation on that value; or, if you need no gradients, call under `torch.no_grad()`."
    )


class CheckAtRunTime(Remedy):
    condition: str
    wording = "Replace the `assert` with `torch._check({condition})`, which the graph then checks."
    snippet = "torch._check({condition})"


class DecideCondition(Remedy):
    wording = (
        "If the condition always has the same value, assert that with `torch._check(...)` before "
        "that line. If it varies, use `torch.where` or `torch.cond`."
    )


class PassPythonNumber(Remedy):
    wording = (
        "Pass that number in as a Python `int`, or write the line with tensor operations, such as "
        "a mask or `torch.while_loop`. `torch._check(n == ...)` fixes it to one value."
    )


class PrecompileForInputs(Remedy):
    wording = (
        "A precompiled function cannot recompile. Pass inputs like its example inputs, or "
        "precompile it again with `torch._dynamo.mark_dynamic` on the sizes that vary."
    )


class KeepBuffers(Remedy):
    wording = (
        "Set `torch._functorch.config.donated_buffer = False` before the first call. The backward "
        "graph was built to reuse its saved tensors, and so can run only once."
    )
    snippet = "torch._functorch.config.donated_buffer = False"


class DifferentiateUncompiled(Remedy):
    wording = (
        "Call the uncompiled function where you need `create_graph=True`. Or take the first "
        "derivative inside the compiled function, with `torch.func.grad`."
    )


class BackwardBeforeWriting(Remedy):
    wording = (
        "Call `backward()` before anything writes into the function's inputs, weights or results, "
        "as an optimizer's step does; or write into a clone."
    )


class RetainGraph(Remedy):
    wording = (
        "A compiled function is one node of autograd's graph, so a backward pass through any of "
        "its results frees what all of them saved. Add the losses and call `backward()` once, or "
        "pass `retain_graph=True` to all but the last."
    )


class TryPlainBackward(Remedy):
    wording = (
        "Try `backend='aot_eager'`. If that works, the bug is in inductor. If eager mode fails "
        "too, the bug is in your code."
    )


_IN_BACKWARD: dict[str, type[Remedy]] = {
    "donated buffers": KeepBuffers,
    "double backward": DifferentiateUncompiled,
    "modified by an inplace operation": BackwardBeforeWriting,
    "a second time": RetainGraph,
}


def for_backward(message: str) -> type[Remedy]:
    return next((kind for sign, kind in _IN_BACKWARD.items() if sign in message), TryPlainBackward)


def for_data(failure: Failure) -> Remedy:
    at = failure.location
    if failure.kind == FailureKind.DATA_NUMBER:
        return PassPythonNumber(at)
    with suppress(SyntaxError, ValueError):
        match ast.parse(at.code if at else "").body:
            case [ast.Assert(test)]:
                # Torch reads a boolean tensor as a symbol that is 1 or 0.
                is_tensor = failure.subject == "value" and ".item()" not in ast.unparse(test)
                if is_tensor and re.fullmatch(r"Eq\(u\d+, 1\)", failure.message):
                    test = ast.Call(ast.Attribute(test, "item"), [], [])
                return CheckAtRunTime(at, ast.unparse(test))
    return DecideCondition(at)
