"""One file for each kind of task. Every file here is imported, and its class registers itself in KINDS."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
