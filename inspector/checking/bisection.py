"""Finds the pass or the lowering of inductor without which a wrong result goes away.

It uses the switches that inductor has for torch's bisector. The bisector's own search resets
dynamo, which would cost the user every cache entry.
"""

import threading
from bisect import bisect_left
from collections.abc import Callable, Collection
from unittest.mock import patch

from inspector.compat.torch import private

_KINDS = {
    "pre_grad_passes": "the pre-grad pass",
    "joint_graph_passes": "the joint-graph pass",
    "post_grad_passes": "the post-grad pass",
    "lowerings": "the lowering of",
}

#: A kind of step, and the name of the pass or the node.
Step = tuple[str, str]


def culprit(is_right: Callable[[], bool]) -> str:
    """`is_right` compiles anew and compares. The result is empty if no single step is at fault."""
    seen: dict[Step, None] = {}

    def is_right_without(off: Collection[Step], kind: str = "") -> bool:
        thread = threading.get_ident()

        def is_off(backend: str, subsystem: str, name: Callable[[], str] | None = None) -> bool:
            if threading.get_ident() != thread or subsystem not in _KINDS or name is None:
                return False
            seen[subsystem, name()] = None
            return subsystem == kind or (subsystem, name()) in off

        with patch.object(*private.bisector_switch.locate(), staticmethod(is_off)):
            return is_right()

    kind = next((each for each in _KINDS if is_right_without((), each)), None)
    steps = [each for each in seen if each[0] == kind]
    if not steps:
        return ""
    # The result is right with none of the steps, and wrong with all.
    index = bisect_left(range(1, len(steps)), True, key=lambda n: not is_right_without(steps[n:]))
    return f"{_KINDS[steps[index][0]]} `{steps[index][1]}`"
