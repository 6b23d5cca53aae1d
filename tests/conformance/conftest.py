import pytest
import torch
from hypothesis import settings


@pytest.fixture(scope="session")
def op_db():
    """torch's operator database, by name. It takes seconds to import, so collection must not."""
    with pytest.MonkeyPatch.context() as patch:
        # The import would freeze torch's backend flags for every later test.
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db
    # It also loads a Hypothesis profile of its own.
    settings.load_profile("tritensor")
    return {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}
