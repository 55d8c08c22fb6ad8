"""The error that bad data raises."""

from collections.abc import Sequence


class DataError(ValueError):
    """The data cannot be used as it is. The message names the file, row or class."""


class NoLabelsError(DataError):
    """The file or folder is there, but pairs no rows with labels."""


def listing(items: Sequence[object], limit: int = 10) -> str:
    """The first `limit` items, one per indented line, and how many were left out."""
    lines = [f"\n  {item}" for item in items[:limit]]
    if len(items) > limit:
        lines.append(f"\n  ... and {len(items) - limit:,} more")
    return "".join(lines)


def check_version(found: int, supported: int, what: object) -> None:
    """Refuse something that a later release stored."""
    if found > supported:
        raise DataError(
            f"{what} has format version {found}, and this release reads up to {supported}. "
            "Upgrade leadnet_ext."
        )
