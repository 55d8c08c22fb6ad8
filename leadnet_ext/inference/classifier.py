"""Labelling new rows from a few labelled ones."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO, cast

import numpy as np
import torch

from leadnet_ext.data import DataError, Dataset, open_dataset, open_inputs
from leadnet_ext.data.files import entries
from leadnet_ext.data.layouts import open_class_folders
from leadnet_ext.data.layouts.columns import find_column
from leadnet_ext.inference.encoding import (
    DataLike,
    ModelLike,
    as_model,
    feature_blocks,
    log_notes,
)
from leadnet_ext.nn import Head
from leadnet_ext.training import Inputs, Progress, wants_view
from leadnet_ext.training.seeding import seeded

# What a spreadsheet would run: not a lone sign, nor a signed number.
_FORMULA = re.compile(r"(?![-+][0-9.]+\Z)[-+=@\t\r].", re.DOTALL)


class Prediction(NamedTuple):
    path: str  # or the row's id or number in an array file
    label: str
    score: float  # the label's probability among the support's classes
    attribute: int  # the attribute space with the most weight for this label


@dataclass(frozen=True)
class Predictions:
    """One `Prediction` per query, in the order of the queries."""

    rows: list[Prediction]

    def __iter__(self) -> Iterator[Prediction]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def write_csv(self, stream: TextIO) -> None:
        """A path or label that a spreadsheet would run gets `./` or `'` in front."""
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(Prediction._fields)
        for path, label, score, attribute in self.rows:
            path = f"./{path}" if _FORMULA.match(path) else path
            label = f"'{label}" if _FORMULA.match(label) else label
            writer.writerow([path, label, f"{score:.6f}", attribute])


def _open_support(support: DataLike, label_column: str | None) -> Dataset:
    if isinstance(support, Dataset):
        return support
    path, columns = Path(support).expanduser(), None if label_column is None else [label_column]
    if path.is_dir() and len(entries(path)[0]) > 1:
        return log_notes(open_class_folders(path, columns, support=True))
    return log_notes(open_dataset(path, label_columns=columns))


def _open_query(query: DataLike) -> Dataset:
    return query if isinstance(query, Dataset) else log_notes(open_inputs(query))


class Classifier:
    """A model fitted to a support set once, for any number of queries.

    `model` is a run folder, a model file, `"timm:NAME"` or a loaded model. `support` is a folder
    of class folders, or any data set, whose `label_column` is needed if it has several.
    """

    def __init__(
        self,
        model: ModelLike,
        support: DataLike,
        *,
        label_column: str | None = None,
        device: str | torch.device = "auto",
        progress: Progress | None = None,
    ) -> None:
        data = _open_support(support, label_column)
        columns = data.labels.columns
        if label_column is None and len(columns) != 1:
            raise DataError(f"the support has the label columns {', '.join(columns)}: choose one")
        column = columns.index(find_column(label_column or columns[0], columns, "the support"))
        codes = data.labels.codes[:, column]
        rows = np.flatnonzero(codes.numpy() >= 0)
        present, labels, shots = codes[rows].unique(return_inverse=True, return_counts=True)
        self.classes = [data.labels.classes[column][code] for code in present.tolist()]
        if len(self.classes) < 2:
            raise DataError(f"the support needs two or more classes, and has only {self.classes}")

        self.trained = trained = as_model(model, device)
        head = cast(Head, trained.model.head)
        features = torch.cat(list(feature_blocks(trained, data, rows, progress=progress)))
        view, inputs = None, Inputs(features, trained.preprocessing, trained.augmentation)
        if wants_view(head, inputs, int(shots.min()), trained.view):
            with seeded(0):
                view = torch.cat(list(feature_blocks(trained, data, rows, augment=True)))
        self.support_set = head.fit(
            features, labels.to(features.device), support_view=view, class_names=self.classes
        )

    def predict(self, query: DataLike, *, progress: Progress | None = None) -> Predictions:
        """Label an image, every image below a folder, or the rows of a CSV or array file."""
        data = _open_query(query)
        attributes = self.support_set.v.argmax(-1).tolist()
        scores: list[float] = []
        columns: list[int] = []
        for features in feature_blocks(self.trained, data, progress=progress):
            best = self.support_set(features).softmax(-1).max(-1)
            if best.values.isnan().any():
                raise DataError("the model's scores are not finite")
            scores += best.values.tolist()
            columns += best.indices.tolist()
        return Predictions(
            [
                Prediction(path, self.classes[column], score, attributes[column])
                for path, column, score in zip(data.ids, columns, scores, strict=True)
            ]
        )


def predict(
    model: ModelLike,
    support: DataLike,
    query: DataLike,
    *,
    label_column: str | None = None,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
) -> Predictions:
    """`Classifier(model, support).predict(query)`."""
    data = _open_query(query)  # a wrong path fails before any encoding
    fitted = Classifier(model, support, label_column=label_column, device=device, progress=progress)
    return fitted.predict(data, progress=progress)
