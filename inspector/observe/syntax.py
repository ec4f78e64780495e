"""What the source code around a line says about it."""

import ast
import linecache
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from types import FrameType

from inspector.model import Location, Use

# These take sizes, counts or rates as Python numbers, and refuse or unwrap a tensor.
_TAKE_NUMBERS = {"range", "int", "float", "view", "reshape", "expand", "repeat", "split", "chunk"}
_TAKE_NUMBERS |= {"topk", "dropout", "zeros", "ones", "empty", "unfold", "narrow", "interpolate"}


@lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def tree_of(file: str) -> ast.Module:
    """Empty if the file cannot be read."""
    return _parse("".join(linecache.getlines(file)))


def _around(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """The nodes that span a line, each before those inside it."""
    for child in ast.iter_child_nodes(node):
        if _spans(child, line):
            yield child
            yield from _around(child, line)


def _spans(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line))


def definition_at(at: Location) -> str:
    """The class and the function that a line is in, such as `LlamaModel.forward`."""
    around = _around(tree_of(at.file), at.line)
    return ".".join(
        each.name for each in around if isinstance(each, ast.ClassDef | ast.FunctionDef)
    )


def arguments_at(
    frame: FrameType, positional: Sequence[str], keywords: Iterable[str]
) -> dict[str, str]:
    """By parameter, the variable or item that the call in progress in a frame passes for it."""
    code = frame.f_code
    span = next(islice(code.co_positions(), frame.f_lasti // 2, None))
    calls = (n for n in _around(tree_of(code.co_filename), span[1] or 0) if isinstance(n, ast.Call))
    call = next((n for n in calls if (n.end_lineno, n.end_col_offset) == span[1::2]), None)
    if call is None or any(isinstance(each, ast.Starred) for each in call.args):
        return {}
    given = dict(zip(positional, call.args, strict=False))
    given |= {each.arg: each.value for each in call.keywords if each.arg}
    unpacked = [each.value for each in call.keywords if not each.arg]
    if len(unpacked) == 1:
        given = {name: ast.Subscript(unpacked[0], ast.Constant(name)) for name in keywords} | given
    # What a call gives is a new object each time, so advice cannot name it.
    return {
        name: ast.unparse(value)
        for name, value in given.items()
        if isinstance(value, ast.Name | ast.Attribute | ast.Subscript)
        and not any(isinstance(each, ast.Call | ast.Slice) for each in ast.walk(value))
    }


def caught_at(at: Location) -> list[str]:
    """The exceptions that `try` statements around a line handle, and do not raise again."""
    return [
        ast.unparse(kind).rpartition(".")[2] if kind else "Exception"
        for node in _around(tree_of(at.file), at.line)
        if isinstance(node, ast.Try) and any(_spans(each, at.line) for each in node.body)
        for handler in node.handlers
        if not isinstance(handler.body[-1], ast.Raise)
        for kind in getattr(handler.type, "elts", [handler.type])
    ]


def use_at(at: Location, name: str) -> Use:
    """Whether a line needs the variable or attribute `name` to be a Python number."""
    for node in _around(tree_of(at.file), at.line):
        match node:
            case ast.If(test) | ast.IfExp(test) | ast.While(test) | ast.Assert(test):
                if _spans(test, at.line) and _mentions(test, name):
                    return Use.BRANCH
            case ast.Subscript(slice=index) if _mentions(index, name):
                return Use.CONSTANT
            case ast.Call(ast.Name(callee) | ast.Attribute(attr=callee), args, keywords):
                given = [*args, *keywords] if callee in _TAKE_NUMBERS else keywords
                if any(_mentions(each, name) for each in given if _is_number(callee, each)):
                    return Use.CONSTANT
    return Use.OTHER


def _is_number(callee: str, argument: ast.AST) -> bool:
    return callee in _TAKE_NUMBERS or getattr(argument, "arg", "") in ("dim", "p", "dropout_p")


def _mentions(node: ast.AST, name: str) -> bool:
    return any(name == getattr(each, "attr", getattr(each, "id", "")) for each in ast.walk(node))
