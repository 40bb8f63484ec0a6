"""The README.md of a merged model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from lightning_merge.pages import render
from lightning_merge.store.record import InputRecord, MergeRecord


def _origin(entry: InputRecord) -> str:
    # Cards get published, so a local path shows only its last part.
    if entry["revision"]:
        return f"{entry['source']} at {entry['revision'][:8]}"
    return re.split(r"[\\/]", entry["source"])[-1]


def scores_section(scores: Mapping[str, Any]) -> str:
    """`scores` is what `evaluate --json` wrote."""
    return render(
        Path(__file__).with_name("scores.md.jinja"),
        tasks=scores["tasks"],
        number=lambda value: "" if value is None else f"{value:.1f}",
    )


def model_card(
    record: MergeRecord, location: str = "path/to/this/folder", scores: Mapping[str, Any] | None = None
) -> str:
    front: dict[str, Any] = {"tags": ["merge", "lightning_merge"]}
    inputs = record["base"], *record["experts"].values()
    if on_hub := ["/".join(entry["source"].split("/")[:2]) for entry in inputs if entry["revision"]]:
        front |= {"base_model": on_hub, "base_model_relation": "merge"}
    settings = {**record["config"], **{key: value for key, value in record.items() if key in ("gmerging", "alignment")}}
    settings["method"] = {key: value for key, value in record["config"]["method"].items() if key != "per_tensor"}
    return render(
        Path(__file__).with_name("model_card.md.jinja"),
        **record,
        front=yaml.safe_dump(front, sort_keys=False),
        settings=yaml.safe_dump(settings, sort_keys=False),
        origin=_origin,
        location=location,
        scores=scores_section(scores) if scores else "",
        number=lambda value: "" if value is None else f"{value:.3f}",
    )
