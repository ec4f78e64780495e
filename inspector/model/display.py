"""Lets a record show itself in a notebook without the model importing the views at load."""

from typing import Any


class Displayable:
    __slots__ = ()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        from inspector.views.display import mimebundle

        return mimebundle(self)
