"""Keeps the links that a cold compile showed, beside torch's disk cache, for the runs that hit it.

A file is named after a hash of the texts that it links. A hit replays those texts as they were, so
it finds the file, and no other graph can. It holds only the names of nodes, buffers and variables.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from inspector.observe.privacy import digest
from inspector.torch_trace.artifacts import Artifacts
from inspector.torch_trace.graph_links import NodeFacts
from inspector.torch_trace.kernel_links import Step

FOLDER = "inspector_links"
#: Part of each name. It goes up whenever a file's layout or meaning changes.
_FORMAT = "2"
#: The stage that each one's links lead to.
_EARLIER = {
    "aten": "dynamo",
    "backward": "aten",
    "kernels": "inductor",
    "backward_kernels": "backward_inductor",
}
# The lines that dynamo's graph cites and the names of its inputs may differ between hits.
_INCIDENTAL = re.compile(r"^\s*#.*\n|\b[lLgG]_\w+", re.MULTILINE)


def exchange(artifacts: Artifacts, kernels: str, folder: Path) -> None:
    """Writes the links that were seen live, and reads the others, once inductor gave `kernels`."""
    for stage in ("aten", "backward") if kernels == "kernels" else ():
        facts = artifacts.facts.get(stage, {})
        origins = {name: each.origin for name, each in facts.items()}
        if kept := _exchange(artifacts, stage, origins, folder):
            artifacts.facts[stage] = {name: NodeFacts(origin=of) for name, of in kept.items()}
    if kept := _exchange(artifacts, kernels, artifacts.schedules.get(kernels), folder):
        artifacts.schedules[kernels] = [Step(*each) for each in kept]


def _exchange(artifacts: Artifacts, stage: str, seen: object, folder: Path) -> Any:
    """What was kept, if nothing was seen. A folder that cannot be used costs only these links."""
    text, earlier = artifacts.texts.get(stage), artifacts.texts.get(_EARLIER[stage])
    if not (text and earlier):
        return None
    if stage == "aten":
        earlier = _INCIDENTAL.sub("", earlier)
    path = folder / digest("\0".join([_FORMAT, stage, earlier, text]))
    with suppress(OSError, ValueError):
        if not seen:
            checksum, _, body = path.read_text("ascii").partition("\n")
            return json.loads(body) if checksum == digest(path.name + body) else None
        _write(path, json.dumps(seen))
    return None


def _write(path: Path, body: str) -> None:
    """Replaces the file in one step, since other processes share the cache."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        draft.write_text(f"{digest(path.name + body)}\n{body}", "ascii")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
