"""What this machine lacks for compiling, and how to get it."""

from collections.abc import Iterator

from inspector.analysis.remedies.base import Remedy
from inspector.model import Compilation, Failure, FailureKind, Finding, Journal, Tool
from inspector.torch_trace.parsers.toolchain import missing_tool

KIND = "toolchain"


class InstallCxx(Remedy):
    wording = (
        "Install a C++ compiler: `apt install g++`, `conda install -c conda-forge cxx-compiler`, "
        "`xcode-select --install` on macOS, or Visual Studio's build tools on Windows. If you "
        "have one, set `CXX` to its path."
    )


class CompleteCxx(Remedy):
    wording = (
        "Install a recent compiler with its headers and libraries, as with `apt install g++` or "
        "`conda install -c conda-forge cxx-compiler`, and set `CXX` to its path. If the missing "
        "file belongs to another package, such as CUDA's toolkit, install that."
    )


class InstallCc(Remedy):
    wording = "Install a C compiler with `apt install gcc`, or set `CC` to the path of yours."


class InstallHeaders(Remedy):
    wording = (
        "Install the Python headers: `apt install python3-dev` or `dnf install python3-devel`. "
        "Pythons from conda and uv come with them."
    )


class InstallOpenMp(Remedy):
    wording = "Install OpenMP with `apt install libomp-dev`, or `brew install libomp` on macOS."


class InstallTriton(Remedy):
    wording = (
        "Reinstall torch's build for your GPU, which brings the Triton that matches it. On "
        "Windows, run `pip install triton-windows`."
    )


class AvoidTriton(Remedy):
    wording = "Use a GPU of compute capability 7.0 or more, or pass `backend='aot_eager'`."


class MoveCache(Remedy):
    wording = (
        "Before torch is imported, set `TORCHINDUCTOR_CACHE_DIR` to a folder that you can write "
        "to and that has free space."
    )


_LACKS: dict[str, tuple[str, type[Remedy]]] = {
    Tool.CXX: ("there is no working C++ compiler", InstallCxx),
    Tool.CXX_PART: ("the C++ compiler is incomplete or too old", CompleteCxx),
    Tool.CC: ("there is no C compiler, which Triton needs", InstallCc),
    Tool.PYTHON_HEADERS: ("Python's headers (`Python.h`) are not installed", InstallHeaders),
    Tool.OPENMP: ("OpenMP's header (`omp.h`) is not installed", InstallOpenMp),
    Tool.TRITON: ("there is no working Triton, which GPU kernels need", InstallTriton),
    Tool.GPU: ("the GPU is too old for Triton", AvoidTriton),
    Tool.CACHE: ("its cache folder cannot be written", MoveCache),
}


def findings(journal: Journal) -> Iterator[Finding]:
    """One for each tool, however many compiles failed for want of it."""
    first = {
        failure.subject: (failure, each)
        for each in reversed(journal.compilations)
        if (failure := each.failure) and explains(each)
    }
    told = {each.message for each in journal.reported}
    found = (_finding(failure, each.id) for failure, each in first.values())
    return (each for each in found if each.message not in told)


def explains(compilation: Compilation) -> bool:
    failure = compilation.failure
    return bool(failure and failure.kind == FailureKind.TOOLCHAIN and failure.subject in _LACKS)


def of_error(text: str) -> Finding | None:
    """For an error that no compile caught. Torch makes its cache folder when it is imported."""
    failure = missing_tool(text)
    return _finding(failure, "") if failure else None


def _finding(failure: Failure, compilation: str) -> Finding:
    lack, remedy = _LACKS[failure.subject]
    tried = "it tried " * (failure.subject == Tool.CXX)
    detail = f" ({tried}`{failure.message}`)" if failure.message else ""
    message = f"Inductor cannot compile, because {lack}{detail}."
    return remedy(None).finding(KIND, message, compilation=compilation)
