"""Putting back the state of every random generator that a call can draw from."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def restored() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if accelerator := torch.accelerator.current_accelerator():
            _restore_devices(torch.get_device_module(accelerator), stack)
        yield


def _restore_devices(module: Any, stack: ExitStack) -> None:
    if hasattr(module, "is_initialized") and not module.is_initialized():
        # Reading a state would start the driver, which a program that forks cannot afford.
        stack.callback(_rewind, module)
    elif module.is_available():
        for index in range(module.device_count()):
            stack.callback(module.set_rng_state, module.get_rng_state(index), index)


def _rewind(module: Any) -> None:
    """The driver was started inside the block, so nothing had been drawn before it."""
    for generator in module.default_generators if module.is_initialized() else ():
        generator.manual_seed(generator.initial_seed())
