import pytest

from leadnet_ext.data import DataError, open_dataset, open_inputs
from leadnet_ext.data.layouts import open_class_folders

from .samples import labelled, pixels_of, split_sizes, stored, write_images


def test_class_folders_among_clutter(tmp_path):
    names = ["007/a.PNG", "NA/b.jpeg", "cafe\u0301/c.png", "train/d.png", "猫/deep/e.JPG"]
    write_images(tmp_path, [*names, ".git/x.png", "__MACOSX/007/a.png", "007/._a.PNG"])
    for name in ("007/Thumbs.db", "NA/.DS_Store", "NA/notes.txt", "README.md"):
        (tmp_path / name).write_text("x")
    (tmp_path / "history.csv").write_text("epoch,loss\n1,0.5\n2,0.4,extra\n")
    (tmp_path / "predictions.csv").write_text("path,label,score\n007/a.PNG,NA,0.9\n")
    (tmp_path / "猫/loop").symlink_to(tmp_path / "猫")
    data = open_dataset(tmp_path)
    classes = ["007", "NA", "café", "train", "猫"]
    assert labelled(data, tmp_path) == {n: (c,) for n, c in zip(names, classes, strict=True)}
    assert not data.splits and "notes.txt" in data.notes[0]
    assert (stored(data) == [pixels_of(name) for name in names]).all()


def test_split_folders_inside_an_unpacked_archive(tmp_path):
    names = ["Train/cat/1.png", "Train/cat/2.png", "Train/dog/1.png", "valid/Cat/1.png"]
    data = open_dataset(write_images(tmp_path / "set", names).parent)
    assert split_sizes(data) == {"train": 3, "val": 1}
    assert data.labels.names() == ["cat", "cat", "dog", "cat"]


def test_splits_are_never_taken_for_classes(tmp_path):
    write_images(tmp_path, ["train/1.png", "test/2.png"])
    (tmp_path / "runs").mkdir()
    with pytest.raises(DataError, match="no class folders inside"):
        open_dataset(tmp_path)
    write_images(tmp_path, ["train/cat/3.png", "train/dog/4.png"])
    assert open_dataset(tmp_path).labels.names() == ["cat", "dog"]


def test_inner_folders_as_classes(tmp_path):
    write_images(tmp_path, ["Greek/c1/1.png", "Greek/c2/1.png", "Latin/c1/1.png"])
    assert open_dataset(tmp_path).labels.classes == (("Greek", "Latin"),)
    inner = open_dataset(tmp_path, label_columns=["subfolder"])
    assert inner.labels.names() == ["Greek/c1", "Greek/c2", "Latin/c1"]


def test_a_support_set_may_leave_nothing_unused(tmp_path):
    write_images(tmp_path, ["a/1.png", "b/1.png", "loose.png"])
    (tmp_path / "c").mkdir()
    assert "c: holds no image" in open_dataset(tmp_path).notes[0]
    with pytest.raises(DataError, match=r"(?s)loose\.png: in no class.*c: holds no image"):
        open_class_folders(tmp_path, support=True)


def test_unlabelled_images(tmp_path):
    write_images(tmp_path, ["10.png", "2.png"])
    assert open_inputs(tmp_path).ids == [str(tmp_path / "2.png"), str(tmp_path / "10.png")]
    assert len(open_inputs(tmp_path / "2.png")) == 1
    with pytest.raises(DataError, match="holds no data set"):
        open_dataset(tmp_path)
    with pytest.raises(DataError, match="nowhere does not exist"):
        open_inputs(tmp_path / "nowhere")
