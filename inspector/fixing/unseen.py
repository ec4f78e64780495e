"""Compares an edited program with the original in eager mode, on inputs that the run never saw."""

import ast
import difflib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from operator import attrgetter
from time import perf_counter
from typing import Any

import torch

from inspector.compat.torch.private import pytree
from inspector.fixing import changes
from inspector.fixing.confinement import Confinement, TooMuch
from inspector.fixing.edits.edit import Line, Unproven
from inspector.fixing.probes import Probe, other_numbers, probes
from inspector.fixing.version import Program, Version
from inspector.model import Location
from inspector.observe.cells import cell_number
from inspector.observe.patches import overlaid
from inspector.rerun import live_code, lockstep
from inspector.rerun.capture import CapturedCall
from inspector.rerun.isolation import apart
from inspector.rerun.variant import EagerRun, Variant, is_finite, lacks_memory
from inspector.tracing.arguments import Arguments, Signature

#: After this long, only the essential inputs are still tried.
_SECONDS = 10
_MOST_CALLS = 4
_NOTE = "__inspector_side__"

#: A branch, by its file, line and column in the unedited program.
Branch = tuple[str, int, int]


class Unseen:
    def __init__(self, program: Program, on_step: Callable[[], None]) -> None:
        self._program, self._on_step = program, on_step
        #: The sides of each branch that were compared, for any edit so far.
        self._sides: dict[Branch, set[bool]] = defaultdict(set)

    def executed(self, calls: Sequence[CapturedCall], version: Version) -> set[Line]:
        """The lines that the calls run in eager mode."""
        confinement = Confinement(version.project.texts)
        with apart():
            for call in calls:
                EagerRun(call, version, confinement)
        return confinement.lines

    def compare(self, calls: Sequence[CapturedCall], version: Version) -> int:
        """Gives the number of inputs that agree. Raises `Unproven` at one that does not."""
        original = _Witness(self._program, version)
        count, ran, began = 0, set[Line](), perf_counter()
        with apart():
            for call, steps in self._reaching(calls, original, version, ran):
                for probe, pair in self._inputs(call, original, version):
                    if probe.is_essential or lockstep.largest(perf_counter() - began) < _SECONDS:
                        self._on_step()
                        count += self._agree(probe, *pair, 10_000 + 50 * steps)
        if not count:
            raise Unproven("It could not be compared on any other input.")
        for lines, taken in lockstep.gathered((ran, dict(original.sides))):
            ran |= lines
            for branch, sides in taken.items():
                original.sides[branch] |= sides
        for branch, function in original.branches.items():
            sides = self._sides[branch] | original.sides[branch]
            if len(sides) < 2 and not ran.isdisjoint(function):
                at = Location(*branch[:2], cell=cell_number(branch[0]))
                raise Unproven(f"No input that was tried takes both sides of the branch at {at}.")
        for branch, sides in original.sides.items():
            self._sides[branch] |= sides
        return count

    def _reaching(
        self, calls: Sequence[CapturedCall], original: "_Witness", version: Version, ran: set[Line]
    ) -> list[tuple[CapturedCall, int]]:
        """Calls of different kinds that meet an edit, each with the count of lines it runs."""
        chosen: dict[object, tuple[CapturedCall, int]] = {}
        positions = {each.position for each in version.of_kind(changes.Conversion)}
        is_global = bool(version.of_kind(changes.InTensor | changes.TensorRate))
        for call in calls:
            confinement = Confinement(version.project.texts)
            is_valid = EagerRun(call, original, confinement).outcome.run is not None
            ran |= confinement.lines
            meets = is_global or call.position in positions or confinement.lines & original.edited
            if is_valid and lockstep.largest(bool(meets)):
                leaves = pytree.tree_leaves((call.args, call.kwargs))
                kinds = [getattr(each, "dtype", type(each)) for each in leaves]
                chosen[call.function, call.settings, *kinds] = call, confinement.steps
        return list(chosen.values())[:_MOST_CALLS]

    def _inputs(
        self, call: CapturedCall, original: Variant, version: Version
    ) -> Iterator[tuple[Probe, tuple[CapturedCall, Variant, Variant]]]:
        trained = _with_gradients(call)
        with_gradients = EagerRun(trained, original).outcome.run is not None
        leaves = Arguments(Signature(None), (), call.arguments).leaves
        # Ranks with other sizes have other probes, and try theirs side by side.
        others = lockstep.common(probes(leaves), attrgetter("is_essential", "must_raise_alike"))
        for probe in [Probe("the program's own input", {}), *others]:
            args, kwargs = pytree.tree_map(
                lambda each, probe=probe: probe.values.get(id(each), each), (call.args, call.kwargs)
            )
            other = replace(call, args=args, kwargs=kwargs)
            yield probe, (_with_gradients(other) if with_gradients else other, original, version)
        for change in version.of_kind(changes.InTensor):
            with call.state.in_place():
                holders = self._program.holders(change, call)
                tables = [vars(each) if change.owner else each for each in holders]
                number = next((each[change.key] for each in tables if change.key in each), 0)
            for value in other_numbers(number) + ([10**6] if type(number) is int else []):
                pair = (
                    _WithNumber(each, tables, change.key, value) for each in (original, version)
                )
                probe = Probe(f"{value} for `{change.key}`", {})
                yield probe, (trained if with_gradients else call, *pair)  # type: ignore[misc]

    def _agree(
        self, probe: Probe, call: CapturedCall, original: Variant, version: Variant, steps: int
    ) -> bool:
        """False if the input tells nothing."""
        files = self._program.project.texts
        expected = EagerRun(call, original, Confinement(files, steps))
        if lacks_memory(expected.outcome):
            return False
        run, error = expected.outcome.run, expected.outcome.error
        if isinstance(error, TooMuch) or (error and not probe.must_raise_alike):
            return False
        actual = EagerRun(call, version, Confinement(files, steps)).outcome
        if lacks_memory(actual):
            raise Unproven(f"It was not compared: with {probe.description}, it ran out of memory.")
        # The gradient of a result that is not finite is of no use on either side.
        has_gradients = run is not None and is_finite(run)
        if run and actual.run:
            # An input that needs a gradient only because we asked for one may well get zeros.
            actual.run.unreached -= call.added_gradients
            run.unreached -= call.added_gradients
        if how := expected.difference(actual, version, gradients=has_gradients):
            raise Unproven(f"With {probe.description}, {how}.")
        return True


