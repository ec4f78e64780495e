"""Which node of inductor's graph each generated statement is written for.

A node is lowered to a closure that calls those of its operands. The closures are traced into the
graph of a loop's body, and running that graph writes the code. The node's name is passed along.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from inspector.compat.torch.private import inductor_state
from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private
from inspector.torch_trace.statements import Draft, Writing

FEATURE = "Linking nodes to their statements"
_make_loader = Private("torch._inductor.ir", "Pointwise.make_loader")
_make_store = Private("torch._inductor.ir", "ComputedBuffer.get_store_function")
_trace_op = Private("torch._inductor.loop_body", "LightTracer.create_node")
_generate = Private("torch._inductor.scheduler", "SchedulerNode.codegen")
_write_line = Private("torch._inductor.utils", "IndentedBuffer.writeline")
_find_value = Private("torch._inductor.codegen.common", "CSE.try_get")
_reduce = Private("torch._inductor.codegen.common", "CSEProxy.reduction")
#: The key in the `meta` of an operation in a loop's body.
_OWNER = "inspector_owner"

Function = Callable[..., Any]


class _State(threading.local):
    #: The lowered node whose closure is running, and the code that is being written.
    lowered: Any = None
    writing: Writing | None = None


_state = _State()
_by_kernel: weakref.WeakKeyDictionary[Any, Writing] = weakref.WeakKeyDictionary()
_by_operation: weakref.WeakKeyDictionary[Any, list[Writing]] = weakref.WeakKeyDictionary()


def install(patches: Patches) -> None:
    # Inductor imports this before it lowers a graph for any device, and not for a cache hit.
    patches.when_imported("torch._inductor.codegen.cpp", partial(_install, patches))


def _install(patches: Patches) -> None:
    with hub.contained(FEATURE):
        inductor = inductor_state.get()
        hooks: dict[Private, Callable[[Function], Function]] = {
            _make_loader: partial(_naming_closure, lambda pointwise: pointwise),
            _make_store: partial(_naming_closure, lambda buffer: buffer.data),
            _trace_op: partial(_tagging, inductor),
            _generate: partial(_collecting, inductor),
            _write_line: partial(_noting_lines, inductor),
            _find_value: partial(_noting_uses, inductor),
            _reduce: partial(_noting_uses, inductor),
        }
        # With only some of these, statements would be put down to the wrong nodes.
        for name in hooks:
            name.get()
        for name, hook in hooks.items():
            patches.replace(name, hook)


def drafts(group: Any) -> list[Draft]:
    """Each version of the code that was written for a step of the schedule, used or not."""
    written = (each for operation in group.get_nodes() for each in _by_operation.get(operation, ()))
    found: list[Draft] = []
    for draft in (each.draft() for each in dict.fromkeys(written)):
        if draft not in found:
            found.append(draft)
    return found


def _naming_closure(lowered_of: Function, original: Function) -> Function:
    @wraps(original)
    def make_closure(holder: Any, *args: Any, **kwargs: Any) -> Function:
        closure = original(holder, *args, **kwargs)
        with hub.contained(FEATURE):
            closure = partial(_run_for, lowered_of(holder), closure)
        return closure

    return make_closure


def _run_for(lowered: Any, closure: Function, /, *args: Any, **kwargs: Any) -> Any:
    outer, _state.lowered = _state.lowered, lowered
    try:
        return closure(*args, **kwargs)
    finally:
        _state.lowered = outer


def _tagging(inductor: Any, original: Function) -> Function:
    @wraps(original)
    def create_node(*args: Any, **kwargs: Any) -> Any:
        op = original(*args, **kwargs)
        with hub.contained(FEATURE):
            if _state.lowered is None:
                # To reorder its loops, a body is traced again from its graph.
                op.meta[_OWNER] = _running_owner(inductor)
            else:
                # The node that was being lowered comes first, and then those inlined into it.
                op.meta[_OWNER] = next((node.name for node in _state.lowered.origins), "")
        return op

    return create_node


def _running_owner(inductor: Any) -> str:
    op = getattr(inductor.interpreter, "current_node", None)
    # A conversion that is put in later, as for bfloat16, belongs with the value that it converts.
    while op is not None and _OWNER not in op.meta:
        op = next((each for each in op.all_input_nodes if each.op != "placeholder"), None)
    return "" if op is None else str(op.meta[_OWNER])


def _collecting(inductor: Any, original: Function) -> Function:
    @wraps(original)
    def codegen(operation: Any, *args: Any, **kwargs: Any) -> Any:
        outer = _state.writing
        try:
            with hub.contained(FEATURE):
                _state.writing = _by_kernel.setdefault(inductor.kernel, Writing())
                _by_operation.setdefault(operation, []).append(_state.writing)
            return original(operation, *args, **kwargs)
        finally:
            _state.writing = outer

    return codegen


def _noting_lines(inductor: Any, original: Function) -> Function:
    @wraps(original)
    def writeline(buffer: Any, line: Any) -> Any:
        if _state.writing is not None:
            with hub.contained(FEATURE):
                # A line that may yet be dropped or amended is an object that holds its text.
                if isinstance(text := getattr(line, "line", line), str):
                    _state.writing.add_line(text, _running_owner(inductor))
        return original(buffer, line)

    return writeline


def _noting_uses(inductor: Any, original: Function) -> Function:
    """A value that two nodes compute is written once, and is a statement of both."""

    @wraps(original)
    def find(*args: Any, **kwargs: Any) -> Any:
        value = original(*args, **kwargs)
        if value is not None and _state.writing is not None:
            with hub.contained(FEATURE):
                _state.writing.add_use(str(value), _running_owner(inductor))
        return value

    return find
