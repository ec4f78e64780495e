"""Which nodes of inductor's graph each kernel computes.

On a disk-cache hit there is no scheduler to ask, so this follows the data: a buffer that is
returned, or passed to a library call, pins down the node that it holds.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from inspector.model import KernelKind, Node, NodeKind, Stage
from inspector.torch_trace.parsers.graphs import op_name, split_arguments
from inspector.torch_trace.statements import Draft
from inspector.torch_trace.wrappers.launches import Launch, Wrapper

VIEWS = {
    *("view", "reshape", "permute", "expand", "unsqueeze", "squeeze", "slice", "select"),
    *("t", "transpose", "alias", "split", "split_with_sizes", "getitem", "as_strided"),
}


# The nodes that a launch stands for, where it does not go by their name.
_NODES_OF = {
    KernelKind.COPY: ("device_put", "copy"),
    KernelKind.USER: ("triton_kernel_wrapper_mutation", "triton_kernel_wrapper_functional"),
}
_NODES_OF_CALL: dict[str, tuple[str, ...]] = {
    "randint": ("randint", "inductor_seeds"),
    "scatter_reduce": ("scatter_reduce", "scatter_add"),
}


class Step(NamedTuple):
    """What inductor's scheduler runs as one: a library call, or a loop of fused nodes."""

    writes: Sequence[str]
    nodes: Sequence[str]
    external: bool
    #: The versions of its code that were seen being written.
    drafts: Sequence[Draft] = ()


def members(wrapper: Wrapper, graph: Stage, schedule: Sequence[Step]) -> dict[str, set[str]]:
    """By launch. `schedule` is empty if the scheduler was not seen."""
    flow, scheduled = _Flow(wrapper, graph), _scheduled(wrapper.launches, schedule)
    found = {} if schedule else flow.members()
    launched = Counter(launch.node.op for launch in wrapper.launches)
    inner = {node.name for node in graph.nodes if "." in node.name}
    calls = {name: {node} for name, node in flow.external.items()}
    for name in (launch.node.name for launch in wrapper.launches if launch.external):
        calls[name] = scheduled.get(name) or calls.get(name, set())
    library_nodes = set[str]().union(*calls.values())
    for launch in wrapper.launches:
        name, kernel = launch.node.name, launch.node.kernel
        assert kernel is not None
        own = scheduled.get(name, set())
        if launch.external:
            found[name] = calls[name]
        elif in_branch := {f"{kernel.within}.{node}" for node in launch.listed} & inner:
            found[name] = in_branch
        else:
            # Equal kernels share one definition, whose comment is about the first of them.
            own = own or set(launch.listed if launched[launch.node.op] == 1 else ())
            found[name] = (own or found.get(name, set())) - library_nodes
        if kernel.kind == KernelKind.TEMPLATE:
            # A template also claims the nodes that made its operands.
            found[name] -= {node for each in launch.node.inputs for node in found.get(each, ())}
    return found


def placed(launches: Sequence[Launch], schedule: Sequence[Step]) -> dict[int, int]:
    """The index of each step's launch. They pair in order, since several may write one buffer."""
    writers, found, at = _writers(launches), {}, -1
    for index, step in enumerate(schedule):
        # Only a C++ kernel holds several steps.
        start = at if at >= 0 and launches[at].node.op.startswith("cpp_") else at + 1
        later = [i for buffer in step.writes for i in writers[buffer, step.external] if i >= start]
        if later:
            at = found[index] = min(later)
        elif not step.external and start < len(launches) and not launches[start].external:
            # What it writes is used up inside the kernel, so the wrapper has no name for it.
            at = found[index] = start
    return found


def _writers(launches: Sequence[Launch]) -> dict[tuple[str, bool], list[int]]:
    writers: dict[tuple[str, bool], list[int]] = defaultdict(list)
    for index, launch in enumerate(launches):
        # The wrapper does not say which operand a library call mutates.
        for buffer in launch.writes + launch.reads * launch.external:
            writers[buffer, launch.external].append(index)
    return writers


def _scheduled(launches: Sequence[Launch], schedule: Sequence[Step]) -> dict[str, set[str]]:
    writers = _writers(launches)
    found: dict[str, set[str]] = defaultdict(set)
    for index, at in placed(launches, schedule).items():
        step = schedule[index]
        # A mutation also claims the nodes of the launch that filled its buffer.
        fillers = (i for buffer in step.writes for i in writers[buffer, False] if i < at)
        filled = {node for i in fillers for node in found[launches[i].node.name]}
        found[launches[at].node.name] |= set(step.nodes) - filled or set(step.nodes)
    return found


