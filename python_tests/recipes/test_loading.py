import pytest

from leadnet_ext.recipes import PROCEDURES, Procedure, built_in_recipes, load_recipe, run_recipe
from leadnet_ext.recipes.loading import parse_assignments
from leadnet_ext.training import BaseConfig


@pytest.mark.parametrize("name", built_in_recipes())
def test_built_in_recipes_load(name):
    assert load_recipe(name, {"seed": 3}).seed == 3


def test_a_file_as_notepad_saves_it_with_paths_beside_it(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    path = tmp_path / "recipes" / "mine.toml"
    path.write_bytes(
        "[data]\r\npath = 'fotos/é'\r\n[train]\r\nlr = 1\r\nsteps = 5\r\n".encode("utf-8-sig")
    )
    monkeypatch.chdir(tmp_path)
    config = load_recipe(path, {"train.steps": 7, "data.images": "here"})
    assert (config.train.lr, config.train.steps) == (1, 7)
    assert config.data.path == str(tmp_path / "recipes" / "fotos" / "é")
    assert config.data.images == str(tmp_path / "here")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.setps=5", "unknown key train.setps; did you mean train.steps"),
        ("trian.steps=5", "unknown key trian.steps; did you mean train.steps"),
        ("n_shot=1", "did you mean .*episode.n_shot"),
        ("train.steps=many", "train.steps: .*integer.*'many'"),
        ("train.steps=true", "train.steps: .*integer"),
        ("train.lr=nan", "train.lr: .*finite"),
        ("train.optimizer=lion", "'adamw' or 'sgd'"),
        ("procedure=nothing", "procedure must be one of"),
        ("train.steps", "key=value"),
    ],
)
def test_faults_name_the_key(assignment, message):
    with pytest.raises(ValueError, match=message):
        load_recipe("default", parse_assignments([assignment]))


@pytest.mark.parametrize("text", ["colour,007", "[colour, 007]", '["colour", "007"]'])
def test_lists_need_no_quotes(text):
    config = load_recipe("default", parse_assignments([f"data.label_columns={text}"]))
    assert config.data.label_columns == ["colour", "007"]


def test_values_are_toml_or_text():
    values = parse_assignments(["a=1e-3", "b = timm:resnet18.a1_in1k", "c=False", "d=x=y"])
    assert values == {"a": 1e-3, "b": "timm:resnet18.a1_in1k", "c": False, "d": "x=y"}


def test_bad_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"neither a file nor built in \(.*default"):
        load_recipe("defualt")
    for text, message in (("[train", "not a TOML file"), ("format_version = 2", "upgrade")):
        (tmp_path / "r.toml").write_text(text)
        with pytest.raises(ValueError, match=message):
            load_recipe(tmp_path / "r.toml")


def test_a_procedure_brings_its_own_keys_and_metrics(tmp_path, monkeypatch):
    class Squares(BaseConfig):
        side: int = 2

    def procedure(config, run, *, overwrite, progress):
        with run.writing(config, overwrite=overwrite):
            return run.finish({"metrics": {"area": config.side**2}})

    monkeypatch.setitem(PROCEDURES, "squares", Procedure(Squares, procedure))
    config = load_recipe("default", {"procedure": "squares", "side": 3})
    assert run_recipe(config, tmp_path)["metrics"] == {"area": 9}
    assert load_recipe(tmp_path / "config.toml") == config
