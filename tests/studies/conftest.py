from tests.molecules.conftest import assays, gnn  # noqa: F401
from tests.text.conftest import base, experts, glue  # noqa: F401
