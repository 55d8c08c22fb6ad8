"""The ops against the machine: peak arithmetic, threads, growth, memory and fixed costs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import leadnet_ext
from leadnet_ext import ops, reference

from . import baselines
from .timing import MODES, peak_megabytes, step

VECTORS = {"avx512": (64, "-mavx512f", "-mfma"), "avx2": (32, "-mavx2", "-mfma"), "baseline": (16,)}


@pytest.fixture
def cpu(device):
    if device.type != "cpu":
        pytest.skip("measures the processor")


def leaves(*shapes, device="cpu"):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def diagonal(q=75, n=5, c=64, d=640, b=1, device="cpu"):
    query, key, scale, shift = inputs = leaves((b, q, d), (b, n, d), (c, d), (c, d), device=device)
    return lambda: ops.attribute_logits(query, key, scale=scale, shift=shift).sum(), inputs


def pool(m=50, h=1280, b=1, device="cpu"):
    embeddings, labels = torch.randn(b, m, 64, device=device), torch.arange(m, device=device) % 5
    tables = leaves(*[(b, m, h)] * 3, device=device)
    return lambda: ops.triplet_pool(embeddings, labels, *tables, one_vs_rest=5)[0].sum(), tables


def loss(m=1024, d=128, per_class=8, device="cpu"):
    (rows,), labels = leaves((m, d), device=device), torch.arange(m, device=device) // per_class
    return lambda: ops.triplet_loss(rows, labels), [rows]


def call(work, mode):
    fn, inputs = work
    return step(fn, mode, inputs)


def fma_peak(folder):
    """One core's multiply-adds per second, in the instruction set that the kernels use."""
    width, *flags = VECTORS[leadnet_ext.build_info()["cpu_isa"]]
    flags += ["-O2", "-ffp-contract=fast", "--param=avoid-fma-max-bits=0"]
    source, program = Path(__file__).with_name("fma_peak.cpp"), folder / "peak"
    subprocess.run(["g++", *flags, f"-DVECTOR_BYTES={width}", source, "-o", program], check=True)
    return float(subprocess.check_output(program).split()[0])


@pytest.mark.parametrize("mode", MODES)
def test_share_of_the_fma_peak(benchmark, timed, note, cpu, tmp_path, mode):
    """The target is 60%. Only the multiply-adds that the formulas need are counted.

    For each element of a mapped query, the forward takes one to map it, one for its norm and one
    for each key. The backward takes two for each key, and four for the map and the norm.
    """
    torch.set_num_threads(1)
    q, n, c, d = 75, 5, 64, 640
    needed = q * c * d * (n + 2 + (0 if mode == "forward" else 2 * n + 4))
    forms = {"fused": call(diagonal(q, n, c, d), mode)}
    median = timed(forms, op="FMA peak", mode=mode, shape="Q=75 N=5 C=64 D=640")["fused"]
    fastest, peak = benchmark.stats["min"], fma_peak(tmp_path)  # the peak is a fastest round too
    note(
        f"diagonal maps, {mode}: {needed / fastest / peak:.0%} of {peak / 1e9:.1f} GFMA/s in the "
        f"fastest call, {needed / median / peak:.0%} in the median one"
    )


LARGE = {
    "attribute_logits B=8 Q=300 N=20 C=32 D=500": lambda: diagonal(300, 20, 32, 500, b=8),
    "attribute_logits Q=3 N=1000 C=64 D=1000": lambda: diagonal(3, 1000, 64, 1000),
    "triplet_pool B=8 M=50 H=1280": lambda: pool(b=8),
    "triplet_loss M=2048 D=256": lambda: loss(2048, 256),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LARGE)
def test_two_threads(timed, cpu, name, mode):
    """The target is 1.7×."""
    work = call(LARGE[name](), mode)

    def on(threads):
        return lambda: (torch.set_num_threads(threads), work())

    timed({"two threads": on(2), "one thread": on(1)}, op="threads", mode=mode, shape=name)


# The call, its sizes, the one that grows tenfold, and by how much the arithmetic then grows.
GROWTH = [
    *((diagonal, {"b": 2, "q": 100, "n": 20, "c": 16, "d": 200}, axis, 10) for axis in "bqncd"),
    (pool, {"m": 25, "h": 640}, "h", 10),
    (loss, {"m": 400}, "m", 100),
]


@pytest.mark.parametrize(("make", "sizes", "axis", "arithmetic"), GROWTH)
def test_ten_times_the_input(timed, device, make, sizes, axis, arithmetic):
    larger = sizes | {axis: 10 * sizes[axis]}
    forms = {"fused": make(**sizes, device=device), "ten times": make(**larger, device=device)}
    forms = {name: call(work, "forward+backward") for name, work in forms.items()}
    shape = f"{make.__name__}: {axis.upper()}, for {arithmetic}x the arithmetic"
    timed(forms, op="growth", mode="forward+backward", shape=shape)


@pytest.mark.full
def test_peak_memory(note, device):
    def weigh(name, work, limit):
        peak = peak_megabytes(call(work, "forward+backward"), device)
        note(f"peak memory of {name}, forward+backward: {peak:.0f} MB")
        assert peak < limit

    call(diagonal(device=device), "forward+backward")()  # starts the threads
    quarter_of_mapped_rows = 1500 * 64 * 640 * 4 / 2**20 / 4
    _, inputs = work = diagonal(1500, device=device)
    weigh("attribute_logits Q=1500 N=5 C=64 D=640", work, quarter_of_mapped_rows)
    maps = {"scale": inputs[2], "shift": inputs[3]}
    literal = lambda: baselines.fuse(baselines.literal_similarity(*inputs[:2], **maps)).sum()  # noqa: E731
    weigh("its literal form", (literal, inputs), torch.inf)
    weigh("triplet_pool M=50 H=1280 one-vs-rest", pool(device=device), 30)
    weigh("triplet_loss M=8192 D=128, 8 classes", loss(8192, 128, 1024, device), 1500)


@pytest.mark.full
def test_import_time(note):
    code = (
        "import time, torch; start = time.perf_counter(); import leadnet_ext.ops, leadnet_ext.nn;"
        " print(time.perf_counter() - start)"
    )
    seconds = min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))
    note(f"importing the ops and heads adds {seconds * 1e3:.0f} ms to torch's import")


def test_smallest_call(timed, device):
    """The target is 20 µs."""
    query, key = torch.randn(1, 16, device=device), torch.randn(2, 16, device=device)
    forms = {
        "fused": lambda: ops.attribute_logits(query, key),
        "reference": lambda: reference.attribute_logits(query, key),
    }
    timed(forms, op="smallest call", mode="forward", shape="Q=1 N=2 D=16", capture=forms)
