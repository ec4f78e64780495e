"""A branch on tensor data, made `torch.where` or `torch.cond`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import libcst as cst

from inspector.analysis.remedies import breaks
from inspector.fixing.edits import purity
from inspector.fixing.edits.edit import LineEdit
from inspector.fixing.source import (
    Project,
    Source,
    callee_name,
    code,
    expression,
    inlined,
    inside,
    spelt_out,
    substituted,
    variables,
)

Expression = cst.BaseExpression
#: By variable, its value in terms of those from before the branch.
Values = dict[str, Expression]
_RETURN = "return"
_YIELD_BOOL = {"any", "all", "isnan", "isinf", "isfinite", "gt", "ge", "lt", "le", "eq", "ne"}


class _Unfit(Exception):
    """The code does something that an expression cannot."""


class _Select(LineEdit):
    def select(self, test: Expression, yes: Expression, no: Expression, scope: Any) -> Expression:
        raise NotImplementedError

    def apply(self, project: Project) -> Iterator[Project]:
        if (source := project.source(self.at.file)) is None:
            return
        branches: list[Any] = [*source.find(cst.If), *source.find(cst.IfExp)]
        for node in (each for each in branches if source.spans(each.test, self.at.line)):
            scope = source.enclosing(node, cst.FunctionDef) or node
            try:
                if isinstance(node, cst.IfExp):
                    chosen = self.select(_condition(node.test), node.body, node.orelse, scope)
                    new: dict[Any, Any] = {node: chosen}
                else:
                    new = _Flattening(source, node, scope, self.select).replacements()
            except _Unfit:
                continue
            yield project.edited({self.at.file: new})


class UseWhere(_Select, carries_out=[breaks.BranchWithTensors], another_way=[breaks.ReadOutside]):
    """Both sides then run, so each must be harmless on the other's data."""

    wording = "Use `torch.where` for {self.line}."

    def select(self, test: Expression, yes: Expression, no: Expression, scope: Any) -> Expression:
        if not (purity.is_pure(yes) and purity.is_pure(no)):
            raise _Unfit
        if divided := _choice_of_divisor(test, _plain(yes), _plain(no)):
            return divided
        if not (purity.is_total(yes) and purity.is_total(no)):
            raise _Unfit
        # A side that this run never takes may have another shape, which `where` would broadcast.
        first, second = (_shape_names(side, scope) if scope else set() for side in (yes, no))
        if first and second and not first & second:
            raise _Unfit
        # It may have another dtype too, which `where` would widen.
        if purity.casts(yes) != purity.casts(no):
            raise _Unfit
        return expression("torch.where(_0, _1, _2)", test, _plain(yes), _plain(no))


class UseCond(_Select, carries_out=[breaks.BranchWithTensors]):
    """Torch itself refuses sides that differ in shape or type, or that write."""

    wording = "Use `torch.cond` for {self.line}."
    is_last_resort = True

    def select(self, test: Expression, yes: Expression, no: Expression, scope: Any) -> Expression:
        # A side may not give back one of its inputs.
        sides = (
            _plain(side) if _makes_tensor(side) else expression("_0.clone()", side)
            for side in (yes, no)
        )
        return expression("torch.cond(_0, lambda: _1, lambda: _2)", test, *sides)


def _choice_of_divisor(test: Expression, yes: Expression, no: Expression) -> Expression | None:
    """For `x / n` or `x`. Choosing between the two would make the gradient NaN where `n` is 0."""
    for quotient, plain, choice in ((yes, no, "_2, 1"), (no, yes, "1, _2")):
        is_quotient = isinstance(quotient, cst.BinaryOperation) and isinstance(
            quotient.operator, cst.Divide
        )
        if is_quotient and not purity.is_total(quotient):
            dividend, divisor = _plain(quotient.left), _plain(quotient.right)  # type: ignore[attr-defined]
            if code(dividend) == code(plain):
                return expression(f"_0 / torch.where(_1, {choice})", plain, test, divisor)
    return None


def _makes_tensor(node: Expression) -> bool:
    return not isinstance(node, cst.Name | cst.Attribute | cst.Subscript)


def _plain(node: Expression) -> Expression:
    """Without brackets that only a substitution needed."""
    is_bare = len(code(node).splitlines()) == 1 and not isinstance(node, cst.Tuple | cst.NamedExpr)
    return node.with_changes(lpar=[], rpar=[]) if is_bare else node


def _shape_names(side: Expression, scope: Any) -> set[str]:
    assigned = [each for each in inside(scope, cst.Assign) if purity.is_constant(each.value)]
    numbers = {code(each.targets[0].target) for each in assigned}
    return {code(_plain(each)) for each in purity.shapers(side)} - numbers


