"""DDP cuts dynamo's graph into buckets and compiles each alone. A stage shows them in a row."""

from collections import defaultdict, deque
from dataclasses import replace

from inspector.model import Kernel, Node, NodeKind, Stage
from inspector.torch_trace.graph_links import operations


class Whole:
    """Dynamo's graph, as the buckets' own copies of its nodes are matched to it."""

    def __init__(self, dynamo: Stage) -> None:
        self._by_name = {node.name: node for node in dynamo.nodes}
        # A bucket renames its operations, but keeps their order.
        self._unclaimed: dict[tuple[str, str], deque[Node]] = defaultdict(deque)
        for node in operations(dynamo):
            self._unclaimed[node.op, node.type].append(node)

    def describe(self, bucket: Stage) -> None:
        """Gives each node what its original knows. Buckets must come in their order."""
        for node in bucket.nodes:
            original = self._by_name.get(node.name)
            if node.kind == NodeKind.OP and "." not in node.name:
                alike = self._unclaimed[node.op, node.type]
                original = alike.popleft() if alike else None
            if original is not None and node.kind != NodeKind.OUTPUT:
                node.location, node.module = original.location, original.module
                node.label, node.mark = original.label or original.name, original.mark
                node.origins, node.layer = (("dynamo", original.name),), original.layer

    @staticmethod
    def joined(parts: list[dict[str, Stage]]) -> dict[str, Stage]:
        """A node's name ends in its bucket's number, as in `addmm@2`."""
        joined: dict[str, Stage] = {}
        for number, stages in enumerate(parts, 1):
            originals = {node.name: node.origins for node in stages.pop("dynamo").nodes}
            for name, part in stages.items():
                note = f"DDP split the graph into {len(parts)} buckets, shown one after another."
                stage = joined.setdefault(name, Stage(name, "", [], part.language, note=note))
                stage.note += f" {part.note}" if part.note not in stage.note else ""
                stage.text += f"# Bucket {number} of {len(parts)}\n"
                above = stage.text.count("\n")
                stage.nodes += (_moved(each, number, above, originals) for each in part.nodes)
                stage.text += part.text.rstrip("\n") + "\n\n"
        return joined


def _moved(
    node: Node, number: int, lines: int, originals: dict[str, tuple[tuple[str, str], ...]]
) -> Node:
    origins = (
        origin
        for stage, name in node.origins
        for origin in (originals[name] if stage == "dynamo" else [(stage, f"{name}@{number}")])
    )
    return replace(
        node,
        name=f"{node.name}@{number}",
        inputs=tuple(f"{name}@{number}" for name in node.inputs),
        spans=tuple((first + lines, last + lines) for first, last in node.spans),
        origins=tuple(origins),
        statements={
            f"{name}@{number}": tuple(line + lines for line in own)
            for name, own in node.statements.items()
        },
        kernel=node.kernel and _renamed(node.kernel, f"@{number}"),
    )


def _renamed(kernel: Kernel, suffix: str) -> Kernel:
    loops = (replace(each, nodes=tuple(n + suffix for n in each.nodes)) for each in kernel.loops)
    unfused = (
        replace(each, other=each.other + suffix, between=tuple(n + suffix for n in each.between))
        for each in kernel.unfused
    )
    return replace(kernel, loops=tuple(loops), unfused=tuple(unfused))
