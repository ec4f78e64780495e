"""Edits of what a compiled callable is given, at each place that calls it."""

import re
from collections.abc import Iterator
from dataclasses import field, replace
from typing import Any, Self

import libcst as cst

from inspector.analysis.remedies import objects, scalars, sizes, tensors
from inspector.analysis.remedies.base import Change, Remedy, dims_text, listed
from inspector.fixing.changes import Conversion, Statement, dtype_argument
from inspector.fixing.edits import purity
from inspector.fixing.edits.edit import Edit, Problem, Unproven
from inspector.fixing.edits.numbers import dtypes_for, is_arithmetic
from inspector.fixing.sites import CallSite
from inspector.fixing.source import (
    Project,
    code,
    defined_before,
    expression,
    inside,
    statements,
)
from inspector.model import CauseKind, Journal, Path, Role, Root

_ARGUMENTS = (Root.ARGUMENT, Root.UNNAMED)
#: What each remedy puts around an argument, which is `_0`. `{0}` is the remedy.
_WRAPS: dict[type[Remedy], str] = {
    tensors.Contiguous: "_0.contiguous()",
    tensors.ContiguousArray: '_0.copy(order="C")',
    tensors.KeepChannelsLast: "_0.contiguous(memory_format=torch.{0.part})",
    tensors.CloneToPlainStrides: "_0.clone(memory_format=torch.contiguous_format)",
    tensors.CloneToOffsetZero: "_0.clone()",
    tensors.OneDtype: "_0.to(torch.{0.old.text})",
    tensors.Detach: "_0.detach()",
    tensors.DistinctTensor: "_0.view_as(_0)",
    objects.ResolveConjugate: "_0.resolve_conj()",
    sizes.CloneView: "_0.clone()",
}


class _Wrap(Edit):
    names: tuple[str, ...]
    #: `_0` stands for the argument.
    template: str
    function: str = field(repr=False)
    sites: tuple[CallSite, ...] = field(repr=False)
    wording = "Pass {self.passed} in every call."
    may_change_results = True
    reaches_live_objects = False

    @property
    def passed(self) -> str:
        return listed([f"`{self.template.replace('_0', name)}`" for name in self.names])

    def fitting(self, site: CallSite) -> frozenset[str]:
        """The arguments that the template can take in every call."""
        return site.arrays

    def apply(self, project: Project) -> Iterator[Project]:
        edited = project
        # One at a time, since a call may stand inside the argument of another.
        for site in self.sites:
            for name in (name for name in self.names if name in self.fitting(site)):
                call = site.call(edited)
                value, is_spelt = (call and site.argument(call, name)) or (None, False)
                if value and is_spelt:
                    change = Conversion(site.position, name, f"_0 = {self.template}")
                    new = {value: expression(self.template, value)}
                    edited = edited.edited({site.file: new}, change)  # type: ignore[dict-item]
        if edited is not project:
            yield edited


class ConvertArguments(_Wrap, carries_out=list(_WRAPS)):
    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        kind = type(problem.remedy)
        causes = (
            c for other, change in problem.alike if type(other) is kind for c in change.history
        )
        names = _argument_names([path for cause in causes for path in cause.paths])
        templates = [_WRAPS[kind].format(problem.remedy)]
        if kind is tensors.Contiguous:
            templates.append(_WRAPS[tensors.CloneToPlainStrides])
        for template in templates:
            yield cls(names, template, problem.function, problem.call_sites)

    def apply(self, project: Project) -> Iterator[Project]:
        for name in self.names:
            if _may_write(project, self.function, name):
                raise Unproven(
                    f"The function writes into `{name}`, and would then write into a copy."
                )
        return super().apply(project)


class PassAsTensor(_Wrap, carries_out=[scalars.PassAsTensor], another_way=[scalars.MoveBranchOut]):
    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        if (change := problem.change) and is_arithmetic(change):
            for dtype in dtypes_for(change):
                template = f"torch.tensor(_0{dtype_argument(dtype)})"
                yield cls(
                    _argument_names([change.target]), template, problem.function, problem.call_sites
                )

    def fitting(self, site: CallSite) -> frozenset[str]:
        return site.numbers


class PassAsFloat(_Wrap, carries_out=[objects.OneType]):
    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        if (change := problem.change) and {change.before, change.after} == {"int", "float"}:
            names = _argument_names([change.target])
            yield cls(names, "float(_0)", problem.function, problem.call_sites)

    def fitting(self, site: CallSite) -> frozenset[str]:
        return site.numbers


def _argument_names(paths: list[Path]) -> tuple[str, ...]:
    whole = (path.parent if path.role == Role.BASE else path for path in paths)
    return tuple(dict.fromkeys(p.code for p in whole if p.root in _ARGUMENTS and not p.steps))


def _may_write(project: Project, function: str, name: str) -> bool:
    """On any of its lines, also those that no call has run."""
    title = function.rpartition(".")[2]
    return any(
        purity.writes_into(each, name)
        for _, source in project.sources(title)
        for each in source.find(cst.FunctionDef)
        if each.name.value == title
    )


