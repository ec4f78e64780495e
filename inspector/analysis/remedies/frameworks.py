"""Remedies for code of a training framework, which is best left out of the graph."""

import re

from inspector.analysis.remedies.base import CauseRemedy, Change, Remedy
from inspector.model import Break, CauseKind, Location
from inspector.observe.sources import library_of

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_TRAINING_STEP = re.compile(
    r"Tensor\.backward\(|zero_grad|torch[/\\](optim|amp[/\\]grad_scaler)|GradScaler|LRScheduler"
)
_ADAPTER_STATE = re.compile(r"\._?(active_adapter|adapters_disabled|(disable|merged)_adapters)")
_SIDE_EFFECTS_ONCE = "skip_fwd_side_effects_in_bwd_under_checkpoint"
_PREPARE_HOTSWAP = (
    "call `prepare_model_for_compiled_hotswap(model, target_rank=rank)` from `peft.utils.hotswap` "
    "before you compile, with the largest rank of your adapters"
)


class CompileInnerNetwork(Remedy):
    wording = (
        "Keep Lightning's own code out of the graph: compile only the network inside, as with "
        "`self.net.compile()` in `__init__`, and not the `LightningModule`."
    )


class UpdateMetricOutside(Remedy):
    wording = (
        "Return the predictions from the compiled code, and update the metric outside it, after "
        "the call."
    )


class CompileForwardOnly(Remedy):
    wording = (
        "Compile only the forward pass and the loss, and call `backward()`, `zero_grad()` and any "
        "scheduler or scaler outside. The backward pass is still compiled. To compile the update "
        "too, use `step = torch.compile(optimizer.step)`, with a tensor for `lr` if it changes."
    )


class CompileInsideShards(Remedy):
    wording = (
        "FSDP2's hooks are never traced. Compile the code between them, with `block.forward = "
        "torch.compile(block.forward)` for each sharded block, and not the model."
    )
    snippet = "block.forward = torch.compile(block.forward)"


class DropInputGradientHook(Remedy):
    """Each call that adds the hook forgets the one before, which can then not be removed."""

    wording = (
        "Only reentrant checkpointing needs this hook. After any `get_peft_model`, call "
        "`model.gradient_checkpointing_enable({{'use_reentrant': False}})` (named "
        "`activation_checkpointing_enable` in newer transformers) and then "
        "`model.disable_input_require_grads()`. Remove every other call or training argument that "
        "switches on checkpointing or input gradients, since each adds the hook again."
    )


class RunSideEffectOnce(Remedy):
    wording = (
        f"Set `torch._dynamo.config.{_SIDE_EFFECTS_ONCE} = True` before the first call. The change "
        "is then made in the forward pass only, and not again when the backward pass recomputes."
    )
    snippet = f"torch._dynamo.config.{_SIDE_EFFECTS_ONCE} = True"


def for_library(library: str, at: Location | None) -> Remedy | None:
    """The piece to compile in the place of code that enters this library."""
    if library in _LIGHTNING:
        return CompileInnerNetwork(at)
    return UpdateMetricOutside(at) if library == "torchmetrics" else None


def for_break(site: Break) -> Remedy | None:
    if site.inner and re.search(r"distributed[/\\]fsdp[/\\]_fully_shard", site.inner.file):
        return CompileInsideShards(site.location)
    if site.library in ("transformers", "peft") and "make_inputs_require_grad" in site.layer:
        return DropInputGradientHook(site.location)
    if site.option == _SIDE_EFFECTS_ONCE:
        return RunSideEffectOnce(site.location)
    if _TRAINING_STEP.search(site.reason):
        return CompileForwardOnly(site.location)
    return for_library(site.library, site.location)


def _is_read_by_peft(change: Change) -> bool:
    return change.location is not None and library_of(change.location.file) == "peft"


class AcceptEachAdapter(CauseRemedy, kind=(CauseKind.VALUE, CauseKind.CONTAINER)):
    accepts = True
    wording = (
        "This recompile is needed: each choice of active, disabled or merged adapters has its own "
        "graph, and each stays cached. To run many LoRA adapters in one graph, "
        f"{_PREPARE_HOTSWAP}, and load each with `hotswap_adapter`."
    )

    @staticmethod
    def applies(change: Change) -> bool:
        return _is_read_by_peft(change) and bool(_ADAPTER_STATE.search(change.target.code))


class PrepareHotswap(CauseRemedy, kind=CauseKind.VALUE):
    wording = f"If you hot-swap adapters, {_PREPARE_HOTSWAP}. It keeps each scaling in a tensor."

    @staticmethod
    def applies(change: Change) -> bool:
        is_swapped = change.target.leaf == "scaling" and not change.compilation.other_instance
        return is_swapped and _is_read_by_peft(change)


class LeaveStateOutside(CauseRemedy, kind=CauseKind.VALUE):
    keeper: str
    via: Location | None
    wording = "`{keeper}` manages this value internally, so you cannot change it. {self.way}"

    @property
    def way(self) -> str:
        line = f"the line at {self.via}" if self.via else "the code that reads it"
        known = for_library(self.keeper, self.via)
        return str(known or f"Move {line} out of the compiled function.")

    @staticmethod
    def applies(change: Change) -> bool:
        # A flag settles after a call or two, and each of its graphs is kept.
        return bool(change.keeper) and type(change.new) in (int, float)
