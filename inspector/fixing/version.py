"""An edited project, as a variant of the running program."""

import ast
import linecache
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import decode_source
from itertools import chain
from types import CodeType, FunctionType
from typing import Any

import torch

from inspector.compat.torch import configs
from inspector.fixing import changes
from inspector.fixing.source import Project
from inspector.observe.patches import overlaid
from inspector.rerun import live_code
from inspector.rerun.capture import CapturedCall
from inspector.rerun.variant import Variant


class Program:
    """The unedited project, and its functions as they exist after the run."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.functions: Mapping[str, list[FunctionType]] = live_code.functions_of(project.texts)

    def scopes_of(self, file: str) -> list[dict[str, Any]]:
        """Its globals. A script that is also imported has two sets."""
        functions = self.functions.get(file, ())
        return list({id(each.__globals__): each.__globals__ for each in functions}.values())

    def holders(self, change: changes.InTensor, call: CapturedCall) -> list[Any]:
        """The objects that a call can reach and that have the number, or else its globals."""
        if not change.owner:
            return self.scopes_of(change.file)
        return list(filter(change.is_owner, call.state.of_type(object)))


class Version(Variant):
    def __init__(self, program: Program, project: Project) -> None:
        self.program, self.project = program, project
        original = program.project.texts
        self.edited = {file: text for file, text in project.texts.items() if text != original[file]}
        self._swaps = [
            swap
            for file, text in self.edited.items()
            for swap in live_code.swaps(program.functions.get(file, []), original[file], text, file)
        ]
        self._lines = {
            file: (len(text), None, decode_source(text).splitlines(True), file)
            for file, text in self.edited.items()
        }
        #: By file, each set of globals with the names that the new statements add to it.
        self._added = {
            file: [
                (scope, {} if "torch" in scope else {"torch": torch})
                for scope in program.scopes_of(file)
            ]
            for file in self.edited
        }
        self._settings: list[tuple[str, CodeType]] = []
        for each in self.of_kind(changes.Statement):
            self._take(each)
        self._rates: dict[Any, torch.Tensor] = {}
        is_converted = self.of_kind(changes.Conversion | changes.InTensor | changes.TensorRate)
        self.changes_program = bool(self._swaps or is_converted)

    def of_kind(self, kind: Any) -> list[Any]:
        return [each for each in self.project.changes if isinstance(each, kind)]

    def _take(self, statement: changes.Statement) -> None:
        """A setting is made around each call. A function is defined once, since guards check it."""
        node = ast.parse(statement.code).body[0]
        if statement.code.startswith("os.environ["):
            return  # It is read when a callable is compiled, and so comes with a `Dynamic`.
        if not isinstance(node, ast.FunctionDef):
            self._settings.append((statement.file, compile(statement.code, "<setting>", "exec")))
            return
        tree = ast.parse(self.project.texts[statement.file])
        tree.body = [each for each in tree.body if getattr(each, "name", "") == node.name]
        for scope, names in self._added[statement.file]:
            with overlaid(scope, {**names, node.name: None}):
                exec(compile(tree, statement.file, "exec"), scope)
                names[node.name] = scope[node.name]

    @contextmanager
    def in_force(self, call: CapturedCall) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(overlaid(linecache.cache, self._lines))
            for scope, names in chain(*self._added.values()):
                stack.enter_context(overlaid(scope, names))
            stack.enter_context(live_code.swapped(self._swaps))
            if self._settings:
                stack.enter_context(configs.restored())
            imported: dict[str, Any] = {"torch": torch}
            for file, code in self._settings:
                for _, names in self._added[file] or [({}, {})]:
                    imported |= names
                    exec(code, imported)
            self._convert_numbers(call)
            yield

    def _convert_numbers(self, call: CapturedCall) -> None:
        """The past state that is in place takes all this back when it leaves."""
        for change in self.of_kind(changes.InTensor):
            for holder in self.program.holders(change, call):
                values = vars(holder) if change.owner else holder
                if type(values.get(change.key)) in (int, float):
                    values[change.key] = changes.in_tensor(values[change.key], change.dtype)
                    if change.is_buffer:
                        tensor = values.pop(change.key).to(device_of(holder))
                        holder.register_buffer(change.key, tensor, persistent=False)
        for change in self.of_kind(changes.TensorRate):
            for optimizer in call.state.of_type(torch.optim.Optimizer):
                (group,) = optimizer.param_groups
                rate = self._rates.setdefault(optimizer, changes.in_tensor(0.0, change.dtype))
                group["lr"] = rate.fill_(group["lr"])

    def options(self, call: CapturedCall) -> Mapping[str, Any]:
        is_dynamic = any(
            id(call.backend) in each.backends for each in self.of_kind(changes.Dynamic)
        )
        return {"dynamic": True} if is_dynamic else {}

    def conversions(self, call: CapturedCall) -> list[tuple[str, str]]:
        own = (each for each in self.of_kind(changes.Conversion) if each.position == call.position)
        return [(each.name, each.code) for each in own]

    def converting(self, call: CapturedCall, fn: Callable[..., Any]) -> Callable[..., Any]:
        own = [
            (name, compile(code, "<conversion>", "exec")) for name, code in self.conversions(call)
        ]
        if not own:
            return fn
        names = call.positional

        def converted(*args: Any, **kwargs: Any) -> Any:
            positional = dict(zip(names, args, strict=True))
            for name, code in own:
                given = positional if name in positional else kwargs
                if name in given:
                    exec(code, scope := {"torch": torch, "_0": given[name]})
                    given[name] = scope["_0"]
            return fn(*positional.values(), **kwargs)

        return converted

    def as_before(self, name: str, value: Any) -> Any:
        endings = [f"{each.key}` after the call" for each in self.of_kind(changes.InTensor)]
        endings += ["['lr']` after the call" for _ in self.of_kind(changes.TensorRate)]
        is_number = name.endswith(tuple(endings)) and torch.is_tensor(value) and not value.dim()
        return value.item() if is_number else value


def device_of(module: torch.nn.Module) -> torch.device:
    """Where a buffer would be, had it moved with its module."""
    tensors = (*module.parameters(), *module.buffers())
    return tensors[0].device if tensors else torch.device("cpu")
