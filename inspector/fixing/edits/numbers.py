"""Edits that keep a changing Python number in a tensor, so that no graph depends on its value.

The value's type changes, so each is made only if no code outside the compiled calls can see it.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import libcst as cst
import torch
from libcst import matchers as m

from inspector.analysis.remedies import scalars
from inspector.analysis.remedies.base import Change
from inspector.fixing.changes import InTensor, TensorRate, dtype_argument
from inspector.fixing.edits.edit import Edit, Problem, Unproven
from inspector.fixing.source import (
    Project,
    Source,
    callee_name,
    code,
    expression,
    inside,
    spelt_out,
    statements,
    variables,
)
from inspector.model import CauseKind, Location, Path, Role, Root, Use
from inspector.model.paths import Item
from inspector.observe.cells import cell_number

#: Through these, code reads a value without naming it.
_REFLECTION = {False: ("globals", "vars"), True: ("vars", "__dict__", "asdict")}
_OF_BUFFERS = ("buffers", "named_buffers")
_OF_RATES = ("get_last_lr", "get_lr", "defaults", "base_lrs", "add_param_group")


def is_arithmetic(change: Change) -> bool:
    is_number = change.kind == CauseKind.VALUE and type(change.new) in (int, float)
    is_free = change.use in (Use.OTHER, Use.BRANCH) and change.role != Role.OPTION
    return is_number and is_free and not change.target.is_internal


def dtypes_for(change: Change) -> list[str]:
    """Python's floats are doubles. Single precision is for code that a double would widen."""
    has_floats = any(float in (type(each.old), type(each.new)) for each in change.history)
    return ["float64", "float32"] if has_floats else [""]


@dataclass(frozen=True)
class _Mention:
    file: str
    source: Source
    node: Any

    @property
    def parent(self) -> Any:
        return self.source.parents[self.node]

    @property
    def line(self) -> tuple[str, int]:
        return self.file, self.source.places[self.node].start.line

    @property
    def function(self) -> str:
        found = self.source.enclosing(self.node, cst.FunctionDef)
        return found.name.value if found else ""

    @property
    def store(self) -> Any:
        """The statement that assigns to it alone, or None."""
        parent = self.parent
        if isinstance(parent, cst.AssignTarget):
            statement: Any = self.source.parents[parent]
            return statement if len(statement.targets) == 1 else None
        is_store = isinstance(parent, cst.AnnAssign | cst.AugAssign | cst.For)
        return parent if is_store and parent.target is self.node else None

    def observes(self, what: str) -> Unproven:
        at = Location(*self.line, cell=cell_number(self.file))
        return Unproven(f"The code at {at} could see that {what} has become a tensor.")


def _mentions(project: Project, name: str) -> Iterator[_Mention]:
    """As a variable, an attribute or a string, also in the files that did not run."""
    for file, source in project.sources(name, with_others=True):
        strings = (s for s in source.find(cst.SimpleString) if s.evaluated_value == name)
        names = (each for each in variables(source.module) if each.value == name)
        attributes = (each for each in source.find(cst.Attribute) if each.attr.value == name)
        yield from (_Mention(file, source, node) for node in (*strings, *names, *attributes))


