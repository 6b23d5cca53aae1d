from tests.conformance.conftest import op_db
from tests.training.conftest import device

__all__ = ["device", "op_db"]