def _condition(test: Expression) -> Expression:
    """The same truth, as a tensor of booleans."""
    items = (each for each in inside(test, cst.Call) if callee_name(each) == "item")
    test = substituted(test, {each: tensor for each in items for tensor in purity.receiver(each)})
    match test:
        case cst.UnaryOperation(operator=cst.Not()):
            return expression("~_0", _condition(test.expression))
        case cst.BooleanOperation() if purity.is_pure(test.right):
            sign = "&" if isinstance(test.operator, cst.And) else "|"
            return expression(f"_0 {sign} _1", _condition(test.left), _condition(test.right))
        case cst.BooleanOperation():
            raise _Unfit
        case cst.Comparison() if _is_pythons(test):
            raise _Unfit
        case cst.Comparison(comparisons=[_]):
            return _plain(test)
        case cst.Comparison(comparisons=[first, *rest]):
            left = cst.Comparison(test.left, [first])
            return expression("_0 & _1", left, _condition(cst.Comparison(first.comparator, rest)))
        case cst.Call() if callee_name(test) in _YIELD_BOOL:
            return test
    return expression("_0.bool()", test)


def _is_pythons(test: Expression) -> bool:
    """Such a test may be all that keeps the code after it from failing."""
    if isinstance(test, cst.UnaryOperation):
        return _is_pythons(test.expression)
    checks = (cst.Is, cst.IsNot, cst.In, cst.NotIn)
    is_check = any(isinstance(each.operator, checks) for each in getattr(test, "comparisons", ()))
    return is_check or isinstance(test, cst.Name | cst.Attribute)


def _write(node: cst.If) -> tuple[Expression, Expression] | None:
    """The tensor and its new value, where an `if` does nothing but write into one."""
    small = [each for line in node.body.body for each in getattr(line, "body", [line])]
    match small if node.orelse is None and len(node.body.body) == 1 else []:
        case [cst.AugAssign() as update]:
            return update.target, spelt_out(update)
        case [cst.Expr(value=cst.Call(func=cst.Attribute() as method) as call)]:
            name = method.attr.value
            if name in ("copy_", "fill_") and len(call.args) == 1:
                return method.value, call.args[0].value
            if name.endswith("_"):
                return method.value, call.with_changes(
                    func=method.with_changes(attr=cst.Name(name[:-1]))
                )
    return None


