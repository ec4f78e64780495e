"""Takes dynamo's caches off their code for a while, and puts them back.

Dynamo keeps all that it knows of a function in one of the extra slots of its code. Python's own
setter frees what the slot held, and torch can only clear it, so the slot is written directly.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType

from inspector.compat.torch import entries, private
from inspector.observe.upstream import MissingUpstream, Private

_given_codes = Private("torch._dynamo.convert_frame", "input_codes")
_compile_lock = Private("torch._dynamo.convert_frame", "compile_lock")
_reset_code = Private("torch._C._dynamo.eval_frame", "reset_code")
_patch_autograd = Private("torch._functorch.config", "patch")

_WORD = ctypes.sizeof(ctypes.c_void_p)


@contextmanager
def set_aside() -> Iterator[None]:
    """Inside, nothing has been compiled. What is compiled inside is dropped at the end."""
    (holder, name), lock, reset = _given_codes.locate(), _compile_lock.get(), _reset_code.get()
    warm, cold = getattr(holder, name), type(getattr(holder, name))()
    # A reset inside the block shows in that it forgets this code.
    cold.add(witness := _blank_code())
    with lock:
        held = [(code, slot.value) for code in entries.compiled_codes() if (slot := _slot(code))]
        setattr(holder, name, cold)
        for code, _ in held:
            _store(code, None)
    try:
        yield
    finally:
        with lock:
            for code in (*entries.compiled_codes(), *(code for code, _ in held)):
                reset(code)
            for code, state in held:
                _store(code, state)
            setattr(holder, name, warm)
            if witness not in cold:
                for code, _ in held:
                    reset(code)
                warm.clear()


@contextmanager
def without_graphs_from_disk() -> Iterator[None]:
    """Neither reads nor writes them. Kernels that were built before are still reused."""
    with (
        private.patch_inductor(fx_graph_cache=False, fx_graph_remote_cache=False),
        _patch_autograd(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        yield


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
