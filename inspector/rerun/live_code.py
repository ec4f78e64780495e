"""Finds the functions of a running program, and the code that an edited text gives each."""

import ast
import gc
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

from inspector.errors import InspectorError

Swaps = list[tuple[FunctionType, CodeType]]


class Unswappable(InspectorError):
    """A function cannot take its new code."""


def functions_of(files: Collection[str]) -> dict[str, list[FunctionType]]:
    """Every function that exists now and was defined in one of the files, closures too."""
    found = defaultdict(list)
    for each in gc.get_objects():
        if type(each) is FunctionType and each.__code__.co_filename in files:
            found[each.__code__.co_filename].append(each)
    return found


def codes_in(source: Any, file: str) -> dict[str, list[CodeType]]:
    """The code of each definition in a text or a tree, by its qualified name."""
    whole = compile(source, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    found = defaultdict(list)
    for code in _inside(whole):
        found[code.co_qualname].append(code)
    return found


def _inside(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _inside(each)


def is_alike(live: CodeType, compiled: CodeType) -> bool:
    """Not by instructions, which differ when IPython compiles each statement on its own."""

    def outline(code: CodeType) -> object:
        constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
        return code.co_names, code.co_varnames, constants

    return live.co_firstlineno == compiled.co_firstlineno and outline(live) == outline(compiled)


def swaps(functions: list[FunctionType], old: Any, new: Any, file: str) -> Swaps:
    """Each function whose code differs between two versions of its file, with the new code."""
    before, after = codes_in(old, file), codes_in(new, file)
    found: Swaps = []
    for function in functions:
        live = function.__code__
        olds, news = before[live.co_qualname], after[live.co_qualname]
        pairs = zip(olds, news, strict=True) if len(olds) == len(news) else ()
        code = next((new for old, new in pairs if is_alike(live, old) and new != old), None)
        if code is not None:
            require_same_closure(function, code)
            found.append((function, code))
    return found


def require_same_closure(function: FunctionType, code: CodeType) -> None:
    if code.co_freevars != function.__code__.co_freevars:
        raise Unswappable(f"`{code.co_qualname}` would close over other variables")


@contextmanager
def swapped(swaps: Swaps) -> Iterator[None]:
    with ExitStack() as stack:
        for function, code in swaps:
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code
        yield
