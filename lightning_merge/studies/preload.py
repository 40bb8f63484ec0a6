"""Sets a step's process up, and then makes its slow imports. The fork server does this once for all steps."""

from lightning_merge.process import quieten_libraries, tune_process

tune_process()
quieten_libraries()

import lightning_merge.evaluation.evaluator  # noqa: E402
import lightning_merge.merging.run  # noqa: E402
import lightning_merge.serving.text  # noqa: E402, F401