class KeepInTensor(
    Edit,
    carries_out=[scalars.KeepAsTensor],
    another_way=[scalars.KeepInBuffer, scalars.MoveBranchOut],
):
    """For a global, or an attribute that a class sets in `__init__`."""

    target: Path
    dtype: str
    problem: Problem = field(repr=False, compare=False)
    wording = "Keep `{self.target.code}` in a {self.kind}."
    may_change_results = True

    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        change = problem.change
        if change and is_arithmetic(change) and change.editable:
            is_argument = change.root in (Root.ARGUMENT, Root.UNNAMED) and not change.target.steps
            for dtype in () if is_argument else dtypes_for(change):
                yield cls(change.target, dtype, problem)

    @property
    def kind(self) -> str:
        return f"{self.dtype} tensor".strip()

    @property
    def is_buffer(self) -> bool:
        return False

    def apply(self, project: Project) -> Iterator[Project]:
        if self.target.steps and isinstance(self.target.steps[-1], Item):
            raise Unproven("Any code that has the container could see that it holds a tensor.")
        stores = self._stores(project)
        first = self._definition(stores)
        owner = first.source.enclosing(first.node, cst.ClassDef) if self.target.steps else None
        new: dict[str, dict[Any, Any]] = defaultdict(dict)
        for store in stores:
            new[store.file] |= self._converted(store, store is first)
        name = owner.name.value if owner else ""
        yield project.edited(
            new, InTensor(first.file, name, self.target.leaf, self.dtype, self.is_buffer)
        )

    def _stores(self, project: Project) -> list[_Mention]:
        """All that assign to it. Raises if anything reads it that was not compared."""
        is_attribute, what = bool(self.target.steps), f"`{self.target.code}`"
        for word in _REFLECTION[is_attribute] + _OF_BUFFERS * self.is_buffer:
            for mention in _mentions(project, word):
                if mention.file in project.texts:
                    raise mention.observes(what)
        stores = []
        for mention in _mentions(project, self.target.leaf):
            node, parent = mention.node, mention.parent
            is_called = isinstance(parent, cst.Call) and parent.func is node
            is_other = is_attribute and isinstance(node, cst.Name)
            if is_called or is_other or isinstance(parent, cst.NameItem):
                continue
            if mention.store and mention.file in project.texts:
                stores.append(mention)
            elif not self._is_compared(mention, project):
                raise mention.observes(what)
        return stores

    def _is_compared(self, read: _Mention, project: Project) -> bool:
        """Whether a read serves only to update the value, or is made only by compiled calls."""
        if isinstance(read.node, cst.SimpleString) or m.matches(read.parent, _TESTS_IDENTITY):
            return False
        statement = read.source.enclosing(read.node, cst.Assign)
        if statement and [code(each.target) for each in statement.targets] == [code(read.node)]:
            return read.file in project.texts
        executed = self.problem.executed()
        entries = ("forward", "__call__", self.problem.function.rpartition(".")[2], "")
        callers = () if read.function in entries else _mentions(project, read.function)
        uses = (each for each in callers if not isinstance(each.parent, cst.FunctionDef))
        return all(each.line in executed for each in (read, *uses))

    def _definition(self, stores: list[_Mention]) -> _Mention:
        if self.target.steps:
            own = [each for each in stores if code(each.node.value) == "self"]
            classes = {each.source.enclosing(each.node, cst.ClassDef) for each in own}
            firsts = [each for each in own if each.function == "__init__" and len(classes) == 1]
        else:
            is_local = any(each.function and not _declares_global(each) for each in stores)
            firsts = [each for each in stores if not (each.function or is_local)]
            firsts = firsts if len({each.file for each in stores}) == 1 else []
        if not firsts:
            raise Unproven(f"The line that first sets `{self.target.code}` cannot be identified.")
        return firsts[0]

    def _converted(self, store: _Mention, is_first: bool) -> dict[Any, Any]:
        statement, dtype = store.store, dtype_argument(self.dtype)
        if isinstance(statement, cst.For):
            if not isinstance(statement.body, cst.IndentedBlock):
                raise store.observes(f"`{self.target.code}`")
            name, first = code(store.node), statement.body.body[0]
            return {first: [*statements(f"{name} = torch.tensor({name}{dtype})"), first]}
        is_update = isinstance(statement, cst.AugAssign)
        value = spelt_out(statement) if is_update else statement.value
        if value is None or _may_be_none(value, store):
            raise Unproven(f"`{self.target.code}` may be None, which no tensor can hold.")
        if any(code(each) == code(store.node) for each in inside(value, type(store.node))):
            if self.dtype == "float32":
                raise Unproven("In single precision, its updates would add up rounding errors.")
            if m.findall(value, m.Call() | m.IfExp() | m.BooleanOperation()):
                value = expression(f"torch.as_tensor(_0{dtype})", value)
            # After `+=` on a tensor, torch's backward pass can read the new value for the old.
            return {statement: cst.Assign([cst.AssignTarget(store.node.deep_clone())], value)}
        if not (is_first and self.is_buffer):
            return {value: expression(f"torch.tensor(_0{dtype})", value)}
        # Left out of the state dict, so that checkpoints load and save as before.
        register = f'self.register_buffer("{self.target.leaf}", torch.tensor(_0), persistent=False)'
        return {statement: cst.Expr(expression(register, value))}


_TESTS_IDENTITY = m.Comparison(comparisons=[m.ComparisonTarget(m.Is() | m.IsNot())])


def _declares_global(mention: _Mention) -> bool:
    function = mention.source.enclosing(mention.node, cst.FunctionDef)
    declared = m.Global([m.ZeroOrMore(), m.NameItem(m.Name(code(mention.node))), m.ZeroOrMore()])
    return bool(function and m.findall(function, declared))


def _may_be_none(value: cst.BaseExpression, store: _Mention) -> bool:
    function = store.source.enclosing(store.node, cst.FunctionDef)
    parameters = inside(function.params, cst.Param) if function else []
    optional = {each.name.value for each in parameters if "None" in code(each)}
    return any(each.value in {"None", *optional} for each in variables(value))


