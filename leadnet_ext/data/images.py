"""Any ordinary image as square 8-bit pixels."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from leadnet_ext.data.errors import DataError

# Pillow would also hand PostScript to Ghostscript, whatever the file is called.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
MAX_PIXELS = 170_000_000
# `ImageOps.exif_transpose` also rewrites the other tags, and fails on those of some cameras.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Geometry:
    """How an image of any size becomes `[side, side, channels]`."""

    side: int
    channels: int
    fit: str
    interpolation: str


def value_range(blocks: Iterable[np.ndarray]) -> tuple[float, float]:
    """The values that stand for black and white in these pixels."""
    low, high, whole = 0.0, 0.0, True
    for block in blocks:
        if block.dtype.kind == "u" and block.dtype.itemsize <= 2:
            return 0.0, float(np.iinfo(block.dtype).max)
        if not np.isfinite(block).all():
            raise DataError("its pixels include NaN or infinity")
        low, high = min(low, float(block.min())), max(high, float(block.max()))
        whole = whole and (block.dtype.kind != "f" or bool((block == np.rint(block)).all()))
    if low >= -1 and high <= 1:
        return (-1.0 if low < 0 else 0.0), 1.0
    if low == 0 and whole and high <= 65535:
        return 0.0, 255.0 if high <= 255 else 65535.0
    return low, high


def to_uint8(pixels: np.ndarray, black: float, white: float) -> np.ndarray:
    if pixels.dtype == np.uint8 and (black, white) == (0, 255):
        return pixels
    scaled = (pixels.astype(np.float32) - black) * (255 / (white - black))
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


def _open(path: str) -> Image.Image:
    Image.init()
    with warnings.catch_warnings(action="ignore"):  # the size is checked by the caller
        return Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])


def image_size(path: str) -> tuple[int, int] | None:
    """Width and height from the header; None for a bad file, which `read_image` explains."""
    try:
        with _open(path) as image:
            return image.size
    except Exception:
        return None


def read_image(path: str, geometry: Geometry) -> np.ndarray:
    """Decode a file, upright, or raise `DataError` with the reason."""
    try:
        with _open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            # A large JPEG decodes several times faster at a reduced scale.
            image.draft(None, (2 * geometry.side, 2 * geometry.side))
            image.load()
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            return fit_image(image if turn is None else image.transpose(turn), geometry)
    except Image.DecompressionBombError:
        raise DataError(f"it has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        if os.path.getsize(path) == 0:
            raise DataError("the file is empty") from None
        raise DataError(f"it is damaged, or not one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise DataError(getattr(error, "strerror", None) or str(error)) from error


def fit_image(image: Image.Image, geometry: Geometry) -> np.ndarray:
    """`[side, side, channels]` uint8. Transparent parts show white."""
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        if image.format == "PPM" and image.mode == "I":  # always 16 bits, however dark
            pixels = pixels.astype(np.uint16)
        image = Image.fromarray(to_uint8(pixels, *value_range([pixels])))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    side = geometry.side
    if image.size != (side, side):
        box = _centre_square(*image.size, side) if geometry.fit == "crop" else None
        image = image.resize((side, side), Image.Resampling[geometry.interpolation.upper()], box)
    mode = "L" if geometry.channels == 1 else "RGB"
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return pixels.reshape(side, side, geometry.channels)


def _centre_square(width: int, height: int, side: int) -> tuple[float, float, float, float]:
    """The part that torchvision's `Resize(side)` and `CenterCrop(side)` would keep."""
    edges = []
    for length in (width, height):
        resized = side * length // min(width, height)
        start = round((resized - side) / 2)
        edges.append((start * length / resized, (start + side) * length / resized))
    (left, right), (top, bottom) = edges
    return left, top, right, bottom
