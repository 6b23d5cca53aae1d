import pytest

from tritensor._ops import moves
from tritensor._plan import indices, planner


@pytest.fixture(params=[32, 64])
def index_bits(request, monkeypatch):
    """Gives small arrays the kernels that huge ones get."""
    if request.param == 64:
        monkeypatch.setattr(indices, "_HEADROOM", 2**31)
    forget_plans()
    yield request.param
    forget_plans()


def forget_plans():
    moves._recipe.cache_clear()
    planner.plan_copy.cache_clear()
    planner.plan_equal.cache_clear()
