"""What traced code changes in Python, where a graph cannot follow it."""

import pickle
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from inspector.compat.torch import private
from inspector.compat.torch.private import pytree
from inspector.observe import sources
from inspector.tracing.keys import token
from inspector.tracing.state import ABSENT, GENERATORS, Contents, Table, Walk

_LAYERS = ("/torch/nn/", "/torch/ao/", "/torch/distributions/")


class Effects:
    """Follows one run of the code."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.roots, self.walk = roots, Walk(with_written=True)
        self._generators: dict[str, tuple[Any, bytes]] = {}
        #: The values that it reads and has also changed.
        self.changed: list[str] = []
        #: The generators of Python's and NumPy's that it drew from.
        self.drawn: list[str] = []
        self._undo: list[tuple[Table, list[Any]]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        importing = False

        def on_call(frame: FrameType, *_: object) -> Any:
            nonlocal importing
            code = frame.f_code
            if importing:
                return None
            # What an import does happens only once, and must not be undone.
            if code.co_name == "_find_and_load":
                importing, frame.f_trace_lines = True, False
                return in_import
            if id(code) not in self.walk.codes and _may_read_state(code.co_filename):
                self.walk.enter(code, frame.f_globals)
                self._note_generators(self.walk.unsteady)
            return None

        def in_import(frame: FrameType, event: str, _: object) -> Any:
            nonlocal importing
            importing = event != "return"
            return in_import

        private.skip_with_callees(on_call)
        private.skip_with_callees(in_import)
        self.walk.start(self.roots)
        self._note_generators({"random": random, "np.random": np.random, **self.walk.unsteady})
        before = sys.gettrace()
        try:
            sys.settrace(on_call)
            yield
        finally:
            sys.settrace(before)
            self._compare()

    def _note_generators(self, candidates: Mapping[str, Any]) -> None:
        for name, each in candidates.items():
            if name not in self._generators and isinstance(each, (*GENERATORS, type(random))):
                self._generators[name] = each, _state(each)

    def _compare(self) -> None:
        self.drawn = [name for name, (each, was) in self._generators.items() if _state(each) != was]
        for table, before in self.walk.tables.items():
            # Inside `functional_call` a module holds borrowed tensors, and gets its own back.
            if any(map(_is_fake, before.values())) and table.is_dotted:
                continue
            now, labels = table.read(), []
            for label in before | dict(now):
                old, new = before.get(label, ABSENT), now.get(label, ABSENT)
                if old is new or (type(old) in (int, float, str, Contents) and _alike(old, new)):
                    continue
                is_read = self.walk.is_read(table, label, new)
                self.changed += [table.name(label)] * is_read
                if is_read or any(map(_is_fake, pytree.tree_leaves(new))):
                    labels.append(label)
            if labels:
                self._undo.append((table, labels))

    def undo(self) -> None:
        """Puts back what was changed and is read, or holds a tensor that has no data."""
        for table, labels in self._undo:
            before = self.walk.tables[table]
            if table.write is not None:
                for label in labels:
                    if label in before or label in table.read():
                        table.write(label, before.get(label, ABSENT))
            elif isinstance(table.holder, set):
                table.holder.intersection_update(before)
                table.holder.update(before)
            elif hasattr(table.holder, "extend"):
                table.holder.clear()
                table.holder.extend(before.values())

    def only_renewed_tensors(self) -> bool:
        """Whether all that it changed is as before, but for the values that a graph computes."""
        for table, labels in self._undo:
            before, now = self.walk.tables[table], table.read()
            for label in labels:
                old, new = before.get(label, ABSENT), now.get(label, ABSENT)
                if self.walk.is_read(table, label, new) and not _alike(old, new):
                    return False
        return True


def _may_read_state(file: str) -> bool:
    return sources.is_users(file) or any(each in file.replace("\\", "/") for each in _LAYERS)


def _state(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    read = getattr(generator, "getstate", None) or getattr(generator, "get_state", list)
    return pickle.dumps(read())


def _is_fake(value: Any) -> bool:
    return isinstance(value, private.fake_tensor.get())


def _alike(old: Any, new: Any) -> bool:
    olds, news = pytree.tree_leaves(old), pytree.tree_leaves(new)
    return len(olds) == len(news) and all(
        a is b or (_is_fake(a) and _is_fake(b)) or token(a) == token(b)
        for a, b in zip(olds, news, strict=True)
    )
