"""An operator's schema, what it writes, and the schema of its functional form.

Everything is derived from the dispatcher's own schema object. torchgen's parser would refuse the
annotations that `custom_op` writes, optional lists, and names that break its conventions.
"""

import inspect
import re
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.compat.torch.private import schema_of
from inspector.errors import InspectorError
from inspector.model import OpSchema, SchemaKind
from inspector.observe.values import describe, error_text, shorten

#: Each mutable operator's name, and that of the form that `register_functional_op` gave it.
registered_twins: dict[str, str] = {}

_ANNOTATION = re.compile(r"(?<=[\w\]?)])\([\w|*$]+!?(?: -> [\w|*$]*)?\)")
_TOKEN = re.compile(r"\"(?:\\.|[^\"\\])*\"|'(?:\\.|[^'\\])*'|.", re.DOTALL)
_AUGMENTED = re.compile(
    r"__i(add|sub|mul|matmul|truediv|floordiv|mod|pow|lshift|rshift|and|xor|or)__"
)
_OUT = re.compile(r"(^|_)out(put)?s?\d*($|_)")
_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def is_op(thing: object) -> bool:
    """Whether `thing` is an overload, a packet or a `custom_op`."""
    return isinstance(
        thing, (private.overload.get(), private.packet.get(), torch.library.CustomOpDef)
    )


def has_schema(thing: object) -> bool:
    return is_op(thing) or (not isinstance(thing, str) and _operator_named(thing) is not None)


def _operator_named(thing: object) -> Any:
    """For `aten::add_`, `aten.add.Tensor`, `torch.add` and `torch.Tensor.add_`."""
    name = thing if isinstance(thing, str) else ""
    if inspect.isroutine(thing) and (home := getattr(thing, "__objclass__", thing).__module__):
        name = f"aten.{thing.__name__}" if home.partition(".")[0] == "torch" else ""
    steps = re.split(r"::|\.", name.removeprefix("torch.ops."))
    if len(steps) not in (2, 3) or not all(map(str.isidentifier, steps)):
        return None
    with suppress(AttributeError):
        found = reduce(getattr, steps, torch.ops)
        return found if is_op(found) else None
    return None


def overloads(op: Any) -> list[Any]:
    """The overloads that an operator stands for, with the default one first."""
    if isinstance(op, torch.library.CustomOpDef):
        return [private.overload_of(op)]
    if isinstance(op, private.packet.get()):
        names = sorted(op.overloads(), key=lambda name: name != "default")
        # Overloads that only TorchScript knows work on lists and numbers, and go last.
        found = (getattr(op, name) for name in names)
        return sorted(found, key=lambda each: "Tensor" not in str(schema_of(each)))
    return [op]


def schema(op: Any, /) -> OpSchema:
    """Shows which arguments an operator mutates, and the schema of its functional form.

    Args:
        op: An overload, an overload packet, a `custom_op`, a function such as `torch.add`, a name
            such as `"aten::add_"`, or a schema string.

    Returns:
        The original and the functional schema.

    Raises:
        InspectorError: If `op` is none of these.
    """
    op = _operator_named(op) or op
    if isinstance(op, str):
        return _describe(_parse(op))
    if isinstance(op, private.function_schema.get()):
        return _describe(op)
    if not is_op(op):
        raise InspectorError(
            "schema takes an operator such as torch.ops.aten.add_, a custom_op or a schema "
            f"string, but got {describe(op)}."
        )
    described = tuple(_describe(schema_of(each)) for each in overloads(op))
    if not described:
        raise InspectorError(f"The operator {op} has no overloads.")
    if isinstance(op, private.packet.get()):
        return replace(described[0], overloads=described)
    return described[0]


def _parse(text: str) -> Any:
    if re.fullmatch(r"\w+(::|\.)[\w.]+", text):
        raise InspectorError(f"There is no operator {shorten(text, 200)!r}.")
    try:
        return private.parse_schema(text)
    except (RuntimeError, ValueError, IndexError) as error:
        raise InspectorError(
            f"{shorten(text, 200)!r} is not a schema such as 'ns::f(Tensor(a!) x) -> ()'. "
            f"torch's parser says: {error_text(error, lines=1)}"
        ) from None


def is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def _describe(parsed: Any) -> OpSchema:
    kind = _kind(parsed)
    name = parsed.name.replace("::", ".")
    name += f".{parsed.overload_name or 'default'}" if "::" in parsed.name else ""
    mutates = tuple(each.name for each in parsed.arguments if is_written(each))
    aliases = tuple(each.name for each in parsed.arguments if _is_returned(each, parsed))
    if not mutates:
        return OpSchema(name, kind, str(parsed), str(parsed), (), aliases)
    signature = functional_signature(parsed)
    twin = _twin(name, parsed, signature)
    if twin is not None:
        functional = twin.name()
    else:
        functional = _base_name(parsed) + ("_functional" if kind == SchemaKind.MUTABLE else "")
    return OpSchema(
        name, kind, str(parsed), functional + signature, mutates, aliases, twin and str(twin)
    )


def _alias_sets(argument: Any) -> set[str]:
    info = argument.alias_info
    return set() if info is None else {*info.before_set, *info.after_set}


