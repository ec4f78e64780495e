"""The programs that inductor builds its kernels with."""

from inspector.observe.upstream import Private

#: It raises if there is none that runs.
find_cxx = Private("torch._inductor.cpp_builder", "get_cpp_compiler")
