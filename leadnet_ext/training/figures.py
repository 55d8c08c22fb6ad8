"""Pictures of what a model has learned."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

_PALETTE = [colormaps["tab10"](index) for index in range(10)]


def attribute_spaces(
    spaces: Tensor, columns: Mapping[str, Sequence[str]], titles: Sequence[str] | None = None
) -> Figure:
    """A t-SNE of each space of ``[R, C, E]`` across, coloured by each label column down.

    ``columns`` gives each row's class name. The ten commonest classes are told apart.
    """
    n_rows, n_spaces, _ = spaces.shape
    figure = Figure(figsize=(3.4 * n_spaces + 1.4, 3.3 * len(columns)), layout="constrained")
    axes = figure.subplots(len(columns), n_spaces, squeeze=False)
    directions = F.normalize((spaces - spaces.mean(0)).detach().cpu().float(), dim=-1).numpy()
    tsne = TSNE(perplexity=min(30, (n_rows - 1) / 3), max_iter=400, init="random", random_state=0)
    for space in range(n_spaces):
        points = tsne.fit_transform(directions[:, space])
        axes[0, space].set_title(titles[space] if titles else f"space {space}", parse_math=False)
        for row, (column, names) in enumerate(columns.items()):
            _scatter(axes[row, space], points, names, legend=space == n_spaces - 1)
            axes[row, 0].set_ylabel(f"coloured by {column}", parse_math=False)
    return figure


def _scatter(axes: Axes, points: np.ndarray, names: Sequence[str], legend: bool) -> None:
    shown = sorted(name for name, _ in Counter(filter(None, names)).most_common(len(_PALETTE)))
    named_colours = all(len(n) > 2 and n.isalpha() and is_color_like(n) for n in shown)
    labels = np.array(names)
    x, y = points.T
    others = ~np.isin(labels, shown)
    axes.scatter(x[others], y[others], s=6, color="0.85")
    dots = [
        axes.scatter(
            x[labels == name],
            y[labels == name],
            s=14,
            color=colour,
            edgecolors="0.3",
            linewidths=0.2,
        )
        for name, colour in zip(shown, shown if named_colours else _PALETTE, strict=False)
    ]
    axes.set(xticks=[], yticks=[])
    if legend and shown:
        key = axes.legend(
            dots, shown, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, markerscale=2
        )
        for text in key.get_texts():
            text.set_parse_math(False)
