"""A script that compiles one graph again, with nothing but torch and random inputs."""

import ast
import builtins
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from inspector.errors import InspectorError
from inspector.model.graph import NodeKind, Stage

if TYPE_CHECKING:
    from inspector.model.compilation import Compilation

_TENSOR = re.compile(r"(\w+)\[(.*?)\](?:\[(.*)\])?([a-z]+(?::\d+)?)?")
_DTYPES = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}
_NARROW = {"bf16": "bfloat16", "f16": "float16"}
_BACKENDS = ("eager", "aot_eager", "inductor")
_IMPORTS = """import math
import operator
from math import inf, nan

import torch
import torch.utils.checkpoint
from torch import device"""
_IMPORTED = {"math", "operator", "inf", "nan", "torch", "device", "tensor", "self"}
_TORCHS_OWN = ("aten", "prims", "higher_order", "inductor", "quantized", "mkldnn", "profiler")
_CHECKPOINT = "torch.ops.higher_order.tag_activation_checkpoint"
_HELPER = '''def tensor(size, stride, dtype, device, requires_grad=False):
    """Integers are 0 or 1, so that they are in range as indices."""
    if stride is None:
        stride = torch.empty(size, device="meta").stride()
    count = 1 + sum((n - 1) * step for n, step in zip(size, stride)) if all(size) else 0
    if dtype.is_floating_point or dtype.is_complex:
        values = torch.rand(count, device=device).to(dtype)
    else:
        values = torch.randint(2, (count,), device=device).to(dtype)
    return values.as_strided(size, stride).detach().requires_grad_(requires_grad)'''
RAN = "It compiled and ran."
_RUN = """def run(function, seed=None):
    # With a seed, the inputs are moved about as rounding does, to see how far the results move.
    torch.manual_seed(0)
    inputs, generator = make_inputs(), torch.Generator().manual_seed(seed or 0)
    for each in filter(torch.is_tensor, inputs if seed else ()):
        if precision := precision_of(each.dtype):
            errors = torch.randn(each.shape, generator=generator, dtype=torch.float64)
            moved = wide(each) * (1 + errors * PRECISIONS[{moved_in}][1])
            once = tuple(slice(None) if step else slice(1) for step in each.stride())
            each.data[once].copy_(moved[once])
    with {context}:
        results = torch.utils._pytree.tree_leaves(function(*inputs))
    tensors = [each for each in results if isinstance(each, torch.Tensor)]
    if needed := [weighted(each).sum().real for each in tensors if each.requires_grad]:
        sum(needed).backward()
    given = list(filter(torch.is_tensor, inputs))
    memory = [each.untyped_storage().data_ptr() for each in given + tensors]
    named = {{"result": results, "input": given, "gradient": [e.grad for e in given]}}
    named["the tensor that shares memory with result"] = map(memory.index, memory[len(given) :])
    return {{
        f"{{kind}} {{index}}": torch.as_tensor(value)
        for kind, values in named.items()
        for index, value in enumerate(values)
        if value is not None
    }}


def weighted(value):
    weights = torch.linspace(0.5, 1.5, value.numel(), device=value.device)
    return value * weights.view(value.shape)


def wide(value):
    is_real = value.is_floating_point()
    return value.detach().cpu().to(torch.float64 if is_real else value.dtype)


def noises(name):
    for seed in range(1, RERUNS + 1):
        yield MARGIN * abs(wide(run(graph, seed)[name]) - wide(eager[name]))


compiled = run(torch.compile(graph, {options}))
print("{ran}")
eager = run(graph)
assert compiled.keys() == eager.keys(), compiled.keys() ^ eager.keys()
for name, wanted in eager.items():
    got = compiled[name]
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{{name}} has another type"
    wrong = mismatches(wide(wanted), wide(got), precision_of(wanted.dtype), noises(name))
    assert not wrong.any(), f"{{name}} has {{wide(got)[wrong]}}, not {{wide(wanted)[wrong]}}"
print("It agrees with eager mode.")"""
#: The value of a symbolic size that the recording does not have.
_ANY_SIZE = "8"


@dataclass(frozen=True)
class Given:
    """What the maker of a cut-down graph knows, and a compilation has only in its guards."""

    requires_grad: list[bool]
    #: The context managers around the call, as code.
    context: str
    #: The name of a file beside the script that holds the inputs. Empty for random ones.
    inputs: str


