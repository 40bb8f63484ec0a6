"""Sets a step's process up, and then makes its slow imports. The fork server does this once for all steps."""

import gc
from importlib import import_module

from lightning_merge.process import quieten_libraries, tune_process

_SLOW = (
    "lightning_merge.evaluation.evaluator",
    "lightning_merge.experts.molecule",
    "lightning_merge.experts.text",
    "lightning_merge.gmerging.module",
    "lightning_merge.merging.run",
    "lightning_merge.serving.text",
    "lightning_merge.trained_merges.run",
    "jsonargparse",
    "pydantic.type_adapter",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
)

tune_process()
quieten_libraries()
for name in _SLOW:
    import_module(name)
gc.freeze()  # or a step's first collection would copy every page of the server
