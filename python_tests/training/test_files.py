import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from leadnet_ext.models import LeadNet
from leadnet_ext.nn import LeadNetHead
from leadnet_ext.training import Run, TrainedModel, evaluate_run, load_model, storage
from python_tests.training import toy

# A run on `data.npz` beside it, in format version 1. Never regenerate it.
VERSION_1 = Path(__file__).parent / "version_1"


def test_a_version_1_run_opens_and_gives_its_results():
    run = Run(VERSION_1 / "run")
    assert run.config().train.steps == 12 and len(run.curves()["leadnet/val/score"]) == 3
    again = evaluate_run(run.path, VERSION_1 / "data.npz", n_episodes=40, device="cpu")
    for name, value in again.metrics().items():
        assert value == pytest.approx(run.results()["metrics"][name], abs=0.2)
    assert again.leadnet.attributes.keys() == run.evaluation().leadnet.attributes.keys()


def test_a_version_1_checkpoint_resumes_on_its_own_splits(tmp_path, monkeypatch):
    """ProtoNet's stage was stopped at step 6 of 12."""
    monkeypatch.delattr("leadnet_ext.training.experiment.split_dataset")
    run = Run(shutil.copytree(VERSION_1 / "run", tmp_path / "run"))
    expected = load_model(run.protonet_path).model.state_dict()
    run.results_path.unlink()
    run.protonet_path.unlink()
    config = toy.load_recipe(run.config_path, {"data.path": VERSION_1 / "data.npz"})
    toy.run_recipe(config, run.path)
    found = load_model(run.protonet_path).model.state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_newer_damaged_and_other_files_are_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(storage, "FORMAT_VERSION", 2)
        TrainedModel(LeadNet(None, LeadNetHead(4, 2))).save(tmp_path / "newer")
        storage.write_json(tmp_path / "run.json", {})
    (tmp_path / "cut").write_bytes((VERSION_1 / "run/model.safetensors").read_bytes()[:-9])
    torch.save({}, tmp_path / "pickle")
    for path, message in (
        (tmp_path / "newer", "version 2.*upgrade"),
        (tmp_path, "version 2.*upgrade"),
        (tmp_path / "cut", "damaged"),
        (tmp_path / "pickle", "not a model file"),
        (VERSION_1 / "run/checkpoints/leadnet.safetensors", "training checkpoint, not a model"),
    ):
        with pytest.raises(ValueError, match=message):
            load_model(path)


def test_a_backbone_of_ones_own_is_passed_back_in(tmp_path):
    model = LeadNet(nn.Linear(6, 4), LeadNetHead.paper(4, 2)).double()
    TrainedModel(model).save(tmp_path / "model")
    with pytest.raises(ValueError, match="pass its backbone"):
        load_model(tmp_path / "model")
    loaded = load_model(tmp_path / "model", backbone=nn.Linear(6, 4)).model
    toy.assert_same_weights(loaded, model)
    assert loaded.head.config == model.head.config


def test_the_manuals_example_learns(capsys):
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    assert float(capsys.readouterr().out.split()[0]) > 45
