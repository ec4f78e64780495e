"""Writes a recipe into a program, at the place where it compiles, optimizes or generates."""

import re
from dataclasses import dataclass, replace
from typing import Any

import libcst as cst

from inspector.fixing.edits.edit import Unproven
from inspector.fixing.edits.keywords import with_keyword, without_keyword
from inspector.fixing.edits.options import Configure
from inspector.fixing.sites import CallSite, CompileSite, compiles
from inspector.fixing.source import Project, Replacements, Source, callee_name, code
from inspector.tuning.recipe import Recipe, literal
from inspector.tuning.subject import Subject

_DOTTED = re.compile(r"[^\W\d]\w*(\.\w+)*")
#: A program with one of these may rely on the wrapper that `torch.compile` puts around a module.
_WRAPPER_WORDS = ("_orig_mod", "state_dict", "heckpoint", "torch.save", "torch.load")


class Site:
    """This base class stands for a place that cannot be edited."""

    def spelt(self, subject: Subject) -> Subject:
        return subject

    def accepts(self, recipe: Recipe) -> bool:
        return True

    def written(self, project: Project, recipe: Recipe) -> Project:
        raise Unproven("Its line is not in a file that the patch can change.")


@dataclass
class _Use:
    """One use of `torch.compile`, as a call, a module's method or a decorator."""

    source: Source
    node: Any

    @property
    def parent(self) -> Any:
        return self.source.parents[self.node]

    @property
    def definition(self) -> Any:
        return self.source.parents[self.parent] if isinstance(self.parent, cst.Decorator) else None

    @property
    def is_method(self) -> bool:
        is_call = isinstance(self.node, cst.Call) and isinstance(self.node.func, cst.Attribute)
        return is_call and not self.definition and code(self.node.func.value) != "torch"

    @property
    def operand(self) -> Any:
        if self.is_method:
            return self.node.func.value
        given = [] if self.definition else self.node.args
        return next((each.value for each in given if not (each.keyword or each.star)), None)

    @property
    def statement(self) -> Any:
        """The one that other statements can stand around, if the use is all that it does."""
        if definition := self.definition:
            is_in_class = isinstance(self.source.parents[definition], cst.IndentedBlock) and (
                isinstance(self.source.parents[self.source.parents[definition]], cst.ClassDef)
            )
            return definition if len(definition.decorators) == 1 and not is_in_class else None
        is_whole = isinstance(self.parent, cst.Expr if self.is_method else cst.Assign)
        return self.source.statement(self.node) if is_whole and self.names else None

    @property
    def names(self) -> tuple[str, str] | None:
        """What is compiled, and what then holds the result."""
        if self.definition:
            return self.definition.name.value, self.definition.name.value
        given = result = code(self.operand) if self.operand else ""
        if not self.is_method:
            targets = self.parent.targets if isinstance(self.parent, cst.Assign) else []
            result = code(targets[0].target) if len(targets) == 1 else ""
        if not _DOTTED.fullmatch(result):
            return None
        return given, result

    def binds_later(self, name: str) -> bool:
        """Whether a variable is set from this line on, and so may not be there yet."""
        line = self.source.places[self.node].start.line
        later = self.source.module.code.split("\n")[line - 1 :]
        sets = rf"^\s*([\w, ]*, *)?{name}\b[\w, ]*(:[^=]*)?=(?!=)|\b(as|for) {name}\b"
        return any(re.search(sets, each) for each in later)


