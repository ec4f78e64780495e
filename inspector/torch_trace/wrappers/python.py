"""Follows the buffers through a Python wrapper, and into the functions that it calls."""

import ast
from collections.abc import Sequence
from itertools import zip_longest

from inspector.torch_trace.wrappers.definitions import definitions
from inspector.torch_trace.wrappers.launches import COPY, Buffers, Launches, Wrapper

_LIBRARIES = ("extern_kernels.", "torch.ops.", "aten.", "inductor_ops.", "_quantized.")
_ALLOCATORS = ("empty_strided", "alloc_from_pool")

#: What a variable holds: a tensor, or a list or a tuple of values.
Value = Buffers | list["Value"]
Scope = dict[str, Value]


def read(name: str, text: str) -> Wrapper:
    launches, module = Launches(name, text), ast.parse(text)
    launches.definitions = definitions(module, launches.lines)
    _Reader(launches, module).read()
    return launches.wrapper


class _Reader:
    def __init__(self, launches: Launches, module: ast.Module) -> None:
        self._launches = launches
        methods = (each for s in module.body if isinstance(s, ast.ClassDef) for each in s.body)
        self._functions = {
            each.name: each
            for each in (*module.body, *methods)
            if isinstance(each, ast.FunctionDef) and not each.decorator_list
        }
        #: What each function gave. One that is called again has its launches listed only once.
        self._results: dict[str, Value] = {}

    def read(self) -> None:
        if (entry := self._functions.pop("call", None)) is None:
            return
        scope: Scope = {}
        for statement in entry.body:
            match statement:
                case ast.Assign([ast.Tuple(targets)], ast.Name("args")):
                    for name in map(ast.unparse, targets):
                        self._launches.add_input(name, statement.lineno)
                        scope[name] = (name,)
                case ast.Return(value) if value:
                    given = self._value(value, scope)
                    results = list(map(_buffers, given if isinstance(given, list) else [given]))
                    last = statement.end_lineno or statement.lineno
                    self._launches.add_output(results, (statement.lineno, last))
                case _:
                    self._run([statement], scope)

    def _run(self, statements: Sequence[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([target], value):
                    self._assign(target, self._value(value, scope, ast.unparse(target)), scope)
                case ast.Return(value) if value:
                    scope["return"] = self._value(value, scope)
                case ast.Expr(value):
                    self._value(value, scope)
                case ast.If(test, body, other) | ast.While(test, body, other):
                    self._branch(_buffers(self._value(test, scope)), body, other, scope)
                case ast.With(body=body) | ast.For(body=body) | ast.Try(body=body):
                    self._run(body, scope)

    def _branch(
        self, test: Buffers, body: list[ast.stmt], other: list[ast.stmt], scope: Scope
    ) -> None:
        around, taken = self._launches.conditions, dict(scope)
        self._launches.conditions += test
        self._run(body, taken)
        self._run(other, scope)
        self._launches.conditions = around
        scope.update({name: _either(each, scope.get(name, ())) for name, each in taken.items()})

    def _assign(self, target: ast.expr, value: Value, scope: Scope) -> None:
        match target:
            case ast.Name(name) if isinstance(value, tuple):
                scope[name] = self._launches.derived(name, value, target.lineno)
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                for index, each in enumerate(targets):
                    self._assign(each, _item(value, index), scope)
            case ast.Subscript(ast.Name(name), ast.Constant(int(index))) if index < 10_000:
                held = scope.get(name)
                items = held if isinstance(held, list) else []
                padded: list[Value] = [*items, *[()] * (index - len(items))]
                scope[name] = [*padded[:index], value, *padded[index + 1 :]]

    def _value(self, expression: ast.AST, scope: Scope, target: str = "") -> Value:
        """`target` names the buffer that a call makes."""
        match expression:
            case ast.Name(name):
                return scope.get(name, ())
            case ast.Tuple(items) | ast.List(items):
                return [self._value(each, scope) for each in items]
            case ast.Subscript(container, ast.Constant(int(index))):
                return _item(self._value(container, scope), index)
            case ast.Call():
                return self._call(expression, scope, target)
        return _buffers([self._value(each, scope) for each in ast.iter_child_nodes(expression)])

    def _call(self, call: ast.Call, scope: Scope, target: str) -> Value:
        callee, launches, line = ast.unparse(call.func), self._launches, call.lineno
        if callee.rpartition(".")[2].lstrip("_").startswith(_ALLOCATORS):
            return (target,)
        arguments = [self._value(each, scope) for each in call.args]
        named = {each.arg: _buffers(self._value(each.value, scope)) for each in call.keywords}
        function = callee.replace("self.partitions[", "partition_").removesuffix("]")
        if (owner := callee.partition(".")[0]) in launches.definitions:
            launches.add_kernel(owner, list(map(_buffers, arguments)), line)
            return ()
        if function in self._functions:
            return self._inlined(self._functions[function], arguments)
        if callee.startswith(_LIBRARIES):
            writes = named.pop("out", ()) + (target,) * bool(target)
            reads = tuple(b for each in (*arguments, *named.values()) for b in _buffers(each))
            launches.add_library_call(callee.removeprefix("torch.ops."), reads, writes, line)
            return (target,)
        holder = _buffers(self._value(call.func, scope))
        if holder and callee.endswith(f".{COPY}"):
            launches.add_library_call(COPY, _buffers(arguments), holder, line)
        return holder or _buffers(arguments[:1])

    def _inlined(self, function: ast.FunctionDef, arguments: list[Value]) -> Value:
        if function.name not in self._results:
            self._results[function.name] = ()
            scope = dict(zip((each.arg for each in function.args.args), arguments, strict=False))
            around, self._launches.within = self._launches.within, function.name
            self._run(function.body, scope)
            self._launches.within, self._results[function.name] = around, scope.get("return", ())
        return self._results[function.name]


def _buffers(value: Value) -> Buffers:
    if isinstance(value, tuple):
        return value
    return tuple(dict.fromkeys(buffer for each in value for buffer in _buffers(each)))


def _item(value: Value, index: int) -> Value:
    """A part of a library call's result stands for the whole."""
    return value[index] if isinstance(value, list) and index < len(value) else _buffers(value)


def _either(one: Value, other: Value) -> Value:
    if one is other:
        return one
    if isinstance(one, list) and isinstance(other, list):
        return [_either(*pair) for pair in zip_longest(one, other, fillvalue=())]
    return _buffers([one, other]) if _buffers(other) else one