def _with_gradients(call: CapturedCall) -> CapturedCall:
    """The same call as training would make it."""
    memo: dict[int, Any] = {}

    def tracked(tensor: Any) -> Any:
        if tensor.requires_grad or not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor
        # Not a leaf, so that the call may still write into it.
        with torch.inference_mode(False), torch.enable_grad():
            return memo.setdefault(id(tensor), tensor.clone().requires_grad_().clone())

    args, kwargs = pytree.tree_map_only(torch.Tensor, tracked, (call.args, call.kwargs))
    leaves = Arguments(Signature(call.target), call.args, call.kwargs).leaves
    added = {f"the gradient of `{name}`" for name, each in leaves.items() if id(each) in memo}
    settings = replace(call.settings, has_grad=True, is_inference=False)
    return replace(
        call, args=args, kwargs=kwargs, settings=settings, has_backward=True, added_gradients=added
    )


class _Witness(Variant):
    """The unedited program, which notes the side that each branch on an edited line takes."""

    def __init__(self, program: Program, version: Version) -> None:
        self._program = program
        self.edited: set[Line] = set()
        #: Each of those branches, with the lines of the function that it is in.
        self.branches: dict[Branch, set[Line]] = {}
        self.sides: dict[Branch, set[bool]] = defaultdict(set)
        self._swaps: live_code.Swaps = []
        for file, text in version.edited.items():
            old = program.project.texts[file]
            steps = difflib.SequenceMatcher(None, old.splitlines(), text.splitlines(), False)
            for kind, first, last, _, _ in steps.get_opcodes():
                self.edited.update((file, n + 1) for n in range(first, last) if kind != "equal")
            functions = program.functions.get(file, [])
            self._swaps += live_code.swaps(functions, old, self._noting(file, old), file)

    def _noting(self, file: str, text: bytes) -> ast.AST:
        tree = ast.parse(text)
        for function in ast.walk(tree):
            if isinstance(function, ast.FunctionDef | ast.Lambda):
                numbers = range(function.lineno, (function.end_lineno or 0) + 1)
                for node in ast.walk(function):
                    if (
                        isinstance(node, ast.If | ast.IfExp)
                        and (file, node.test.lineno) in self.edited
                    ):
                        branch = file, node.test.lineno, node.test.col_offset
                        if branch not in self.branches:
                            given = [ast.Constant(branch), node.test]  # type: ignore[arg-type]
                            call = ast.Call(ast.Name(_NOTE, ast.Load()), given, [])
                            node.test = ast.copy_location(call, node.test)
                        self.branches[branch] = {(file, number) for number in numbers}
        return ast.fix_missing_locations(tree)

    def _note(self, branch: Branch, test: object) -> bool:
        self.sides[branch].add(side := bool(test))
        return side

    @contextmanager
    def in_force(self, call: CapturedCall) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(live_code.swapped(self._swaps))
            for file in {branch[0] for branch in self.branches}:
                for scope in self._program.scopes_of(file):
                    stack.enter_context(overlaid(scope, {_NOTE: self._note}))
            yield


class _WithNumber(Variant):
    """A variant that meets another value of a number in the program's state."""

    def __init__(self, inner: Variant, tables: list[dict[str, Any]], key: str, value: Any) -> None:
        self._inner, self._tables, self._key, self._value = inner, tables, key, value

    @contextmanager
    def in_force(self, call: CapturedCall) -> Iterator[None]:
        for table in self._tables:
            if self._key in table:
                table[self._key] = self._value
        with self._inner.in_force(call):
            yield

    def converting(self, call: CapturedCall, fn: Callable[..., Any]) -> Callable[..., Any]:
        return self._inner.converting(call, fn)

    def as_before(self, name: str, value: Any) -> Any:
        return self._inner.as_before(name, value)
