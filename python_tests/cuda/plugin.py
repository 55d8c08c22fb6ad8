"""A pytest plugin that runs the CUDA kernels, simulated, wherever a test calls the CPU's.

`make test-cuda-sim` loads it with `-p`, and names the library in LEADNET_CUDA_SIM.
"""

import ctypes
import os
import zlib
from pathlib import Path

import pytest
import torch

import leadnet_ext.ops  # noqa: F401  (defines the ops whose CPU kernels are replaced)

LIBRARY = Path(os.environ["LEADNET_CUDA_SIM"])
# Launch plans depend on the size of the chip. On one multiprocessor, small tests take the paths
# that a large batch takes on an H100. Each test meets each size, in one of the three variants.
CHIPS = (132, 1, 6)
VARIANTS = ("plain", "asan", "tsan")

torch.ops.load_library(str(LIBRARY))
_native = ctypes.CDLL(str(LIBRARY))
_native.simulator_launches.restype = ctypes.c_int64


class Simulator:
    variant = LIBRARY.parent.name
    planted = LIBRARY.with_name("planted")

    def __init__(self, seed):
        self.seed = seed
        self.resize(CHIPS[(seed + VARIANTS.index(self.variant)) % len(CHIPS)])

    def resize(self, multiprocessors):
        _native.simulator_reset(multiprocessors, ctypes.c_uint64(self.seed))

    def launches(self):
        return _native.simulator_launches()


@pytest.fixture(autouse=True)
def simulator(request):
    return Simulator(zlib.crc32(request.node.nodeid.encode()))