def _is_returned(argument: Any, parsed: Any) -> bool:
    ours = _alias_sets(argument)
    for result in parsed.returns:
        theirs = _alias_sets(result)
        # The annotation of a list's elements is not exposed: `Tensor(a)[]` has empty sets.
        if ours & theirs or ("*" in ours and result.alias_info is not None and not theirs):
            return True
    return False


def _outs(parsed: Any) -> list[str]:
    """The arguments that only receive results. Other keyword-only ones may be read as well."""
    candidates = [each for each in parsed.arguments if each.kwarg_only and is_written(each)]
    if parsed.name.startswith("aten::") or _OUT.search(parsed.overload_name):
        return [each.name for each in candidates]
    return [e.name for e in candidates if _is_returned(e, parsed) or _OUT.fullmatch(e.name)]


def _base_name(parsed: Any) -> str:
    namespace, separator, name = parsed.name.rpartition("::")
    if augmented := _AUGMENTED.fullmatch(name):
        name = f"__{augmented[1]}__"
    elif not name.endswith("__"):
        name = name.removesuffix("_")
    return str(namespace + separator + name)


def _kind(parsed: Any) -> SchemaKind:
    if not any(is_written(each) for each in parsed.arguments):
        return SchemaKind.FUNCTIONAL
    if _outs(parsed):
        return SchemaKind.OUT
    first = parsed.arguments[0]
    conventional = (
        first.name == "self" or parsed.name.startswith("aten::") or _is_returned(first, parsed)
    )
    if is_written(first) and conventional and _base_name(parsed) != parsed.name:
        return SchemaKind.INPLACE
    return SchemaKind.MUTABLE


def _declarations(parsed: Any) -> tuple[list[str], list[str]]:
    """The text of each argument (and of the `*`), and of each result, without annotations."""
    text = str(parsed)
    arguments, rest = _split(text[text.index("(") :])
    rest = rest.removeprefix(" -> ")
    results = _split(rest)[0] if rest.startswith("(") else [rest]
    if len(results) != len(parsed.returns) and not rest.endswith("...)"):
        results = [rest]  # One result, of a tuple type.
    return [_plain(each) for each in arguments], [_plain(each) for each in results]


def _split(text: str) -> tuple[list[str], str]:
    """The items in the parentheses that `text` opens with, and what follows them."""
    items, depth = [""], 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([") - (token[0] in ")]")
        if depth == 0:
            return [each.strip() for each in items if each.strip()], text[token.end() :]
        if token[0] == "," and depth == 1:
            items.append("")
        elif token.start():
            items[-1] += token[0]
    raise InspectorError(f"The parentheses of the schema do not match: {text}")


def _plain(declaration: str) -> str:
    head, equals, default = declaration.partition("=")
    # `Future(t)` and `RRef(t)` look like annotations, and are types.
    head = _ANNOTATION.sub(
        lambda m: m[0] if head[: m.start()].endswith(("Future", "RRef", "Await")) else "", head
    )
    return head + equals + default


def functional_signature(parsed: Any) -> str:
    """`(arguments) -> results` with `out` arguments dropped and all that is written returned."""
    declarations, results = _declarations(parsed)
    named = [each for each in declarations if each not in ("*", "...")]
    text_of = dict(zip((each.name for each in parsed.arguments), named, strict=True))
    outs = _outs(parsed)
    dropped = [text_of[name] for name in outs]
    kept = [each for each in declarations if each not in dropped]
    if kept[-1:] == ["*"]:
        kept.pop()
    written = [e for e in parsed.arguments if is_written(e) and not _is_returned(e, parsed)]
    # torchgen's order: `self`, then the `out` arguments, then the others.
    if outs:
        written.sort(key=lambda each: (each.name != "self", each.name not in outs))
    for argument in written:
        results.append(text_of[argument.name].partition("=")[0].rpartition(" ")[0])
    if any(" " in each and not each.endswith((")", "]")) for each in results) and written:
        results = [re.sub(r" \w+$", "", each) for each in results]
    single = len(results) == 1 and re.fullmatch(r"[\w.\[\]?]+", results[0])
    return f"({', '.join(kept)}) -> {results[0] if single else '(' + ', '.join(results) + ')'}"


def _shape(parsed: Any) -> tuple[list[tuple[str, str, bool]], list[str]]:
    """What two forms of an operator share. A factory's `out=` form lacks the tensor options."""
    arguments = [(each.name, str(each.type), each.kwarg_only) for each in parsed.arguments]
    names = [name for name, _, keyword in arguments if keyword]
    if all(option in names for option in _TENSOR_OPTIONS):
        arguments = [each for each in arguments if each[0] not in _TENSOR_OPTIONS]
    return arguments, [str(each.type) for each in parsed.returns]


def _twin(name: str, parsed: Any, signature: str) -> Any:
    namespace, _, base = _base_name(parsed).rpartition("::")
    homes = [(namespace or "aten", base), (namespace or "aten", f"{base}_functional")]
    if name in registered_twins:
        namespace, _, base = registered_twins[name].partition("::")
        homes.insert(0, (namespace, base.partition(".")[0]))
    wanted = _shape(private.parse_schema("f" + signature))
    for namespace, base in homes:
        # An operator is gone once its library is.
        with suppress(AttributeError, RuntimeError):
            for candidate in overloads(getattr(getattr(torch.ops, namespace), base)):
                if not schema_of(candidate).is_mutable and _shape(schema_of(candidate)) == wanted:
                    return candidate
    return None
