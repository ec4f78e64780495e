"""`check` for torch: eager against dynamo, AOTAutograd and inductor in turn."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from inspector.errors import InspectorError
from inspector.fx import backends, schemas, writes
from inspector.fx.arguments import function_name, require_callable
from inspector.fx.departures import Comparer
from inspector.fx.jit_records import TRACED, observing
from inspector.fx.recompile import Target, cached_only
from inspector.fx.sandbox import BACKWARD, GRADIENT, Run, Sandbox, Undeclared, fingerprint
from inspector.fx.specialize import Specialized
from inspector.model import Check, Compilation, Node, NodeKind, Stage
from inspector.observe import hub
from inspector.observe.upstream import Private
from inspector.observe.values import error_text

_INDUCTOR_CONFIG = Private("torch._inductor.config", "patch")

_STAGES = {"eager": "dynamo", "aot_eager": "aten", "inductor": "inductor"}

#: The number of a graph in order of compilation, and the name of one of its nodes.
_Place = tuple[int, str]


def check(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Check:
    """Compares results, written tensors and gradients with eager's, stage by stage."""
    require_callable(fn, "check")
    # Inductor then draws the same random numbers as eager.
    with hub.muted(), _INDUCTOR_CONFIG(fallback_random=True):
        return _Checker(fn, args, kwargs).check()


