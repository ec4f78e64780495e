"""Each call that dynamo traces, as plain facts about the callee."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from types import CodeType
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private

FEATURE = "Detecting what a graph freezes"
_call = Private("torch._dynamo.symbolic_convert", "InstructionTranslatorBase.call_function")


@dataclass
class TracedCall:
    """A call that dynamo has traced with no break. It is valid only while the sink runs."""

    #: The Python object that is called, or None if dynamo holds none.
    callee: Any
    #: The code that makes the call.
    caller: CodeType
    _translator: Any
    _variable: Any
    _arguments: list[Any]
    _random_calls: int

    @property
    def attempt(self) -> int:
        return int(private.trace_id().attempt)

    @property
    def stack(self) -> list[tuple[str, int]]:
        return [(each.filename, each.lineno) for each in private.traced_stack()]

    @property
    def constants(self) -> list[object]:
        """Its positional arguments, with None for each that is no constant."""
        return [vars(each.unwrap()).get("value") for each in self._arguments]

    @property
    def is_opaque(self) -> bool:
        """Whether the callee became one node, so that dynamo did not look into it."""
        return type(self._variable).__name__ == "TorchInGraphFunctionVariable"

    @property
    def is_assumed_constant(self) -> bool:
        return bool(vars(self._variable).get("is_constant"))

    @property
    def is_ignored_profiler(self) -> bool:
        is_profiler = type(self._translator.stack[-1]).__name__.startswith("Profiler")
        return is_profiler and not getattr(
            torch._dynamo.config, "capture_profiler_record_function", False
        )

    @property
    def frozen_draw(self) -> str:
        """The method, if this draws from a `random.Random` whose state the graph has copied."""
        held = vars(self._variable)
        if type(self._variable).__name__ == "RandomClassVariable":
            return "" if any(each is not None for each in self.constants) else "Random"
        generator, method = held.get("obj"), held.get("name") or held.get("method_name") or ""
        if generator is None or type(generator.unwrap()).__name__ != "RandomVariable":
            return ""
        if generator.source is None or method in ("seed", "getstate", "setstate"):
            return ""
        added = self._translator.output.random_calls[self._random_calls :]
        is_live = added and getattr(added[0][0], "__name__", "") != "call_random_meth"
        return "" if is_live or not hasattr(random.Random, method) else str(method)


def install(patches: Patches, sink: Callable[[TracedCall], None]) -> None:
    def watch(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def call_function(translator: Any, variable: Any, args: Any, kwargs: Any) -> Any:
            draws = len(getattr(translator.output, "random_calls", ()))
            result = original(translator, variable, args, kwargs)
            if hub.listening():
                with hub.contained(FEATURE):
                    variable = variable.unwrap()
                    held = vars(variable)
                    found = (held[n] for n in ("wrapper_obj", "fn", "value") if n in held)
                    code = translator.f_code
                    sink(TracedCall(next(found, None), code, translator, variable, args, draws))
            return result

        return call_function

    patches.replace(_call, watch)
