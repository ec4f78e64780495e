"""Graphs that are slow to compile: those that repeat their operations, and small ones."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

from inspector.analysis import timeline
from inspector.analysis.remedies.base import Remedy
from inspector.analysis.remedies.breaks import UseOtherLinker
from inspector.analysis.units import counted, duration
from inspector.model import Compilation, Finding, Journal, Location, Node, NodeKind
from inspector.observe import sources

KIND = "slow_compile"
#: A smaller graph compiles quickly whatever it holds, and is not worth parsing here.
_FEWEST_OPERATIONS = 100
_FEWEST_ROUNDS = 40
#: Blocks are worth a finding if there are many, or if compiling one alone would save seconds.
_MANY_BLOCKS, _FEWEST_BLOCKS, _SECONDS = 8, 3, 10.0
_MOST_GRAPHS = 3
_GROWING = ("lowering", "scheduling and fusion", "writing kernels", "choosing what to save")
_BUILDING = ("C++ compiler", "Triton compiler", "C++ or Triton compiler")
#: These phases usually take a tenth of this for an operation, and a first build far less than that.
_SECONDS_AN_OPERATION, _BUILDING_SECONDS = 0.3, 90.0
_NUMBERED = re.compile(r"((?:.*?\.)??)(\d+)(?:\.|$)")

_found: WeakKeyDictionary[Compilation, Finding | None] = WeakKeyDictionary()


class CompileTheBody(Remedy):
    wording = (
        "Move the loop's body into a function, compile that, and leave the loop uncompiled; or "
        "replace the loop by one operation on whole tensors."
    )


class CompileEachBlock(Remedy):
    #: True if they may be torch's own modules, for which `block.compile()` can do nothing.
    built_in: bool = False
    wording = (
        "Compile each block instead of the whole model, with `for block in {target}: "
        "{self.call}`. They then share one graph, and the code outside them runs eagerly."
    )
    snippet = "for block in {target}:\n    {self.call}"

    @property
    def call(self) -> str:
        if self.built_in:
            return "block.forward = torch.compile(block.forward)"
        return "block.compile()"


class CompileInPieces(Remedy):
    wording = (
        "Compile time can grow much faster than the graph, as it does for a long chain of fused "
        "operations. Compile smaller pieces, or end the graph every few steps with "
        "`torch._dynamo.graph_break()`."
    )


def findings(journal: Journal) -> Iterator[Finding]:
    large = [
        each
        for each in journal.compilations
        if each.operations >= _FEWEST_OPERATIONS
        and not (each.generated or journal.is_earlier(each))
    ]
    first: dict[str, Finding] = {}
    for each in sorted(large, key=lambda each: -each.seconds)[:_MOST_GRAPHS]:
        if each not in _found:
            stage = each.stages.get("dynamo")
            ops = [node for node in stage.nodes if node.kind == NodeKind.OP] if stage else []
            # The calls of a nested compile region share one compile already.
            regions = {node.location for node in ops if "invoke_subgraph" in node.op}
            ops = [node for node in ops if node.location not in regions]
            _found[each] = _repeated_blocks(each, ops) or _unrolled_loop(each, ops)
        if finding := _found[each]:
            first.setdefault(each.function, finding)
    for each in journal.compilations:
        if each.seconds >= _SECONDS and not journal.is_earlier(each) and (finding := _stuck(each)):
            first.setdefault(each.function, finding)
    return iter(first.values())


def _stuck(compilation: Compilation) -> Finding | None:
    """Only phases whose time follows the graph count, and not those that load the compiler."""
    own = defaultdict(float, {each.name: each.seconds for each in timeline.breakdown(compilation)})
    slow = {name: own[name] for name in _GROWING}
    least = max(_SECONDS, _SECONDS_AN_OPERATION * compilation.operations)
    if sum(slow.values()) < least:
        slow, least = {name: own[name] for name in _BUILDING}, max(least, _BUILDING_SECONDS)
    is_tuned = any("tun" in name for name in compilation.options)
    if sum(slow.values()) < least or not compilation.operations or is_tuned:
        return None
    phase = max(slow, key=slow.__getitem__)
    message = (
        f"`{compilation.function}` has only {counted(compilation.operations, 'operation')}, but "
        f"took {duration(compilation.seconds)} to compile. The slowest phase was {phase}, with "
        f"{duration(slow[phase])}."
    )
    remedy = UseOtherLinker(None) if compilation.generated else CompileInPieces(None)
    return remedy.finding(KIND, message, sum(slow.values()), compilation.location, compilation.id)


def _repeated_blocks(compilation: Compilation, ops: Sequence[Node]) -> Finding | None:
    """Blocks are alike if they have the same operations on the same types."""
    blocks: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for node in ops:
        if numbered := _NUMBERED.match(node.module):
            blocks[numbered[1].rstrip("."), numbered[2]].append((node.op, node.type))
    alike = Counter((holder, tuple(body)) for (holder, _), body in blocks.items())
    sizes = {key: count * len(key[1]) for key, count in alike.items()}
    if not sizes or 2 * max(sizes.values()) < len(ops):
        return None
    holder, body = key = max(sizes, key=sizes.__getitem__)
    count = alike[key]
    saved = compilation.seconds * (count - 1) * len(body) / len(ops)
    if len(body) < 2 or count < (_FEWEST_BLOCKS if saved >= _SECONDS else _MANY_BLOCKS):
        return None
    variable = re.compile(rf"{re.escape(holder.partition('.')[0])}\b")
    is_variable = holder and any(variable.match(each.name) for each in compilation.guards)
    path = holder if is_variable else f"model.{holder}".rstrip(".")
    lines = {node.location for node in ops if node.module.startswith(holder) and node.location}
    # Outside torch, its own modules have only the line that calls them.
    built_in = sum(sources.library_of(each.file) != "torch" for each in lines) <= 1
    message = (
        f"`{compilation.function}` compiles {count} identical blocks of `{holder or 'self'}` "
        f"separately: {sizes[key]:,} of its {len(ops):,} operations."
    )
    return CompileEachBlock(path, built_in).finding(
        KIND, message, saved, compilation.location, compilation.id
    )


def _unrolled_loop(compilation: Compilation, ops: Sequence[Node]) -> Finding | None:
    """One line that runs many times in one module. In many modules it is a layer's own code."""
    # Dynamo numbers the function that it makes for each NumPy call.
    places = [(n.stack or n.location, n.module, re.sub(r"_\d+$", "", n.op)) for n in ops]
    counts = Counter(places)
    repeated = [
        (node, counts[place])
        for node, place in zip(ops, places, strict=True)
        if counts[place] >= _FEWEST_ROUNDS and node.location
    ]
    if not repeated or 2 * len(repeated) < len(ops):
        return None
    node, rounds = min(repeated, key=lambda pair: pair[1])
    loop = _loop_around(node, compilation)
    at = loop or node.location
    assert at is not None
    quoted = f" (`{at.code}`)" if at.code else ""
    message = (
        f"`{compilation.function}` unrolls a loop {'at' if loop else 'around'} {at}{quoted}. Its "
        f"{rounds:,} iterations are compiled separately: {len(repeated):,} of the graph's "
        f"{len(ops):,} operations."
    )
    saved = compilation.seconds * len(repeated) / len(ops)
    return CompileTheBody(at).finding(KIND, message, saved, at, compilation.id)


def _loop_around(node: Node, compilation: Compilation) -> Location | None:
    """The outermost loop of the user's on the way to a node."""
    assert node.location is not None
    for file, line in node.stack or [(node.location.file, node.location.line)]:
        lines = compilation.sources.get(file, []) if sources.is_users(file) else []
        with suppress(SyntaxError, ValueError):
            if loop := _loop_at(ast.parse("".join(lines)), line):
                cell = node.location.cell if file == node.location.file else None
                return Location(file, loop, lines[loop - 1].strip(), cell)
    return None


def _loop_at(tree: ast.AST, line: int) -> int | None:
    """A loop around the definition of the line's function does not count."""
    found = None
    for each in ast.walk(tree):
        if getattr(each, "lineno", line + 1) <= line <= (getattr(each, "end_lineno", 0) or 0):
            if isinstance(each, ast.FunctionDef | ast.Lambda):
                found = None
            elif isinstance(each, ast.For | ast.While | ast.ListComp | ast.GeneratorExp):
                found = found or each.lineno
    return found
