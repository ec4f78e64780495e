"""Remedies that one kind of finding asks for by name, so that they need no conditions."""

from inspector.analysis.remedies.base import Remedy
from inspector.model import LimitKind

_RAISE = {
    LimitKind.ACCUMULATED: "raise `torch._dynamo.config.accumulated_recompile_limit`",
    LimitKind.OWN: "raise `recompile_limit=` in its `torch.compile`",
}


class StayUnderLimit(Remedy):
    kind: LimitKind
    wording = "Fix the causes of the recompiles, or {self.raising}."

    @property
    def raising(self) -> str:
        return _RAISE.get(self.kind, "raise `torch._dynamo.config.recompile_limit`")


class RaiseLimit(StayUnderLimit):
    wording = (
        "If you need all these graphs, {self.raising}, and then call `torch.compiler.reset()`: "
        "until a reset, the function stays eager."
    )


class RaiseLimitOnly(StayUnderLimit):
    """Where the limit raises, torch does not give up on the function, so no reset is needed."""

    wording = "If you need all these graphs, {self.raising}."


class KeepCounterOut(Remedy):
    wording = (
        "`{target}` keeps increasing, so no limit is high enough. Compile a smaller part of the "
        "code that does not read it."
    )


class RemoveCauses(Remedy):
    wording = "Fix the causes of the recompiles. A higher limit would only delay the problem."


class Reset(Remedy):
    wording = "Call `torch.compiler.reset()`."
    snippet = "torch.compiler.reset()"


class RaiseLimitOnThread(Remedy):
    wording = (
        "Set `torch._dynamo.config.recompile_limit` on the thread that makes the calls, and then "
        "call `torch.compiler.reset()`."
    )


class DefineInOwnCell(Remedy):
    wording = "Define `{target}` in a cell of its own that you do not re-run."


class GuardHooks(Remedy):
    wording = (
        "Register the hook before the first call, or set "
        "`torch._dynamo.config.skip_nnmodule_hook_guards = False` before it."
    )
    snippet = "torch._dynamo.config.skip_nnmodule_hook_guards = False"


class ReadBeforeWriting(Remedy):
    wording = "Finish reading the old value of `{target}` before writing to it."


class RecordFirstCall(Remedy):
    wording = "Record its first call to see why. A built-in module needs `torch.compile(m)`."


class AcceptEachModule(Remedy):
    accepts = True
    wording = (
        "Modules that are built differently each need a graph, and identical modules share one. "
        "Keep `torch._dynamo.config.recompile_limit` above the number of different modules."
    )


class AcceptSharedCache(Remedy):
    accepts = True
    wording = (
        "Nothing is wrong yet: each function keeps its graphs. If together they need more graphs "
        "than the limit, raise `torch._dynamo.config.recompile_limit`."
    )


class AllowFallback(Remedy):
    wording = (
        "Build the function with `mode=inspector.mode(fallback=True)` to run such nodes through "
        "their own `perform`."
    )
    snippet = "mode=inspector.mode(fallback=True)"


_LINKERS_FAULT = "The bug is in the linker's code for this node, not in your graph or inputs. "


class BypassConversion(Remedy):
    wording = _LINKERS_FAULT + AllowFallback.wording
    snippet = "mode=inspector.mode(fallback=True)"


class LeaveJax(Remedy):
    wording = _LINKERS_FAULT + "Build the function with another mode, such as `mode='NUMBA'`."


class IndexWithFixedLength(Remedy):
    wording = (
        "JAX needs the bounds of a slice to be constants. Index with a vector of fixed length, as "
        "in `x[start + pt.arange(n)]`, or use another mode."
    )


class FallBackOnTorch(Remedy):
    wording = "`inspector.mode(fallback=True)` runs such nodes, but on torch, not on JAX."


class AllowBreaks(Remedy):
    wording = "A node that breaks the graph or falls back needs `fullgraph=False`."


class UseRealDevice(Remedy):
    wording = "Tensors on `meta` have shapes but no values."


class ConvertOp(Remedy):
    wording = (
        "It runs in NumPy and splits the compiled graph. To keep it in torch, use other Ops there "
        "or register a conversion with `pytorch_funcify`."
    )


class ImplementInNumba(Remedy):
    wording = (
        "Write that step with PyTensor's own Ops, or give the Op Numba code with "
        "`pytensor.link.numba.dispatch.basic.register_funcify_default_op_cache_key`."
    )


class SamePathOnEveryRank(Remedy):
    wording = "Make every rank take the same path through the compiled code."


class SameValueOnEveryRank(Remedy):
    wording = "Keep {target} the same on every rank, or use it outside the compiled code."


class SameShapeOnEveryRank(Remedy):
    wording = "Give `{target}` the same shape on every rank, by padding or `drop_last=True`."


class MarkDynamicOnEveryRank(Remedy):
    dims: tuple[int, ...]
    wording = (
        "Give `{target}` the same shape on every rank, by padding or `drop_last=True`, or call "
        "`torch._dynamo.mark_dynamic({target}, {dims})` on every rank."
    )
    snippet = "torch._dynamo.mark_dynamic({target}, {dims})"


class UseWorkaround(Remedy):
    wording = "{self.gist}. This workaround was run and gave the right result."
    snippet = "{target}"

    @property
    def gist(self) -> str:
        """Code of several lines is for the Values tab and the report."""
        code = str(self.target)
        return (
            f"Use `{code}`"
            if "\n" not in code
            else "Make the edit shown in the Values tab, or under Checks in the report"
        )


class ReportMismatch(Remedy):
    wording = "Run it uncompiled, and report it with `inspector.check(...).repro()`."
