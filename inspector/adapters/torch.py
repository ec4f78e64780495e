"""What `torch.compile` and `jit` make, and torch's operators."""

from inspector.adapters.base import Adapter, Args, Kwargs
from inspector.compat.torch.callables import is_compiled
from inspector.dynamo import probe
from inspector.model import Cause, Journal
from inspector.ops import schemas
from inspector.tracing.specialize import Specialized


class Compiled(Adapter):
    accepts = staticmethod(is_compiled)

    def peek(self) -> Journal:
        return probe.peek(self.thing)

    view = peek

    def would_recompile(self, args: Args, kwargs: Kwargs) -> list[Cause]:
        return probe.would_recompile(self.thing, args, kwargs)


class Jitted(Adapter):
    @staticmethod
    def accepts(thing: object) -> bool:
        return isinstance(thing, Specialized)

    def peek(self) -> Journal:
        return Specialized._peek(self.thing)

    def view(self) -> object:
        return Specialized._cache_table(self.thing)

    def would_recompile(self, args: Args, kwargs: Kwargs) -> list[Cause]:
        return Specialized._would_recompile(self.thing, args, kwargs)


class Operator(Adapter):
    accepts = staticmethod(schemas.is_op)

    def view(self) -> object:
        return schemas.schema(self.thing)
