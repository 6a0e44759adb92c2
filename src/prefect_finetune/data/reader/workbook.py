"""Excel workbooks."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from prefect_finetune.data.reader.files import File
from prefect_finetune.data.reader.layout import lay_out
from prefect_finetune.data.reader.table import Row, Table, as_cell, empty, file_error
from prefect_finetune.errors import FinetuneError, suggest
from prefect_finetune.formatting import listed
from prefect_finetune.spec.reading import Reading


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    from openpyxl import load_workbook

    try:
        with file.path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                raise file_error(file.name, "it is an archive, not a table. Unpack it, or save it as xlsx or CSV.")
            file.require_expansion(sum(entry.file_size for entry in archive.infolist()))
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
                workbook = load_workbook(stream, read_only=True, data_only=True)
            yield workbook
    except FinetuneError:
        raise
    except Exception as error:  # openpyxl lets the errors of zip, XML and its own checks through
        raise file_error(file.name, f"it cannot be read as a workbook ({error}). Save it again.") from None


def _shown(cell: Any) -> str:
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):
        return f"{cell.value:0{len(cell.number_format)}}"  # 7, shown as 007
    return as_cell(cell.value).replace("_x000D_", "\r")


def _grid(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
    last = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        shown = list(map(_shown, cells))
        if any(shown):  # empty rows count only between others
            yield from ((blank, [""]) for blank in range(last + 1, number))
            last = number
            yield last, shown


def read_workbook(file: File, options: Reading) -> Table:
    with _opened(file) as workbook:
        names = [sheet.title for sheet in workbook.worksheets]
        visible = (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible")
        widths = {sheet.title: [sum(map(bool, row)) for _, row in islice(_grid(sheet), 100)] for sheet in visible}
    filled = [name for name in widths if widths[name]]
    tables = [name for name in filled if sum(width > 1 for width in widths[name]) > 2]
    used = [options.sheet] if options.sheet else tables or filled
    if not used:
        raise empty(file.name)
    if len(used) > 1:
        raise file_error(file.name, f"it has several sheets ({listed(used)}). Set sheet to one of them.")
    if used[0] not in names:
        raise file_error(file.name, f'it has no sheet "{used[0]}". {suggest(used[0], names)}')

    def grid() -> Iterator[Row]:
        with _opened(file) as workbook:
            yield from _grid(workbook[used[0]])

    table = lay_out(file.name, grid, options, {"format": "xlsx", "sheet": used[0]})
    if len(filled) > 1 and not options.sheet:
        table.warnings.append(f"{file.name}: only the sheet {listed(used)} holds a table, so only that is read.")
    return table
