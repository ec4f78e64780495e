"""Reads the boundaries between the loops of a finished schedule, and the data that crosses them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from inspector.compat.torch import fusion_verdicts, statements
from inspector.compat.torch.fusion_verdicts import Verdict, Verdicts, inner_loops
from inspector.model import Buffer, Loop, UnfusedKind
from inspector.model.fusion import total
from inspector.observe.upstream import Private
from inspector.torch_trace.fusions import Boundary, Fusions, kind_of

_part_of_result = Private("torch._inductor.ir", "MultiOutput")
_ordering = Private("torch._inductor.dependencies", "WeakDep")
_short_dtypes = Private("torch.utils._dtype_abbrs", "dtype_abbrs")
#: The scheduler's check that leaves a node out of every pair.
_NEVER_PAIRED = "Scheduler.unfusable_node"


class _Link(NamedTuple):
    """One operation's dependence on another."""

    writer: Any
    reader: Any
    dependence: Any
    #: The buffer that the writer fills. The reader's is another if this is a part of it.
    buffer: str


def read(graph: Any, steps: Sequence[Any]) -> Fusions:
    """`steps` holds the scheduler's groups that do any work, in their order."""
    verdicts = fusion_verdicts.of(graph.scheduler)
    assert verdicts is not None
    return _Reader(graph, steps, verdicts).fusions()


