"""Our conversions of Ops to torch. Nothing is registered, so the stock modes stay as they are."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
