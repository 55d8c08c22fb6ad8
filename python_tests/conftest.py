import os

import pytest
import torch

import leadnet_ext

# With the simulator loaded, CPU tensors run the CUDA kernels.
SIMULATED = bool(os.environ.get("LEADNET_CUDA_SIM"))
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
ISAS = [] if SIMULATED else leadnet_ext.build_info()["cpu_isas"]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["LEADNET_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture
def cuda_kernels(device):
    """Whether the CUDA kernels serve `device`. They answer a bad label with NaN, not an error."""
    return SIMULATED or device.type == "cuda"


@pytest.fixture(params=(ISAS or ["simulator"]) + DEVICES[1:])
def backend(request):
    """A device, once for each set of kernels that can serve it."""
    before = leadnet_ext.build_info()["cpu_isa"]
    if request.param in ISAS:
        leadnet_ext.set_cpu_isa(request.param)
    yield torch.device("cuda" if request.param == "cuda" else "cpu")
    leadnet_ext.set_cpu_isa(before)


@pytest.fixture
def set_threads():
    """The simulator has no use for threads, and TSan cannot see torch's own synchronise."""
    before = torch.get_num_threads()
    yield (lambda _: None) if SIMULATED else torch.set_num_threads
    torch.set_num_threads(before)
