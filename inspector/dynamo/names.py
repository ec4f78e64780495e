"""A name for each compiled callable. It names a lane, so different callables must not share it."""

import weakref
from collections import defaultdict
from types import FunctionType

import torch

from inspector.compat.torch import callables
from inspector.observe.functions import closure_of, instructions
from inspector.observe.values import describe


class Names:
    """Numbers the lambdas and the `nn.Sequential`s, which have no names of their own."""

    def __init__(self) -> None:
        self._given: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
        #: By the name that they share, what tells the callables apart.
        self._seen: dict[str, list[object]] = defaultdict(list)

    def of(self, callee: object) -> str:
        name, module = callables.display_name(callee), callables.module_behind(callee)
        thing = module if type(module) is torch.nn.Sequential else callee
        if thing is not module and not (name == "<lambda>" and type(thing) is FunctionType):
            return name
        if thing not in self._given:
            seen, contents = self._seen[name], self._contents(thing)
            seen += [contents] * (contents not in seen)
            number = seen.index(contents) + 1
            self._given[thing] = name if number == 1 else f"{name} #{number}"
        return self._given[thing]

    def is_shared(self, callee: object) -> bool:
        """Whether another callable of this name has been seen."""
        return len(self._seen.get(callables.display_name(callee), ())) > 1

    def _contents(self, thing: object) -> object:
        if isinstance(thing, torch.nn.Module):
            return [type(each).__name__ for each in thing.modules()], [
                each.shape for each in thing.parameters() if not torch.nn.parameter.is_lazy(each)
            ]
        assert isinstance(thing, FunctionType)
        return instructions(thing.__code__), list(map(describe, closure_of(thing).values()))
