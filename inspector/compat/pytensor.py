"""What we use of PyTensor and PyMC that is not their public API."""

import gc
from collections import deque
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from inspector.observe.functions import closure_of
from inspector.observe.upstream import Private

_IN_VERSION_2 = "pytensor.compile.function.types"
function_class = Private("pytensor.compile.executor", "Function", formerly=_IN_VERSION_2)
call = Private("pytensor.compile.executor", "Function.__call__", formerly=_IN_VERSION_2)
rewrite = Private("pytensor.compile.maker", "FunctionMaker.prepare_fgraph", formerly=_IN_VERSION_2)
link = Private("pytensor.compile.maker", "FunctionMaker.create", formerly=_IN_VERSION_2)
core_node = Private("pytensor.tensor.blockwise", "Blockwise._create_dummy_core_node")
check_broadcast = Private("pytensor.tensor.elemwise", "Elemwise._check_runtime_broadcast")
check_batch_broadcast = Private("pytensor.tensor.blockwise", "Blockwise._check_runtime_broadcast")
new_variable = Private("pytensor.graph.type", "Type.make_variable")
compile_c = Private("pytensor.link.c.basic", "CLinker.compile_cmodule")
object_mode = Private("pytensor.link.numba.dispatch.basic", "generate_fallback_impl")
_numba_registry = Private("numba.core.typing.templates", "builtin_registry", optional=True)
start_process = Private("multiprocessing.process", "BaseProcess.start", optional=True)
external_sampler = Private("pymc.sampling.mcmc", "_sample_external_nuts", optional=True)

# The functions that derive new variables from one part of a graph, and their local that holds it.
_DERIVING = {
    ("pytensor.gradient", "access_term_cache"): "node",
    ("pytensor.graph.basic", "clone_with_new_inputs"): "self",
    ("pytensor.graph.rewriting.basic", "process_node"): "node",
    ("pymc.logprob.basic", "conditional_logp"): "node",
    ("pymc.pytensorf", "join_nonshared_inputs"): "var",
}
_ASSEMBLING = {"logp", "dlogp", "d2logp", "ValueGradFunction.__init__"}
_PURPOSES = {
    "ValueGradFunction.__init__": "logp_dlogp",
    "make_initial_point_fn": "initial_point",
    "BaseTrace.__init__": "trace",
    "compile_forward_sampling_function": "forward_sample",
    "Variable.eval": "eval",
}


def derived_from(frame: FrameType) -> Any:
    """The node or the variable from which this frame derives new ones, if it does."""
    local = _DERIVING.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))
    return local and frame.f_locals.get(local)


def assembles_model(frame: FrameType) -> bool:
    """Whether this frame joins the terms of a whole model, which belongs to no line of it."""
    names = {frame.f_code.co_name, frame.f_code.co_qualname}
    return frame.f_globals.get("__name__") == "pymc.model.core" and bool(names & _ASSEMBLING)


def purpose(frame: FrameType) -> str:
    """A name for the function that this frame of PyMC or PyTensor is building, if it tells one."""
    module, code = str(frame.f_globals.get("__name__")), frame.f_code
    if code.co_qualname in _PURPOSES and module.startswith(("pymc.", "pytensor.")):
        return _PURPOSES[code.co_qualname]
    is_plumbing = code.co_name in ("compile", "compile_fn", "_compile_fn", "wrapper", "wrapped")
    if not module.startswith("pymc.") or is_plumbing:
        return ""
    return code.co_qualname.removesuffix(".__init__").rpartition(".")[2].removeprefix("compile_")


def wrapped_function(thing: object) -> Any:
    """The PyTensor function inside one of PyMC's wrappers, or None."""
    kinds = {(each.__module__, each.__name__) for each in type(thing).__mro__}
    if ("pymc.pytensorf", "PointFunc") in kinds:
        return getattr(thing, "f", None)
    is_gradient = ("pymc.model.core", "ValueGradFunction") in kinds
    return getattr(thing, "_pytensor_function", None) if is_gradient else None


def nodes_in_object_mode() -> Iterator[tuple[Any, Any]]:
    """Each Op, with its node, for which Numba calls back to Python in any living function.

    Numba hides the parts of a vectorized node in its registry, so they are found from their code.
    """
    constants = object_mode.get().__code__.co_consts
    codes = [each for each in constants if isinstance(each, CodeType) and "op" in each.co_freevars]
    for function in gc.get_referrers(*codes):
        if isinstance(function, FunctionType):
            enclosed = closure_of(function)
            yield enclosed["op"], enclosed["node"]


def numba_source(dispatcher: Any) -> Any:
    """The generated function, which PyTensor wraps in another if it can be cached."""
    return dispatcher.py_func.__globals__.get("jitable_func", dispatcher).py_func


def numba_composite(dispatcher: Any) -> Any:
    """The function generated from the `Composite` that an Elemwise's dispatcher runs, or None."""
    pending, seen = deque([dispatcher]), set()
    while pending:
        thing = pending.popleft()
        function = getattr(thing, "py_func", thing)
        if not isinstance(function, FunctionType) or function in seen:
            continue
        if function.__name__ == "numba_composite" and function is not thing:
            return numba_source(thing)
        seen.add(function)
        pending += closure_of(function).values()
        if hasattr(function, "__source__"):
            pending += map(function.__globals__.get, function.__code__.co_names)
        elif function.__name__.startswith("fused_elemwise"):
            pending += _numba_overloads(function)
    return None


def _numba_overloads(function: FunctionType) -> Iterator[object]:
    """A fused Elemwise is only a name, and Numba's registry holds its code."""
    for registered, kind in _numba_registry.get().globals if _numba_registry.exists() else ():
        if registered is function:
            yield from (getattr(each, "_overload_func", None) for each in kind.templates)


def c_module_file(thunk: object) -> str | None:
    """The compiled module that a thunk runs. None if it runs Python."""
    module = getattr(getattr(thunk, "thunk", thunk), "module", None)
    return getattr(module, "__file__", None)
