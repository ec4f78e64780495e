"""Marks each node, while `make_fx` creates it, with what its graph would otherwise forget."""

import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from types import FrameType
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.compat.torch.private import pytree
from inspector.observe.sources import frames, is_users

_KEY = "inspector"


@dataclass(frozen=True, slots=True)
class Mark:
    #: The file, line and function that made the node.
    frame: tuple[str, int, str] | None = None
    module: str = ""
    #: Whether autograd was recording.
    grad: bool = True
    #: After a transform, the nodes of the earlier graph that this one came from.
    origins: tuple[str, ...] = ()


def mark_of(node: Any) -> Mark:
    mark: Mark = node.meta.get(_KEY, Mark())
    return mark


def set_mark(node: Any, mark: Mark) -> None:
    node.meta[_KEY] = mark
    if mark.frame is not None:
        file, line, function = mark.frame
        code = linecache.getline(file, line).strip()
        node.meta["stack_trace"] = f'  File "{file}", line {line}, in {function}\n    {code}\n'


class Annotator:
    """Create it inside the traced function. Frames outside its creator are not looked at."""

    def __init__(self, path_of: Callable[[Any], str | None] = lambda _: None) -> None:
        self.grad = torch.is_grad_enabled()
        self._tracer = private.proxy_mode().tracer
        self._entry: FrameType | None = sys._getframe(1)
        self._path_of = path_of
        self._fixed: Mark | None = None
        self._forward: dict[int, Mark] = {}
        self._create = self._tracer.create_node
        self._tracer.create_node = self._create_marked

    def close(self) -> None:
        del self._tracer.create_node
        self._entry = None

    def frames(self) -> Iterator[FrameType]:
        """The frames of the traced call, innermost first."""
        return takewhile(lambda frame: frame is not self._entry, frames(sys._getframe(1)))

    @contextmanager
    def marking(self, mark: Mark) -> Iterator[None]:
        before, self._fixed = self._fixed, mark
        try:
            yield
        finally:
            self._fixed = before

    def last_node(self) -> Any:
        return next(iter(reversed(self._tracer.graph.nodes)), None)

    def add_input(self, make: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, Any]:
        """Makes a fake tensor off the record, and a placeholder that stands for it."""
        with private.untraced():
            fake = make()
            proxy = self._tracer.create_proxy("placeholder", f"captured{id(fake)}", (), {})
            private.track_tensors(fake, proxy, constant=None, tracer=self._tracer)
        return fake, proxy.node

    def add_opaque(self, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """Records one call of `function` in the place of the operations that `run` does."""
        with private.untraced():
            result = run()

        def proxy_of(value: Any) -> Any:
            slot = private.proxy_slot(value, self._tracer, None)
            return value if slot is None else slot.proxy

        proxies = pytree.tree_map_only(torch.Tensor, proxy_of, (args, kwargs))
        call = self._tracer.create_proxy("call_function", function, *proxies)
        with private.untraced():
            return private.track_tensors(result, call, constant=None, tracer=self._tracer)

    def _create_marked(self, *args: Any, **kwargs: Any) -> Any:
        node = self._create(*args, **kwargs)
        if node.op == "call_function":
            set_mark(node, self._fixed or self._current())
        return node

    def _current(self) -> Mark:
        number = private.backward_sequence_number()
        if number is not None and number in self._forward:
            # A gradient's operations belong to the line that they differentiate.
            return replace(self._forward[number], grad=self.grad)
        own = library = module = None
        for frame in self.frames():
            code = frame.f_code
            place = code.co_filename, frame.f_lineno, code.co_name
            if own is None and is_users(code.co_filename):
                own = place
            if code.co_name == "forward" and module is None:
                module = self._path_of(frame.f_locals.get("self"))
                library = library or place
        mark = Mark(own or library, (module or "").removeprefix("self").lstrip("."), self.grad)
        self._forward.setdefault(private.next_sequence_number() - 1, mark)
        return mark
