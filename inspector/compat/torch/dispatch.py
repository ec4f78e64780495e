"""Which `__torch_function__` handlers dynamo offered each operation to, and what came of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import takewhile
from typing import Any

import torch

from inspector.compat.torch.private import trace_id
from inspector.model import Dispatch, Location
from inspector.observe import hub, sources
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private

Sink = Callable[[int, Dispatch], None]

_FEATURE = "Recording __torch_function__ dispatch"
_VARIABLES = "torch._dynamo.variables"
_HANDLERS = {
    "mode": Private(
        f"{_VARIABLES}.torch_function", "TorchFunctionModeVariable.call_torch_function"
    ),
    "subclass": Private(
        f"{_VARIABLES}.torch_function", "TensorWithTFOverrideVariable.call_torch_function"
    ),
    "object": Private(
        f"{_VARIABLES}.user_defined", "UserDefinedObjectVariable.call_torch_function"
    ),
}
_SUPER_CALL = Private(f"{_VARIABLES}.misc", "SuperVariable.call_method")
_CALL_BACKEND = Private("torch._dynamo.output_graph", "OutputGraph.call_user_compiler")
_END_GRAPH = Private("torch._dynamo.output_graph", "OutputGraph.compile_subgraph")

# The log hangs on dynamo's graph, so that it goes when an abandoned attempt does.
_LOG = "_inspector_offers"
# These nodes only give a result its class back, or take a part of it.
_WRAPPING = ("as_subclass", "getitem")


@dataclass
class _Offer:
    op: str
    handler: type
    kind: str
    location: Location | None
    depth: int
    #: The graph's last node when the handler began.
    start: Any
    declined: bool = False
    nodes: list[Any] = field(default_factory=list)
    #: The offers that its handler made in turn.
    inner: list["_Offer"] = field(default_factory=list)

    def became(self) -> tuple[str, ...]:
        handled = [each for each in self.inner if each.nodes and not each.declined]
        first = {each.nodes[0]: each.op for each in handled}
        theirs = {node for each in handled for node in each.nodes}
        own = (node for node in self.nodes if node in first or node not in theirs)
        ops = [first.get(node) or getattr(node.target, "__name__", node.target) for node in own]
        ops = [str(op) for op in ops if op not in _WRAPPING]
        return () if list(map(_stem, ops)) in ([], [_stem(self.op)]) else tuple(ops)


def _stem(op: str) -> str:
    """Equal for an operator's spellings, such as `__radd__`, `add_` and `aten.add.Tensor`."""
    name = op.split(".")[1 if op.count(".") == 2 else 0].strip("_")
    plain = re.fullmatch(
        r"[ri]?(?:true)?(add|sub|mul|div|pow|matmul|mod|floordiv|and|or|xor)", name
    )
    return plain[1] if plain else name


@dataclass
class _Log:
    offers: list[_Offer] = field(default_factory=list)
    running: list[_Offer] = field(default_factory=list)


def install(patches: Patches, sink: Sink) -> None:
    """Has `sink(attempt, dispatch)` called for each offer, in order, as a graph is finished."""
    with hub.contained(_FEATURE):
        for name in (*_HANDLERS.values(), _SUPER_CALL, _CALL_BACKEND, _END_GRAPH, trace_id):
            name.locate()
        for kind, name in _HANDLERS.items():
            patches.replace(name, partial(_watch_handler, kind))
        patches.replace(_SUPER_CALL, _watch_super)
        patches.replace(_CALL_BACKEND, partial(_deliver_before, sink))
        patches.replace(_END_GRAPH, partial(_deliver_after, sink))


