"""A support set frozen into a classifier."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from leadnet_ext.nn import files
from leadnet_ext.nn.options import HeadOptions
from leadnet_ext.nn.scorer import Scorer, Task
from leadnet_ext.reference import checks

FORMAT_VERSION = 1
_KIND = "leadnet_ext support set"
_BLOCK = 1 << 24  # similarities scored at a time


@dataclass(frozen=True, eq=False)
class SupportSet:
    """What `Head.fit` returns: immutable, and independent of the head and rows it came from.

    It holds prototypes, their context and the weights that a query needs, but no support row.
    """

    _scorer: Scorer = field(repr=False)
    _task: Task = field(repr=False)
    class_names: tuple[str, ...] | None

    @classmethod
    def freeze(
        cls,
        options: HeadOptions,
        weights: Mapping[str, Tensor],
        task: Task,
        class_names: Sequence[str] | None,
        device: torch.device | str | None = None,
    ) -> Self:
        """Copy `task`, and those of a head's `weights` that score queries."""
        n_way = len(task.classes)
        if class_names is not None:
            if isinstance(class_names, str) or not all(isinstance(n, str) for n in class_names):
                raise TypeError(f"class_names must be a sequence of str, got {class_names!r}")
            if len(class_names) != n_way:
                raise ValueError(f"class_names must name {n_way} classes, got {len(class_names)}")
            class_names = tuple(map(str, class_names))

        def copy(value: Any) -> Any:
            return None if value is None else value.detach().to(device, copy=True)

        with torch.inference_mode(False):  # so that gradients can reach a later query
            with torch.device("meta"):
                scorer = Scorer(options)
            state = {name: copy(weights[name]) for name in scorer.state_dict()}
            scorer.load_state_dict(state, assign=True)
            return cls(scorer.requires_grad_(False).eval(), Task(*map(copy, task)), class_names)

    @property
    def classes(self) -> Tensor:
        """The label of each column of the scores, `[N]`."""
        return self._task.classes.clone()

    @property
    def v(self) -> Tensor:
        """The weight of each attribute for each class, `[N, C]`."""
        return self._scorer.v(self._task).contiguous()

    def __call__(self, query: Tensor) -> Tensor:
        """One row `[D]` or several `[..., D]` -> the head's scores `[..., N]`."""
        scorer, task = self._scorer, self._task
        shape = checks.tensor("query", query, task.keys)
        if shape[-1:] != (scorer.dim,):
            raise checks.bad_shape("query", f"[..., {scorer.dim}]", shape)
        n_way, scores = len(task.classes), []
        step = max(1, _BLOCK // (n_way * scorer.n_attributes))
        for rows in query.reshape(-1, scorer.dim).split(step):
            kappa_logits = None if scorer.kappa is None else scorer.kappa(rows)
            fused = scorer.fuse(task, scorer.maps(rows), kappa_logits)
            scores.append(scorer.scores(task, fused))
        return torch.cat(scores).view(*shape[:-1], n_way)

    def predict(self, query: Tensor) -> Tensor:
        """`[..., D]` -> the best label of each row, `[...]`. A row that scores NaN is an error."""
        best, columns = self(query).max(-1)
        if best.isnan().any():
            rows = best.isnan().flatten().nonzero()[:10, 0].tolist()
            raise ValueError(f"query must be finite, got NaN scores for rows {rows}")
        return self._task.classes.take(columns)

    def to(self, device: torch.device | str) -> Self:
        """A copy on `device`."""
        scorer = self._scorer
        return self.freeze(
            scorer.options, scorer.state_dict(), self._task, self.class_names, device
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        content = {
            "kind": _KIND,
            "format_version": FORMAT_VERSION,
            "options": asdict(self._scorer.options),
            "weights": dict(self._scorer.state_dict()),
            "task": self._task._asdict(),
            "class_names": self.class_names,
        }
        with files.atomic_file(path) as file:
            torch.save(content, file)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a saved support set onto the CPU. No code in the file can run."""
        content = files.read(path)
        if not isinstance(content, dict) or content.get("kind") != _KIND:
            raise ValueError(f"{path} is not a saved support set")
        version = content.get("format_version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"{path} has format version {version}, and this leadnet_ext reads up to "
                f"{FORMAT_VERSION}: upgrade leadnet_ext"
            )
        try:
            options, task = HeadOptions(**content["options"]), Task(**content["task"])
            return cls.freeze(options, content["weights"], task, content["class_names"])
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error
