"""PyMC's wrapper of a PyTensor function, which takes all the inputs as one dict."""

import sys
from collections.abc import Mapping

from inspector.adapters.base import Adapter, Args, Kwargs
from inspector.adapters.pytensor import Function
from inspector.errors import InspectorError
from inspector.model import Check
from inspector.pytensor import functions


class PointFunction(Adapter):
    @staticmethod
    def accepts(thing: object) -> bool:
        return isinstance(thing, getattr(sys.modules.get("pymc.pytensorf"), "PointFunc", ()))

    def check(self, args: Args, kwargs: Kwargs) -> Check:
        given = [*args, *kwargs.values()]
        if len(given) != 1 or not isinstance(given[0], Mapping):
            raise InspectorError("A PyMC function takes one dict, such as `model.initial_point()`.")
        try:
            functions.target(self.thing.f)
        except InspectorError as error:
            return Check(False, message=f"Nothing was compared: {error}")
        return Function(self.thing.f).check((), given[0])
