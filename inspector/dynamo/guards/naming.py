"""The user's names for values that a frame knows only by position."""

import ast
import dis
import inspect
import math
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from inspector.compat.torch.callables import is_autograd_graph, is_torchs_shim, module_behind
from inspector.compat.torch.entries import nested_variables, resumed_code
from inspector.dynamo.guards.evaluate import Scope
from inspector.observe.functions import closure_of
from inspector.observe.sources import frames, in_package
from inspector.observe.syntax import tree_of
from inspector.observe.values import describe, shorten
from inspector.torch_trace.parsers.names import STACK, user_name

# The owner is a path from a variable, or from its class's namespace, as for a property.
_HIDDEN = re.compile(
    r"((?:dict\(type\([^()]+\)[\w.\[\]]*\)|[LG])\['[^']+'\][\w.\[\]']*?)"
    r"\.(?:__closure__\[(\d+)\]\.cell_contents|__defaults__\[(\d+)\]|__kwdefaults__\['(\w+)'\])"
)
# A key that has no literal is found by its position in the dict.
_KEY = r"list\(dict\.keys\((?:[^()]|{})+\)\)\[\d+\]"
_KEY_AS_INDEX = re.compile(rf"(?:\[|, )(?=({_KEY.format(_KEY.format(_KEY.format('$')))})[\])])")
_AUTOGRAD_LISTS = {"inputs": "tensor", "sizes": "size", "scalars": "number", "hooks": "hook"}


def frame_aliases(code: CodeType, scope: Scope, caller: FrameType | None = None) -> dict[str, str]:
    """Names for `*args`, for the stack after a graph break, and for a library's `self`."""
    aliases = _argument_names(code, scope.locals) | _stack_names(code)
    aliases |= nested_variables(scope.locals)
    if is_torchs_shim(code):
        aliases["L['fn']"] = "self"
    if is_autograd_graph(code):
        for name, noun in _AUTOGRAD_LISTS.items():
            for index in range(len(scope.locals.get(name) or ())):
                aliases[f"L['{name}'][{index}]"] = f"backward_{noun}_{index}"
    for source in ("L['self']", "L['args'][0]"):
        if in_package(code.co_filename, "torch") and isinstance(
            optimizer := scope.get(source), torch.optim.Optimizer
        ):
            aliases[source] = _variable_holding(optimizer, caller) or "optimizer"
    return aliases


def hidden_aliases(text: str, scope: Scope) -> dict[str, str]:
    """Names for the keys, closure cells and default values that the guards in `text` mention."""
    aliases = {}
    for source in set(_KEY_AS_INDEX.findall(text)) if "dict.keys" in text else ():
        key = scope.get(source)
        if key is not None and "<" not in (name := describe(key)):
            aliases[source] = name
    # The pattern is slow, and a model's guards run to megabytes.
    lines = (each for each in text.split("\n") if "__closure__" in each or "defaults__" in each)
    for found in {match[0]: match for line in lines for match in _HIDDEN.finditer(line)}.values():
        owner, cell, default, keyword = found.groups()
        function = scope.get(owner)
        function = function.__func__ if isinstance(function, MethodType) else function
        if not isinstance(function, FunctionType):
            continue
        code = function.__code__
        with_defaults = code.co_varnames[: code.co_argcount][-len(function.__defaults__ or ()) :]
        names, index = (code.co_freevars, cell) if cell else (with_defaults, default)
        if keyword or int(index) < len(names):
            aliases[found[0]] = keyword or names[int(index)]
    return aliases


def named_values(code: CodeType, values: Mapping[str, Any]) -> dict[str, object]:
    """A frame's variables, also those in `*args` and `**kwargs`, by their names in causes."""
    scope = Scope(values, {})
    named = {
        user_name(name): scope.get(source) for source, name in frame_aliases(code, scope).items()
    }
    keywords = values.get("kwargs", named.get("kwargs"))
    return {**values, **named, **(keywords if type(keywords) is dict else {})}


def _argument_names(code: CodeType, values: Mapping[str, Any]) -> dict[str, str]:
    """A decorator's `args[0]` is the first parameter of the function that it wraps."""
    frame = resumed_code(code)
    if not frame.co_flags & inspect.CO_VARARGS:
        return {}
    packed = frame.co_varnames[frame.co_argcount + frame.co_kwonlyargcount]
    enclosed = {name: values[name] for name in frame.co_freevars if name in values}
    names = _callee_parameters(enclosed, depth=0)[frame.co_argcount :]
    aliases = {f"L['{packed}'][{index}]": name for index, name in enumerate(names)}
    if names and frame.co_flags & inspect.CO_VARKEYWORDS:
        keywords = frame.co_varnames[frame.co_argcount + frame.co_kwonlyargcount + 1]
        aliases[f"L['{keywords}']"] = "kwargs"
    return aliases


