"""Lets several tasks' networks share one run of the backbone, whatever their family."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_Calls = list[tuple[dict[str, Any], Any]]  # a module's arguments, and what it returned


class OnePass:
    """Finds the largest modules that have the same parameters in several networks, such as an encoder under own poolers.

    `networks()` gives copies in which such a module runs once for one set of arguments. The copies share all tensors with
    the originals, and belong to one caller, so threads do not meet. Networks in different `groups` share nothing.
    """

    def __init__(self, networks: Mapping[str, Any], groups: Mapping[str, Hashable]) -> None:
        self._networks = networks
        self._shared: dict[nn.Module, Hashable] = {}  # a module → what it has in common with other networks' modules
        for group in set(groups.values()):
            members = [networks[task].base_model for task in networks if groups[task] == group]
            counts = Counter(key for member in members for key in {_identity(each) for each in member.modules()})
            common = {key for key, count in counts.items() if count == len(members) > 1 and key[1]}
            for member in members:
                self._shared |= {each: (group, _identity(each)) for each in _largest(member, common)}
        every = (module for network in networks.values() for module in network.modules())
        self._leading = {
            module for module in every if not self._shared.keys().isdisjoint(module.modules())
        }  # to a shared one

    def networks(self, compare: bool = True) -> dict[str, Any]:
        """For one batch. A traced graph cannot `compare` its tensors, so its caller must check the result."""
        calls: dict[Hashable, _Calls] = {}

        def rewired(module: Any) -> Any:
            if module not in self._leading:
                return module
            if module in self._shared:
                clone = copy.copy(module)
                clone.forward = partial(_run_once, module.forward, calls.setdefault(self._shared[module], []), compare)
                return clone
            clone = copy.copy(module)
            clone._modules = {name: rewired(child) for name, child in module._modules.items()}
            return clone

        return {task: rewired(network) for task, network in self._networks.items()}


def _identity(module: nn.Module) -> tuple[type, tuple[int, ...]]:
    return type(module), tuple(map(id, module.parameters()))


def _largest(module: nn.Module, common: set[Any]) -> Iterator[nn.Module]:
    if _identity(module) in common and not isinstance(module, nn.ModuleList):
        yield module
    else:
        for child in module.children():
            yield from _largest(child, common)


def _run_once(forward: Callable[..., Any], calls: _Calls, compare: bool, *inputs: Any, **named: Any) -> Any:
    arguments = dict(zip(inspect.signature(forward).parameters, inputs, strict=False)) | named
    arguments = {name: value for name, value in arguments.items() if value is not None and name != "return_dict"}
    for earlier, result in calls:
        if not compare or (
            earlier.keys() == arguments.keys() and all(_same(earlier[name], arguments[name]) for name in earlier)
        ):
            return result
    calls.append((arguments, forward(*inputs, **named)))
    return calls[-1][1]


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or torch.equal(first, second)
    return first is second or (isinstance(first, int | float | str) and first == second)
