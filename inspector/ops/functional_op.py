"""Giving a mutable operator a functional form, and the kernel that swaps one for the other."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import combinations
from typing import Any

import torch

from inspector.compat.torch import private
from inspector.compat.torch.private import pytree, schema_of
from inspector.errors import InspectorError
from inspector.model import SchemaKind
from inspector.observe.values import describe, error_text
from inspector.ops import schemas, writes
from inspector.ops.writes import tensors_in


def register_functional_op(lib: torch.library.Library, name: str, op: Any) -> Any:
    """Defines and registers the functional form of a mutating operator.

    The new operator clones the arguments that `op` writes, runs `op`, and returns the clones after
    `op`'s own results. Functionalization uses it instead of `op` for as long as `lib` is alive.

    Args:
        lib: The library in which to define the new operator.
        name: The name of the new operator.
        op: The mutating operator.

    Returns:
        The new operator. It has no backward pass.

    Raises:
        InspectorError: If the kind of `op` is not `mutable`, or it returns an alias, or it already
            has a `Functionalize` kernel. Nothing is registered then.
    """
    mutable = _accept(op)
    _accept_name(lib, name)
    # Everything goes into libraries of our own first, so that a failure can take it all back.
    definitions = torch.library.Library(lib.ns, "FRAGMENT")
    link = torch.library.Library(mutable.namespace, "FRAGMENT")
    registration = _Registration(str(mutable), link, definitions)
    try:
        definitions.define(name + schemas.functional_signature(schema_of(mutable)))
        base, _, overload = name.partition(".")
        functional = getattr(getattr(getattr(torch.ops, lib.ns), base), overload or "default")
        kernel = partial(_run_on_clones, mutable)
        definitions.impl(name, kernel, "CompositeExplicitAutograd")
        definitions.impl(name, partial(_without_gradient, functional), "Autograd")
        torch.library.register_fake(functional, lambda *a, **k: kernel(*a, **k), lib=definitions)
        link.impl(mutable, partial(_functionalize, mutable, functional), "Functionalize")
        private.destroy_with(lib, registration)
    except Exception as error:
        registration.destroy()
        raise InspectorError(
            f"torch refused {lib.ns}::{name} as the functional form of {mutable}, and nothing "
            f"was registered: {error_text(error, lines=3)}"
        ) from error
    schemas.registered_twins[str(mutable)] = f"{lib.ns}::{name}"
    return functional


class _Registration:
    """A handle that the user's library destroys along with its own."""

    def __init__(self, op: str, *libraries: torch.library.Library) -> None:
        self.op = op
        self.libraries = libraries

    def destroy(self) -> None:
        schemas.registered_twins.pop(self.op, None)
        for library in self.libraries:
            with suppress(ValueError):  # At exit, torch has already taken its kernels back.
                private.destroy_library(library)
        self.libraries = ()


def _accept(op: Any) -> Any:
    if not schemas.is_op(op):
        raise InspectorError(f"op must be an operator or a custom_op, but is {describe(op)}.")
    choices = schemas.overloads(op)
    if len(choices) != 1:
        raise InspectorError(f"{op} has several overloads. Pass one of: {choices}.")
    mutable = choices[0]
    described = schemas.schema(mutable)
    parsed = schema_of(mutable)
    if described.kind == SchemaKind.FUNCTIONAL:
        reason = "its kind is functional, not mutable: it writes none of its arguments"
    elif described.kind != SchemaKind.MUTABLE:
        reason = f"its kind is {described.kind}, not mutable"
    elif any(each.alias_info is not None for each in parsed.returns):
        reason = "it returns an alias of an argument, which a functional op cannot do"
    elif odd := [
        e.name for e in parsed.arguments if schemas.is_written(e) and "Tensor" not in str(e.type)
    ]:
        reason = f"it writes {odd[0]}, which holds no tensor"
    elif private.has_kernel(mutable.name(), "Functionalize"):
        reason = "it already has a Functionalize kernel"
    else:
        return mutable
    raise InspectorError(f"Cannot give {described.original} a functional form: {reason}.")


