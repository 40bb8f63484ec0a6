"""Whether `align` could follow a merge. It is judged before any weight is read."""

from lightning_merge.checkpoints.layout import Layout
from lightning_merge.methods.base import MergeMethod


def obstacle_in_method(method: MergeMethod) -> str | None:
    if method.needs != "no data" or method.stores != MergeMethod.stores:
        return "It follows a method that needs no data and gives one backbone for all tasks."
    return None


def obstacle_in_experts(layout: Layout) -> str | None:
    from lightning_merge.serving.opening import model_class_of
    from lightning_merge.tasks.registry import MODALITIES

    if refusal := MODALITIES[layout.base.modality].refusals.get("align"):
        return refusal
    for task, expert in layout.experts.items():
        served = model_class_of(expert)
        head = served.task_of(task, expert) if served.can_align(task, expert) else None
        if head is None or not (layout.is_generative if head.generates else layout.heads[task]):
            return (
                f"'{task}' has no head of its own that align can fit. It fits classifiers and regressors of sequences or "
                "tokens, and question answering, on encoders and decoders. Or it fits language models, if every expert is one."
            )
    return None
