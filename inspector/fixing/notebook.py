"""`%%inspect --fix`: a cell is run again in this process, and each run is undone."""

import ast
import linecache
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import import_module
from io import StringIO
from typing import Any

import torch
from IPython.utils.capture import capture_output

from inspector import program
from inspector.analysis.remedies.base import listed
from inspector.errors import InspectorError
from inspector.fixing.history import History, Names, Statement
from inspector.model import Repair
from inspector.observe import cells, hub
from inspector.observe.patches import Patches, overlaid
from inspector.observe.values import error_text
from inspector.recording import observed
from inspector.rerun import reachable
from inspector.rerun.fix import patch
from inspector.rerun.fix.cell_state import CellState
from inspector.rerun.fix.edits.base import Project
from inspector.rerun.fix.printed import Printed
from inspector.rerun.fix.runs import Run
from inspector.rerun.fix.search import Search, Unprovable
from inspector.rerun.fix.summary import summarize
from inspector.rerun.fix.watcher import Watcher


class _TooManyCalls(BaseException):
    """An edit has made a loop longer, and perhaps endless."""


def repair_cell(shell: Any, file: str, say: Callable[[str], None]) -> Repair:
    """Leaves everything as it was before the cell, which has yet to run for real."""
    try:
        notebook = _Notebook(shell, file)
        repair, edited, _ = Search(notebook, notebook.original, say).repair()
    except InspectorError as error:
        return Repair(note=f"No fix was looked for: {error}.")
    if repair.proof is None:
        return repair
    old, new = _as_typed(notebook.original), _as_typed(edited)
    diff = patch.unified(old, new, lambda name: f"In[{cells.cell_number(name)}]")
    return replace(repair, patch=diff.decode(), cell=notebook.mended_cell(edited))


class _Notebook:
    name = "the cell"
    shares_binaries = True

    def __init__(self, shell: Any, file: str) -> None:
        import_module("torch._dynamo")
        self._shell, self._namespace = shell, shell.user_ns
        texts = {name: "".join(linecache.getlines(name)) for name in [*cells.earlier(file), file]}
        self._code = compile(texts[file], file, "exec", dont_inherit=True)
        earlier = {name: text for name, text in texts.items() if name != file}
        used = {each.file for each in History(earlier, self._namespace).live(Names.of(self._code))}
        editable = {name: text.encode() for name, text in texts.items() if name in {*used, file}}
        imported = frozenset(["torch"] * (self._namespace.get("torch") is torch))
        self.original = Project(editable, file, imported)
        self._history = self._history_of(self.original)
        self._snapshots: dict[object, CellState] = {}
        self._most_calls: dict[object, int] = {}

    def _history_of(self, project: Project) -> History:
        earlier = {f: text.decode() for f, text in project.texts.items() if f != project.main}
        return History(earlier, self._namespace)

    def _changed(self, edited: Project) -> list[Statement]:
        return self._history_of(edited).changed_from(self._history)

    def steps(self, edited: Project) -> frozenset[object]:
        known = {each.key for each in self._history.statements if each.names.binds or each.alters}
        return frozenset(each.key for each in self._changed(edited) if each.key in known)

    def _prelude(self, project: Project, edited: Project) -> list[Statement]:
        keys = {each.key for each in self._changed(project)} | self.steps(edited)
        return self._history_of(project).to_rerun(keys, Names.of(self._code))

    def run(self, project: Project, edited: Project) -> Run:
        prelude, steps = self._prelude(project, edited), self.steps(edited)
        if stuck := next((each for each in prelude if not each.can_rerun), None):
            at = f"In[{cells.cell_number(stuck.file)}] line {stuck.node.lineno}"
            return Run(f"would need {at} to run again, which is more than a definition")
        if steps not in self._snapshots:
            self._snapshots = {steps: self._snapshot(self._prelude(self.original, edited))}
        lines = {
            file: (len(text), None, text.decode().splitlines(True), file)
            for file, text in project.texts.items()
        }
        with self._snapshots[steps].restored(), overlaid(linecache.cache, lines):
            run = self._observe(project, prelude, self._most_calls.get(steps))
        if project is self.original:
            self._most_calls[steps] = len(run.transcript.calls)
        return run

    def _snapshot(self, prelude: list[Statement]) -> CellState:
        used = [Names.of(self._code), *(each.names for each in prelude)]
        names = sorted({name for each in used for name in each.reads | each.late})
        roots = {name: self._namespace[name] for name in names if name in self._namespace}
        in_graph = [name for name, v in roots.items() if isinstance(v, torch.Tensor) and v.grad_fn]
        if in_graph and "backward" in reachable.names_in(self._code):
            raise Unprovable(
                f"`{in_graph[0]}` has an autograd graph, which only one run can use; make it in "
                "the cell"
            )
        snapshot = CellState(self._namespace, roots)
        if snapshot.iterators:
            raise Unprovable(
                f"`{next(iter(snapshot.iterators))}` is an iterator, which cannot be rewound for "
                "another run; make it in the cell"
            )
        return snapshot

    def _observe(self, project: Project, prelude: list[Statement], most_calls: int | None) -> Run:
        def count(number: int) -> None:
            if most_calls is not None and number > most_calls:
                raise _TooManyCalls

        watcher, printed, stdout = Watcher(count), Printed(), StringIO()
        text = project.texts[project.main].decode()
        with capture_output(), observed(fresh=True) as journal, hub.only(journal):
            with Patches() as patches:
                printed.install(patches)
                patches.enter_context(redirect_stdout(stdout))
                patches.enter_context(watcher.watching())
                try:
                    for statement in prelude:
                        self._execute(statement.compiled())
                    tree = self._shell.transform_ast(ast.parse(text))
                    self._execute(self._shell.compile(tree, project.main, "exec"))
                except _TooManyCalls:
                    return Run("makes more compiled calls than before")
                except (Exception, SystemExit) as error:
                    return Run(f"fails with {error_text(error, lines=1)}{program.where(error)}")
            watcher.transcript.printed = {"stdout": stdout.getvalue(), **printed.texts()}
            own = Names.of(self._code)
            watcher.read_variables(_among(self._namespace, own.reads | own.late | own.binds))
            return summarize(journal, watcher)

    def _execute(self, code: Any) -> None:
        with self._shell.builtin_trap:
            exec(code, self._shell.user_global_ns, self._namespace)

    def mended_cell(self, edited: Project) -> str:
        """What the proof ran. Its caches must be cold, or old graphs would hide the gain."""
        prelude = self._prelude(edited, edited)
        texts = {file: text.decode() for file, text in edited.texts.items()}
        assigned = (
            s.names.binds for s in prelude if isinstance(s.node, ast.Assign | ast.AnnAssign)
        )
        remade = listed(list(dict.fromkeys(name for each in assigned for name in sorted(each))))
        parts = [each.text(texts[each.file]) for each in prelude]
        parts.append(texts[edited.main].partition("\n")[2].strip("\n"))
        warning = f"# This makes {remade} anew, without the changes of earlier cells.\n"
        return f"%%inspect --fresh\n{warning * bool(remade)}" + _typed("\n\n".join(parts))


def _among(namespace: Mapping[str, object], names: frozenset[str]) -> dict[str, object]:
    return {name: namespace[name] for name in sorted(names) if name in namespace}


def _typed(text: str) -> str:
    return "\n".join(map(cells.as_typed, text.split("\n")))


def _as_typed(project: Project) -> Project:
    return replace(
        project, texts={f: _typed(t.decode()).encode() for f, t in project.texts.items()}
    )
