"""A live cache entry's guard tree as a flat list."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from inspector.parsing.guard_text import RawGuard, raw_guard


class Check(NamedTuple):
    guard: RawGuard
    #: Torch's own test of a value. It is gone once an entry is invalidated.
    test: Callable[[Any], bool] | None = None


def flatten(guard_manager: Any, sizes: Mapping[str, str]) -> list[Check]:
    """Parents come before their children, and conditions on several values last.

    `sizes` holds `len(source)` of dicts, where the compile was seen.
    """
    checks = list(_walk(guard_manager.root, "", sizes))
    for leaf in guard_manager.root.get_epilogue_lambda_guards():
        parts = leaf.verbose_code_parts()
        checks += [Check(raw_guard("LAMBDA_GUARD", "", part)) for part in parts]
    return checks


def _walk(manager: Any, source: str, sizes: Mapping[str, str]) -> Iterator[Check]:
    kind = manager.get_type_of_guarded_value() if source else None
    module = getattr(kind, "__module__", "builtins")
    type_name = getattr(kind, "__qualname__", "")
    type_name = type_name if module == "builtins" else f"{module}.{type_name}"
    for leaf in manager.get_leaf_guards():
        text = next(iter(leaf.verbose_code_parts()), "")
        yield Check(raw_guard(type(leaf).__name__, source, text, type_name), leaf)
    children = list(manager.get_child_managers())
    if hasattr(manager, "get_key_value_managers"):
        pairs = manager.get_key_value_managers()
        # Such a manager checks the dict's size itself, with no leaf that says so.
        size = sizes.get(f"len({source})", max(pairs, default=-1) + 1)
        yield Check(RawGuard("DICT_LENGTH", source, f"len({source}) == {size}", "", type_name))
        children += [each for at in sorted(pairs) for each in pairs[at] if each is not None]
    for child in children:
        yield from _walk(child, child.get_source(), sizes)
