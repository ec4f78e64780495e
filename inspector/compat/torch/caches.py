"""Takes dynamo's caches off their code for a while, and puts them back.

Dynamo keeps all that it knows of a function in one of the extra slots of its code. Python's own
setter frees what the slot held, and torch can only clear it, so the slot is written directly.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from types import CodeType
from typing import Any

from inspector.compat.torch import entries, private
from inspector.observe.patches import overlaid
from inspector.observe.upstream import MissingUpstream, Private

_given_codes = Private("torch._dynamo.convert_frame", "input_codes")
_compile_lock = Private("torch._dynamo.convert_frame", "compile_lock")
_reset_code = Private("torch._C._dynamo.eval_frame", "reset_code")
_clean_ups = Private("torch._dynamo.utils", "CleanupManager.instance.values")
_compiles_by_frame = Private("torch._dynamo.convert_frame", "FRAME_COMPILE_COUNTER")
_fresh_cache = Private("torch._inductor.utils", "fresh_cache")

_WORD = ctypes.sizeof(ctypes.c_void_p)


#: By the `id` of its code, each cache that `breaks_set_aside` has taken off.
entries_set_aside: dict[int, list[entries.Entry]] = {}


def compile_lock() -> Any:
    """Dynamo holds it while it compiles or resets."""
    return _compile_lock.get()


def last_try(entry: entries.Entry) -> str:
    """The id of the latest compile of an entry's frame, whether or not that left an entry."""
    frame = entry.id.rpartition("/")[0]
    return f"{frame}/{_compiles_by_frame.get().get(entry.order[0], 0) - 1}"


class Entries:
    """All that dynamo knows of any code, as a set that can take the place of the one in use."""

    def __init__(self) -> None:
        self._given = type(_given_codes.get())()
        self._held: list[tuple[CodeType, int | None]] = []

    @contextmanager
    def in_use(self) -> Iterator[None]:
        holder, name = _given_codes.locate()
        others, lock = getattr(holder, name), _compile_lock.get()
        with _taken_off(entries.compiled_codes(), self._given) as was_reset:
            try:
                with lock:
                    setattr(holder, name, self._given)
                    _put_on(self._held)
                yield
            finally:
                with lock:
                    self._held = _take_off(entries.compiled_codes())
                    setattr(holder, name, others)
                    if was_reset():
                        others.clear()

    def clear(self) -> None:
        with self.in_use():
            for code in entries.compiled_codes():
                _reset_code(code)


def _take_off(codes: list[CodeType]) -> list[tuple[CodeType, int | None]]:
    held = [(code, slot.value) for code in codes if (slot := _slot(code))]
    for code, _ in held:
        _store(code, None)
    return held


def _put_on(held: list[tuple[CodeType, int | None]]) -> None:
    reset = _reset_code.get()
    for code, state in held:
        reset(code)
        _store(code, state)


@contextmanager
def breaks_set_aside() -> Iterator[None]:
    """Inside, code that has a graph break is traced again, since only tracing shows the break."""
    caches = [(code, entries.cache_entries(code)) for code in entries.compiled_codes()]
    broken = [(code, held) for code, held in caches if _may_break(held)]
    with (
        _taken_off([code for code, _ in broken], _given_codes.get()),
        overlaid(entries_set_aside, {id(code): held for code, held in broken}),
        with_quiet_clean_up(),
    ):
        yield


def _may_break(held: list[entries.Entry]) -> bool:
    # A compile that left no entry may have given up at a break, after which the code is skipped.
    has_all = held and _compiles_by_frame.get()[held[0].order[0]] == len(held)
    return not has_all or any(entry.breaks() for entry in held)


@contextmanager
def _taken_off(codes: list[CodeType], given: Any) -> Iterator[Callable[[], bool]]:
    """Gives a test of whether dynamo was reset, which shows in that it empties `given`."""
    lock = _compile_lock.get()
    given.add(witness := _blank_code())
    with lock:
        held = _take_off(codes)
    try:
        yield lambda: witness not in given
    finally:
        with lock:
            _put_on(held)
            if witness not in given:
                for code, _ in held:
                    _reset_code(code)


@contextmanager
def with_quiet_clean_up() -> Iterator[None]:
    """What is compiled in the block will not raise when it is freed after its globals were.

    IPython empties its namespace at exit. Torch 2.13 then fails to delete a dropped graph's name.
    """
    tables = _clean_ups.get()
    before = set(tables)
    try:
        yield
    finally:
        for key, hooks in list(tables.items()):
            if key not in before:
                hooks[:] = [partial(_quietly, hook) for hook in hooks]


def _quietly(hook: Callable[[], None]) -> None:
    try:  # noqa: SIM105 (at exit, `suppress` may be gone)
        hook()
    except KeyError:
        pass


@contextmanager
def without_graphs_from_disk() -> Iterator[None]:
    """Neither reads nor writes them. Kernels that were built before are still reused."""
    with (
        private.patch_inductor(fx_graph_cache=False, fx_graph_remote_cache=False),
        private.patch_aot(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        yield


def with_cold_binaries(folder: str) -> AbstractContextManager[None]:
    """Inside, inductor builds each kernel anew, below `folder`."""
    return _fresh_cache(dir=folder, delete=False)  # type: ignore[no-any-return]


def _blank_code() -> CodeType:
    return compile("", "<blank>", "exec")


def _slots(code: CodeType) -> list[ctypes.c_void_p]:
    """The last field before a code object's instructions leads to a count, and then the slots."""
    table = ctypes.c_void_p.from_address(id(code) + CodeType.__basicsize__ - _WORD).value
    count = ctypes.c_ssize_t.from_address(table).value if table else 0
    return [ctypes.c_void_p.from_address((table or 0) + _WORD * (1 + n)) for n in range(count)]


@cache
def _index() -> int:
    """Found by watching dynamo fill the slot, which also proves that the layout is as expected."""
    code = _blank_code()
    field = ctypes.c_void_p.from_address(id(code) + CodeType.__basicsize__ - _WORD)
    if field.value is None:
        private.skip_code(code)
        filled = [index for index, slot in enumerate(_slots(code)) if slot.value]
        _reset_code(code)
        if len(filled) == 1 and not _slots(code)[filled[0]].value:
            return filled[0]
    raise MissingUpstream("this Python keeps dynamo's caches where they cannot be set aside")


def _slot(code: CodeType) -> ctypes.c_void_p | None:
    index = _index()
    return next(iter(_slots(code)[index:]), None)


def _store(code: CodeType, state: int | None) -> None:
    # The table may have moved since the slot was read, but it never shrinks.
    _slots(code)[_index()].value = state
