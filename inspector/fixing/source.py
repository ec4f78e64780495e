"""A program's source, and the means to edit it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeVar

import libcst as cst
from libcst import matchers as m
from libcst.metadata import CodeRange, MetadataWrapper, ParentNodeProvider, PositionProvider

from inspector.fixing.changes import Change

N = TypeVar("N", bound=cst.CSTNode)
#: A statement can be replaced by several, or by none.
Replacements = Mapping[cst.CSTNode, cst.CSTNode | Sequence[cst.BaseStatement]]

_ATOMS = (cst.Name, cst.Attribute, cst.Subscript, cst.Call)
_IMPORT = m.SimpleStatementLine([m.Import() | m.ImportFrom(), m.ZeroOrMore()])


class Source:
    """One file or cell, with the place and the parent of each node."""

    def __init__(self, text: bytes) -> None:
        self.module = cst.parse_module(text)
        wrapper = MetadataWrapper(self.module, unsafe_skip_copy=True)
        self.places: Mapping[cst.CSTNode, CodeRange] = wrapper.resolve(PositionProvider)
        self.parents: Mapping[cst.CSTNode, cst.CSTNode] = wrapper.resolve(ParentNodeProvider)

    def find(self, kind: type[N], line: int | None = None) -> list[N]:
        """Those that span the line, if one is given. Each comes before those inside it."""
        found = inside(self.module, kind)
        return [each for each in found if line is None or self.spans(each, line)]

    def spans(self, node: cst.CSTNode, line: int) -> bool:
        return bool(self.places[node].start.line <= line <= self.places[node].end.line)

    def around(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """Innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def enclosing(self, node: cst.CSTNode, kind: type[N]) -> N | None:
        return next((each for each in self.around(node) if isinstance(each, kind)), None)

    def statement(self, node: cst.CSTNode) -> cst.SimpleStatementLine | None:
        """The statement that evaluates a node exactly once, if another can go before it."""
        for each in self.around(node):
            if isinstance(each, cst.SimpleStatementLine):
                return each if len(each.body) == 1 else None
            if isinstance(each, cst.BaseComp | cst.Lambda | cst.IfExp | cst.BooleanOperation):
                return None
        return None

    def top_level(self, node: cst.CSTNode) -> Any:
        return [node, *self.around(node)][-2]

    def unused(self, name: str) -> str:
        taken = {each.value for each in self.find(cst.Name)}
        return next(n for n in (name, *(f"{name}_{i}" for i in range(2, 999))) if n not in taken)


@lru_cache(maxsize=64)
def _parsed(text: bytes) -> Source | None:
    try:
        return Source(text)
    except (cst.ParserSyntaxError, SyntaxError, UnicodeError, RecursionError):
        return None


@dataclass(frozen=True)
class Project:
    """The files or the cells that may be edited, by the names that their code has."""

    texts: Mapping[str, bytes]
    #: The one that is run.
    main: str
    #: The modules that all of them have imported already, as in a notebook.
    imported: frozenset[str] = frozenset()
    #: The user's other files and cells. They are read, and never edited.
    others: Mapping[str, bytes] = field(default_factory=dict)
    #: What the edits so far come to in the running program.
    changes: tuple[Change, ...] = ()

    def source(self, file: str) -> Source | None:
        return _parsed(self.texts[file]) if file in self.texts else None

    def sources(self, *words: str, with_others: bool = False) -> Iterator[tuple[str, Source]]:
        """Parsing is slow, so only those that hold one of the words are given."""
        for file, text in {**self.texts, **(self.others if with_others else {})}.items():
            if any(word.encode() in text for word in words) and (source := _parsed(text)):
                yield file, source

    def edited(self, by_file: Mapping[str, Replacements], *changes: Change) -> "Project":
        texts = dict(self.texts)
        for file, replacements in by_file.items():
            if replacements and (source := self.source(file)):
                module = substituted(source.module, replacements)
                texts[file] = self._importing_torch(module, texts[file]).bytes
        return replace(self, texts=texts, changes=(*self.changes, *changes))

    def _importing_torch(self, module: cst.Module, before: bytes) -> cst.Module:
        is_needed = module.bytes.count(b"torch.") > before.count(b"torch.")
        if not is_needed or "torch" in self.imported or any(map(binds_torch, module.body)):
            return module
        return after_imports(module, statements("import torch"))


def _imports(statement: cst.CSTNode) -> list[tuple[str, bool]]:
    """Each module that it imports from, and whether it binds the top package's own name."""
    if not m.matches(statement, _IMPORT):
        return []
    (first, *_) = statement.body  # type: ignore[attr-defined]
    if isinstance(first, cst.ImportFrom):
        return [(code(first.module) if first.module else "", False)]
    return [(code(each.name), each.asname is None) for each in first.names]


