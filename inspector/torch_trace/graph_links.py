"""Which earlier node each node of a printed graph came from.

Text replayed from the disk cache has no provenance, and cites the lines of whichever function
filled the cache. The graphs still run in the same order as today's dynamo graph, so they can be
aligned with it.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from inspector.model import Location, Node, NodeKind, Stage
from inspector.torch_trace.parsers.graphs import op_name

_BEAM = 12
_LOOKAHEAD = 12
# The ATen operation at the heart of each call whose name does not give it away.
_CORES = {
    "linear": ("addmm", "mm", "bmm"),
    "matmul": ("mm", "bmm", "mv"),
    "truediv": ("div",),
    "transpose": ("permute",),
    "t": ("permute",),
    "reshape": ("view",),
    "contiguous": ("clone",),
    "getitem": ("slice", "select", "index"),
    "to": ("convert_element_type",),
    "float": ("convert_element_type",),
    "gelu": ("erf", "tanh"),
    "softmax": ("amax", "exp"),
    "layer_norm": ("var_mean", "rsqrt"),
    "conv2d": ("convolution",),
}


@dataclass(frozen=True, slots=True)
class NodeFacts:
    """What a live FX node knows and its printed line does not."""

    stack_trace: str = ""
    #: The dynamo source of the innermost module, or of an input.
    source: str = ""
    #: The node that it was made from: of `dynamo` for `aten`, of `aten` for `backward`.
    origin: str = ""
    is_parameter: bool = False
    #: Autograd's number, which a forward node shares with the nodes of its gradient.
    sequence: int | None = None
    #: Dynamo's names for the call behind the node, after those of the higher-order ones around it.
    call: tuple[str, ...] = ()
    #: The classes of the modules around it, outermost first.
    classes: tuple[str, ...] = ()


def operations(stage: Stage) -> list[Node]:
    return [node for node in stage.nodes if node.kind == NodeKind.OP and "." not in node.name]


def inputs(stage: Stage) -> list[Node]:
    return [node for node in stage.nodes if node.kind == NodeKind.INPUT and "." not in node.name]


def align_forward(
    aten: Stage, dynamo: Stage, input_origins: Mapping[str, str], backward: Stage | None
) -> dict[str, str]:
    """Assigns each ATen operation to a dynamo operation."""
    early = _early_gradients(aten, backward) if backward else []
    moved = {node.name for node in early}
    forward = replace(aten, nodes=[node for node in aten.nodes if node.name not in moved])
    origins = _align_in_order(forward, dynamo, input_origins)
    for name, of in align_backward(replace(aten, nodes=early), forward).items():
        if of in origins:
            origins[name] = origins[of]
    return from_operands(early, origins)


def _early_gradients(aten: Stage, backward: Stage) -> list[Node]:
    """The parts of gradients that the partitioner put at the end of the forward graph."""
    outputs = (n for n in aten.nodes if n.kind == NodeKind.OUTPUT and "." not in n.name)
    returned = Counter(name for output in outputs for name in output.inputs)
    only_saved = {node.name for node in inputs(backward) if returned[node.name] == 1}
    early: list[Node] = []
    for node in reversed(operations(aten)):
        if node.name in only_saved or (
            not returned[node.name] and any(node.name in each.inputs for each in early)
        ):
            early.append(node)
        elif node.op != "aten.copy_.default":  # The copies that close mutations come later still.
            break
    return early[::-1]


def from_operands(nodes: Iterable[Node], origins: Mapping[str, str]) -> dict[str, str]:
    """Adds that a part of a gradient with no line of its own goes with its last operand."""
    found = dict(origins)
    for node in nodes:
        known = [found[name] for name in node.inputs if name in found]
        if known and node.location is None and not node.type.startswith("Sym"):
            found.setdefault(node.name, known[-1])
    return found


def _align_in_order(aten: Stage, dynamo: Stage, input_origins: Mapping[str, str]) -> dict[str, str]:
    """A beam search, which keeps both graphs in their order."""
    # Inner graphs count too: AOTAutograd inlines some, such as a checkpointed function's.
    calls = [n for n in dynamo.nodes if n.kind == NodeKind.OP and not n.type.startswith("Sym")]
    ops = [node for node in operations(aten) if not node.type.startswith("Sym")]
    same_code: dict[str, list[int]] = defaultdict(list)
    for position, call in enumerate(calls):
        same_code[_code(call)].append(position)
    beam = {-1: 0.0}
    trail: list[dict[int, int]] = []
    previous = None
    for op in ops if calls else ():
        read = {input_origins[name] for name in op.inputs if name in input_origins}
        peers = same_code.get(_code(op)) if op.location else None
        scores: dict[int, float] = {}
        came_from: dict[int, int] = {}
        for at, score in beam.items():
            if peers:
                start = bisect_right(peers, at)
                ahead = peers[start : start + _LOOKAHEAD]
            else:
                ahead = list(range(at + 1, min(at + 1 + _LOOKAHEAD, len(calls))))
            for to in ahead if at < 0 else [at, *ahead]:
                total = score + _affinity(op, calls[to], read) + _step(previous, op, calls, at, to)
                if total > scores.get(to, float("-inf")):
                    scores[to], came_from[to] = total, at
        beam = dict(sorted(scores.items(), key=lambda item: -item[1])[:_BEAM])
        trail.append(came_from)
        previous = op
    origins = {}
    at = next(iter(beam))
    # A graph that is all torch's own modules cites no line.
    cites_lines = any(op.location for op in ops)
    for op, came_from in zip(reversed(ops), reversed(trail), strict=False):
        if op.location or not cites_lines:
            origins[op.name] = calls[at].name
        at = came_from[at]
    return origins


def _code(node: Node) -> str:
    return node.location.code if node.location else ""


def _affinity(op: Node, call: Node, read: set[str]) -> float:
    name, called = op_name(op.op), op_name(call.op).strip("_")
    alike = name in (called, called.removeprefix("i"), *_CORES.get(called, ()))
    alike = alike or (len(called) > 4 and called in name)
    if name.startswith("auto_functionalized") and call.op in op.arguments.split(",")[0]:
        return 8
    return 4 * (_code(op) == _code(call)) + 0.5 * alike + 2 * bool(read.intersection(call.inputs))


def _step(previous: Node | None, op: Node, calls: list[Node], at: int, to: int) -> float:
    if previous is None or (op.location is None and at >= 0):
        return -0.1 * (to - at)
    if to == at:
        return 0 if previous.location in (op.location, None) else -6
    # A call ends on a node of its own type, and the next call takes up that node or nothing.
    ends_well = previous.type == calls[at].type
    chained = (previous.name in op.inputs) == (calls[at].name in calls[to].inputs)
    return (1.5 if ends_well else -1) + 0.5 * chained - 0.2 * (to - at - 1)


def replacements(aten: Stage, dynamo: Stage, origins: Mapping[str, str]) -> dict[str, str]:
    """A pattern, such as attention's, leaves a node with no line in the place of several calls."""
    found, kept = dict(origins), set(origins.values())
    vanished: dict[str, str] = {}
    for call in reversed(operations(dynamo)):
        vanished.update(dict.fromkeys(call.inputs if call.name not in kept else (), call.name))
    for op in (each for each in operations(aten) if each.name not in origins):
        made_from = [found[name] for name in op.inputs if name in found]
        replaced = [name for name in made_from if name not in kept]
        replaced += [vanished[name] for name in made_from if name in vanished]
        if replaced and not op.type.startswith("Sym"):
            found[op.name] = replaced[0]
    # Of any other pattern, such as softmax's, only the result has a line.
    served: dict[str, set[str | None]] = defaultdict(set)
    for op in reversed(operations(aten)):
        only = next(iter(served[op.name])) if len(served[op.name]) == 1 else None
        if only and not (op.location or op.type.startswith("Sym")):
            found.setdefault(op.name, only)
        for name in op.inputs:
            served[name].add(found.get(op.name))
    return found


