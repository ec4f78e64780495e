"""Probes of what is installed: packages, devices and compilers."""

import os
import platform
import re
import subprocess
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.util import find_spec

from inspector.analysis.findings import toolchain
from inspector.doctor.report import Line, Report, Section, Status
from inspector.errors import InspectorError

TORCH, DEVICES, CXX, TRITON = "torch", "devices", "C++ compiler", "Triton"
_PACKAGES = ["compile-inspector", "torch", "triton", "pytensor", "pymc", "numpy", "numba", "jax"]
_PACKAGES += ["ipython", "ipywidgets", "anywidget", "jupyterlab"]
_STEERING = re.compile(r"(PY)?TORCH|TRITON_|PYTENSOR|JAX_|CUDA_(VISIBLE|LAUNCH|HOME)|(CXX|CC)$")


class Refused(InspectorError):
    """The trials cannot run on the device that was asked for."""


def versions() -> dict[str, str | None]:
    system = " ".join([platform.machine(), *platform.libc_ver()]).strip()
    found = {"Python": platform.python_version(), platform.system(): system}
    return found | {name: _version(name) for name in _PACKAGES}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def variables() -> list[str]:
    return sorted(filter(_STEERING.match, os.environ))


def torch_build(report: Report) -> Iterator[Line]:
    if not find_spec("torch"):
        fix = "Run `pip install torch`. Saved recordings open without it."
        yield Line(Section.MACHINE, TORCH, Status.FAILED, "not installed", fix=fix)
        return
    import torch

    kits = {"CUDA": "cuda", "ROCm": "hip", "XPU": "xpu"}
    built = [f"{kit} {v}" for kit, name in kits.items() if (v := getattr(torch.version, name, 0))]
    detail = ", built for ".join([str(torch.__version__), *built])
    yield Line(Section.MACHINE, TORCH, Status.OK, detail)


def select_device(report: Report, wanted: str | None) -> Iterator[Line]:
    """Sets `report.device`: the one that is wanted, or else the first accelerator, or the CPU."""
    import torch

    from inspector import devices

    present = [name for name in devices.present() if name != "meta"]
    try:
        device = devices.resolve(wanted if wanted is not None else present[:2][-1])
    except InspectorError as error:
        raise Refused(str(error)) from None
    if device.type == "meta":
        raise Refused(f"'meta' holds no values to compare. Choose from: {', '.join(present)}.")
    report.device = str(device)
    described = [f"cpu ({os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()})"]
    for name in present[1:]:
        read = getattr(torch.get_device_module(name), "get_device_properties", None)
        facts = read(name) if read else None
        described.append(
            f"{name} ({facts.name}, {facts.total_memory / 2**30:.0f} GiB)" if facts else name
        )
    yield Line(Section.MACHINE, DEVICES, Status.OK, ", ".join(described))


def cxx(report: Report) -> Iterator[Line]:
    from inspector.compat.torch.tools import find_cxx

    try:
        compiler = find_cxx()
    except RuntimeError as error:
        if not (finding := toolchain.of_error(str(error))):
            raise
        status = Status.FAILED if report.device == "cpu" else Status.OFF
        detail = "not found; inductor needs one for kernels on the CPU"
        yield Line(Section.MACHINE, CXX, status, detail, finding.message, finding.fix)
        return
    answer = subprocess.run([compiler, "--version"], capture_output=True, errors="replace")
    yield Line(Section.MACHINE, CXX, Status.OK, _compiler_name(answer.stdout + answer.stderr))


def _compiler_name(banner: str) -> str:
    """Only the family and the number, since the rest may name a path or who built it."""
    families = {"clang": "Clang", "Intel": "Intel", "Microsoft": "MSVC", "Free Software": "GCC"}
    family = next((name for sign, name in families.items() if sign in banner), "unknown kind")
    number = re.search(r"(?<= )\d+\.\d+\.\d+", re.sub(r"\(.*?\)", "", banner))
    return f"{family} {number[0]}" if number else family


def triton(report: Report) -> Iterator[Line]:
    is_needed = str(report.device).startswith(("cuda", "xpu"))
    use = "" if is_needed else f"; {report.device} does not use it"
    if find_spec("triton"):
        version = import_module("triton").__version__
        yield Line(Section.MACHINE, TRITON, Status.OK, f"{version} imports{use}")
    elif is_needed:
        fix = toolchain.InstallTriton.wording
        yield Line(Section.MACHINE, TRITON, Status.FAILED, "not installed", fix=fix)
    else:
        yield Line(Section.MACHINE, TRITON, Status.OFF, f"not installed{use}")
