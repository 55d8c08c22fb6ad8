"""A data set's features and attribute spaces, and the npz file that holds them."""

import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from leadnet_ext.data import DataError, Dataset, open_dataset, open_inputs
from leadnet_ext.data.errors import NoLabelsError, check_version
from leadnet_ext.data.layouts.array_files import EMBEDDINGS_VERSION
from leadnet_ext.data.stored_arrays import arrays_in
from leadnet_ext.inference.encoding import (
    DataLike,
    ModelLike,
    as_model,
    feature_blocks,
    log_notes,
)
from leadnet_ext.nn import Head
from leadnet_ext.nn.files import atomic_file
from leadnet_ext.training import Progress, Run, TrainedModel
from leadnet_ext.training.inputs import device_of
from leadnet_ext.training.run_data import open_section

_RESERVED = ("format_version", "features", "spaces", "path", "split", "classes")
_BLOCK_ROWS = 256


@dataclass(frozen=True, eq=False)
class Embeddings:
    """`features` `[R, D]` on the CPU, for the rows of `data`."""

    data: Dataset
    features: Tensor
    head: Head

    def _space_blocks(self) -> Iterator[Tensor]:
        for block in self.features.split(_BLOCK_ROWS):
            with torch.no_grad():
                spaces = self.head.spaces(block.to(device_of(self.head)))
            yield spaces.float().cpu()

    def spaces(self) -> Tensor:
        """Each row in each attribute space, `[R, C, E]`."""
        return torch.cat(list(self._space_blocks()))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write an npz file, which is also a data set of features. `spaces` is streamed into it."""
        check_target(Path(path), overwrite)
        arrays = {
            "format_version": np.array(EMBEDDINGS_VERSION),
            "features": self.features.numpy(),
            "path": np.array(self.data.ids),
        }
        labels = self.data.labels
        for column, name in enumerate(labels.columns):
            while name.lower() in _RESERVED or name in arrays:
                name = f"label_{name}"
            arrays[name] = np.array(labels.names(column))
        if self.data.splits:
            arrays["split"] = np.full(len(self.data), "", "U5")
            for name, rows in self.data.splits.items():
                arrays["split"][rows.numpy()] = name
        with atomic_file(Path(path)) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
            with archive.open("spaces.npy", "w", force_zip64=True) as member:
                for index, block in enumerate(self._space_blocks()):
                    if index == 0:
                        shape = (len(self.data), *block.shape[1:])
                        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                        np.lib.format.write_array_header_1_0(member, header)
                    member.write(block.numpy().tobytes())


def check_target(path: Path, overwrite: bool) -> None:
    """Raise unless embeddings may be saved at `path`."""
    if path.suffix.lower() != ".npz" or path.is_dir():
        raise ValueError(f"embeddings are saved as a file ending in .npz, got {path}")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists: choose another name, or replace it with --overwrite")


def load_embeddings(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The arrays that `Embeddings.save` wrote, by name."""
    arrays = arrays_in(Path(path))
    if "format_version" not in arrays:
        raise DataError(f"{path} was not written by `leadnet embed`: it has no format_version")
    check_version(int(arrays.pop("format_version").load()), EMBEDDINGS_VERSION, path)
    return {name: array.load() for name, array in arrays.items()}


def _open(data: DataLike | None, model: ModelLike) -> Dataset:
    """With its labels, if it has any."""
    if isinstance(data, Dataset):
        return data
    if data is None:
        run = None if isinstance(model, TrainedModel) else Run(Path(model))
        if run is None or not run.path.is_dir() or run.config().data.path is None:
            raise ValueError("no data to embed: pass --data PATH")
        return open_section(run.data())
    try:
        return log_notes(open_dataset(data))
    except NoLabelsError:
        return log_notes(open_inputs(data))


def embed(
    model: ModelLike,
    data: DataLike | None = None,
    *,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
) -> Embeddings:
    """Encode any data set, unlabelled images, or a run's own data. See `Classifier` for `model`."""
    dataset = _open(data, model)
    trained, start = as_model(model, device), 0
    head = cast(Head, trained.model.head)
    features = torch.empty(len(dataset), head.dim, dtype=torch.float32)
    for block in feature_blocks(trained, dataset, progress=progress):
        features[start : start + len(block)] = block
        start += len(block)
    return Embeddings(dataset, features, head)