class _Checker:
    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.fn = fn
        self.jitted = fn if isinstance(fn, Specialized) else None
        self.is_op = schemas.is_op(fn)
        if self.jitted is not None:
            options = self.jitted._options
            self.target = Target(self.jitted._fn, None, options.backend_name, options.backend)
        else:
            self.target = Target.of(fn)
        self.first = "dynamo" if self.jitted is None else TRACED
        self.backends = _backends_by_stage(self.target, self.first)
        self.comparer = Comparer()
        self.compared: list[str] = []
        self.notes: list[str] = []
        self.name = function_name(self.target.fn)
        self.args, self.kwargs = args, kwargs
        if self.is_op:
            op = schemas.overloads(fn)[0]
            self.name = str(op).removesuffix(".default")
            self.args, self.kwargs = _named(op, args, kwargs, len(schemas.overloads(fn)) == 1)
        self.sandbox = Sandbox(self.target.fn, self.args, self.kwargs)

    def check(self) -> Check:
        try:
            reference = self.sandbox.eager(self.target.fn)
        except Exception as error:
            raise InspectorError(
                f"{self.name} fails in eager mode, so there is nothing to compare with: "
                f"{error_text(error, lines=3)}"
            ) from error
        if self.is_op and (lies := reference.undeclared or self._undeclared_on_other_data()):
            op = lies[0].op
            node = Node(op.__name__, NodeKind.OP, str(op), schema=str(op._schema), mark="failed")
            return Check(False, "schema", node, _told(lies[0]))
        result = self._compare(reference)
        result.compared = self.compared
        result.notes += self.notes
        result.notes += dict.fromkeys(map(_told, reference.undeclared))
        if BACKWARD in reference.values:
            failure = error_text(reference.values[BACKWARD], lines=1)
            result.notes.append(f"Gradients were not compared. In eager mode: {failure}")
        if self.target.callees:
            names = ", ".join(f"`{name}`" for name in sorted(self.target.callees))
            result.notes.append(
                f"Graph breaks made dynamo compile the callees {names} on their own, so they may "
                "have gained cache entries."
            )
        return result

    def _undeclared_on_other_data(self) -> list[Undeclared]:
        """A write can leave the given values as they are, as doubling does to zeros."""
        generator = torch.Generator().manual_seed(0)

        def other(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                return tensor
            return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)

        args, kwargs = pytree.tree_map_only(torch.Tensor, other, (self.args, self.kwargs))
        with suppress(Exception):  # The op may well refuse such data.
            return Sandbox(self.target.fn, args, kwargs).eager(self.target.fn).undeclared
        return []

    def _compare(self, reference: Run) -> Check:
        for stage, backend in self.backends.items():
            graphs: list[Compilation] = []
            try:
                run = self._run(self._observed(backend, graphs))
            except Exception as error:
                how = f"it raises {error_text(error, lines=4)}"
                if self.is_op and stage == self.first:
                    return self._not_compared(f"it keeps to its schema, but under dynamo {how}")
                return self._departed(stage, how, graphs, reference, locate=False)
            failures = [each.error for each in graphs if each.error]
            if failures and len(failures) == len(graphs):
                how = f"it raises {failures[0]}"
                return self._departed(stage, how, graphs, reference, locate=False)
            if failures:
                self.notes.append(f"At {stage}, a graph failed and ran eagerly: {failures[0]}")
            if not graphs and self.jitted is None:
                return self._not_compared("dynamo built no graph for it, so it all ran eagerly")
            self.compared.append(stage)
            if departure := self.comparer.first_departure(reference.values, run.values):
                return self._departed(stage, departure, graphs, reference, locate=True)
            if not graphs:
                self.notes.append("Its graph runs as traced, so no later stage applies.")
                break
        return self._after_all_agree(reference)

    def _after_all_agree(self, reference: Run) -> Check:
        if skipped := ", ".join(self.comparer.skipped):
            if all(name in self.comparer.skipped for name in reference.results):
                self.compared.clear()
                return self._not_compared(f"the values in {skipped} cannot be read")
            self.notes.append(f"The values in {skipped} cannot be read, and were not compared.")
        if how := self._stale_entry(reference):
            message = (
                f"A fresh compile of `{self.name}` matches eager, but the entry that it has cached "
                f"does not: {how}. Something changed that is not guarded, such as a hook that was "
                "added later or, under `jit`, a global."
            )
            return Check(False, self.first, None, message)
        *earlier, last = self.compared
        stages = f"stages {', '.join(earlier)} and {last}" if earlier else f"stage {last}"
        return Check(True, message=f"`{self.name}` matches eager at the {stages}.")

    def _not_compared(self, reason: str) -> Check:
        return Check(False, message=f"`{self.name}` was not compared: {reason.rstrip('.')}.")

    def _stale_entry(self, reference: Run) -> str | None:
        if self.target.backend is None:
            return None
        fn = self.jitted._cached_only if self.jitted else self.fn
        try:
            with cached_only():
                # Backward would compile the entry's backward graph.
                run = self.sandbox.compiled(fn, gradients=False)
        except Exception as error:
            return f"it raises {error_text(error, lines=1).rstrip('.')}"
        forward = {k: v for k, v in reference.values.items() if not k.startswith(GRADIENT)}
        how = Comparer().first_departure(forward, run.values)
        if how and reference.is_random and self.target.backend_name not in ("eager", "aot_eager"):
            self.notes.append(
                "The entry that it has cached was not compared: it draws other random numbers."
            )
            return None
        return how

    @contextmanager
    def _compiled(self, backend: backends.Backend) -> Iterator[Callable[..., Any]]:
        if self.jitted is None:
            with self.target.compiled(backend) as compiled:
                yield compiled
        else:
            yield Specialized(self.jitted._fn, replace(self.jitted._options, backend=backend))

    def _run(self, backend: backends.Backend) -> Run:
        with self._compiled(backend) as compiled:
            return self.sandbox.compiled(compiled)

    def _observed(self, backend: backends.Backend, graphs: list[Compilation]) -> backends.Backend:
        def observed(module: torch.fx.GraphModule, inputs: Any) -> Any:
            compilation = Compilation(str(len(graphs)), self.name)
            try:
                with observing(compilation, module, self.first):
                    return backend(module, inputs)
            except Exception as error:
                # Dynamo starts over by raising, and this graph then never runs.
                compilation.dropped = "Restart" in type(error).__name__
                compilation.error = error_text(error, lines=4)
                raise
            finally:
                graphs.extend([] if compilation.dropped else [compilation])

        return observed

    def _departed(
        self, stage: str, how: str, graphs: list[Compilation], reference: Run, locate: bool
    ) -> Check:
        message = f"`{self.name}` first departs from eager at the {stage} stage: {how}"
        result = Check(False, stage, None, message.removesuffix(".") + ".")
        place = self._lying_op(graphs, reference) if stage != self.first else None
        if place is None and locate:
            with suppress(Exception):  # The stage is known, whether or not the node can be.
                place = self._first_wrong_node(stage)
        if place is not None and place[0] < len(graphs):
            result.graph, result.node = self._mark(graphs[place[0]], stage, place[1])
        elif graphs:
            stages = graphs[-1].stages
            result.graph = stages.get(stage) or stages.get(self.first)
        if result.node is not None:
            where = f", from {result.node.location}" if result.node.location else ""
            result.message += f" The first wrong node is `{result.node.op}`{where}."
        if stage == self.first and self._is_unrepeatable(reference):
            result.notes.append("Eager itself gives another result each time it is called.")
        return result

    def _is_unrepeatable(self, reference: Run) -> bool:
        with suppress(Exception):
            again = self.sandbox.eager(self.target.fn)
            return bool(Comparer().first_departure(reference.values, again.values))
        return True

    def _lying_op(self, graphs: list[Compilation], reference: Run) -> _Place | None:
        names = {str(each.op) for each in reference.undeclared}
        names |= {name.rpartition(".")[0] for name in names}
        for number, compilation in enumerate(graphs):
            for node in compilation.stages[self.first].nodes:
                if node.op in names:
                    return number, node.name
        return None

    def _first_wrong_node(self, stage: str) -> _Place | None:
        """Compiles again with every intermediate value as an output."""
        plain = self._intermediates(self.backends[self.first])
        if stage == self.first:
            seen = self.sandbox.eager(self.target.fn, fingerprints=True).seen
            return next((place for place, value in plain if fingerprint(value) not in seen), None)
        compiled = self._intermediates(self.backends[stage])
        for (place, wanted), (other, got) in zip(plain, compiled, strict=False):
            if place != other:
                break
            if Comparer().departure(wanted, got):
                return place
        return None

    def _intermediates(self, backend: backends.Backend) -> list[tuple[_Place, torch.Tensor]]:
        values: list[tuple[_Place, torch.Tensor]] = []
        built: list[Any] = []

        def spying(module: torch.fx.GraphModule, inputs: Any) -> Any:
            number, names = len(built), _expose(module)
            compiled = backend(module, inputs)
            built.append(compiled)

            def run(*inputs: Any) -> Any:
                outputs = compiled(*inputs)
                count = len(outputs) - len(names)
                exposed = zip(names, outputs[count:], strict=True)
                values.extend(((number, name), v) for name, v in exposed if v is not None)
                return outputs[:count]

            return run

        self._run(spying)
        return values

    def _mark(self, compilation: Compilation, stage: str, name: str) -> tuple[Stage, Node]:
        """The last counterpart of a node in `stage`; the node itself if it has none there."""
        related = compilation.related(self.first, name).get(stage, [])
        ops = [node for node in related if node.kind == NodeKind.OP]
        graph = copy.deepcopy(compilation.stages[stage if ops else self.first])
        node = graph.node(ops[-1].name if ops else name)
        node.mark, node.note = "failed", "The first value that departs from eager's."
        return graph, node


