"""One self-contained HTML page about a run."""

import logging
import os
from collections import Counter
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import torch

from leadnet_ext.data import Dataset
from leadnet_ext.inference.report_figures import curves_picture, data_url, space_pictures
from leadnet_ext.training import AttributeScores, Evaluation, Progress, Run, load_model, select_rows
from leadnet_ext.training.storage import write_bytes

logger = logging.getLogger(__name__)

_MARK = '<meta name="generator" content="leadnet report">'
_MATRIX_CLASSES = 20
_LISTED_MISTAKES = 8


def _confusions(scores: AttributeScores) -> dict[str, Any]:
    """Shares of each true class's queries, for the classes that are most often confused."""
    queries: Counter[str] = Counter()
    involved: Counter[str] = Counter()
    for true, predicted, count in scores.confusions:
        queries[true] += count
        if true != predicted:
            involved.update({true: count, predicted: count})
    share = {(t, p): 100 * count / queries[t] for t, p, count in scores.confusions}
    kept = set(sorted(scores.classes, key=lambda name: -involved[name])[:_MATRIX_CLASSES])
    names = [name for name in scores.classes if name in kept]
    mistakes = sorted(
        ((*pair, s) for pair, s in share.items() if pair[0] != pair[1]), key=lambda m: -m[2]
    )
    return {
        "names": names,
        "rows": [(true, [share.get((true, p), 0.0) for p in names]) for true in names],
        "mistakes": mistakes[:_LISTED_MISTAKES],
        "worst": mistakes[0][2] if mistakes else 1.0,
    }


def _space_shares(evaluation: Evaluation, n_spaces: int, limit: int) -> dict[int, float]:
    """The `limit` spaces that episodes chose most, in order, with their share of episodes."""
    chosen = [scores.chosen for scores in evaluation.leadnet.attributes.values() if scores.chosen]
    totals = [sum(counts[space] for counts in chosen) for space in range(n_spaces)]
    most = sorted(range(n_spaces), key=lambda space: -totals[space])[:limit]
    return {space: totals[space] / max(sum(totals), 1) for space in sorted(most)}


def _results(
    run: Run,
    evaluation: Evaluation,
    data: str | Path | Dataset | None,
    max_spaces: int,
    device: str | torch.device,
    progress: Progress | None,
) -> dict[str, Any]:
    trained, attributes = load_model(run.path, device), evaluation.leadnet.attributes
    n_spaces = len(next(iter(attributes.values())).chosen) or 1
    shares = _space_shares(evaluation, n_spaces, max_spaces)
    titles = {
        c: f"space {c}" + f" ({s:.0%} of episodes)" * (n_spaces > 1) for c, s in shares.items()
    }
    pictures, problem = [], None
    try:
        held = select_rows(run, data, trained=trained, progress=progress)
        pictures = space_pictures(trained, held, list(attributes), titles, progress)
    except (ValueError, OSError) as error:
        if data is not None:
            raise
        if run.picture_path.exists():  # a run on data in memory draws its own
            pictures = [data_url(run.picture_path.read_bytes(), "png")]
        else:
            problem = str(error)
            logger.warning(f"The report has no t-SNE; --data names the data to draw. {error}")
    return {
        "n_spaces": n_spaces,
        "spaces": list(shares),
        "pictures": pictures,
        "problem": problem,
        "other_data": data is not None,
        "confusions": {column: _confusions(scores) for column, scores in attributes.items()},
    }


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK.encode() in file.read(500)


def write_report(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    data: str | Path | Dataset | None = None,
    max_spaces: int = 16,
    device: str | torch.device = "auto",
    progress: Progress | None = None,
) -> Path:
    """Write the page to `out` (default: `report.html` in the run), and return its path.

    Accuracy, choices and confusions are those of the run's test; an unfinished run has only
    curves. The t-SNE is of its test rows, or of `data`, in the `max_spaces` most chosen spaces.
    An earlier report is replaced, and no other file is.
    """
    if max_spaces < 1:
        raise ValueError(f"max_spaces must be 1 or more, got {max_spaces}")
    folder = Run(Path(run))
    folder.record()
    path = folder.path if out is None else Path(out)
    path = path / "report.html" if path.is_dir() else path
    if path.exists() and path.stat().st_size and not _is_report(path):
        raise FileExistsError(f"{path} exists and is not a report: choose another name")
    evaluation = folder.evaluation()
    results = evaluation and _results(folder, evaluation, data, max_spaces, device, progress)
    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(
        source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    page = template.render(
        mark=_MARK,
        name=folder.path.resolve().name,
        config=folder.config_path.read_text(encoding="utf-8"),
        curves=curves_picture(folder.curves()),
        evaluation=evaluation,
        **(results or {}),
    )
    write_bytes(path, page.encode(errors="replace"))
    return path
