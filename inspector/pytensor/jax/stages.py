"""JAX's two forms of a program as stages, each linked to the one before."""

import cmath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from inspector.model import Node, NodeKind, Stage
from inspector.observe.values import shorten
from inspector.pytensor.graphs import Names
from inspector.pytensor.source_map import Frame, SourceMap

_NUMBER = r"-?\d[\d.]*(?:[eE][-+]?\d+)?"
_LITERAL = re.compile(rf"(?<=constant dense<){_NUMBER}(?=>)|(?<=\s){_NUMBER}(?=:\w+\[\])")
_BINDER = re.compile(r"(\w+):[\w<>]+\[")
_LOCATION = re.compile(r" loc\((?:#loc\d*|unknown|\"[^\"]*\"(?:\(#loc\d*\))?)\)")
_OPERATION = re.compile(r'    (%\w+)(?::\d+)?(?:, %\w+)* = "?([\w.]+)"?( @[\w.]+)?')


def jaxpr_stage(closed: Any, source_map: SourceMap, traced_inputs: list[Node]) -> Stage:
    """`traced_inputs` has the input of `funcified` behind each of the jaxpr's inputs."""
    jaxpr, text = closed.jaxpr, without_data(str(closed), source_map)
    lines = text.split("\n")
    first, starts, last = _equation_lines(lines, len(jaxpr.eqns))
    header = _BINDER.findall("\n".join(lines[first - 1 : starts[0] - 1 if starts else first]))
    names, nodes = Names(), []
    made: dict[Any, str] = {}

    def add(wanted: str, kind: NodeKind, variables: list[Any], **fields: Any) -> None:
        types = ", ".join(each.aval.str_short(short_dtypes=True) for each in variables)
        node = Node(names.take(wanted), kind, type=re.sub(r",(?=\d)", ", ", types), **fields)
        made.update(dict.fromkeys(variables, node.name))
        nodes.append(node)

    def operands(variables: Any) -> tuple[str, ...]:
        return tuple(dict.fromkeys(made[each] for each in variables if not hasattr(each, "val")))

    binders = iter(header)
    for variable in jaxpr.constvars:
        add(next(binders, "constant"), NodeKind.CONSTANT, [variable], op="constant")
    for variable, source in zip(jaxpr.invars, traced_inputs, strict=True):
        fields = {"label": source.label, "spans": ((first, first),), **_from([source])}
        add(next(binders, "input"), NodeKind.INPUT, [variable], op="input", **fields)
    for index, equation in enumerate(jaxpr.eqns):
        span = (starts[index], [*starts, last][index + 1] - 1) if starts else None
        binder = _BINDER.search(lines[span[0] - 1]) if span else None
        values = [each.val for each in equation.invars if hasattr(each, "val")]
        literals = [_literal(value, source_map) for value in values]
        called = [str(equation.params["name"])] if "name" in equation.params else []
        add(
            binder[1] if binder else equation.primitive.name,
            NodeKind.OP,
            equation.outvars,
            op=equation.primitive.name,
            inputs=operands(equation.invars),
            arguments=shorten(", ".join(called + literals)),
            spans=(span,) if span else (),
            **_from(source_map.at(_frames(equation))),
        )
    fields = {"spans": ((last, len(lines)),), "origins": (("funcified", _output(source_map)),)}
    add("output", NodeKind.OUTPUT, [], op="output", inputs=operands(jaxpr.outvars), **fields)
    return Stage("jaxpr", text + "\n", nodes, language="text")


def _literal(value: Any, source_map: SourceMap) -> str:
    return (
        "…" if np.ndim(value) or _is_withheld(np.asarray(value).item(), source_map) else str(value)
    )


def _is_withheld(value: Any, source_map: SourceMap) -> bool:
    numbers = (each for each in source_map.withheld if not isinstance(each, int) or abs(each) > 2)
    return any(cmath.isclose(value, each, rel_tol=1e-6) for each in numbers)


def _output(source_map: SourceMap) -> str:
    return source_map.stages["funcified"].nodes[-1].name


def _from(sources: list[Node]) -> dict[str, Any]:
    return {
        "origins": tuple(("funcified", each.name) for each in sources),
        "location": next((each.location for each in reversed(sources) if each.location), None),
        "module": sources[-1].module if sources else "",
    }


def _frames(equation: Any) -> list[Frame]:
    trace = equation.source_info.traceback
    return [(each.file_name, each.line_num) for each in reversed(trace.frames)] if trace else []


def _equation_lines(lines: list[str], count: int) -> tuple[int, list[int], int]:
    """Where the main jaxpr begins, where each of its equations does, and where its results do."""
    numbered = list(enumerate(lines, 1))
    first = max((n for n, line in numbered if line.startswith("{ lambda")), default=1)
    last = max((n for n, line in numbered if line.startswith("  in ")), default=len(lines))
    body = next((n for n, line in numbered[first - 1 :] if line.endswith(". let")), last)
    starts = [n for n, line in numbered[body : last - 1] if re.match(r"    [\w=]", line)]
    return first, starts if len(starts) == count else [], last


