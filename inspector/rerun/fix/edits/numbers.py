"""Edits that keep a changing Python number in a tensor, so that no graph depends on its value."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import libcst as cst

from inspector.model import Path
from inspector.model.paths import Item
from inspector.rerun.fix.edits.base import (
    Edit,
    Project,
    Source,
    callee_name,
    code,
    expression,
    inside,
    spelt_out,
    statements,
)

Changes = dict[str, dict[Any, Any]]
_MAKE_TEXT = ("print", "str", "repr", "writerow", "dump", "dumps")


class _InTensor(Edit):
    target: Path
    #: Such as `float64`. Empty for the type that torch gives the number.
    dtype: str = ""

    @property
    def key(self) -> str:
        """The variable, the attribute or the string that the number goes by."""
        last = self.target.steps[-1] if self.target.steps else None
        return last.key.strip("'\"") if isinstance(last, Item) else self.target.leaf

    @property
    def template(self) -> str:
        return f"torch.tensor(_0{f', dtype=torch.{self.dtype}' * bool(self.dtype)})"

    @property
    def kind(self) -> str:
        return f"{self.dtype} tensor".strip()

    def is_target(self, node: cst.CSTNode) -> bool:
        last = self.target.steps[-1] if self.target.steps else None
        if isinstance(last, Item):
            return isinstance(node, cst.Subscript) and self._is_key(node.slice[0].slice)
        # Another module reaches a global as an attribute.
        name = node.attr if isinstance(node, cst.Attribute) else None if last else node
        return isinstance(name, cst.Name) and name.value == self.key

    def _is_key(self, node: Any) -> bool:
        string = node.value if isinstance(node, cst.Index) else node
        return isinstance(string, cst.SimpleString) and string.evaluated_value == self.key

    def assignments(self, source: Source) -> Iterator[tuple[Any, cst.BaseExpression, Any]]:
        """Each as the statement, its target and its value."""
        for plain in source.find(cst.Assign):
            if len(plain.targets) == 1 and self.is_target(plain.targets[0].target):
                yield plain, plain.targets[0].target, plain.value
        for typed in source.find(cst.AnnAssign):
            if typed.value and self.is_target(typed.target):
                yield typed, typed.target, typed.value

    def given_by_name(self, source: Source) -> Iterator[tuple[cst.CSTNode, cst.BaseExpression]]:
        """As a keyword argument or in a dict display, each with what holds it."""
        for argument in source.find(cst.Arg):
            if argument.keyword and argument.keyword.value == self.key:
                yield source.parents[argument], argument.value
        for element in source.find(cst.DictElement):
            if self._is_key(element.key):
                yield source.parents[element], element.value

    def mentions_target(self, node: cst.CSTNode) -> bool:
        return any(map(self.is_target, inside(node, cst.BaseExpression)))  # type: ignore[type-abstract]

    def replace_updates(self, source: Source, new: dict[Any, Any], template: str = "_0") -> None:
        """After `+=` on a tensor, torch's backward pass can read the new value for the old."""
        for each in source.find(cst.AugAssign):
            if self.is_target(each.target):
                value = expression(template, spelt_out(each))
                new[each] = cst.Assign([cst.AssignTarget(each.target)], value)

    def keep_printing_number(self, source: Source, new: dict[Any, Any]) -> None:
        """`print` would show `tensor(3)` where it showed `3`."""
        for call in source.find(cst.Call):
            for each in call.args if callee_name(call) in _MAKE_TEXT else ():
                items = [item.value for item in getattr(each.value, "elements", ())]
                for value in items or [each.value]:
                    if template := self.as_number(value):
                        new[value] = expression(template, value)

    def as_number(self, node: cst.CSTNode) -> str:
        return "_0.item()" * self.is_target(node)


def _fill(target: cst.BaseExpression, value: cst.BaseExpression) -> cst.Expr:
    return cst.Expr(expression("_0.fill_(_1)", target, value))


class KeepInBuffer(_InTensor):
    wording = "Keep `{self.target.code}` in a {self.kind} buffer."

    def apply(self, project: Project) -> Iterator[Project]:
        changes: Changes = defaultdict(dict)
        is_registered = False
        # Left out of the state dict, so that checkpoints load and save as before.
        register = f'_0.register_buffer("{self.key}", {self.template.replace("_0", "_1")}, '
        for file, source in project.sources(self.key):
            for node, target, value in self.assignments(source):
                function = source.enclosing(node, cst.FunctionDef)
                if function and function.name.value == "__init__":
                    call = expression(f"{register}persistent=False)", target.value, value)  # type: ignore[attr-defined]
                    changes[file][node], is_registered = cst.Expr(call), True
                elif not self.mentions_target(value):
                    changes[file][node] = _fill(target, value)
            self.replace_updates(source, changes[file])
            self.keep_printing_number(source, changes[file])
        if is_registered:
            yield project.edited(changes)


