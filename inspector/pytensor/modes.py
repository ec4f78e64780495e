"""`inspector.mode`."""

from copy import copy
from importlib.util import find_spec
from typing import Any

from pytensor.compile.mode import JAX, PYTORCH, Mode

from inspector.errors import InspectorError
from inspector.pytensor import functions
from inspector.pytensor.history import BeginHistory, EndHistory

# PyTensor's own rewrites have positions from -1 to about 100.
_FIRST, _LAST = -1000, 1_000_000


def mode(
    target: str = "torch",
    *,
    device: Any = None,
    backend: Any = "inductor",
    dynamic: bool | None = None,
    fullgraph: bool = False,
    fallback: bool = False,
) -> Any:
    """Creates a PyTensor `Mode` that runs on torch or JAX, keeps every stage and explains failures.

    Args:
        target: `"torch"` or `"jax"`. With `"jax"`, the only other option is `device`.
        device: Where to run. The default is `%config Inspector.device`.
        backend: Passed to `torch.compile`.
        dynamic: Passed to `torch.compile`.
        fullgraph: Passed to `torch.compile`.
        fallback: If torch cannot run a node or gets it wrong, use the Op's own `perform` method.

    Returns:
        The mode, for `pytensor.function(..., mode=...)`.

    Raises:
        InspectorError: If an option is invalid, or does not apply to the target.
    """
    for name, flag in (("fullgraph", fullgraph), ("fallback", fallback), ("dynamic", dynamic)):
        if not isinstance(flag, bool) and (name, flag) != ("dynamic", None):
            raise InspectorError(f"{name} must be True or False, not {flag!r}.")
    if target == "torch":
        linker, stock = _torch_linker(device, backend, dynamic, fullgraph, fallback), PYTORCH
    elif target == "jax":
        given = {
            "backend": backend != "inductor",
            "dynamic": dynamic is not None,
            "fullgraph": fullgraph,
            "fallback": fallback,
        }
        if refused := [name for name, is_set in given.items() if is_set]:
            raise InspectorError(f"The target 'jax' takes only device, not {', '.join(refused)}.")
        linker, stock = _jax_linker(device), JAX
    else:
        raise InspectorError(f"target must be 'torch' or 'jax', not {target!r}.")
    query = stock.provided_optimizer.register((BeginHistory(), _FIRST), (EndHistory(), _LAST))
    return Mode(linker, query)


def _torch_linker(
    device: Any, backend: Any, dynamic: bool | None, fullgraph: bool, fallback: bool
) -> Any:
    import torch

    from inspector.devices import resolve
    from inspector.pytensor.torch.linker import InspectedPytorchLinker, Options

    if not callable(backend) and backend not in torch.compiler.list_backends(exclude_tags=()):
        usual = ", ".join(["eager", "aot_eager", *torch.compiler.list_backends()])
        raise InspectorError(f"{backend!r} is not a backend. Pass a callable, or one of: {usual}.")
    return InspectedPytorchLinker(Options(resolve(device), backend, dynamic, fullgraph, fallback))


def _jax_linker(device: Any) -> Any:
    if find_spec("jax") is None:
        raise InspectorError(
            "The target 'jax' needs JAX. Install the extra `compile-inspector[jax]`: "
            'in the project\'s folder, run `pip install ".[jax]"`.'
        )
    from inspector.pytensor.jax.linker import InspectedJAXLinker

    return InspectedJAXLinker(device)


def relink(fn: Any, *, device: Any, backend: Any, dynamic: bool | None) -> Any:
    """The same rewritten graph and shared variables, linked anew with an empty cache."""
    if functions.target(fn) != "torch":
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
    # PyTensor 2 shares the storage of a shared variable only if it is handed over.
    return maker.create([each.value for each in maker.inputs])
