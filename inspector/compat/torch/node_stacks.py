"""The stack behind each node. Dynamo's own leaves out torch's files, and so may be empty."""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private

FEATURE = "Linking torch's own modules to their source"
_create_node = Private("torch._dynamo.output_graph", "SubgraphTracer.create_node")
# These only pass a call on.
_PLUMBING = ("external_utils.py", "module.py", "container.py")

_stacks: weakref.WeakKeyDictionary[Any, list[tuple[str, int]]] = weakref.WeakKeyDictionary()


def install(patches: Patches) -> None:
    patches.replace(_create_node, _noting)


def _noting(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def create_node(tracer: Any, *args: Any, **kwargs: Any) -> Any:
        node = original(tracer, *args, **kwargs)
        with hub.contained(FEATURE):
            stack, frame = [], tracer.output_graph.current_tx
            while frame is not None:
                stack.append((frame.f_code.co_filename, frame.lineno))
                frame = getattr(frame, "parent", None)
            _stacks[node] = stack
        return node

    return create_node


def printed(node: Any) -> str:
    """As a traceback, like the one that dynamo keeps."""
    stack = reversed(_stacks.get(node, ())) if node.op.startswith("call_") else ()
    kept = ((file, line) for file, line in stack if line and not file.endswith(_PLUMBING))
    return "".join(f'  File "{file}", line {line}, in forward\n' for file, line in kept)
