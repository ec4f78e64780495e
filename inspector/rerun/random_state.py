"""Putting back the state of every random generator that a call can draw from."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from inspector import devices


@contextmanager
def restored() -> Iterator[None]:
    with ExitStack() as stack, devices.random_state_restored():
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield
