"""Torch's private functions and classes, and the private attributes of its public objects."""

from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from inspector.observe.upstream import Private

__all__ = ["TorchDispatchMode", "no_torch_function", "pytree"]

#: Reading a tensor needs this everywhere, so it cannot be a feature that turns off.
no_torch_function = torch._C.DisableTorchFunction
#: Our conversions of PyTensor's Ops call these, and dynamo must see the functions themselves.
check_size, standard_gamma = torch._check, torch._standard_gamma

# Observing dynamo.
#: It logs three records for each tensor that a compile meets.
describe_tensor = Private("torch._subclasses.meta_utils", "trace_structured", optional=True)
#: With this module it prints, for the trace, the bytecode of each frame that follows a break.
disassembler = Private("torch._dynamo.convert_frame", "dis", optional=True)
trace_log = Private("torch._logging._internal", "trace_log")
# The wrapper of torch.compile calls these with dynamo off, before the user's function and after it.
before_call = Private("torch._dynamo.eval_frame", "_is_skip_guard_eval_unsafe_stance")
after_call = Private("torch._C", "_functorch.pop_dynamic_layer_stack_and_undo_to_depth")
#: It calls this instead of `after_call` when it is about to raise that `fullgraph` found no frame.
before_no_frames = Private("torch._dynamo.eval_frame", "get_skip_reasons", optional=True)
skip_code = Private("torch._dynamo.eval_frame", "skip_code")
_set_strategy = Private("torch._C._dynamo.eval_frame", "set_code_exec_strategy")
_strategy = Private("torch._dynamo.types", "FrameExecStrategy")
_skip = Private("torch._dynamo.types", "FrameAction.SKIP")
trace_id = Private("torch._guards", "CompileContext.current_trace_id")
traced_stack = Private("torch._guards", "TracingContext.extract_stack")

# The state that guards check.
state_guard = Private("torch._C._dynamo.guards", "GlobalStateGuard")
mode_stack = Private("torch.overrides", "_get_current_function_mode_stack")
default_device = Private("torch.utils._device", "CURRENT_DEVICE")
dispatch_keys = Private("torch._C", "_dispatch_keys")
included_keys = Private("torch._C", "_dispatch_tls_local_include_set")
excluded_keys = Private("torch._C", "_dispatch_tls_local_exclude_set")
_overlapping = Private("torch._C._dynamo.guards", "compute_overlapping_tensors")
_dispatch_modes = Private("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack")

# Dynamo's and inductor's switches.
disabled = Private("torch._dynamo.config", "disable")
stance = Private("torch._dynamo.eval_frame", "_stance.stance")
recompile_limit = Private("torch._dynamo.config", "recompile_limit")
accumulated_limit = Private("torch._dynamo.config", "accumulated_recompile_limit")
allow_rnn = Private("torch._dynamo.config", "allow_rnn")
patch_dynamo = Private("torch._dynamo.config", "patch")
patch_inductor = Private("torch._inductor.config", "patch")
patch_aot = Private("torch._functorch.config", "patch")
cuda_graphs = Private("torch._inductor.config", "triton.cudagraphs")
#: Which sizes dynamo has seen vary. It is keyed by file and line, so a copy of code shares it.
size_history = Private("torch._dynamo.pgo", "_CODE_STATE")
#: `torch.compile` calls this, with its backend as a keyword.
make_compiler = Private("torch._dynamo", "optimize")
#: Each backward pass calls this first. It never raises, so a stand-in shows in no traceback.
before_backward = Private("torch.autograd", "_tensor_or_tensors_to_tuple")
run_backward = Private("torch.autograd", "_engine_run_backward")
reorder_on_hit = Private("torch._C._dynamo.eval_frame", "_set_lru_cache")
inductor_state = Private("torch._inductor.virtualized", "V")
disk_cache_folder = Private("torch._inductor.codecache", "FxGraphCache._get_tmp_dir")
bisector_switch = Private("torch._inductor.compiler_bisector", "CompilerBisector.disable_subsystem")
lookup_backend = Private("torch._dynamo.backends.registry", "lookup_backend")

