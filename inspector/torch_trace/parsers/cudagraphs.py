"""Torch's reason for running a graph without CUDA graphs."""

import re

from inspector.model import CudagraphSkip, CudagraphSkipKind, Location
from inspector.observe.privacy import redact, shorten
from inspector.observe.sources import editable_frame
from inspector.torch_trace.parsers.stacks import frames, quoted_code

PREFIX = re.compile(r"(?:(?:skipping|disabling) cudagraphs? due to )+")
_KINDS = {
    CudagraphSkipKind.NO_GPU: r"no GPU ops",
    CudagraphSkipKind.CPU_TENSOR: r"cpu device",
    CudagraphSkipKind.DEVICES: r"multiple devices: \S",
    CudagraphSkipKind.MUTATION: r"mutated inputs",
    CudagraphSkipKind.OPERATION: r"incompatible op",
    CudagraphSkipKind.SYMBOLIC_SIZES: r"symbolic shapes",
    CudagraphSkipKind.RECORDINGS: r"re-recording",
}


def parse_skip(message: str) -> CudagraphSkip:
    reason, *trace = re.split(r"\.? Found from ?:? *\n", PREFIX.sub("", message), maxsplit=1)
    kinds = (kind for kind, pattern in _KINDS.items() if re.search(pattern, reason))
    at = editable_frame(frames("".join(trace)))
    return CudagraphSkip(
        next(kinds, CudagraphSkipKind.OTHER),
        shorten(redact(" ".join(reason.split())), 400).rstrip("."),
        Location(*at, quoted_code(trace[0], *at)) if at else None,
    )
