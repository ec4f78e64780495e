"""A picture as an image, for readers that run no script."""

from base64 import b64encode

from inspector.model import Stage
from inspector.views.graph.layout import Layout, LayoutError, lay_out
from inspector.views.graph.outline import MOST_ITEMS, Outline
from inspector.views.graph.picture import Box, picture
from inspector.views.markup import Element, el, html, message

_MARGIN = 8
# An image cannot read the page's theme: light boxes and grey edges suit both.
_COLOURS = {
    "input": ("#eaf2ff", "#9dbdf0"),
    "constant": ("#eaf2ff", "#9dbdf0"),
    "failed": ("#ffdfe0", "#c62a36"),
    "fallback": ("#ffe6c7", "#b86200"),
}
_PLAIN = ("#f6f8fa", "#b9c1ca")


def fits_one_picture(stage: Stage) -> bool:
    return len(stage.nodes) <= MOST_ITEMS


def static_image(stage: Stage, *, nested: bool = True) -> Element:
    """The top group of a stage, or its text if that cannot be laid out."""
    outline = Outline(stage, nested=nested)
    drawing = picture(outline, outline.root)
    try:
        layout = lay_out(drawing.dot)
    except LayoutError as error:
        return el(
            "div",
            message(f"{error} The graph is shown as text instead."),
            el("pre.pre", stage.text[:20_000]),
        )
    data = b64encode(html(_svg(drawing.boxes, layout)).encode()).decode()
    return el("img.image", src=f"data:image/svg+xml;base64,{data}", alt=f"The {stage.name} graph")


def _svg(boxes: list[Box], layout: Layout) -> Element:
    width, height = layout["width"] + 2 * _MARGIN, layout["height"] + 2 * _MARGIN
    arrow = el("path", d="M0,-3L6,0L0,3z", fill="#8b949e")
    return el(
        "svg",
        el("marker", arrow, id="a", orient="auto", overflow="visible"),
        el(
            "g",
            *(el("path", d=path, marker_end="url(#a)") for _, _, path in layout["edges"]),
            fill="none",
            stroke="#8b949e",
        ),
        *(_box(box, *place) for box, place in zip(boxes, layout["boxes"], strict=True)),
        xmlns="http://www.w3.org/2000/svg",
        width=f"{width:.0f}",
        height=f"{height:.0f}",
        viewBox=f"-{_MARGIN} -{_MARGIN} {width:.0f} {height:.0f}",
        font_family="Menlo, Consolas, 'DejaVu Sans Mono', monospace",
        font_size=10,
        text_anchor="middle",
    )


def _box(box: Box, x: float, y: float, width: float, height: float) -> Element:
    fill, stroke = _COLOURS.get(box.get("mark", box["kind"]), _PLAIN)
    middle = width / 2
    if box["kind"] == "stub":
        heading = el("text", box["title"], x=middle, y=12.5, fill="#57606a")
    else:
        bold = {"font_size": 12, "font_weight": "bold", "font_family": "Arial, sans-serif"}
        heading = el("text", box["title"], x=middle, y=18, fill="#1f2328", **bold)
    return el(
        "g",
        el("rect", width=width, height=height, rx=9, fill=fill, stroke=stroke),
        heading,
        *(
            el("text", line, x=middle, y=32 + 13 * number, fill="#57606a")
            for number, line in enumerate(box["lines"])
        ),
        transform=f"translate({x},{y})",
    )
