"""How every form is warmed up and timed."""

import platform
import time
from pathlib import Path

import torch

import leadnet_ext

MODES = ("forward", "forward+backward")


def step(fn, mode, inputs):
    """`fn` as a call in one of MODES. Gradients go to `inputs` and are not accumulated."""
    if mode == "forward":
        return torch.no_grad()(fn)
    grad = torch.randn_like(fn().detach().contiguous())
    return lambda: torch.autograd.grad(fn(), inputs, grad)


def _captured(fn):
    """A replay of `fn`, or `fn` itself if it synchronises and so cannot be captured."""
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


def measure(benchmark, fn, device, rounds, budget, graphed):
    """The median seconds of a call, over `rounds` or over about `budget` seconds."""
    if rounds is None:
        fn()  # compiles
    work = _captured(fn) if graphed else fn

    def call():
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()

    if rounds is None:
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < budget / 3:
            call()
            calls += 1
        benchmark.pedantic(call, rounds=max(3, int(budget * calls / elapsed)))
    else:
        benchmark.pedantic(call, rounds=rounds, warmup_rounds=int(rounds > 1))
    return benchmark.stats.stats.median


def describe(device):
    info = leadnet_ext.build_info()
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {info['torch']}"
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.machine()
    return f"{name}, {info['cpu_isa']}, {info['threads']} threads, torch {info['torch']}"
