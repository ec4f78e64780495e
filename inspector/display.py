"""Lets a record show itself in a notebook, although the model knows nothing of the views."""

from collections.abc import Callable
from typing import Any, ClassVar


class Displayable:
    __slots__ = ()

    #: The package sets this when it is imported.
    render: ClassVar[Callable[[object], dict[str, Any]]]

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return Displayable.render(self)