class Compiling(Site):
    def __init__(self, project: Project, site: CompileSite, defined_in: str) -> None:
        """`defined_in` is the file of the function that is compiled."""
        self._file, source = site.file, project.source(site.file)
        assert source is not None
        self._use, self._defined_in = _Use(source, site.node(project)), defined_in
        self._line = source.places[self._use.node].start.line
        self._keeps_wrapper = any(project.sources(*_WRAPPER_WORDS, with_others=True))

    @property
    def order(self) -> tuple[str, int]:
        return self._file, self._line

    def spelt(self, subject: Subject) -> Subject:
        use = self._use
        subject = replace(subject, is_in_place=use.is_method)
        if not (use.statement and use.names) or subject.is_generation:
            return subject
        is_near = use.definition or not use.source.enclosing(use.node, cst.FunctionDef)
        is_near = is_near and (self._defined_in == self._file or not self._file.endswith(".py"))
        return subject.spelt(*use.names, lambda name: bool(is_near) and not use.binds_later(name))

    def accepts(self, recipe: Recipe) -> bool:
        use, has_name = self._use, _DOTTED.fullmatch(recipe.subject.given)
        if recipe.opening() and not (use.statement and has_name):
            return False
        return not recipe.closing() or bool(use.statement and not use.is_method)

    def written(self, project: Project, recipe: Recipe) -> Project:
        """Sites must be written from the last line up, so that those still to come keep theirs."""
        source = project.source(self._file)
        assert source is not None
        found = (n for n in compiles(source) if source.places[n].start.line == self._line)
        use = _Use(source, next(found))
        before, after = _statements(recipe.opening()), _statements(recipe.closing())
        edits: dict[Any, Any] = dict(self._compile_edits(use, recipe))
        if before or after:
            own = edits.get(use.statement, [use.statement])
            if before and own:
                # A comment above the line stays above all that takes its place.
                before[0] = before[0].with_changes(leading_lines=use.statement.leading_lines)
            edits[use.statement] = [*before, *own, *after]
        return project.edited({self._file: edits})

    def _compile_edits(self, use: _Use, recipe: Recipe) -> Replacements:
        subject, node = recipe.subject, use.node
        if recipe.keywords is None or recipe.blocks:
            if use.definition:
                return {use.parent: []}
            if subject.is_module and self._keeps_wrapper and use.operand:
                # The names in its `state_dict` then stay as they are.
                return {node: cst.parse_expression(f"torch.compiler.disable({code(use.operand)})")}
            if use.statement and subject.given == subject.result:
                return {use.statement: []}
            if use.operand and not use.is_method:
                return {node: use.operand}
            return {node: with_keyword(node, "disable", "True") or node}
        old = Recipe(subject, subject.keywords).keyword_code()
        new = {} if recipe.compiles_forward else recipe.keyword_code()
        if (old.get("mode"), old.get("options")) != (new.get("mode"), new.get("options")):
            # The program may spell either as the other, and torch refuses both together.
            old |= {"mode": "", "options": ""}
        for name in old.keys() - new.keys():
            node = without_keyword(node, name)
        for name, value in new.items() - old.items():
            node = with_keyword(node, name, value) or node
        return {use.node: node}


class Optimizing(Site):
    """The line that makes an optimizer."""

    def __init__(self, project: Project, file: str, line: int, kind: str) -> None:
        self.order, self._kind = (file, line), kind
        self._name = self._find(project)[2]

    def _find(self, project: Project) -> tuple[Source | None, cst.Call | None, str]:
        source = project.source(self.order[0])
        calls = source.find(cst.Call, self.order[1]) if source else []
        call = next((each for each in calls if callee_name(each) == self._kind), None)
        parent = source.parents[call] if source and call else None
        is_named = isinstance(parent, cst.Assign) and source and source.statement(parent)
        return source, call, code(parent.targets[0].target) if is_named else ""  # type: ignore[union-attr]

    def spelt(self, subject: Subject) -> Subject:
        step = f"{self._name or 'optimizer'}.step"
        return subject.spelt(step, step, lambda name: False)

    def accepts(self, recipe: Recipe) -> bool:
        return not recipe.closing() and (recipe.keywords is None or bool(self._name))

    def written(self, project: Project, recipe: Recipe) -> Project:
        source, call, _ = self._find(project)
        if source is None or call is None:
            return super().written(project, recipe)
        edits: dict[Any, Any] = {}
        after = recipe.compiling() if recipe.keywords is not None else []
        if self._name and any(each.star == "**" for each in call.args):
            after = [*recipe.before, *after]  # The dict may hold `fused` already.
        elif recipe.before:
            edits[call] = with_keyword(without_keyword(call, "foreach"), "fused", "True") or call
        if after:
            statement = source.statement(call)
            edits[statement] = [statement, *_statements(after)]
        return project.edited({self.order[0]: edits})


class Generating(Site):
    """The calls of `generate`, and the use of `torch.compile` on its model's `forward` if any."""

    def __init__(self, calls: list[CallSite], compiling: Compiling | None) -> None:
        self._calls, self._compiling = calls, compiling
        self.order = compiling.order if compiling else ("", 0)

    def accepts(self, recipe: Recipe) -> bool:
        is_as_before = recipe.keywords == recipe.subject.keywords
        return not (recipe.opening() or recipe.closing()) and bool(self._compiling or is_as_before)

    def written(self, project: Project, recipe: Recipe) -> Project:
        if not self._calls:
            return super().written(project, recipe)
        project = self._compiling.written(project, recipe) if self._compiling else project
        for site in self._calls:
            for name, value in recipe.arguments.items():
                if (call := site.call(project)) is None:
                    return super().written(project, recipe)
                new = with_keyword(call, name, literal(value)) or call
                project = project.edited({site.file: {call: new}})
        return project


def with_flags(project: Project, lines: list[str]) -> Project:
    """They go at the top of the program, and so move every line. Raises `Unproven`."""
    return next(Configure(tuple(lines)).apply(project), project) if lines else project


def _statements(lines: list[str]) -> list[Any]:
    return list(cst.parse_module("".join(f"{line}\n" for line in lines)).body)