def _callee_parameters(enclosed: Mapping[str, Any], depth: int) -> tuple[str, ...]:
    likely_first = sorted(
        enclosed, key=lambda name: not re.match(r"_?(f|fn|func\w*|forward)$", name)
    )
    for name in likely_first if depth < 8 else ():
        callee, bound = enclosed[name], 0
        if isinstance(callee, MethodType) and module_behind(callee) is not None:
            callee = callee.__self__
        if isinstance(callee, torch.nn.Module):
            callee = callee.forward
        elif not inspect.isroutine(callee) and not isinstance(callee, type):
            # A decorator that is an object keeps the function that it stands for.
            wrapped = inspect.getattr_static(callee, "__wrapped__", None)
            if isinstance(wrapped, FunctionType | MethodType):
                callee = wrapped
            else:
                callee, bound = inspect.getattr_static(type(callee), "__call__", None), 1
        if isinstance(callee, MethodType):
            callee, bound = callee.__func__, 1
        if isinstance(callee, FunctionType):
            code = callee.__code__
            names = code.co_varnames[: code.co_argcount]
            if code.co_flags & inspect.CO_VARARGS:
                inner = _callee_parameters(closure_of(callee), depth + 1)
                packed = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
                own = tuple(f"{packed}[{index}]" for index in range(16))
                names += inner[len(names) :] or own
            return names[bound:]
    return ()


def _stack_names(code: CodeType) -> dict[str, str]:
    """After a break, `___stack0` and so on are the values of half-evaluated expressions."""
    slots = [name for name in code.co_varnames[: code.co_argcount] if name.startswith(STACK)]
    if not slots:
        return {}
    instructions = dis.get_instructions(code)
    jump = next((each for each in instructions if each.opname == "JUMP_FORWARD"), None)
    if jump is None:
        return {}
    # Taking instructions apart is slow, and a result that is thrown away needs no name.
    if len(slots) == 1 and dis.opname[code.co_code[jump.argval]] == "POP_TOP":
        return {}
    following = next(each for each in instructions if each.offset == jump.argval)
    # The code that is jumped over has lost its columns, but the original still has them.
    call = _calls_before(resumed_code(code)).get(following.positions)
    names = _pending_expressions(code.co_filename, call)
    if following.opname.startswith(("STORE_FAST", "STORE_DEREF")):
        stored = following.argval
        names[-1:] = [stored if isinstance(stored, str) else stored[0]]
    pairs = zip(reversed(slots), reversed(names), strict=False)
    return {f"L['{slot}']": name for slot, name in pairs}


_calls: WeakKeyDictionary[CodeType, dict[object, dis.Positions | None]] = WeakKeyDictionary()


def _calls_before(code: CodeType) -> dict[object, dis.Positions | None]:
    """The position of each call, by that of the instruction after it."""
    if code not in _calls:
        pairs = pairwise(dis.get_instructions(code))
        _calls[code] = {b.positions: a.positions for a, b in pairs if a.opname.startswith("CALL")}
    return _calls[code]


def _pending_expressions(file: str, span: dis.Positions | None) -> list[str]:
    """The expression at `span`, after those of its statement that were evaluated before it."""
    if span is None:
        return []
    end = (span.end_lineno, span.end_col_offset)

    def search(node: ast.AST) -> list[ast.AST] | None:
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == end:
            return [node]
        if (getattr(node, "end_lineno", None) or math.inf) < (span.end_lineno or 0):
            return None
        operands = list(_operands(node))
        for child in ast.iter_child_nodes(node):
            if (found := search(child)) is not None:
                return [*operands[: operands.index(child)], *found] if child in operands else found
        return None

    return [shorten(ast.unparse(each)) for each in search(tree_of(file)) or ()]


def _operands(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.BinOp | ast.Compare | ast.Call | ast.Tuple | ast.List | ast.AugAssign):
        children = ast.iter_child_nodes(node)
        yield from (each for each in children if isinstance(each, ast.expr | ast.keyword))


def _variable_holding(value: object, start: FrameType | None) -> str | None:
    for frame in frames(start):
        if not in_package(frame.f_code.co_filename, "torch", "inspector"):
            for name, held in (*frame.f_locals.items(), *frame.f_globals.items()):
                if held is value and not name.startswith(("_", "tmp_")):
                    return name
    return None
