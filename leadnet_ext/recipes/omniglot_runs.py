"""The one-shot runs of Lake, Salakhutdinov and Tenenbaum (2015), as fixed episodes."""

from pathlib import Path

import numpy as np
import torch

from leadnet_ext.data import DataError, Episodes, EpisodeSampler, dataset_from_arrays
from leadnet_ext.data.stored_arrays import arrays_in

_KEYS = ("support_x", "query_x", "query_y")


class OfficialRuns(EpisodeSampler):
    """Episode i is run i: a drawing of each character of one alphabet, and a query of each.

    The npz file holds ``support_x`` and ``query_x`` ``[runs, N, H, W]``, and ``query_y``
    ``[runs, N]``, the place of each query's character in its run's support.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise DataError(f"the file of official runs, {path}, does not exist")
        stored = arrays_in(path)
        if missing := [key for key in _KEYS if key not in stored]:
            raise DataError(f"{path} must hold {', '.join(_KEYS)}, and has no {missing[0]}")
        support, query, answers = (stored[key].load() for key in _KEYS)
        if support.ndim != 4 or query.shape != support.shape or answers.shape != support.shape[:2]:
            raise DataError(
                f"{path}: expected two of [runs, N, H, W] and one of [runs, N], got "
                f"{list(support.shape)}, {list(query.shape)} and {list(answers.shape)}"
            )
        self.count, n_way = answers.shape
        if (np.sort(answers) != np.arange(n_way)).any():
            raise DataError(f"{path}: each row of query_y must hold each of 0..{n_way - 1} once")
        self._answers = torch.from_numpy(answers.astype(np.int64))
        self._characters = torch.arange(answers.size).view(answers.shape)
        characters = torch.cat([self._characters, self._characters.gather(1, self._answers)])
        images = np.concatenate([support, query]).reshape(-1, *support.shape[2:])
        self.dataset = dataset_from_arrays(images, characters.flatten())
        super().__init__(self.dataset.labels, n_way, 1, 1)

    def episodes(self, start: int, count: int) -> Episodes:
        characters = self._characters[start : start + count]
        return Episodes(
            support=characters,
            support_labels=characters % self.n_way,
            query=characters + self._characters.numel(),
            query_labels=self._answers[start : start + count],
            column=characters.new_zeros(len(characters)),
            classes=characters,
        )
