"""A call's nested arguments as a flat list of leaves, each named as the user would write it."""

import inspect
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.compat.torch.private import pytree
from inspector.errors import InspectorError
from inspector.observe.values import describe

_Build = Callable[[Iterator[Any]], Any]
_FUNCTIONAL_CALL = inspect.unwrap(torch.func.functional_call).__code__
_SCALARS = (torch.Tensor, torch.Size, int, float, str, type(None))
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def function_name(fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def require_callable(fn: Any, user: str) -> None:
    if not callable(fn):
        raise InspectorError(f"{user} takes a function or a module, but got {describe(fn)}.")


def keywords(kwargs: Any) -> dict[str, Any]:
    """Checks the option `kwargs=`."""
    if kwargs is None:
        return {}
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise InspectorError(f"kwargs must map names to values, but is {describe(kwargs)}.")
    return dict(kwargs)


class Signature:
    """The names of a callable's parameters, as far as they can be told."""

    def __init__(self, fn: Any) -> None:
        parameters: list[inspect.Parameter] = []
        self.rest: str | None = "args"
        #: Raises a `TypeError` for arguments that the callable is known not to take.
        self.check: Callable[..., object] = lambda *args, **kwargs: None
        with suppress(TypeError, ValueError):
            signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
            self.check, parameters = signature.bind, list(signature.parameters.values())
            self.rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), None)
        self.positional = [each.name for each in parameters if each.kind in _POSITIONAL]
        self._declared = {each.name for each in parameters}
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def declares(self, name: str) -> bool:
        return name in self._declared

    def name(self, position: int) -> str:
        extra = position - len(self.positional)
        return self.positional[position] if extra < 0 else f"{self.rest or 'args'}[{extra}]"


@dataclass(frozen=True, slots=True)
class Nesting:
    """One container, without its contents."""

    kind: type
    labels: tuple[str, ...]
    #: Whatever else its class needs to rebuild it.
    context: Any = None

    def __hash__(self) -> int:
        return hash((self.kind, self.labels))


