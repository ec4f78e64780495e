"""Remedies for code of a training framework, which is best left out of the graph."""

import re

from inspector.analysis.remedies.base import CauseRemedy, Change, Remedy
from inspector.model import Break, CauseKind, Location

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_TRAINING_STEP = re.compile(
    r"Tensor\.backward\(|zero_grad|torch[/\\](optim|amp[/\\]grad_scaler)|GradScaler|LRScheduler"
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
        "FSDP2's hooks are never traced. Compile what is between them, with "
        "`block.forward = torch.compile(block.forward)` for each sharded block, and not the model."
    )


def for_library(library: str, at: Location | None) -> Remedy | None:
    """The piece to compile in the place of code that enters this library."""
    if library in _LIGHTNING:
        return CompileInnerNetwork(at)
    return UpdateMetricOutside(at) if library == "torchmetrics" else None


def for_break(site: Break) -> Remedy | None:
    if site.inner and re.search(r"distributed[/\\]fsdp[/\\]_fully_shard", site.inner.file):
        return CompileInsideShards(site.location)
    if _TRAINING_STEP.search(site.reason):
        return CompileForwardOnly(site.location)
    return for_library(site.library, site.location)


class LeaveStateOutside(CauseRemedy, kind=CauseKind.VALUE):
    keeper: str
    via: Location | None
    wording = "`{keeper}` keeps this for itself, so it is not yours to change. {self.way}"

    @property
    def way(self) -> str:
        line = f"the line at {self.via}" if self.via else "the code that reads it"
        known = for_library(self.keeper, self.via)
        return str(known or f"Move {line} out of the compiled function.")

    @staticmethod
    def applies(change: Change) -> bool:
        # A flag settles after a call or two, and each of its graphs is kept.
        return bool(change.keeper) and type(change.new) in (int, float)
