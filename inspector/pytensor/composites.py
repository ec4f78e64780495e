"""Finds the scalar Ops of a `Composite` in the code that is generated for it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from inspector.model import Stage
from inspector.pytensor.graph_to_stage import ApplyNode

# The code of each scalar Op begins with the declaration of its results, which are numbered.
_DECLARED = re.compile(r"\w+ V\d+_tmp(\d+);")
_STORED = re.compile(r".* = V\d+_tmp(\d+);")


def descendants(converted: ApplyNode) -> Iterator[ApplyNode]:
    """The nodes of its inner graph, each followed by those inside it."""
    for each in converted.inner:
        yield each
        yield from descendants(each)


def only_one(converted: ApplyNode) -> ApplyNode | None:
    """The node itself if it is a `Composite`, or else the one `Composite` that it is fused with."""
    if converted.node.op == "Composite":
        return converted
    if not converted.node.op.endswith("Elemwise"):
        return None
    found = [each for each in converted.inner if each.node.op == "Composite"]
    return found[0] if len(found) == 1 else None


def c_statements(
    converted: ApplyNode, lines: Sequence[str], first: int
) -> dict[str, tuple[int, ...]]:
    """The lines of each scalar Op, where `lines` begin at `first`. Empty unless all is clear."""
    if converted.node.op != "Composite":
        return {}
    makers = [each for each in converted.inner for _ in each.apply.outputs]
    found: dict[str, list[int]] = defaultdict(list)
    # An Elemwise repeats the code, in one loop for each kind of strides.
    for start, end in _bodies(lines):
        numbers = _value_numbers(lines[start:end], len(converted.apply.outputs))
        if numbers is None or set(numbers) != set(range(1, len(makers) + 1)):
            return {}
        for line, number in enumerate(numbers, first + start):
            maker = makers[number - 1]
            for each in (maker, *descendants(maker)):
                found[each.node.name].append(line)
    return {name: tuple(numbers) for name, numbers in found.items()}


def _bodies(lines: Sequence[str]) -> Iterator[tuple[int, int]]:
    """From each declaration of the first value, up to the brace that closes its block."""
    for start, line in enumerate(lines):
        if (declared := _DECLARED.fullmatch(line)) and declared[1] == "1":
            depth = 1
            for end in range(start, len(lines)):
                depth += lines[end].count("{") - lines[end].count("}")
                if depth <= 0:
                    yield start, end
                    break


def _value_numbers(body: Sequence[str], results: int) -> list[int] | None:
    """The value that each line works on. The last lines store the results."""
    numbers = [0]
    for line in body[:-results]:
        declared = _DECLARED.fullmatch(line)
        numbers.append(int(declared[1]) if declared else numbers[-1])
    stores = [_STORED.fullmatch(line) for line in body[-results:]]
    return numbers[1:] + [int(each[1]) for each in stores if each] if all(stores) else None


def link_inner_nodes(code: Stage, converted: Sequence[ApplyNode]) -> None:
    """An inner node with no node of its own in `code` becomes an origin of the one around it."""
    shown = {node.origins[0][1]: node for node in code.nodes}
    for outer in converted:
        inner = (each.node.name for each in descendants(outer) if each.node.name not in shown)
        shown[outer.node.name].origins += tuple(("rewritten", name) for name in inner)