class _Flattening:
    """Runs the statements of an `if` on expressions, and writes the outcome as one statement."""

    def __init__(self, source: Source, node: cst.If, scope: Any, select: Callable[..., Any]):
        # An `elif` goes with the `if` that it continues.
        while isinstance(parent := source.parents[node], cst.If):
            node = parent
        self._source, self._node, self._scope, self._select = source, node, scope, select
        self._block: Any = parent
        self._start = source.places[node].start.line
        #: In `if self.training and ...`, the first part stays a test of Python's.
        self._guard: Expression | None = None
        self._test = test = node.test
        is_alone = node.orelse is None and not inside(node, cst.Return)
        is_both = isinstance(test, cst.BooleanOperation) and isinstance(test.operator, cst.And)
        if is_alone and is_both and _is_pythons(test.left):  # type: ignore[attr-defined]
            self._guard, self._test = test.left, test.right  # type: ignore[attr-defined]

    def replacements(self) -> dict[Any, Any]:
        node, siblings = self._node, list(self._block.body)
        taken = siblings[siblings.index(node) :] if inside(node, cst.Return) else [node]
        new: Any = cst.SimpleStatementLine([self._statement(taken)])
        if self._guard is not None:
            new = cst.If(self._guard, cst.IndentedBlock([new]))
        above = {each.comment for each in node.leading_lines}
        comments = [c for each in taken for c in inside(each, cst.Comment) if c not in above]
        lines = [*node.leading_lines, *(cst.EmptyLine(comment=each) for each in comments)]
        return {node: [new.with_changes(leading_lines=lines)]} | {each: [] for each in taken[1:]}

    def _statement(self, taken: list[Any]) -> cst.BaseSmallStatement:
        write = _write(self._node)
        if write and not (inside(self._node, cst.AugAssign) and self._is_own(code(write[0]))):
            target, value = write
            if not isinstance(target, cst.Name | cst.Attribute) or inside(target, cst.Call):
                raise _Unfit
            # A write broadcasts to its target's shape anyway, so the shapes need no check.
            chosen = self._select(_condition(self._test), value, target, None)
            return cst.Expr(expression("_0.copy_(_1)", target, chosen))
        values = self._run(taken, {})
        if _RETURN in values:
            return cst.Return(values[_RETURN])
        if inside(self._node, cst.Return):
            raise _Unfit
        return self._assignment({name: v for name, v in values.items() if self._is_read(name)})

    def _assignment(self, values: Values) -> cst.Assign:
        # Each of several values would repeat the test, and what they have in common.
        if not values or (len(values) > 1 and not all(map(purity.is_pure, values.values()))):
            raise _Unfit
        names: Any = cst.parse_expression(", ".join(values))
        given = expression(", ".join(f"_{n}" for n in range(len(values))), *values.values())
        return cst.Assign([cst.AssignTarget(names)], given)

    def _run(self, body: Sequence[Any], values: Values) -> Values:
        values = dict(values)
        for index, statement in enumerate(body):
            if isinstance(statement, cst.If):
                # Where one side returns, the statements after the `if` belong to the other.
                rest = body[index + 1 :] if inside(statement, cst.Return) else []
                values = self._branch(statement, rest, values)
            elif isinstance(statement, cst.SimpleStatementLine):
                values = self._run(statement.body, values)
            else:
                values |= self._step(statement, values)
            if _RETURN in values:
                break
        return values

    def _branch(self, node: cst.If, rest: Sequence[Any], values: Values) -> Values:
        other = node.orelse
        otherwise = [other] if isinstance(other, cst.If) else other.body.body if other else []
        yes, no = (self._run([*side, *rest], values) for side in (node.body.body, otherwise))
        test = _condition(inlined(self._test if node is self._node else node.test, values))
        if node is not self._node and not purity.is_pure(test):
            raise _Unfit
        if _RETURN in yes or _RETURN in no:
            if _RETURN not in yes or _RETURN not in no:
                raise _Unfit
            return {_RETURN: self._choose(test, yes[_RETURN], no[_RETURN])}
        merged = dict(values)
        for name in yes | no:
            if yes.get(name) is not no.get(name) and self._is_read(name):
                sides = [each.get(name) or self._earlier(name) for each in (yes, no)]
                # A choice is a new tensor, so a later write would miss the one that was chosen.
                if any(map(self._comes_from_outside, sides)) and self._is_written_later(name):
                    raise _Unfit
                merged[name] = self._choose(test, *sides)
        return merged

    def _choose(self, test: Expression, yes: Expression, no: Expression) -> Expression:
        if isinstance(yes, cst.Tuple) and isinstance(no, cst.Tuple):
            if len(yes.elements) != len(no.elements):
                raise _Unfit
            if not all(map(purity.is_pure, (test, yes, no))):
                raise _Unfit
            pairs = zip(yes.elements, no.elements, strict=True)
            chosen = [a.with_changes(value=self._choose(test, a.value, b.value)) for a, b in pairs]
            return yes.with_changes(elements=chosen)
        return yes if yes.deep_equals(no) else self._select(test, yes, no, self._scope)

    def _step(self, statement: cst.CSTNode, values: Values) -> Values:
        match statement:
            case cst.Pass():
                return {}
            case cst.Return(value=cst.BaseExpression() as value):
                return {_RETURN: inlined(value, values)}
            case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))], value=value):
                # Inlining repeats a value or drops it, which only a pure one allows.
                if not purity.is_pure(value) and not self._is_used_once(name, statement):
                    raise _Unfit
                return {name: inlined(value, values)}
            case cst.AugAssign(target=cst.Name(value=name)) if self._is_own(name):
                return {name: inlined(spelt_out(statement), values)}
        raise _Unfit

    def _stores(self, name: str) -> list[cst.Assign]:
        found = inside(self._scope, cst.Assign)
        named = (a for a in found if any(name in _names(t.target) for t in a.targets))
        return [each for each in named if self._source.places[each].start.line < self._start]

    def _earlier(self, name: str) -> Expression:
        parameters = {each.name.value for each in inside(self._scope, cst.Param)}
        loops = {n for each in inside(self._scope, cst.For) for n in _names(each.target)}
        if name not in parameters | loops and not self._stores(name):
            raise _Unfit
        return cst.Name(name)

    def _is_own(self, name: str) -> bool:
        """Whether `+=` on it can reach no other name for the same tensor."""
        stores = self._stores(name)
        is_new = bool(stores) and all(purity.operands(each.value) for each in stores[-1:])
        is_new = is_new or (bool(stores) and purity.is_constant(stores[-1].value))
        aliases = (a for a in inside(self._scope, cst.Assign) if code(a.value) == name)
        return is_new and not any(aliases)

    def _is_read(self, name: str) -> bool:
        """Whether code outside the `if` has this variable."""
        own = set(variables(self._node))
        return any(each.value == name and each not in own for each in variables(self._scope))

    def _comes_from_outside(self, side: Expression) -> bool:
        values = [side, *(each.value for each in self._stores(code(side))[-1:])]
        return not any(map(_makes_tensor, values))

    def _is_written_later(self, name: str) -> bool:
        calls = (c for c in inside(self._scope, cst.Call) if callee_name(c).endswith("_"))
        items = (each.target for each in inside(self._scope, cst.AssignTarget))
        written: list[cst.CSTNode] = [
            *(each.target for each in inside(self._scope, cst.AugAssign)),
            *(each for call in calls for each in purity.receiver(call)),
            *(each for each in items if isinstance(each, cst.Subscript)),
        ]
        end = self._source.places[self._node].end.line
        later = (each for each in written if self._source.places[each].start.line > end)
        return any(_names(each)[:1] == [name] for each in later)

    def _is_used_once(self, name: str, statement: cst.CSTNode) -> bool:
        line = self._source.parents[statement]
        siblings = list(getattr(self._source.parents[line], "body", []))
        uses = 0
        for each in siblings[siblings.index(line) + 1 :] if line in siblings else []:
            stores = sum(_names(target).count(name) for target in inside(each, cst.AssignTarget))
            uses += _names(each).count(name) - stores
            if stores:
                return uses == 1
        return uses + self._is_read(name) == 1


def _names(node: cst.CSTNode) -> list[str]:
    return [each.value for each in variables(node)]
