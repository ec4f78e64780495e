"""Follows the buffers through a `cpp_wrapper`, which has one C++ statement on each line."""

import re

from inspector.model import Kernel, KernelKind
from inspector.torch_trace.parsers.graphs import split_arguments
from inspector.torch_trace.wrappers.definitions import Definition, access_by_name, cpp_kernel
from inspector.torch_trace.wrappers.launches import COPY, Buffers, Launches, Wrapper

_ENTRY = re.compile(r"^void (?:inductor_entry_impl|AOTInductorModel::run_impl)\(", re.MULTILINE)
_FUNCTION = re.compile(
    r'^(?:extern "C"\s+(?:\w+\s+)*void\s+|static [^\n]*?void (?=call_))'
    r"(\w+)\(([^)]*)\)\s*\{.*?^\}",
    re.MULTILINE | re.DOTALL,
)
_LIBRARY_CALL = re.compile(
    r'aoti_torch_(?:(?:cpu|cuda|xpu|mps)_(\w+)|(copy_|\w+_out)|call_dispatcher\("([\w:]+))[("]'
)
_TRITON_KINDS = {
    "poi": KernelKind.POINTWISE,
    "red": KernelKind.REDUCTION,
    "per": KernelKind.REDUCTION,
    "tem": KernelKind.TEMPLATE,
    "for": KernelKind.FOREACH,
}


def is_wrapper(text: str) -> bool:
    return bool(_ENTRY.search(text))


def read(name: str, text: str) -> Wrapper:
    launches = Launches(name, text)
    for found in _FUNCTION.finditer(text):
        first = text.count("\n", 0, found.start()) + 1
        span = first, first + found[0].count("\n")
        is_triton = found[1].startswith("call_")
        definition = _launcher(found, span) if is_triton else cpp_kernel(found[0], span)
        launches.definitions[found[1].removeprefix("call_")] = definition
    entry = _ENTRY.search(text)
    assert entry is not None
    start = text.count("\n", 0, entry.start())
    scope: dict[str, Buffers] = {}
    results: dict[int, tuple[int, Buffers]] = {}
    for number, line in enumerate(launches.lines[start:], start + 1):
        if line.startswith("}"):
            break
        if result := re.match(r"\s*output_handles\[(\d{1,5})\] = (.*)", line):
            results[int(result[1])] = number, _buffers(result[2], scope)
        else:
            _statement(launches, line.partition("//")[0].strip(), number, scope)
    if results:
        numbers = [number for number, _ in results.values()]
        ordered = [results.get(index, (0, ()))[1] for index in range(max(results) + 1)]
        launches.add_output(ordered, (min(numbers), max(numbers)))
    return launches.wrapper


def _launcher(function: re.Match[str], span: tuple[int, int]) -> Definition:
    """The function that launches a Triton kernel. Only its name tells the kernel's kind."""
    kind = _TRITON_KINDS.get(function[1].removeprefix("call_triton_")[:3], KernelKind.OTHER)
    names = re.findall(r"(\w+)\s*(?:=[^,]*)?(?:,|$)", function[2])
    return Definition(Kernel(kind), (span,), tuple(map(access_by_name, names)))


def _statement(launches: Launches, code: str, number: int, scope: dict[str, Buffers]) -> None:
    call = re.match(r"(?:call_)?(\w+)\((.*)\);", code)
    if declared := re.match(r"(?:RAII)?AtenTensorHandle (\w+?)(?:_handle)?[;(]", code):
        scope.setdefault(declared[1], (declared[1],))
    elif call and call[1] in launches.definitions:
        arguments = [_buffers(each, scope) for each in split_arguments(call[2])]
        launches.add_kernel(call[1], arguments, number)
    elif library := _LIBRARY_CALL.search(code):
        op, given = library[1] or library[2] or library[3], _buffers(code, scope)
        made = tuple(re.findall(r"&(\w+)_handle", code))
        if op.endswith(("_out", COPY)):
            made, given = given[:1], given[1:]
        op = op if op == COPY else op.replace("::", ".") if "::" in op else f"aten.{op}"
        launches.add_library_call(op.removesuffix("_out"), given, made, number)
    elif bound := re.match(r"auto (\w+) = ([^;]*)", code):
        if "inputs[" in bound[2]:
            launches.add_input(bound[1], number)
        bases = (bound[1],) if "inputs[" in bound[2] else _buffers(bound[2], scope)
        scope[bound[1]] = launches.derived(bound[1], bases, number)


def _buffers(code: str, scope: dict[str, Buffers]) -> Buffers:
    return tuple(buffer for word in re.findall(r"\w+", code) for buffer in scope.get(word, ()))
