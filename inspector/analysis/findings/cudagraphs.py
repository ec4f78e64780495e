"""Findings about graphs that run without the CUDA graphs that were asked for."""

from collections.abc import Iterator

from inspector.analysis.remedies.base import NoKnownFix, Remedy
from inspector.model import Compilation, CudagraphSkip, Finding, Journal
from inspector.model import CudagraphSkipKind as Kind
from inspector.observe.sources import is_editable


class UseGpuOrDefaultMode(Remedy):
    wording = (
        "Move the model and its inputs to a GPU, or turn CUDA graphs off: use the default mode, "
        'or `mode="max-autotune-no-cudagraphs"` in place of `"max-autotune"`.'
    )


class MoveToGpu(Remedy):
    wording = "Keep every tensor of the graph on the GPU, 0-d ones and learning rates included."


class CompileEachDevice(Remedy):
    wording = "Compile a separate function for each device."


class ReturnOrMarkStatic(Remedy):
    wording = (
        "Return the new value instead of writing into the input. If it is the same tensor in "
        "every call, run `torch._dynamo.mark_static_address` on it before the first call."
    )


class MoveOperationOut(Remedy):
    wording = "Move that operation out of the compiled function."


class UseStaticSizes(Remedy):
    wording = "Pad the inputs to a few fixed sizes, and compile with `dynamic=False`."


class KeepAddresses(Remedy):
    wording = "Update parameters and buffers in place, so that they keep their addresses."


_TOLD: dict[Kind, tuple[str, type[Remedy]]] = {
    Kind.NO_GPU: ("all its tensors are on the CPU", UseGpuOrDefaultMode),
    Kind.CPU_TENSOR: ("it uses a tensor on the CPU", MoveToGpu),
    Kind.DEVICES: ("it uses several devices", CompileEachDevice),
    Kind.MUTATION: ("it writes into an input", ReturnOrMarkStatic),
    Kind.OPERATION: ("an operation cannot be captured", MoveOperationOut),
    Kind.SYMBOLIC_SIZES: ("it has symbolic sizes", UseStaticSizes),
    Kind.RECORDINGS: ("it had to be recorded again too often", KeepAddresses),
}


def findings(journal: Journal) -> Iterator[Finding]:
    """One for each function and reason, however many of its graphs have it."""
    first: dict[object, Finding] = {}
    for compilation in journal.compilations:
        for skip in compilation.cudagraph_skips:
            function = compilation.continues or compilation.function
            kind = Kind.NO_GPU if compilation.device == "cpu" else skip.kind
            key = (function, kind) if kind == Kind.NO_GPU else (function, kind, skip.location)
            first.setdefault(key, _finding(function, kind, skip, compilation))
    return iter(first.values())


def _finding(function: str, kind: Kind, skip: CudagraphSkip, compilation: Compilation) -> Finding:
    why, remedy = _TOLD.get(kind, ("", None))
    caller = compilation.caller and compilation.caller.location
    where = skip.location or compilation.location
    is_own = where is not None and is_editable(where.file)
    if kind in (Kind.OPERATION, Kind.DEVICES) and not is_own:
        remedy = None
    at = f", at {skip.location}" if skip.location else ""
    said = f" Torch's reason: {skip.reason}." if skip.reason else ""
    message = f"`{function}` runs without CUDA graphs{f', because {why}' * bool(why)}{at}.{said}"
    fix = remedy(None) if remedy else NoKnownFix(None, "")
    location = where if is_own or skip.location else caller or where
    return fix.finding("cudagraph_skip", message, 0.0, location, compilation.id)
