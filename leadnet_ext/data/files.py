"""Finding files, without the clutter that operating systems leave among them."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from leadnet_ext.data.labels import natural_key

# Some of these cannot be decoded. They are listed so that they are reported, not passed over.
_IMAGE = re.compile(
    r"\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[bgpn]m|jp2|avif|hei[cf]|jxl)$", re.IGNORECASE
)
_CLUTTER = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "desktop.ini",
    "icon\r",
    "lost+found",
    "system volume information",
    "thumbs.db",
}
SPLITS = ("train", "val", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def is_image(name: str) -> bool:
    return _IMAGE.search(name) is not None


def without_image_suffix(name: str) -> str:
    return _IMAGE.sub("", name)


def clean(text: str) -> str:
    """One spelling for text that looks the same: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", text).strip()


def fold(text: str) -> str:
    """`clean`, and without case: for matching, never for display."""
    return clean(text).casefold()


def split_named(word: str) -> str | None:
    """The split that this word means, if any."""
    return _SPLIT_WORDS.get(fold(word))


def split_within(name: str) -> tuple[str | None, str]:
    """The split that a name such as `x_train` mentions, and the rest of the name."""
    words = re.split(r"[-_. ]+", fold(name))
    for index, word in enumerate(words):
        if split := split_named(word):
            return split, "_".join(words[:index] + words[index + 1 :])
    return None, "_".join(words)


def entries(folder: str | Path) -> tuple[list[str], list[str]]:
    """Names of the visible subfolders and files, in natural order."""
    folders: list[str] = []
    files: list[str] = []
    with os.scandir(folder) as found:
        for entry in found:
            if not entry.name.startswith((".", "~$")) and entry.name.lower() not in _CLUTTER:
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(folders, key=natural_key), sorted(files, key=natural_key)


def walk(folder: str | Path, _above: tuple[str, ...] = ()) -> Iterator[str]:
    """Every visible file below `folder`. Links are followed, except in a circle."""
    real = os.path.realpath(folder)
    if real not in _above:
        folders, files = entries(folder)
        yield from (os.path.join(folder, name) for name in files)
        for name in folders:
            yield from walk(os.path.join(folder, name), (*_above, real))


def image_folders(folder: Path) -> list[str]:
    """Names of the subfolders that hold an image, at any depth."""
    return [name for name in entries(folder)[0] if any(map(is_image, walk(folder / name)))]


def file_stamp(path: str | Path) -> bytes:
    """Changes whenever the file does. `ctime` also catches copies that keep size and date."""
    stat = os.stat(path)
    return os.fsencode(f"{path}\0{stat.st_size}\0{stat.st_mtime_ns}\0{stat.st_ctime_ns}")
