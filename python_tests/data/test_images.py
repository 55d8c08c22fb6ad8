import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision import transforms

from leadnet_ext.data import DataError, open_inputs

from .samples import noise, stored, write_images


def palette(colour):
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, *colour])
    return image


def filled(value, dtype):
    return Image.fromarray(np.full((8, 8), value, dtype))


CASES = {
    "grey.png": (Image.new("L", (8, 8), 90), {}, (90, 90, 90)),
    "bits.bmp": (Image.new("1", (8, 8), 1), {}, (255, 255, 255)),
    "palette.gif": (palette((200, 30, 60)), {}, (200, 30, 60)),
    "clear palette.png": (palette((200, 30, 60)), {"transparency": 1}, (255, 255, 255)),
    "alpha.png": (Image.new("RGBA", (8, 8), (0, 0, 200, 128)), {}, (127, 127, 227)),
    "grey alpha.png": (Image.new("LA", (8, 8), (0, 0)), {}, (255, 255, 255)),
    "cmyk.JPG": (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), {}, (0, 255, 255)),
    "16 bit.png": (filled(128 * 257, np.uint16), {}, (128, 128, 128)),
    "dark 16 bit.pgm": (filled(255, np.uint16), {}, (1, 1, 1)),
    "big endian.TIF": (filled(64 * 257, ">u2"), {}, (64, 64, 64)),
    "32 bit.tiff": (filled(100 * 257, np.int32), {}, (100, 100, 100)),
    "float.tiff": (filled(0.2, np.float32), {}, (51, 51, 51)),
    "猫.webp": (Image.new("RGB", (8, 8), (9, 99, 199)), {"lossless": True}, (9, 99, 199)),
}


@pytest.mark.parametrize("name", CASES)
def test_ordinary_images_keep_their_colour(tmp_path, name):
    image, options, colour = CASES[name]
    image.save(tmp_path / name, **options)
    assert np.abs(stored(open_inputs(tmp_path), size=4).astype(int) - colour).max() <= 1


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(noise(8, 8, 3)).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
    assert (stored(open_inputs(tmp_path))[0] == upright).all()


@pytest.mark.parametrize("shape", [(50, 37), (41, 90)])
def test_cropping_is_torchvisions(tmp_path, shape):
    image = Image.fromarray(noise(*shape, 3))
    image.save(tmp_path / "a.png")
    theirs = np.asarray(transforms.CenterCrop(20)(transforms.Resize(20)(image)), int)
    assert np.abs(stored(open_inputs(tmp_path), size=20, fit="crop")[0] - theirs).max() <= 1


def test_every_bad_file_is_named_at_once(tmp_path):
    write_images(tmp_path, ["good.png"])
    for kind in ("jpg", "png"):
        cut = tmp_path / f"cut.{kind}"
        Image.fromarray(noise(64, 64, 3)).save(cut)
        cut.write_bytes(cut.read_bytes()[:1500])
    (tmp_path / "empty.jpg").touch()
    Image.new("RGB", (8, 8)).save(tmp_path / "postscript.jpg", "EPS")
    with pytest.raises(DataError, match="4 of 5") as error:
        stored(open_inputs(tmp_path))
    lines = str(error.value).splitlines()[1:]
    reasons = ["cut.jpg: image file is truncated", "cut.png: image file is truncated"]
    reasons += ["empty.jpg: the file is empty", "postscript.jpg: it is damaged, or not one of"]
    assert all(reason in line for reason, line in zip(reasons, lines, strict=True))


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 60000 60000 255\n")
    with pytest.raises(DataError, match=r"huge\.pgm: it has more than"):
        stored(open_inputs(tmp_path))