class KeepInTensor(_InTensor):
    """For a global, an item of a dict, or an attribute of any object."""

    wording = "Keep `{self.target.code}` in a {self.kind}."

    def apply(self, project: Project) -> Iterator[Project]:
        changes: Changes = defaultdict(dict)
        for file, source in project.sources(self.key):
            values = [value for _, _, value in self.assignments(source)]
            values = values or [value for _, value in self.given_by_name(source)]
            for value in values:
                if not self.mentions_target(value):
                    changes[file][value] = expression(self.template, value)
            for holder, value in self.given_by_name(source):
                if isinstance(holder, cst.Dict) or isinstance(value, cst.BaseNumber):
                    changes[file][value] = expression(self.template, value)
            self._convert_loop_variables(source, changes[file])
            self._convert_defaults(source, changes[file])
        # Where a library makes the first value, as argparse does, each update must convert it.
        is_converted = any(changes.values())
        template = "_0" if is_converted else self.template.replace("tensor", "as_tensor")
        for file, source in project.sources(self.key):
            if changes[file] or not is_converted:
                self.replace_updates(source, changes[file], template)
            if changes[file]:
                self.keep_printing_number(source, changes[file])
        if any(changes.values()):
            yield project.edited(changes)

    def _convert_defaults(self, source: Source, new: dict[Any, Any]) -> None:
        """An attribute may begin in the body of its class, as a dataclass's field does."""
        is_attribute = self.target.steps and not isinstance(self.target.steps[-1], Item)
        for owner in source.find(cst.ClassDef) if is_attribute else ():
            for line in owner.body.body:
                match getattr(line, "body", None):
                    case [cst.AnnAssign(cst.Name(self.key), hint, cst.BaseNumber() as value)]:
                        new[hint.annotation] = expression("torch.Tensor")
                        new[value] = expression(self.template, value)
                    case [cst.Assign([cst.AssignTarget(cst.Name(self.key))], value)]:
                        if isinstance(value, cst.BaseNumber):
                            new[value] = expression(self.template, value)

    def _convert_loop_variables(self, source: Source, new: dict[Any, Any]) -> None:
        for loop in source.find(cst.For):
            is_set = any(map(self.is_target, inside(loop.target, cst.Name)))
            if is_set and isinstance(loop.body, cst.IndentedBlock):
                line = f"{self.key} = {self.template.replace('_0', self.key)}"
                new[loop.body.body[0]] = [*statements(line), loop.body.body[0]]


class TensorLearningRate(_InTensor):
    wording = "Give the optimizer its rate as a {self.kind}, and update that in place."

    def apply(self, project: Project) -> Iterator[Project]:
        changes: Changes = defaultdict(dict)
        is_converted = False
        for file, source in project.sources("lr", "optim"):
            for value in self._rates(source):
                changes[file][value], is_converted = expression(self.template, value), True
            for node, target, value in self.assignments(source):
                changes[file][node] = _fill(target, value)
            self.keep_printing_number(source, changes[file])
        if is_converted:
            yield project.edited(changes)

    def _rates(self, source: Source) -> Iterator[cst.BaseExpression]:
        for holder, value in self.given_by_name(source):
            is_group = isinstance(holder, cst.Dict) and "params" in code(holder)
            if is_group or (isinstance(holder, cst.Call) and _makes_optimizer(holder)):
                yield value
        for call in filter(_makes_optimizer, source.find(cst.Call)):
            yield from (each.value for each in call.args[1:2] if not (each.keyword or each.star))

    def as_number(self, node: cst.CSTNode) -> str:
        if code(node).endswith("get_last_lr()"):
            return "[float(rate) for rate in _0]"
        is_last = isinstance(node, cst.Subscript) and code(node.value).endswith("get_last_lr()")
        return "_0.item()" * (is_last or self.is_target(node))


def _makes_optimizer(call: cst.Call) -> bool:
    is_class = callee_name(call)[:1].isupper() and "scheduler" not in code(call.func).lower()
    has_parameters = any("param" in code(each.value) for each in call.args[:1])
    return is_class and ("optim" in code(call.func).lower() or has_parameters)
