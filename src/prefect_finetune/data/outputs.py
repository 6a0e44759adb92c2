"""Writing rows where the user wants them, as JSON Lines, Parquet, CSV or a workbook."""

import csv
import json
import os
import shutil
import tempfile
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

import pyarrow.parquet as pq

from prefect_finetune.data.names import is_number
from prefect_finetune.data.pinning import Access
from prefect_finetune.data.reader.table import as_cell
from prefect_finetune.data.scratch import scratch_folder
from prefect_finetune.data.tables import output_rows
from prefect_finetune.errors import InputError, StoreError, naming_full_disks
from prefect_finetune.keys import digest, file_digest
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.store import Store
from prefect_finetune.store.s3 import S3Backend

_MOST_SHEET_ROWS = 1_048_576
_MOST_CELL_CHARACTERS = 32_767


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


def _write_workbook(source: Path, file: Path) -> int:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell
    from openpyxl.utils import get_column_letter

    if pq.read_metadata(source).num_rows >= _MOST_SHEET_ROWS:
        raise InputError(f"output: a sheet holds {_MOST_SHEET_ROWS:,} rows. Ask for .csv or .parquet.")
    book = Workbook(write_only=True)
    sheet = book.create_sheet("rows")

    def cell(value: Any) -> Any:
        if value is None or isinstance(value, float | bool) or (isinstance(value, int) and abs(value) < 10**15):
            return value
        text = as_cell(value)
        if len(text) > _MOST_CELL_CHARACTERS:
            raise InputError(f"output: a sheet's cell holds {_MOST_CELL_CHARACTERS:,} characters. Ask for .csv.")
        made = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", text))
        made.data_type = "s"  # or a text that starts with = would be a formula
        return made

    names = pq.read_schema(source).names
    first_rows = list(islice(output_rows(source), 100))
    for number, name in enumerate(names, start=1):
        longest = max(len(as_cell(each)) for each in [name, *(row[name] for row in first_rows)])
        sheet.column_dimensions[get_column_letter(number)].width = min(max(longest + 2, 14), 90)
    sheet.freeze_panes = "A2"
    for values in chain([names], (row.values() for row in output_rows(source))):
        sheet.append(list(map(cell, values)))
    book.save(file)
    return 0


_WRITERS = {".jsonl": _write_lines, ".parquet": _write_parquet, ".csv": _write_csv, ".xlsx": _write_workbook}


class Destination(Protocol):
    place: str

    def write(self, rows: Path) -> int:
        """Write a Parquet file's rows, and return how many cells were guarded against spreadsheets."""


def open_destination(name: str, source: DataSource, access: Access, store: Store, overwrite: bool) -> Destination:
    if name.startswith("sql://"):
        from prefect_finetune.data.sql_output import SqlTable  # SQLAlchemy is slow to load

        return SqlTable(name, source, access, store, overwrite)
    return OutputFile(name, source.data, access, store, overwrite)


class OutputFile:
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
                f"output: {self.place} exists, and is not as an earlier run left it. "
                "Give another file, or set overwrite=true to replace it."
            )
        return found

    def _resolved(self, name: str) -> str:
        return name if "://" in name else str((self._access.base_folder / Path(name).expanduser()).resolve())

    def write(self, rows: Path) -> int:
        """A file that is there already is replaced, once the new one is whole."""
        folder = Path(tempfile.gettempdir()) if self._bucket else Path(self.place).parent
        with naming_full_disks(self.place), scratch_folder(folder, ".writing-") as partial:
            file = partial / "output"
            guarded = self._write(rows, file)
            # With the old checksum too, in case this run ends before the file is replaced.
            self._store.write_record(self._record, {"checksums": [self._replaced(), file_digest(file)]})
            if self._bucket:
                self._bucket.upload(file, self._key)
            else:
                file.replace(self.place)
        return guarded
