"""What `torch.compile` and `jit` make, and torch's operators."""

from inspector.adapters.base import Adapter, Args, Kwargs
from inspector.compat.torch.callables import is_compiled
from inspector.dynamo import probe
from inspector.model import Forecast, Journal
from inspector.ops import schemas
from inspector.tracing.specialize import Specialized


class Compiled(Adapter):
    accepts = staticmethod(is_compiled)

    def peek(self) -> Journal:
        return probe.peek(self.thing)

    view = peek

    def forecast(self, args: Args, kwargs: Kwargs) -> Forecast:
        return probe.forecast(self.thing, args, kwargs)


class Jitted(Adapter):
    @staticmethod
    def accepts(thing: object) -> bool:
        return isinstance(thing, Specialized)

    def peek(self) -> Journal:
        return Specialized._peek(self.thing)

    def view(self) -> object:
        return Specialized._cache_table(self.thing)

    def forecast(self, args: Args, kwargs: Kwargs) -> Forecast:
        return Forecast.of(Specialized._would_recompile(self.thing, args, kwargs))


class Operator(Adapter):
    accepts = staticmethod(schemas.has_schema)

    def view(self) -> object:
        return schemas.schema(self.thing)
