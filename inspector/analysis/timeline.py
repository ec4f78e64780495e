"""The phases of a compile as they nest in time."""

import re
from collections.abc import Iterator
from dataclasses import replace

from inspector.model import Compilation, Span

# What torch's names for its phases mean. The first pattern that fits counts.
_MEANINGS = {
    r"^dynamo$": "compile",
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
    r"^async_compile\.wait$": "waiting for the C++ or Triton compiler",
    r"^CachingAutotuner\.|autotun(e|ing)": "autotuning",
}


def meaning(name: str) -> str:
    """Torch's own name, if we have no plainer one."""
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