def _accept_name(lib: Any, name: Any) -> None:
    if not isinstance(lib, torch.library.Library):
        raise InspectorError(f"lib must be a torch.library.Library, but is {describe(lib)}.")
    if lib.kind == "IMPL" or lib.m is None:
        raise InspectorError(f"{lib!r} cannot define operators. Pass a live DEF or FRAGMENT one.")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*(\.\w+)?", name, re.ASCII):
        raise InspectorError(f"name must be an identifier with no namespace: {describe(name)}.")
    base, _, overload = name.partition(".")
    try:
        private.find_schema(f"{lib.ns}::{base}", overload)
    except RuntimeError:
        return
    raise InspectorError(f"The operator {lib.ns}::{name} is already defined.")


def _written(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The value of each written argument. The dispatcher leaves out those at their default."""
    given = writes.bind(op, args, kwargs)
    declared = [each for each in schema_of(op).arguments if schemas.is_written(each)]
    return [given.get(each.name, each.default_value) for each in declared]


def _run_on_clones(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A tensor that is passed twice stays one tensor, so that the op sees its own writes.
    clones = {id(tensor): tensor.clone() for tensor in tensors_in(_written(op, args, kwargs))}
    args, kwargs = pytree.tree_map(lambda each: clones.get(id(each), each), (args, kwargs))
    result = op(*args, **kwargs)
    count = len(schema_of(op).returns)
    own = [] if count == 0 else [result] if count == 1 else list(result)
    returned: set[int] = set()

    def once(tensor: torch.Tensor) -> torch.Tensor:
        repeated = id(tensor) in returned
        returned.add(id(tensor))
        return tensor.clone() if repeated else tensor

    results = [*own, *pytree.tree_map_only(torch.Tensor, once, _written(op, args, kwargs))]
    return results[0] if len(results) == 1 else tuple(results)


def _functionalize(op: Any, functional: Any, /, *args: Any, **kwargs: Any) -> Any:
    api = private.functionalize_api()
    targets = _written(op, args, kwargs)
    given = tensors_in((args, kwargs))
    if not any(map(private.is_functional, given)):
        with api.redispatch_to_next():
            return op(*args, **kwargs)
    if not all(map(private.is_functional, tensors_in(targets))):
        raise InspectorError(
            f"{op} writes a tensor that the functionalized function did not receive or create. "
            "Pass that tensor as an argument."
        )
    _refuse_overlap(op, tensors_in(targets))
    for tensor in filter(private.is_functional, given):
        api.sync(tensor)
    args, kwargs = api.unwrap_tensors((args, kwargs))
    with api.redispatch_to_next():
        results = functional(*args, **kwargs)
    count = len(schema_of(op).returns)
    results = [results] if count + len(targets) == 1 else list(results)
    for target, update in zip(tensors_in(targets), tensors_in(results[count:]), strict=True):
        api.replace(target, update)
        api.commit_update(target)
        api.sync(target)
    own = api.wrap_tensors(tuple(results[:count]))
    return None if count == 0 else own[0] if count == 1 else own


def _refuse_overlap(op: Any, targets: list[torch.Tensor]) -> None:
    """Of two clones of the same memory, the one written back last would undo the other."""
    for one, other in combinations(targets, 2):
        if one is other or writes.storage_of(one) != writes.storage_of(other):
            continue
        if one.is_contiguous() and other.is_contiguous():
            start = max(one.storage_offset(), other.storage_offset())
            if start < min(each.storage_offset() + each.numel() for each in (one, other)):
                raise InspectorError(
                    f"{op} writes two views that overlap, which its functional form cannot do."
                )


def _without_gradient(functional: Any, /, *args: Any, **kwargs: Any) -> Any:
    with private.below_autograd():
        results = functional(*args, **kwargs)
    tracked = [each for each in tensors_in((args, kwargs)) if each.requires_grad]
    if not tracked or not torch.is_grad_enabled():
        return results
    made = tensors_in(results)
    attached = iter(_NoBackward.apply(str(functional), lambda: made, *tracked))
    return pytree.tree_map_only(torch.Tensor, lambda _: next(attached), results)


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    """Ties results to their inputs, so that backward fails instead of finding no gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, results: Callable[[], list[Any]], *inputs: Any) -> tuple[Any, ...]:
        return tuple(results())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.op = inputs[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NoGradient(
            f"Backward through {ctx.op} is not supported: it is the functional form of a mutable "
            "op, and has no derivative. Detach its inputs, or call it under torch.no_grad()."
        )


class NoGradient(InspectorError, RuntimeError):
    """Backward reached a functional form. Autograd's own errors are `RuntimeError`s too."""
