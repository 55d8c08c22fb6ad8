"""Each command from start to exit, on a folder of images, and on ten times as many."""

import os
import re
import subprocess
import sys

import pytest

from .test_data import write_jpegs

pytestmark = pytest.mark.full
SIZES = {"fused": 600, "ten times the images": 6000}
TRAINING = ["--set", "train.steps=20", "--set", "eval.episodes=1000", "--overwrite"]
# The command reads its own peak: the one that `wait4` gives starts at this process's size.
WEIGHED = """
import atexit, runpy, sys
atexit.register(lambda: sys.stderr.write(open("/proc/self/status").read()))
runpy.run_module("leadnet_ext.cli", run_name="__main__")
"""


def leadnet(*arguments, cache):
    """Run a command, and return its peak resident megabytes."""
    command = [sys.executable, "-c", WEIGHED, *map(str, arguments)]
    environment = os.environ | {"LEADNET_CACHE": str(cache)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stderr
    return int(re.search(r"VmHWM:\s+(\d+)", done.stderr)[1]) / 1024


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For each size, a folder with `images` and a trained `run`."""
    made = {}
    for name, count in SIZES.items():
        made[name] = root = tmp_path_factory.mktemp("commands")
        write_jpegs(root / "images", count, 28)
        leadnet(*COMMANDS["train"](root), cache=root / "cache")
    return made


COMMANDS = {
    "info": lambda root: ["info"],
    "train": lambda root: ["train", "--data", root / "images", "--out", root / "run", *TRAINING],
    "eval": lambda root: ["eval", root / "run"],
    "predict": lambda root: [
        *("predict", root / "run", "--support", root / "images"),
        *("--query", root / "images" / "class0"),
    ],
    "embed": lambda root: ["embed", root / "run", "--out", root / "rows.npz", "--overwrite"],
    "report": lambda root: ["report", root / "run"],
}


@pytest.mark.parametrize("command", COMMANDS)
def test_command(timed, note, folders, command):
    peaks = {}

    def running(name):
        root = folders[name]
        return lambda: peaks.update({name: leadnet(*COMMANDS[command](root), cache=root / "cache")})

    forms = {name: running(name) for name in SIZES}
    timed(forms, op="commands", mode="600 images of 28 px", shape=f"leadnet {command}", rounds=1)
    note(f"leadnet {command}: {' and '.join(f'{peaks[name]:.0f}' for name in SIZES)} MB resident")
