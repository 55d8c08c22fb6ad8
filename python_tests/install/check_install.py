"""Installs the last commit outside the checkout, as users do. Run by `make test-install`.

It needs a package index, git, and for the last test g++-aarch64-linux-gnu. Environments with each
torch are kept in build/install, or in $LEADNET_INSTALL_CACHE, and take about 12 GB.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("LEADNET_INSTALL_CACHE", ROOT / "build" / "install"))
TOOLS = ["setuptools>=77", "cmake", "ninja", "pybind11", "build", "numpy"]
NEWEST = "2.14.1"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"

USE = """
import json, sys, time, torch
start = time.perf_counter()
import leadnet_ext, leadnet_ext.nn
from leadnet_ext import ops, reference
seconds = time.perf_counter() - start
torch.manual_seed(0)
rows, scale = torch.randn(12, 20, requires_grad=True), torch.randn(3, 20, requires_grad=True)
labels = torch.arange(12) % 3

def results(module):
    means, _ = module.prototypes(rows, labels, n_way=3)
    total = module.attribute_logits(rows, means, scale=scale).square().sum()
    total = total + module.triplet_pool(rows, labels, rows, rows, rows, one_vs_rest=3)[0].mean()
    total = total + module.triplet_loss(rows, labels)
    return total, torch.autograd.grad(total, (rows, scale)), module.mine_triplets(rows, labels)

torch.testing.assert_close(results(ops), results(reference), atol=1e-4, rtol=1e-4)
try:
    ops.prototypes(rows, labels, n_way=2)
    raise SystemExit("a bad label passed")
except ValueError as error:
    assert "labels" in str(error)
print(json.dumps(leadnet_ext.build_info() | {"file": leadnet_ext.__file__, "import": seconds}))
"""


def run(*command, cwd=None, **variables):
    """Run with no nvcc in reach, and return the output."""
    folders = [f for f in os.get_exec_path() if not shutil.which("nvcc", path=f)]
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("CUDA", "LEADNET_CUDA"))
    }
    environment |= {"PATH": os.pathsep.join(folders), **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def pip(python, *arguments):
    return run(python, "-m", "pip", *arguments)


def torch_version(python):
    return run(
        python, "-c", "from importlib.metadata import version; print(version('torch'))"
    ).strip()


def environment_with(torch):
    """The Python of an environment with this torch and no leadnet_ext."""
    folder = CACHE / torch
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        run(sys.executable, "-m", "venv", folder)
        index = os.environ.get("LEADNET_TORCH_CPU_INDEX", CPU_INDEX)
        source = ["--extra-index-url", index] if torch.endswith("+cpu") and index else []
        pip(python, "install", f"torch=={torch}", *TOOLS, *source)
        (folder / "ready").touch()
    pip(python, "uninstall", "-y", "leadnet_ext")
    return python


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "-q", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def git(clone):
    return f"git+file://localhost{clone}"


@pytest.fixture(scope="module")
def sdist(clone):
    run(environment_with(NEWEST), "-m", "build", "--no-isolation", "--sdist", clone)
    return next(clone.glob("dist/*.tar.gz")).as_uri()


@pytest.fixture(scope="module")
def wheel(clone):
    run(environment_with(NEWEST), "-m", "build", "--no-isolation", "--wheel", clone)
    return next(clone.glob("dist/*.whl")).as_uri()


def install_and_use(python, requirement, folder, *more):
    before = torch_version(python)
    pip(python, "install", "--no-build-isolation", "--no-cache-dir", requirement, *more)
    assert torch_version(python) == before
    # With nothing on PATH, nothing can be compiled at import or on first use.
    facts = json.loads(run(python, "-c", USE, cwd=folder, PATH=""))
    assert Path(facts["file"]).is_relative_to(python.parents[1])
    assert not facts["cuda_built"]
    print(f"torch {facts['torch']}: the import adds {facts['import'] * 1e3:.0f} ms")


@pytest.mark.parametrize("torch", ["2.11.0", "2.13.0+cpu", NEWEST])
def test_one_wheel_runs_on_each_torch(wheel, torch, tmp_path):
    install_and_use(environment_with(torch), wheel, tmp_path)


@pytest.mark.parametrize(
    ("source", "torch"), [("wheel", "2.11.0"), ("sdist", NEWEST), ("git", NEWEST)]
)
def test_each_source_runs_the_demo(request, source, torch, tmp_path):
    url = request.getfixturevalue(source)
    python = environment_with(torch)
    install_and_use(python, f"leadnet_ext[train] @ {url}", tmp_path, f"torch=={torch}")
    run(python.with_name("leadnet"), "demo", "--out", "demo", cwd=tmp_path)
    metrics = json.loads((tmp_path / "demo" / "results.json").read_text())["metrics"]
    assert metrics["leadnet"] > metrics["protonet"]


def test_the_baseline_kernels_cross_compile_for_aarch64(tmp_path):
    compiler = shutil.which("aarch64-linux-gnu-g++")
    assert compiler, "install g++-aarch64-linux-gnu"
    python = environment_with(NEWEST)
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_MAKE_PROGRAM": python.with_name("ninja"),
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": tmp_path,
        "Python_EXECUTABLE": python,
        "LEADNET_CUDA": 0,
        "LEADNET_PYTHON_MODULE": "OFF",
    }
    cmake = python.with_name("cmake")
    run(cmake, "-S", ROOT, "-B", tmp_path, "-GNinja", *(f"-D{k}={v}" for k, v in settings.items()))
    run(cmake, "--build", tmp_path)
    assert "AArch64" in run("readelf", "-h", tmp_path / "libleadnet_cpu.so")
