"""A printed FX graph as nodes."""

import ast
import re
from dataclasses import dataclass, field

from inspector.model import Location, Node, NodeKind, Stage
from inspector.observe.values import shorten

_CLASS = re.compile(r"(\s*)class (.+?)\(.*\):")
_PARAMETER = re.compile(r'(\*?\w+)\s*(?::\s*(?:"([^"]*)"|[\w.]+))?(?:\s*=\s*[^,]+)?\s*(?:,|$)')
_FILE = re.compile(r"File: (.+?):(\d+) in .*?, code: ?(.*)")
_TENSOR = re.compile(r"(\w+\[.*?\])\[.*\](\w+(?::\d+)?)?")
_RELEASE = re.compile(r";\s+(?:\w+ = )+None$")
_OPERATORS = {
    "Mult": "mul",
    "Div": "truediv",
    "MatMult": "matmul",
    "BitAnd": "and_",
    "BitOr": "or_",
    "BitXor": "xor",
    "USub": "neg",
    "UAdd": "pos",
    "NotEq": "ne",
    "LtE": "le",
    "GtE": "ge",
}


@dataclass
class _Graph:
    """The top graph, or one that a higher-order operation such as `cond` holds."""

    name: str
    indent: int
    nodes: dict[str, Node] = field(default_factory=dict)
    inner: dict[str, "_Graph"] = field(default_factory=dict)
    #: In the order of the signature, which renaming them loses in `nodes`.
    inputs: list[Node] = field(default_factory=list)


def parse_graph(name: str, text: str) -> Stage:
    """Reads `print_readable` text. Inner graphs' nodes are named `inner_graph.node`."""
    top = _Graph("", -1)
    nesting = [top]
    location = None
    # An exported program is printed with a heading, and with its signature after the graph.
    graphs = text.removeprefix("ExportedProgram:").partition("\nGraph signature:")[0]
    lines = enumerate(graphs.split("\n"), 1)
    for number, line in lines:
        code = line.strip()
        graph = nesting[-1]
        if opened := _CLASS.match(line):
            indent = len(opened[1])
            if top.indent < 0:
                top.indent = indent
                continue
            while len(nesting) > 1 and nesting[-1].indent >= indent:
                nesting.pop()
            nesting.append(_Graph(opened[2], indent))
            nesting[-2].inner[opened[2]] = nesting[-1]
        elif code.startswith("#"):
            if comment := _FILE.search(code):
                location = Location(comment[1], int(comment[2][:9]), comment[3])
            elif "No stacktrace" in code:
                location = None
        elif code.startswith("def "):
            location = None
            _add_inputs(graph, code.partition("(")[2], number)
            while not code.endswith(":"):
                number, line = next(lines, (number, ":"))
                code = line.partition("  #")[0].strip()
                _add_inputs(graph, code, number)
        elif code.startswith("return"):
            last = number
            while code.count("(") + code.count("[") > code.count(")") + code.count("]"):
                last, line = next(lines, (last, ")"))
                code += line.partition("  #")[0].strip()
            results = tuple(word for word in re.findall(r"\w+", code) if word in graph.nodes)
            output = Node("output", NodeKind.OUTPUT, "output", results, spans=((number, last),))
            output.arguments = code.removeprefix("return").strip()
            while output.name in graph.nodes:
                output.name += "_"
            graph.nodes[output.name] = output
        elif code:
            _add_statement(graph, _RELEASE.sub("", code), number, location)
    return Stage(name, text, _flatten(top, ""))


def devices(text: str) -> list[str]:
    """The devices that a printed graph's tensors are on."""
    return sorted(set(re.findall(r'\]([a-z]+(?::\d+)?)"', text)))


def op_name(op: str) -> str:
    """`aten.add.Tensor` as `add`."""
    parts = op.split(".")
    return parts[1] if len(parts) > 1 else op


def _type(annotation: str | None) -> str:
    tensor = _TENSOR.fullmatch(annotation or "")
    return tensor[1] if tensor else annotation or ""


def _add_inputs(graph: _Graph, parameters: str, number: int) -> None:
    parameters = re.sub(r"\)(\s*->.*)?:$", "", parameters)
    for name, annotation in _PARAMETER.findall(parameters):
        if name != "self":
            graph.nodes[name] = Node(
                name, NodeKind.INPUT, "input", type=_type(annotation), spans=((number, number),)
            )
            graph.inputs.append(graph.nodes[name])