class _Reader:
    def __init__(self, graph: Any, steps: Sequence[Any], verdicts: Verdicts) -> None:
        self._graph, self._scheduler, self._verdicts = graph, graph.scheduler, verdicts
        self._results = {*graph.get_output_names(), *graph.graph_inputs}
        self._part, self._ordering = _part_of_result.get(), _ordering.get()
        self._dtypes = _short_dtypes.get()
        #: The step and the group of each loop.
        self._loops = [
            (step, loop)
            for step, group in enumerate(steps)
            for loop in (inner_loops(group) if group.get_name() in verdicts.split else [group])
            if not isinstance(getattr(loop, "node", None), self._part)
        ]
        #: By operation, its loop and which inner loop of that it is in.
        self._places = {
            operation.get_name(): (index, inner)
            for index, (_, loop) in enumerate(self._loops)
            for inner, part in enumerate(inner_loops(loop) or [loop])
            for operation in part.get_nodes()
        }

    def fusions(self) -> Fusions:
        pairs: dict[tuple[int, int], list[_Link]] = defaultdict(list)
        for link in self._links():
            start, end = (self._places[each.get_name()] for each in (link.writer, link.reader))
            # Any other link waits only for a side effect, or for a size that depends on data.
            is_real = start[0] == end[0] or self._moves_data(link) or _mutates(link.reader)
            if start != end and is_real:
                pairs[start[0], end[0]].append(link)
        for first, second in pairwise(range(len(self._loops))):
            if not (self._group(first).is_extern() or self._group(second).is_extern()):
                pairs.setdefault((first, second), [])
        loops = [(step, self._describe(group)) for step, group in self._loops]
        return Fusions(loops, [self._boundary(*pair, pairs[pair]) for pair in sorted(pairs)])

    def _group(self, loop: int) -> Any:
        return self._loops[loop][1]

    def _links(self) -> Iterator[_Link]:
        for reader in (each for _, group in self._loops for each in group.get_nodes()):
            for dependence in reader.read_writes.reads:
                for writer, buffer in self._writers(dependence.name):
                    yield _Link(writer, reader, dependence, buffer)

    def _writers(self, name: str) -> Iterator[tuple[Any, str]]:
        """Looks through what launches nothing: concatenations, and the parts of a result."""
        operation = getattr(self._scheduler.name_to_buf.get(name), "defining_op", None)
        if operation is None:
            return
        if operation.get_name() in self._places:
            yield operation, name
            return
        for source in operation.read_writes.reads:
            for writer, part in self._writers(source.name):
                yield writer, name if isinstance(operation.node, self._part) else part

    def _boundary(self, first: int, second: int, links: list[_Link]) -> Boundary:
        verdict = self._verdict(first, second, links)
        kind = verdict.kind or kind_of(verdict.reason, self._mismatch(links), bool(links))
        by_buffer: dict[str, list[_Link]] = defaultdict(list)
        for link in filter(self._moves_data, links):
            by_buffer[link.buffer].append(link)
        buffers = tuple(map(self._buffer, by_buffer.values()))
        return Boundary(first, second, kind, verdict.reason, buffers, is_needed=bool(links))

    def _verdict(self, first: int, second: int, links: list[_Link]) -> Verdict:
        one, other = self._group(first), self._group(second)
        if first == second:
            return Verdict(type(one).__name__, UnfusedKind.INNER_LOOPS)
        ends = links[0][:2] if links else (one.get_nodes()[0], other.get_nodes()[0])
        names = [operation.get_name() for operation in ends]
        # Independent loops may have changed places since they were compared.
        verdict = self._verdicts.on(*names) or (None if links else self._verdicts.on(*names[::-1]))
        if one.is_extern() or other.is_extern():
            return Verdict(verdict.reason if verdict else _NEVER_PAIRED, UnfusedKind.LIBRARY)
        if links and all(link.buffer != link.dependence.name for link in links):
            return Verdict(verdict.reason if verdict else _NEVER_PAIRED, UnfusedKind.CONCATENATION)
        if verdict:
            return verdict
        # Only groups that use a common buffer are compared.
        is_related = links or one.used_buffer_names() & other.used_buffer_names()
        return Verdict("", UnfusedKind.NOT_TRIED if is_related else UnfusedKind.NO_SHARED_DATA)

    def _mismatch(self, links: list[_Link]) -> UnfusedKind | None:
        """How a read differs from the write that it depends on, which torch does not say."""
        found = set(map(self._mismatch_of, links))
        firmest_first = (
            *(UnfusedKind.MUTATION, UnfusedKind.INDIRECT, UnfusedKind.CONCATENATION),
            *(UnfusedKind.REDUCTION, UnfusedKind.SIZES, UnfusedKind.ORDER),
        )
        return next((kind for kind in firmest_first if kind in found), None)

    def _mismatch_of(self, link: _Link) -> UnfusedKind | None:
        read, write = link.dependence, _write(link)
        if not _is_indexed(read):
            if not _mutates(link.reader):
                return None
            # Overwriting each element right after it was read is no obstacle.
            writes = filter(_is_indexed, link.reader.read_writes.writes)
            reads = filter(_is_indexed, link.writer.read_writes.reads)
            targets = {self._real(name) for name in link.reader.get_buffer_names()}
            used = {(each.index, each.size) for each in reads if self._real(each.name) in targets}
            is_in_step = used == {(each.index, each.size) for each in writes}
            return None if is_in_step else UnfusedKind.MUTATION
        if link.buffer != read.name:
            return UnfusedKind.CONCATENATION
        if read.is_indirect():
            return UnfusedKind.INDIRECT
        if write is None or (read.index, read.size) == (write.index, write.size):
            return None
        if _mutates(link.writer) and write.is_indirect():
            return UnfusedKind.MUTATION
        if link.writer.is_reduction():
            return UnfusedKind.REDUCTION
        steps = [self._number(prod(each.size)) for each in (read, write)]
        if None in steps:
            return None
        return UnfusedKind.ORDER if steps[0] == steps[1] else UnfusedKind.SIZES

    def _moves_data(self, link: _Link) -> bool:
        """Other links only keep an order, or go through scratch space of the kernel's own."""
        if isinstance(link.dependence, self._ordering):
            return False
        if link.reader.is_extern():
            return bool(self._operands(link))
        is_kept = self._real(link.buffer) not in self._graph.removed_buffers
        return is_kept and self._real(link.dependence.name) in self._loaded(link.reader)

    def _loaded(self, operation: Any) -> set[str]:
        return set(map(self._real, operation.node.get_read_names()))

    def _operands(self, link: _Link) -> list[Any]:
        """The views of a buffer that a library call is given."""
        given = [*link.reader.node.inputs, *getattr(link.reader.node, "constant_args", ())]
        flat = (each for item in given for each in (item if isinstance(item, list) else [item]))
        named = (each for each in flat if hasattr(each, "maybe_get_name"))
        wanted = self._real(link.dependence.name)
        return [each for each in named if self._real(each.maybe_get_name()) == wanted]

    def _buffer(self, links: list[_Link]) -> Buffer:
        link, name = links[0], self._real(links[0].buffer)
        tensor = self._graph.try_get_buffer(name)
        if tensor is None or not tensor.has_tensor_output():
            return Buffer(name)
        whole, write = self._elements(name), _write(link)
        written = whole if write is None else _at_most(self._touched(write), whole)
        if link.reader.is_extern():
            sizes = [each.get_numel() for each in self._operands(link)]
            read = total(map(self._number, sizes))
        else:
            read = total(map(self._touched, {each.dependence for each in links}))
        source = self._real(link.dependence.name)
        if source != name:
            # Which parts of a concatenation are read is known only if all of it is.
            needed = self._elements(source)
            read = whole if read is not None and needed is not None and read >= needed else None
        dtype = tensor.get_dtype()
        shape = ", ".join(str(self._graph.sizevars.simplify(size)) for size in tensor.get_size())
        counts = (written, _at_most(read, whole))
        written, read = (None if count is None else count * dtype.itemsize for count in counts)
        is_result = bool({name, source} & self._results)
        return Buffer(name, f"{self._dtypes.get(dtype, dtype)}[{shape}]", written, read, is_result)

    def _elements(self, name: str) -> int | None:
        return self._number(self._graph.get_numel(name))

    def _touched(self, access: Any) -> int | None:
        """The elements that an access reaches. A broadcast counts once."""
        if not _is_indexed(access):
            return self._elements(self._real(access.name))
        return self._number(prod(access.size) if access.is_indirect() else access.get_numel())

    def _describe(self, group: Any) -> Loop:
        operations = [each for each in group.get_nodes() if each.node is not None]
        nodes = {node.name for each in operations for node in each.node.origins}
        if group.is_extern() or group.is_template() or group.is_foreach():
            return Loop(tuple(nodes))
        # The origins also name some nodes whose results it only loads.
        owners = (each for draft in statements.drafts(group) for each in draft.values())
        nodes = set[str]().union(*owners) or nodes
        widest = max(operations, key=lambda each: each.is_reduction())
        # C++ keeps a size for each loop, and Triton only their product.
        sizes, reduced = (each if isinstance(each, tuple) else (each,) for each in widest.group[1])
        reduced = reduced if widest.is_reduction() else ()
        sizes, reduced = (tuple(map(self._number, each)) for each in (sizes, reduced))
        return Loop(tuple(nodes), sizes=sizes, reduced=reduced)

    def _real(self, name: str) -> str:
        """What is written in place goes by the name of the buffer that it overwrites."""
        return str(self._scheduler.mutation_real_name.get(name, name))

    def _number(self, size: Any) -> int | None:
        """At the sizes of this compile. Torch's own hints would guess, or add a guard."""
        if isinstance(size, int):
            return size
        sizes = self._graph.sizevars
        known = size.xreplace(sizes.inv_precomputed_replacements).xreplace(sizes.backed_var_to_val)
        return None if getattr(known, "free_symbols", ()) else int(known)


def _is_indexed(access: Any) -> bool:
    return hasattr(access, "var_names")


def _write(link: _Link) -> Any:
    writes = link.writer.read_writes.writes
    return next((each for each in writes if each.name == link.buffer and _is_indexed(each)), None)


def _mutates(operation: Any) -> bool:
    return any(buffer.get_mutations() for buffer in operation.get_outputs())


def _at_most(count: int | None, limit: int | None) -> int | None:
    return count if count is None or limit is None else min(count, limit)