def binds_torch(statement: cst.CSTNode) -> bool:
    return any(name.partition(".")[0] == "torch" and binds for name, binds in _imports(statement))


def after_imports(module: cst.Module, new: Sequence[cst.BaseStatement]) -> cst.Module:
    """Not above torch's own import, since a program may set the environment before that."""
    body = list(module.body)
    torchs = [n for n, s in enumerate(body) if any(i.startswith("torch") for i, _ in _imports(s))]
    torchs = [n for n, s in enumerate(body) if binds_torch(s)] or torchs
    index = torchs[0] if torchs else int(module.get_docstring() is not None)
    while index < len(body) and _imports(body[index]):
        index += 1
    if index and not _imports(new[0]):
        new = [new[0].with_changes(leading_lines=[cst.EmptyLine()]), *new[1:]]
    return module.with_changes(body=[*body[:index], *new, *body[index:]])


class _Substitution(cst.CSTTransformer):
    def __init__(self, replacements: Replacements) -> None:
        self._replacements = replacements

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        new = self._replacements.get(original_node, updated_node)
        if isinstance(new, cst.CSTNode):
            return new
        # Among several statements, the old one keeps the changes that were made inside it.
        return cst.FlattenSentinel(updated_node if each is original_node else each for each in new)


def substituted(tree: N, replacements: Replacements) -> N:
    return tree.visit(_Substitution(replacements))  # type: ignore[return-value]


def inside(node: cst.CSTNode, kind: type[N]) -> list[N]:
    """The node itself too."""
    found, pending = [], [node]
    while pending:
        if isinstance(each := pending.pop(), kind):
            found.append(each)
        pending += reversed(each.children)
    return found


def variables(node: cst.CSTNode) -> list[cst.Name]:
    """The names in an expression, but for those of attributes and keywords."""
    others = {each.attr for each in inside(node, cst.Attribute)}
    others |= {each.keyword for each in inside(node, cst.Arg) if each.keyword}
    return [each for each in inside(node, cst.Name) if each not in others]


def code(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def atom(node: cst.BaseExpression) -> cst.BaseExpression:
    """In brackets if an operator or a dot after it would otherwise bind to a part of it."""
    if node.lpar or isinstance(node, _ATOMS):
        return node
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def expression(template: str, *parts: cst.BaseExpression) -> cst.BaseExpression:
    """In the template, `_0` stands for the first part, and so on."""
    tree = cst.parse_expression(template)
    tight = {each.value for each in inside(tree, cst.Attribute) + inside(tree, cst.Subscript)}
    operands = {each.expression for each in inside(tree, cst.UnaryOperation)}
    for each in inside(tree, cst.BinaryOperation):
        operands |= {each.left, each.right}
    named = {f"_{index}": part for index, part in enumerate(parts)}
    holes = {each: named[each.value] for each in variables(tree) if each.value in named}
    tight |= {h for h in operands if h in holes and not isinstance(holes[h], cst.BaseNumber)}  # type: ignore[index]
    return substituted(
        tree, {h: (atom(part) if h in tight else part).deep_clone() for h, part in holes.items()}
    )


def spelt_out(update: cst.AugAssign) -> cst.BaseExpression:
    """`x + 1` for `x += 1`."""
    sign = code(update.operator).strip().removesuffix("=")
    return expression(f"_0 {sign} _1", update.target, update.value)


def inlined(
    node: cst.BaseExpression, values: Mapping[str, cst.BaseExpression]
) -> cst.BaseExpression:
    """With some variables replaced by the expressions that they hold."""
    known = (each for each in variables(node) if each.value in values)
    return substituted(node, {each: atom(values[each.value]).deep_clone() for each in known})


def statements(*lines: str) -> list[cst.BaseStatement]:
    return [cst.parse_statement(line) for line in lines]


def callee_name(call: cst.Call) -> str:
    """`sum` for `sum(x)`, `x.sum()` and `torch.sum(x)`."""
    func = call.func.attr if isinstance(call.func, cst.Attribute) else call.func
    return func.value if isinstance(func, cst.Name) else ""


def keyword(name: str, value: str) -> cst.Arg:
    tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    return cst.Arg(cst.parse_expression(value), cst.Name(name), tight)


def defined_before(top: Any, *definition: str) -> list[cst.BaseStatement]:
    """A function, and what goes with it, above a top-level statement."""
    first, *rest = statements(*definition)
    gap = [cst.EmptyLine(), cst.EmptyLine()]
    spaced = [each.with_changes(leading_lines=gap) for each in (first, *rest[:1])]
    return [*spaced, *rest[1:], top]
