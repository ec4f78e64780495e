"""The script and the styles, joined from the files as they were written."""

from functools import cache
from importlib.resources import files

from inspector.views.markup import Child, el, html

_SCRIPTS = ("dom.js", "client.js", "graph.js", "text.js", "pane.js", "tabs.js", "dashboard.js")


@cache
def read(*names: str) -> str:
    folder = files("inspector.views") / "static"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


def script(entry: str) -> str:
    """The files share one scope. `entry` is `widget.js` or `standalone.js`."""
    return read(*_SCRIPTS, entry)


def styles() -> str:
    return read("base.css", "controls.css")


def static_html(*children: Child, name: str = "") -> str:
    """A styled fragment that needs no script. `name` holds extra classes, joined by dots."""
    return f"<style>{read('base.css')}</style>{html(el(f'.root.{name}', *children))}"
