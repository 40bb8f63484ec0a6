"""What evaluate adds for a merged language model: the base's loss, and with no file, the divergence from each expert."""

from typing import Any

from lightning_merge.serving.model import MultiTaskModel
from lightning_merge.serving.samples import TokenChances, write_samples
from lightning_merge.training.every_task import task_seed

SAMPLES = 32


def divergence_figures(
    name: str, model: Any, expert: Any, base: MultiTaskModel | None, count: int | None
) -> dict[str, Any]:
    """On the expert's own samples. Their seed is not one that align uses."""
    samples = write_samples(expert[name], expert.tokenizer(name), count or SAMPLES, task_seed(0, f"evaluate {name}"))
    chances, rows = TokenChances.of(expert[name], samples), samples.usable()
    ours = chances.divergence(model[name], samples, rows)
    figures = {"metric": "divergence", "examples": len(rows), "score": ours, "divergence": ours, "expert_score": 0.0}
    return figures | (with_base(ours, 0.0, chances.divergence(base[base.tasks[0]], samples, rows)) if base else {})


def with_base(score: float, expert: float, base: float) -> dict[str, Any]:
    """`gain_kept` is the percentage of the way from the base's loss to the expert's."""
    return {"base_score": base, "gain_kept": 100 * (base - score) / (base - expert) if base > expert else None}
