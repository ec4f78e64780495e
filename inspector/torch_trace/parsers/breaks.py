"""Dynamo's `dynamo_graph_break_reason` artifact as a break."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import PureWindowsPath

from inspector.model import Break, BreakKind, Location
from inspector.observe.privacy import redact
from inspector.observe.sources import editable_frame, in_package, is_users, library_of, users_frame
from inspector.observe.values import shorten
from inspector.torch_trace.parsers.stacks import frames, function_names, marked_code, quoted_code

Stack = Sequence[tuple[str, int]]

_LONGEST = 2000
# This line stands between the title and the explanation of a break inside `cond` and its like.
_OPERATOR = r"\n +Higher Order Operator: (.*)"
# This says only which instruction was being traced. The reason follows it.
_LEAD_IN = r"(?:Encountered graph break when attempting.*:\s+(?=\S))?"
_DDP = "DistributedDataParallel"
_DDP_HELPERS = re.compile(r"torch[/\\](nn[/\\]parallel|distributed|autograd)[/\\]")
# Tried in order on torch's title, explanation and debug context.
_KINDS = [
    (BreakKind(kind), re.compile(pattern, re.IGNORECASE))
    for kind, pattern in [
        ("explicit", r"graph_break\(\)`|\.disable\b|User-inserted|skip_frame|step_unsupported"),
        ("data_branch", r"Data-dependent (branch|assertion|jump)|Could not guard on data-dep"),
        ("data_branch", r"generic_jump|Dynamic control flow"),
        ("item", r"Tensor\.(item|tolist|numpy)\b|_local_scalar_dense|Data dependent operator"),
        ("dynamic_shape", r"Dynamic shape operator|output shape depends|Dynamic slicing"),
        (
            "side_effect",
            r"operator `(print|open|input)`|builtin: print|BuiltinVariable\(print|"
            r"\blogging\b|\bLogger\b|`_?warnings\.warn|\bpprint\b"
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


def parse_break(payload: str, callers: Stack = ()) -> tuple[Break, list[tuple[str, int]]]:
    """The break, and the user's stack at it, outermost first.

    `callers` are the frames around the compiled call, as far as they are known. `Break.skipped`
    is set if the frame being traced was given up; whoever knows that frame's name should put it
    there.
    """
    message, _, internal_trace = payload.partition("\nTraceback (most recent call last):")
    head, _, user_trace = message.rpartition("User code traceback:")
    if not head:
        head = user_trace = message
    stack = frames(user_trace)
    if not stack and (at := re.match(r"Graph break in user code at (.+):(\d{1,9})", payload)):
        stack = [(at[1], int(at[2]))]
    text = redact(head if "Explanation:" in head else head + internal_trace)
    operator = _first(_OPERATOR, text)
    title, reason = _reason(re.sub(_OPERATOR, "", text))
    context = _first(r"Developer debug context: (.*)", text)
    evidence = f"{reason} {context}"
    kind = next((kind for kind, pattern in _KINDS if pattern.search(evidence)), BreakKind.OTHER)
    site = _located(Break(kind, reason, title=title), stack, callers, user_trace)
    if site.origin and kind in _VAGUE and _PRINTS.match(site.origin.code):
        kind = BreakKind.SIDE_EFFECT
    names = function_names(user_trace)
    internal = kind == BreakKind.EXPLICIT and bool(stack) and in_package(stack[-1][0], "torch")
    # A scheduler wraps its optimizer's step in code that torch has chosen not to trace.
    internal = internal or bool(re.search(r"torch[/\\]optim[/\\].* should not be traced", head))
    is_ddps = _is_ddps_own(stack, reason)
    site = replace(
        site,
        kind=kind,
        culprit=_DDP * is_ddps,
        skipped=(names[-1] if names else "the function") if _SKIPS.search(head) else "",
        internal=internal or is_ddps,
        skips_rest="skipping the rest" in payload,
        id=_first(r"/gb/(gb\d{4})\.html", head).upper(),
        operand=_operand(context),
        option=_option(title, text, operator),
        in_checkpoint="checkpoint" in operator,
        logger=_logger(evidence),
        raised=_first(r"^raised exception (?:ExceptionVariable\(<class ')?([\w.]+)", context),
    )
    return site, stack


def _is_ddps_own(stack: Stack, reason: str) -> bool:
    """Whether the break is in the code that DDP runs around the model."""
    files = [file for file, _ in stack if is_users(file) or in_package(file, "torch")]
    if f"`{_DDP}." in reason:
        return True
    after_user = list(takewhile(lambda file: not is_users(file), reversed(files)))
    return bool(after_user and _DDP_HELPERS.search(after_user[0]) and any(map(_in_ddp, after_user)))


def _in_ddp(file: str) -> bool:
    return PureWindowsPath(file).match("nn/parallel/distributed.py")


def _first(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    return found[1] if found else ""


def _reason(text: str) -> tuple[str, str]:
    """The title of the first break in the text, and that with its explanation."""
    found = re.search(r"(?:Reason: |Unsupported: )?([^\n]+)\n\s+Explanation: ([^\n]*)", text)
    if found is None:
        line = (
            _first(rf"Reason: {_LEAD_IN}(?:Unsupported: )?(.+)", text)
            or text.strip().split("\n")[0]
        )
        return (shorten(line, _LONGEST),) * 2
    title = re.sub(r"^.*(?:Reason|Unsupported): ", "", found[1]).strip().rstrip(".")
    explanation = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", found[2].strip())
    return shorten(title, _LONGEST), shorten(f"{title}. {explanation}", _LONGEST)


def _located(site: Break, stack: Stack, callers: Stack, trace: str) -> Break:
    """A break in a library stands at the user's line that leads to it, if compiled code has one."""
    # A lambda stands on the line that calls it, so each caller accounts for one frame only.
    outside, inside = Counter(callers), list(stack)
    while len(inside) > 1 and outside[inside[0]]:
        outside[inside.pop(0)] -= 1
    origin = users_frame(inside)
    if origin is None:
        return site
    shown = editable_frame(inside) if callers else origin
    location, inner = (Location(*at, quoted_code(trace, *at)) for at in (shown or origin, origin))
    site = replace(site, location=location, expression=shorten(marked_code(trace, *origin), 100))
    if library := library_of(origin[0]):
        layer = dict(zip(frames(trace), function_names(trace), strict=True)).get(origin, "")
        return replace(site, library=library, inner=inner, layer=layer)
    return site


def _operand(context: str) -> str:
    """The type of the value that dynamo could not branch on, or hand to an operation."""
    if "jump with NumpyNdarrayVariable" in context:
        return "numpy"
    given = context.partition("call_function args:")[2]
    return _first(r"UserDefined\w*Variable\((?:<class '(?:.*?\.)?)?(\w+)", given)


def _option(title: str, text: str, operator: str) -> str:
    # Before 2.11, torch has this option but gives no hint of it.
    if "RNN, GRU" in title:
        return "allow_rnn"
    option = _first(r"(?:Hint:|Set) .*?torch\._dynamo\.(?:config\.)?(\w+) ?= ?True", text)
    # Torch gives the hint for checkpoints under every operator.
    is_for_other = "checkpoint" in option and operator and "checkpoint" not in operator
    return "" if is_for_other else option


def _logger(evidence: str) -> str:
    if method := _first(r"method: <\w*Logger .*?>\.(\w+)", evidence):
        return f"logging.Logger.{method}"
    if "builtin operator `print`" in evidence:
        return "print"
    return "warnings.warn" * bool(re.search(r"`_?warnings\.warn`", evidence))
