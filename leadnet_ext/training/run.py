"""A run's folder: what it holds, and who may write to it."""

import shutil
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from leadnet_ext.training import distributed
from leadnet_ext.training.checkpoint import Checkpoint, Curves
from leadnet_ext.training.config import BaseConfig, Config, DataSection, flatten
from leadnet_ext.training.scores import Evaluation
from leadnet_ext.training.storage import (
    FORMAT_VERSION,
    check_version,
    read_json,
    write_bytes,
    write_json,
)

# Everything that starting again removes. The results go first: they mark a run as finished.
_CONTENTS = (
    "results.json",
    "model.safetensors",
    "protonet.safetensors",
    "checkpoints",
    "tensorboard",
    "attribute_spaces.png",
    "curves.png",
    "splits.safetensors",
    "prepared_data.npz",
    "config.toml",
)


def read_tables(path: Path) -> dict[str, Any]:
    """A recipe file, less its optional ``format_version``."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not a TOML file in UTF-8: {error}") from None
    check_version({"format_version": tables.pop("format_version", FORMAT_VERSION)}, path)
    return tables


class Run:
    """The folder that ``leadnet train`` writes. docs/training.md lists its files."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.record_path = self.path / "run.json"
        self.config_path = self.path / "config.toml"
        self.results_path = self.path / "results.json"
        self.model_path = self.path / "model.safetensors"
        self.protonet_path = self.path / "protonet.safetensors"
        self.picture_path = self.path / "attribute_spaces.png"
        self.curves_path = self.path / "curves.png"
        self.splits_path = self.path / "splits.safetensors"
        self.data_path = self.path / "prepared_data.npz"

    @property
    def finished(self) -> bool:
        return self.results_path.exists()

    @property
    def has_checkpoints(self) -> bool:
        return any((self.path / "checkpoints").glob("*.safetensors"))

    def stage(self, name: str) -> dict[str, Any]:
        """The ``Trainer`` keywords that keep a stage's checkpoint and logs in this folder."""
        return {
            "checkpoint": self.path / "checkpoints" / f"{name}.safetensors",
            "log_dir": self.path / "tensorboard" / name,
        }

    def record(self) -> dict[str, Any]:
        """How the run began: its procedure, number of ranks and the data's fingerprint."""
        if not self.record_path.is_file():
            raise FileNotFoundError(f"{self.path} is not a run folder: it has no run.json")
        return read_json(self.record_path)

    def config(self) -> Config:
        """The episodic recipe, less the tables that its procedure adds."""
        self.record()
        tables = read_tables(self.config_path)
        added = {"target", "colors", "omniglot"}
        return Config.from_tables({key: tables[key] for key in tables.keys() - added})

    def data(self) -> DataSection:
        """The rows that the run trained on: the recipe's data, or what it prepared from that."""
        section = self.config().data
        return (
            DataSection(path=str(self.data_path.resolve())) if self.data_path.exists() else section
        )

    def results(self) -> dict[str, Any]:
        self.record()
        if not self.finished:
            raise FileNotFoundError(f"{self.path} is not finished: repeat its command to resume it")
        return read_json(self.results_path)

    def evaluation(self) -> Evaluation | None:
        """The test's results; None until the run is finished."""
        if self.finished and "evaluation" not in self.results():
            raise ValueError(f"{self.path} tests no episodes: see its results.json and its picture")
        return Evaluation.model_validate(self.results()["evaluation"]) if self.finished else None

    def curves(self) -> Curves:
        """``<stage>/train/loss``, ``<stage>/train/lr`` and ``<stage>/val/score``, by step."""
        return {
            f"{path.stem}/{tag}": curve
            for path in sorted((self.path / "checkpoints").glob("*.safetensors"))
            for tag, curve in Checkpoint.load(path, header_only=True).history.curves.items()
        }

    def check_writable(self, overwrite: bool) -> None:
        """Refuse a finished run, unless asked, and files of the same names that are not a run's."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file; a run needs a folder")
        if not self.record_path.exists():
            if taken := [name for name in _CONTENTS if (self.path / name).exists()]:
                raise FileExistsError(
                    f"{self.path} is not a run, and its {taken[0]} would be overwritten: "
                    "choose another folder"
                )
            return
        self.record()
        if self.finished and not overwrite:
            raise FileExistsError(
                f"{self.path} holds a finished run: choose another folder, or replace it with "
                "--overwrite"
            )

    @contextmanager
    def writing(
        self, config: BaseConfig, *, fingerprint: str = "", overwrite: bool = False
    ) -> Iterator[None]:
        """Lock the folder, and begin a run in it or make sure that this one is being resumed.

        Enter it once the recipe and data have passed their checks: ``overwrite`` deletes here.
        """
        with ExitStack() as stack:
            distributed.on_rank_zero(lambda: self._claim(stack, config, fingerprint, overwrite))
            yield

    def finish(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Write ``results.json``. ``results["metrics"]`` is a flat map of numbers."""
        write_json(self.results_path, results)
        return self.results()

    def _claim(
        self, stack: ExitStack, config: BaseConfig, fingerprint: str, overwrite: bool
    ) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(self.path / ".lock", timeout=0))
        except Timeout:
            raise BlockingIOError(f"another process is training in {self.path}") from None
        self.check_writable(overwrite)
        for folder in (self.path, self.path / "checkpoints") if self.record_path.exists() else ():
            for partial in folder.glob(f".{'?' * 32}.partial"):  # Left by a killed write.
                partial.unlink()
        if self.has_checkpoints and not overwrite:
            self._check_same(config, fingerprint)
        else:
            self._begin(config.procedure, fingerprint)
        tables = config.model_dump(mode="json", exclude_none=True)
        text = tomli_w.dumps({"format_version": FORMAT_VERSION, **tables})
        write_bytes(self.config_path, text.encode())

    def _begin(self, procedure: str, fingerprint: str) -> None:
        for path in (self.path / name for name in _CONTENTS):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        record = {"procedure": procedure, "ranks": distributed.world_size()}
        write_json(self.record_path, {**record, "fingerprint": fingerprint})

    def _check_same(self, config: BaseConfig, fingerprint: str) -> None:
        stored = read_tables(self.config_path)
        if stored["procedure"] == config.procedure:  # Keys that are newer than the run fill in.
            stored = config.from_tables(stored).model_dump()
        before, now = flatten(stored), flatten(config.model_dump())
        # A head's switch that is newer than the run was off in it.
        before = {key: False for key, value in now.items() if value is False} | before
        # Data may move, since its fingerprint is checked.
        free: tuple[str, ...] = ("runtime.", "data.path", "data.images", "target.")
        free += ("data.split_way", "data.split_rows")  # A resumed run keeps its splits.
        free += ("omniglot.runs",)
        changes = [
            f"{key} was {before.get(key)!r} and is {now.get(key)!r}"
            for key in sorted(before.keys() | now.keys())
            if before.get(key) != now.get(key) and not key.startswith(free)
        ]
        if self.record()["fingerprint"] != fingerprint:
            changes = ["the data has changed", *changes]
        if changes:
            raise ValueError(
                f"{self.path} holds an unfinished run that differs: {'; '.join(changes)}. "
                f"Resume it with its own recipe, {self.config_path}, or start again with "
                "--overwrite"
            )
