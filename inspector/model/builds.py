"""What Triton built from a kernel's source."""

from dataclasses import dataclass, field

from inspector.model.values import Value

#: The levels of a kernel's code, in the order in which each is made from the one before.
LEVELS = ("triton", "ttir", "ttgir", "ptx")


@dataclass(frozen=True, slots=True)
class Code:
    """A kernel at one level, without its debug information."""

    level: str
    text: str = field(repr=False)
    #: For each line of `text`, the lines of the Triton source that it came from, counted from 1.
    origins: tuple[tuple[int, ...], ...] = field(default=(), repr=False)
    #: The number of lines that were cut off its end.
    left_out: int = 0


@dataclass(frozen=True, slots=True)
class Build:
    """One binary of a Triton kernel. None means not observed."""

    #: The kernel's name. For a multi-kernel, that of the variant.
    name: str
    #: True if launches use it. Where there is a choice, torch makes it at the first launch.
    is_chosen: bool = False
    #: The block sizes, and whatever else the autotuner may vary besides warps and stages.
    settings: dict[str, Value] = field(default_factory=dict)
    warps: int | None = None
    stages: int | None = None
    #: Threads and shared memory are counted for one block.
    threads: int | None = None
    shared_bytes: int | None = None
    #: Both are for one thread, and known once the driver has loaded the binary. Spills are
    #: Triton's figure: the thread's local memory, in words of 4 bytes.
    registers: int | None = None
    spills: int | None = None
    #: The architecture, such as `sm_90`.
    target: str = ""
    #: Only for a chosen build, under `passes`. A level whose file was not found is left out.
    code: tuple[Code, ...] = field(default=(), repr=False)

    def at(self, level: str) -> Code | None:
        """The code at `triton`, `ttir`, `ttgir` or `ptx`, if it was kept."""
        if level not in LEVELS:
            raise KeyError(f"{level!r} is not one of {', '.join(LEVELS)}")
        return next((each for each in self.code if each.level == level), None)

    @property
    def launch_settings(self) -> dict[str, Value]:
        """The settings as the arguments of a `triton.Config`."""
        common = {"num_warps": self.warps, "num_stages": self.stages}
        return self.settings | {name: value for name, value in common.items() if value is not None}
