"""How every form is warmed up, timed and weighed."""

import ctypes
import platform
import re
import time
from pathlib import Path
from statistics import median

import torch

import leadnet_ext

MODES = ("forward", "forward+backward")
TURN = 0.01  # seconds for which one form runs before the next


def step(fn, mode, inputs, grad=None):
    """`fn` as a call in one of MODES. Gradients go to `inputs` and are not accumulated."""
    if mode == "forward":
        return torch.no_grad()(fn)
    return lambda: torch.autograd.grad(fn(), inputs, grad)


def captured(fn):
    """A replay of `fn`, or `fn` itself if it synchronises and so cannot be captured."""
    fn()  # compiles
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            for _ in range(3):
                fn()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return fn
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        fn()
    return graph.replay


def finished(fn, device):
    """`fn`, returning only when the device is done."""
    if device.type != "cuda":
        return fn
    return lambda: (fn(), torch.cuda.synchronize())


def resident_megabytes(field):
    return int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_megabytes(fn, device):
    """How far one call raises the memory in use, its results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fn()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory that is still resident would hide the rise
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_megabytes("VmRSS")
    fn()
    return resident_megabytes("VmHWM") - before


def measure(benchmark, forms, budget, rounds=None, clock=time.perf_counter):
    """The median seconds of each form's call, after about `budget` seconds of each.

    The forms take short turns, so that a change in the machine's speed hits all alike. Ours is the
    first, and the last call of each of its turns is the one that pytest-benchmark records.
    """
    times = {name: [] for name in forms}

    def timed(name):
        start = clock()
        forms[name]()
        return clock() - start

    def turn(name):
        samples = [timed(name)]
        while sum(samples) < TURN and rounds is None:
            samples.append(timed(name))
        return samples

    if rounds is None:
        slowest = max(sum(turn(name)) for name in forms)
    count = rounds or max(3, int(budget / slowest), min(9, int(4 * budget / slowest)))
    ours, *others = forms

    def before_ours():
        for name in others:
            times[name].append(median(turn(name)))
        times[ours].append(turn(ours) if rounds is None else [])

    benchmark.pedantic(lambda: times[ours][-1].append(timed(ours)), setup=before_ours, rounds=count)
    times[ours] = [median(samples) for samples in times[ours]]
    return {name: median(turns) for name, turns in times.items()}


def describe(device):
    info = leadnet_ext.build_info()
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {info['torch']}"
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.machine()
    return f"{name}, {info['cpu_isa']}, {info['threads']} threads, torch {info['torch']}"
