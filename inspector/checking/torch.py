"""`check` for torch: eager against dynamo, AOTAutograd and inductor in turn."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from inspector.checking import bisection
from inspector.checking.stages import Checker, NotCompared
from inspector.compat.torch import private
from inspector.compat.torch.private import pytree, schema_of
from inspector.model import Check, Compilation, Node, NodeKind, Stage
from inspector.observe import hub
from inspector.observe.upstream import MissingUpstream
from inspector.observe.values import error_text
from inspector.ops import schemas, writes
from inspector.rerun.departures import Comparer
from inspector.rerun.isolation import Target, cached_only
from inspector.rerun.jitter import Jitter
from inspector.rerun.runs import Run, Undeclared, fingerprint
from inspector.rerun.sandbox import Sandbox, explored
from inspector.rerun.tolerance import RERUNS
from inspector.torch_trace.parsers.toolchain import missing_tool
from inspector.tracing import backends
from inspector.tracing.arguments import function_name, require_callable
from inspector.tracing.jit_records import TRACED, observing
from inspector.tracing.specialize import Specialized

#: The number of a graph in order of compilation, and the name of one of its nodes.
_Place = tuple[int, str]


def check(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Check:
    """Compares results, written tensors and gradients with eager's, stage by stage."""
    require_callable(fn, "check")
    # Inductor then draws the same random numbers as eager. Such graphs stay out of the disk cache.
    with hub.muted(), private.patch_inductor(fallback_random=True, fx_graph_cache=False):
        return _TorchChecker(fn, args, kwargs).check()