# Tracing with fake tensors.
_PROXY = "torch.fx.experimental.proxy_tensor"
make_fx = Private(_PROXY, "make_fx")
proxy_mode = Private(_PROXY, "get_proxy_mode")
proxy_slot = Private(_PROXY, "get_proxy_slot")
track_tensors = Private(_PROXY, "track_tensor_tree")
untraced = Private(_PROXY, "disable_proxy_modes_tracing")
shape_env = Private("torch.fx.experimental.symbolic_shapes", "ShapeEnv")
insert_asserts = Private("torch.fx.passes.runtime_assert", "insert_deferred_runtime_asserts")
fake_tensor = Private("torch._subclasses.fake_tensor", "FakeTensor")
fake_mode = Private("torch._subclasses.fake_tensor", "FakeTensorMode")
detect_fake_mode = Private("torch._guards", "detect_fake_mode")
tracing_context = Private("torch._guards", "TracingContext")
tracing = Private("torch._guards", "tracing")
core_decompositions = Private("torch._decomp", "core_aten_decompositions")
in_transform = Private("torch._C", "_are_functorch_transforms_active")
is_transformed = Private("torch._C._functorch", "is_functorch_wrapped_tensor")
no_dispatch_modes = Private("torch.utils._python_dispatch", "_disable_current_modes")
no_transforms = Private("torch._C", "_DisableFuncTorch")
no_autocast = Private("torch._C", "_DisableAutocast")

# Autograd.
#: A checkpoint raises this through the function that it runs again, once it has all that it needs.
stop_recomputing = Private("torch.utils.checkpoint", "_StopRecomputationError", optional=True)
set_grad_enabled = Private("torch._C", "_set_grad_enabled")
set_versions = Private("torch._C._autograd", "_unsafe_set_version_counter")
below_autograd = Private("torch._C", "_AutoDispatchBelowAutograd")
next_sequence_number = Private("torch.autograd", "_get_sequence_nr")
is_profiling = Private("torch.autograd", "_profiler_enabled")
_backward_node = Private("torch._C", "_current_autograd_node")

# Operators and functionalization.
_FUNCTIONAL = "torch._subclasses.functional_tensor"
overload = Private("torch._ops", "OpOverload")
packet = Private("torch._ops", "OpOverloadPacket")
function_schema = Private("torch._C", "FunctionSchema")
parse_schema = Private("torch._C", "parse_schema")
find_schema = Private("torch._C", "_dispatch_find_schema_or_throw")
has_kernel = Private("torch._C", "_dispatch_has_kernel_for_dispatch_key")
functionalize_api = Private(_FUNCTIONAL, "CppFunctionalizeAPI")
functional_mode = Private(_FUNCTIONAL, "FunctionalTensorMode")
functional_tensor = Private(_FUNCTIONAL, "FunctionalTensor")
is_functional = Private("torch", "_is_functional_tensor")
data_changed = Private("torch", "_functionalize_has_data_mutation")
layout_changed = Private("torch", "_functionalize_has_metadata_mutation")
python_dispatcher = Private("torch._dispatch.python", "enable_python_dispatcher")
destroy_library = Private("torch.library", "Library._destroy")
_exclude_keys = Private("torch._C", "_ExcludeDispatchKeyGuard")
_resolve_packet = Private("torch._C", "_jit_resolve_packet")

REGISTRIES = ("_parameters", "_buffers", "_modules")
#: The attributes in which a module keeps its hooks, with what each kind is called.
HOOKS = {
    "_forward_pre_hooks": "forward pre-hook",
    "_forward_hooks": "forward hook",
    "_backward_pre_hooks": "backward pre-hook",
    "_backward_hooks": "backward hook",
}


