"""What a selected kernel's details say of Triton's builds."""

from inspector.analysis.units import counted
from inspector.model import Node
from inspector.views.markup import Child, button, el


def triton_link(compilation: str, stage: str, node: Node) -> Child:
    """The kernel's figures, and the way to the Triton tab."""
    if not (node.kernel and node.kernel.builds):
        return None
    build, figures = node.kernel.build, ""
    if build and build.registers is not None and build.spills is not None:
        figures = f"{counted(build.registers, 'register')}, {counted(build.spills, 'spill')} · "
    has_code = any(len(each.code) > 1 for each in node.kernel.builds)
    label = "open TTIR, TTGIR and PTX" if has_code else "open its builds"
    selection = {"compilation": compilation, "stage": stage, "node": node.name}
    return el("span", figures, button("link", selection, label, data_tab="triton"))
