"""The code that dynamo runs in place of a function with a graph break, as Python.

Most of its instructions shuffle lists of live values, which are worked out here and so vanish.
"""

import dis
import re
from copy import deepcopy
from dataclasses import dataclass, field
from textwrap import indent
from types import CodeType
from typing import Any

from inspector.model import Detail, Stage
from inspector.observe.values import describe
from inspector.torch_trace.parsers.names import user_name

_NOTE = (
    "What runs in place of the function, read from dynamo's bytecode. `graph` is the compiled "
    "graph, and each `resume` is the rest of the function, which is compiled on its own."
)
_RAW = "What runs in place of the function. This bytecode could not be read as Python."
_MOST_STEPS = 20_000
_WIDTH = 70
_IGNORED = (
    *("RESUME", "NOP", "PRECALL", "EXTENDED_ARG", "COPY_FREE_VARS", "MAKE_CELL", "TO_BOOL"),
    *("DELETE_FAST", "NOT_TAKEN"),
)
_RENAMED = [
    (r"^__compiled_fn_\w+$", "graph"),
    (r"^__resume_at_\d+_(\d+)$", r"resume_\1"),
    (r"^_*(make_)?(torch_dynamo_)?resume_\D\w*$", "resume"),
    (r"^__builtins_dict_\w+$|^__import_builtins$", "builtins"),
    (r"^graph_out_0$", "outputs"),
    (r"^___stack(\d+)$", r"pending_\1"),
    (r"^__import_", ""),
    (r"_dot_", "."),
]
_SETATTR = ("object.__setattr__", "setattr", "torch._dynamo.utils.object_setattr_ignore_descriptor")


def add_stage(code: CodeType, detail: Detail) -> None:
    try:
        text, note = "\n".join(_function(code)), _NOTE
    except (NotImplementedError, LookupError, TypeError, AttributeError):
        rows = dis.get_instructions(code)
        text, note = "\n".join(f"{r.offset:4} {r.opname} {_operand(r)}" for r in rows), _RAW
    detail.stages["bytecode"] = Stage("bytecode", text, [], note=note)


def _operand(instruction: dis.Instruction) -> str:
    return describe(instruction.argval) if "CONST" in instruction.opname else instruction.argrepr


def _function(code: CodeType) -> list[str]:
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    parameters = (_name(each) for each in names if not each.startswith("__nested_"))
    heading = f"def {_name(code.co_name).replace('<lambda>', 'function')}({', '.join(parameters)}):"
    return [heading, *_indented(_Reader(code).run(0, _State()))]


def _indented(lines: list[str]) -> list[str]:
    return [indent(line, "    ") for line in lines]


def _name(name: str) -> str:
    for pattern, plain in _RENAMED:
        name = re.sub(pattern, plain, name)
    return name


@dataclass(frozen=True)
class _Constant:
    value: Any

    def __deepcopy__(self, _: object) -> "_Constant":
        return self


# A value is the text of an expression, a constant, or a list, tuple, slice or dict of values.
# None is the marker that Python puts beside a callable.
Value = Any
_NONE = _Constant(None)


def _text(value: Value) -> str:
    match value:
        case _Constant(CodeType() as code):
            return _name(code.co_name)
        case _Constant(slice(start=start, stop=stop, step=None)):
            return _text(slice(_Constant(start), _Constant(stop)))
        case _Constant(constant):
            return describe(constant)
        case list():
            return f"[{', '.join(map(_text, value))}]"
        case tuple():
            return f"({', '.join(map(_text, value))}{',' * (len(value) == 1)})"
        case dict():
            return f"{{{', '.join(f'{_text(k)}: {_text(v)}' for k, v in value.items())}}}"
        case slice(start=start, stop=stop):
            return ":".join("" if each == _NONE else _text(each) for each in (start, stop))
    return str(value)


def _index(value: Value) -> Any:
    """The number or the slice that a value is, if it is known."""
    if isinstance(value, slice) and all(type(e) is _Constant for e in (value.start, value.stop)):
        return slice(value.start.value, value.stop.value)
    return value.value if type(value) is _Constant and type(value.value) in (int, slice) else None


def _items(value: Value) -> list[Value]:
    if type(value) is _Constant and type(value.value) is tuple:
        return list(map(_Constant, value.value))
    return list(value) if isinstance(value, list | tuple) else [f"*{_text(value)}"]


@dataclass
class _State:
    stack: list[Value] = field(default_factory=list)
    #: Dynamo's temporary variables, which are replaced by their values.
    temporaries: dict[str, Value] = field(default_factory=dict)
    keywords: tuple[str, ...] = ()
    results: int = 0

    def pop(self, count: int) -> list[Value]:
        return [self.stack.pop() for _ in range(count)][::-1]


