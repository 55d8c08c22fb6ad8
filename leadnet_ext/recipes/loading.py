"""From a recipe's name or file, and overrides, to a validated config."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from leadnet_ext.recipes.procedures import PROCEDURES
from leadnet_ext.training import BaseConfig
from leadnet_ext.training.config import merge
from leadnet_ext.training.run import read_tables

_FOLDER = Path(__file__).parent


def built_in_recipes() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """``key=value`` strings. A value is read as TOML where it is that, and as text otherwise."""
    values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise ValueError(f"--set takes key=value, got {assignment!r}")
        try:
            values[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            words = {"True": True, "False": False}
            listed = text.startswith("[") and text.endswith("]")  # The shell has eaten the quotes.
            values[key] = (
                [i.strip() for i in text[1:-1].split(",")] if listed else words.get(text, text)
            )
    return values


def _anchored(tables: dict[str, Any], folder: Path) -> dict[str, Any]:
    """With data paths made absolute, so that a run can be evaluated from anywhere."""
    for data in map(tables.get, ("data", "target", "omniglot")):
        for key in ("path", "images", "runs"):
            if isinstance(data, dict) and isinstance(data.get(key), str | Path):
                data[key] = str((folder / Path(data[key]).expanduser()).resolve())
    return tables


def _read(path: Path) -> dict[str, Any]:
    """A file's tables, over those of the built-in recipe that it ``extends``."""
    tables = _anchored(read_tables(path), path.parent)
    if (base := tables.pop("extends", None)) is None:
        return tables
    if base not in built_in_recipes():
        raise ValueError(f"extends must be one of {', '.join(built_in_recipes())}, got {base!r}")
    return merge(_read(_FOLDER / f"{base}.toml"), tables)


def load_recipe(
    recipe: str | Path = "default", overrides: Mapping[str, Any] | None = None
) -> BaseConfig:
    """Load a built-in recipe or a TOML file, and apply overrides such as ``{"train.lr": 1e-3}``.

    Paths in a file are relative to that file; in ``overrides``, to the working folder.
    """
    path = _FOLDER / f"{recipe}.toml" if recipe in built_in_recipes() else Path(recipe)
    if not path.is_file():
        names = ", ".join(built_in_recipes())
        raise FileNotFoundError(f"recipe {str(recipe)!r} is neither a file nor built in ({names})")
    tables = _read(path)
    for key, value in (overrides or {}).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        tables = merge(tables, _anchored(value, Path.cwd()))
    name = tables.setdefault("procedure", "episodic")
    if name not in list(PROCEDURES):
        raise ValueError(f"procedure must be one of {', '.join(PROCEDURES)}, got {name!r}")
    return PROCEDURES[name].config.from_tables(tables)
