"""The simulator finds planted bugs, and the op calls really go through it."""

import subprocess

import pytest
import torch

from leadnet_ext import ops

ALWAYS = {
    "missing-barrier": ("wrong result", "data race"),
    "missing-wait": ("wrong result", "data race"),
    "uninitialised-shared": ("wrong result",),
    "block-order": ("wrong result",),
    "shared-overrun": ("past the end of shared memory", "use-after-poison"),
    "divergent-barrier": ("only some threads reached",),
    "absent-lane": ("never arrived",),
    "source-outside-mask": ("outside its warp mask",),
    "too-many-threads": ("1 to 1024 threads",),
    "empty-grid": ("grid is empty",),
    "tall-grid": ("grid is too large",),
    "no-opt-in": ("too much shared memory",),
    "opt-in-too-large": ("even with the opt-in",),
    "default-stream": ("not launched on the current stream",),
}
# These leave the result right, so only a sanitizer can see them.
SANITIZED = {
    "global-overrun": ("asan", "heap-buffer-overflow"),
    "misaligned-vector": ("asan", "misaligned address"),
    "harmless-looking-race": ("tsan", "data race"),
    "missing-syncwarp": ("tsan", "data race"),
}


def run(simulator, bug):
    return subprocess.run([simulator.planted, bug], capture_output=True, text=True)


@pytest.mark.parametrize("variation", ["none", "opt-in"])
def test_a_right_kernel_passes(simulator, variation):
    result = run(simulator, variation)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("bug", ALWAYS)
def test_a_planted_bug_is_found(simulator, bug):
    result = run(simulator, bug)
    assert result.returncode != 0
    assert any(message in result.stderr for message in ALWAYS[bug]), result.stderr


@pytest.mark.parametrize("bug", SANITIZED)
def test_a_silent_bug_is_found_by_its_sanitizer(simulator, bug):
    variant, message = SANITIZED[bug]
    if simulator.variant != variant:
        pytest.skip(f"needs {variant}")
    result = run(simulator, bug)
    assert result.returncode != 0
    assert message in result.stderr


def leaf(*shape):
    return torch.rand(shape, requires_grad=True)


def logits():
    return ops.attribute_logits(
        leaf(2, 9, 8),
        leaf(2, 3, 8),
        scale=leaf(4, 8),
        shift=leaf(4, 8),
        kappa_query=leaf(2, 9, 4),
        kappa_key=leaf(2, 3, 4),
        bias=leaf(4),
        tau=leaf(2, 9, 3),
        log_context=leaf(2, 1, 1, 4),
        temperature=leaf(),
        dropout_p=0.1,
    )


LABELS = torch.arange(9) % 3
LAUNCHES = {
    "attribute_logits": (logits, 2, 3),
    "attribute_similarity": (lambda: ops.attribute_similarity(leaf(9, 8), leaf(3, 8)), 1, 2),
    "prototypes": (lambda: ops.prototypes(leaf(9, 8), LABELS, n_way=3)[0], 1, 1),
    "triplet_loss": (lambda: ops.triplet_loss(leaf(9, 8), LABELS), 3, 3),
    "triplet_pool": (lambda: ops.triplet_pool(leaf(9, 8), LABELS, *leaf(3, 9, 4))[0], 3, 1),
    "pair_pool": (lambda: ops.pair_pool(leaf(9, 4), LABELS, leaf(9, 4), LABELS)[0], 1, 1),
    "pair_gate": (lambda: ops.pair_gate(leaf(9, 4), leaf(3, 4), leaf(4), leaf()), 1, 2),
    "weighted_average": (lambda: ops.weighted_average(leaf(300, 3, 2), leaf(3, 4)), 1, 3),
}


@pytest.mark.parametrize("op", LAUNCHES)
def test_launches_per_direction(simulator, op):
    call, forward, backward = LAUNCHES[op]
    simulator.resize(132)
    start = simulator.launches()
    out = call()
    assert simulator.launches() - start == forward
    out.sum().backward()
    assert simulator.launches() - start == forward + backward
