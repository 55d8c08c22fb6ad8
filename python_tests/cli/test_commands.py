import json
import subprocess
import sys

import pytest
from PIL import Image

from leadnet_ext import recipes
from leadnet_ext.cli import main
from leadnet_ext.training import Run, evaluate_run
from python_tests.training import toy


@pytest.fixture
def leadnet(monkeypatch, capsys):
    """Run a command; return its exit status or message, and its standard output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["leadnet", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr().out

    return run


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_help_does_not_import_torch():
    done = python(
        "import sys; sys.modules['torch'] = None; sys.argv[1:] = ['--help']\n"
        "from leadnet_ext.cli import main; main()"
    )
    assert done.returncode == 0 and "train" in done.stdout


def test_without_the_extra_it_says_how_to_install_it():
    done = python(
        "import sys; sys.modules['typer'] = None\nfrom leadnet_ext.cli import main; main()"
    )
    assert done.returncode == 1 and "leadnet_ext[train]" in done.stderr
    assert "Traceback" not in done.stderr


def test_info(leadnet):
    facts = json.loads(leadnet("info", "--json")[1])
    assert {"cuda_built", "cuda_usable"} <= facts.keys()
    assert facts["cpu_isa"] in leadnet("info")[1]


def test_train_then_eval(leadnet, tmp_path):
    names = ["[red]x", ":smile:", "007"]
    data = toy.save_class_folders(tmp_path / "data", dict.fromkeys(names, 9))
    command = [*toy.arguments(data, tmp_path / "run", {"train.steps": 2}), "--seed", 4]
    status, output = leadnet(*command)
    run = Run(tmp_path / "run")
    assert status == 0 and str(run.evaluation().leadnet.accuracy) in output
    assert run.config().seed == 4
    assert "--overwrite" in leadnet(*command)[0]

    status, output = leadnet("eval", run.path, "--episodes", 20)
    assert status == 0 and all(name in output for name in names)
    other = toy.save_class_folders(tmp_path / "other", dict.fromkeys("pq", 20))
    found = json.loads(
        leadnet("eval", run.path, "--data", other, "--shot", 1, "--episodes", 9, "--json")[1]
    )
    assert (found["evaluation"]["n_way"], found["evaluation"]["n_shot"]) == (2, 1)
    assert list(found["evaluation"]["leadnet"]["attributes"]["label"]["class_accuracy"]) == [
        "p",
        "q",
    ]


def test_small_classes_are_named_with_an_offer_to_skip_them(leadnet, tmp_path, monkeypatch):
    data = toy.save_class_folders(tmp_path / "data", {"a": 24, "b": 24, "rare": 1})
    command = toy.arguments(data, tmp_path / "run", {"train.steps": 1})
    message, _ = leadnet(*command)
    assert "'rare'" in message and "--skip-small" in message
    assert leadnet(*command, "--skip-small")[0] == 0
    for stream in (sys.stdin, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda *_, **__: True)
    assert leadnet(*command, "--overwrite")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "default", "--out", "run"], "pass --data"),
        (["train", "default", "--out", "run", "--data", "nowhere"], "nowhere"),
        (["train", "default", "--out", "run", "--set", "runtime.device=gpu"], "device must be"),
        (["eval", "."], "not a run folder"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(
    leadnet, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert message in leadnet(*arguments)[0]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_demo_cut_short_runs_twice_and_leadnet_wins(leadnet, tmp_path, monkeypatch):
    load = recipes.load_recipe
    monkeypatch.chdir(tmp_path)
    for steps in (1, 120):
        short = {
            "train.steps": steps,
            "train.validations": 1,
            "eval.episodes": 200,
            "eval.val_episodes": 20,
        }
        monkeypatch.setattr(
            recipes, "load_recipe", lambda name, keys, s=short: load(name, keys | s)
        )
        status, output = leadnet("demo")
        assert status == 0 and "plain PyTorch" in output
    run = Run("runs/demo")
    metrics = run.results()["metrics"]
    assert metrics["leadnet"] > max(75, metrics["protonet"] + 4)
    assert Image.open(run.picture_path).width > 600
    assert evaluate_run(run.path, n_episodes=200) == run.evaluation()


def test_the_demo_does_not_replace_a_real_run(leadnet, tmp_path):
    results = toy.train(toy.save_features(tmp_path / "data.npz"), tmp_path / "run")
    assert "not a demo" in leadnet("demo", "--out", tmp_path / "run")[0]
    assert Run(tmp_path / "run").results() == results
