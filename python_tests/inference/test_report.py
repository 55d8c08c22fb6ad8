import base64
import re
import shutil
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from leadnet_ext.cli.app import app
from leadnet_ext.inference import write_report
from leadnet_ext.inference.report import _confusions
from leadnet_ext.training import AttributeScores, Interval, Run

from .conftest import COLOURS


def picture_texts(page):
    pictures = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    return [set(ElementTree.fromstring(base64.b64decode(p)).itertext()) for p in pictures]


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def test_the_page_has_every_part_and_names_stay_text(copy):
    assert CliRunner().invoke(app, f"report {copy}").exit_code == 0
    page = (copy / "report.html").read_text(encoding="utf-8")
    curves, spaces = picture_texts(page)
    assert {"Training loss", "LeadNet", "ProtoNet"} <= curves and set(COLOURS) <= spaces
    assert sum(text.startswith("space ") for text in spaces) == 2
    assert "<th>&lt;b&gt;猫&amp;$x$</th>" in page and "<b>" not in page and "http:" not in page
    scores = Run(copy).evaluation().leadnet.attributes["label"]
    assert f"<td>{scores.accuracy}</td>" in page
    assert re.findall(r">(\d+)%</td>", page) == [str(5 * count) for count in scores.chosen]


def test_confusions_are_shares_of_the_true_class():
    pairs = [("a", "a", 3), ("a", "b", 1), ("b", "a", 6), ("b", "b", 2)]
    scores = AttributeScores(
        accuracy=Interval(mean=0, ci95=0),
        n_episodes=1,
        classes=["a", "b"],
        class_accuracy={},
        confusions=pairs,
        chosen=[],
    )
    matrix = _confusions(scores)
    assert matrix["rows"] == [("a", [75, 25]), ("b", [75, 25])]
    assert matrix["mistakes"] == [("b", "a", 75), ("a", "b", 25)]


def test_without_its_data_only_the_spaces_are_missing(copy, images):
    config = copy / "config.toml"
    config.write_text(config.read_text().replace(str(images), "/moved"))
    page = write_report(copy).read_text(encoding="utf-8")
    assert "Not drawn: /moved does not exist" in page and "Confusions" in page
    assert len(picture_texts(write_report(copy, data=images, max_spaces=1).read_text("utf-8"))) == 2


def test_an_unfinished_run_shows_its_curves(copy):
    (copy / "results.json").unlink()
    page = write_report(copy).read_text(encoding="utf-8")
    assert "not finished" in page and len(picture_texts(page)) == 1


def test_only_a_report_is_replaced(copy):
    with pytest.raises(FileExistsError, match="not a report"):
        write_report(copy, copy / "results.json")
