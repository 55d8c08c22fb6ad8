"""Options and fixtures of the benchmarks. `ratios.py` prints the summary."""

import pytest
import torch

from . import ratios, timing

_RESULTS, _NOTES = pytest.StashKey[list](), pytest.StashKey[list]()


def pytest_addoption(parser):
    group = parser.getgroup("leadnet")
    group.addoption("--device", default="cpu", help="cpu or cuda")
    group.addoption(
        "--graph", action="store_true", help="replay a CUDA graph where one can be made"
    )
    group.addoption("--quick", action="store_true", help="fewer shapes and rounds")
    group.addoption("--threads", type=int, help="torch's thread count, for every form")
    group.addoption("--ratios-json", help="write the times and ratios to this file")


def pytest_configure(config):
    config.stash[_RESULTS], config.stash[_NOTES] = [], []
    if config.getoption("--threads"):
        torch.set_num_threads(config.getoption("--threads"))


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def quick(request):
    return request.config.getoption("--quick")


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    torch.compiler.reset()  # or a compiled baseline would hit the recompile limit and run eagerly


@pytest.fixture
def timed(benchmark, request, device, quick):
    """Time one form of an op, where a call does `per` times the work that `shape` names.

    `capture=False` marks a form that cannot go into a CUDA graph.
    """

    def run(fn, *, op, mode, shape, form="fused", rounds=None, per=1, capture=True):
        graphed = capture and request.config.getoption("--graph")
        benchmark.group = f"{op} | {mode} | {shape}"
        seconds = timing.measure(benchmark, fn, device, rounds, 0.15 if quick else 0.6, graphed)
        request.config.stash[_RESULTS].append(ratios.Timing(op, mode, shape, form, seconds / per))

    return run


@pytest.fixture
def note(request):
    """Add a figure that is not a time to the summary."""
    return request.config.stash[_NOTES].append


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    results = config.stash[_RESULTS]
    if results:
        machine = timing.describe(torch.device(config.getoption("--device")))
        terminalreporter.section("median time, and each form's time over the fused one")
        terminalreporter.line("\n".join([machine, *ratios.table(results)]))
        if config.getoption("--ratios-json"):
            ratios.save(results, machine, config.getoption("--ratios-json"))
    for line in config.stash[_NOTES]:
        terminalreporter.line(line)
