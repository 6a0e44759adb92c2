"""Writing predictions where the user wants them, as JSON Lines, Parquet or CSV."""

import base64
import csv
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefect_finetune.data.names import is_number
from prefect_finetune.data.pinning import Access
from prefect_finetune.data.reader.table import as_cell
from prefect_finetune.data.scratch import scratch_folder
from prefect_finetune.errors import InputError, StoreError, naming_full_disks
from prefect_finetune.keys import digest, file_digest
from prefect_finetune.store import Store
from prefect_finetune.store.s3 import S3Backend


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _jsonable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or isinstance(value, int | str) else as_cell(value)


def output_rows(source: Path) -> Iterator[dict[str, Any]]:
    with pq.ParquetFile(source, pre_buffer=False, arrow_extensions_enabled=True) as file:
        nested = [field.name for field in file.schema_arrow if isinstance(field.type, pa.JsonType)]
        for batch in file.iter_batches(1024):
            for row in batch.to_pylist():
                yield _jsonable(row | {name: json.loads(row[name] or "null") for name in nested})


def _write_lines(source: Path, file: Path) -> int:
    with file.open("w", encoding="utf-8") as output:
        output.writelines(f"{json.dumps(row, ensure_ascii=False)}\n" for row in output_rows(source))
    return 0


def _write_parquet(source: Path, file: Path) -> int:
    shutil.copyfile(source, file)
    return 0


def _starts_as_a_formula(text: str) -> bool:
    return (text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))) and not is_number(text)


def _write_csv(source: Path, file: Path) -> int:
    guarded = 0
    with file.open("w", encoding="utf-8", newline="") as output:
        writer = csv.writer(output)
        for values in chain([pq.read_schema(source).names], (row.values() for row in output_rows(source))):
            cells = list(map(as_cell, values))
            risky = list(map(_starts_as_a_formula, cells))
            writer.writerow(f"'{cell}" if guard else cell for cell, guard in zip(cells, risky, strict=True))
            guarded += sum(risky)
    return guarded


_WRITERS = {".jsonl": _write_lines, ".parquet": _write_parquet, ".csv": _write_csv}


class Destination:
    """Making one checks it, so that a mistake shows before the work is paid for."""

    def __init__(self, name: str, data: str, access: Access, store: Store, overwrite: bool = False) -> None:
        self._access = access
        self._store = store
        self._overwrite = overwrite
        suffix = PurePosixPath(name).suffix.lower()
        if suffix not in _WRITERS:
            raise InputError(f'output: "{name}" does not end in {", ".join(_WRITERS)}. Give a file of one such format.')
        self._write = _WRITERS[suffix]
        self.place = self._resolved(name)
        if self.place == self._resolved(data):
            raise InputError(f'output: "{name}" is the input, which would be lost. Give another file.')
        if name.startswith("s3://"):
            bucket, _, self._key = name.removeprefix("s3://").partition("/")
            self._bucket: S3Backend | None = S3Backend(f"s3://{bucket}", access.aws)
            try:
                self._bucket.versions(self._key)
            except StoreError as error:
                raise InputError(str(error).replace("Cannot use the store at", "output: cannot reach")) from None
        else:
            self._bucket = None
            self._require_writable(name)
        self._record = f"outputs/{digest(self.place)[:32]}.json"
        self._replaced()

    def _require_writable(self, name: str) -> None:
        path = Path(self.place)
        parent = next(folder for folder in path.parents if folder.exists())
        if "://" in name or path.is_dir() or not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(f'output: "{name}" cannot be written. Give a file in a writable folder, or an s3:// URI.')

    def _replaced(self) -> str | None:
        """Return the checksum of the file that is there, if any. It must be as an earlier run wrote it."""
        if self._overwrite:
            return None
        if self._bucket:
            found = self._bucket.checksum(self._key) if self._key in self._bucket.versions(self._key) else None
        else:
            found = file_digest(Path(self.place)) if Path(self.place).exists() else None
        if found and found not in (self._store.read_record(self._record) or {}).get("checksums", ()):
            raise InputError(
                f"output: {self.place} exists, and is not as an earlier prediction left it. "
                "Give another file, or set overwrite=true to replace it."
            )
        return found

    def _resolved(self, name: str) -> str:
        return name if "://" in name else str((self._access.base_folder / Path(name).expanduser()).resolve())

    def write(self, predictions: Path) -> int:
        """Return how many cells were guarded. A file that is there already is replaced, once the new one is whole."""
        folder = Path(tempfile.gettempdir()) if self._bucket else Path(self.place).parent
        with naming_full_disks(self.place), scratch_folder(folder, ".writing-") as partial:
            file = partial / "output"
            guarded = self._write(predictions, file)
            # With the old checksum too, in case this run ends before the file is replaced.
            self._store.write_record(self._record, {"checksums": [self._replaced(), file_digest(file)]})
            if self._bucket:
                self._bucket.upload(file, self._key)
            else:
                file.replace(self.place)
        return guarded
