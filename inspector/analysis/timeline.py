"""The phases of a compile as they nest in time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from inspector.model import Compilation, Span

# What torch's names for its phases mean. The first pattern that fits counts.
_MEANINGS = {
    r"^dynamo$|^entire_frame_compile$": "compile",
    r"^entire_backward_compile$": "backward compile",
    r"^backward$|\.bw_compiler$|^backward\._backward_impl$": "backward compile",
    r"^bytecode_tracing$": "tracing",
    r"^build_guards$": "guards",
    r"^(backend_compile|OutputGraph\.call_user_compiler)$": "backend",
    r"^create_aot_dispatcher_function$": "AOTAutograd",
    r"^inductor_compile$|^compile_fx_inner$": "inductor",
    r"^_recursive_(\w+)_passes$": r"\1 passes",
    r"^pass\.(?:\w+\.)?(.*)": r"pass \1",
    r"^aot_collect_metadata$": "finding mutations and aliases",
    r"^aot_trace_joint_graph$": "tracing the backward pass",
    r"^min_cut_rematerialization_partition$": "choosing what to save",
    r"^Scheduler\.codegen$": "writing kernels",
    r"^PyCodeCache\.load_by_key_path$": "building and loading",
    r"^GraphLowering\.run$": "lowering",
    r"^Scheduler\.__init__$": "scheduling and fusion",
    r"^GraphLowering\.codegen$": "code generation",
    r"^(compile_file|CppCodeCache\.\w+|AotCodeCompiler\.compile)$": "C++ compiler",
    r"^async_compile\.precompile$": "Triton compiler",
    r"^async_compile\.wait$": "C++ or Triton compiler",
    r"^CachingAutotuner\.|autotun(e|ing)": "autotuning",
}
#: The keys of `timings` that torch's spans tell in more detail.
_NESTED_TIMINGS = (
    "dynamo",
    "backend",
    "AOTAutograd",
    "inductor passes",
    "code generation",
    "backward",
)


def meaning(name: str, device: str = "") -> str:
    """Torch's own name, if we have no plainer one."""
    if name == "async_compile.wait" and re.fullmatch(r"cpu|(cuda|xpu)(:\d+)?", device):
        return "C++ compiler" if device == "cpu" else "Triton compiler"
    for pattern, words in _MEANINGS.items():
        if found := re.search(pattern, name):
            return found.expand(words)
    return name


def nested(compilation: Compilation) -> Iterator[tuple[Span, int]]:
    """Each phase with its depth, in order of their starts. None outlasts the one that holds it."""
    ends: list[float] = []
    for span in sorted(_spans(compilation), key=lambda each: (each.started, -each.seconds)):
        while ends and span.started >= ends[-1]:
            ends.pop()
        if ends and span.started + span.seconds > ends[-1]:
            span = replace(span, seconds=ends[-1] - span.started)
        yield span, len(ends)
        ends.append(span.started + span.seconds)


def phases(compilation: Compilation) -> Iterator[tuple[Span, int]]:
    """As `nested`, without the span that adds torch's own logging to the time of the compile."""
    names = {span.name for span in compilation.spans}
    if "entire_frame_compile" not in names:
        return nested(compilation)
    inner = [span for span in compilation.spans if span.name != "dynamo"]
    return nested(replace(compilation, spans=inner))


@dataclass
class Share:
    """The time in the phases of one name, without that in the named phases inside them."""

    name: str
    seconds: float = 0.0
    #: How many phases have the name, and whether any holds others.
    count: int = 0
    is_rest: bool = False


def breakdown(compilation: Compilation) -> list[Share]:
    """Shares that do not overlap, under the names that the phases have in the chart."""
    timings = compilation.timings
    is_torchs = any(meaning(span.name) == "compile" for span in compilation.spans)
    if not (is_torchs or any(span.name in timings for span in compilation.spans)):
        return [Share(name, seconds, 1) for name, seconds in timings.items()]
    shares: dict[str, Share] = {}
    around: list[Share | None] = []
    for span, depth in phases(compilation):
        del around[depth:]
        name, outer = meaning(span.name, compilation.device), around[-1] if around else None
        is_named = (name != span.name or name in timings) and not name.startswith("pass ")
        # What is put off until a graph first runs has a figure of its own in `timings`.
        is_put_off = outer is None and name == "autotuning"
        if not is_named or is_put_off or (outer and outer.name == name):
            around.append(outer)
            continue
        share = shares.setdefault(name, Share(name))
        share.seconds += span.seconds
        share.count += 1
        if outer:
            outer.seconds -= span.seconds
            outer.is_rest = True
        around.append(share)
    for name, seconds in timings.items():
        if not (is_torchs and name in _NESTED_TIMINGS):
            shares.setdefault(name, Share(name, seconds, 1))
    return [share for share in shares.values() if share.seconds > 0]


def _spans(compilation: Compilation) -> Iterator[Span]:
    """Where only the totals of the phases are known, they are laid end to end."""
    if compilation.spans:
        yield from compilation.spans
        return
    start = compilation.started
    for name, seconds in (compilation.timings or {"compile": compilation.seconds}).items():
        if seconds:
            yield Span(name, start, seconds)
        start += seconds
