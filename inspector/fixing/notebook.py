"""`%%inspect --fix`: the cell runs once, and its compiled calls are then replayed."""

import ast
import linecache
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import libcst as cst
import torch

from inspector.compat.torch import callables
from inspector.fixing import patch, sites
from inspector.fixing.live_cell import live_cell
from inspector.fixing.search import Fixed, Search
from inspector.fixing.source import Project, Source, code
from inspector.model import Journal
from inspector.observe import cells
from inspector.rerun import live_code
from inspector.rerun.capture import Capture

#: The file that `%%time` gives its code, which keeps no source.
_TIMED = "<timed exec>"


class Fixer:
    def __init__(self, shell: Any, file: str, capture: Capture) -> None:
        import_module("torch._dynamo")
        self._shell, self._namespace, self._file = shell, shell.user_ns, file
        self.capture = capture

    def opened(self) -> AbstractContextManager[None]:
        """For around the run and the search."""
        return live_code.swapped(self._with_source())

    def _with_source(self) -> live_code.Swaps:
        """Code for the functions from `%%time` cells that points into those cells' text."""
        waiting, found = live_code.functions_of([_TIMED])[_TIMED], []
        typed = list(enumerate(self._shell.history_manager.input_hist_raw))
        for number, raw in reversed(typed) if waiting else ():
            header, _, body = raw.lstrip().partition("\n")
            if header.split()[:1] != ["%%time"]:
                continue
            file, text = f"<%%time in cell {number}>", self._shell.transform_cell(body)
            with suppress(SyntaxError):
                plain = live_code.codes_in(text, file)
                placed = live_code.codes_in(f"# {header}\n{text}", file)
                for function in list(waiting):
                    name = function.__code__.co_qualname
                    for old, new in zip(plain[name], placed[name], strict=True):
                        if function in waiting and live_code.is_alike(function.__code__, old):
                            waiting.remove(function)
                            found.append((function, new))
                lines = f"# {header}\n{text}".splitlines(True)
                linecache.cache[file] = len(text), None, lines, file
                cells.remember(file, number)
        return found

    def search(
        self, journal: Journal, say: Callable[[str], None], seconds: float | None = None
    ) -> Fixed:
        """Sets the journal's `repair`."""
        original = self._project()
        places = self._places_in_earlier_cells(original)
        places |= {key: made[1:] for key, made in self.capture.compiled_at.items()}
        fixed = Search(original, self.capture, journal, places, say, prefers_live=True).run(seconds)
        journal.repair = fixed.repair
        if fixed.repair.proof:
            cell = live_cell(original, fixed.edited, self._namespace, self.capture.calls)
            journal.repair = replace(
                fixed.repair, patch=patch_of(original, fixed.edited), cell=cell
            )
        return fixed

    def _project(self) -> Project:
        """The cells that still count. One whose names have all been bound again does not."""
        files = [*cells.earlier(self._file), self._file]
        functions, later = live_code.functions_of(files), set[str]()
        ran = {id(each) for call in self.capture.calls for each in call.state.of_type(object)}
        texts, others = {}, {}
        for file in reversed(files):
            text = "".join(linecache.getlines(file))
            with suppress(SyntaxError, ValueError):
                bound = _bound(ast.parse(text))
                if file == self._file or bound - later or ran & set(map(id, functions[file])):
                    texts[file] = text.encode()
                elif not bound:
                    others[file] = text.encode()
                later |= bound
        imported = frozenset(["torch"] if self._namespace.get("torch") is torch else [])
        return Project(dict(reversed(texts.items())), self._file, imported, others)

    def _places_in_earlier_cells(self, project: Project) -> dict[int, tuple[str, int]]:
        """Nothing watched those cells, so a `torch.compile` is matched by the name that it set."""
        places, unmatched = {}, []
        for file, source in project.sources("compile"):
            for node in sites.compiles(source):
                place, compiled = (file, source.places[node].start.line), None
                with suppress(AttributeError):
                    compiled = attrgetter(_name_set_by(source, node))(
                        SimpleNamespace(**self._namespace)
                    )
                if callables.is_compiled(compiled):
                    places[id(callables.options_of(compiled)[0])] = place
                else:
                    unmatched.append(place)
        # In a function or a loop it sets no variable, and is known only if there is no other.
        if len(unmatched) == 1:
            own = (each for each in self.capture.calls if each.position is not None)
            places = {id(each.backend): unmatched[0] for each in own} | places
        return places


def _name_set_by(source: Source, node: cst.CSTNode) -> str:
    """The dotted name, at the top level, of what a use of `torch.compile` makes."""
    parent = source.parents[node]
    scopes = [s for s in source.around(node) if isinstance(s, cst.FunctionDef | cst.ClassDef)]
    if isinstance(parent, cst.Decorator):
        return ".".join(each.name.value for each in reversed(scopes))
    if isinstance(parent, cst.Assign) and not scopes:
        return code(parent.targets[0].target)
    is_method = isinstance(parent, cst.Expr) and isinstance(node, cst.Call) and not scopes
    return code(node.func).removesuffix(".compile") if is_method else ""  # type: ignore[attr-defined]


def _bound(tree: ast.AST) -> set[str]:
    """The variables and the attributes that a cell sets, and the modules that it compiles."""
    found = set()
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found.add(node.name)
        elif (
            isinstance(getattr(node, "ctx", None), ast.Store)
            or getattr(node, "attr", "") == "compile"
        ):
            found.add(ast.unparse(node))
        else:
            found |= _bound(node)
    return found


def patch_of(original: Project, edited: Project) -> str:
    """The difference between two versions of the cells, as the user typed them."""
    old, new = _as_typed(original), _as_typed(edited)
    return patch.unified(old, new, lambda name: f"In[{cells.cell_number(name)}]").decode()


def _as_typed(project: Project) -> Project:
    typed = {
        file: "\n".join(map(cells.as_typed, text.decode().split("\n"))).encode()
        for file, text in project.texts.items()
    }
    return replace(project, texts=typed)
