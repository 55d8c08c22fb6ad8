"""The package as a whole: its imports, its libraries and its fallbacks."""

import ast
import os
import re
import runpy
import subprocess
import sys
import warnings
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

import leadnet_ext
from leadnet_ext import native, ops, reference
from leadnet_ext.ops import dispatch

PACKAGE = Path(leadnet_ext.__file__).parent
# A part imports only parts of lower rank.
RANKS = [
    {"native", "reference", "_C"},
    {"ops"},
    {"nn"},
    {"models", "data"},
    {"interop", "training"},
    {"inference", "recipes"},
    {"cli"},
]


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def imported_parts(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        names = [alias.name for alias in getattr(node, "names", []) if isinstance(alias, ast.alias)]
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{name}" for name in names]
        yield from (name.split(".")[1] for name in names if name.startswith("leadnet_ext."))


def test_imports_run_one_way():
    rank = {part: i for i, parts in enumerate(RANKS) for part in parts}
    for path in PACKAGE.glob("*/**/*.py"):
        own = path.relative_to(PACKAGE).parts[0]
        upward = {p for p in imported_parts(path) if p != own and rank.get(p, 0) >= rank[own] > 0}
        assert not upward, path
    assert not {p for f in PACKAGE.glob("reference/*.py") for p in imported_parts(f)} - {
        "reference"
    }


def test_the_back_ends_do_not_include_each_other():
    for own, other in [
        ("cpu", "cuda"),
        ("cuda", "cpu"),
        ("math", "cpu|cuda|ops"),
        ("ops", "cpu|cuda"),
    ]:
        sources = list((Path(__file__).parents[1] / "csrc" / own).rglob("*.*"))
        assert sources
        for path in sources:
            assert not re.search(f'#include "({other})/', path.read_text()), path


def test_the_libraries_use_only_the_stable_abi():
    libraries = list(PACKAGE.glob("*.so"))
    assert len(libraries) >= 2
    for library in libraries:
        symbols = subprocess.check_output(["nm", "-DuC", library], text=True)
        assert not re.findall(r"\b(?:at|c10|torch)::\S+", symbols), library


@pytest.mark.slow
def test_ops_and_heads_import_nothing_beyond_torch_and_honour_the_isa_variable():
    code = """
import sys, torch
before = set(sys.modules)
import leadnet_ext.nn, leadnet_ext.ops
rows = torch.randn(3, 4, requires_grad=True)
leadnet_ext.ops.attribute_logits(rows, rows).sum().backward()
new = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
print(sorted(new - {"torch"}), "torch._dynamo" in sys.modules, leadnet_ext.build_info()["cpu_isa"])
"""
    done = python(code, LEADNET_CPU_ISA="baseline")
    assert done.stdout.strip() == "['leadnet_ext'] False baseline", done.stderr


def test_the_api_reference_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "api_reference.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run `make format`"


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match=r"LEADNET_CPU_ISA.*baseline.*'avx9'"):
        leadnet_ext.set_cpu_isa("avx9")


def test_cuda_tensors_without_cuda_kernels_use_the_reference_with_one_warning(monkeypatch):
    monkeypatch.setattr(native, "CUDA_PROBLEM", "built without CUDA kernels")
    monkeypatch.setattr(dispatch, "_warned", set())
    with FakeTensorMode(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = torch.empty(6, 4, device="cuda")
        assert ops.attribute_similarity(rows, rows).shape == (6, 6, 1)
        assert not dispatch.has_kernel(rows)
    (warning,) = [str(w.message) for w in caught if "leadnet_ext" in str(w.message)]
    assert "built without CUDA kernels" in warning and "nvcc" in warning


def test_use_reference():
    rows = torch.randn(5, 4, requires_grad=True)
    with ops.use_reference():
        inside = ops.attribute_logits(rows, rows)
    assert "leadnet" not in inside.grad_fn.name()
    assert torch.equal(inside, reference.attribute_logits(rows, rows))
    assert "leadnet" in ops.attribute_logits(rows, rows).grad_fn.name()
