"""Edits that change how code is compiled, and leave the code as it is."""

import logging
from collections.abc import Iterator
from dataclasses import field, replace
from operator import attrgetter
from typing import Self

from inspector.analysis.remedies import breaks, scalars, sizes
from inspector.analysis.remedies.base import Remedy, listed
from inspector.compat.torch import configs
from inspector.fixing.changes import Dynamic, Statement
from inspector.fixing.edits.edit import Edit, Problem, Unproven
from inspector.fixing.edits.keywords import with_keyword
from inspector.fixing.edits.printing import require_no_later_write
from inspector.fixing.sites import CompileSite
from inspector.fixing.source import (
    Project,
    after_imports,
    binds_torch,
    statements,
)
from inspector.model import CauseKind, Location, Role, Use

_CONFIG = "torch._dynamo.config"


class Configure(Edit):
    """Statements for the top of the program. They also reach code in a library."""

    lines: tuple[str, ...]
    wording = "Before the first call, run {self.settings}."

    @classmethod
    def flags(cls, **values: bool) -> Iterator[Self]:
        """Nothing if this torch lacks one of dynamo's flags."""
        if all(map(configs.has_flag, values)):
            yield cls(tuple(f"{_CONFIG}.{name} = {value}" for name, value in values.items()))

    @property
    def settings(self) -> str:
        return listed([f"`{line}`" for line in self.lines if not line.startswith("import ")])

    def apply(self, project: Project) -> Iterator[Project]:
        changes = [Statement(project.main, line, is_flag=True) for line in self.lines]
        if (source := project.source(project.main)) is None or changes[-1] in project.changes:
            return
        settings = [line for line in self.lines if not line.startswith("import ")]
        for flag in (
            line.partition(" = ")[0].rpartition(".")[2] for line in settings if " = " in line
        ):
            if any(project.sources(flag.removesuffix('"]').rpartition('"')[2])):
                raise Unproven("The program sets that option itself.")
        present = source.module.code.splitlines()
        imports = [line for line in self.lines if line not in settings + present]
        has_torch = "torch" in project.imported or any(map(binds_torch, source.module.body))
        if not has_torch and any(line.startswith("torch.") for line in settings):
            imports.insert(0, "import torch")
        module = source.module
        for part in filter(None, (imports, settings)):
            module = after_imports(module, statements(*part))
        texts = {**project.texts, project.main: module.bytes}
        yield replace(project, texts=texts, changes=(*project.changes, *changes))


class SetOption(
    Configure,
    carries_out=[breaks.SetOption, breaks.ReadOutside, breaks.MaskInsteadOfSelecting],
    another_way=[Remedy],
):
    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        if problem.site and problem.site.option:
            yield from cls.flags(**{problem.site.option: True})


class DeferPrint(Configure, another_way=[Remedy]):
    at: tuple[Location, ...] = field(repr=False)

    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        if problem.site and problem.site.logger == "print":
            prints = (each.origin for each in problem.journal.breaks if each.logger == "print")
            setting = f"{_CONFIG}.reorderable_logging_functions.add(print)"
            yield cls((setting,), tuple(filter(None, prints)))

    def apply(self, project: Project) -> Iterator[Project]:
        for at in self.at:
            require_no_later_write(project, at)
        return super().apply(project)


class IgnoreLogging(Configure, carries_out=[breaks.IgnoreLogging]):
    """For a library's message. The user's own may be wanted another day."""

    wording = Configure.wording + " Compiled code then skips these messages."

    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        if (site := problem.site) and site.library and "." in site.logger:
            home, _, name = site.logger.partition(".")
            # A library may add the method itself, as transformers does with `warning_once`.
            adder = attrgetter(name)(logging).__module__ if home == "logging" else home
            imports = dict.fromkeys(f"import {module}" for module in (home, adder))
            option = breaks.logging_option(site, problem.journal)
            yield cls((*imports, f"{_CONFIG}.{option}.add({site.logger})"))


class NestGraphBreaks(Configure, another_way=[Remedy]):
    """A break inside a callee then splits the graph once, and not once for each caller."""

    is_last_resort = True

    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        compilations = problem.journal.compilations
        if problem.site and len({each.continues or each.function for each in compilations}) > 1:
            yield from cls.flags(nested_graph_breaks=True)


class TellSizesApart(Configure, carries_out=[sizes.TellSizesApart]):
    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        home = "torch.fx.experimental._config"
        yield cls((f"import {home}", f"{home}.use_duck_shape = False"))


class AllowSymbolicAttributes(Configure, another_way=[Remedy]):
    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        change = problem.change
        is_attribute = change and (change.kind, change.role) == (CauseKind.VALUE, Role.ATTRIBUTE)
        if change and is_attribute and type(change.new) is int and change.use != Use.CONSTANT:
            yield from cls.flags(allow_unspec_int_on_nn_module=True)


class CompileDynamic(
    Edit,
    carries_out=[
        sizes.CompileDynamic,
        sizes.AllowDynamic,
        sizes.DynamicParameters,
        scalars.MakeSizeSymbolic,
        scalars.PassSymbolicInteger,
    ],
    another_way=[Remedy],
):
    function: str
    sites: tuple[CompileSite, ...] = field(repr=False)
    #: What must be set along with it.
    setting: Configure | None = field(default=None, repr=False)
    wording = "Compile `{self.function}` with `dynamic=True`."

    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        if (change := problem.change) is None or not problem.compile_sites:
            return
        if isinstance(problem.remedy, sizes.DynamicParameters):
            static = ("force_parameter_static_shapes", "force_nn_module_property_static_shapes")
            for setting in Configure.flags(**dict.fromkeys(static, False)):
                yield cls(problem.function, problem.compile_sites, setting)
        elif not change.dynamic and any(
            (cause.kind == CauseKind.SHAPE or type(cause.new) is int)
            and cause.use in (Use.OTHER, Use.SIZE)
            and cause.path.role != Role.ATTRIBUTE
            for cause in change.history
        ):
            yield cls(problem.function, problem.compile_sites)

    def __str__(self) -> str:
        through = map(str, filter(None, [*map(_from_outside, self.sites), self.setting]))
        return " ".join([super().__str__(), *dict.fromkeys(through)])

    def apply(self, project: Project) -> Iterator[Project]:
        edited = project
        for site in self.sites:
            node, setting = site.node(edited), _from_outside(site)
            if node and (new := with_keyword(node, "dynamic", "True")):
                edited = edited.edited({site.file: {node: new}}, Dynamic(site.backends))
            elif setting and (configured := next(setting.apply(edited), None)):
                is_option = site.library == "accelerate"
                edited = configured.edited({}, Dynamic(site.backends)) if is_option else configured
        if self.setting:
            edited = next(self.setting.apply(edited), edited)
        if edited is not project:
            yield edited


def _from_outside(site: CompileSite) -> Configure | None:
    """The way to dynamic sizes where a library calls `torch.compile`."""
    if site.library == "accelerate":
        return Configure(("import os", 'os.environ["ACCELERATE_DYNAMO_USE_DYNAMIC"] = "1"'))
    return next(Configure.flags(assume_static_by_default=False)) if site.library else None
