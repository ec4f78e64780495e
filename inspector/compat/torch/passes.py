"""Hooks round inductor's passes over a graph, and round each pattern that they match."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Protocol

from inspector.observe import hub
from inspector.observe.patches import Patches
from inspector.observe.upstream import Private

FEATURE = "Recording inductor's passes"
_COMPILE_FX, _PATTERNS = "torch._inductor.compile_fx", "torch._inductor.pattern_matcher"
_OBSERVER = "torch.fx.passes.graph_transform_observer"
JOINT = "joint_graph_passes"
#: What a set of patterns calls itself if it has no name, also inside a pass that has one.
UNNAMED = "pattern_matcher"
#: Each takes a whole graph, and changes it or returns another.
_PHASES = {
    "pre_grad_passes": Private(_COMPILE_FX, "_recursive_pre_grad_passes"),
    JOINT: Private(_COMPILE_FX, "_recursive_joint_graph_passes"),
    "freeze": Private("torch._inductor.freezing", "freeze"),
    "view_to_reshape": Private(_COMPILE_FX, "view_to_reshape"),
    "post_grad_passes": Private(_COMPILE_FX, "_recursive_post_grad_passes"),
}
_enter_pass = Private(_OBSERVER, "GraphTransformObserver.__enter__")
_exit_pass = Private(_OBSERVER, "GraphTransformObserver.__exit__")
_MATCHES = [
    Private(_PATTERNS, f"{kind}PatternEntry.apply") for kind in ("Lowering", "Graph", "Replacement")
]


class Watcher(Protocol):
    def begin_phase(self, name: str, module: Any) -> None: ...

    def begin(self, name: str, is_pattern: bool) -> None: ...

    def end(self, result: Any = None) -> None: ...


def install(patches: Patches, watcher: Watcher) -> None:
    # With only some of the hooks, one pass would be blamed for what another did.
    for name in (*_PHASES.values(), _enter_pass, _exit_pass, *_MATCHES):
        name.get()

    def begin_phase(name: str, *args: Any, **kwargs: Any) -> None:
        # Freezing takes dynamo's graph first, and then the one that it changes.
        watcher.begin_phase(name, args[name == "freeze"] if args else kwargs["gm"])

    def begin_match(entry: Any, *_: Any, **__: Any) -> None:
        watcher.begin(_pattern_name(entry), is_pattern=True)

    def begin_pass(observer: Any) -> None:
        watcher.begin(str(observer.passname), is_pattern=False)

    for phase, name in _PHASES.items():
        patches.replace(name, partial(_around, partial(begin_phase, phase), watcher.end))
    for name in _MATCHES:
        patches.replace(name, partial(_around, begin_match, watcher.end))
    patches.replace(_enter_pass, partial(_around, begin_pass, None))
    patches.replace(_exit_pass, partial(_around, None, watcher.end))


def _around(
    before: Callable[..., None] | None, after: Callable[[Any], None] | None, original: Any
) -> Any:
    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        result = None
        with hub.contained(FEATURE):
            if before:
                before(*args, **kwargs)
        try:
            return (result := original(*args, **kwargs))
        finally:
            with hub.contained(FEATURE):
                if after:
                    after(result)

    return stand_in


def _pattern_name(entry: Any) -> str:
    """Empty if its function has no name of its own."""
    handler = getattr(entry, "handler", None)
    # Older versions keep the name of a traced pattern only in what checks its matches.
    cells = getattr(entry.extra_check, "__closure__", None) or ()
    free = getattr(getattr(entry.extra_check, "__code__", None), "co_freevars", ())
    search = dict(zip(free, cells, strict=True)).get("search_fn")
    function = handler or (search and search.cell_contents)
    name = getattr(function, "__name__", None) or getattr(entry, "pattern_name", None)
    return name if isinstance(name, str) and name.strip("_").isidentifier() else ""


def is_gradient(node: Any) -> bool:
    """For a node of a joint graph."""
    return "backward" in node.meta.get("partitioner_tag", "")
