"""Real processes: killed with SIGKILL, and as two gloo ranks that use the loopback only."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from leadnet_ext.training import Run
from leadnet_ext.training.checkpoint import Checkpoint
from python_tests.training import toy

pytestmark = pytest.mark.slow

# Nothing here is random but the episodes, so one rank and two agree to rounding. Three episodes
# a step divide unevenly.
SETTINGS = {
    "model.backbone": "mlp",
    "model.backbone_options.widths": [12],
    "model.head_options.input_dropout": 0.0,
    "pretrain.steps": 4,
    "pretrain.batch_size": 31,
    "pretrain.optimizer": "sgd",
    "train.optimizer": "sgd",
    "train.lr": 0.02,
    "train.episodes_per_step": 3,
    "runtime.precision": "float32",
    "runtime.checkpoint_seconds": 0,
}

KILLED_AT_STEP_7 = """
import os, signal, sys
from python_tests.training import toy
from python_tests.training.test_processes import SETTINGS

def progress(name, done, total):
    if (name, done) == ("LeadNet", 7):
        os.kill(os.getpid(), signal.SIGKILL)

toy.train(*sys.argv[1:], SETTINGS, progress=progress)
"""


def launch(arguments, ranks):
    """Start ranks as torchrun does, around a store that listens on 127.0.0.1 alone."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False
    )
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "WORLD_SIZE": str(ranks),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    try:
        return [(p.communicate(timeout=600)[0], p.returncode) for p in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    toy.train(toy.save_features(folder / "data.npz"), folder / "run", SETTINGS)
    return Run(folder / "run")


def last_checkpoint(run):
    return Checkpoint.load(run.stage("leadnet")["checkpoint"])


@pytest.mark.parametrize(("ranks", "tolerance"), [(1, 0), (2, 1e-5)])
def test_killed_on_any_ranks_and_resumed_on_one(unbroken, tmp_path, ranks, tolerance):
    data, run = unbroken.config().data.path, Run(tmp_path)
    outcomes = launch(["-c", KILLED_AT_STEP_7, data, run.path], ranks)
    assert -signal.SIGKILL in [status for _, status in outcomes]
    assert last_checkpoint(run).history.step == 6 and run.record()["ranks"] == ranks
    toy.train(data, run.path, SETTINGS)
    weights = [last_checkpoint(each).weights for each in (run, unbroken)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


def test_the_command_finishes_on_two_ranks_and_reports_once(unbroken, tmp_path):
    command = toy.arguments(unbroken.config().data.path, tmp_path, SETTINGS)
    (first, status), second = launch(["-m", "leadnet_ext.cli", *command], 2)
    assert status == 0 and "LeadNet less ProtoNet" in first and second == ("", 0)
    losses = [dict(run.curves()["protonet/train/loss"]) for run in (Run(tmp_path), unbroken)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
