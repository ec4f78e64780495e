"""Compiles that the disk cache could have served, but for something that changed."""

from collections import defaultdict
from collections.abc import Iterator

from inspector.analysis.remedies.base import NoKnownFix, Remedy, listed
from inspector.analysis.units import counted
from inspector.model import Compilation, Finding, Journal, KeyChange, KeyPart, NodeKind

KIND = "disk_cache_miss"
_MOST_CHANGES = 5
#: The seconds of tracing from which a bypass that has no fix is worth a finding.
_WORTH_TELLING = 10.0


class KeepSetting(Remedy):
    wording = (
        "Give the setting the same value in every run. If the change was intended, the next run "
        "will hit the cache."
    )


class KeepInputs(Remedy):
    wording = (
        "If sizes vary from run to run, mark them with `torch._dynamo.mark_dynamic`, so that one "
        "cache entry covers them all."
    )


class NextRunHits(Remedy):
    accepts = True
    wording = "The new entry is stored, so the next run like this one will hit the cache."


class DeleteEntry(Remedy):
    wording = "Delete `{target}`."


class CacheCustomFunctions(Remedy):
    wording = (
        "Set `torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True` "
        "before the first call."
    )
    snippet = "torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True"


class GivePassUuid(Remedy):
    wording = (
        "Make the pass a `torch._inductor.custom_graph_pass.CustomGraphPass`, whose `uuid()` "
        "changes only when its code does."
    )


def findings(journal: Journal) -> Iterator[Finding]:
    """One for all the graphs that missed for the same reason."""
    by_reason: dict[str, list[Compilation]] = defaultdict(list)
    for each in journal.compilations:
        if each.cache_changes and not journal.is_earlier(each):
            by_reason[_reason(each)].append(each)
    for reason, (first, *others) in by_reason.items():
        more = f" and {counted(len(others), 'other graph')}" if others else ""
        message = f"Disk cache miss for `{first.function}`{more}: {reason}."
        remedy, seconds = _remedy(first), sum(each.seconds for each in (first, *others))
        yield remedy.finding(KIND, message, seconds, first.location, first.id)
    yield from _traced_again(journal)


def _traced_again(journal: Journal) -> Iterator[Finding]:
    by_reason: dict[str, list[Compilation]] = defaultdict(list)
    for each in journal.compilations:
        is_told = any(change.part == KeyPart.BYPASS for change in each.cache_changes)
        if each.aot_bypass and not (is_told or each.generated or journal.is_earlier(each)):
            by_reason[each.aot_bypass].append(each)
    for reason, (first, *others) in by_reason.items():
        seconds = sum(each.timings.get("AOTAutograd", 0.0) for each in (first, *others))
        is_custom = "autograd_function_apply" in reason
        if is_custom or seconds >= _WORTH_TELLING:
            why = (
                "The graph contains an `autograd.Function`"
                if is_custom
                else f"Torch's reason: {reason}"
            )
            message = (
                f"AOTAutograd's disk cache cannot store `{first.function}`, so every run traces "
                f"it again. {why}."
            )
            remedy = CacheCustomFunctions(None) if is_custom else NoKnownFix(None, "")
            yield remedy.finding(KIND, message, seconds, first.location, first.id)


def _reason(compilation: Compilation) -> str:
    changes = compilation.cache_changes
    match changes[0].part:
        case KeyPart.BYPASS:
            reason = changes[0].name.rstrip(".")
            return (
                f"torch bypasses the cache, so every run compiles again. Torch's reason: {reason}"
            )
        case KeyPart.DAMAGED:
            return "its stored entry is damaged, or could not be loaded"
        case KeyPart.GUARDS:
            return "its stored entry has conditions on sizes that these inputs do not meet"
    told = [_change(each, compilation) for each in changes[:_MOST_CHANGES]]
    rest = len(changes) - _MOST_CHANGES
    told += [f"{counted(rest, 'more thing')} changed"] * (rest > 0)
    return f"compared with the closest stored entry, {listed(told)}"


def _change(change: KeyChange, compilation: Compilation) -> str:
    is_told = change.before and change.after and change.before != change.after
    how = f"went from `{change.before}` to `{change.after}`" if is_told else "changed"
    match change.part:
        case KeyPart.INPUT:
            return f"the {change.name} of {_input(compilation, change.position)} {how}"
        case KeyPart.GRAPH:
            return "the graph changed"
        case KeyPart.TORCH:
            return "the build of torch changed"
        case KeyPart.SYSTEM:
            return "the device, its driver or Triton changed"
    return f"`{change.name}` {how}"


def _input(compilation: Compilation, position: int | None) -> str:
    stage = compilation.stages.get("aten")
    inputs = [each for each in stage.nodes if each.kind == NodeKind.INPUT] if stage else []
    label = (
        inputs[position].label if position in range(len(inputs)) and position is not None else ""
    )
    return f"`{label}`" if label else f"the graph's input {position}"


def _remedy(compilation: Compilation) -> Remedy:
    changes = compilation.cache_changes
    parts = {each.part for each in changes}
    if KeyPart.BYPASS in parts:
        return GivePassUuid(None) if "custom" in changes[0].name else NoKnownFix(None, "")
    if KeyPart.DAMAGED in parts:
        return DeleteEntry(changes[0].name)
    if KeyPart.SETTING in parts:
        return KeepSetting(None)
    is_static = not compilation.symbols and not compilation.generated
    is_resized = is_static and all(each.name == "shape" for each in changes)
    return KeepInputs(None) if is_resized else NextRunHits(None)
