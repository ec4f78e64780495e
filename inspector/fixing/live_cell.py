"""The cell that gives a notebook's live objects the edits of a patch."""

import ast
import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from inspector.compat.torch import callables
from inspector.fixing import changes
from inspector.fixing.source import Project
from inspector.fixing.version import device_of
from inspector.observe import cells
from inspector.rerun import reachable
from inspector.rerun.capture import CapturedCall

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def live_cell(
    original: Project, edited: Project, namespace: dict[str, Any], calls: Sequence[CapturedCall]
) -> str:
    """It makes no compiled call and builds no model, so it trains nothing and loses nothing."""
    files = [file for file, text in original.texts.items() if text != edited.texts[file]]
    texts = {file: (original.texts[file].decode(), edited.texts[file].decode()) for file in files}
    definitions = [each for old, new in texts.values() for each in _definitions(old, new)]
    statements = (each.code for each in edited.changes if isinstance(each, changes.Statement))
    lines = [each for each in dict.fromkeys(statements) if not each.startswith(("def ", "@"))]
    lines += dict.fromkeys(_conversions(edited, _paths(namespace, original), calls))
    lines.append("torch.compiler.reset()  # The old graphs would hide the gain.")
    parts = ["" if "torch" in namespace else "import torch", *definitions, "\n".join(lines)]
    parts += (_reminder(file, old, new) for file, (old, new) in texts.items())
    return "%%inspect --apply\n" + "\n\n\n".join(filter(None, parts)) + "\n"


def _top_level(tree: ast.AST) -> Iterator[Any]:
    """The definitions of a cell, also those under an `if` or a `with`."""
    for node in ast.iter_child_nodes(tree):
        yield from [node] if isinstance(node, _DEFINITIONS) else _top_level(node)


def _lines_of(node: Any) -> range:
    return range(min(each.lineno for each in (node, *node.decorator_list)), node.end_lineno + 1)


def _definitions(old: str, new: str) -> Iterator[str]:
    known = set(map(ast.dump, _top_level(ast.parse(old))))
    lines = new.split("\n")
    for node in _top_level(ast.parse(new)):
        if ast.dump(node) not in known:
            own = (cells.as_typed(lines[number - 1]) for number in _lines_of(node))
            yield ast.unparse(node) if node.col_offset else "\n".join(own)


def _reminder(file: str, old: str, new: str) -> str:
    """The other edited lines, which cannot run without building or training a model again."""
    inside = {number for node in _top_level(ast.parse(new)) for number in _lines_of(node)}
    lines = new.split("\n")
    steps = difflib.SequenceMatcher(None, old.split("\n"), lines, False).get_opcodes()
    edited = [
        f"#   {cells.as_typed(lines[index])}"
        for kind, _, _, first, last in steps
        for index in range(first, last)
        if kind != "equal" and index + 1 not in inside and lines[index].strip()
        if not re.match(r"import |torch\.\S*config\.|os\.environ\[", lines[index])
    ]
    heading = f"# Before you run In[{cells.cell_number(file)}] again, give it these lines:"
    return "\n".join([heading, *edited]) if edited else ""


def _paths(namespace: dict[str, Any], project: Project) -> dict[str, Any]:
    """The objects that the cells' variables lead to, by Python expressions."""
    words = set(re.findall(r"\b[A-Za-z]\w*", b"".join(project.texts.values()).decode()))
    roots = {name: value for name, value in namespace.items() if name in words - {"In", "Out"}}
    found = {}
    for path, value in reachable.walk(roots, 1000):
        is_wanted = callable(value) or isinstance(value, torch.optim.Optimizer)
        if is_wanted or reachable.is_own(type(value)):
            spelt = re.sub(r"\.(\d+)\b", r"[\1]", path)
            with suppress(Exception):
                if eval(spelt, dict(roots)) is value:
                    found[spelt] = value
    return found


def _conversions(
    edited: Project, paths: dict[str, Any], calls: Sequence[CapturedCall]
) -> Iterator[str]:
    optimizers = {each for call in calls for each in call.state.of_type(torch.optim.Optimizer)}
    for change in edited.changes:
        if isinstance(change, changes.Dynamic):
            # A module and its `forward` lead to the same wrapper.
            named = {callables.wrapper_of(v): path for path, v in reversed(paths.items())}
            for wrapper, path in named.items():
                if wrapper and id(callables.options_of(wrapper)[0]) in change.backends:
                    yield f"{path} = torch.compile({path}, dynamic=True)"
        elif isinstance(change, changes.TensorRate):
            for path in (p for p, each in paths.items() if any(each is o for o in optimizers)):
                yield _to_tensor(f'{path}.param_groups[0]["lr"]', change.dtype)
        elif isinstance(change, changes.InTensor) and not change.owner:
            yield _to_tensor(change.key, change.dtype)
        elif isinstance(change, changes.InTensor):
            for path, owner in paths.items():
                if change.is_owner(owner) and change.is_buffer:
                    yield _to_buffer(path, change.key, device_of(owner))
                elif change.is_owner(owner):
                    yield _to_tensor(f"{path}.{change.key}", change.dtype)


def _to_tensor(target: str, dtype: str) -> str:
    return f"{target} = torch.as_tensor({target}{changes.dtype_argument(dtype)})"


def _to_buffer(module: str, name: str, device: torch.device) -> str:
    place = "" if device.type == "cpu" else f', device="{device}"'
    value = f'torch.as_tensor(vars({module}).pop("{name}", {module}.{name}){place})'
    return f'{module}.register_buffer("{name}", {value}, persistent=False)'