def without_data(text: str, source_map: SourceMap) -> str:
    """Takes the values of arrays out of JAX's text. In PyMC they are the observations."""
    text = re.sub(r"(stablehlo\.constant dense<).*?(?=> : tensor<\d)", r"\1…", text)
    return _LITERAL.sub(lambda n: "…" if _is_withheld(float(n[0]), source_map) else n[0], text)


def stablehlo_stage(annotated: str, jaxpr: Stage, source_map: SourceMap) -> Stage:
    """Reads the `main` function of StableHLO that was printed with its locations."""
    places = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", annotated, re.MULTILINE))
    raw = [line for line in annotated.split("\n") if not line.startswith("#loc")]
    lines = [_LOCATION.sub("", line) for line in raw]

    @cache
    def frames(place: str) -> tuple[Frame, ...]:
        body = places.get(place, "")
        if position := re.match(r'"([^"]*)":(\d+):', body):
            return ((position[1], int(position[2])),)
        return tuple(each for part in re.findall(r"#loc\d*", body)[::-1] for each in frames(part))

    by_source = defaultdict(list)
    for equation in jaxpr.nodes:
        for _, source in equation.origins:
            by_source[source].append(equation)

    def equations(line: str) -> list[Node]:
        place = (re.findall(r"loc\((#loc\d*)\)", line) or [""])[-1]
        sources = source_map.at(frames(place))
        candidates = by_source[sources[-1].name] if sources else []
        scope = re.match(r'"(?:[^"]*/)?(\w+)', places.get(place, ""))
        return [each for each in candidates if scope and each.op == scope[1]] or candidates

    begin = next(index for index, line in enumerate(lines) if " @main(" in line)
    nodes = list(_arguments(lines[begin], begin + 1, jaxpr))
    known = {node.name for node in nodes}
    for first, last in _statements(lines, begin):
        statement = "\n".join(lines[first : last + 1])
        operation = _OPERATION.match(statement)
        used = tuple(
            dict.fromkeys(each for each in re.findall(r"%\w+", statement) if each in known)
        )
        if operation:
            op = operation[2].removeprefix("stablehlo.") + (operation[3] or "")
            kind = NodeKind.CONSTANT if op == "constant" else NodeKind.OP
            node, sources = Node(operation[1], kind, op, used), equations(raw[last])
            typed = lines[last] if "tensor<" in lines[last] else lines[first]
            node.type = _type((re.findall(r"tensor<(.*?)>(?!>)", typed) or [""])[-1])
            if value := re.search(r"dense<(.*?)> :", statement):
                node.label = shorten(value[1], 24)
        elif statement.lstrip().startswith("return"):
            node, sources = Node("output", NodeKind.OUTPUT, "output", used), jaxpr.nodes[-1:]
        else:
            continue
        node.spans = ((first + 1, last + 1),)
        nodes.append(_descending(node, sources))
        known.add(node.name)
    return Stage("stablehlo", "\n".join(lines).rstrip() + "\n", nodes, language="mlir")


def _arguments(signature: str, line: int, jaxpr: Stage) -> Iterator[Node]:
    inputs = [each for each in jaxpr.nodes if each.kind == NodeKind.INPUT]
    arguments = re.findall(r"(%arg\d+): tensor<(.*?)>(?!>)", signature)
    if len(arguments) != len(inputs):
        # Lowering drops the inputs that nothing reads.
        read = {name for each in jaxpr.nodes for name in each.inputs}
        inputs = [each for each in inputs if each.name in read]
    for index, (name, shape) in enumerate(arguments):
        node = Node(name, NodeKind.INPUT, "input", type=_type(shape), spans=((line, line),))
        if len(arguments) == len(inputs):
            node.label = inputs[index].label
            _descending(node, [inputs[index]])
        yield node


def _statements(lines: list[str], begin: int) -> Iterator[tuple[int, int]]:
    """The first and last index of each statement of a function. One with regions takes many."""
    end = next(index for index in range(begin, len(lines)) if lines[index].startswith("  }"))
    starts = [
        index
        for index in range(begin + 1, end)
        if re.match(r'    (%|return|"?\w+\.\w|call )', lines[index])
    ]
    return zip(starts, [index - 1 for index in (*starts[1:], end)], strict=True)


def _descending(node: Node, sources: list[Node]) -> Node:
    node.origins = tuple(("jaxpr", each.name) for each in sources)
    if sources:
        node.location, node.module = sources[0].location, sources[0].module
    return node


def _type(tensor: str) -> str:
    """`f64[4, 3]` for MLIR's `4x3xf64`."""
    sizes = re.match(r"(?:\d+x)*", tensor)
    prefix = sizes[0] if sizes else ""
    return f"{tensor[len(prefix) :]}[{', '.join(prefix.split('x')[:-1])}]" if tensor else ""