def align_backward(backward: Stage, aten: Stage) -> dict[str, str]:
    """Assigns each backward operation to a forward one that cites the same line.

    A gradient reads the values that its forward operation read, which tells apart the calls on
    one line and the runs of that line.
    """
    forward = operations(aten)
    position = {node.name: index for index, node in enumerate(forward)}
    on_line: dict[Location | None, list[int]] = defaultdict(list)
    users: dict[str, list[int]] = defaultdict(list)
    sizes = {node.name for node in aten.nodes if node.type.startswith("Sym")}
    for index, node in enumerate(forward):
        on_line[node.location].append(index)
        for name in set(node.inputs) - sizes:
            users[name].append(index)
    found: dict[str, int] = {}
    cursor = len(forward)
    gradients = [op for op in operations(backward) if op.name not in position]
    for op in gradients:
        peers = on_line.get(op.location, []) if op.location else []
        if not peers:
            continue
        readers = [index for name in op.inputs for index in users.get(name, ())]
        results = [position[name] for name in op.inputs if name in position and name not in sizes]
        handed_on = [found[name] for name in op.inputs if name in found]
        on_this_line = (
            [index for index in group if forward[index].location == op.location]
            for group in (readers, results, handed_on)
        )
        if candidates := next(filter(None, on_this_line), None):
            cursor = min(candidates, key=lambda index, near=cursor: abs(index - near))  # type: ignore[misc]
        else:
            cursor = peers[max(bisect_right(peers, min(handed_on, default=cursor)) - 1, 0)]
        found[op.name] = cursor
    origins = {name: forward[index].name for name, index in found.items()}
    return origins | {op.name: op.name for op in operations(backward) if op.name in position}


def align_passes(after: Stage, before: Stage) -> dict[str, str]:
    """Inductor's passes keep names. A new node stands for one that vanished from its place."""
    kept = {node.name for node in after.nodes}
    earlier = {node.name: node for node in before.nodes}
    replaced_users: dict[str, list[Node]] = defaultdict(list)
    for node in before.nodes:
        for name in node.inputs if node.name not in kept else ():
            replaced_users[name].append(node)
    origins: dict[str, str] = {}
    for node in after.nodes:
        if node.name in earlier:
            origins[node.name] = node.name
            continue
        sources = [origins[name] for name in node.inputs if name in origins]
        candidates = [earlier[name] for name in sources if name not in kept]
        candidates += [user for name in sources for user in replaced_users[name]]
        if candidates:
            origins[node.name] = max(candidates, key=lambda c: _code(c) == _code(node)).name
    for user in (each for each in reversed(after.nodes) if each.name in origins):
        # A folded constant or a random number has no input to go by, so its user tells.
        was = earlier[origins[user.name]]
        if user.name in earlier:
            gone = [name for name in was.inputs if name not in kept]
            new = [name for name in user.inputs if name not in earlier]
            pairs = dict(zip(new, gone, strict=True)) if len(new) == len(gone) else {}
        else:
            pairs = dict.fromkeys(user.inputs, was.name)
        origins.update({name: of for name, of in pairs.items() if name not in origins})
    return origins
