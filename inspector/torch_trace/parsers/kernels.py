"""Inductor's generated module as a graph of kernel launches."""

import re
from dataclasses import dataclass, field

from inspector.model import Node, NodeKind, Stage

_DEFINITION = re.compile(r"(\w+) = async_compile\.\w+\(")
_POINTER = re.compile(r"\b(in_out|in|out)_ptr\d+\b")
_FUNCTION = re.compile(r"\s*def (\w+)\(")
_UNPACK = re.compile(r"([\w, ]+?),? += args$")
_CALL = re.compile(r"(?:(\w+) = )?([\w.]+)\((.*)\)$")
_ALIAS = re.compile(r"(\w+) = (?:reinterpret_tensor\(|copy_\w+\()?(\w+)(\[\d+\])?(?:[,;)]|$)")
_LIBRARY = ("extern_kernels.", "torch.ops.", "aten.", "inductor_ops.", "_quantized.")


@dataclass
class Launch:
    """One call in the wrapper. Buffers go by inductor's names for them."""

    node: Node
    #: True for a library call, such as a matrix product; False for generated code.
    external: bool
    reads: list[str]
    writes: list[str]
    #: The nodes that inductor's own comment names, if it wrote one.
    hinted: list[str]


@dataclass
class Wrapper:
    stage: Stage
    launches: list[Launch] = field(default_factory=list)
    #: The buffer behind each result, or an empty string.
    results: list[str] = field(default_factory=list)


def parse_kernels(name: str, text: str) -> Wrapper:
    return _Reader(name, text).read()


class _Reader:
    def __init__(self, name: str, text: str) -> None:
        self.wrapper = Wrapper(Stage(name, text, [], language="inductor"))
        self.lines = text.split("\n")
        self.definitions: dict[str, tuple[tuple[int, int], list[str]]] = {}
        self.nodes: dict[str, Node] = {}
        self.writer: dict[str, str] = {}
        self.reused: dict[str, str] = {}
        self.views: dict[str, str] = {}
        self.parts: dict[str, list[str]] = {}
        self.hinted: list[str] = []

    def read(self) -> Wrapper:
        function = ""
        lines = enumerate(self.lines, 1)
        for number, line in lines:
            if defined := _DEFINITION.match(line):
                last = next((n for n, text in lines if text.startswith("'''")), number)
                self._define(defined[1], number, last)
            elif opened := _FUNCTION.match(line):
                function = opened[1]
            elif function and function not in ("get_args", "benchmark_compiled_module"):
                self._statement(line.strip(), number, function)
        self.wrapper.stage.nodes = list(self.nodes.values())
        return self.wrapper

    def _define(self, name: str, first: int, last: int) -> None:
        body = "\n".join(self.lines[first:last])
        signature = re.search(r"(?:void\s+kernel|def \w+)\(([^)]*)\)", body)
        roles = _POINTER.findall(signature[1]) if signature else []
        self.definitions[name] = (first, last), roles

    def _statement(self, line: str, number: int, function: str) -> None:
        if hint := re.search(r"Source Nodes: \[(.*?)\]", line):
            self.hinted = hint[1].split(", ")
        code, _, comment = line.partition("#")
        code = code.strip()
        call = _CALL.match(code)
        if unpacked := _UNPACK.match(code):
            for name in re.findall(r"\w+", unpacked[1]):
                node = Node(name, NodeKind.INPUT, "input", spans=((number, number),))
                self.nodes.setdefault(name, node)
                self.writer.setdefault(name, name)
        elif code.startswith("return") and function == "call":
            buffers = map(self._buffer, split_arguments(code[6:].strip()[1:-1]))
            self.wrapper.results = list(buffers)
            inputs = self._writers(self.wrapper.results)
            self.nodes["output"] = Node("output", NodeKind.OUTPUT, "output", inputs)
            self.nodes["output"].spans = ((number, number),)
        elif call and (
            call[2].removesuffix(".run") in self.definitions or call[2].startswith(_LIBRARY)
        ):
            self._launch(call[2].removesuffix(".run"), call[1], split_arguments(call[3]), number)
        elif alias := _ALIAS.match(code):
            new, old, item = alias.groups()
            if "alias" in comment:
                self.parts.setdefault(old, []).append(new)
            elif "reuse" in comment:
                self.reused[new] = self.views.get(old, old)
            elif item and old in self.writer:
                self.writer[new] = self.writer[old]
            elif new != old:
                self.views[new] = self.views.get(old, old)

    def _buffer(self, argument: str) -> str:
        for word in re.findall(r"\w+", argument):
            if word in self.writer or re.fullmatch(r"\w*buf\d+", word):
                return str(self.views.get(word, word))
        return ""

    def _writers(self, buffers: list[str]) -> tuple[str, ...]:
        whole = [part for buffer in buffers for part in self.parts.get(buffer, [buffer])]
        return tuple(dict.fromkeys(self.writer[each] for each in whole if each in self.writer))

    def _launch(self, callee: str, result: str | None, arguments: list[str], number: int) -> None:
        span, roles = self.definitions.get(callee, (None, []))
        reads: list[str] = []
        writes = [result] if result else []
        for position, argument in enumerate(arguments):
            buffer = self._buffer(argument)
            role = roles[position] if position < len(roles) else "in"
            if not buffer:
                continue
            if argument.startswith("out=") or role == "out":
                writes.append(buffer)
            elif role == "in_out":
                earlier = buffer if buffer in self.writer else self.reused.get(buffer, "")
                writes.append(buffer)
                # A buffer that nothing wrote yet is this kernel's own scratch space.
                (reads if earlier in self.writer else writes).append(earlier or buffer)
            else:
                reads.append(buffer)
        if not writes:
            writes = reads[:1]
        op = callee.removeprefix("torch.ops.")
        name = stem = callee if span else re.sub(r"\W", "_", op.removesuffix(".default"))
        copies = 1
        while name in self.nodes:
            copies += 1
            name = f"{stem}#{copies}"
        node = self.nodes[name] = Node(name, NodeKind.OP, op, self._writers(reads))
        node.spans = (span, (number, number)) if span else ((number, number),)
        whole = [part for buffer in reads for part in self.parts.get(buffer, [buffer])]
        self.wrapper.launches.append(Launch(node, span is None, whole, writes, self.hinted))
        self.writer.update(dict.fromkeys(writes, name))
        self.hinted = []


def split_arguments(text: str) -> list[str]:
    """Splits at the commas that no bracket encloses."""
    arguments, depth, start = [], 0, 0
    for mark in re.finditer(r"[()\[\]{},]", text):
        if mark[0] != ",":
            depth += 1 if mark[0] in "([{" else -1
        elif depth == 0:
            arguments.append(text[start : mark.start()].strip())
            start = mark.end()
    return [argument for argument in (*arguments, text[start:].strip()) if argument]
