"""The ``demo`` procedure: the episodic one on coloured digits, with a picture and a timing."""

import io
import statistics
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from leadnet_ext import ops
from leadnet_ext.data import Episodes, dataset_from_arrays
from leadnet_ext.nn import Head
from leadnet_ext.training import (
    Config,
    Evaluation,
    Progress,
    Run,
    distributed,
    encode_rows,
    load_model,
)
from leadnet_ext.training.experiment import Experiment
from leadnet_ext.training.storage import write_arrays, write_bytes

_DATA_NAME = "coloured_digits.npz"
_TIMING_ROUNDS = 40


def run_demo(
    config: Config, run: Run, *, overwrite: bool = False, progress: Progress | None = None
) -> dict[str, Any]:
    from leadnet_ext.recipes.digits import coloured_digits  # scikit-learn is slow to import.

    # With the data beside it, the folder serves `leadnet eval` and `report` as any run's does.
    path = run.path.resolve() / _DATA_NAME
    if config.data.path is not None and Path(config.data.path).name != _DATA_NAME:
        raise ValueError("the demo makes its own data; for yours, use the recipe 'default'")
    config = config.model_copy(update={"data": config.data.model_copy(update={"path": str(path)})})
    arrays = coloured_digits()
    dataset = dataset_from_arrays(arrays["images"], {k: arrays[k] for k in ("digit", "colour")})
    experiment = Experiment(config, dataset, progress=progress)
    with run.writing(
        experiment.config, fingerprint=experiment.store.fingerprint, overwrite=overwrite
    ):
        distributed.on_rank_zero(lambda: write_arrays(path, arrays))
        results = experiment.train(run)
        return distributed.on_rank_zero(lambda: run.finish(_illustrate(experiment, run, results)))


def _illustrate(experiment: Experiment, run: Run, results: dict[str, Any]) -> dict[str, Any]:
    from leadnet_ext.training.figures import attribute_spaces

    model, labels = load_model(run.path, experiment.device).model, experiment.dataset.labels
    head, rows = cast(Head, model.head), experiment.splits["test"]
    features = encode_rows(model.backbone, experiment.inputs, torch.arange(len(labels)))
    attributes = Evaluation.model_validate(results["evaluation"]).leadnet.attributes
    titles = [
        f"Attribute space {space}, chosen by\n"
        + ", ".join(
            f"{s.chosen[space] / s.n_episodes:.0%} of {name} tasks"
            for name, s in attributes.items()
            if s.chosen
        )
        for space in range(head.n_attributes)
    ]
    names = {
        name: np.array(labels.names(a))[rows].tolist() for a, name in enumerate(labels.columns)
    }
    picture = io.BytesIO()
    attribute_spaces(head.spaces(features[rows]), names, titles).savefig(picture, dpi=110)
    write_bytes(run.picture_path, picture.getvalue())
    results["metrics"] |= _time_head(head, features, experiment.samplers["test"].batch(0))
    return results


def _time_head(head: Head, features: Tensor, episodes: Episodes) -> dict[str, float]:
    """The median forward and backward pass, with the fused ops and with their PyTorch twins."""
    episodes = episodes.to(features.device)
    support, query = (
        features[rows].requires_grad_() for rows in (episodes.support, episodes.query)
    )
    n_way = episodes.classes.shape[1]
    seconds: dict[str, list[float]] = {"head_ms": [], "head_pytorch_ms": []}
    head.train()
    for _ in range(_TIMING_ROUNDS):
        for name, times in seconds.items():
            with nullcontext() if name == "head_ms" else ops.use_reference():
                start = time.perf_counter()
                loss = head.loss(
                    support, episodes.support_labels, query, episodes.query_labels, n_way=n_way
                )
                loss.backward()
                loss.item()  # Waits for a GPU.
                times.append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(times) for name, times in seconds.items()}