class _Reader:
    def __init__(self, code: CodeType) -> None:
        # Python 3.11 leaves the names of keywords as their index among the constants.
        self._instructions = instructions = [
            each._replace(argval=code.co_consts[each.arg or 0])
            if each.opname == "KW_NAMES"
            else each
            for each in dis.get_instructions(code)
        ]
        self._positions = {each.offset: index for index, each in enumerate(instructions)}
        self._steps = 0

    def run(self, position: int, state: _State) -> list[str]:
        """The statements from here to each return. Only the paths without an error are read."""
        lines: list[str] = []
        while (steps := self._steps + 1) < _MOST_STEPS:
            each, position, self._steps = self._instructions[position], position + 1, steps
            if each.opname.startswith("RETURN_"):
                result = _Constant(each.argval) if "CONST" in each.opname else state.stack.pop()
                return _tidied([*lines, f"return {_text(result)}"])
            if each.opname == "JUMP_FORWARD":
                position = self._positions[each.argval]
            elif each.opname.startswith("POP_JUMP_") and "BACKWARD" not in each.opname:
                value, target = state.stack.pop(), self._positions[each.argval]
                test = each.opname.partition("_IF_")[2]
                if type(value) is _Constant:
                    is_none = value.value is None
                    known = {"NONE": is_none, "NOT_NONE": not is_none, "TRUE": bool(value.value)}
                    position = target if known.get(test, not value.value) else position
                    continue
                forms = {"FALSE": "{}", "TRUE": "not {}", "NONE": "{} is not None"}
                lines.append(f"if {forms.get(test, '{} is None').format(_text(value))}:")
                lines += _indented(self.run(position, deepcopy(state)))
                position = target
            elif each.opname not in _IGNORED:
                lines += _step(each, state)
        raise NotImplementedError("too many branches")


def _tidied(lines: list[str]) -> list[str]:
    """A result that the next line only passes on, or that nothing reads, needs no name."""
    tidy: list[str] = []
    for line in reversed(lines):
        name, _, call = line.partition(" = ")
        if not re.fullmatch(r"result_\d+", name):
            tidy.append(line)
            continue
        readers = [each for each in tidy if re.search(rf"\b{name}\b", each)]
        if readers == tidy[-1:] and tidy[-1].endswith((f"return {name}", f" = {name}")):
            tidy[-1] = tidy[-1].removesuffix(name) + call
        else:
            tidy.append(line if readers else call)
    return tidy[::-1]


def _step(instruction: dis.Instruction, state: _State) -> list[str]:
    """Applies one instruction to the stack, and gives the statements that it makes."""
    op, argument, stack = instruction.opname, instruction.argval, state.stack
    if op.startswith(("LOAD_", "IMPORT_")) or op == "PUSH_NULL":
        _load(instruction, state)
    elif op.startswith(("STORE_", "DELETE_")):
        return _store(op, argument, state)
    elif op in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
        return _call(op, instruction.arg, state)
    elif op == "COPY":
        stack.append(stack[-argument])
    elif op == "SWAP":
        stack[-1], stack[-argument] = stack[-argument], stack[-1]
    elif op == "POP_TOP":
        stack.pop()
    elif op == "KW_NAMES":
        state.keywords = argument
    elif op == "BEFORE_WITH":
        manager = _text(stack.pop())
        stack += [f"{manager}.__exit__", manager]
        return [f"{manager}.__enter__()"]
    elif op == "UNPACK_SEQUENCE":
        whole = stack.pop()
        stack += (_subscript(whole, _Constant(n)) for n in reversed(range(argument)))
    elif op in ("LIST_APPEND", "LIST_EXTEND"):
        added = stack.pop()
        stack[-argument].extend(_items(added) if op == "LIST_EXTEND" else [added])
    elif op == "DICT_MERGE":
        added = stack.pop()
        stack[-argument].update(added if isinstance(added, dict) else {"**": added})
    else:
        stack.append(_computed(instruction, state))
    return []


def _load(instruction: dis.Instruction, state: _State) -> None:
    op, argument, stack = instruction.opname, instruction.argval, state.stack
    if op in ("LOAD_CONST", "LOAD_SMALL_INT"):
        stack.append(_Constant(argument))
    elif op in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
        owner = _text(stack[-1] if op == "IMPORT_FROM" else stack.pop())
        # Dynamo's code marks itself for torch's profiler, which is no part of the program.
        is_marker = argument == "_is_profiler_enabled"
        attribute = f"{owner}.{argument}".removeprefix("builtins.")
        stack.append(_Constant(False) if is_marker else attribute)
    elif op == "LOAD_SPECIAL":
        stack += [f"{_text(stack.pop())}.{instruction.argrepr}", None]
    elif op == "IMPORT_NAME":
        stack[-2:] = [argument]
    elif op.startswith(("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLOSURE")):
        names = argument if isinstance(argument, tuple) else [argument]
        stack += (state.temporaries.get(name, _name(name)) for name in names)
    elif op != "PUSH_NULL":
        raise NotImplementedError(op)
    if op in ("PUSH_NULL", "LOAD_METHOD") or ("NULL" in instruction.argrepr and "CONST" not in op):
        is_below = instruction.argrepr.startswith("NULL") or op == "LOAD_METHOD"
        stack.insert(len(stack) - is_below, None)


