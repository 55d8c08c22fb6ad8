from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from leadnet_ext.cli.app import app
from leadnet_ext.data import DataError, cache_rows, dataset_from_arrays, open_dataset
from leadnet_ext.inference import embed, embeddings, load_embeddings
from leadnet_ext.training import load_model


def test_the_file_holds_the_models_features_and_spaces(run, images, tmp_path, monkeypatch):
    monkeypatch.setattr(embeddings, "_BLOCK_ROWS", 7)
    out, trained, data = tmp_path / "new" / "e.npz", load_model(run), open_dataset(images)
    assert CliRunner().invoke(app, f"embed {run} --out {out}").exit_code == 0
    with torch.no_grad():
        prep = trained.preprocessing
        features = trained.model.encode(prep(cache_rows(data, prep)[:]))
        spaces = trained.model.head.spaces(features)
    with np.load(out) as saved:
        torch.testing.assert_close(torch.from_numpy(saved["features"]), features)
        torch.testing.assert_close(torch.from_numpy(saved["spaces"]), spaces)
    again = open_dataset(out)
    assert (again.kind, again.ids, again.labels.names()) == (
        "features",
        data.ids,
        data.labels.names(),
    )


def test_unlabelled_images(run, images):
    found = embed(run, images / "007")
    assert found.spaces().shape[:2] == (20, 2) and found.data.labels.columns == ()


def test_splits_and_awkward_column_names_survive(run, tmp_path):
    x, y = np.zeros((5, 8, 8, 3), np.uint8), list("ababa")
    data = dataset_from_arrays(x, {"features": y}, splits={"train": [0, 1], "test": [2, 3]})
    embed(run, data).save(tmp_path / "e.npz")
    again = open_dataset(tmp_path / "e.npz")
    assert again.labels.names() == y and again.splits["test"].tolist() == [2, 3]


def test_no_file_is_replaced_unasked(run, images, tmp_path):
    found, out = embed(run, images / "007" / "1.png"), tmp_path / "mine.npz"
    out.write_text("mine")
    with pytest.raises(FileExistsError):
        found.save(out)
    assert out.read_text() == "mine"
    found.save(out, overwrite=True)
    assert len(load_embeddings(out)["features"]) == 1


def test_format_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    path = Path(__file__).parent / "embeddings_v1.npz"
    arrays = load_embeddings(path)
    assert arrays["features"].tolist() == [[1, 2], [3, 4]] and arrays["spaces"].shape == (2, 1, 2)
    assert open_dataset(path).labels.names() == ["cat", "dog"]
    np.savez(tmp_path / "e.npz", format_version=2, **arrays)
    for read in (load_embeddings, open_dataset):
        with pytest.raises(DataError, match="format version 2"):
            read(tmp_path / "e.npz")
