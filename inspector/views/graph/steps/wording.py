"""A step, and the way from one stage to the next, in plain words."""

import re
from collections import Counter

from inspector.analysis.remedies.base import listed
from inspector.model import Compilation, Journal, NodeKind, RewriteKind
from inspector.model.statements import Statement, short_op
from inspector.views.graph.steps.replay import Change, Route
from inspector.views.wording import counted

_MOST_NAMED = 4
_PURPOSES = {
    "view_to_reshape": "A reshape still works if inductor later chooses another layout.",
    "remove_noop_ops": "It drops operations whose result is the same as their input.",
    "remove_assert_ops": "It drops checks of metadata that tracing has already made.",
    "reorder_for_locality": "It moves each operation next to those that read it.",
    "stable_sort": "It puts each operation after those that it reads.",
    "constant_fold_uniform_value": "It constant-folds tensors filled with one known value.",
    "reinplace_inplaceable_ops": (
        "Nothing needs the old value afterwards, so the operation may write in place again."
    ),
    "decompose_auto_functionalized": (
        "The real operator replaces the functional wrapper, with a clone of each tensor that "
        "could not be written in place."
    ),
    "replace_random": "Inductor draws its own random numbers, so that it can fuse them.",
    "fuse_seed_creation_pass": "All seeds of the graph are drawn in one call.",
    "move_constructors_to_cuda": "It makes tensors on the device that uses them.",
    "freeze": "Weights become constants, and what depends only on them is precomputed.",
    "addmm": "One library call does the product and the sum.",
    "pointless_view": "The view changes nothing.",
    "pointless_view_pair": "The second view undoes the first.",
    "pointless_permute_pair": "The second permutation undoes the first.",
    "_sfdp_pattern": "Attention that was written out becomes one fused call.",
    "constant_folding": "Its inputs are constants, so it is computed at compile time.",
    "MergeOptimizer": "Duplicate computations are merged.",
    "FusionOptimizer": "Elementwise operations become one loop.",
    "insert_deepcopy": "An output must not share memory with an input or with another output.",
}
_ROUTES = {
    "rewritten": "PyTensor's rewrites",
    "aten": "From calls to ATen",
    "inductor": "Inductor's passes",
    "kernels": "Kernels",
    "backward_inductor": "Backward passes",
    "backward_kernels": "Backward kernels",
}
_TITLES = {
    RewriteKind.AUTOGRAD: "add the gradients",
    RewriteKind.PARTITION: "split forward from backward",
    RewriteKind.UNSEEN: "changes not recorded separately",
}


def route_name(route: Route) -> str:
    return _ROUTES[route.end]


def route_note(route: Route, changes: list[Change], shown: Compilation, journal: Journal) -> str:
    """How its steps are known, or how to get them."""
    if route.end.endswith("kernels"):
        return "Inductor plans all kernels at once. They are shown in the order of their launches."
    if route.end == "aten":
        note = "Torch traces all calls in one go. A step with an arrow shows what one call became."
        return f"{note} {shown.stages['aten'].note}".strip()
    if route.end == "rewritten" or not any(c.step.kind == RewriteKind.UNSEEN for c in changes):
        return ""
    if journal.origin == "log":
        return "A log holds the graph before and after all passes, and nothing of each one."
    if shown.disk_cache == "hit" or journal.origin == "peek" or journal.is_earlier(shown):
        why = "This compile was a disk cache hit, so no pass ran"
        why = why if shown.disk_cache == "hit" else "This was compiled before the recording"
        return f"{why}. `%%inspect --passes --fresh` shows each pass."
    return (
        "" if journal.passes else "`%%inspect --passes` or `record(passes=True)` shows each pass."
    )


