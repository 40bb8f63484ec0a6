"""Merge maths: tensors in, tensor out. This registry names the methods without importing them."""

import dataclasses
import inspect
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

from lightning_merge.errors import UserError, require, unknown
from lightning_merge.methods.base import MergeMethod
from lightning_merge.settings import build

MethodChoice = str | Mapping[str, Any] | MergeMethod


class Entry(NamedTuple):
    location: str
    summary: str


METHODS = {
    "two_sided": Entry(
        "two_sided:TwoSided", "matches each expert along its task vector's leading input and output directions"
    ),
    "wudi_direct": Entry("wudi_direct:WudiDirect", "WUDI's objective with a ridge, in one solve per matrix"),
    "wudi": Entry("wudi:Wudi", "WUDI: Adam steps that cancel each task's interference"),
    "adaptive_wudi": Entry("adaptive_wudi:AdaptiveWudi", "WUDI with learned, graph-regularised task weights"),
    "swudi": Entry("swudi:Swudi", "WUDI's optimum within the leading eigenvectors"),
    "ace": Entry("ace:Ace", "regression on covariances estimated from the task vectors"),
    "iso_c": Entry("iso_c:IsoC", "the sum, with its singular values made equal"),
    "tsv": Entry("tsv:Tsv", "each task's leading singular vectors, made orthogonal"),
    "average": Entry("average:Average", "the mean of the experts"),
    "task_arithmetic": Entry("task_arithmetic:TaskArithmetic", "a scaled sum of task vectors"),
    "ties": Entry("ties:Ties", "trim small entries, elect signs, average what agrees"),
    "weighted_ties": Entry("weighted_ties:WeightedTies", "TIES as mergekit computes it"),
    "dare_linear": Entry("dare:DareLinear", "drop entries at random, rescale, and add"),
    "dare_ties": Entry("dare:DareTies", "dare_linear with elected signs"),
    "della_linear": Entry("della:DellaLinear", "dare_linear that keeps large entries more often"),
    "della": Entry("della:Della", "della_linear with elected signs"),
    "breadcrumbs": Entry("breadcrumbs:Breadcrumbs", "drop the smallest and the very largest entries, and add"),
    "breadcrumbs_ties": Entry("breadcrumbs:BreadcrumbsTies", "breadcrumbs with elected signs"),
    "sce": Entry("sce:Sce", "select by variance, weigh by size, elect signs"),
    "linear": Entry("linear:Linear", "a weighted sum of the experts themselves"),
    "slerp": Entry("slerp:Slerp", "spherical interpolation from the base to one expert"),
    "nuslerp": Entry("nuslerp:NuSlerp", "spherical interpolation between two experts"),
    "multislerp": Entry("multislerp:MultiSlerp", "the experts' mean direction, at their mean length"),
    "model_stock": Entry("model_stock:ModelStock", "the mean, shrunk by the angle between the experts"),
    "passthrough": Entry("passthrough:Passthrough", "one expert as it is, to stack a recipe's slices"),
    "laplacian": Entry("laplacian:Laplacian", "task arithmetic with coefficients smoothed over a task graph"),
    "emr": Entry("emr:Emr", "one elected vector; stores a bit mask per task"),
    "pretrained": Entry("pretrained:Pretrained", "the unmerged base under the experts' heads"),
    "regmean": Entry("with_data:RegMean", "least squares on each layer's inputs; needs unlabelled data, or probes"),
    "fisher": Entry("with_data:Fisher", "the mean weighted by Fisher information; needs unlabelled data, or probes"),
    "adamerging": Entry("with_data:AdaMerging", "coefficients trained on entropy; needs unlabelled data"),
    "twin": Entry("with_data:Twin", "routed low-rank remainders, stored per task; needs unlabelled data"),
    "multitask": Entry("with_data:MultiTask", "the base trained on all tasks at once; needs labels"),
}
DEFAULT_METHOD = "two_sided"


def method_settings(choice: Any, default: str = DEFAULT_METHOD) -> dict[str, Any]:
    """Normalises a name, a mapping or a class_path config to {"name": ..., setting: value}."""
    if isinstance(choice, str):
        return {"name": choice}
    require(isinstance(choice, Mapping), f"'{choice}' is not a method. Give a name, such as {DEFAULT_METHOD}.")
    settings = {**choice, **(choice.get("init_args") or {})}
    settings.pop("init_args", None)
    name = settings.pop("class_path", None) or settings.pop("name", default)
    return {"name": str(name), **settings}


def _find_class(name: str) -> type[MergeMethod]:
    if name in METHODS:
        return resolve_name(f"{__name__}.{METHODS[name].location}")
    if "." not in name and ":" not in name:
        raise unknown("method", name, METHODS)
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import the method {name}: {error}. Is its folder on PYTHONPATH?") from error
    require(inspect.isclass(found) and issubclass(found, MergeMethod), f"{name} is not a subclass of MergeMethod.")
    return found


def build_method(choice: MethodChoice) -> MergeMethod:
    if isinstance(choice, MergeMethod):
        return choice
    settings = method_settings(choice)
    name = settings.pop("name")
    cls = _find_class(name)
    own = inspect.signature(cls).parameters
    options: dict[str, Any] = {
        key: settings.pop(key) for key in ("dare", "boost", "seed") if key in settings and key not in own
    }
    changes = None if "per_tensor" in own else settings.pop("per_tensor", None)
    method = build(cls, settings, name)
    if changes:
        from lightning_merge.methods.per_tensor import PerTensor

        method = PerTensor(method, changes)
    if not options:
        return method
    from lightning_merge.methods.options import Options, WithOptions

    return WithOptions(method, build(Options, options, name))


def describe_method(method: MergeMethod) -> dict[str, Any]:
    """The name and settings that `build_method` turns back into this method."""
    from lightning_merge.methods.options import WithOptions
    from lightning_merge.methods.per_tensor import PerTensor

    if isinstance(method, PerTensor):
        return {**describe_method(method.method), "per_tensor": dict(method.changes)}
    if isinstance(method, WithOptions):
        return {**describe_method(method.method), **dataclasses.asdict(method.options)}
    path = f"{type(method).__module__}:{type(method).__qualname__}"
    name = next((name for name, entry in METHODS.items() if path == f"{__name__}.{entry.location}"), path)
    if dataclasses.is_dataclass(method):
        keys = [field.name for field in dataclasses.fields(method) if field.init]
    else:
        keys = [key for key in inspect.signature(type(method)).parameters if hasattr(method, key)]
    return {"name": name, **{key: getattr(method, key) for key in keys}}
