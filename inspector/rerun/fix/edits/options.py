"""Edits that change how code is compiled, and leave the code as it is."""

from collections.abc import Iterator
from dataclasses import replace

import libcst as cst

from inspector.analysis.remedies.base import listed
from inspector.rerun.fix.edits.arguments import CallSite
from inspector.rerun.fix.edits.base import (
    Edit,
    Project,
    Source,
    after_imports,
    binds_torch,
    code,
    inside,
    keyword,
    statements,
    substituted,
    variables,
)

_MOST_PLACES = 3


class Configure(Edit):
    """Statements for the top of the program. They also reach code in a library."""

    lines: tuple[str, ...]
    wording = "Before the first call, run {self.settings}."

    @property
    def settings(self) -> str:
        return listed([f"`{line}`" for line in self.lines if not line.startswith("import ")])

    def apply(self, project: Project) -> Iterator[Project]:
        if (source := project.source(project.main)) is None:
            return
        present = {code(each).strip() for line in source.module.body for each in line.children}
        lines = [line for line in self.lines if line not in present]
        has_torch = "torch" in project.imported or any(map(binds_torch, source.module.body))
        if not has_torch and any(line.startswith("torch.") for line in lines):
            lines.insert(0, "import torch")
        module, imports = source.module, [line for line in lines if line.startswith("import ")]
        if settings := [line for line in lines if line not in imports]:
            for part in filter(None, (imports, settings)):
                module = after_imports(module, statements(*part))
            yield replace(project, texts={**project.texts, project.main: module.bytes})


class CompileDynamic(Edit):
    function: str
    sites: tuple[CallSite, ...]
    #: What must be set along with it.
    setting: Configure | None = None
    wording = "Compile `{self.function}` with `dynamic=True`."

    def __str__(self) -> str:
        return f"{super().__str__()} {self.setting or ''}".strip()

    def apply(self, project: Project) -> Iterator[Project]:
        names = set(self.function.split(".")) - {"forward"}
        for call in filter(None, (site.call(project) for site in self.sites)):
            names.update(each.value for each in inside(call.func, cst.Name))
        places = [
            (len(names & _names_near(source, node)), file, node)
            for file, source in project.sources("compile")
            for node in _compiles(source)
            if not _decorates_another(source, node, self.function)
        ]
        for _, file, node in sorted(places, key=lambda place: -place[0])[:_MOST_PLACES]:
            if new := _with_dynamic(node):
                edited = project.edited({file: {node: new}})
                yield from self.setting.apply(edited) if self.setting else [edited]


def _compiles(source: Source) -> Iterator[cst.BaseExpression]:
    """Each call of `torch.compile` or of a module's `compile`, and each bare use as a decorator."""
    from_torch = (each for each in source.find(cst.ImportFrom) if each.module)
    aliases = {
        each.evaluated_alias or "compile"
        for statement in from_torch
        if code(statement.module) == "torch" and not isinstance(statement.names, cst.ImportStar)  # type: ignore[arg-type]
        for each in statement.names
        if each.evaluated_name == "compile"
    }

    def is_compile(node: cst.BaseExpression) -> bool:
        if isinstance(node, cst.Attribute):
            return node.attr.value == "compile" and code(node.value) not in ("re", "regex")
        return code(node) in aliases

    yield from (d.decorator for d in source.find(cst.Decorator) if is_compile(d.decorator))
    for call in source.find(cst.Call):
        is_partial = code(call.func).endswith("partial") and call.args
        if is_compile(call.args[0].value if is_partial else call.func):
            yield call


def _decorates_another(source: Source, node: cst.CSTNode, function: str) -> bool:
    decorator = source.parents[node]
    if not isinstance(decorator, cst.Decorator):
        return False
    definition = source.parents[decorator]
    assert isinstance(definition, cst.FunctionDef | cst.ClassDef)
    return definition.name.value not in function.split(".")


def _names_near(source: Source, node: cst.CSTNode) -> set[str]:
    parent = source.parents[node]
    if isinstance(parent, cst.Decorator):
        return {source.parents[parent].name.value}  # type: ignore[attr-defined]
    return {each.value for each in inside(source.statement(node) or node, cst.Name)}


def _with_dynamic(node: cst.BaseExpression) -> cst.Call | None:
    option = keyword("dynamic", "True")
    if not isinstance(node, cst.Call):
        return cst.Call(node, [option])
    for each in node.args:
        if each.keyword and each.keyword.value == "dynamic":
            is_new = [name.value for name in variables(each.value)] != ["True"]
            return substituted(node, {each.value: option.value}) if is_new else None
    if not node.args:
        return node.with_changes(args=[option])
    # The new last argument takes over the old one's ending, which may be a comma and a new line.
    *others, last = node.args
    ending = {"comma": last.comma, "whitespace_after_arg": last.whitespace_after_arg}
    is_spread = isinstance(node.whitespace_before_args, cst.ParenthesizedWhitespace)
    has_comma = isinstance(last.comma, cst.Comma)
    gap = node.whitespace_before_args if is_spread and has_comma else cst.SimpleWhitespace(" ")
    if isinstance(gap, cst.ParenthesizedWhitespace):
        # A comment at the end of the old last line stays with its argument.
        own = last.comma.whitespace_after  # type: ignore[union-attr]
        gap = gap.with_changes(
            first_line=getattr(own, "first_line", gap.first_line), empty_lines=[]
        )
        if isinstance(own, cst.ParenthesizedWhitespace):
            ending["comma"] = cst.Comma(
                whitespace_after=own.with_changes(first_line=cst.TrailingWhitespace())
            )
    last = last.with_changes(
        comma=cst.Comma(whitespace_after=gap), whitespace_after_arg=cst.SimpleWhitespace("")
    )
    return node.with_changes(args=[*others, last, option.with_changes(**ending)])