class _Flow:
    def __init__(self, wrapper: Wrapper, graph: Stage) -> None:
        self.launches = wrapper.launches
        self.nodes: dict[str, Node] = {}
        # A graph may go on naming a tensor after an operation has written it in place.
        latest: dict[str, str] = {}
        for node in (each for each in graph.nodes if "." not in each.name):
            inputs = tuple(latest.get(name, name) for name in node.inputs)
            self.nodes[node.name] = replace(node, inputs=inputs)
            if inputs and op_name(node.op).endswith("_"):
                latest[node.inputs[0]] = node.name
        self.by_op: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes.values():
            self.by_op[op_name(node.op).strip("_")].append(node)
        self.writer = {buffer: launch for launch in self.launches for buffer in launch.writes}
        #: By input, the operations that write it. It holds another of them after each launch.
        self.updates: dict[str, set[str]] = {}
        #: Copies into an input of what was already written there, which no kernel makes.
        self.idle: set[str] = set()
        self._find_updates()
        #: The node that each other buffer is known to hold.
        self.holds: dict[str, str] = {}
        self.external: dict[str, str] = {}
        for launch in self.launches:
            if launch.external:
                self._match_external(launch)
        self.library_nodes = set(self.external.values())
        for node in self.nodes.values():
            if node.kind == NodeKind.OUTPUT:
                results = split_arguments(re.sub(r"^[(\[]|[)\]]$", "", node.arguments))
                self._pin(wrapper.results, (latest.get(name, name) for name in results))

    def _base(self, name: str) -> str:
        """The node whose storage a chain of views reads."""
        while (node := self.nodes[name]).inputs and op_name(node.op) in VIEWS:
            if node.inputs[0] not in self.nodes:
                break
            name = node.inputs[0]
        return name

    def _find_updates(self) -> None:
        storage = {name: name for name, node in self.nodes.items() if node.kind == NodeKind.INPUT}
        last: dict[str, str] = {}
        for node in self.nodes.values():
            if not op_name(node.op).endswith("_"):
                continue
            operands = self._tensor_inputs(node)
            if operands and (written := storage.get(self._base(operands[0]))):
                storage[node.name] = written
                is_idle = op_name(node.op) == "copy_" and node.inputs[1:] == (last.get(written),)
                (self.idle if is_idle else self.updates.setdefault(written, set())).add(node.name)
                last[written] = node.name

    def _pin(self, buffers: Iterable[str], names: Iterable[str]) -> None:
        for buffer, name in zip(buffers, names, strict=False):
            launch = self.writer.get(buffer)
            if launch and not launch.external and name in self.nodes and buffer not in self.updates:
                self.holds.setdefault(buffer, name)

    def _tensor_inputs(self, node: Node) -> list[str]:
        known = (self.nodes[name] for name in node.inputs if name in self.nodes)
        return [each.name for each in known if not each.type.startswith("Sym")]

    def _match_external(self, launch: Launch) -> None:
        kind = launch.node.kernel.kind if launch.node.kernel else KernelKind.LIBRARY
        called = op_name(launch.node.op).strip("_")
        wanted = _NODES_OF.get(kind) or _NODES_OF_CALL.get(called, (called,))
        taken = set(self.external.values())
        sources = set(launch.reads)
        sources |= {self.external.get(name, name) for name in launch.node.inputs}

        def evidence(node: Node) -> tuple[int, bool]:
            bases = {self._base(name) for name in self._tensor_inputs(node)}
            aliases = {node.name, *(name for _, name in node.origins)}
            return len(bases & sources), bool(aliases & set(launch.hinted[-1:]))

        candidates = [
            node for name in wanted for node in self.by_op[name] if node.name not in taken
        ]
        if candidates:
            node = max(candidates, key=evidence)
            self.external[launch.node.name] = node.name
            if len(operands := self._tensor_inputs(node)) == len(launch.reads):
                self._pin(launch.reads, operands)

    def members(self) -> dict[str, set[str]]:
        found = {kernel: {name} for kernel, name in self.external.items()}
        claimed = set(self.idle)
        pinned = {self._base(name) for name in self.holds.values()}
        for launch in self.launches:
            if launch.external:
                claimed |= found.get(launch.node.name, set())
                continue
            stored = self._readable(launch, found)
            for name in self.updates.keys() & {*launch.reads, *launch.writes}:
                stored |= {name} | self.updates[name] & claimed
            held = {self.holds[each] for each in launch.writes if each in self.holds}
            targets = set(map(self._base, held))
            stored -= held | targets
            unknown = [each for each in launch.writes if each not in self.holds]
            computable = self._computable(stored) - claimed if unknown else set()
            for buffer in unknown:
                targets |= computable & self.updates.get(buffer, set()) or computable - pinned
            found[launch.node.name] = self._ancestors(targets, stored)
            claimed |= found[launch.node.name]
        return found

    def _readable(self, launch: Launch, found: dict[str, set[str]]) -> set[str]:
        """The nodes whose values this kernel may load instead of computing."""
        stored = set()
        for buffer in launch.reads:
            writer = self.writer.get(buffer)
            if buffer in self.holds:
                stored |= {self.holds[buffer], self._base(self.holds[buffer])}
            elif writer and writer is not launch and writer.node.name in found:
                stored |= found[writer.node.name]
            else:
                stored.add(buffer)
        return stored

    def _is_fusable(self, node: Node) -> bool:
        return (
            node.kind == NodeKind.OP
            and node.name not in self.library_nodes
            and not node.type.startswith("Sym")
        )

    def _computable(self, stored: set[str]) -> set[str]:
        """The nodes that follow from the stored ones, leaving out bare views and constants."""
        known = set(stored)
        dependent = set(stored)
        for node in self.nodes.values():
            inputs = self._tensor_inputs(node)
            if self._is_fusable(node) and known.issuperset(inputs):
                known.add(node.name)
                if not stored or dependent.intersection(inputs):
                    dependent.add(node.name)
        return {n for n in dependent - stored if op_name(self.nodes[n].op) not in VIEWS}

    def _ancestors(self, targets: set[str], stored: set[str]) -> set[str]:
        members: set[str] = set()
        pending = list(targets)
        while pending:
            node = self.nodes[pending.pop()]
            if node.name not in members and node.name not in stored and self._is_fusable(node):
                members.add(node.name)
                pending += self._tensor_inputs(node)
        return members
