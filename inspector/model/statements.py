"""A graph as one statement for each value, which is the form that rewrites change."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from inspector.model.graph import Node, NodeKind, Stage
from inspector.model.source import Location

#: Stands in a statement's code for each of its inputs, in order.
HOLE = "\0"
#: Ends the name of a node while another graph's node of that name is in the same graph.
PRIME = "′"
PYTENSOR_STAGES = ("pytensor", "rewritten")
_FX_NAME = re.compile(r"(?<![\w.'\"])\w+(?![\w(]| = )")


@dataclass(frozen=True, slots=True)
class Statement:
    """One node. Two are equal if they give the same name to the same work."""

    name: str
    kind: NodeKind
    op: str = ""
    code: str = ""
    inputs: tuple[str, ...] = ()
    type: str = field(default="", compare=False)
    #: What the user calls an input.
    label: str = field(default="", compare=False)
    #: The operations inside a fused node, or that it works in place.
    note: str = field(default="", compare=False)
    location: Location | None = field(default=None, compare=False)
    #: In a joint graph, the node of `dynamo` that it was traced from. Gradients have none.
    origin: str = field(default="", compare=False)

    def renamed(self, new_name: Callable[[str], str]) -> "Statement":
        return replace(self, name=new_name(self.name), inputs=tuple(map(new_name, self.inputs)))

    def text(self, shown: Callable[[str], str] = str) -> str:
        """As a line of code. `shown` says how to write a name."""
        names = (shown(name).rstrip(PRIME) for name in self.inputs)
        code = re.sub(HOLE, lambda _: next(names, "?"), self.code) or f"{self.op}()"
        named = f"{shown(self.name).rstrip(PRIME)} = " * (self.kind != NodeKind.OUTPUT)
        return named + code

    def __str__(self) -> str:
        return self.text()


#: Statements by name, in their order.
Graph = dict[str, Statement]


def statements(stage: Stage) -> Graph:
    """In PyTensor's stages, a constant stands in its readers, and an inner graph in its node."""
    if stage.name in PYTENSOR_STAGES:
        found = _of_pytensor(stage)
    else:
        lines = stage.text.split("\n")
        is_kernels = stage.name.endswith("kernels")
        found = (_of_launch(n) if is_kernels else _of_fx(n, lines) for n in stage.nodes)
    return {each.name: each for each in found}


def renaming(names: Mapping[str, str]) -> Callable[[str], str]:
    return lambda name: names.get(name, name)


def short_op(op: str) -> str:
    """`aten.add.Tensor` is `add`; an operator of the user's keeps its namespace."""
    parts = re.fullmatch(r"(?:torch\.ops\.)?(\w+)\.(\w+)\.\w+", op)
    if parts is None or parts[1] == "torch":
        return op
    return parts[2] if parts[1] in ("aten", "prims") else f"{parts[1]}.{parts[2]}"


def fused_note(ops: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(map(short_op, ops)))


def _statement(node: Node, code: str = "", inputs: Iterable[str] = (), note: str = "") -> Statement:
    facts = node.type, node.label, note, node.location
    return Statement(node.name, node.kind, node.op, code, tuple(inputs), *facts)


def _line(node: Node, lines: list[str]) -> str:
    number = node.spans[-1][0] if node.spans else 0
    return lines[number - 1].strip() if 0 < number <= len(lines) else ""


def _of_launch(node: Node) -> Statement:
    if node.kind not in (NodeKind.OP, NodeKind.OUTPUT):
        return _statement(node)
    holes = ", ".join(HOLE * len(node.inputs))
    code = f"{node.op}({holes})" if node.kind == NodeKind.OP else f"return {holes}"
    return _statement(node, code, node.inputs, fused_note(node.fused))


def _of_fx(node: Node, lines: list[str]) -> Statement:
    if node.kind == NodeKind.INPUT:
        return _statement(node)
    if node.kind == NodeKind.OUTPUT:
        # Torch puts a comma after the last value only if it prints each on a line.
        values = re.sub(r",\s*", ", ", node.arguments)
        code = "return " + re.sub(r"^[(\[]|(, )?[)\]]$", "", values)
    else:
        code = re.sub(r'^\w+(: "[^"]*")? = ', "", _line(node, lines).partition(";  ")[0])
    # The text of an inner graph, or of one of DDP's buckets, has only the middle of each name.
    named = {name.rpartition(".")[2].partition("@")[0]: name for name in node.inputs}
    inputs = [named[word] for word in _FX_NAME.findall(code) if word in named]
    code = _FX_NAME.sub(lambda word: HOLE if word[0] in named else word[0], code)
    return _statement(node, code.replace("torch.ops.", ""), inputs)


def _of_pytensor(stage: Stage) -> Iterable[Statement]:
    lines, inside = stage.text.split("\n"), defaultdict[str, list[str]](list)
    constants = {node.name: node.label for node in stage.nodes if node.kind == NodeKind.CONSTANT}
    for node in stage.nodes:
        if node.module:
            inside[node.module] += [node.op] * (node.kind == NodeKind.OP)
        elif node.kind == NodeKind.INPUT:
            yield _statement(node)
        elif node.kind != NodeKind.CONSTANT:
            options = f"{{{node.arguments}}}" * bool(node.arguments)
            call = f"{node.op}{options}(" if node.kind == NodeKind.OP else "return "
            line = _line(node, lines).removesuffix(f"  # {node.type}")
            rest = line.removeprefix(f"{node.name} = ").removeprefix(call)
            # A name is the user's, and may hold any character.
            names = "|".join(map(re.escape, sorted(node.inputs, key=len, reverse=True)))
            parts = re.split(rf"(?:^|(?<=, ))({names})(?=[,)\[]|$)", rest) if names else [rest]
            inputs = [name for name in parts[1::2] if name not in constants]
            parts[1::2] = [constants.get(name, HOLE) for name in parts[1::2]]
            yield _statement(node, call + "".join(parts), inputs, fused_note(inside[node.name]))
