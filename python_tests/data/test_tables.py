import pytest

from leadnet_ext.data import DataError, open_dataset

from .samples import labelled, split_sizes, write_images

CLEAN = "file,label,size\n1.jpg,007,big\n2.jpg,NA,\n3.jpg,猫 a,big\n4.jpg,7,s\n5.jpg,NA,s\n"
EXPECTED = {
    "1.jpg": ("007", "big"),
    "2.jpg": ("NA", ""),
    "3.jpg": ("猫 a", "big"),
    "4.jpg": ("7", "s"),
    "5.jpg": ("NA", "s"),
}
SAVED = {
    "clean": CLEAN,
    "excel": "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "title": "My labels,,\nSaved,today,\n,,\n" + CLEAN,
    "empty rows and columns": CLEAN.replace("\n", ",,\n\n,,,,\n"),
    "spaces": CLEAN.replace(",", " , ").replace("猫 a", "猫\xa0a"),
    "case": CLEAN.replace("1.jpg", "1.JPG").replace("a,big", "a,Big"),
    "full width": CLEAN.replace("a,big", "a,ｂｉｇ"),
    "short row": CLEAN.replace("NA,\n", "NA\n"),
    "no header": CLEAN.partition("\n")[2],
    "header twice": CLEAN.replace("3.jpg", "file,label,size\n3.jpg"),
    "index column": "".join(f"{n or ''},{row}\n" for n, row in enumerate(CLEAN.splitlines())),
    "ids": CLEAN.replace(".jpg", "").replace("file", "id"),
    "ids as floats under a title": "Title\n" + CLEAN.replace(".jpg", ".0").replace("file", "sku"),
    "windows paths": CLEAN.replace("\n", "\nimages\\", 5),
}


def table(root, text, name="labels.csv"):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root / name


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / "images", EXPECTED)


@pytest.mark.parametrize("form", SAVED)
def test_tables_as_people_save_them(tmp_path, images, form):
    table(tmp_path, SAVED[form])
    assert labelled(open_dataset(tmp_path), images) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("3.jpg", "9.jpg"), r"(?s)1 of 5.*line 4: no such image: 9\.jpg"),
        (CLEAN.replace("1.jpg", ""), "line 2: no image is named"),
        (CLEAN.replace("1.jpg", "other/1.jpg"), "line 2: no such image"),
        (CLEAN.replace("猫 a", "a, b"), "line 4: 4 cells under a header of 3"),
        (CLEAN.replace("猫", '"猫'), "line 4: a quote opens"),
        (CLEAN + "1.jpg,7,s\n", r"line 7: .*1\.jpg is also at .*line 2"),
        (CLEAN.replace("size", "label"), "two columns called 'label'"),
        (CLEAN.replace("size", "split"), "line 2: split must be train, val or test, got 'big'"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("a,b\nx,y\n", r"none of its columns \(a, b\) names images"),
        ("file\n1.jpg\n", "has no labels"),
        ("", "is empty"),
    ],
)
def test_bad_tables_name_the_line(tmp_path, images, text, message):
    with pytest.raises(DataError, match=message):
        open_dataset(table(tmp_path, text))


def test_choosing_columns(tmp_path, images):
    rows = [
        f'{n}.jpg,{"ab"[n % 2]},"item\n{n}",{"Train" if n < 5 else "test"}' for n in range(1, 6)
    ]
    path = table(tmp_path, "\n".join(["path,Kind,title,split", *rows]), "elsewhere/deep/t.csv")
    data = open_dataset(path, images=images)
    assert data.labels.columns == ("Kind",) and "title" in data.notes[0]
    assert split_sizes(data) == {"train": 4, "test": 1}
    assert open_dataset(path, images=images, label_columns=["TITLE"]).labels.names()[0] == "item 1"
    with pytest.raises(DataError, match="no column 'colour'; it has Kind, title"):
        open_dataset(path, images=images, label_columns=["colour"])


@pytest.mark.parametrize(
    ("header", "tail"), [("filename,label", ""), ("filename, label, concept_label", ",6" * 28)]
)
def test_feat_miniimagenet_and_cub(tmp_path, images, header, tail):
    for number, split in enumerate(("train", "val", "test"), 1):
        table(tmp_path, f"{header}\n{number}.jpg,00{number}.Bird{tail}\n", f"split/{split}.csv")
    data = open_dataset(tmp_path)
    assert labelled(data, images) == {f"{n}.jpg": (f"00{n}.Bird",) for n in (1, 2, 3)}
    assert {name: rows.tolist() for name, rows in data.splits.items()} == {
        "train": [0],
        "val": [1],
        "test": [2],
    }
    assert len(open_dataset(tmp_path / "split/test.csv")) == 1


@pytest.mark.parametrize("folder", ["", "data/deeper"])
def test_easyfsl_names_repeat_in_each_class(tmp_path, folder):
    root = write_images(tmp_path / folder, ["n01/a.JPEG", "n02/a.JPEG"])
    path = table(tmp_path, "class_name,image_name\nn02,a\nn01,a.JPEG\n")
    assert labelled(open_dataset(path), root) == {"n02/a.JPEG": ("n02",), "n01/a.JPEG": ("n01",)}
    with pytest.raises(DataError, match=r"a\.JPEG could be"):
        open_dataset(table(tmp_path, "class_name,image_name\nn03,a.JPEG\n"))


def test_zappos(tmp_path):
    names = [
        "Shoes/Flats/Marvin K%2E/100627.72.jpg",
        "Boots/Ankle/X/7.1.jpg",
        "Boots/Ankle/X/7.10.jpg",
    ]
    root = write_images(tmp_path / "ut-zap50k-images", names)
    text = "CID,Category,Material\n100627-72,Shoes,Suede\n7-1,Boots,Suede;Wool\n7-10,Boots,\n"
    path = table(tmp_path, text, "ut-zap50k-data/meta-data.csv")
    expected = dict(zip(names, [("Shoes", "Suede"), ("Boots", ""), ("Boots", "")], strict=True))
    for start in (tmp_path, path):
        assert (
            labelled(open_dataset(start, label_columns=["Category", "Material"]), root) == expected
        )
