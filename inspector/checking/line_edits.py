"""Edits of one statement that keep it apart from the compiled code around it."""

import ast
import copy
import linecache
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from inspector.checking.subject import Around
from inspector.model import Location
from inspector.observe import sources, syntax
from inspector.observe.patches import overlaid
from inspector.rerun import live_code

_BREAK = "torch._dynamo.graph_break()"
_EAGERLY = "run_eagerly"
_DEFINITION = f"{_EAGERLY} = torch.compiler.disable(lambda function: function())"
_eagerly = torch.compiler.disable(lambda function: function())
_SIMPLE = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return | ast.Expr


@dataclass(frozen=True)
class LineEdit:
    code: str
    in_force: Around


def line_edits(at: Location) -> Iterator[LineEdit]:
    """From the one that keeps most compiled."""
    tree = syntax.tree_of(at.file) if sources.is_editable(at.file) else ast.Module([], [])
    old = _statement(tree, at.line)
    if old is None:
        return
    text = ast.unparse(old)
    edits = [("", f"{_BREAK}\n{text}")]
    edits += [("", f"{text}\n{_BREAK}")] * (not isinstance(old, ast.Return))
    if getattr(eager := copy.deepcopy(old), "value", None):
        eager.value = ast.parse(f"{_EAGERLY}(lambda: {ast.unparse(old.value)})").body[0].value  # type: ignore[attr-defined]
        edits.append((f"{_DEFINITION}  # At the top of the file.\n", ast.unparse(eager)))
    functions = live_code.functions_of([at.file])[at.file]
    source = "".join(linecache.getlines(at.file))
    for before, new in edits:
        with suppress(SyntaxError, live_code.Unswappable):
            if swaps := live_code.swaps(functions, source, _edited(tree, at, new), at.file):
                yield LineEdit(f"{before}# In place of {at}:\n{new}", partial(_swapped, swaps))


def _statement(tree: ast.AST, line: int) -> Any:
    found = (each for each in ast.walk(tree) if isinstance(each, _SIMPLE))
    return next((e for e in found if e.lineno <= line <= (e.end_lineno or e.lineno)), None)


def _edited(tree: ast.Module, at: Location, text: str) -> ast.Module:
    """Every other line keeps its number, so only the function around this one gets new code."""
    tree = copy.deepcopy(tree)
    old, new = _statement(tree, at.line), ast.parse(text).body
    for node in (node for each in new for node in ast.walk(each)):
        ast.copy_location(node, old)
    for parent in ast.walk(tree):
        for _, block in ast.iter_fields(parent):
            if isinstance(block, list) and old in block:
                block[block.index(old) : block.index(old) + 1] = new
                return tree
    return tree


@contextmanager
def _swapped(swaps: live_code.Swaps) -> Iterator[None]:
    namespace = swaps[0][0].__globals__
    with overlaid(namespace, {_EAGERLY: _eagerly, "torch": torch}), live_code.swapped(swaps):
        yield
