"""Checks a built libleadnet_cuda.so without a GPU: its imports, its exports and its kernels."""

import re
import subprocess
import sys

import torch

import leadnet_ext.ops  # noqa: F401  (defines the ops)


def symbols(library: str, which: str) -> list[str]:
    command = ["nm", "--dynamic", "--demangle", "--format=just-symbols", which, library]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()


def problems(library: str) -> list[str]:
    found = [
        f"imports {name}, which is outside torch's stable ABI or the static CUDA runtime"
        for name in symbols(library, "--undefined-only")
        if re.search(r"\b(at|c10|torch)::|^_*cuda", name)
    ]
    found += [f"exports {name}" for name in symbols(library, "--defined-only")]
    torch.ops.load_library(library)
    ops = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("leadnet::")]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return found + [f"has no kernel for {name}" for name in ops if not has_kernel(name, "CUDA")]


if __name__ == "__main__":
    path = sys.argv[1]
    sys.exit("\n".join(f"{path} {problem}" for problem in problems(path)) or 0)
