"""The public interface as plain data: what programs written against a release depend on."""

import dataclasses
import inspect

import lightning_merge
from lightning_merge.cli import COMMANDS
from lightning_merge.config_files import shipped_configs
from lightning_merge.methods import METHODS, build_method, describe_method


def parameters(function):
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            **({} if each.default is each.empty else {"default": repr(each.default)}),
        }
        for each in inspect.signature(function).parameters.values()
    ]


def own_members(cls):
    """The public methods and attributes that our classes define, with each method's parameters."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lightning_merge")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    names |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    members = {name: getattr(cls, name, None) for name in sorted(names)}
    return {name: parameters(each) if callable(each) else None for name, each in members.items()}


def describe_interface():
    exported = {name: getattr(lightning_merge, name) for name in lightning_merge.__all__ if name != "__version__"}
    classes = {name: each for name, each in exported.items() if inspect.isclass(each)}
    return {
        "commands": list(COMMANDS),
        "configs": list(shipped_configs()),
        "methods": {name: describe_method(build_method(name)) for name in METHODS},
        "signatures": {
            name: parameters(each)
            for name, each in exported.items()
            if not (name in classes and issubclass(each, Exception))
        },
        "members": {name: own_members(each) for name, each in classes.items()},
    }
