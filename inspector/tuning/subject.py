"""What is tuned, under the names that the code for it uses."""

import inspect
import keyword
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from inspector.compat.torch import callables, private
from inspector.tracing.arguments import function_name
from inspector.tuning.goal import GENERATION

#: The code itself uses these.
_TAKEN = ("torch", "functools", "tuned", "block", "group", "state", "parameter")


@dataclass(frozen=True)
class Subject:
    #: The code for what `torch.compile` is given, and for where its result goes.
    given: str
    result: str
    #: The objects behind the names. `entry` is what the user calls once the code has run.
    scope: dict[str, Any]
    entry: str
    #: What `torch.compile` is given now. None for a thing that runs uncompiled.
    keywords: dict[str, Any] | None
    #: By their code, the modules and the optimizers that settings can act on.
    models: dict[str, torch.nn.Module] = field(default_factory=dict)
    optimizers: dict[str, torch.optim.Optimizer] = field(default_factory=dict)
    #: True for `module.compile()`.
    is_in_place: bool = False
    #: Takes off a compile that is stored in the module itself.
    uncompile: Callable[[], object] = lambda: None

    @property
    def is_module(self) -> bool:
        """Whether `torch.compile` makes a module of it."""
        return self.given in self.models and not self.is_in_place

    @property
    def is_generation(self) -> bool:
        return self.entry == "model.generate"

    @classmethod
    def of(cls, fn: Any, keywords: dict[str, Any] | None = None) -> "Subject":
        """`keywords` stand in for those of `fn`. One that has none counts as plainly compiled."""
        is_compiled = callables.is_compiled(fn)
        own = callables.keywords_of(fn) if is_compiled and keywords is None else keywords
        plain = private.uncompiled_module(fn)
        if isinstance(plain, torch.nn.Module):
            return _of_module(plain, own or {})
        plain = callables.original(fn) if is_compiled else fn
        owner = getattr(plain, "__self__", None)
        if isinstance(owner, torch.optim.Optimizer):
            step = f"optimizer.{plain.__name__}"
            scope = {"optimizer": owner}
            return cls(step, "step", scope, "step", own, optimizers=scope)
        if _is_generate(plain):
            return _of_generate(private.uncompiled_module(owner), keywords)
        name = function_name(plain)
        is_usable = name.isidentifier() and not keyword.iskeyword(name) and name not in _TAKEN
        name = name if is_usable and name != "model" else "function"
        is_method = inspect.ismethod(plain) and getattr(type(owner), name, 0) is plain.__func__
        if is_method and isinstance(owner, torch.nn.Module):
            scope = {"model": owner}
            return cls(f"model.{name}", name, scope, name, own or {}, models=scope)
        named = _named_by(plain)
        models = {k: v for k, v in named.items() if isinstance(v, torch.nn.Module)}
        optimizers = {k: v for k, v in named.items() if isinstance(v, torch.optim.Optimizer)}
        scope = {**models, **optimizers, name: plain}
        return cls(name, name, scope, name, own or {}, models, optimizers)

    def spelt(self, given: str, result: str, is_known: Callable[[str], bool]) -> "Subject":
        """In a program's own words. `is_known` says which other variables exist at that place."""
        owner = given.rpartition(".")[0] if "." in self.given else given
        root = self.given.partition(".")[0]

        def renamed(held: dict[str, Any]) -> dict[str, Any]:
            names = {name: owner if name == root else name * is_known(name) for name in held}
            return {new: held[old] for old, new in names.items() if new}

        models, optimizers = renamed(self.models), renamed(self.optimizers)
        return replace(self, given=given, result=result, models=models, optimizers=optimizers)

    def limited_to(self, names: set[str]) -> "Subject":
        """Without the other modules and optimizers, so that no setting acts on those."""
        models = {name: each for name, each in self.models.items() if name in names}
        optimizers = {name: each for name, each in self.optimizers.items() if name in names}
        return replace(self, models=models, optimizers=optimizers)


def _of_module(module: torch.nn.Module, keywords: dict[str, Any]) -> Subject:
    scope = {"model": module}
    plain = Subject("model", "model", scope, "model", keywords, models=scope)
    if callables.is_compiled(module.forward):
        return _with_forward(plain, module)
    if callables.is_compiled(module):
        undo = callables.UNCOMPILED
        return replace(plain, is_in_place=True, uncompile=lambda: vars(module).update(undo))
    return plain


def _with_forward(subject: Subject, module: Any) -> Subject:
    def uncompile() -> None:
        if callables.is_compiled(module.forward):
            module.forward = callables.original(module.forward)

    return replace(subject, given="model.forward", result="model.forward", uncompile=uncompile)


def _is_generate(fn: Any) -> bool:
    generation = sys.modules.get(GENERATION)
    is_method = generation and isinstance(getattr(fn, "__self__", None), generation.GenerationMixin)
    return bool(is_method and fn.__name__ == "generate")


def _of_generate(model: Any, keywords: dict[str, Any] | None) -> Subject:
    """Its loop cannot be compiled, so the settings are for `forward`."""
    if keywords is None and callables.is_compiled(model.forward):
        keywords = callables.keywords_of(model.forward)
    return _with_forward(Subject("", "", {"model": model}, "model.generate", keywords), model)


def _named_by(fn: Any) -> dict[str, Any]:
    """The variables from outside that a function uses."""
    with suppress(TypeError, ValueError):
        found = inspect.getclosurevars(inspect.unwrap(fn))
        named = {**found.globals, **found.nonlocals}
        return {name: value for name, value in named.items() if name not in _TAKEN}
    return {}
