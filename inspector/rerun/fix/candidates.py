"""The edits that are worth running for each break and each recompile of a run."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from inspector.analysis.findings.recompiles import remedy_of
from inspector.analysis.findings.roots import Group, by_root
from inspector.analysis.remedies import objects, scalars, sizes, tensors
from inspector.analysis.remedies.base import Change, Remedy
from inspector.analysis.remedies.breaks import logging_option
from inspector.model import Break, BreakKind, CauseKind, Journal, Path, Role, Root, Use
from inspector.rerun.fix.edits import branches, numbers, printing, reads, selections
from inspector.rerun.fix.edits.arguments import CallSite, MarkSizes, WrapArguments
from inspector.rerun.fix.edits.base import Edit
from inspector.rerun.fix.edits.options import CompileDynamic, Configure
from inspector.rerun.fix.runs import Candidate

Sites = tuple[CallSite, ...]
#: An edit, and whether it is what the finding advises.
Option = tuple[Edit, bool]

_CONFIG = "torch._dynamo.config"
_ARGUMENTS = (Root.ARGUMENT, Root.UNNAMED)
_DYNAMIC = (sizes.CompileDynamic, scalars.MakeSizeSymbolic, scalars.PassSymbolicInteger)
#: The remedies that put something around an argument, which is `_0`.
_WRAPS: dict[type[Remedy], str] = {
    tensors.Contiguous: "_0.contiguous()",
    tensors.ContiguousArray: '_0.copy(order="C")',
    tensors.KeepChannelsLast: "_0.contiguous(memory_format=torch.{0.part})",
    tensors.CloneToPlainStrides: "_0.clone(memory_format=torch.contiguous_format)",
    tensors.CloneToOffsetZero: "_0.clone()",
    tensors.OneDtype: "_0.to(torch.{0.old})",
    tensors.Detach: "_0.detach()",
    tensors.DistinctTensor: "_0.view_as(_0)",
    objects.ResolveConjugate: "_0.resolve_conj()",
    sizes.CloneView: "_0.clone()",
}


def candidates(journal: Journal, sites: Mapping[str, Sites], gradients: bool) -> list[Candidate]:
    """Breaks come first, since the code that they split off brings recompiles of its own."""
    found: dict[Edit, Candidate] = {}

    def add(options: Iterator[Option], subject: str, function: str) -> None:
        for edit, is_advised in options if not journal.is_generated(function) else ():
            known = found.setdefault(edit, Candidate(edit, (), function, is_advised))
            found[edit] = replace(known, subjects=(*known.subjects, subject))

    for site in journal.breaks:
        if not site.internal:
            add(_for_break(site, journal, gradients), site.subject, site.function)
    # An unbacked size covers every value, and so spares the other edits for that size.
    groups = sorted(by_root(journal), key=lambda each: each.history[0].use != Use.ZERO_OR_ONE)
    for group in groups:
        alike = [each for each in groups if each.function == group.function]
        own = sites.get(group.function) or sites.get(_called(journal, group), ())
        add(_for_recompile(group, alike, own), group.subject, group.function)
    return list(found.values())


def _called(journal: Journal, group: Group) -> str:
    calls = (run.call for run in journal.calls.runs)
    return next((c.function for c in calls if group.compilations[0] in c.compilations), "")


def _for_break(site: Break, journal: Journal, gradients: bool) -> Iterator[Option]:
    at = None if site.library else site.origin
    if site.logger == "print":
        yield Configure((printing.DEFER.format("print"),)), False
    if at and site.kind != BreakKind.DATA_BRANCH:
        yield printing.DeferPrinting(at), site.kind == BreakKind.SIDE_EFFECT
    if at and site.kind == BreakKind.ITEM:
        yield reads.KeepTensor(at), True
    if at and site.kind == BreakKind.DATA_BRANCH:
        yield branches.UseWhere(at, gradients), True
        yield branches.UseCond(at), True
    if at and site.kind == BreakKind.DYNAMIC_SHAPE:
        yield selections.MaskInstead(at, gradients), True
    if at and site.kind == BreakKind.EXPLICIT:
        yield reads.RemoveBreak(at), True
    if site.option:
        yield Configure((f"{_CONFIG}.{site.option} = True",)), True
    # A library's message that is never shown can go. The user's own may be wanted another day.
    if "." in site.logger and not at:
        ignore = f"{_CONFIG}.{logging_option(site, journal)}.add({site.logger})"
        yield Configure((f"import {site.logger.partition('.')[0]}", ignore)), True


def _for_recompile(group: Group, alike: list[Group], sites: Sites) -> Iterator[Option]:
    change, remedy = Change(group.history, group.compilations[0]), remedy_of(group)
    function = group.function
    if template := _WRAPS.get(type(remedy)):
        same = [each for each in alike if type(remedy_of(each)) is type(remedy)]
        names = _argument_names([cause.path for each in same for cause in each.history], same)
        yield WrapArguments(names, template.format(remedy), sites), True
        if isinstance(remedy, tensors.Contiguous):
            yield WrapArguments(names, _WRAPS[tensors.CloneToPlainStrides], sites), False
    elif isinstance(remedy, sizes.DynamicParameters):
        flags = ("force_parameter_static_shapes", "force_nn_module_property_static_shapes")
        setting = Configure(tuple(f"{_CONFIG}.{flag} = False" for flag in flags))
        yield CompileDynamic(function, sites, setting), True
    elif isinstance(remedy, sizes.TellSizesApart):
        home = "torch.fx.experimental._config"
        yield Configure((f"import {home}", f"{home}.use_duck_shape = False")), True
    elif any(cause.kind == CauseKind.SHAPE for cause in group.history):
        yield from _for_size(change, remedy, function, alike, sites)
    elif change.kind == CauseKind.VALUE and type(change.new) in (int, float):
        yield from _for_number(change, remedy, function, sites)
    elif change.kind == CauseKind.TYPE and {change.before, change.after} == {"int", "float"}:
        yield WrapArguments(_argument_names([change.target], []), "float(_0)", sites, True), True


def _argument_names(paths: list[Path], groups: list[Group]) -> tuple[str, ...]:
    whole = (path.parent if path.role == Role.BASE else path for path in paths)
    names = [path.code for path in whole if path.root in _ARGUMENTS and not path.steps]
    also = [name for group in groups for cause in group.history for name in cause.also]
    return tuple(dict.fromkeys(names + also))


def _for_size(
    change: Change, remedy: Remedy, function: str, alike: list[Group], sites: Sites
) -> Iterator[Option]:
    if change.use not in (Use.OTHER, Use.ZERO_OR_ONE):
        return
    causes = [
        c for g in alike for c in g.history if (c.kind, c.use) == (CauseKind.SHAPE, change.use)
    ]
    varying = Change(causes, change.compilation).sizes if causes else ()
    marked = tuple((Path.of(name), dims) for name, dims in varying)
    if change.use == Use.ZERO_OR_ONE:
        mark = MarkSizes(sizes.MarkUnbacked.function, marked, sites)
        yield mark, isinstance(remedy, sizes.MarkUnbacked)
        if len(marked) > 1 and len({dims for _, dims in marked}) == len(marked[0][1]) == 1:
            # Without one name for them, the code cannot know that these sizes are equal.
            yield replace(mark, options=', shape_id="batch"'), False
        return
    yield from _dynamic(change, remedy, function, sites)
    mark = MarkSizes("torch._dynamo.maybe_mark_dynamic", marked, sites)
    yield mark, isinstance(remedy, sizes.MarkDynamic | sizes.AllowDynamic)


def _dynamic(change: Change, remedy: Remedy, function: str, sites: Sites) -> Iterator[Option]:
    if change.dynamic:
        return
    is_advised = isinstance(remedy, _DYNAMIC)
    yield CompileDynamic(function, sites), is_advised
    if "Trainer" in change.caller.entry:
        setting = 'os.environ["ACCELERATE_DYNAMO_USE_DYNAMIC"] = "1"'
        yield Configure(("import os", setting)), is_advised
    if change.caller.library and change.dynamic is None:
        yield Configure((f"{_CONFIG}.assume_static_by_default = False",)), False


def _for_number(change: Change, remedy: Remedy, function: str, sites: Sites) -> Iterator[Option]:
    target = change.target
    has_floats = any(float in (type(each.old), type(each.new)) for each in change.history)
    # Single precision suits every device, and double is for a program that would notice.
    dtypes = ["float32" if type(change.old) is int else "", "float64"] if has_floats else [""]
    is_arithmetic = change.use in (Use.OTHER, Use.BRANCH) and change.role != Role.OPTION
    for dtype in dtypes if is_arithmetic and not target.is_internal else ():
        in_tensor = numbers.KeepInTensor(target, dtype)
        if isinstance(remedy, scalars.TensorLearningRate):
            yield numbers.TensorLearningRate(target, dtype), True
        elif not change.editable:
            break
        elif change.role == Role.ATTRIBUTE:
            yield numbers.KeepInBuffer(target, dtype), isinstance(remedy, scalars.KeepInBuffer)
            yield in_tensor, False
        elif target.root in _ARGUMENTS and not target.steps:
            wrap = WrapArguments((target.code,), in_tensor.template, sites, is_number=True)
            yield wrap, isinstance(remedy, scalars.PassAsTensor)
        else:
            yield in_tensor, isinstance(remedy, scalars.KeepAsTensor)
    if change.role == Role.ATTRIBUTE and not has_floats:
        yield Configure((f"{_CONFIG}.allow_unspec_int_on_nn_module = True",)), False
    if change.use != Use.BRANCH:
        yield from _dynamic(change, remedy, function, sites)
