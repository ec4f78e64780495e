"""The cache entries that dynamo keeps on a function's code."""

import functools
import gc
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from inspector.observe.functions import closure_of
from inspector.observe.upstream import Private
from inspector.torch_trace.parsers.guards import RawGuard, raw_guard
from inspector.torch_trace.parsers.stacks import plain_function

_entry_list = Private("torch._C._dynamo.eval_frame", "_debug_get_cache_entry_list")
_original_codes = Private("torch._dynamo.utils", "orig_code_map")
_compiled_codes = Private("torch._dynamo.convert_frame", "input_codes.seen")
_resumed = Private(
    "torch._dynamo.resume_execution", "ContinueExecutionCache.generated_code_metadata"
)

#: How the globals begin that dynamo adds for a graph, and for the code after a graph break.
GRAPH, RESUME = "__compiled_fn", "__resume_at"
_SETTINGS = "___check_global_state"
_MACHINERY = ("torch._dynamo", "torch._functorch", "torch._inductor", "torch._compile")
# Most of what torch's objects hold is of these types, and leads nowhere.
_LEAVES = (type(None), bool, int, float, str, dict, set)


class Check(NamedTuple):
    guard: RawGuard
    #: Torch's own test of a value. It is gone once an entry is invalidated.
    test: Callable[[Any], bool] | None = None


class Entry:
    def __init__(self, entry: Any) -> None:
        self._entry, self._guards = entry, entry.guard_manager
        #: The code that dynamo generated. An entry that was invalidated has lost it.
        self.code: CodeType | None = entry.code
        self.id, self.backend = str(entry.compile_id), entry.backend
        self.region: int = getattr(entry, "isolate_recompiles_id", -1)
        self.invalidation: str = getattr(self._guards, "invalidation_reason", "")

    @property
    def order(self) -> tuple[int, int]:
        return self._entry.compile_id.frame_id, self._entry.compile_id.frame_compile_id

    @property
    def globals(self) -> Any:
        return self._guards.global_scope["G"]

    @property
    def helpers(self) -> Any:
        """Torch's own functions and values that the guards' expressions use."""
        return self._guards.closure_vars

    def guard_tree(self) -> str:
        return with_settings(str(self._guards), self.helpers)

    def checks(self, sizes: Mapping[str, object]) -> list[Check]:
        """Parents come before their children, and conditions on several values last.

        `sizes` holds `len(source)` of dicts, where the compile was seen.
        """
        checks = list(_walk(self._guards.root, "", sizes))
        for at, (guard, test) in enumerate(checks):
            if guard.kind == "GLOBAL_STATE":
                code = with_settings(guard.code, self.helpers)
                checks[at] = Check(guard._replace(code=code), test)
                break
        for leaf in self._guards.root.get_epilogue_lambda_guards():
            checks += [Check(raw_guard("LAMBDA_GUARD", "", p)) for p in leaf.verbose_code_parts()]
        return checks

    def first_failure(self, values: dict[str, Any]) -> str | None:
        """Has torch run the guards, which may run the user's code."""
        if self._guards.check(values):
            return None
        return str(next(iter(self._guards.check_verbose(values).verbose_code_parts), ""))

    def _added_globals(self, prefix: str) -> list[Any]:
        names = self.code.co_names if self.code else ()
        return [self.globals[n] for n in names if n.startswith(prefix) and n in self.globals]

    def resumes(self) -> list[CodeType]:
        """The code that continues after each of its graph breaks."""
        found = []
        # Torch 2.11 keeps the code of a frame with free variables among the constants.
        for each in (*self._added_globals(RESUME), *(self.code.co_consts if self.code else ())):
            # Where the frame has free variables, the global is a factory that closes over the code.
            parts = [each, *closure_of(each).values()] if type(each) is FunctionType else [each]
            codes = [getattr(part, "__code__", part) for part in parts]
            found += [c for c in codes if isinstance(c, CodeType) and is_resume(c)]
        return found

    def breaks(self) -> bool:
        """Whether it may stop at a graph break. Only a graph that says otherwise rules that out."""
        reason = getattr(self.leftovers()[0], "compile_subgraph_reason", None)
        return bool(self.resumes() or reason is None or reason.graph_break)

    def leftovers(self) -> tuple[Any, list[tuple[str, str]]]:
        """What it still holds: dynamo's graph, and inductor's code with the graph of each."""
        held = list(_reachable(self._added_globals(GRAPH)))
        outputs = [
            (code, getattr(each, "inductor_post_grad_graph_str", None) or "")
            for each in filter(_is_machinery, held)
            if isinstance(code := getattr(each, "source_code", None), str)
        ]
        return next(
            (each for each in held if isinstance(each, torch.fx.GraphModule)), None
        ), outputs

    def compiled_graphs(self) -> list[Any]:
        """The objects through which it calls inductor's wrappers."""
        held = filter(_is_machinery, _reachable(self._added_globals(GRAPH)))
        return [each for each in held if isinstance(getattr(each, "source_code", None), str)]


def with_settings(guards: str, helpers: Mapping[str, Any] | None) -> str:
    """Torch 2.10 prints the guard on the settings without their values, which later ones add."""
    before, call, after = guards.partition(f"{_SETTINGS}()")
    state = getattr((helpers or {}).get(_SETTINGS), "__self__", None)
    if not call or state is None or after.startswith(" against "):
        return guards
    return f"{before}{call} against {state.__getstate__()}{after}"


