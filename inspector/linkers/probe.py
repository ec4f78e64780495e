"""Questions about a PyTensor function or variable that run none of the function's own code."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from typing import Any

from pytensor.compile.executor import Function as PyTensorFunction
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs, io_toposort

from inspector.errors import InspectorError
from inspector.linkers import accounts, checking, functions
from inspector.linkers.functions import Function, Target
from inspector.linkers.graphs import Graph
from inspector.linkers.retelling import Retelling
from inspector.linkers.sketch import Sketch
from inspector.model import Cause, CauseKind, Check, Journal, Stage
from inspector.observe import sources


def is_function(thing: object) -> bool:
    return isinstance(thing, PyTensorFunction)


def is_variable(thing: object) -> bool:
    """True for a variable, and for a list or tuple of them such as `pytensor.grad` returns."""
    if isinstance(thing, list | tuple):
        return bool(thing) and all(isinstance(each, Variable) for each in thing)
    return isinstance(thing, Variable)


def draw(variable: Any) -> Stage:
    """The graph that computes one or more variables, as it was written."""
    outputs = list(variable) if isinstance(variable, list | tuple) else [variable]
    inputs = [each for each in graph_inputs(outputs) if not isinstance(each, Constant)]
    stage = Sketch("pytensor", Graph(inputs, outputs, list(io_toposort(inputs, outputs)))).stage
    stage.sources = sources.read({node.location.file for node in stage.nodes if node.location})
    return stage


def _target(fn: Function) -> Target:
    target = functions.target_of(fn.maker.linker)
    if target is None:
        raise InspectorError(
            f"`{functions.name(fn)}` was built with {type(fn.maker.linker).__name__}. Build it "
            'with `mode=inspector.mode()`, `mode="PYTORCH"` or `mode="JAX"`.'
        )
    return target


def peek(fn: Function) -> Journal:
    """What the function holds now. With nothing compiled, that is still PyTensor's stages."""
    journal = _peek_torch(fn) if _target(fn) == "torch" else _peek_jax(fn)
    name, portrait = functions.name(fn), functions.portrait(fn)
    fallbacks, failure = functions.fallbacks(fn), getattr(fn.vm.jit_fn, "failure", {})
    if not journal.compilations or failure:
        journal.compilations.append(accounts.graphs_only(name, portrait, {**fallbacks, **failure}))
    shown = journal.compilations[-1].id
    for finding in accounts.findings(name, portrait, {**fallbacks, **failure}, shown):
        journal.report(finding)
    if unseen := portrait.stages["rewritten"].note:
        journal.note(unseen)
    return journal


def _peek_torch(fn: Function) -> Journal:
    from inspector.dynamo import probe

    return probe.peek(fn.vm.jit_fn.fn, name=functions.name(fn), frontend=Retelling(fn))


def _peek_jax(fn: Function) -> Journal:
    from inspector.linkers import jax_calls

    journal = Journal(origin="peek")
    journal.compilations += [jax_calls.compilation_for(fn, key) for key in jax_calls.known_keys(fn)]
    if jax_calls.is_empty(fn) and not journal.compilations:
        journal.note(f"JAX has compiled nothing for `{functions.name(fn)}` yet.")
    elif not journal.compilations:
        journal.note(
            "JAX does not list what it has compiled. To see the stages `jaxpr` and `stablehlo`, "
            'call the function in a recording, or build it with `mode=inspector.mode("jax")`.'
        )
    if note := accounts.generator_note(fn):
        journal.note(note)
    return journal


def would_recompile(fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Cause]:
    target, inputs = _target(fn), functions.bind(fn, args, kwargs)
    if target == "jax":
        return _would_recompile_jax(fn, inputs)
    from inspector.dynamo import probe
    from inspector.linkers import torch_stock

    runner = fn.vm.jit_fn
    ours = functions.is_ours(fn)
    tensors = runner.tensors(inputs) if ours else torch_stock.tensors(inputs)
    with nullcontext() if ours else torch_stock.functors_in_place(runner):
        causes = probe.would_recompile(runner.fn, tuple(tensors), {})
    return [
        replace(each, name=functions.name(fn))
        if each.kind == CauseKind.UNKNOWN
        else Retelling(fn).retell_cause(each)
        for each in causes
    ]


def _would_recompile_jax(fn: Function, inputs: list[Any]) -> list[Cause]:
    from inspector.linkers import jax_calls, jax_signatures

    def unknown(reason: str) -> list[Cause]:
        return [Cause(CauseKind.UNKNOWN, functions.name(fn), "", reason)]

    key, known = jax_calls.key_of(fn, inputs), jax_calls.known_keys(fn)
    if jax_calls.is_empty(fn):
        return unknown("nothing is compiled yet")
    if key in known:
        return []
    if not known or jax_calls.has_unseen_entries(fn):
        return unknown("JAX does not list what it compiled outside a recording")
    return jax_signatures.nearest(key, known, functions.portrait(fn).inputs)[1]


def check(fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Check:
    return checking.check(fn, _target(fn), functions.bind(fn, args, kwargs))


def is_point_function(thing: object) -> bool:
    """PyMC's wrapper, which takes the inputs of its function as one dict."""
    kind = getattr(sys.modules.get("pymc.pytensorf"), "PointFunc", None)
    return kind is not None and isinstance(thing, kind)


def check_point_function(wrapper: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Check:
    given = [*args, *kwargs.values()]
    if len(given) != 1 or not isinstance(given[0], Mapping):
        raise InspectorError("A PyMC function takes one dict, such as `model.initial_point()`.")
    try:
        _target(wrapper.f)
    except InspectorError as error:
        return Check(False, message=f"Nothing was compared: {error}")
    return check(wrapper.f, (), given[0])


def relink(fn: Function, *, device: Any, backend: Any, dynamic: bool | None) -> Function:
    """The same rewritten graph and shared variables, linked anew with an empty cache."""
    from inspector.linkers.modes import mode

    if _target(fn) != "torch":
        raise InspectorError(
            f"`{functions.name(fn)}` runs on JAX, which has no backend or dynamic sizes to "
            "choose. Build it with `mode=inspector.mode()`."
        )
    options = getattr(fn.maker.linker, "options", None)
    kept = {"fullgraph": options.fullgraph, "fallback": options.fallback} if options else {}
    maker = copy(fn.maker)
    maker.name = functions.name(fn)
    maker.mode = mode(device=device, backend=backend, dynamic=dynamic, **kept)
    maker.linker = copy(maker.mode.linker).accept(maker.fgraph)
    return maker.create()