def title(change: Change) -> str:
    """For a list."""
    step = change.step
    if step.kind in (RewriteKind.TRANSLATION, RewriteKind.FUNCTIONALIZATION):
        return f"{step.name} → {', '.join(short_op(each.op) for each in _sides(change)[1][:3])}"
    if step.kind in (RewriteKind.DECOMPOSITION, RewriteKind.ELIMINATION):
        return f"{step.name} → {counted(len(_sides(change)[1]), 'op')}"
    return _TITLES.get(step.kind, step.name)


def sentence(change: Change) -> str:
    step = change.step
    old, new = _sides(change)
    gone, come, name = _named(old), _named(new), f"`{step.name}`"
    written = listed([f"`{each}`" for each in step.written])
    match step.kind:
        case RewriteKind.TRANSLATION if new:
            return f"{name} becomes `{new[0].op}`."
        case RewriteKind.DECOMPOSITION:
            return f"{name} is decomposed into {come}."
        case RewriteKind.ELIMINATION:
            return f"{name} leaves no operation of its own."
        case RewriteKind.FUNCTIONALIZATION:
            told = f"{name} writes into {written}. Functionalization "
            told += f"replaces it with {come}" if new else "leaves no operation for it"
            is_closed = any(short_op(each.op) == "copy_" for each in new)
            return (
                told
                + ": the new value is computed separately, and copied back at the end" * is_closed
                + "."
            )
        case RewriteKind.KERNEL | RewriteKind.IN_PLACE:
            ops = [f"`{op}`" for each in new for op in each.note.split(", ") if op]
            told = f"{name} computes {listed(ops)}." if ops else f"{name} is launched."
            if step.kind == RewriteKind.IN_PLACE:
                told += f" It writes {written} in place, so no copy is left."
            return told
        case RewriteKind.AUTOGRAD:
            return f"AOTAutograd adds {counted(len(new), 'operation')} that compute the gradients."
        case RewriteKind.PARTITION:
            return (
                "The graph is split. The gradients go to the stage `backward`, and the forward "
                "graph returns the values that they need."
            )
    if not step.has_difference:
        return f"{name} replaces `{step.before}` with `{step.after}`."
    who = "A group of changes not recorded separately" if step.kind == RewriteKind.UNSEEN else name
    if step.kind == RewriteKind.PATTERN and step.name != step.within:
        who = f"The pattern {name}, in `{step.within}`,"
    purpose = _PURPOSES.get(re.sub(r"_\d+\w*$", "", step.name), "")
    return f"{who} {_deed(change, gone, come)}. {purpose}".strip()


def _deed(change: Change, gone: str, come: str) -> str:
    step = change.step
    if gone and come:
        is_in_place = all("in place" in each.note for each in step.added)
        if gone == come:
            return f"lets {gone} overwrite an input" if is_in_place else f"rewrites {gone}"
        return f"replaces {gone} with {come}"
    if gone or come:
        return f"removes {gone}" if gone else f"adds {come}"
    if step.added or step.rewired or step.removed:
        return "changes which values are read"
    return f"moves {counted(len(step.placed), 'operation')}, and changes none"


def _sides(change: Change) -> tuple[list[Statement], list[Statement]]:
    """The operations that go, and those that come. A reader that only changes is neither."""
    step = change.step
    old = [change.before[name] for name in step.removed if name in change.before]
    new = [each for each in step.added if each.name not in change.before]
    if not (old or new) or step.kind in (RewriteKind.PASS, RewriteKind.UNSEEN):
        old += (change.before[each.name] for each in step.added if each.name in change.before)
        new = list(step.added)
    old, new = ([each for each in side if each.kind == NodeKind.OP] for side in (old, new))
    return old, new


def _named(found: list[Statement]) -> str:
    counts = Counter(short_op(each.op) for each in found)
    names = [f"`{op}`" + f" ×{count}" * (count > 1) for op, count in counts.items()]
    if len(names) > _MOST_NAMED + 1:
        rest = sum(list(counts.values())[_MOST_NAMED:])
        names[_MOST_NAMED:] = [f"{rest:,} more"]
    return listed(names)
