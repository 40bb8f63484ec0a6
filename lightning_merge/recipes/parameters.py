"""A recipe's parameter for one tensor: a value, a gradient over the layers, or a list of filters that choose one of those."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from lightning_merge.errors import UserError, require, unknown


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)  # YAML takes 1e-3 for text
    require(isinstance(value, int | float | str), f"In the recipe, '{name}' has {value!r} where a value belongs.")
    require(isinstance(value, str) or math.isfinite(value), f"In the recipe, '{name}' must be finite.")
    return value


def _along(name: str, setting: Any, depth: float) -> Any:
    """A gradient's values are spread evenly from the first layer to the last."""
    values = [_scalar(name, each) for each in (setting if isinstance(setting, list) else [setting])]
    require(values, f"In the recipe, '{name}' is an empty list.")
    low, share = divmod(depth * (len(values) - 1), 1)
    first, second = values[int(low)], values[min(int(low) + 1, len(values) - 1)]
    return (
        first
        if isinstance(first, bool | str) or isinstance(second, str) or not share
        else (1 - share) * first + share * second
    )


def _filters(name: str, setting: Any) -> list[Mapping[str, Any]]:
    listed = [setting] if isinstance(setting, Mapping) else setting
    if not isinstance(listed, list) or not any(isinstance(each, Mapping) for each in listed):
        return [{"value": setting}]
    for each in listed:
        if not isinstance(each, Mapping):
            raise UserError(
                f"In the recipe, '{name}' mixes filters with the plain value {each}. Write that as '- value: {each}'."
            )
        for key in each.keys() - {"filter", "value"}:
            raise unknown(f"key under '{name}' in the recipe:", str(key), ("filter", "value"))
        require("value" in each, f"In the recipe, a filter of '{name}' has no value.")
    return listed


def filters_in(parameters: Mapping[str, Any]) -> set[str]:
    """Checks the parameters' form, and gives the texts that they filter tensors by."""
    entries = [(name, each) for name, setting in parameters.items() for each in _filters(name, setting)]
    for name, each in entries:
        _along(name, each["value"], 0)
    return {str(each["filter"]) for _, each in entries if each.get("filter") not in (None, "*")}


def look_up(name: str, levels: Sequence[Mapping[str, Any]], tensor: str, depth: float) -> Any:
    """The first level that has a value for this tensor decides. `depth` runs from 0 to 1. None if no level has one."""
    for level in (level for level in levels if name in level):
        for each in _filters(name, level[name]):
            if each.get("filter") in (None, "*") or str(each["filter"]) in tensor:
                return _along(name, each["value"], depth)
    return None
