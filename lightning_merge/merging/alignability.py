"""Whether `align` could follow a merge. It is judged from the plan, before any weight is read."""

from lightning_merge.merging.plan import MergePlan
from lightning_merge.methods.base import MergeMethod
from lightning_merge.serving.opening import model_class_of
from lightning_merge.tasks.registry import MODALITIES


def obstacle_to_aligning(plan: MergePlan, method: MergeMethod) -> str | None:
    """Why the merged model could not be aligned, or None if it could."""
    if refusal := MODALITIES[plan.base.modality].refusals.get("align"):
        return refusal
    if method.needs != "no data" or method.stores != MergeMethod.stores:
        return "It follows a method that needs no data and gives one backbone for all tasks."
    for task, expert in plan.experts.items():
        served, has_head = model_class_of(expert), bool(plan.layout.heads[task])
        head = served.task_of(task, expert) if served.can_align(task, expert) else None
        if head is None or not (plan.layout.is_generative if head.generates else has_head):
            return (
                f"'{task}' has no head of its own that align can fit. It fits classifiers and regressors of sequences or "
                "tokens, and question answering, on encoders and decoders. Or it fits language models, if every expert is one."
            )
    return None
