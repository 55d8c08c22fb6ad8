"""Options and fixtures of the benchmarks. `ratios.py` prints the summary."""

import os
import random
import time

import pytest
import torch

from . import ratios, shapes, timing

_RESULTS, _NOTES = pytest.StashKey[list](), pytest.StashKey[list]()


def pytest_addoption(parser):
    add = parser.getgroup("leadnet").addoption
    add("--device", default="cpu", help="cpu or cuda")
    add("--graph", action="store_true", help="replay a CUDA graph where one can be made")
    add("--quick", action="store_true", help="fewer and smaller shapes, and fewer rounds")
    add("--threads", type=int, help="torch's thread count, for every form and shape")
    add("--seed", type=int, default=random.randrange(10**6), help="of the drawn shapes")
    add("--draws", type=int, help="drawn shapes for each op: 4, or 1 with --quick")
    add("--max-seconds", type=float, help="of a drawn shape's baseline: 2, or 0.1 with --quick")
    add("--no-compile", action="store_true", help="leave out the torch.compile forms")
    add("--cpu-time", action="store_true", help="for one thread on a busy machine")
    add("--ratios-json", help="write the times, memory and ratios to this file")


def pytest_configure(config):
    config.stash[_RESULTS], config.stash[_NOTES] = [], []
    # A pool of compile workers would start up on the cores that are being timed.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    option = config.option
    if option.threads:
        torch.set_num_threads(option.threads)
    if option.draws is None:
        option.draws = 1 if option.quick else 4
    option.max_seconds = option.max_seconds or (0.1 if option.quick else 2)


def pytest_generate_tests(metafunc):
    marker, option = metafunc.definition.get_closest_marker("sweep"), metafunc.config.option
    if marker is None:
        return
    axes, cost, fixed = marker.args[0]
    seed = f"{option.seed} {metafunc.function.__name__}"
    drawn = shapes.draws(seed, option.draws, cost, option.max_seconds) if cost else []
    if option.threads or option.device != "cpu":
        drawn = [shape._replace(threads=None) for shape in drawn]
    every = [*(fixed[:2] if option.quick else fixed), *drawn]
    names = [f"{'drawn' if s.drawn else 'fixed'} {s.label(axes)}" for s in every]
    metafunc.parametrize("shape", every, ids=names)


def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture
def device(request):
    return torch.device(request.config.option.device)


@pytest.fixture
def quick(request):
    return request.config.option.quick


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    torch.compiler.reset()  # or a compiled baseline would hit the recompile limit and run eagerly
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def timed(benchmark, request, device, quick):
    """Time and weigh `forms`, a dict of calls with ours first. Returns their seconds.

    A form in `per` does that many times the work that `shape` names. Those in `capture` can go
    into a CUDA graph. With `rounds`, a form is called just that often, and is not weighed.
    """
    option = request.config.option

    def run(forms, *, op, mode, shape, drawn=False, rounds=None, per=None, capture=()):
        benchmark.group, megabytes = f"{op} | {mode}", {}
        for name, fn in forms.items() if rounds is None else ():
            fn()  # compiles
            megabytes[name] = timing.peak_megabytes(fn, device)
        calls = {
            name: timing.finished(
                timing.captured(fn) if option.graph and name in capture else fn, device
            )
            for name, fn in forms.items()
        }
        clock = time.process_time if option.cpu_time else time.perf_counter
        seconds = timing.measure(benchmark, calls, 0.05 if quick else 0.25, rounds, clock)
        seconds = {name: value / (per or {}).get(name, 1) for name, value in seconds.items()}
        request.config.stash[_RESULTS].append(
            ratios.Timing(op, mode, shape, drawn, seconds, megabytes)
        )
        return seconds

    return run


@pytest.fixture
def leaf(shape, device):
    """Makes a random tensor of the shape's dtype that takes a gradient."""

    def make(*sizes, then=lambda x: x):
        return then(torch.randn(sizes)).to(device, shape.dtype).requires_grad_()

    return make


@pytest.fixture
def compare(timed, request, shape, mode):
    """Time `fused(*inputs)` beside the other forms, and check that they agree.

    The first of `tuned` is also timed compiled, unless `compiles` is false, and in bfloat16 also
    by way of float32, which is faster on processors without bfloat16 instructions.
    """
    option, axes = request.config.option, request.node.get_closest_marker("sweep").args[0].axes

    def run(
        op,
        inputs,
        fused,
        tuned=(),
        *,
        compiles=True,
        compiles_ours=False,
        weights=(),
        tolerance=2e-3,
        **others,
    ):
        if shape.threads:
            torch.set_num_threads(shape.threads)
        forms = {"fused": fused, **{f"tuned {i + 1}": form for i, form in enumerate(tuned)}}
        if tuned and shape.dtype != torch.float32 and not weights:
            forms["tuned float32"] = lambda *x: tuned[0](*(t.float() for t in x)).to(shape.dtype)
        if tuned and compiles and not option.no_compile:
            forms["tuned compiled"] = torch.compile(tuned[0], dynamic=False)
        if compiles_ours and not option.no_compile:
            forms["fused, compiled"] = torch.compile(fused, dynamic=False)
        forms |= {name: form for name, form in others.items() if form is not None}

        with torch.set_grad_enabled(mode != "forward"):
            ours = fused(*inputs).detach()
            for name, form in list(forms.items())[1:] if tolerance else ():
                error = (form(*inputs).detach().float() - ours.float()).norm() / ours.float().norm()
                assert not error > (tolerance if shape.dtype == torch.float32 else 0.3), name
        grad = None if mode == "forward" else torch.randn_like(ours.contiguous())
        calls = {
            name: timing.step(lambda form=form: form(*inputs), mode, [*inputs, *weights], grad)
            for name, form in forms.items()
        }
        label = shape.label(axes)
        return timed(calls, op=op, mode=mode, shape=label, drawn=shape.drawn, capture=calls)

    return run


@pytest.fixture
def note(request):
    """Add a figure that is not a time to the summary."""
    return request.config.stash[_NOTES].append


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    results = config.stash[_RESULTS]
    if results:
        machine = timing.describe(torch.device(config.option.device))
        machine += f", --seed {config.option.seed}"
        terminalreporter.section("our time, our memory / the leanest form's, and time over ours")
        terminalreporter.line("\n".join([machine, *ratios.table(results)]))
        if config.option.ratios_json:
            ratios.save(results, machine, config.option.ratios_json)
    for line in config.stash[_NOTES]:
        terminalreporter.line(line)
