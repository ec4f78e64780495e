"""What the baseline's run shows of a workload, for choosing the settings to try."""

from dataclasses import dataclass, field
from typing import Any

from inspector import devices
from inspector.tuning.subject import Subject


@dataclass
class Habits:
    """What a program did around its calls. The defaults are for a single call."""

    #: The number of different sizes of the arguments. None if more may come than were kept.
    sizes: int | None = 1
    changes_weights: bool = False
    #: True if gradients stay from one backward pass to the next.
    keeps_gradients: bool = False
    changes_learning_rate: bool = False
    #: True if a compiled module must stay a module, since other code may use it as one.
    needs_module: bool = False


@dataclass
class Facts:
    subject: Subject
    habits: Habits
    device: str
    has_grad: bool
    has_backward: bool
    is_random: bool
    #: True if the call writes into weights or other tensors, or into Python's objects.
    writes_weights: bool
    changes_python_state: bool
    #: True if the results are tensors and numbers, in containers that torch can look into.
    has_plain_results: bool
    #: Whether all floating-point results and operations are in float32.
    is_float32: bool
    has_products: bool
    has_convolutions: bool
    #: True if compile time counts.
    counts_compiling: bool
    #: Of the baseline: one call, its launches, its graphs and its symbolic sizes.
    seconds: float = 0.0
    launches: int = 0
    graphs: int = 0
    has_symbols: bool = False
    #: Dynamo's flags that would remove some of its graph breaks.
    break_flags: set[str] = field(default_factory=set)

    def has_options(self, options: dict[str, Any]) -> bool:
        """Whether it is compiled with these options of inductor's already."""
        present = (self.subject.keywords or {}).get("options", {})
        return bool(options) and all(present.get(name) == value for name, value in options.items())

    @property
    def can_record_graphs(self) -> bool:
        return devices.records_graphs(self.device)

    @property
    def seconds_per_launch(self) -> float:
        return self.seconds / self.launches if self.launches else 0.0
