"""Settings as Python code. The code that is shown is the code that is run and timed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from inspector.compat.torch import configs
from inspector.tuning.subject import Subject


@dataclass
class Recipe:
    """Each setting makes its change to one of these."""

    subject: Subject
    #: For `torch.compile`. None if nothing is compiled.
    keywords: dict[str, Any] | None
    #: Settings of torch's compiler that have no keyword, by their whole names.
    flags: dict[str, object] = field(default_factory=dict)
    #: Statements that come first.
    before: list[str] = field(default_factory=list)
    #: Lists of blocks to compile one by one, in the place of the whole.
    blocks: list[str] = field(default_factory=list)
    compiles_forward: bool = False
    #: A context for each call, and what is made of each `tensor` that it returns.
    around: str = ""
    conversions: list[str] = field(default_factory=list)
    #: Further keyword arguments of each call.
    arguments: dict[str, object] = field(default_factory=dict)

    def set_options(self, options: dict[str, Any]) -> None:
        assert self.keywords is not None
        self.keywords["options"] = self.keywords.get("options", {}) | options

    def option(self, name: str) -> Any:
        return (self.keywords or {}).get("options", {}).get(name)

    @property
    def changes_eager(self) -> bool:
        """Whether a call does anything else with it even when nothing is compiled."""
        is_stored = self.subject.is_in_place or self.subject.result == "model.forward"
        return bool(self.before or self.blocks or self.around or self.arguments or is_stored)

    @property
    def compiles_whole(self) -> bool:
        """Whether the subject itself goes to `torch.compile` with the keywords."""
        return self.keywords is not None and not (self.blocks or self.compiles_forward)

    def keyword_code(self) -> dict[str, str]:
        keywords = dict(self.keywords or {})
        for mode, options in configs.modes().items() if "backend" not in keywords else ():
            if options and options == keywords.get("options"):
                keywords = {"mode": mode} | {k: v for k, v in keywords.items() if k != "options"}
        return {name: literal(value) for name, value in keywords.items()}

    def flag_lines(self) -> list[str]:
        imports = [f"import {name.rpartition('.')[0]}" for name in self.flags]
        return [*dict.fromkeys(imports), *(f"{k} = {literal(v)}" for k, v in self.flags.items())]

    def opening(self) -> list[str]:
        """The statements before the line that compiles."""
        loop = "for block in {}:\n    block.compile({})"
        return [*self.before, *(loop.format(each, self._given()) for each in self.blocks)]

    def compiling(self) -> list[str]:
        given, result = self.subject.given, self.subject.result
        if self.compiles_forward:
            return [f"{result} = torch.compile({given})"]
        if not self.compiles_whole:
            return [] if result == given else [f"{result} = {given}"]
        if self.subject.is_in_place:
            return [f"{given}.compile({self._given()})"]
        return [f"{result} = torch.compile({self._given(given)})"]

    def closing(self) -> list[str]:
        """The statements after it."""
        result, lines = self.subject.result, []
        if self.compiles_forward:
            inner = f"{result}._orig_mod.forward"
            lines.append(f"{result}.forward = torch.compile({self._given(inner)})")
        if self.around or self.conversions:
            called = f"{result}.forward" if self.subject.is_module else result
            lines += ["import functools", self._wrapper(), f"{called} = tuned({called})"]
        return lines

    def code(self) -> str:
        lines = [*self.flag_lines(), *self.opening(), *self.compiling(), *self.closing()]
        if self.arguments:
            given = ", ".join(f"{k}={literal(v)}" for k, v in self.arguments.items())
            lines.append(f"{self.subject.entry}(..., {given})")
        return "\n".join(lines) or f"# Call `{self.subject.result}` without torch.compile."

    def run(self) -> Callable[..., Any]:
        """Runs the code, and gives the callable. The flags hold for that callable alone."""
        self.subject.uncompile()
        scope = {"torch": torch, **_objects_in(self.keywords), **self.subject.scope}
        with configs.scoped(self.flags):
            exec("\n".join([*self.opening(), *self.compiling(), *self.closing()]), scope)
        called: Callable[..., Any] = eval(self.subject.entry, scope)
        arguments = self.arguments
        return (
            (lambda *args, **kwargs: called(*args, **kwargs | arguments)) if arguments else called
        )

    def _given(self, *first: str) -> str:
        return ", ".join([*first, *(f"{k}={v}" for k, v in self.keyword_code().items())])

    def _wrapper(self) -> str:
        body = ["result = call(*args, **kwargs)"]
        if self.around:
            body = [f"with {self.around}:", f"    {body[0]}"]
        each = reduce(lambda inner, outer: outer.replace("tensor", inner), self.conversions)
        body.append(
            f"return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: {each}, result)"
        )
        return "\n".join(
            [
                "def tuned(call):",
                "    @functools.wraps(call, updated=())",
                "    def tuned_call(*args, **kwargs):",
                *(f"        {line}" for line in body),
                "    return tuned_call",
            ]
        )


def literal(value: object) -> str:
    """A value as code. A function or any other object goes by its name."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, str):
        return f'"{value}"' if re.fullmatch(r"[\w.,:-]*", value) else repr(value)
    if isinstance(value, int | float | None):
        return repr(value)
    name = re.sub(r"\W", "_", getattr(value, "__name__", type(value).__name__))
    return f"torch.compiler.{name}" if getattr(torch.compiler, name, None) is value else name


def _objects_in(value: object) -> dict[str, object]:
    """What `literal` gives by name."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return {name: held for item in items for name, held in _objects_in(item).items()}
    return {} if isinstance(value, str | int | float | None) else {literal(value): value}
