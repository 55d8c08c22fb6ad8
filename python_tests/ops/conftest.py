import pytest

from .cases import CASES, DIFFERENTIABLE


@pytest.fixture(params=list(CASES))
def call(request, device):
    """Each call of the table, in float64."""
    return CASES[request.param].to(device).map(lambda x: x.clone())


@pytest.fixture(params=DIFFERENTIABLE)
def smooth(request, device):
    """Each call of the table that has gradients, with leaves that require them."""
    return CASES[request.param].to(device).map(lambda x: x.clone()).leaves()
