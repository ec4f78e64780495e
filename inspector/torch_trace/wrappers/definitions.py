"""The kernels that a wrapper defines: their kinds, and which arguments they write."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import takewhile
from typing import Any

from inspector.model import Kernel, KernelKind

_HEURISTICS = {
    "pointwise": KernelKind.POINTWISE,
    "reduction": KernelKind.REDUCTION,
    "persistent_reduction": KernelKind.REDUCTION,
    "cooperative_reduction": KernelKind.REDUCTION,
    "fixed_config": KernelKind.REDUCTION,
    "split_scan": KernelKind.REDUCTION,
    "template": KernelKind.TEMPLATE,
    "foreach": KernelKind.FOREACH,
    "user_autotune": KernelKind.USER,
}
_TEMPLATE_COMPILERS = ("cuda", "rocm", "cutedsl", "cutlass")


class Access(Enum):
    READ = auto()
    WRITE = auto()
    UPDATE = auto()


@dataclass(frozen=True)
class Definition:
    kernel: Kernel
    #: The first and the last line of each part of its source.
    spans: tuple[tuple[int, int], ...]
    #: For each argument of a launch, as far as the source tells.
    accesses: tuple[Access, ...] = ()
    #: The nodes of inductor's graph that the comment above it lists.
    nodes: frozenset[str] = field(default_factory=frozenset)


def definitions(module: ast.Module, lines: list[str]) -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    # Imports stand between a module-level kernel and its comment, so each search starts here.
    start = 0
    for statement in module.body:
        last = statement.end_lineno or statement.lineno
        match statement:
            case ast.FunctionDef(name, decorator_list=[first, *_]) if _heuristic(statement):
                definition = _triton(statement, (first.lineno, last))
            case ast.Assign([ast.Name(name)], ast.Call() as call) if _compiler(call):
                definition = _compiled(call, (statement.lineno, last), found)
            case _:
                continue
        found[name] = replace(definition, nodes=_listed(lines[start : definition.spans[0][0]]))
        start = last
    return found


def cpp_kernel(source: str, span: tuple[int, int]) -> Definition:
    signature = re.search(r"void\s+\w+\(([^)]*_ptr\d[^)]*)\)", source)
    names = re.findall(r"(\w+)\s*(?:\[\[.*?\]\])?(?:,|$)", signature[1]) if signature else []
    if "micro_gemm" in source:
        return Definition(Kernel(KernelKind.TEMPLATE), (span,))
    kind = KernelKind.REDUCTION if "tmp_acc" in source else KernelKind.POINTWISE
    return Definition(Kernel(kind), (span,), tuple(map(access_by_name, names)))


def access_by_name(parameter: str) -> Access:
    if parameter.startswith("in_out_ptr"):
        return Access.UPDATE
    return Access.WRITE if parameter.startswith("out_ptr") else Access.READ


def _compiler(call: ast.Call) -> str:
    match call.func:
        case ast.Attribute(ast.Name("async_compile"), compiler):
            return compiler
        case ast.Name("compile_mps_shader"):
            return "metal"
    return ""


def _compiled(call: ast.Call, span: tuple[int, int], known: dict[str, Definition]) -> Definition:
    compiler = _compiler(call)
    texts = [a.value for a in call.args if isinstance(a, ast.Constant) and isinstance(a.value, str)]
    source = max(texts, key=len, default="")
    if compiler.endswith("multi_kernel"):
        names = [n.id for n in ast.walk(call) if isinstance(n, ast.Name) and n.id in known]
        if names:
            first, spans = known[names[0]], [each for name in names for each in known[name].spans]
            kernel = replace(first.kernel, variants=tuple(names))
            return Definition(kernel, (*spans, span), first.accesses)
    if compiler == "triton":
        for function in ast.parse(source).body:
            if isinstance(function, ast.FunctionDef) and _heuristic(function):
                return _triton(function, span)
    if compiler in _TEMPLATE_COMPILERS:
        return Definition(Kernel(KernelKind.TEMPLATE), (span,))
    definition = cpp_kernel(source, span)
    is_cpp = compiler.startswith("cpp")
    return definition if is_cpp else replace(definition, kernel=Kernel(KernelKind.OTHER))


def _heuristic(function: ast.FunctionDef) -> ast.Call | None:
    calls = (each for each in function.decorator_list if isinstance(each, ast.Call))
    return next((c for c in calls if any(k.arg == "triton_meta" for k in c.keywords)), None)


def _triton(function: ast.FunctionDef, span: tuple[int, int]) -> Definition:
    decorator = _heuristic(function)
    assert decorator is not None
    options = {each.arg: each.value for each in decorator.keywords}
    kind = _HEURISTICS.get(ast.unparse(decorator.func).rpartition(".")[2], KernelKind.OTHER)
    if kind != KernelKind.FOREACH and _item(options.get("inductor_meta"), "combo_grid_meta"):
        kind = KernelKind.COMBO
    names = [each.arg for each in function.args.args]
    accesses = list(map(access_by_name, names))
    if kind == KernelKind.USER:
        # A launch leaves out the arguments that were compiled in.
        types, stored = _literal(_item(options["triton_meta"], "signature")), _stored(function)
        passed = [n for n in names if not isinstance(types, dict) or types.get(n) != "constexpr"]
        accesses = [Access.UPDATE if name in stored else Access.READ for name in passed]
    hints = _literal(options.get("size_hints")) or {}
    pairs = hints.items() if isinstance(hints, dict) else enumerate(hints)
    sizes = {str(axis).rstrip("_"): size for axis, size in pairs if type(size) is int}
    return Definition(Kernel(kind, sizes), (span,), tuple(accesses))


def _item(mapping: ast.expr | None, key: str) -> ast.expr | None:
    pairs = zip(mapping.keys, mapping.values, strict=True) if isinstance(mapping, ast.Dict) else ()
    return next((value for name, value in pairs if getattr(name, "value", None) == key), None)


def _literal(expression: ast.expr | None) -> Any:
    with suppress(ValueError, TypeError):
        return expression and ast.literal_eval(expression)
    return None


def _stored(function: ast.FunctionDef) -> set[str]:
    """The variables that the address of some store is worked out from."""
    stored = {
        name
        for call in ast.walk(function)
        if isinstance(call, ast.Call) and call.args
        if re.search(r"\.(store|atomic_\w+)$", ast.unparse(call.func))
        for name in _addresses(call.args[0])
    }
    assignments = [each for each in ast.walk(function) if isinstance(each, ast.Assign)]
    for each in sorted(assignments, key=lambda each: -each.lineno):
        if stored.intersection(_addresses(each.targets[0])):
            stored.update(_addresses(each.value))
    return stored


def _addresses(node: ast.AST) -> Iterator[str]:
    """The variables in an expression, but not the pointers that it only loads an index from."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".load")):
        for child in ast.iter_child_nodes(node):
            yield from _addresses(child)


def _listed(above: list[str]) -> frozenset[str]:
    own = takewhile(lambda line: "Source Nodes: " not in line, reversed(above))
    comment = "\n".join(line for line in own if line.startswith("#   "))
    mapped = ", ".join(re.findall(r"^#   \w+ => (.*)", comment, re.MULTILINE)).split(", ")
    return frozenset([*mapped, *re.findall(r"%(\w+) : .* = call_function", comment)]) - {""}
