"""mergekit's methods and parameters, in terms of ours."""

import inspect
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_merge.errors import require, unknown, warn
from lightning_merge.methods import METHODS, build_method
from lightning_merge.settings import typed_options

REQUIRED = object()

_WITHOUT_EFFECT = {"int8_mask"}  # it only saves mergekit memory
_RENAMED = {"weight": "weights", "lambda": "scale", "normalize_weights": "normalize", "eps": "epsilon"}


@dataclass(frozen=True)
class RecipeMethod:
    """Each parameter is given with mergekit's default. With None, our method's is the same."""

    name: str  # ours
    base: Literal["needed", "optional", "unused"]
    per_model: Mapping[str, Any] = field(default_factory=dict)
    shared: Mapping[str, Any] = field(default_factory=dict)
    convert: Callable[[dict[str, Any], bool], dict[str, Any]] = lambda settings, _: settings

    def settings(self, values: Mapping[str, Any], is_transposed: bool) -> dict[str, Any]:
        """Our method's settings for a tensor."""
        return self.convert(
            {_RENAMED.get(key, key): value for key, value in values.items() if value is not None}, is_transposed
        )


def _task_arithmetic(settings: dict[str, Any], _: bool) -> dict[str, Any]:
    total = sum(settings["weights"])
    return {
        "weights": settings["weights"],
        "scale": settings["scale"] / (total if settings["normalize"] and abs(total) > 1e-8 else 1),
    }


def _axis(along_first: bool, is_transposed: bool) -> str:
    """Methods see a weight that is stored as (in, out) the other way round."""
    return "columns" if along_first != is_transposed else "rows"


def _nuslerp(settings: dict[str, Any], is_transposed: bool) -> dict[str, Any]:
    vectors = "tensor" if settings["nuslerp_flatten"] else _axis(bool(settings["nuslerp_row_wise"]), is_transposed)
    return {"weights": settings["weights"], "vectors": vectors}


def _sparse(name: str, **per_model: Any) -> RecipeMethod:
    return RecipeMethod(
        name,
        "needed",
        {"weight": REQUIRED, "density": 1.0, **per_model},
        dict.fromkeys(("lambda", "normalize", "rescale")),
    )


_WEIGHT = {"weight": REQUIRED}
MERGEKIT = {
    "linear": RecipeMethod("linear", "unused", _WEIGHT, {"normalize": None}),
    "slerp": RecipeMethod("slerp", "needed", shared={"t": REQUIRED}),
    "nuslerp": RecipeMethod(
        "nuslerp", "optional", _WEIGHT, {"nuslerp_flatten": True, "nuslerp_row_wise": False}, _nuslerp
    ),
    "multislerp": RecipeMethod("multislerp", "optional", _WEIGHT, {"normalize_weights": None, "eps": None}),
    "task_arithmetic": RecipeMethod(
        "task_arithmetic", "needed", _WEIGHT, {"lambda": 1.0, "normalize": False}, _task_arithmetic
    ),
    "ties": _sparse("weighted_ties"),
    **{name: _sparse(name) for name in ("dare_linear", "dare_ties")},
    **{name: _sparse(name, epsilon=0.15) for name in ("della", "della_linear")},
    **{name: _sparse(name, gamma=0.01) for name in ("breadcrumbs", "breadcrumbs_ties")},
    "model_stock": RecipeMethod(
        "model_stock",
        "needed",
        shared={"filter_wise": False},
        convert=lambda settings, is_transposed: {
            "vectors": _axis(False, is_transposed) if settings["filter_wise"] else "tensor"
        },
    ),
    "sce": RecipeMethod("sce", "needed", shared={"select_topk": None}),
    "passthrough": RecipeMethod(
        "passthrough", "unused", {"scale": 1.0}, convert=lambda settings, _: {"scale": settings["scale"][0]}
    ),
}
_MERGEKITS_PARAMETERS = {key for each in MERGEKIT.values() for key in (*each.per_model, *each.shared)}


def recipe_method(name: str) -> RecipeMethod:
    """One of ours takes its own settings as parameters, and `weight` for each model if it has weights."""
    if name in MERGEKIT:
        return MERGEKIT[name]
    if name not in METHODS:
        raise unknown("or unsupported merge_method:", name, dict.fromkeys([*MERGEKIT, *METHODS]))
    method = build_method(name)
    require(
        method.needs == "no data",
        f"{name} needs {method.needs}, so a recipe cannot use it. Merge with --base and --experts.",
    )
    own = inspect.signature(type(method)).parameters
    return RecipeMethod(
        name, "needed", {"weight": 1.0} if "weights" in own else {}, dict.fromkeys(own.keys() - {"weights"})
    )


def check_parameters(name: str, method: RecipeMethod, given: Collection[str]) -> None:
    """Published recipes often keep a parameter of another method, which mergekit passes over. Those get a warning."""
    known = [*method.per_model, *method.shared]
    unused = sorted(set(given) - {*known, *_WITHOUT_EFFECT})
    for key in (key for key in unused if key not in _MERGEKITS_PARAMETERS):
        raise unknown(f"parameter of {name} in the recipe:", key, known)
    if unused:
        warn(f"{name} has no use for the recipe's {', '.join(unused)}.")


def typed_settings(method: RecipeMethod, settings: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """In the types of the method's signature. mergekit also takes 1 and 0 for true and false."""
    cls = type(build_method(method.name))
    flags = {key for key, each in inspect.signature(cls).parameters.items() if isinstance(each.default, bool)}
    plain = [
        {key: bool(value) if key in flags and value in (0, 1) else value for key, value in own.items()}
        for own in settings
    ]
    keys = list(map(json.dumps, plain))
    typed = {key: typed_options(cls, json.loads(key), method.name) for key in set(keys)}
    # A setting that a filter gives only some tensors has its default for the rest.
    parameters = inspect.signature(cls).parameters
    defaults = {key: parameters[key].default for own in plain for key in own}
    return [defaults | typed[key] for key in keys]
