"""The README.md of a merged model."""

import html
import re
from collections.abc import Mapping
from typing import Any

import yaml


def markdown_text(value: object) -> str:
    """A user's text, safe inside a Markdown table."""
    return re.sub(r"([\\`*_\[\]|])", r"\\\1", html.escape(" ".join(str(value).split()), quote=False))


def _origin(entry: Mapping[str, Any]) -> str:
    # Cards get published, so a local path shows only its last part.
    if entry["revision"]:
        return f"{markdown_text(entry['source'])} at {entry['revision'][:8]}"
    return markdown_text(re.split(r"[\\/]", entry["source"])[-1])


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def model_card(record: Mapping[str, Any]) -> str:
    experts, method = record["experts"], record["config"]["method"]
    front: dict[str, Any] = {"tags": ["merge", "lightning_merge"]}
    if on_hub := [
        "/".join(entry["source"].split("/")[:2]) for entry in (record["base"], *experts.values()) if entry["revision"]
    ]:
        front |= {"base_model": on_hub, "base_model_relation": "merge"}
    interference = record["diagnostics"]["interference"]
    left_out = record["diagnostics"].get("left_out", {})
    rows = [
        f"| {markdown_text(task)} | {_origin(entry)} | {_number(entry['distance'])} | {_number(left_out.get(task))} | "
        + " | ".join(
            f"{interference[task][stage]:.3f}" if task in interference else "" for stage in ("before", "after")
        )
        + " |"
        for task, entry in experts.items()
    ]
    table = "\n".join(rows)
    settings = {**record["config"], **{key: record[key] for key in ("gmerging", "alignment") if key in record}}
    first = next(iter(experts))
    return f"""---
{yaml.safe_dump(front, sort_keys=False)}---

# Merged model

One backbone for {len(experts)} task{"s" * (len(experts) > 1)}, merged over {_origin(record["base"])} by \
{markdown_text(method["name"])} with lightning_merge {record["versions"]["lightning_merge"]}.
It was made with {record["needs"]}, and stores {record["stores"]} per task.

| task | expert | distance from the base | share of its change left out | interference of a plain sum | interference of this model |
| --- | --- | ---: | ---: | ---: | ---: |
{table}

Interference is 0 where a layer acts as the expert's does, and 1 where it is as far off as the base's. It is estimated
from the weights alone: score the model on your data before you rely on it. The licences of the base and the experts
apply.

## Use

```python
import lightning_merge

model = lightning_merge.load("path/to/this/folder")
network = model[{first!r}]
```

Each task's head is under `heads/`. `merge.json` records the inputs' hashes and every setting.

## Settings

```yaml
{yaml.safe_dump(settings, sort_keys=False)}```
"""
