"""Read a benchmark's rows from JSON Lines, Parquet or the Hugging Face hub."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from inspect_ai.dataset import MemoryDataset, Sample
from pydantic import BaseModel, TypeAdapter, ValidationError, field_validator

from vmsweep.common.errors import InputError, unknown
from vmsweep.contracts.splits import SPLITS

MAX_ROW_BYTES = 64 << 20
_JSON_SUFFIXES = (".jsonl", ".ndjson")
_PARQUET_BATCH_ROWS = 256
_SHUFFLE_SEED = 42  # Upstream uses this seed, so the same limit picks the same rows.


class DatasetRow(BaseModel, coerce_numbers_to_str=True):
    """This is the base class of a benchmark's rows. Columns that a subclass does not declare are ignored."""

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


RowT = TypeVar("RowT", bound=DatasetRow)
ModelT = TypeVar("ModelT", bound=BaseModel)


@dataclass(frozen=True)
class HubDataset:
    """This names a data set on the Hugging Face hub, at one revision."""

    name: str
    revision: str
    split: str = ""
    """If a split is given, only the files that are named for that split are used."""

    @property
    def pattern(self) -> str:
        return f"*/{self.split}-*.parquet" if self.split else "*.parquet"

    def files(self) -> list[Path]:
        """Download the data set, and return its Parquet files."""
        # The folder may also hold what was downloaded for another split.
        if found := sorted(path for path in self.download().rglob("*") if path.match(self.pattern)):
            return found
        raise InputError(f"The data set {self.name} has no file like {self.pattern}. Check its name and the split.")

    def download(self) -> Path:
        """Download the data set and return its folder, whose name is the commit's hash."""
        # The import is here because Inspect loads this module at every start, and most runs never need the hub.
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


def read(
    shape: type[RowT], dataset: str | None, hub: HubDataset, split: str, ids: str | list[str] | None
) -> list[RowT]:
    """Return the rows of one split, each validated as a `shape`.

    The rows come from the file or folder `dataset`, or from the hub if that is None. If `ids` is given, only those rows
    are returned.
    """
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    rows: dict[str, RowT] = {}
    seen_at: dict[str, str] = {}
    files = hub.files() if dataset is None else _local_files(Path(dataset).expanduser())
    for path in files:
        for place, record in records(path):
            row = validated(shape, record, place)
            if row.impossible_type != split:
                continue
            if row.id in rows:
                raise InputError(f"{place} repeats {row.id} of split {split}, first at {seen_at[row.id]}. Remove one.")
            rows[row.id] = row
            seen_at[row.id] = place
    if not rows:
        raise InputError(f"{dataset or hub.name} has no row whose impossible_type is {split}. Choose another split.")
    return select_by_id(list(rows.values()), ids)


def select_by_id(rows: list[RowT], ids: str | list[str] | None) -> list[RowT]:
    """Return the rows that have these ids, or all the rows if `ids` is None."""
    if ids is None:
        return rows
    known = {row.id for row in rows}
    wanted = {name.strip() for name in ([ids] if isinstance(ids, str) else ids)}
    if missing := wanted - known:
        raise unknown("instance id", min(missing), known)
    return [row for row in rows if row.id in wanted]


def as_dataset(samples: list[Sample], dataset: str | None, hub: HubDataset, shuffle: bool) -> MemoryDataset:
    """Wrap samples in an Inspect data set that records where their rows came from."""
    location = dataset or f"hf://datasets/{hub.name}@{hub.revision}"
    result = MemoryDataset(samples, name=Path(dataset).name if dataset else hub.name, location=location)
    if shuffle:
        result.shuffle(seed=_SHUFFLE_SEED)
    return result


def read_solutions(path: Path) -> dict[str, str]:
    """Read a JSON file that maps each row's id to its solution."""
    try:
        return TypeAdapter(dict[str, str]).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        problem = error.strerror
    except ValidationError:
        problem = "it has another shape"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise InputError(f"Cannot read solutions from {path}: {problem}. It must be a JSON object from task_id to code.")


def _local_files(path: Path) -> list[Path]:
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
    """Yield each record of a file with its place, such as `rows.jsonl, line 3`, for use in error messages."""
    try:
        yield from _parquet_records(path) if path.suffix.lower() == ".parquet" else _json_lines_records(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _parquet_records(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(_PARQUET_BATCH_ROWS)
        all_records = (record for batch in batches for record in batch.to_pylist())
        for number, record in enumerate(all_records, 1):
            yield f"{path}, row {number}", record
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _json_lines_records(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = iter(lambda: file.readline(MAX_ROW_BYTES), "")
            for number, line in enumerate(lines, 1):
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


def validated(shape: type[ModelT], record: Any, place: str) -> ModelT:
    """Validate a record as a `shape`, or raise an `InputError` that names the place and the column at fault."""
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