def script(compilation: "Compilation", given: Given | None = None) -> str:
    """From the first graph if it calls only torch, and otherwise from the one in ATen's ops."""
    stages, problem = compilation.stages, "it has no torch graph"
    for name in (name for name in ("dynamo", "exported", "traced", "aten") if name in stages):
        try:
            return _Script(compilation, stages[name], given).text()
        except (ValueError, SyntaxError) as error:
            problem = str(error)
    raise InspectorError(f"{compilation.id} of `{compilation.function}` has no repro: {problem}.")


class _Script:
    def __init__(self, compilation: "Compilation", stage: Stage, given: Given | None) -> None:
        self.compilation, self.stage, self.given = compilation, stage, given
        text = stage.text.partition("\nGraph signature:")[0].removeprefix("ExportedProgram:")
        # Torch prints a class under any name, and a few values as no Python.
        text = re.sub(r"class <(\w+)>\(", r"class \1_(", text)
        text = re.sub(r"\bmath_(\w+)\(|\b_operator[._](\w+)\(", _qualified, text)
        text = text.replace(_CHECKPOINT, "torch.utils.checkpoint.checkpoint")
        if "autograd_function_apply" in text:
            raise ValueError("its graph holds an `autograd.Function`, and was not lowered to ATen")
        indent = re.search(r"^( *)class ", text, re.MULTILINE)
        tree = ast.parse(f"if True:\n{text}" if indent and indent[1] else text)
        graph = next((each for each in ast.walk(tree) if isinstance(each, ast.ClassDef)), None)
        if graph is None:
            raise ValueError("its graph could not be read")
        self.graph, graph.name = graph, "Graph"
        self.symbols: set[str] = set()

    def text(self) -> str:
        compilation = self.compilation
        inputs = "".join(f"        {each},\n" for each in self._inputs())
        self._complete(self.graph)
        self._require_known_names()
        sizes = [f"{s} = {int(compilation.hints.get(s, _ANY_SIZE))}" for s in sorted(self.symbols)]
        ops = set(re.findall(r"torch\.ops\.(\w+)\.(\w+)", self.stage.text))
        custom = sorted(f"{home}::{op}" for home, op in ops if home not in _TORCHS_OWN)
        file = self.given.inputs if self.given else ""
        what = "A part" if self.given else f"The graph {compilation.id!r}"
        source = f"the inputs in {file!r}" if file else "random inputs"
        heading = [f"# {what} of {compilation.function!r}, on {source}."]
        loaded = f"torch.load(pathlib.Path(__file__).with_name({file!r}), weights_only=True)"
        made = loaded if file else f"[\n{inputs}    ]"
        heading += [f"# It needs these operators registered: {', '.join(custom)}."] * bool(custom)
        narrow = [name for short, name in _NARROW.items() if f'"{short}[' in self.stage.text]
        moved_in = repr(narrow[0]) if narrow else "precision"
        parts = [
            "\n".join([*heading, *["import pathlib"] * bool(file), _IMPORTS]),
            _HELPER,
            _tolerance(),
            ast.unparse(self.graph),
            "\n".join(sizes),
            f"def make_inputs():\n    return {made}",
            "\n".join([*self._settings(), "graph = Graph()"]),
            _RUN.format(
                context=self._context(), options=self._options(), moved_in=moved_in, ran=RAN
            ),
        ]
        return "\n\n\n".join(filter(None, parts)) + "\n"

    def _inputs(self) -> Iterator[str]:
        forward = next(each for each in self.graph.body if isinstance(each, ast.FunctionDef))
        nodes = [n for n in self.stage.nodes if n.kind == NodeKind.INPUT and "." not in n.name]
        guards = self.compilation.guards
        with_grad = {each.name for each in guards if "requires_grad=True" in each.raw}
        needs = self.given.requires_grad if self.given else [n.label in with_grad for n in nodes]
        for parameter, needs_grad in zip(forward.args.args[1:], needs, strict=True):
            yield self._value(parameter.annotation, parameter.arg, needs_grad)

    def _value(self, annotation: ast.expr | None, name: str, with_grad: bool = False) -> str:
        kind = str(annotation.value) if isinstance(annotation, ast.Constant) else ""
        if number := re.fullmatch(r"Sym\((.*)\)", kind):
            return self._size(number[1])
        tensor = _TENSOR.fullmatch(kind)
        if tensor is None:
            raise ValueError(f"`{name}` is not a plain tensor or size")
        short, size, stride, device = tensor.groups()
        dtype = re.sub(r"^([a-z]+?)(\d+)(?=e|$)", _dtype, "bool" if short == "b8" else short)
        sizes, strides = f"[{self._size(size)}]", stride and f"[{self._size(stride)}]"
        grad = ", requires_grad=True" * with_grad
        return f"tensor({sizes}, {strides or None}, torch.{dtype}, {device or 'cpu'!r}{grad})"

    def _size(self, expression: str) -> str:
        """Only arithmetic on symbols gets into the script, whatever a file holds."""
        expression = expression.replace("Max(", "max(").replace("Min(", "min(")
        if not re.fullmatch(r"(?:[a-z]{1,2}\d+|max|min|[\d\s,()+*/%-])*", expression):
            raise ValueError(f"the size `{expression}` cannot be computed")
        self.symbols.update(re.findall(r"\b[a-z]{1,2}\d+\b", expression))
        return expression

    def _complete(self, graph: ast.ClassDef) -> None:
        """Gives a printed class the inner graphs and the constants that its `forward` reads."""
        forward = next(each for each in graph.body if isinstance(each, ast.FunctionDef))
        inner = [each for each in graph.body if isinstance(each, ast.ClassDef)]
        lines = {each.name: f"self.{each.name} = self.{each.name}_class()" for each in inner}
        for each in inner:
            each.name += "_class"
            self._complete(each)
        for statement in forward.body:
            match getattr(statement, "value", None):
                case ast.Attribute(value=ast.Name("self"), attr=name) if name not in lines:
                    value = self._value(getattr(statement, "annotation", None), name)
                    lines[name] = f"self.{name} = {value}"
        if lines:
            body = "\n    ".join(["def __init__(self):", "super().__init__()", *lines.values()])
            graph.body.insert(0, ast.parse(body).body[0])

    def _require_known_names(self) -> None:
        nodes = list(ast.walk(self.graph))
        names = [each for each in nodes if isinstance(each, ast.Name)]
        known = {each.id for each in names if isinstance(each.ctx, ast.Store)}
        known |= {each.arg for each in nodes if isinstance(each, ast.arg)}
        known |= {*_IMPORTED, *self.symbols, *vars(builtins)}
        if unknown := next((each.id for each in names if each.id not in known), None):
            raise ValueError(f"its graph calls `{unknown}`, which is not part of torch")
        for each in nodes:
            match each:
                case ast.Attribute(value=ast.Attribute(value=ast.Name("self"), attr=module)):
                    raise ValueError(f"its graph reads the module `{module}`")

    def _settings(self) -> Iterator[str]:
        for name in ("capture_scalar_outputs", "capture_dynamic_output_shape_ops"):
            if re.search(r"\bu\d+\b", self.stage.text):
                yield f"torch._dynamo.config.{name} = True"

    def _context(self) -> str:
        """The grad mode and the autocast that the graph was compiled under."""
        if self.given:
            return self.given.context
        guards = "\n".join(each.raw for each in self.compilation.guards)
        found = re.search(r"global_state\(\) against (\{.*\})", guards)
        state = json.loads(found[1]) if found else {}
        context = [f"torch.set_grad_enabled({bool(state.get('grad_mode', True))})"]
        if any(state.get("autocast_state", {}).get("enabled", ())) and self.stage.name != "aten":
            device = "cuda" if "cuda" in self.compilation.device else "cpu"
            dtype = "bfloat16" if '"bf16[' in self.stage.text else "float16"
            context.append(f"torch.autocast({device!r}, torch.{dtype})")
        return ", ".join(context)

    def _options(self) -> str:
        backend = self.compilation.backend if self.compilation.backend in _BACKENDS else "inductor"
        options = [f"backend={backend!r}", f"dynamic={bool(self.symbols)}"]
        if backend == "inductor":
            # Inductor then draws the same random numbers as eager mode.
            own = {"fallback_random": True} if re.search("rand|dropout", self.stage.text) else {}
            own |= _literals(self.compilation.options)
            options += [f"options={own!r}"] * bool(own)
        return ", ".join(options)


def _tolerance() -> str:
    """The rule by which `check` compares, as source, since the script must not import us."""
    module = ast.parse(files("inspector").joinpath("rerun/tolerance.py").read_bytes())
    return ast.unparse(ast.Module(module.body[1:], []))


def _literals(options: dict[str, str]) -> dict[str, Any]:
    """An option such as a custom pass is the user's code, and cannot go into the script."""
    found = {}
    for name, value in options.items():
        with suppress(ValueError, SyntaxError):
            found[name] = ast.literal_eval(value)
    return found


def _qualified(found: re.Match[str]) -> str:
    return f"math.{found[1]}(" if found[1] else f"operator.{found[2]}("


def _dtype(found: re.Match[str]) -> str:
    return _DTYPES.get(found[1], found[1]) + found[2] + "_" * (found.end() < len(found.string))
