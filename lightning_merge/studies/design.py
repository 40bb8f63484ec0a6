"""A study's rows and sections, checked, with their grids and seeds spelled out."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_merge.config_files import overlay, with_option
from lightning_merge.errors import UserError, require, unknown
from lightning_merge.methods import method_settings
from lightning_merge.studies.record import SectionRecord

STAGES = ("merge", "gmerge", "align", "evaluate")
MOST_TRIALS = 2000
_ROW_KEYS = (*STAGES, "grid", "select", "seeds", "published")

Stages = dict[str, dict[str, Any]]  # command → its options


@dataclass
class Variant:
    """One point of a row's grid."""

    point: dict[str, Any]
    trials: list[Stages]  # one for each seed


@dataclass
class Row:
    name: str
    variants: list[Variant]
    select: bool  # whether only the best variant on the selection split gets a test score
    published: dict[str, float] = field(default_factory=dict)


def describe_point(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{key.rpartition('.')[2]} {value}" for key, value in point.items())


def mapping(value: Any, what: str) -> dict[str, Any]:
    require(value is None or isinstance(value, Mapping), f"{what} must hold 'key: value' lines, not {value!r}.")
    return {str(key): each for key, each in (value or {}).items()}


def known_names(names: Any, rows: Sequence[str], what: str) -> list[str]:
    require(isinstance(names, list | tuple | str | None), f"{what} must be a list of rows, not {names!r}.")
    names = [str(name) for name in ([names] if isinstance(names, str) else names or ())]
    for name in names:
        if name not in rows:
            raise unknown(f"row in {what}:", name, rows)
    return names


def read_rows(rows: Mapping[str, Any] | Sequence[str], shared: Stages, seeds: Sequence[int]) -> list[Row]:
    """`shared` holds the options that every row starts from."""
    require(rows, "A study needs at least one row, as in 'rows: {WUDI: {merge: {method: wudi}}}'.")
    if isinstance(rows, list | tuple):
        require(
            all(isinstance(each, str) for each in rows),
            "A list of rows holds methods' names. Otherwise write 'NAME: {merge: …}' lines.",
        )
        rows = {each: each for each in rows}
    found = []
    for name, entry in mapping(rows, "rows").items():
        entry = {"merge": {"method": entry}} if isinstance(entry, str) else entry
        try:
            found.append(_read_row(name, mapping(entry, "A row"), shared, seeds))
        except UserError as error:
            raise UserError(f"Row '{name}': {error}") from error
        _require_few(sum(len(variant.trials) for row in found for variant in row.variants))
    return found


def _require_few(trials: int) -> None:
    require(trials <= MOST_TRIALS, f"That makes {trials} models, and a study takes {MOST_TRIALS}. Thin the grid.")


def _read_row(name: str, entry: dict[str, Any], shared: Stages, seeds: Any) -> Row:
    for key in entry.keys() - _ROW_KEYS:
        raise unknown("key", key, _ROW_KEYS)
    grid = mapping(entry.get("grid"), "grid")
    size = 1
    for key, values in grid.items():
        require(
            key.partition(".")[0] in STAGES and "." in key,
            f"A grid's key is a stage and its option, as in merge.method.scale, not '{key}'.",
        )
        require(isinstance(values, list) and values, f"Give {key} a list of values, as in [0.3, 0.7].")
        size *= len(values)
    _require_few(size)
    used = {*entry, *(key.partition(".")[0] for key in grid), "evaluate"}
    require(not {"gmerge", "merge"} <= used and not {"gmerge", "align"} <= used, "gmerge goes without merge and align.")
    used.add("gmerge" if "gmerge" in used else "merge")
    stages = {}
    for stage in (each for each in STAGES if each in used):
        own = mapping(entry.get(stage), stage)
        stages[stage] = overlay(shared.get(stage, {}), own)
        if "method" in own:
            stages[stage]["method"] = _method_over(shared.get(stage, {}).get("method"), own["method"])
    seeds = entry.get("seeds", seeds)
    require(
        isinstance(seeds, list | tuple) and seeds and all(type(seed) is int for seed in seeds),
        f"seeds must be a list of whole numbers, as in [0, 1, 2], not {seeds!r}.",
    )
    require(
        len(seeds) * size <= MOST_TRIALS,
        f"{len(seeds):,} seeds of {size:,} settings are more than the {MOST_TRIALS} models that a study takes.",
    )
    select = entry.get("select", False)
    require(isinstance(select, bool) and (grid or not select), "select is true or false, and needs a grid.")
    published = mapping(entry.get("published"), "published")
    require(
        all(type(each) in (int, float) for each in published.values()), "published holds numbers, as in {mean: 88.7}."
    )
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return Row(name, [Variant(point, _over_seeds(_at(stages, point), seeds)) for point in points], select, published)


def _method_over(shared: Any, own: Any) -> Any:
    """Settings without a name adjust the shared method. A named method replaces it."""
    if shared is None or not isinstance(own, Mapping) or own.keys() & {"name", "class_path"}:
        return copy.deepcopy(own)
    return overlay(method_settings(shared), own)


def _at(stages: Stages, point: Mapping[str, Any]) -> Stages:
    # Shorter keys first, so that merge.method.scale applies to the method that merge.method names.
    for key in sorted(point, key=lambda key: key.count(".")):
        stages = with_option(stages, key, point[key])
    return stages


def _over_seeds(stages: Stages, seeds: Sequence[int]) -> list[Stages]:
    """Stages that draw no random numbers, or that name their own seed, run once."""
    trials = []
    for seed in dict.fromkeys(seeds):
        trial = copy.deepcopy(stages)
        for stage, options in trial.items():
            if stage in ("gmerge", "align"):
                options.setdefault("seed", seed)
            if isinstance(options.get("method"), dict) and options["method"].get("dare"):
                options["method"].setdefault("seed", seed)
        if trial == stages:
            return [trial]
        trials.append(trial)
    return trials


def read_sections(sections: Any, rows: Sequence[str]) -> list[SectionRecord]:
    """The report's sections. Rows that no section lists go into a last one."""
    found: list[SectionRecord] = []
    for title, entry in mapping(sections, "sections").items():
        entry = {"rows": entry} if isinstance(entry, list) else mapping(entry, f"Section '{title}'")
        for key in entry.keys() - {"rows", "text"}:
            raise unknown(f"key in section '{title}':", key, ("rows", "text"))
        names = known_names(entry.get("rows"), rows, f"section '{title}'")
        require(names, f"Section '{title}' needs rows.")
        found.append({"title": title, "text": str(entry.get("text") or ""), "rows": names})
    rest = [name for name in rows if not any(name in section["rows"] for section in found)]
    return [*found, {"title": "Other rows" if found else "Results", "text": "", "rows": rest}] if rest else found
