"""Which rank a process or a file belongs to, and what its file is called."""

import os
import re
import sys
from pathlib import Path

SUFFIX = ".inspector"

# The variables for the rank and for the number of ranks: torchrun, Open MPI, Slurm.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_IN_NAME = re.compile(r"(?<![a-z])rank[-_]?(\d{1,7})(?!\d)", re.IGNORECASE)


def as_rank(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,7}", text) else None


def launched() -> dict[str, str]:
    """`rank` and `world_size`, if a launcher started this process as one of several."""
    for rank_name, size_name in _LAUNCHERS:
        rank, size = (as_rank(os.environ.get(name, "")) for name in (rank_name, size_name))
        if rank is not None and size is not None and size > 1:
            return {"rank": str(rank), "world_size": str(size)}
    return {}


def joined() -> dict[str, str]:
    """The same, for a process that was given its rank as an argument and is in a group now."""
    group = sys.modules.get("torch.distributed")
    # The module lacks this while it is being imported, and in a build without it.
    if group and getattr(group, "is_initialized", bool)() and group.get_world_size() > 1:
        return {"rank": str(group.get_rank()), "world_size": str(group.get_world_size())}
    return {}


def rank_in_name(name: str) -> int | None:
    found = _IN_NAME.findall(name)
    return int(found[-1]) if found else None


def _split(path: Path) -> tuple[str, str]:
    suffix = ".json.gz" if path.name.endswith(".json.gz") else path.suffix
    return path.name.removesuffix(suffix), suffix


def file_of_rank(path: Path, rank: str) -> Path:
    """`run.inspector` becomes `run.rank3.inspector`."""
    stem, suffix = _split(path)
    return path.with_name(f"{stem}.rank{rank}{suffix}")


def file_of_job(path: Path) -> Path:
    """`run.rank3.inspector` becomes `run.inspector`, a name that opens the files of all ranks."""
    return path.with_name(re.sub(r"(.+)\.rank\d+", r"\1", path.name))


def files_of_ranks(path: Path) -> list[Path]:
    """The files that the ranks of a job wrote, when it was told to write `path`."""
    stem, suffix = _split(path)
    pattern = re.compile(rf"{re.escape(stem)}\.rank\d+{re.escape(suffix)}")
    if not path.parent.is_dir():
        return []
    return sorted(each for each in path.parent.iterdir() if pattern.fullmatch(each.name))