class Arguments:
    """The leaves of a call. The arguments named in `whole` are leaves whatever they hold."""

    def __init__(
        self,
        signature: Signature,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        whole: Collection[str] = (),
    ) -> None:
        self.leaves: dict[str, Any] = {}
        self.containers: dict[str, Nesting] = {}
        self._positions = [signature.name(position) for position in range(len(args))]
        self.keywords = list(kwargs)
        if repeated := [name for name in kwargs if name in self._positions]:
            raise TypeError(f"got multiple values for argument {repeated[0]!r}")
        # Passing by position or by keyword must give the same leaves. The order of keywords that
        # land in `**kwargs` is the function's to see, so it is kept.
        known = [name for name in signature.positional if name in kwargs]
        given = {**dict(zip(self._positions, args, strict=True)), **dict.fromkeys(known), **kwargs}
        self._builders = {
            name: self._leaf(name, value) if name in whole else self._walk(name, value)
            for name, value in given.items()
        }

    @property
    def given(self) -> Collection[str]:
        """The names of the parameters that were passed."""
        return self._builders.keys()

    def rebuild(self, replace: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments in fresh containers, with `replace` applied to each leaf."""
        leaves = map(replace, self.leaves.values())
        built = {name: build(leaves) for name, build in self._builders.items()}
        return [built[name] for name in self._positions], {k: built[k] for k in self.keywords}

    def _leaf(self, name: str, value: Any) -> _Build:
        while name in self.leaves:  # Two keys of a dict can print alike.
            name += "'"
        self.leaves[name] = value
        return next

    def _walk(self, name: str, value: Any) -> _Build:
        opened = None if isinstance(value, _SCALARS) else _open(value)
        if opened is None:
            return self._leaf(name, value)
        nesting, children, assemble = opened
        self.containers[name] = nesting
        builders = [
            self._walk(name + label, child)
            for label, child in zip(nesting.labels, children, strict=True)
        ]
        return lambda leaves: assemble([build(leaves) for build in builders])


def _open(value: Any) -> tuple[Nesting, Iterable[Any], Callable[[list[Any]], Any]] | None:
    kind = type(value)
    if kind in (list, tuple):
        return Nesting(kind, tuple(f"[{index}]" for index in range(len(value)))), value, kind
    if kind is slice:
        parts = value.start, value.stop, value.step
        return Nesting(kind, (".start", ".stop", ".step")), parts, lambda parts: slice(*parts)
    children, spec = pytree.tree_flatten(value, is_leaf=lambda each: each is not value)
    if spec.is_leaf():
        return None
    if isinstance(value, dict) and len(value) == len(children):
        labels = [f"[{describe(key)}]" for key in value]
    elif len(getattr(value, "_fields", ())) == len(children):
        labels = [f".{field}" for field in getattr(value, "_fields", ())]
    else:
        labels = [f"[{index}]" for index in range(len(children))]
    return Nesting(kind, tuple(labels), spec.context), children, spec.unflatten


def modules_of(fn: Any, arguments: Arguments) -> dict[str, torch.nn.Module]:
    """The modules that a call is handed: the callable, a method's owner, and arguments."""
    owner = getattr(fn, "__self__", fn)
    named = {"self": owner, **arguments.leaves}
    return {name: each for name, each in named.items() if isinstance(each, torch.nn.Module)}


def submodules(modules: Mapping[str, torch.nn.Module]) -> Iterator[tuple[str, torch.nn.Module]]:
    for name, module in modules.items():
        yield from module.named_modules(prefix=name)


def own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters, buffers and plain tensor attributes of one module."""
    parameters, buffers, _ = private.registries(module)
    for table in (parameters, buffers, vars(module)):
        for name, value in table.items():
            if isinstance(value, torch.Tensor):
                yield name, value


def require_initialized(module: torch.nn.Module) -> None:
    if any(torch.nn.parameter.is_lazy(tensor) for _, tensor in own_tensors(module)):
        raise InspectorError(
            f"{type(module).__name__} has parameters that are not initialized yet. "
            "Call the module once first."
        )


class ModuleState:
    """Remembers what the attributes of modules are bound to, and binds them to that again."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[str, Any, list[tuple[Any, Any]]]] = {}

    def watch(self, name: str, root: torch.nn.Module) -> None:
        # Inside `functional_call` a module holds borrowed tensors, and gets its own back anyway.
        lent = any(frame.f_code is _FUNCTIONAL_CALL for frame, _ in traceback.walk_stack(None))
        for path, module in root.named_modules(prefix=name):
            if lent:
                self._saved.setdefault(id(module), (path, module, []))
            elif id(module) not in self._saved:
                tables = [vars(module), *(v for v in vars(module).values() if _is_table(v))]
                self._saved[id(module)] = path, module, [(each, each.copy()) for each in tables]

    def path(self, module: Any) -> str | None:
        return self._saved[id(module)][0] if id(module) in self._saved else None

    def buffers(self) -> list[str]:
        held = (
            (path, module.named_buffers(recurse=False, remove_duplicate=False))
            for path, module, _ in self._saved.values()
        )
        return [f"{path}.{name}" for path, buffers in held for name, _ in buffers]

    def rebound(self) -> dict[str, Any]:
        """The parameters and buffers that are no longer the tensors they were."""
        return {
            f"{path}.{name}": table[name]
            for path, module, tables in self._saved.values()
            for table, before in tables
            if any(table is each for each in private.registries(module)[:2])
            for name in table
            if table[name] is not before.get(name)
        }

    def restore(self) -> None:
        for _, _, tables in self._saved.values():
            for table, before in tables:
                if isinstance(table, list):
                    table[:] = before
                else:
                    # Key by key, so that another thread never finds the module empty.
                    table.update(before)
                    for added in table.keys() - before.keys():
                        del table[added]


def _is_table(value: Any) -> bool:
    return type(value) in (list, dict) or type(value).__name__ == "OrderedDict"
