"""Dynamo's `dynamo_graph_break_reason` artifact as a break."""

import re

from inspector.model import Break, BreakKind, Location
from inspector.observe.privacy import redact
from inspector.observe.sources import in_package, users_frame
from inspector.observe.values import shorten
from inspector.torch_trace.parsers.stacks import frames, function_names, quoted_code

# Tried in order on torch's title, explanation and debug context.
_KINDS = [
    (BreakKind(kind), re.compile(pattern, re.IGNORECASE))
    for kind, pattern in [
        ("explicit", r"graph_break\(\)`|\.disable\b|User-inserted|skip_frame|step_unsupported"),
        ("data_branch", r"Data-dependent (branching|assertion|jump)|Could not guard on data-dep"),
        ("item", r"Tensor\.(item|tolist|numpy)\(\)|_local_scalar_dense|Data dependent operator"),
        ("dynamic_shape", r"Dynamic shape operator|output shape depends|Dynamic slicing"),
        (
            "side_effect",
            r"operator `(print|open|input)`|\blogging\b|\bLogger\b|`_?warnings\.warn|\bpprint\b"
            r"|TextIO|StringIO|BufferedWriter|`write`|\btqdm\b",
        ),
        (
            "untraceable_call",
            r"marked as skipped|skipped function|SKIPLIST|know how to trace|C/C\+\+|\bbuiltin\b"
            r"|Unsupported (function|method) call|returned non-Tensor|ndarray method|deepcopy",
        ),
    ]
]
# Torch's message may be about some detail deep inside a logging call.
_VAGUE = (BreakKind.OTHER, BreakKind.UNTRACEABLE_CALL)
_PRINTS = re.compile(r"(p?print|[\w.]*log(ger|ging)?\.\w+|warnings\.warn)\(", re.IGNORECASE)
_SKIPS = re.compile(
    r"Skipping the function|results in a skip|graph break in loop|skipping the rest", re.IGNORECASE
)


def is_prelude(payload: str) -> bool:
    """When a backend fails softly, torch logs its traceback first, and the break itself after."""
    return payload.lstrip().startswith("WON'T CONVERT")


def parse_break(payload: str) -> tuple[Break, list[tuple[str, int]]]:
    """The break, and the user's stack at it, outermost first.

    `Break.skipped` is set if the frame being traced was given up; a caller that knows that
    frame's name should put it there.
    """
    message, _, internal_trace = payload.partition("\nTraceback (most recent call last):")
    head, _, user_trace = message.rpartition("User code traceback:")
    if not head:
        head = user_trace = message
    stack = frames(user_trace)
    if not stack and (at := re.match(r"Graph break in user code at (.+):(\d{1,9})", payload)):
        stack = [(at[1], int(at[2]))]
    reason, evidence = _reason(redact(head if "Explanation:" in head else head + internal_trace))
    kind = next((kind for kind, pattern in _KINDS if pattern.search(evidence)), BreakKind.OTHER)
    site = users_frame(stack)
    location = Location(*site, quoted_code(user_trace, *site)) if site else None
    if location and kind in _VAGUE and _PRINTS.match(location.code):
        kind = BreakKind.SIDE_EFFECT
    names = function_names(user_trace)
    skipped = (names[-1] if names else "the function") if _SKIPS.search(head) else ""
    internal = kind == BreakKind.EXPLICIT and bool(stack) and in_package(stack[-1][0], "torch")
    # A scheduler wraps its optimizer's step in code that torch has chosen not to trace.
    internal = internal or bool(re.search(r"torch[/\\]optim[/\\].* should not be traced", head))
    rest = "skipping the rest" in payload
    return Break(kind, reason, location, skipped=skipped, internal=internal, skips_rest=rest), stack


def _reason(text: str) -> tuple[str, str]:
    """The title and explanation of the first break in the text; and that with its context."""
    found = re.search(r"(?:Reason: |Unsupported: )?([^\n]+)\n\s+Explanation: ([^\n]*)", text)
    if found is None:
        line = re.search(r"Reason: (.+)", text)
        reason = shorten(line[1] if line else text.strip().split("\n")[0], 400)
        return reason, reason
    title = re.sub(r"^.*(?:Reason|Unsupported): ", "", found[1]).strip().rstrip(".")
    reason = shorten(f"{title}. {found[2].strip()}", 400)
    context = re.search(r"Developer debug context: (.*)", text)
    return reason, f"{reason} {context[1] if context else ''}"