def _backends_by_stage(target: Target, first: str) -> dict[str, backends.Backend]:
    """Each stage on the way to the function's own backend, with a backend that ends there."""
    own, names = target.backend_name, list(_STAGES)
    earlier = names[: names.index(own)] if own in names else ["eager"]
    stages = {_STAGES[name]: backends.find(name) for name in earlier}
    last = _STAGES.get(own, "backend" if own in (first, "aten") else own)
    stages[last] = target.backend or backends.find(own)
    return {first if stage == "dynamo" else stage: each for stage, each in stages.items()}


def _named(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], known: bool
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Passes an operator's arguments by keyword, so that messages can name them."""
    named = writes.bind(op, args, kwargs)
    complete = len(named) == len(args) + len(kwargs)
    return ((), named) if known and complete and "self" not in named else (args, kwargs)


def _told(lie: Undeclared) -> str:
    fix = "Declare it in `mutates_args`, or as `Tensor(a!)`" if lie.deed == "writes" else "Clone it"
    return (
        f"`{lie.op}` {lie.deed} its argument `{lie.argument}`, which its schema does not declare, "
        f"so compiled code may lose or reorder writes. {fix}."
    )


def _snapshot(value: Any) -> torch.Tensor | None:
    return value.detach().clone() if isinstance(value, torch.Tensor) else None


def _expose(module: torch.fx.GraphModule) -> list[str]:
    """Adds a copy of each node's value to the outputs, and returns the names of those nodes."""
    graph = module.graph
    snapshots = {}
    for node in list(graph.nodes):
        if node.op.startswith("call_") and "empty" not in node.name:
            written = [write.target for write in writes.writes(node)]
            with graph.inserting_after(node):
                snapshots[node.name] = graph.call_function(_snapshot, ((*written, node)[0],))
    output = graph.output_node()
    output.args = ((*output.args[0], *snapshots.values()),)
    module.recompile()
    return list(snapshots)