def cache_entries(code: CodeType) -> list[Entry]:
    """The most recently used comes first."""
    return list(map(Entry, _entry_list(code)))


def generated_codes(code: CodeType) -> list[CodeType | None]:
    """`Entry.code` of each entry, in the same order and at a tenth of the cost."""
    return [each.code for each in _entry_list(code)]


def count_entries(code: CodeType) -> int:
    return len(_entry_list(code))


def compiled_codes() -> list[CodeType]:
    """All code that dynamo was given since its last reset, and that still exists."""
    return [code for reference in _compiled_codes.get() if (code := reference()) is not None]


def sighting_of(code: CodeType) -> tuple[int, int] | None:
    """Names dynamo's weak reference to some code. Held past a reset, its callback would raise."""
    found = (each for each in reversed(_compiled_codes.get()) if each() is code)
    return next(((id(each), hash(each)) for each in found), None)


def was_freed_since_reset(sighting: tuple[int, int]) -> bool:
    # A dead reference keeps its hash if it was asked for one, and raises if not.
    with suppress(TypeError):
        dead = (each for each in _compiled_codes.get() if id(each) == sighting[0] and not each())
        return any(hash(each) == sighting[1] for each in dead)
    return False


def find_entry(transformed: CodeType) -> tuple[CodeType, Entry] | None:
    """The user's code, and its entry, for code that dynamo generated."""
    code = _original_codes.get().get(transformed)
    return next(
        ((code, e) for e in (cache_entries(code) if code else ()) if e.code is transformed), None
    )


def has_graph(transformed: CodeType | None) -> bool:
    """Dynamo also caches frames with no tensor work. An invalidated entry has lost its code."""
    return transformed is None or any(name.startswith(GRAPH) for name in transformed.co_names)


def is_resume(code: CodeType) -> bool:
    return plain_function(code.co_name) != code.co_name


def resumed_code(code: CodeType) -> CodeType:
    """The code that a frame resumes after a graph break. Any other code is returned as it is."""
    metadata = _resumed.get().get(code) if is_resume(code) else None
    return metadata.code if metadata else code


def nested_variables(values: Mapping[str, Any]) -> dict[str, str]:
    """After a nested graph break, names by source for the variables of the inner functions."""
    names = {}
    for depth, resume in enumerate(values.get("__nested_resume_fns") or ()):
        code = resume.__code__
        for index, name in enumerate(code.co_varnames[2 : code.co_argcount]):
            names[f"L['__nested_frame_values'][{depth}][{index}]"] = f"L['{name}']"
    return names


def _walk(manager: Any, source: str, sizes: Mapping[str, object]) -> Iterator[Check]:
    kind = manager.get_type_of_guarded_value() if source else None
    module = getattr(kind, "__module__", "builtins")
    type_name = getattr(kind, "__qualname__", "")
    type_name = type_name if module == "builtins" else f"{module}.{type_name}"
    for leaf in manager.get_leaf_guards():
        text = next(iter(leaf.verbose_code_parts()), "")
        check = type(leaf).__name__
        # Torch 2.11 says None where it kept no example of the value.
        is_known = type_name != "NoneType" or check in ("NONE_MATCH", "ID_MATCH")
        guard = raw_guard(check, source, text, type_name * is_known)
        yield Check(guard, leaf if callable(leaf) else None)
    children = [(each, each.get_source()) for each in manager.get_child_managers()]
    if any(own == source for _, own in children):
        # Torch files what `object.__getattribute__` reads under the source of its owner.
        names = (re.search(r"\((\w+)\)$", each.repr()) for each in manager.get_accessors())
        children = [
            (child, f"{source}.{name[1]}" if name and own == source else own)
            for (child, own), name in zip(children, names, strict=True)
        ]
    if hasattr(manager, "get_key_value_managers"):
        pairs = manager.get_key_value_managers()
        # Such a manager checks the dict's size itself, with no leaf that says so.
        size = sizes.get(f"len({source})", max(pairs) + 1 if pairs else None)
        if size is not None:
            yield Check(RawGuard("DICT_LENGTH", source, f"len({source}) == {size}", "", type_name))
        held = (each for at in sorted(pairs) for each in pairs[at] if each is not None)
        children += ((each, each.get_source()) for each in held)
    for child, own in children:
        yield from _walk(child, own, sizes)


def _is_machinery(thing: object) -> bool:
    owner = thing if isinstance(thing, type) else type(thing)
    return owner.__module__.startswith(_MACHINERY)


def _reachable(roots: list[Any]) -> Iterator[object]:
    """What some closures and torch's own objects lead to, nearest first."""
    pending = deque(roots)
    seen: dict[int, object] = {}
    while pending and len(seen) < 5000:
        thing = pending.popleft()
        if (kind := type(thing)) in _LEAVES:
            continue
        if (key := id(thing)) in seen:
            continue
        seen[key] = thing
        yield thing
        if kind is FunctionType:
            pending += [*(thing.__closure__ or ()), *vars(thing).values()]
            if thing.__code__.co_filename.startswith("<") or "__name__" not in thing.__globals__:
                # AOTAutograd generates wrappers that keep what they wrap in their globals.
                pending += [thing.__globals__.get(name) for name in thing.__code__.co_names]
        elif kind in (CellType, MethodType, functools.partial, list, tuple):
            pending += gc.get_referents(thing)[:64]
        elif _is_machinery(thing) and not issubclass(kind, torch.nn.Module):
            pending += list(getattr(thing, "__dict__", {}).values())
