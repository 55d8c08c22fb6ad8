import errno
import os
import resource
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from leadnet_ext.training import Runtime, Schedule, Trainer
from leadnet_ext.training.checkpoint import Checkpoint
from leadnet_ext.training.optimizers import build_optimizer, learning_rate
from python_tests.training.toy import Crash, assert_same_weights, crash_at, image_trainer

EACH_STEP = Runtime(device="cpu", checkpoint_seconds=0)


class Quadratic(nn.Module):
    def __init__(self, spoil=lambda step, loss, x: loss):
        super().__init__()
        self.x, self.spoil = nn.Parameter(torch.zeros(1)), spoil

    def forward(self, step):
        return self.spoil(step, (self.x - 3).square().sum(), self.x)


@pytest.mark.parametrize(
    ("schedule", "precision"),
    [({}, "float32"), ({"optimizer": "sgd", "clip_norm": 1.0}, "bfloat16"), ({}, "float16")],
)
def test_resuming_after_crashes_gives_the_unbroken_run(tmp_path, schedule, precision):
    options = {"schedule": schedule, "runtime": {"precision": precision}}
    unbroken = image_trainer(checkpoint=tmp_path / "unbroken", **options)
    expected = unbroken.fit()
    for step in (1, 7):
        with pytest.raises(Crash):
            image_trainer(
                checkpoint=tmp_path / "c", progress=crash_at("Training", step), **options
            ).fit()
    steps = []
    resumed = image_trainer(
        checkpoint=tmp_path / "c", progress=lambda _, done, __: steps.append(done), **options
    )
    assert resumed.fit() == expected
    assert steps == list(range(7, 13))
    assert_same_weights(resumed.model, unbroken.model)
    last = [Checkpoint.load(tmp_path / name).weights for name in ("c", "unbroken")]
    torch.testing.assert_close(*last, rtol=0, atol=0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_that_it_lands_in(tmp_path, number):
    def spoil(step, loss, x):
        if step == 4:
            signal.raise_signal(number)
        return loss

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Trainer(Quadratic(spoil), Schedule(steps=20), checkpoint=tmp_path / "c").fit()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert Checkpoint.load(tmp_path / "c").history.step == 5


def test_a_full_disk_keeps_the_last_checkpoint_and_resumes_exactly(tmp_path):
    unbroken = image_trainer()
    unbroken.fit()
    path, limits = tmp_path / "c", resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(name, done, total):
        if done == 6:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))

    try:
        with pytest.raises(OSError) as raised:
            image_trainer(checkpoint=path, progress=fill).fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))
    assert os.listdir(tmp_path) == ["c"]
    assert Checkpoint.load(path).history.step == 5
    resumed = image_trainer(checkpoint=path)
    resumed.fit()
    assert_same_weights(resumed.model, unbroken.model)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda step, loss, x: loss + (torch.inf if step == 6 else 0), "loss is inf at step 7"),
        # The loss is finite, and its gradient is not.
        (lambda step, loss, x: (x * 0).sqrt().sum() if step == 6 else loss, "x is not finite"),
    ],
)
def test_divergence_stops_and_keeps_the_last_good_checkpoint(tmp_path, spoil, message):
    trainer = Trainer(Quadratic(spoil), Schedule(), runtime=EACH_STEP, checkpoint=tmp_path / "c")
    with pytest.raises(FloatingPointError, match=message):
        trainer.fit()
    kept = Checkpoint.load(tmp_path / "c")
    assert kept.history.step == 6 and kept.weights["x"].isfinite()


def test_the_model_ends_with_the_weights_that_validated_best():
    model = Quadratic()
    schedule = Schedule(steps=40, lr=0.05, lr_schedule="constant", validations=40)
    history = Trainer(model, schedule, validate=lambda: -abs(model.x.item() - 1)).fit()
    assert 15 < history.best_step < 30
    assert model.x.item() == pytest.approx(1, abs=0.03)
    assert not model.training


def test_a_checkpoint_of_other_settings_is_refused(tmp_path):
    Trainer(Quadratic(), Schedule(steps=2), checkpoint=tmp_path / "c").fit()
    with pytest.raises(ValueError, match="steps was 2 and is 3"):
        Trainer(Quadratic(), Schedule(steps=3), checkpoint=tmp_path / "c").fit()


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    options = {"checkpoint": tmp_path / "c", "log_dir": tmp_path / "logs"}
    with pytest.raises(Crash):
        Trainer(Quadratic(), Schedule(steps=40), progress=crash_at("Training", 25), **options).fit()
    history = Trainer(Quadratic(), Schedule(steps=40), **options).fit()
    logged = EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("train/loss")
    assert [event.step for event in logged] == [10, 20, 30, 40]
    assert [e.value for e in logged] == pytest.approx([v for _, v in history.curves["train/loss"]])


def test_the_seed_alone_decides_and_the_callers_generator_is_left_alone():
    def train(seed):
        model = Quadratic(lambda step, loss, x: (x - torch.randn(1)).square().sum())
        state = torch.get_rng_state()
        Trainer(model, Schedule(steps=5), seed=seed, runtime=Runtime(device="cpu")).fit()
        assert torch.equal(state, torch.get_rng_state())
        torch.rand(1)
        return model.x.item()

    assert train(1) == train(1) != train(2)


def test_learning_rates():
    cosine = Schedule(steps=100, lr=1.0)
    assert [learning_rate(cosine, step) for step in (0, 50)] == pytest.approx([1, 0.5])
    stepped = Schedule(lr=1.0, lr_schedule="step", decay_every=10, warmup_steps=3)
    assert [learning_rate(stepped, step) for step in (0, 3, 9, 10, 25)] == [0.25, 1, 1, 0.5, 0.25]


def test_the_head_has_its_own_rate_and_vectors_do_not_decay():
    model = nn.ModuleDict({"backbone": nn.Linear(2, 2), "head": nn.Linear(2, 2)})
    groups = build_optimizer(model, Schedule(head_lr_factor=10, weight_decay=0.1)).param_groups
    found = [(g["params"][0].ndim, g["lr_factor"], g["weight_decay"]) for g in groups]
    assert found == [(2, 1, 0.1), (1, 1, 0), (2, 10, 0.1), (1, 10, 0)]
