"""Marks each node, while `make_fx` creates it, with what its graph would otherwise forget."""

import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from inspector.observe.sources import in_package
from inspector.observe.upstream import Private

_PROXY = "torch.fx.experimental.proxy_tensor"
_PROXY_MODE = Private(_PROXY, "get_proxy_mode")
_PROXY_OF = Private(_PROXY, "get_proxy_slot")
_TRACK = Private(_PROXY, "track_tensor_tree")
_UNTRACED = Private(_PROXY, "disable_proxy_modes_tracing")
_BACKWARD_NODE = Private("torch._C", "_current_autograd_node")
_SEQUENCE_NUMBER = Private("torch.autograd", "_get_sequence_nr")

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


def is_users(file: str) -> bool:
    return (
        not in_package(file, "torch", "inspector") and file != contextmanager.__code__.co_filename
    )


class Annotator:
    """Create it inside the traced function. Frames outside its creator are not looked at."""

    def __init__(self, path_of: Callable[[Any], str | None] = lambda _: None) -> None:
        self.grad = torch.is_grad_enabled()
        self._tracer = _PROXY_MODE().tracer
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
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._entry:
            yield frame
            frame = frame.f_back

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
        with _UNTRACED():
            fake = make()
            proxy = self._tracer.create_proxy("placeholder", f"captured{id(fake)}", (), {})
            _TRACK(fake, proxy, constant=None, tracer=self._tracer)
        return fake, proxy.node

    def add_opaque(self, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """Records one call of `function` in the place of the operations that `run` does."""
        with _UNTRACED():
            result = run()

        def proxy_of(value: Any) -> Any:
            slot = _PROXY_OF(value, self._tracer, None)
            return value if slot is None else slot.proxy

        proxies = pytree.tree_map_only(torch.Tensor, proxy_of, (args, kwargs))
        call = self._tracer.create_proxy("call_function", function, *proxies)
        with _UNTRACED():
            return _TRACK(result, call, constant=None, tracer=self._tracer)

    def _create_marked(self, *args: Any, **kwargs: Any) -> Any:
        node = self._create(*args, **kwargs)
        if node.op == "call_function":
            set_mark(node, self._fixed or self._current())
        return node

    def _current(self) -> Mark:
        backward = _BACKWARD_NODE()
        if backward is not None and backward._sequence_nr() in self._forward:
            # A gradient's operations belong to the line that they differentiate.
            return replace(self._forward[backward._sequence_nr()], grad=self.grad)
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
        self._forward.setdefault(_SEQUENCE_NUMBER() - 1, mark)
        return mark