def _add_statement(graph: _Graph, code: str, number: int, location: Location | None) -> None:
    try:
        statements = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        statements = []
    assigned = [each for each in statements if _target(each)]
    if not assigned:
        _add_unparsed(graph, code, number, location)
        return
    first, binding = statements[0], assigned[0]
    name = _target(binding)
    value = getattr(first, "value", None)
    annotation = getattr(getattr(binding, "annotation", None), "value", "")
    source = graph.nodes.get(value.id) if isinstance(value, ast.Name) else None
    if first is binding and source and source.kind == NodeKind.INPUT:
        # Dynamo prints `l_x_ = L_x_`: one input, whose node has the second name.
        graph.nodes[name] = graph.nodes.pop(source.name)
        source.name, source.spans = name, (*source.spans, (number, number))
        return
    expression: ast.AST = value if first is binding and value is not None else first
    node = Node(name, NodeKind.OP, type=_type(annotation if isinstance(annotation, str) else ""))
    node.location, node.spans = location, ((number, number),)
    node.op, operands = _operation(expression, graph)
    names = [n for operand in operands for n in ast.walk(operand) if isinstance(n, ast.Name)]
    node.inputs = tuple(each.id for each in names if each.id in graph.nodes)
    constants = [
        ast.unparse(operand)
        for operand in operands
        if not any(getattr(each, "id", None) in graph.nodes for each in ast.walk(operand))
    ]
    node.arguments = shorten(", ".join(constants), 200)
    if isinstance(expression, ast.Attribute) and node.arguments.startswith("self"):
        node.kind, node.op, node.arguments = NodeKind.CONSTANT, "constant", ""
        node.label = ast.unparse(expression).removeprefix("self.")
    graph.nodes[name] = node


def _add_unparsed(graph: _Graph, code: str, number: int, location: Location | None) -> None:
    """An argument whose repr is not Python still leaves a node that can be read by eye."""
    if assignment := re.match(r'(\w+)(?:: "([^"]*)")? = ([\w.]+)(.*)', code):
        name, annotation, callee, rest = assignment.groups()
        inputs = tuple(word for word in re.findall(r"\w+", callee + rest) if word in graph.nodes)
        graph.nodes[name] = Node(
            name, NodeKind.OP, _op_name(callee), inputs, _type(annotation), location=location
        )
        graph.nodes[name].spans = ((number, number),)


def _target(statement: ast.stmt) -> str:
    if isinstance(statement, ast.Assign):
        return str(getattr(statement.targets[0], "id", ""))
    return str(getattr(statement.target, "id", "")) if isinstance(statement, ast.AnnAssign) else ""


def _op_name(callee: str) -> str:
    if callee.startswith("torch.ops."):
        return callee.removeprefix("torch.ops.")
    return callee.rpartition(".")[2]


def _operator(operator: ast.AST) -> str:
    name = type(operator).__name__
    return _OPERATORS.get(name, name.lower())


def _operation(expression: ast.AST, graph: _Graph) -> tuple[str, list[ast.AST]]:
    match expression:
        case ast.Call(func=callee, args=args, keywords=keywords):
            operands: list[ast.AST] = [*args, *keywords]
            if isinstance(callee, ast.Attribute) and getattr(callee.value, "id", "") in graph.nodes:
                operands.insert(0, callee.value)
            return _op_name(ast.unparse(callee)), operands
        case ast.BinOp(left=left, op=operator, right=right):
            return _operator(operator), [left, right]
        case ast.Compare(left=left, ops=[comparison], comparators=[right]):
            return _operator(comparison), [left, right]
        case ast.UnaryOp(op=unary, operand=operand):
            return _operator(unary), [operand]
        case ast.Subscript(value=container, slice=index):
            return "getitem", [container, index]
        case ast.Attribute(value=owner, attr=attribute):
            return attribute, [owner]
        case ast.AugAssign(target=target, op=operator, value=right):
            return "i" + _operator(operator), [target, right]
        case ast.Assign(targets=[ast.Subscript(value=container, slice=index)], value=right):
            return "setitem", [container, index, right]
    return "value", [expression]


def _flatten(graph: _Graph, prefix: str) -> list[Node]:
    nodes = []
    places = {id(node): place for place, node in enumerate(graph.inputs)}
    for node in sorted(graph.nodes.values(), key=lambda node: places.get(id(node), len(places))):
        node.name = prefix + node.name
        node.inputs = tuple(prefix + name for name in node.inputs)
        node.module = prefix.rstrip(".")
        if node.kind == NodeKind.CONSTANT and (inner := graph.inner.pop(node.label, None)):
            body = _flatten(inner, f"{prefix}{inner.name}.")
            nodes += body
            node.inputs = tuple(each.name for each in body[-1:])
        nodes.append(node)
    return nodes


def split_arguments(text: str) -> list[str]:
    """Splits at the commas that no bracket encloses."""
    arguments, depth, start = [], 0, 0
    for mark in re.finditer(r"[()\[\]{},]", text):
        if mark[0] != ",":
            depth += 1 if mark[0] in "([{" else -1
        elif depth == 0:
            arguments.append(text[start : mark.start()].strip())
            start = mark.end()
    return [argument for argument in (*arguments, text[start:].strip()) if argument]
