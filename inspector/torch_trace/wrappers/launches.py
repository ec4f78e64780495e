"""The launches of a wrapper, joined by the buffers that they write and read."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat

from inspector.model import Kernel, KernelKind, Node, NodeKind, Stage
from inspector.torch_trace.wrappers.definitions import Access, Definition

COPY = "copy_"
_COLLECTIVES = re.compile(r"_?c10d|symm_mem\.|_dtensor\.")

#: The buffers that one argument may be. After a branch there can be several.
Buffers = tuple[str, ...]


@dataclass
class Launch:
    """One call in the wrapper. Buffers go by inductor's names for them."""

    node: Node
    #: True if it stands for one node of the graph, and is not code fused from several.
    external: bool
    reads: list[str]
    writes: list[str]
    #: The nodes that the comment on the call names, and those that its definition lists.
    hinted: list[str]
    listed: frozenset[str]


@dataclass
class Wrapper:
    stage: Stage
    launches: list[Launch] = field(default_factory=list)
    #: The buffer behind each result, or an empty string.
    results: list[str] = field(default_factory=list)


class Launches:
    """Builds a `Wrapper` from statements in the order in which they run."""

    def __init__(self, name: str, text: str) -> None:
        self.wrapper = Wrapper(Stage(name, text, [], language="inductor"))
        self.lines = text.split("\n")
        self.definitions: dict[str, Definition] = {}
        #: The function that is being read, and the buffers that decide whether it runs.
        self.within = ""
        self.conditions: Buffers = ()
        self._names: set[str] = set()
        self._writer: dict[str, str] = {}
        self._reused: dict[str, Buffers] = {}
        self._parts: dict[str, list[str]] = {}

    def add_input(self, name: str, line: int) -> None:
        self._writer[name] = self._add(Node(name, NodeKind.INPUT, "input", spans=((line, line),)))

    def add_output(self, results: Sequence[Buffers], span: tuple[int, int]) -> None:
        self.wrapper.results = [each[0] if len(each) == 1 else "" for each in results]
        self._add(Node("output", NodeKind.OUTPUT, "output", self._writers(chain(*results))))
        self.wrapper.stage.nodes[-1].spans = (span,)

    def derived(self, name: str, bases: Buffers, line: int) -> Buffers:
        """What a variable stands for. Only inductor's comment tells a view from a new buffer."""
        remark = re.search(r"(?:#|//) (alias|reuse)", self.lines[line - 1])
        if remark is None or not bases:
            return bases
        if remark[1] == "alias":
            self._parts.setdefault(bases[0], []).append(name)
        else:
            self._reused[name] = bases
        return (name,)

    def add_kernel(self, name: str, arguments: Sequence[Buffers], line: int) -> None:
        definition = self.definitions[name]
        reads: list[str] = []
        writes: list[str] = []
        accesses = chain(definition.accesses, repeat(Access.READ))
        for buffers, access in zip(arguments, accesses, strict=False):
            for buffer in buffers:
                earlier = [buffer] if self._is_written(buffer) else self._reused.get(buffer, ())
                if access == Access.UPDATE:
                    reads += filter(self._is_written, earlier)
                # What nothing has written yet can only be a result, or scratch space.
                is_read = access == Access.READ and self._is_written(buffer)
                (reads if is_read else writes).append(buffer)
        node = Node(name, NodeKind.OP, name, spans=definition.spans, kernel=definition.kernel)
        self._launch(node, reads, writes, line, definition.nodes)

    def add_library_call(self, op: str, reads: Buffers, writes: Buffers, line: int) -> None:
        kind = KernelKind.COLLECTIVE if _COLLECTIVES.match(op) else KernelKind.LIBRARY
        kernel = Kernel(KernelKind.COPY if op == COPY else kind)
        node = Node(re.sub(r"\W", "_", op.removesuffix(".default")), NodeKind.OP, op, kernel=kernel)
        # With no result, it works in place: on its empty operands, or else on the first.
        blank = [each for each in reads if not self._is_written(each)]
        self._launch(node, list(reads), list(writes or blank or reads[:1]), line, frozenset())

    def _launch(
        self, node: Node, reads: list[str], writes: list[str], line: int, listed: frozenset[str]
    ) -> None:
        assert node.kernel is not None
        node.kernel = replace(node.kernel, within=self.within)
        # A write into a buffer that holds data may leave some of it, as a scatter does.
        node.inputs = self._writers([*reads, *writes, *self.conditions])
        external = not node.spans or node.kernel.kind == KernelKind.USER
        node.spans += ((line, line),)
        whole = list(self._whole(reads))
        self.wrapper.launches.append(
            Launch(node, external, whole, writes, self._hint(line), listed)
        )
        self._writer.update(dict.fromkeys(writes, self._add(node)))

    def _add(self, node: Node) -> str:
        stem, copies = node.name, 1
        while node.name in self._names:
            copies += 1
            node.name = f"{stem}#{copies}"
        self._names.add(node.name)
        self.wrapper.stage.nodes.append(node)
        return node.name

    def _hint(self, line: int) -> list[str]:
        launches = self.wrapper.launches
        start = max(launches[-1].node.spans[-1][1] if launches else 0, line - 12, 0)
        hints = re.findall(r"Source Nodes: \[(.*?)\]", "\n".join(self.lines[start:line]))
        return hints[-1].split(", ") if hints else []

    def _is_written(self, buffer: str) -> bool:
        return buffer in self._writer or buffer in self._parts

    def _whole(self, buffers: Iterable[str]) -> Iterator[str]:
        """A concatenation is never written as such, only through its parts."""
        for buffer in buffers:
            is_pieced = buffer in self._parts and buffer not in self._writer
            yield from self._whole(self._parts[buffer]) if is_pieced else [buffer]

    def _writers(self, buffers: Iterable[str]) -> tuple[str, ...]:
        written = (each for each in self._whole(buffers) if each in self._writer)
        return tuple(dict.fromkeys(self._writer[each] for each in written))
