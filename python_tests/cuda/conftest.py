import os

import pytest

from leadnet_ext.native import build_info

SIMULATED = "LEADNET_CUDA_SIM" in os.environ
collect_ignore = [] if SIMULATED else ["test_simulator.py"]


@pytest.fixture
def gpu():
    if not build_info()["cuda_usable"]:
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture
def cuda_kernels(request):
    """The device whose tensors go to the CUDA kernels, simulated or real."""
    return "cpu" if SIMULATED else request.getfixturevalue("gpu")
