"""From the cell of a table to the image file that it means."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from leadnet_ext.data.errors import DataError
from leadnet_ext.data.files import entries, fold, is_image, walk, without_image_suffix


def _key(path: str) -> str:
    """Tables and folders disagree on case, and UT-Zappos50K on how a dot is written."""
    return fold(path).replace("%2e", ".")


def _with_slashes(cell: str) -> str:
    return os.path.normpath(cell.replace("\\", "/")) if cell else ""


class ImageFinder:
    """Looks in `images` if given. Otherwise beside the table, then in `images` one level up."""

    def __init__(self, table: Path, images: Path | None) -> None:
        self.roots = [images or table.parent]
        self._bases = [self.roots[0], self.roots[0] / table.stem, self.roots[0] / "images"]
        if images is None:
            above = Path(os.path.normpath(table.parent / os.pardir))
            nearby = [above / name for name in ("images", "ut-zap50k-images")]
            self.roots += [folder for folder in nearby if folder.is_dir()]
            self._bases += self.roots[1:]
            if fold(table.absolute().parent.name) in ("split", "splits"):
                self.roots = [above]
                self._bases.append(above)
        elif not images.is_dir() or entries(images) == ([], []):
            raise DataError(f"{images} is not a folder of images")
        self._prefixes = [os.path.join(base, "") for base in self._bases if base.is_dir()]

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for root in self.roots:
            for path in filter(is_image, walk(root)):
                index[_key(without_image_suffix(os.path.basename(path)))].append(path)
        return index

    @cached_property
    def _subfolders(self) -> set[str]:
        return {name for prefix in self._prefixes for name in entries(prefix)[0]}

    def _exact(self, cell: str) -> str | None:
        """The file at just this path, which needs no search."""
        if cell:
            for path in [cell] if os.path.isabs(cell) else (p + cell for p in self._prefixes):
                if os.path.isfile(path):
                    return os.path.normpath(path)
        return None

    def candidates(self, cell: str) -> list[str]:
        """Files whose path ends as `cell` does, in any case, with or without the extension."""
        cell = _with_slashes(cell)
        path = self._exact(cell)
        return [path] if path else self._search(cell)

    def _search(self, cell: str) -> list[str]:
        ending, suffixed = "/" + _key(cell), is_image(cell)
        return [
            path
            for path in self._by_stem.get(_key(without_image_suffix(os.path.basename(cell))), [])
            if ("/" + _key(path if suffixed else without_image_suffix(path))).endswith(ending)
        ]

    def find(self, cell: str, row: Sequence[str]) -> str:
        """The one file meant. The row's other cells may name its folder, as a class does."""
        cell = _with_slashes(cell)
        if path := self._exact(cell):
            return path
        for other in row:
            if other in self._subfolders and (path := self._exact(f"{other}/{cell}")):
                return path
        found = self._search(cell)
        if not found:
            raise DataError(f"no such image: {cell}" if cell else "no image is named")
        if len(found) > 1:
            cells = set(map(_key, row))
            fit = [len(cells.intersection(_key(path).split("/")[:-1])) for path in found]
            best = max(fit)
            found = [path for path, count in zip(found, fit, strict=True) if count == best]
        for other in found[1:]:
            if not filecmp.cmp(found[0], other, shallow=False):
                raise DataError(f"{cell} could be {found[0]} or {other}; give its folder")
        return found[0]
