"""Holds back what a rerun would do that cannot be undone: its output, and taking from iterators."""

import builtins
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from itertools import dropwhile
from typing import Any
from unittest.mock import patch

import torch

from inspector.compat.torch import private
from inspector.errors import InspectorError
from inspector.observe import sources


class Refused(InspectorError):
    """The call cannot be made without changing something for good."""


class _Stdout:
    """Holds back what one thread writes."""

    def __init__(self, real: Any, held: list[str]) -> None:
        self._real, self._held, self._thread = real, held, threading.get_ident()

    def write(self, text: str) -> int:
        if threading.get_ident() != self._thread:
            return int(self._real.write(text))
        self._held.append(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@contextmanager
def silenced(files: Iterable[Any], held: list[str]) -> Iterator[None]:
    """Puts this thread's prints and log records into `held`, and drops writes to these files."""
    thread, handle = threading.get_ident(), logging.Logger.callHandlers

    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        # Torch's own records are how a compile is observed.
        if threading.get_ident() != thread or logger.name.partition(".")[0] == "torch":
            handle(logger, record)
        else:
            held.append(f"{record.getMessage()}\n")

    for function in (call_handlers, _Stdout.write, _Stdout.__getattr__):
        private.skip_with_callees(function)
    with ExitStack() as stack:
        for file in files:
            if file not in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
                with suppress(OSError, ValueError):
                    stack.enter_context(into_nothing(file))
        stack.enter_context(redirect_stdout(_Stdout(sys.stdout, held)))
        stack.enter_context(patch.object(logging.Logger, "callHandlers", call_handlers))
        yield


@contextmanager
def into_nothing(file: Any) -> Iterator[None]:
    """Drops all that is written to an open file, by C code too."""
    file.flush()
    number = file.fileno()
    with open(os.dup(number), "wb", buffering=0) as real, open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), number, inheritable=False)
        try:
            yield
        finally:
            if not file.closed:
                file.flush()
                os.dup2(real.fileno(), number, inheritable=False)


@contextmanager
def files_unwritten(paths: set[str]) -> Iterator[None]:
    """What the user's code saves, or opens to write, goes nowhere. `paths` gains the names."""
    thread, real_open, real_save = threading.get_ident(), open, torch.save

    def is_users(target: object) -> bool:
        if threading.get_ident() != thread or not isinstance(target, str | bytes | os.PathLike):
            return False
        files = (frame.f_code.co_filename for frame in sources.frames(sys._getframe()))
        for file in dropwhile(lambda each: each.endswith((__file__, "eval_frame.py")), files):
            # The compiler and Python's importer write their caches in the middle of a call.
            if sources.is_editable(file):
                paths.add(os.fsdecode(target))
                return True
            if sources.in_package(file, "torch", "inspector", "triton") or "importlib" in file:
                break
        return False

    def open_(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+") and is_users(file):
            file, mode = os.devnull, mode.replace("x", "w")
        return real_open(file, mode, *args, **kwargs)

    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not is_users(f):
            real_save(obj, f, *args, **kwargs)

    stand_ins: list[tuple[object, str, Callable[..., Any]]]
    stand_ins = [(builtins, "open", open_), (io, "open", open_), (torch, "save", save)]
    with ExitStack() as stack:
        for holder, name, stand_in in stand_ins:
            stack.enter_context(patch.object(holder, name, torch.compiler.disable(stand_in)))
        yield


@contextmanager
def iterators_kept(iterators: Mapping[str, Any]) -> Iterator[None]:
    """`next` on one of these raises `Refused`, and takes nothing."""
    names, real = {id(each): name for name, each in iterators.items()}, next

    def next_(iterator: Any, /, *default: Any) -> Any:
        if id(iterator) in names:
            raise Refused(
                f"it takes from the iterator `{names[id(iterator)]}`, which cannot be rewound. "
                "Take the value outside, and pass it in"
            )
        return real(iterator, *default)

    with patch.object(builtins, "next", next_ if names else real):
        yield
