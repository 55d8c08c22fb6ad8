import csv
import io
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from typer.testing import CliRunner

from leadnet_ext.cli.app import app
from leadnet_ext.data import DataError, cache_rows, open_dataset
from leadnet_ext.inference import Classifier, Predictions, predict
from leadnet_ext.training import load_model

from .conftest import paint


def test_scores_are_the_models_own(run, support, images):
    trained = load_model(run)
    known, unknown = open_dataset(support), open_dataset(images)
    prep = trained.preprocessing
    x_support, x_query = (prep(cache_rows(data, prep)[:]) for data in (known, unknown))
    with torch.no_grad():
        details = trained.model.details(x_support, known.labels.codes[:, 0], x_query)
    best = details.scores.softmax(-1).max(-1)
    paths, labels, scores, attributes = zip(*predict(run, support, images), strict=True)
    assert list(paths) == unknown.ids and list(labels) == unknown.labels.names()
    torch.testing.assert_close(torch.tensor(scores), best.values)
    assert list(attributes) == details.v[best.indices].argmax(-1).tolist()


def test_one_shot_is_repeatable_and_leaves_nothing_behind(run, images, tmp_path, cache_dir):
    support, cached = paint(tmp_path / "one", 1, seed=2), set(cache_dir.iterdir())
    state = torch.get_rng_state()
    first = Classifier(run / "model.safetensors", support).predict(images)
    assert first == predict(run, support, images) and len(first) == 60
    assert torch.equal(state, torch.get_rng_state()) and set(cache_dir.iterdir()) == cached


def test_the_command_prints_only_csv(run, support, images):
    query = images / "007" / "3.png"
    result = CliRunner().invoke(app, f"predict {run} --support {support} --query {query}")
    (row,) = csv.DictReader(io.StringIO(result.stdout))
    assert list(row) == ["path", "label", "score", "attribute"]
    assert (row["path"], row["label"]) == (str(query), "007") and 1 / 3 < float(row["score"]) <= 1


@pytest.mark.parametrize("model", ["", "run --backbone timm:resnet18", "--backbone conv4"])
def test_the_command_needs_one_model(model):
    result = CliRunner().invoke(app, f"predict {model} --support a --query b")
    assert result.exit_code == 2 and "timm:NAME" in result.stderr


def test_a_backbone_alone_gives_cosine_prototypes_of_timms_own_features(
    support, tmp_path, monkeypatch
):
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=0).eval()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    paths = open_dataset(support).ids
    found = predict("timm:test_resnet", support, support)
    with torch.no_grad():
        features = network(torch.stack([transform(Image.open(path)) for path in paths]))
    cosines = torch.cosine_similarity(features[:, None], features.view(3, 3, -1).mean(1), dim=-1)
    expected = (cosines / 0.1).softmax(-1).amax(-1)
    torch.testing.assert_close(torch.tensor([row.score for row in found]), expected)


def test_a_table_as_support_needs_its_column_named(run, support):
    paths = [Path(path).relative_to(support) for path in open_dataset(support).ids]
    rows = [
        f"{path},{'red' if path.parent.name == '007' else 'other'},{path.stem}" for path in paths
    ]
    table = support / "labels.csv"
    table.write_text("\n".join(["file,colour,number", *rows]), encoding="utf-8")
    with pytest.raises(DataError, match="colour, number: choose one"):
        Classifier(run, table)
    assert Classifier(run, table, label_column="colour").classes == ["other", "red"]


def test_bad_input_is_named(run, support, images):
    with pytest.raises(DataError, match="no data set"):
        Classifier(run, support / "007")
    (support / "007" / "broken.jpg").touch()
    with pytest.raises(DataError, match=r"broken\.jpg: the file is empty"):
        predict(run, images, support)


def test_text_is_never_a_formula():
    labels = ["=1+1", "@cmd", "-2+3", "-1", "+", "007", 'a,"b"']
    stream = io.StringIO()
    Predictions([("=x.png", label, 0.5, 0) for label in labels]).write_csv(stream)
    rows = list(csv.DictReader(io.StringIO(stream.getvalue())))
    assert [row["label"] for row in rows] == ["'=1+1", "'@cmd", "'-2+3", *labels[3:]]
    assert rows[0]["path"] == "./=x.png"
