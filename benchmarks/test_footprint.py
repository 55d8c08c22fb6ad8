"""Peak memory, import time and the cost of the smallest call."""

import subprocess
import sys

import pytest
import torch

from leadnet_ext import ops, reference

PEAK = """
import re, torch
from pathlib import Path
from benchmarks import baselines
from leadnet_ext import ops

def kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def leaf(*shape):
    return torch.randn(shape, requires_grad=True)

{setup}
Path("/proc/self/clear_refs").write_text("5")  # resets the peak
before = kilobytes("VmRSS")
({call}).sum().backward()
print((kilobytes("VmHWM") - before) / 1024)
"""
LOGITS = "q, k, s, t = leaf(1500, 640), leaf(5, 640), leaf(64, 640), leaf(64, 640)"
POOL = "e, y, t = torch.randn(50, 640), torch.arange(50) % 5, [leaf(50, 1280) for _ in range(3)]"
# name: set-up, fused call, its limit in MB, plain call
MEMORY = {
    "attribute_logits Q=1500 N=5 C=64 D=640": (
        LOGITS,
        "ops.attribute_logits(q, k, scale=s, shift=t)",
        1500 * 64 * 640 * 4 / 2**20 / 4,  # a quarter of one [C, Q, D]
        "baselines.fuse(baselines.literal_similarity(q, k, scale=s, shift=t))",
    ),
    "triplet_pool M=50 H=1280 one-vs-rest": (
        POOL,
        "ops.triplet_pool(e, y, *t, one_vs_rest=5)[0]",
        30,
        "baselines.literal_pool(*t, baselines.semihard_mask(e, y, 0.8, 5))",
    ),
    "triplet_loss M=8192 D=128, 10 classes": (
        "e, y = leaf(8192, 128), torch.arange(8192) % 10",
        "ops.triplet_loss(e, y)",
        1500,
        None,  # listing its triplets would take hundreds of GB
    ),
}


def printed(code):
    return float(subprocess.check_output([sys.executable, "-c", code]))


@pytest.mark.full
@pytest.mark.parametrize("name", MEMORY)
def test_peak_memory(note, device, name):
    if device.type != "cpu":
        pytest.skip("reads the process's resident memory")
    setup, fused, limit, plain = MEMORY[name]
    peak = printed(PEAK.format(setup=setup, call=fused))
    beside = f", literal {printed(PEAK.format(setup=setup, call=plain)):.0f} MB" if plain else ""
    note(f"peak memory of {name}, forward+backward: {peak:.0f} MB{beside}")
    assert peak < limit


@pytest.mark.full
def test_import_time(note):
    code = (
        "import time, torch; start = time.perf_counter(); import leadnet_ext.ops, leadnet_ext.nn;"
    )
    seconds = min(printed(f"{code} print(time.perf_counter() - start)") for _ in range(3))
    note(f"importing the ops and heads adds {seconds * 1e3:.0f} ms to torch's import")


@pytest.mark.parametrize("form", ["fused", "reference"])
def test_smallest_call(timed, device, form):
    query, key = torch.randn(1, 16, device=device), torch.randn(2, 16, device=device)
    op = (ops if form == "fused" else reference).attribute_logits
    timed(
        lambda: op(query, key), op="smallest call", mode="forward", shape="Q=1 N=2 D=16", form=form
    )
