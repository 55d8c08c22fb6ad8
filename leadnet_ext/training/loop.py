"""The one training loop: any loss, resumable to the bit, on one process or several."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from leadnet_ext.training import distributed
from leadnet_ext.training.checkpoint import (
    Checkpoint,
    History,
    optimizer_tensors,
    restore_optimizer,
)
from leadnet_ext.training.interrupts import deferred_interrupts
from leadnet_ext.training.optimizers import build_optimizer, learning_rate
from leadnet_ext.training.seeding import derive_seed, seeded
from leadnet_ext.training.settings import Runtime, Schedule

Progress = Callable[[str, int, int], None]
"""Called with a description, the work completed and the total."""

logger = logging.getLogger(__name__)

# Losses stay on the device this many steps, so that the host can run ahead of a GPU.
_LOG_EVERY = 10


class Trainer:
    """Minimise ``objective(step)``, and keep the weights that validate best.

    Args:
        objective: a module that holds the model and returns this rank's loss for a step
            number. Torch's generators are seeded from ``seed``, the step and the rank before
            each call, so it may draw its batch, augment and drop out freely.
        validate: returns the current model's score; higher is better.
        checkpoint: a file to save to, and to resume from if it exists.
        log_dir: a folder for TensorBoard logs.
        identity: JSON-ready facts about the task. A checkpoint with other ones is refused.
    """

    def __init__(
        self,
        objective: nn.Module,
        schedule: Schedule,
        *,
        runtime: Runtime | None = None,
        seed: int = 0,
        validate: Callable[[], float] | None = None,
        checkpoint: str | Path | None = None,
        log_dir: str | Path | None = None,
        progress: Progress | None = None,
        name: str = "Training",
        identity: Mapping[str, Any] | None = None,
    ) -> None:
        self.runtime = runtime or Runtime()
        self.device = distributed.select_device(self.runtime.device)
        self.objective = objective.to(self.device)
        self.schedule, self.seed, self.validate = schedule, seed, validate
        self.checkpoint = None if checkpoint is None else Path(checkpoint)
        self.log_dir, self.progress, self.name = log_dir, progress, name
        self.history = History()
        self._settings = {"seed": seed, **schedule.model_dump(), **(identity or {})}
        self._optimizer = build_optimizer(objective, schedule)
        half = self.runtime.dtype(self.device) == torch.float16
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=half)
        self._best_weights: dict[str, torch.Tensor] = {}
        self._losses: list[torch.Tensor] = []
        self._writer: Any = None
        self._saved_at = time.monotonic()

    def fit(self) -> History:
        """Train to the last step. The model ends in eval mode, with the best weights.

        Raises:
            FloatingPointError: the loss or a weight is not finite. The checkpoint is left as
                it was.
            KeyboardInterrupt: after Ctrl-C or SIGTERM, once the checkpoint is saved.
        """
        self._resume()
        if self.history.step < self.schedule.steps:
            with ExitStack() as stack:
                if self.log_dir is not None and distributed.rank() == 0:
                    from torch.utils.tensorboard import SummaryWriter

                    writer = SummaryWriter(str(self.log_dir), purge_step=self.history.step + 1)
                    self._writer = stack.enter_context(writer)
                self._train()
        # Ranks differ in their batch-norm statistics, so they may not agree on the best step.
        self.history, weights = distributed.on_rank_zero(
            lambda: (self.history, self._best_weights or self._copy_weights())
        )
        self.objective.load_state_dict(weights)
        self.objective.eval().zero_grad()
        return self.history

    def _train(self) -> None:
        history, steps = self.history, self.schedule.steps
        objective = self.objective.train()
        if distributed.world_size() > 1:
            objective = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)
        validations = min(self.schedule.validations, steps)
        validation_steps = {steps * (i + 1) // validations for i in range(validations)}
        with deferred_interrupts() as interrupted:
            if history.step == 0 and not history.curves:
                self._validate()  # Training may never improve on pre-trained weights.
                self._save()  # A folder that cannot take a checkpoint fails now.
            while history.step < steps:
                self._step(objective)
                last = history.step == steps
                if history.step % _LOG_EVERY == 0 or last:
                    self._log_losses()
                if history.step in validation_steps:
                    self._validate()
                if self.progress:
                    self.progress(self.name, history.step, steps)
                stop = interrupted.is_set()
                due = time.monotonic() - self._saved_at >= self.runtime.checkpoint_seconds
                if last or stop or due:
                    self._save()
                if stop:
                    raise KeyboardInterrupt

    def _step(self, objective: nn.Module) -> None:
        step, optimizer = self.history.step, self._optimizer
        lr = learning_rate(self.schedule, step)
        for group in optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        optimizer.zero_grad()
        with seeded(derive_seed(self.seed, "step", step, distributed.rank()), self.device):
            loss = objective(step)
            self._scaler.scale(loss).backward()
        if self.schedule.clip_norm:
            self._scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.objective.parameters(), self.schedule.clip_norm)
        self._scaler.step(optimizer)
        self._scaler.update()
        self._losses.append(distributed.mean_over_ranks(loss))
        self.history.step += 1

    def _check_losses(self) -> None:
        if not self._losses:
            return
        losses, self._losses = torch.stack(self._losses).cpu(), []
        if not losses.isfinite().all():
            first = int(losses.isfinite().int().argmin())
            step = self.history.step - len(losses) + first + 1
            raise self._diverged(f"the loss is {losses[first]} at step {step}")
        self.history.unlogged_losses += losses.tolist()

    def _check_weights(self) -> None:
        self._check_losses()
        # -inf is a legitimate mask in a buffer; NaN never is.
        bad = [n for n, p in self.objective.named_parameters() if not p.isfinite().all()]
        bad += [n for n, b in self.objective.named_buffers() if b.isnan().any()]
        if bad:
            raise self._diverged(f"{bad[0]} is not finite after step {self.history.step}")

    def _diverged(self, symptom: str) -> FloatingPointError:
        kept = f" The last good checkpoint is kept in {self.checkpoint}." if self.checkpoint else ""
        return FloatingPointError(
            f"{self.name} stopped: {symptom}. Try a lower lr, clip_norm, or float32.{kept}"
        )

    def _log_losses(self) -> None:
        self._check_losses()
        losses, self.history.unlogged_losses = self.history.unlogged_losses, []
        self._log("train/loss", sum(losses) / len(losses))
        self._log("train/lr", learning_rate(self.schedule, self.history.step - 1))

    def _log(self, tag: str, value: float) -> None:
        self.history.curves.setdefault(tag, []).append((self.history.step, value))
        if self._writer is not None:
            self._writer.add_scalar(tag, value, self.history.step)

    def _validate(self) -> None:
        if self.validate is None:
            return
        self._check_weights()
        history = self.history
        self.objective.eval()
        with torch.no_grad(), seeded(derive_seed(self.seed, "validation"), self.device):
            score = self.validate()
        self.objective.train()
        self._log("val/score", score)
        if history.best_score is None or score >= history.best_score:
            history.best_step, history.best_score = history.step, score
            self._best_weights = self._copy_weights()
        logger.info(
            f"{self.name}, step {history.step} of {self.schedule.steps}: validation {score:.4g}"
            f" (best {history.best_score:.4g})"
        )

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        return {k: v.to("cpu", copy=True) for k, v in self.objective.state_dict().items()}

    def _save(self) -> None:
        self._check_weights()
        if self.checkpoint is not None and distributed.rank() == 0:
            if self._writer is not None:
                self._writer.flush()
            Checkpoint(
                self.objective.state_dict(),
                self._best_weights,
                optimizer_tensors(self.objective, self._optimizer),
                self._scaler.state_dict(),
                self.history,
                self._settings,
            ).save(self.checkpoint)
        self._saved_at = time.monotonic()

    def _resume(self) -> None:
        path = self.checkpoint
        saved = distributed.on_rank_zero(
            lambda: Checkpoint.load(path) if path is not None and path.exists() else None
        )
        if saved is None:
            return
        changed = [
            f"{key} was {value!r} and is {self._settings.get(key)!r}"
            for key, value in saved.settings.items()
            if self._settings.get(key) != value
        ]
        if changed:
            raise ValueError(f"cannot resume from {path}: {'; '.join(changed)}")
        try:
            self.objective.load_state_dict(saved.weights)
        except RuntimeError as error:
            raise ValueError(f"{path} is the checkpoint of another model: {error}") from None
        restore_optimizer(self.objective, self._optimizer, saved.optimizer)
        if saved.scaler:
            self._scaler.load_state_dict(saved.scaler)
        self.history, self._best_weights = saved.history, saved.best_weights
        logger.info(f"{self.name}: resumed at step {self.history.step} of {self.schedule.steps}")
