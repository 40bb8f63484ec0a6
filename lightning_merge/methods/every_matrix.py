from lightning_merge.methods.base import MergeMethod
from lightning_merge.specs import TensorSpec


class EveryMatrixMethod(MergeMethod):
    """As the code of TSV, Iso-C and ACE does: merges every matrix, embeddings too, and averages the other tensors."""

    matrices_only = True
    default_others = "mean"

    @property
    def others_scale(self) -> float:
        return getattr(self, "scale", 1.0)  # their scale multiplies the whole task vector

    def takes(self, spec: TensorSpec) -> bool:
        return super().takes(spec) or (len(spec.shape) == 2 and spec.is_parameter)
