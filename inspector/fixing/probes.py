"""Inputs that a program never saw, made from those of a call that it did make."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

_MOST_SIZES, _MOST_ALONE = 6, 6


@dataclass(frozen=True)
class Probe:
    #: To follow the word `with`, such as "NaN in `x`".
    description: str
    #: By the `id` of a value that the call was given, what takes its place.
    values: dict[int, Any]
    #: False where the original's refusing it only says that the sizes do not fit together.
    must_raise_alike: bool = True
    #: False for those that are left out when time is short.
    is_essential: bool = True


def probes(leaves: dict[str, Any]) -> Iterator[Probe]:
    """`leaves` are the call's arguments and the items in them, by name."""
    generator = torch.Generator().manual_seed(0)
    tensors = {name: each for name, each in leaves.items() if _is_dense(each)}
    groups = [tensors] + [
        {n: t} for n, t in list(tensors.items())[:_MOST_ALONE] if len(tensors) > 1
    ]
    for group in groups:
        names = f"`{next(iter(group))}`" if len(group) == 1 else "every tensor"
        is_essential = group is tensors
        for words, change in _VALUES.items():
            if values := _changed(group, partial(_revalued, change, generator)):
                yield Probe(words.format(names), values, is_essential=is_essential)
        if is_essential:
            yield from _numbers(leaves)
            yield from _sizes(tensors, generator)
        for words, where in (("a last", -1), ("a first", 0)):
            # A size of 1 broadcasts along any axis, the wrong one too.
            values = _changed(tensors, partial(_resized, 1, 3, slice(None), generator))
            values |= _changed(group, partial(_with_dimension, where, generator))
            yield Probe(f"{words} dimension more in {names}", values, False, is_essential)


def _is_dense(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_quantized
    return is_plain and value.layout == torch.strided and not (value.is_meta or value.is_nested)


def _changed(tensors: dict[str, Any], change: Callable[[Any], Any]) -> dict[int, Any]:
    found = {}
    for tensor in tensors.values():
        if (new := change(tensor.detach().cpu())) is not None:
            new = new.to(tensor.device, tensor.dtype)
            if new.shape == tensor.shape:
                new = torch.empty_like(tensor.detach()).copy_(new)
            found[id(tensor)] = new.requires_grad_(tensor.requires_grad)
    return found


def _revalued(change: Callable[..., Any], generator: torch.Generator, tensor: Any) -> Any:
    return change(tensor, generator) if tensor.numel() else None


def _floats(change: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda tensor, _: change(tensor) if tensor.is_floating_point() else None


def _others(change: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda t, _: None if t.is_floating_point() or t.is_complex() else change(t)


def _with_one(value: float, tensor: Any) -> Any:
    flat = tensor.flatten().clone()
    flat[-1] = value
    return flat.view(tensor.shape)


def _largest(tensor: Any) -> Any:
    """A wide integer may become a size, so it stays small enough to allocate."""
    if tensor.dtype == torch.bool or tensor.element_size() > 2:
        return torch.full_like(tensor, 300)
    return torch.full_like(tensor, torch.iinfo(tensor.dtype).max)


def _shuffled(tensor: Any, generator: torch.Generator) -> Any:
    if tensor.is_floating_point():
        return torch.randn(tensor.shape, generator=generator, device="cpu")
    if tensor.dtype == torch.bool:
        return torch.rand(tensor.shape, generator=generator, device="cpu") < 0.5
    picks = torch.randint(tensor.numel(), tensor.shape, generator=generator, device="cpu")
    return tensor.flatten()[picks]


_VALUES: dict[str, Callable[..., Any]] = {
    "zeros in {}": lambda tensor, _: torch.zeros_like(tensor),
    "ones in {}": lambda tensor, _: torch.ones_like(tensor),
    "random values in {}": _shuffled,
    "{} negated": lambda tensor, _: ~tensor if tensor.dtype == torch.bool else -tensor,
    "positive values in {}": _floats(lambda tensor: tensor.abs() + 0.5),
    "negative values in {}": _floats(lambda tensor: -tensor.abs() - 0.5),
    **{
        f"{{}} times {factor:g}": _floats(partial(torch.mul, other=factor))
        for factor in (1e-6, 0.01, 10, 1000)
    },
    "very small values in {}": _floats(lambda t: t * math.sqrt(torch.finfo(t.dtype).tiny)),
    "very large values in {}": _floats(lambda t: t * math.sqrt(torch.finfo(t.dtype).max)),
    "values near the largest in {}": _floats(
        lambda tensor: torch.full_like(tensor, torch.finfo(tensor.dtype).max / 4)
    ),
    "large integers in {}": _others(_largest),
    "one value of 100 in {}": _floats(partial(_with_one, 100)),
    "a NaN in {}": _floats(partial(_with_one, math.nan)),
    "an infinity in {}": _floats(partial(_with_one, math.inf)),
    "a negative infinity in {}": _floats(partial(_with_one, -math.inf)),
}


def other_numbers(number: Any) -> list[Any]:
    if isinstance(number, bool):
        return [not number]
    if isinstance(number, int):
        return [each for each in (0, 1, 2 * number + 1, 1000) if each != number]
    return [each for each in (0.0, -number, number * 1e-6, number * 1e6) if each != number]


def _numbers(leaves: dict[str, Any]) -> Iterator[Probe]:
    numbers = [(name, each) for name, each in leaves.items() if type(each) in (bool, int, float)]
    for name, number in numbers[:_MOST_ALONE]:
        for other in other_numbers(number):
            yield Probe(f"{other} for `{name}`", {id(number): other})


def _sizes(tensors: dict[str, Any], generator: torch.Generator) -> Iterator[Probe]:
    """Equal sizes change together. Sizes that become equal show an axis that is mixed up."""
    seen = list(dict.fromkeys(size for each in tensors.values() for size in each.shape if size))
    seen = seen[:_MOST_SIZES]
    for size in seen:
        for new in dict.fromkeys((0, 1, 2, size + 3, *(each for each in seen if each <= 64))):
            for words, dims in (("each size", slice(None)), ("a first size", slice(1))):
                values = _changed(tensors, partial(_resized, size, new, dims, generator))
                is_repeat = dims.stop and not any(size in t.shape[1:] for t in tensors.values())
                if values and new != size and not is_repeat:
                    yield Probe(f"{words} of {size} made {new}", values, False, new <= 2)


def _resized(old: int, new: int, dims: slice, generator: torch.Generator, tensor: Any) -> Any:
    shape = list(tensor.shape)
    shape[dims] = [new if size == old else size for size in shape[dims]]
    return None if shape == list(tensor.shape) else _refilled(tensor, shape, generator)


def _with_dimension(where: int, generator: torch.Generator, tensor: Any) -> Any:
    shape = [3 if size == 1 else size for size in tensor.shape]
    return _refilled(tensor, [*shape, 3] if where else [3, *shape], generator)


def _refilled(tensor: Any, shape: list[int], generator: torch.Generator) -> Any:
    """With values drawn from its own, so that indices stay valid and signs stay as they are."""
    if not tensor.numel():
        return None
    if tensor.dtype == torch.bool:
        return torch.rand(shape, generator=generator, device="cpu") < 0.5
    drawn = tensor.flatten()[
        torch.randint(tensor.numel(), shape, generator=generator, device="cpu")
    ]
    if tensor.is_floating_point():
        drawn = drawn * (0.5 + torch.rand(shape, generator=generator, device="cpu") / 2)
    return drawn
