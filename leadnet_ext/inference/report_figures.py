"""The report's pictures, as data URLs."""

import base64
import io
import math
import warnings
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from leadnet_ext.training import Progress, Selection, TrainedModel, encode_rows
from leadnet_ext.training.figures import attribute_spaces
from leadnet_ext.training.inputs import device_of

_POINTS = 600
_CLASSES = 10
_SPACES_PER_FIGURE = 6
_STAGES = {"pretrain": "Pre-training", "leadnet": "LeadNet", "protonet": "ProtoNet"}
_PANELS = {"train/loss": "Training loss", "val/score": "Validation accuracy (%)"}


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _svg(figure: Figure) -> str:
    """Text is left to the browser, which has fonts for every script; dots become one bitmap."""
    for axes in figure.axes:
        for dots in axes.collections:
            dots.set_rasterized(True)
    stream = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|.* does not support .* natively")
        figure.savefig(stream, format="svg", dpi=110, metadata={"Date": None})
    return data_url(stream.getvalue(), "svg+xml")


def curves_picture(curves: Mapping[str, Sequence[tuple[int, float]]]) -> str | None:
    """Loss and validation accuracy. Pre-training, whose steps are others, gets its own row."""
    stages = list(dict.fromkeys(tag.partition("/")[0] for tag, curve in curves.items() if curve))
    groups = [[s for s in stages if s == "pretrain"], [s for s in stages if s != "pretrain"]]
    groups = [group for group in groups if group]
    if not groups:
        return None
    figure = Figure(figsize=(11, 3.3 * len(groups)), layout="constrained")
    for row, group in zip(figure.subplots(len(groups), 2, squeeze=False), groups, strict=True):
        for axes, (tag, title) in zip(row, _PANELS.items(), strict=True):
            for stage in group:
                if curve := curves.get(f"{stage}/{tag}"):
                    marker = "o" if len(curve) < 40 else ""
                    label = _STAGES.get(stage, stage)
                    axes.plot(*zip(*curve, strict=True), marker=marker, markersize=3, label=label)
            axes.set(title=title, xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            axes.spines[["top", "right"]].set_visible(False)
            if axes.lines:
                axes.legend(frameon=False)
    return _svg(figure)


def _sample(held: Selection) -> torch.Tensor:
    """Some of the rows. With one label column, of only as many classes as there are colours."""
    rows, codes = held.rows, held.dataset.labels.codes[held.rows]
    if codes.shape[1] == 1:
        classes, counts = codes.unique(return_counts=True)
        largest = classes[counts.argsort(descending=True, stable=True)[:_CLASSES]]
        rows = rows[torch.isin(codes[:, 0], largest)]
    return rows[np.random.default_rng(0).permutation(len(rows))[:_POINTS]]


def space_pictures(
    trained: TrainedModel,
    held: Selection,
    columns: Sequence[str],
    titles: Mapping[int, str],
    progress: Progress | None,
) -> list[str]:
    """A t-SNE of each space in `titles`, coloured by each of `columns` that the data has."""
    model, labels, rows = trained.model, held.dataset.labels, _sample(held)
    if len(rows) < 4:
        raise ValueError(f"t-SNE needs 4 rows or more, and there are {len(rows)}")
    features = encode_rows(model.backbone, held.inputs, rows, device=device_of(model))
    with torch.no_grad():
        spaces = model.head.spaces(features)  # type: ignore[operator]
    names = {}
    for column in [name for name in columns if name in labels.columns] or labels.columns:
        every = labels.names(labels.columns.index(column))
        names[_printable(column)] = [_printable(every[row]) for row in rows.tolist()]
    pictures, shown = [], list(titles)
    step = math.ceil(len(shown) / math.ceil(len(shown) / _SPACES_PER_FIGURE))
    for start in range(0, len(shown), step):
        if progress:
            progress("t-SNE", start, len(shown))
        part = shown[start : start + step]
        pictures.append(_svg(attribute_spaces(spaces[:, part], names, [titles[c] for c in part])))
    if progress:
        progress("t-SNE", len(shown), len(shown))
    return pictures


def _printable(text: str) -> str:
    """SVG is XML, which has no place for control characters."""
    return "".join(letter if letter >= " " else " " for letter in text)
