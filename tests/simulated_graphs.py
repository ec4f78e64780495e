"""Imitations, on CPU tensors, of CUDA graphs, of writes that pass no dispatcher, and of a full GPU.

None of this is a GPU. Each part names the upstream source that it imitates, as of torch 2.13.
"""

import ctypes
import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import cudagraph_trees
from torch._inductor.cudagraph_trees import CompilationMode, CUDAGraphTreeManager

#: How often all graphs together were `warmed`, `recorded`, `replayed` and `shut down`.
counts = Counter()


class Manager(CUDAGraphTreeManager):
    """`CUDAGraphTreeManager._run`, in `_inductor/cudagraph_trees.py`.

    Upstream's own methods decide when a step ends, and it lives in upstream's own container.
    """

    def __init__(self):
        self.current_gen, self.running_forwards_with_pending_backwards = -1, False
        self.warmed_up_functions, self.nodes = set(), {}
        #: The calls of this step, and those of their outputs that the next step invalidates.
        self.path, self.perishable = (), []

    def run(self, graph, mode, static, inputs):
        assert self.nodes is not None, "Running CUDAGraph after shutdown"
        if self.can_start_new_generation():
            for each in filter(lambda each: each is not None, (ref() for ref in self.perishable)):
                invalidate(each)
            self.path, self.perishable = (), []
        self.update_generation()
        # `check_invariants`: a static input at another address is recorded for again.
        self.path += ((graph, *(inputs[index].data_ptr() for index in static)),)
        outputs = list(graph(*inputs))
        made = [n for n, each in enumerate(outputs) if _is_new(each, inputs)]
        for index in made:
            outputs[index] = outputs[index].clone()
        if self.path in self.nodes:
            counts["replayed"] += 1
            self._replay(outputs, made, mode)
        else:
            counts["recorded" if graph in self.warmed_up_functions else "warmed"] += 1
            if graph in self.warmed_up_functions:
                self.nodes[self.path] = {}
            self.warmed_up_functions.add(graph)
            self.perishable += [weakref.ref(outputs[index]) for index in made]
        if mode != CompilationMode.INFERENCE:
            self.running_forwards_with_pending_backwards = mode == CompilationMode.FORWARD
        return outputs

    def _replay(self, outputs, made, mode):
        """`reconstruct_outputs`: the same tensor from run to run, and its version is not bumped."""
        for index in made:
            cached = self.nodes[self.path].setdefault(index, outputs[index])
            cached.data.copy_(outputs[index])
            # Upstream has `_add_cached_tensor` to let autograd take such a tensor for its own.
            outputs[index] = cached if mode == CompilationMode.INFERENCE else cached.data

    def shutdown(self):
        counts["shut down"] += 1
        self.nodes = None


def _is_new(value, inputs):
    given = {each.untyped_storage()._cdata for each in inputs if torch.is_tensor(each)}
    return torch.is_tensor(value) and value.untyped_storage()._cdata not in given


def invalidate(tensor):
    """`dealloc_current_path_weakrefs`. Only a CUDA build of torch can make a read raise."""
    if hasattr(torch._C, "_set_storage_access_error_msg"):
        message = CUDAGraphTreeManager.format_dealloc_msg("a simulation")
        torch._C._set_storage_access_error_msg(tensor, message)
    elif tensor.is_floating_point():
        tensor.data.fill_(torch.nan)


def _compiler(mode):
    def compile_graph(graph, _):
        context = torch._guards.TracingContext.try_get()
        is_forward = mode != CompilationMode.BACKWARD
        static = list(context.fw_metadata.static_input_indices) if is_forward else []
        managers = []

        def run(inputs):
            # `add_function`: a graph stays with the manager that was in use when it first ran.
            if not managers:
                container = cudagraph_trees.get_container(0)
                container.tree_manager = container.tree_manager or Manager()
                managers.append(container.tree_manager)
            return managers[0].run(graph, mode, static, inputs)

        run._boxed_call = True
        return run

    return compile_graph


class Graphs:
    """A backend like `mode="reduce-overhead"`, on eager's kernels."""

    __name__ = "simulated_graphs"

    def __call__(self, module, inputs):
        return aot_autograd(
            fw_compiler=_compiler(CompilationMode.FORWARD),
            bw_compiler=_compiler(CompilationMode.BACKWARD),
            inference_compiler=_compiler(CompilationMode.INFERENCE),
            keep_inference_input_mutations=True,
        )(module, inputs)


@contextmanager
def graphs():
    """Gives the keywords for `torch.compile`. Inside, inductor's switch for CUDA graphs is on."""
    counts.clear()
    try:
        with torch._inductor.config.patch({"triton.cudagraphs": True}):
            yield {"backend": Graphs()}
    finally:
        cudagraph_trees.local.tree_manager_containers.clear()
        cudagraph_trees.MarkStepBox.mark_step_counter = 0


def seeded_per_graph(module, inputs):
    """A backend whose draws depend on where the graphs are cut.

    `fuse_seed_creation_pass`, in `_inductor/fx_passes/replace_random.py`, draws once per graph.
    """

    def run(*args):
        seed = int(torch.randint(2**31, ()))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return module(*args)

    return run


@torch.compiler.disable
def launch_add(target, source):
    """Adds `source` to `target`, both of float32, as a plain Triton launch would.

    `getPointer`, in Triton's `backends/nvidia/driver`, calls each argument's `data_ptr`.
    """
    into, out_of = (
        (ctypes.c_float * each.numel()).from_address(each.data_ptr()) for each in (target, source)
    )
    for index, value in enumerate(out_of):
        into[index] += value


@contextmanager
def sync_batch_norm_kernel():
    """A CPU kernel for what `SyncBatchNorm.forward`, in `nn/modules/_functions.py`, calls.

    As in `ATen/native/cuda/Normalization.cu`, it writes statistics that its schema calls inputs.
    """

    def gather(x, mean, invstd, running_mean, running_var, momentum, eps, counts):
        running_mean.data.lerp_(mean[0], momentum)
        return mean[0].clone(), invstd[0].clone()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("batch_norm_gather_stats_with_counts", gather, "CPU")
        yield


def out_of_memory():
    """The error of `malloc`, in `c10/cuda/CUDACachingAllocator.cpp`."""
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


class Memory:
    """A device that is full from some allocation on, and that knows what is still held on it."""

    def __init__(self):
        #: How many more allocations succeed.
        self.room = float("inf")
        self._storages = []

    @property
    def held(self):
        return sum(not each.expired() for each in self._storages)

    @torch.compiler.disable
    def allocate(self, like):
        """A copy of a tensor, which counts as held until it is freed."""
        if self.room <= 0:
            raise out_of_memory()
        self.room -= 1
        made = like.clone()
        self.track(made)
        return made

    def track(self, tensor):
        self._storages.append(
            torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
        )