class KeepInBuffer(KeepInTensor, carries_out=[scalars.KeepInBuffer]):
    """Only for an integer, since `module.half()` would round a float."""

    wording = "Keep `{self.target.code}` in a buffer."

    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        return (each for each in super().proposed(problem) if not each.dtype)

    @property
    def is_buffer(self) -> bool:
        return True

    def _definition(self, stores: list[_Mention]) -> _Mention:
        first = super()._definition(stores)
        calls = inside(first.source.enclosing(first.node, cst.FunctionDef), cst.Call)  # type: ignore[arg-type]
        lines = [first.source.places[c].start.line for c in calls if callee_name(c) == "__init__"]
        if not lines or lines[0] >= first.line[1]:
            raise Unproven("A buffer cannot be registered before `super().__init__()`.")
        return first


class TensorLearningRate(Edit, carries_out=[scalars.TensorLearningRate]):
    dtype: str
    problem: Problem = field(repr=False, compare=False)
    wording = (
        "Pass the learning rate to the optimizer as a {self.dtype} tensor, and update it in place."
    )
    may_change_results = True

    @classmethod
    def proposed(cls, problem: Problem) -> Iterator[Self]:
        yield cls("float32", problem)
        yield cls("float64", problem)

    def apply(self, project: Project) -> Iterator[Project]:
        calls = self.problem.calls
        optimizers = {o for call in calls for o in call.state.of_type(torch.optim.Optimizer)}
        rates = [
            (file, rate)
            for each in optimizers
            for file, source in project.sources(type(each).__name__)
            for call in source.find(cst.Call)
            if callee_name(call) == type(each).__name__ and (rate := _rate_in(call))
        ]
        if len(rates) != 1 or [len(each.param_groups) for each in optimizers] != [1]:
            raise Unproven(
                "This edit supports only one optimizer with one parameter group, and a learning "
                "rate in its constructor call."
            )
        if any(each.position is None for each in calls):
            raise Unproven("A library runs the optimizer, and could see that the rate is a tensor.")
        ((file, rate),) = rates
        new: dict[str, dict[Any, Any]] = defaultdict(dict)
        dtype = dtype_argument(self.dtype.removeprefix("float32"))
        new[file][rate] = expression(f"torch.tensor(_0{dtype})", rate)
        for store in self._stores(project):
            filling = expression("_0.fill_(_1)", store.node, store.store.value)
            new[store.file][store.store] = cst.Expr(filling)
        yield project.edited(new, TensorRate(self.dtype))

    def _stores(self, project: Project) -> list[_Mention]:
        """Each `group["lr"] = ...`. Raises if anything else has a way to the rate."""
        saved = (
            each for word in ("state_dict", "load_state_dict") for each in _mentions(project, word)
        )
        found = [
            each for each in saved if any(w in code(each.node).lower() for w in ("opt", "sched"))
        ]
        found += (each for word in _OF_RATES for each in _mentions(project, word))
        stores: list[_Mention] = []
        for mention in _mentions(project, "param_groups"):
            for use in _uses_of_groups(mention):
                is_rate = m.matches(use.node, m.Subscript(slice=[_RATE]))
                is_store = is_rate and isinstance(use.store, cst.Assign)
                (stores if is_store else found).append(use)
        for mention in found:
            if mention.file in project.texts and not isinstance(mention.node, cst.Name):
                raise mention.observes("the learning rate")
        return [each for each in stores if each.file in project.texts]


_RATE = m.SubscriptElement(m.Index(m.SimpleString(m.MatchRegex("""['"]lr['"]"""))))


def _uses_of_groups(mention: _Mention) -> Iterator[_Mention]:
    """What is done with a group, as `optimizer.param_groups[0]` or as a loop's variable."""
    file, source, parent = mention.file, mention.source, mention.parent
    if isinstance(parent, cst.For) and isinstance(parent.target, cst.Name):
        scope = source.enclosing(parent, cst.FunctionDef) or source.module
        names = (each for each in variables(scope) if each.value == parent.target.value)
        holders = (source.parents[each] for each in names)
        yield from (
            _Mention(file, source, each) for each in holders if not isinstance(each, cst.For)
        )
    else:
        is_item = isinstance(parent, cst.Subscript)
        yield _Mention(file, source, source.parents[parent] if is_item else mention.node)


def _rate_in(call: cst.Call) -> cst.BaseExpression | None:
    named = (each for each in call.args if each.keyword and each.keyword.value == "lr")
    second = (each for each in call.args[1:2] if not (each.keyword or each.star))
    return next((each.value for each in (*named, *second)), None)