def _watch_handler(kind: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def offered(self: Any, tx: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        offer = None
        if hub.listening():
            with hub.contained(_FEATURE):
                offer = _begin(tx, _op_name(fn), self.python_type(), kind)
        return _run(tx, offer, partial(original, self, tx, fn, *args, **kwargs))

    return offered


def _watch_super(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def call_method(self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        offer = None
        if name == "__torch_function__" and hub.listening():
            with hub.contained(_FEATURE):
                offer = _begin_at_parent(tx)
        return _run(tx, offer, partial(original, self, tx, name, *args, **kwargs))

    return call_method


def _begin_at_parent(tx: Any) -> _Offer | None:
    """`super().__torch_function__` offers the operation to the next class that has a handler."""
    running = _log(tx).running
    if not running:
        return None
    child = running[-1]
    owners = [each for each in child.handler.__mro__ if "__torch_function__" in vars(each)]
    if len(owners) < 2 or owners[1] in (torch.Tensor, torch.overrides.TorchFunctionMode):
        return None
    return _begin(tx, child.op, owners[1], child.kind)


def _log(tx: Any) -> _Log:
    log: _Log = vars(tx.output).setdefault(_LOG, _Log())
    return log


def _begin(tx: Any, op: str, handler: type, kind: str) -> _Offer:
    log = _log(tx)
    # An operation that a handler passes on is still the one that the user's line called.
    passed_on = log.running and log.running[-1].op == op
    location = log.running[-1].location if passed_on else _location(tx)
    start = next(iter(reversed(tx.output.root_tracer.graph.nodes)), None)
    offer = _Offer(op, handler, kind, location, len(log.running), start)
    log.offers.append(offer)
    if log.running:
        log.running[-1].inner.append(offer)
    return offer


def _run(tx: Any, offer: _Offer | None, handler: Callable[[], Any]) -> Any:
    if offer is None:
        return handler()
    running = _log(tx).running
    running.append(offer)
    try:
        result = handler()
    finally:
        running.pop()
    with hub.contained(_FEATURE):
        # Looking into a lazy variable would add a guard.
        offer.declined = result.is_realized() and result.is_constant_match(NotImplemented)
        newest_first = reversed(tx.output.root_tracer.graph.nodes)
        made = takewhile(lambda node: offer.start is None or node > offer.start, newest_first)
        offer.nodes = [node for node in made if node.op.startswith("call_")][::-1]
    return result


def _op_name(variable: Any) -> str:
    try:
        function = variable.as_python_constant()
    except NotImplementedError:
        function = getattr(variable, "fn", None) or getattr(variable, "value", None)
    name = getattr(function, "__name__", None) or getattr(variable, "name", "an operation")
    if type(function).__name__.startswith("OpOverload"):
        return str(function)
    if name in ("__get__", "__set__"):
        return str(getattr(getattr(function, "__self__", None), "__name__", name))
    return str(name)


def _location(tx: Any) -> Location | None:
    stack = []
    while tx is not None:
        stack.append((tx.f_code.co_filename, tx.lineno))
        tx = getattr(tx, "parent", None)
    frame = sources.users_frame(stack[::-1])
    return sources.locate(*frame) if frame else None


def _deliver_before(sink: Sink, original: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo renames nodes after the user's variables, so names are read at the last moment."""

    @wraps(original)
    def call_backend(self: Any, *args: Any, **kwargs: Any) -> Any:
        _deliver(sink, self)
        return original(self, *args, **kwargs)

    return call_backend


def _deliver_after(sink: Sink, original: Callable[..., Any]) -> Callable[..., Any]:
    """Covers a frame whose handlers left no graph to compile."""

    @wraps(original)
    def end_graph(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _deliver(sink, self)
        return result

    return end_graph


def _deliver(sink: Sink, output: Any) -> None:
    log = vars(output).pop(_LOG, None)
    if log is None or not hub.listening():
        return
    with hub.contained(_FEATURE):
        attempt = getattr(trace_id(), "attempt", 0)
        kept = set(output.root_tracer.graph.nodes)
        for offer in log.offers:
            dispatch = Dispatch(
                offer.op,
                offer.handler.__name__,
                offer.declined,
                offer.location,
                offer.kind,
                offer.depth,
                tuple(node.name for node in offer.nodes if node in kept),
                offer.became(),
            )
            sink(attempt, dispatch)