class _Mark(Edit):
    #: Such as `torch._dynamo.mark_dynamic`.
    mark: str
    sizes: tuple[tuple[Path, tuple[int, ...]], ...]
    sites: tuple[CallSite, ...] = field(repr=False)
    #: Further arguments of the mark, as source.
    options: str = ""
    wording = "Call {self.calls} before every call."
    reaches_live_objects = False

    @classmethod
    def of(cls, mark: str, problem: Problem) -> Self:
        """Marks every size of the function that varies in the same way."""
        assert problem.change is not None
        wanted = CauseKind.SHAPE, problem.change.use
        causes = [c for _, each in problem.alike for c in each.history if (c.kind, c.use) == wanted]
        varying = Change(causes, problem.change.compilation).sizes if causes else ()
        return cls(mark, tuple((Path.of(n), dims) for n, dims in varying), problem.call_sites)

    @property
    def calls(self) -> str:
        return listed([f"`{self._line(path.code, dims)}`" for path, dims in self.sizes])

    def _line(self, tensor: str, dims: tuple[int, ...] | str) -> str:
        which = dims if isinstance(dims, str) else dims_text(dims)
        return f"{self.mark}({tensor}, {which}{self.options})"

    def apply(self, project: Project) -> Iterator[Project]:
        edited = project
        for site in self.sites:
            for path, dims in self.sizes:
                if path.code in site.shared:
                    raise Unproven(
                        f"Another compiled function gets `{path.code}`, and would see the mark."
                    )
                if path.code in site.arrays and (call := site.call(edited)):
                    edited = self._marked(edited, site, call, path, dims)
        if edited is not project:
            yield edited

    def _marked(
        self, project: Project, site: CallSite, call: cst.Call, path: Path, dims: tuple[int, ...]
    ) -> Project:
        source, name = project.source(site.file), replace(path, steps=()).code
        assert source is not None
        statement, steps = source.statement(call), path.code.removeprefix(name)
        value, is_spelt = site.argument(call, name) or (None, False)
        changes: list[Any] = [Conversion(site.position, name, self._line(f"_0{steps}", dims))]
        new: dict[Any, Any] = {}
        if value and statement and _is_one_object(value, is_spelt):
            new[statement] = [*statements(self._line(code(value) + steps, dims)), statement]
        elif value and is_spelt and not steps:
            body = f"(tensor, dims):\n    {self._line('tensor', 'dims')}\n    return tensor\n"
            known = (c for c in project.changes if isinstance(c, Statement) and c.file == site.file)
            names = (
                c.code.removeprefix("def ").removesuffix(body) for c in known if body in c.code
            )
            if (helper := next(names, None)) is None:
                helper, top = (
                    source.unused(self.mark.rpartition("mark_")[2]),
                    source.top_level(call),
                )
                new[top] = defined_before(top, f"def {helper}{body}")
                changes.append(Statement(site.file, f"def {helper}{body}"))
            new[value] = expression(f"{helper}(_0, {dims_text(dims)})", value)
        return project.edited({site.file: new}, *changes) if new else project


class MarkDynamic(_Mark, carries_out=[sizes.MarkDynamic]):
    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        yield cls.of(sizes.MarkDynamic.function, problem)

    def vet(self, replayed: Journal) -> None:
        guards = (guard for each in replayed.compilations for guard in each.guards)
        for guard in (each for each in guards if ".size()[" in each.raw):
            if re.search(r"[<>%]|!=", re.sub(r"^[012] <= ", "", guard.raw)):
                raise Unproven(
                    f"The graph holds only while `{guard.text}`. For other sizes, the mark may "
                    "raise where torch would have recompiled."
                )


class MaybeMarkDynamic(_Mark, another_way=[sizes.MarkDynamic, sizes.AllowDynamic]):
    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        yield cls.of("torch._dynamo.maybe_mark_dynamic", problem)


class MarkUnbacked(_Mark, carries_out=[sizes.MarkUnbacked]):
    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        yield (edit := cls.of(sizes.MarkUnbacked.function, problem))
        dims = {dims for _, dims in edit.sizes}
        if len(edit.sizes) > 1 and len(dims) == len(edit.sizes[0][1]) == 1:
            # Without one name for them, the code cannot know that these sizes are equal.
            yield replace(edit, options=', shape_id="batch"')


def _is_one_object(value: cst.BaseExpression, is_spelt: bool) -> bool:
    """A mark belongs to a tensor object, and a slice or a call makes a new one each time."""
    if inside(value, cst.Call) or not isinstance(value, cst.Name | cst.Attribute | cst.Subscript):
        return False
    keys = [each.slice for each in inside(value, cst.SubscriptElement)]
    is_view = isinstance(value, cst.Attribute) and value.attr.value in ("T", "mT", "H", "data")
    is_key = (isinstance(k, cst.Index) and isinstance(k.value, cst.SimpleString) for k in keys)
    return (all(is_key) or not is_spelt) and not is_view
