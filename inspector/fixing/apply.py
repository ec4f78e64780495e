"""`%%inspect --apply`: gives live functions, classes and wrappers new code or options."""

import ast
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from inspector.compat.torch import callables
from inspector.errors import InspectorError
from inspector.rerun import live_code


def redefine(file: str, namespace: dict[str, Any]) -> set[int]:
    """Puts a cell's definitions into the functions and classes that have their names already.

    `f = torch.compile(f, dynamic=...)` changes that option of an `f` that is compiled already.
    Gives the lines of those statements, which must then not run. It changes all or nothing.
    """
    text = "".join(linecache.getlines(file))
    codes, lines, swaps = live_code.codes_in(text, file), set(), []
    wrappers = []
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in namespace:
            lines.add(node.lineno)
            swaps += _swaps(node, namespace, codes)
        elif recompiled := _recompiled(node, namespace):
            lines.add(node.lineno)
            wrappers.append(recompiled)
    for compiled, wrapper in wrappers:
        callables.take_options(compiled, wrapper)
    for function, code in swaps:
        function.__code__ = code
    return lines


def _recompiled(node: ast.stmt, namespace: dict[str, Any]) -> tuple[Any, FunctionType] | None:
    match node:
        case ast.Assign([target], ast.Call(callee, [given], options)) if ast.unparse(
            callee
        ) == "torch.compile" and ast.unparse(target) == ast.unparse(given):
            if not callables.is_compiled(compiled := eval(ast.unparse(given), namespace)):
                return None
            if [each.arg for each in options] != ["dynamic"]:
                raise InspectorError(
                    f"`{ast.unparse(given)}` is compiled, and takes only `dynamic=`"
                )
            dynamic = eval(ast.unparse(options[0].value), namespace)
            return compiled, callables.compiled_again(compiled, dynamic=dynamic)
    return None


def _swaps(
    node: ast.FunctionDef | ast.ClassDef,
    namespace: dict[str, Any],
    codes: dict[str, list[CodeType]],
) -> live_code.Swaps:
    own = [each for each in _functions_in(namespace[node.name]) if each.__globals__ is namespace]
    files = {each.__code__.co_filename for each in own}
    # All that the same definition made, such as the closures that it has returned.
    family = [
        each
        for functions in live_code.functions_of(files).values()
        for each in functions
        if each.__code__.co_qualname.partition(".")[0] == node.name
        and each.__globals__ is namespace
    ]
    methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
    wanted = (
        [f"{node.name}.{m.name}" for m in methods]
        if isinstance(node, ast.ClassDef)
        else [node.name]
    )
    for name in set(wanted) - {each.__code__.co_qualname for each in family}:
        raise InspectorError(f"there is no `{name}` yet, so its cell must run without --apply")
    found = []
    for function in family:
        old = function.__code__
        # A property's getter and setter share a name, and so do lambdas.
        alike = [each for each in codes[old.co_qualname] if _parameters(each) == _parameters(old)]
        if len(alike) == 1 and old.co_name != "<lambda>":
            live_code.require_same_closure(function, alike[0])
            found.append((function, alike[0]))
        elif old.co_qualname in wanted and not alike:
            raise InspectorError(f"`{old.co_qualname}` has different parameters than before")
    return found


def _parameters(code: CodeType) -> object:
    return inspect.getargs(code), code.co_argcount


def _functions_in(thing: Any) -> Iterator[FunctionType]:
    for each in vars(thing).values() if isinstance(thing, type) else [thing]:
        inner = inspect.unwrap(getattr(each, "fget", each))
        if isinstance(inner, FunctionType):
            yield inner
