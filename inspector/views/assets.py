"""The script and the styles, as the browser gets them."""

import json
from functools import cache
from importlib.resources import files

from inspector.views.markup import Child, el, html

_STATIC = files("inspector.views") / "static"


@cache
def read(*names: str) -> str:
    return "\n".join((_STATIC / name).read_text(encoding="utf-8") for name in names)


def _loading(entry: str) -> str:
    sources = {
        each.name: read(each.name) for each in _STATIC.iterdir() if each.name.endswith(".js")
    }
    arguments = json.dumps([sources, entry]).replace("<", "\\u003c")
    return f"await load(...{arguments})"


def page_script() -> str:
    """One module that holds all the others."""
    return f"{read('loader.js')}\n{_loading('standalone.js')};"


def widget_script() -> str:
    """The others load only when it is drawn, since anywidget gives a module 2 s to load."""
    render = f"async (view) => ({_loading('widget.js')}).render(view)"
    return f"{read('loader.js')}\nexport default {{ render: {render} }};"


def styles() -> str:
    own = sorted(each.name for each in _STATIC.iterdir() if each.name.endswith(".tab.css"))
    return read("base.css", "controls.css", *own)


def static_html(*children: Child, name: str = "") -> str:
    """A styled fragment that needs no script. `name` holds extra classes, joined by dots."""
    return f"<style>{read('base.css')}</style>{html(el(f'.root.{name}', *children))}"