def _store(op: str, name: Any, state: _State) -> list[str]:
    if op.endswith(("_SUBSCR", "_SLICE")):
        key = slice(*state.pop(2)) if op.endswith("_SLICE") else state.stack.pop()
        owner, index = state.stack.pop(), _index(key)
        is_known = isinstance(owner, list) and index is not None
        if op == "DELETE_SUBSCR" and is_known:
            del owner[index]
            return []
        if op == "DELETE_SUBSCR":
            return [f"del {_text(owner)}[{_text(key)}]"]
        value = state.stack.pop()
        if is_known:
            owner[index] = _items(value) if isinstance(index, slice) else value
            return []
        return [f"{_text(owner)}[{_text(key)}] = {_text(value)}"]
    if op == "STORE_ATTR":
        value, owner = state.pop(2)
        return [f"{_text(owner)}.{name} = {_text(value)}"]
    if op not in ("STORE_FAST", "STORE_GLOBAL", "STORE_DEREF"):
        raise NotImplementedError(op)
    value = state.stack.pop()
    if re.fullmatch(r"tmp_\d+", name):
        state.temporaries[name] = value
        return []
    return [f"{_name(name)} = {_text(value)}"]


def _call(op: str, count: int | None, state: _State) -> list[str]:
    if op == "CALL_FUNCTION_EX":
        # From Python 3.14 on it has no flag, and the marker stands in for absent keywords.
        named = (state.stack.pop() if count is None or count & 1 else None) or {}
        named = named if isinstance(named, dict) else {"**": named}
        arguments = _items(state.stack.pop())
        for key, value in named.items():
            arguments.append(f"{key.value}={_text(value)}" if key != "**" else f"**{_text(value)}")
    else:
        keywords = state.stack.pop().value if op == "CALL_KW" else state.keywords
        arguments, state.keywords = state.pop(count or 0), ()
        for back, keyword in enumerate(reversed(keywords), 1):
            arguments[-back] = f"{keyword}={_text(arguments[-back])}"
    function, *own = (each for each in state.pop(2) if each is not None)
    function, arguments = _text(function), [*own, *arguments]
    if "record_pregraph_bytecode" in function:
        state.stack.append(_NONE)
        return []
    if function in _SETATTR and type(arguments[1]) is _Constant:
        state.stack.append(_NONE)
        return [f"{_text(arguments[0])}.{arguments[1].value} = {_text(arguments[2])}"]
    if function.startswith("resume") and arguments[:2] == [[], []]:
        # These hold the frames around a break in an inner function, when there are any.
        del arguments[:2]
    state.results += 1
    state.stack.append(result := f"result_{state.results}")
    given = ", ".join(user_name(_text(each)) for each in arguments)
    if len(given) > _WIDTH:
        given = "".join(f"\n    {user_name(_text(each))}," for each in arguments) + "\n"
    return [f"{result} = {function}({given})"]


def _subscript(owner: Value, key: Value) -> Value:
    index = _index(key)
    is_known = isinstance(owner, list | tuple) and not any(_text(e)[:1] == "*" for e in owner)
    if is_known and index is not None:
        return owner[index]
    if owner == "builtins" and type(key) is _Constant:
        return key.value
    return f"{_text(owner)}[{_text(key)}]"


def _computed(instruction: dis.Instruction, state: _State) -> Value:
    count = instruction.arg or 0
    match instruction.opname:
        case "BUILD_LIST":
            return state.pop(count)
        case "BUILD_TUPLE":
            return tuple(state.pop(count))
        case "BUILD_SLICE" if count == 2:
            return slice(*state.pop(2))
        case "BUILD_MAP":
            flat = state.pop(2 * count)
            return dict(zip(flat[::2], flat[1::2], strict=True))
        case "BINARY_SUBSCR":
            return _subscript(*state.pop(2))
        case "BINARY_OP" if instruction.argrepr == "[]":
            return _subscript(*state.pop(2))
        case "BINARY_SLICE":
            owner, *bounds = state.pop(3)
            return _subscript(owner, slice(*bounds))
        case "BINARY_OP" | "COMPARE_OP":
            left, right = state.pop(2)
            if isinstance(left, list | tuple) and type(left) is type(right):
                return type(left)([*left, *right])
            operator = re.sub(r"bool\((.*)\)", r"\1", instruction.argrepr)
            return f"({_text(left)} {operator} {_text(right)})"
        case "IS_OP":
            left, right = state.pop(2)
            if type(left) is type(right) is _Constant:
                return _Constant((left.value is right.value) != bool(count))
            return f"({_text(left)} is {'not ' * count}{_text(right)})"
        case "LIST_TO_TUPLE" | "CALL_INTRINSIC_1" if isinstance(state.stack[-1], list):
            return tuple(state.stack.pop())
        case "MAKE_FUNCTION":
            return _text(state.pop(1 + count.bit_count())[-1])
        case "SET_FUNCTION_ATTRIBUTE":
            return state.pop(2)[1]
    raise NotImplementedError(instruction.opname)
