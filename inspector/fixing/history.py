"""Which statements of earlier cells a cell depends on, and which must run again after an edit."""

import ast
import dis
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType

import torch

# A loop may be hours of training, so only statements that define something are run again.
_DEFINING = (ast.Assign, ast.AnnAssign, ast.FunctionDef, ast.ClassDef, ast.Expr)
_DEFINING += (ast.Import, ast.ImportFrom)  # type: ignore[assignment]


@dataclass(frozen=True)
class Names:
    #: Those that code reads before it binds them, and those that its functions will read.
    reads: frozenset[str]
    late: frozenset[str]
    binds: frozenset[str]

    @classmethod
    def of(cls, code: CodeType) -> "Names":
        reads, late, binds = set(), set[str](), set()
        for each in dis.get_instructions(code):
            if each.opname in ("LOAD_NAME", "LOAD_GLOBAL") and each.argval not in binds:
                reads.add(each.argval)
            elif each.opname in ("STORE_NAME", "STORE_GLOBAL"):
                binds.add(each.argval)
            elif isinstance(each.argval, CodeType):
                inner = cls.of(each.argval)
                runs_at_once = each.argval.co_name.endswith(("comp>", "<genexpr>"))
                reads |= inner.reads - binds if runs_at_once else set()
                late |= (inner.reads | inner.late) - binds
        return cls(frozenset(reads), frozenset(late), frozenset(binds))


@dataclass(frozen=True, eq=False)
class Statement:
    file: str
    node: ast.stmt
    names: Names
    #: The variable whose object it alters, as `model.eval()` and `model.step = 0` do.
    alters: str
    #: The same before and after an edit of it.
    key: object

    @property
    def can_rerun(self) -> bool:
        return isinstance(self.node, _DEFINING)

    def compiled(self) -> CodeType:
        return _compiled(self.node, self.file)

    def text(self, source: str) -> str:
        first = min(each.lineno for each in (self.node, *getattr(self.node, "decorator_list", ())))
        is_alone = (
            not isinstance(self.node, ast.FunctionDef | ast.ClassDef) and self.node.col_offset
        )
        lines = source.split("\n")[first - 1 : self.node.end_lineno]
        return ast.unparse(self.node) if is_alone or ";" in lines[-1] else "\n".join(lines)


class History:
    """The statements of the earlier cells, in the order in which they last ran."""

    def __init__(self, cells: Mapping[str, str], namespace: Mapping[str, object]) -> None:
        self.statements = [
            each for file, text in cells.items() for each in _statements(file, text, namespace)
        ]

    def live(self, names: Names) -> list[Statement]:
        """Those that made what some code reads, directly or not."""
        end, found = len(self.statements), set[int]()
        pending = [(name, end) for name in names.reads | names.late]
        while pending:
            for index in set(self._makers(*pending.pop())) - found:
                found.add(index)
                own = self.statements[index].names
                pending += [(name, index) for name in own.reads] + [(n, end) for n in own.late]
        return [self.statements[index] for index in sorted(found)]

    def _makers(self, name: str, before: int) -> Iterator[int]:
        for index in reversed(range(before)):
            each = self.statements[index]
            if name == each.alters or name in each.names.binds:
                yield index
            if name in each.names.binds:
                return

    def changed_from(self, original: "History") -> list[Statement]:
        known = {(each.file, ast.dump(each.node)) for each in original.statements}
        return [each for each in self.statements if (each.file, ast.dump(each.node)) not in known]

    def to_rerun(self, keys: Iterable[object], cell: Names) -> list[Statement]:
        """The statements with these keys, and all that is stale once they have run."""
        wanted, live = set(keys), self.live(cell)
        chosen = {each for each in self.statements if each.key in wanted}
        while more := self._entailed(chosen, live) - chosen:
            chosen |= more
        return [each for each in self.statements if each in chosen]

    def _entailed(self, chosen: set[Statement], live: list[Statement]) -> set[Statement]:
        found, stale = set(), set[str]()
        classes = {n for s in chosen if isinstance(s.node, ast.ClassDef) for n in s.names.binds}
        # What builds an object of an edited class is called anew too, wherever it is defined.
        builders = set(classes)
        while (
            more := {n for s in live if s.names.late & builders for n in s.names.binds} - builders
        ):
            builders |= more
        for index, each in enumerate(self.statements):
            is_stale = each.names.reads & (stale | builders) or each.alters in stale
            if each in chosen or (each in live and each.can_rerun and is_stale):
                found.add(each)
                stale |= each.names.binds
                # `model = torch.compile(model)` needs the model as it was before that line.
                for name in each.names.reads & each.names.binds:
                    makers = (self.statements[n] for n in self._makers(name, index))
                    found.update(maker for maker in makers if maker.can_rerun)
        return found


def _compiled(node: ast.stmt, file: str) -> CodeType:
    return compile(ast.Module([node], []), file, "exec", dont_inherit=True)


def _statements(file: str, text: str, namespace: Mapping[str, object]) -> Iterator[Statement]:
    seen: Counter[object] = Counter()
    # A cell that did not parse never ran, and one that awaits cannot be run from here.
    with suppress(SyntaxError, ValueError):
        for node in ast.parse(text).body:
            names, alters = Names.of(_compiled(node, file)), _altered(node, namespace)
            seen[kind := (file, names.binds, alters)] += 1
            yield Statement(file, node, names, alters, (*kind, seen[kind]))


def _altered(node: ast.stmt, namespace: Mapping[str, object]) -> str:
    match node:
        case ast.Assign(targets=[ast.Attribute() | ast.Subscript() as target]):
            return _root(target)
        # Any other call may train, save or upload, and is never repeated.
        case ast.Expr(ast.Call(ast.Attribute(owner, method))) if method != "forward":
            is_module = isinstance(namespace.get(_root(owner)), torch.nn.Module)
            return _root(owner) * (is_module and hasattr(torch.nn.Module, method))
    return ""


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