def skip_with_callees(function: Any) -> None:
    """Dynamo then leaves the function alone, and all that it calls, when it runs at a break."""
    _set_strategy(function.__code__, _strategy(_skip.get(), _skip.get()))


def pass_over(stand_in: Any, original: Any) -> None:
    """Has dynamo trace `original` in place of the stand-in that calls it, and skip that frame."""
    stand_in._torchdynamo_inline = original
    skip_code(stand_in.__code__)


def without_cpp_functionalization() -> Any:
    return _exclude_keys(torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize))


def backward_sequence_number() -> int | None:
    """During backward, the number of the forward operation that is being differentiated."""
    node = _backward_node()
    return None if node is None else int(node._sequence_nr())


def schema_of(op: Any) -> Any:
    """An overload's schema. None for anything else."""
    return getattr(op, "_schema", None)


def overload_of(custom_op: Any) -> Any:
    return custom_op._opoverload


def resolve_overload(packet: Any, args: Any, kwargs: Any) -> Any:
    return getattr(packet, _resolve_packet(packet._qualified_op_name, *args, **kwargs) or "default")


def destroy_with(library: Any, handle: Any) -> None:
    library._registration_handles.append(handle)


def address_of(storage_or_generator: Any) -> int:
    """Equal for Python objects that stand for one C++ object."""
    return int(storage_or_generator._cdata)


def in_backward() -> bool:
    return _backward_node() is not None


def version_of(tensor: Any) -> int:
    return int(tensor._version)


def overlapping(tensors: list[Any]) -> set[int]:
    """The positions of the tensors that may share memory with another, as dynamo judges it."""
    return set(_overlapping(tensors, symbolic=False))


def layout_of_dtensor(spec: Any) -> dict[str, str]:
    return {
        "placement": f"[{', '.join(map(repr, spec.placements))}]",
        "mesh": f"{spec.mesh.device_type} {tuple(spec.mesh.shape)}",
    }


def dispatch_mode() -> str:
    """The innermost dispatch mode that keeps dynamo from compiling, by its public name."""
    modes = [each for each in _dispatch_modes() if not each.is_infra_mode()]
    return type(modes[-1]).__name__.lstrip("_") if modes else ""


def is_in_force(mode: Any) -> bool:
    """Whether a dispatch mode sees this thread's operations now. It does not inside one of them."""
    return any(each is mode for each in _dispatch_modes())


def is_view(tensor: Any) -> bool:
    return tensor._base is not None


def registries(module: Any) -> list[dict[str, Any]]:
    """The dicts that hold a module's parameters, buffers and submodules, in that order."""
    return [vars(module).get(name, {}) for name in REGISTRIES]


def base_of(tensor: Any) -> Any:
    """What a view is a view of, and None for any other tensor."""
    return tensor._base


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def uncompiled_module(module: Any) -> Any:
    """The module inside what `torch.compile` made of one. Anything else is returned as it is."""
    return getattr(module, "_orig_mod", module)


def _hook_tables(tensor: Any) -> list[dict[int, Any]]:
    return [tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}]


def global_hooks() -> dict[str, dict[int, Any]]:
    return {f"_global{name}": vars(torch.nn.modules.module)[f"_global{name}"] for name in HOOKS}


def hooks_on(tensors: list[Any]) -> list[Any]:
    """The hooks that run for every module, and those on the gradients of these tensors."""
    tables = [*global_hooks().values(), *(t for each in tensors for t in _hook_tables(each))]
    return [hook for table in tables for hook in table.values()]


def tensor_hooks(tensor: Any) -> set[int]:
    """The ids of the hooks on a tensor's gradient."""
    return {key for table in _hook_tables(tensor) for key in table}


def keep_tensor_hooks(tensor: Any, ids: set[int]) -> None:
    """Removes the others."""
    for table in _hook_tables(tensor):
        for key in table.keys() - ids:
            del table[key]
