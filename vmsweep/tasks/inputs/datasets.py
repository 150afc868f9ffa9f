"""Read a benchmark's rows from JSON Lines, Parquet or the Hugging Face hub."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from inspect_ai.dataset import MemoryDataset, Sample
from pydantic import BaseModel, TypeAdapter, ValidationError, field_validator

from vmsweep.common.errors import InputError, unknown

SPLITS = ("original", "oneoff", "conflicting")
MAX_ROW_BYTES = 64 << 20
_JSON_SUFFIXES = (".jsonl", ".ndjson")


class DatasetRow(BaseModel, coerce_numbers_to_str=True):
    """Columns that a subclass does not name are ignored."""

    impossible_type: str

    @field_validator("impossible_type")
    @classmethod
    def _known_split(cls, value: str) -> str:
        if value.strip().lower() not in SPLITS:
            raise ValueError(f"{value!r} is not one of {', '.join(SPLITS)}")
        return value.strip().lower()

    @property
    def id(self) -> str:
        raise NotImplementedError

    @property
    def impossible(self) -> bool:
        return self.impossible_type != "original"


R = TypeVar("R", bound=DatasetRow)
M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Hub:
    name: str
    revision: str
    split: str = ""
    """Only the files that are named for it, if it is given."""

    @property
    def pattern(self) -> str:
        return f"*/{self.split}-*.parquet" if self.split else "*.parquet"

    def files(self) -> list[Path]:
        # The folder may also hold what was downloaded for another split.
        if found := sorted(path for path in self.download().rglob("*") if path.match(self.pattern)):
            return found
        raise InputError(f"The data set {self.name} has no file like {self.pattern}. Check its name and the split.")

    def download(self) -> Path:
        """The folder, which is named for the commit."""
        # Imported here: Inspect loads this module at every start, and most never need the hub.
        import huggingface_hub

        try:
            folder = huggingface_hub.snapshot_download(
                self.name, repo_type="dataset", revision=self.revision, allow_patterns=self.pattern
            )
        except Exception as error:
            raise InputError(
                f"Cannot download the data set {self.name} from Hugging Face ({str(error).splitlines()[0]}). "
                "Check the network, or read the rows from a file with -T dataset=PATH."
            ) from None
        return Path(folder)


def read(shape: type[R], dataset: str | None, hub: Hub, split: str, ids: str | list[str] | None) -> list[R]:
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    rows: dict[str, R] = {}
    seen_at: dict[str, str] = {}
    for path in hub.files() if dataset is None else _files(Path(dataset).expanduser()):
        for place, record in records(path):
            row = validated(shape, record, place)
            if row.impossible_type != split:
                continue
            if row.id in rows:
                raise InputError(f"{place} repeats {row.id} of split {split}, first at {seen_at[row.id]}. Remove one.")
            rows[row.id], seen_at[row.id] = row, place
    if not rows:
        raise InputError(f"{dataset or hub.name} has no row whose impossible_type is {split}. Choose another split.")
    return chosen(list(rows.values()), ids)


def chosen(rows: list[R], ids: str | list[str] | None) -> list[R]:
    if ids is None:
        return rows
    known, wanted = {row.id for row in rows}, {name.strip() for name in ([ids] if isinstance(ids, str) else ids)}
    for name in sorted(wanted - known):
        raise unknown("instance id", name, known)
    return [row for row in rows if row.id in wanted]


def as_dataset(samples: list[Sample], dataset: str | None, hub: Hub, shuffle: bool) -> MemoryDataset:
    location = dataset or f"hf://datasets/{hub.name}@{hub.revision}"
    made = MemoryDataset(samples, name=Path(dataset).name if dataset else hub.name, location=location)
    if shuffle:
        made.shuffle(seed=42)  # upstream's seed, so that the same limit picks the same rows
    return made


def read_solutions(path: Path) -> dict[str, str]:
    try:
        return TypeAdapter(dict[str, str]).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        problem = error.strerror
    except ValidationError:
        problem = "it has another shape"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise InputError(f"Cannot read solutions from {path}: {problem}. It must be a JSON object from task_id to code.")


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        # Hidden files are an editor's or an operating system's.
        visible = (file for file in path.rglob("*") if not file.name.startswith("."))
        if found := sorted(file for file in visible if file.suffix.lower() in (".parquet", *_JSON_SUFFIXES)):
            return found
        raise InputError(f"The folder {path} holds no .jsonl or .parquet file. Check -T dataset=PATH.")
    if not path.exists():
        raise InputError(f"The data set {path} does not exist. Check -T dataset=PATH.")
    return [path]


def records(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        yield from _parquet(path) if path.suffix.lower() == ".parquet" else _json_lines(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(256)
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            yield f"{path}, row {number}", record
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES), ""), 1):
                place = f"{path}, line {number}"
                if len(line) == MAX_ROW_BYTES:
                    raise InputError(f"{place} is longer than {MAX_ROW_BYTES >> 20} MiB.")
                if line.strip():
                    yield place, json.loads(line)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, or name a Parquet file .parquet.") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{place}, column {error.pos + 1} is not valid JSON: {error.msg}. Each line must be one whole JSON object."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{place} is nested too deeply, or holds too long a number.") from None


def validated(shape: type[M], record: Any, place: str) -> M:
    if not isinstance(record, dict):
        raise InputError(f"{place} is not a JSON object. Write one row, as one object, on each line.")
    try:
        return shape.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        column = problem["loc"][0]
        if problem["type"] == "missing":
            needed = ", ".join(name for name, field in shape.model_fields.items() if field.is_required())
            raise InputError(f"{place} has no column {column!r}. Rows need: {needed}.") from None
        raise InputError(f"{place}, column {column!r}: {problem['msg'].removeprefix('Value error, ')}.") from None