class _TorchChecker(Checker):
    departs = "first departs from eager at the {stage} stage"

    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self.fn = fn
        self.jitted = fn if isinstance(fn, Specialized) else None
        self.is_op = schemas.is_op(fn)
        if self.jitted is not None:
            options = self.jitted._options
            self.target = Target(self.jitted._fn, None, options.backend_name, options.backend)
        else:
            self.target = Target.of(fn)
        self.first = "dynamo" if self.jitted is None else TRACED
        own = self.target.backend_name
        self.backends = backends.by_stage(own, self.target.backend or own, self.first)
        #: The graphs that the latest stage compiled.
        self.graphs: list[Compilation] = []
        self.name = function_name(self.target.fn)
        self.args, self.kwargs = args, kwargs
        if self.is_op:
            op = schemas.overloads(fn)[0]
            self.name = str(op).removesuffix(".default")
            self.args, self.kwargs = _named(op, args, kwargs, len(schemas.overloads(fn)) == 1)
        self.sandbox, self.reference = explored(
            self.target.fn, self.args, self.kwargs, f"{self.name} cannot be checked"
        )
        self._jittered = cache(self._jitter)
        self.comparer = Comparer(self.reference, self._jittered)
        # One rank alone cannot make these runs later, when it finds that it needs them.
        for seed in range(RERUNS) if self.sandbox.groups else ():
            self._jittered(seed)

    def _jitter(self, seed: int) -> Run:
        with suppress(Exception):  # An assertion of the user's may not hold any more.
            return self.sandbox.jittered(self.target.fn, seed)
        return Run()

    def _departs(self, run: Run, gradients: bool = True) -> str | None:
        how = self.comparer.first_departure(run, gradients)
        is_anywhere = self.sandbox.largest_over_ranks(bool(how))
        return how or ("it differs on another rank" if is_anywhere else None)

    def check(self) -> Check:
        reference = self.reference
        if self.is_op and (breaches := reference.undeclared or self._undeclared_on_other_data()):
            op = breaches[0].op
            node = Node(op.__name__, NodeKind.OP, str(op), schema=str(schema_of(op)), mark="failed")
            return Check(False, "schema", node, _told(breaches[0]))
        result = super().check()
        result.notes += dict.fromkeys(map(_told, reference.undeclared))
        if reference.backward_error:
            failure = error_text(reference.backward_error, lines=1)
            result.notes.append(f"Gradients were not compared. In eager mode: {failure}")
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

    def stages(self) -> Iterator[str]:
        for stage in self.backends:
            yield stage
            if not self.graphs:
                self.notes.append("Its graph runs as traced, so no later stage applies.")
                return

    def departure(self, stage: str) -> str | None:
        graphs = self.graphs = []
        try:
            run = self._run(self._observed(self.backends[stage], graphs))
        except Exception as error:
            how = f"it raises {error_text(error, lines=4)}"
            if self.is_op and stage == self.first:
                raise NotCompared(f"it keeps to its schema, but under dynamo {how}") from error
            return how
        if failures := [each.error for each in graphs if each.error]:
            if len(failures) == len(graphs):
                return f"it raises {failures[0]}"
            self.notes.append(f"At {stage}, a graph failed and ran eagerly: {failures[0]}")
        if not graphs and self.jitted is None:
            raise NotCompared("dynamo built no graph for it, so it all ran eagerly")
        self.compared.append(stage)
        return self._departs(run)

    def agreement(self) -> Check:
        reference = self.reference
        if skipped := ", ".join(self.comparer.skipped):
            if all(name in self.comparer.skipped for name in reference.results):
                self.compared.clear()
                raise NotCompared(f"the values in {skipped} cannot be read")
            self.notes.append(f"The values in {skipped} cannot be read, and were not compared.")
        if how := self._stale_entry(reference):
            message = (
                f"A fresh compile of `{self.name}` matches eager, but the entry that it has cached "
                f"does not: {how}. Something changed that is not guarded, such as a hook that was "
                "added later."
            )
            return Check(False, self.first, None, message)
        *earlier, last = self.compared
        stages = f"stages {', '.join(earlier)} and {last}" if earlier else f"stage {last}"
        return Check(True, message=f"`{self.name}` matches eager at the {stages}.")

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
        how = self._departs(run, gradients=False)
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

    def blame(self, stage: str, result: Check) -> None:
        graphs = self.graphs
        place = self._undeclared_op() if stage != self.first else None
        is_inductors = stage == "inductor" and place is None
        if place is None and stage in self.compared:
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
        if is_inductors and not missing_tool(result.message):
            self._bisect(result)
        if stage == self.first and self._is_unrepeatable():
            self.notes.append("Eager itself gives another result each time it is called.")

    def _bisect(self, result: Check) -> None:
        def is_right() -> bool:
            with suppress(Exception):
                run = self._run(self.backends["inductor"])
                return not self._departs(run)
            return False

        try:
            result.culprit = bisection.culprit(is_right)
        except MissingUpstream as error:
            self.notes.append(f"Inductor's passes were not bisected: {error}.")
        if result.culprit:
            result.message += f" It goes wrong with {result.culprit}, and is right without."

    def _is_unrepeatable(self) -> bool:
        with suppress(Exception):
            again = self.sandbox.eager(self.target.fn)
            return bool(self._departs(again))
        return True

    def _undeclared_op(self) -> _Place | None:
        """The first operator that did more in eager mode than its schema declares."""
        names = {str(each.op) for each in self.reference.undeclared}
        names |= {name.rpartition(".")[0] for name in names}
        for number, compilation in enumerate(self.graphs):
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

        @cache
        def jittered(seed: int) -> list[tuple[_Place, torch.Tensor]]:
            return self._intermediates(partial(_jittering, seed))

        def reruns(index: int) -> Iterator[Any]:
            return (v for seed in range(RERUNS) for _, v in jittered(seed)[index : index + 1])

        for seed in range(RERUNS) if self.sandbox.groups else ():
            jittered(seed)
        for index, ((place, wanted), (other, got)) in enumerate(zip(plain, compiled, strict=False)):
            if place != other:
                break
            if self.comparer.departure(wanted, got, partial(reruns, index)):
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


def _jittering(seed: int, module: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        with Jitter(seed):
            return module(*inputs)

    return run


def _named(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], known: bool
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Passes an operator's arguments by keyword, so that messages can name them."""
    named = writes.bind(op, args, kwargs)
    complete = len(named) == len(args) + len(kwargs)
    return ((), named) if known and complete and "self" not in named else (args, kwargs)


def _told(breach: Undeclared) -> str:
    fix = (
        "Declare it in `mutates_args`, or as `Tensor(a!)`"
        if breach.deed == "writes"
        else "Clone it"
    )
    return (
        f"`{breach.op}` {breach.deed} its argument `{breach.argument}`, which its schema does not "
        f"declare, so compiled code may lose or reorder writes. {fix}."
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
