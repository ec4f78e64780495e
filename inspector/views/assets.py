"""The script and the styles, as the browser gets them."""

import json
from functools import cache
from importlib.resources import files

from inspector.views.markup import Child, el, html

_STATIC = files("inspector.views") / "static"


@cache
def read(*names: str) -> str:
    return "\n".join((_STATIC / name).read_text(encoding="utf-8") for name in names)


def script(entry: str) -> str:
    """One module that holds all the others, and runs `widget.js` or `standalone.js`."""
    sources = {
        each.name: read(each.name) for each in _STATIC.iterdir() if each.name.endswith(".js")
    }
    arguments = json.dumps([sources, entry]).replace("<", "\\u003c")
    return f"{read('loader.js')}\nexport default (await load(...{arguments})).default;"


def styles() -> str:
    return read("base.css", "controls.css")


def static_html(*children: Child, name: str = "") -> str:
    """A styled fragment that needs no script. `name` holds extra classes, joined by dots."""
    return f"<style>{read('base.css')}</style>{html(el(f'.root.{name}', *children))}"
