"""Inductor's generated module as a graph of kernel launches. It is parsed, and never run."""

from inspector.torch_trace.wrappers import cpp, python
from inspector.torch_trace.wrappers.launches import Wrapper


def parse_kernels(name: str, text: str) -> Wrapper:
    return cpp.read(name, text) if cpp.is_wrapper(text) else python.read(name, text)
