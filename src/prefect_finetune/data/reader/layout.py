"""Finding the table in a grid of cells: what stands above it, and whether it has a header."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, zip_longest
from statistics import median, mode

from prefect_finetune.data.names import is_number, known_names, plain, words
from prefect_finetune.data.reader.table import MAX_COLUMNS, Row, Table, empty, file_error
from prefect_finetune.formatting import listed
from prefect_finetune.spec.reading import Reading

_MOST_ROWS_ABOVE = 30


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((end for end, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _recurs(rows: list[list[str]], column: int) -> bool:
    """Whether the first row's cell is also a value of its column. A repeated header does not count."""
    below = (row[column] for row in rows if row != rows[0] and column < len(row) and len(row[column]) < 200)
    cell = plain(rows[0][column])
    return bool(cell) and cell in map(plain, below)


def _named_header(rows: list[list[str]], options: Reading, least: int) -> int | None:
    """A known name that recurs is a class, unless it is in the column with the most text."""
    sizes = [len("".join(column)) for column in zip_longest(*rows, fillvalue="")]
    for index, cells in enumerate(rows[:_MOST_ROWS_ABOVE]):
        named = (i for i, cell in enumerate(cells) if known_names([cell], options))
        names = (sizes[i] == max(sizes) or not _recurs(rows[index:], i) for i in named)
        if known_names(cells, options) >= least and any(names):
            return index
    return None


def _below_titles(rows: list[list[str]]) -> int:
    usual = mode(map(_filled, rows))
    width = mode(len(_trimmed(cells)) for cells in rows)
    wide = (i for i, cells in enumerate(rows[:_MOST_ROWS_ABOVE]) if _filled(cells) >= min(usual, max(2, usual - 1)))
    return next((index for index in wide if len(rows[index]) == width or rows[index][0][:2] != "# "), 0)


def _starts_with_a_header(rows: list[list[str]]) -> bool | None:
    first = [cell.strip() for cell in rows[0]]
    if len(first) > 1 and list(filter(None, first)) == list(map(str, range(_filled(first)))):
        return True  # pandas's own names
    numeric_data = name_over_numbers = new_class = long_text = short_name = False
    for index, cell in enumerate(first):
        values = list(filter(None, (row[index].strip() for row in rows[1:] if index < len(row))))
        if not (cell and values):
            continue
        counts = Counter(values)
        if sum(map(is_number, values)) >= 0.9 * len(values):
            name_over_numbers |= not is_number(cell) and cell not in values
            numeric_data = True
        elif len(counts) <= len(values) / 2:
            new_class |= sum(count == 1 for count in counts.values()) <= 0.05 * len(values)
        sizes = list(map(words, values))
        usual = median(sizes)
        if usual >= 3:
            long_text |= words(cell) >= max(4, usual / 2)
            short_name |= len(sizes) >= 5 and words(cell) <= 2 and sum(n <= 2 for n in sizes) <= 0.05 * len(sizes)
    if name_over_numbers:
        return None if long_text else True
    if numeric_data or any(_recurs(rows, index) for index in range(len(first))):
        return False
    if long_text:
        return None if new_class else False
    return True if short_name or (new_class and len(rows) > 20) else None


def _find(name: str, sample: list[Row], options: Reading) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that is a header."""
    rows = [cells for _, cells in sample]
    may_skip = options.skip_rows is None
    if may_skip and options.header is not False:
        fully_named = _named_header(rows, options, 2)
        if fully_named is not None:
            return fully_named, True
    index = _below_titles(rows) if may_skip else 0
    named = _named_header(rows, options, 1)
    if options.header is not None:
        return index, options.header
    if named is not None and (named == index or (named == 0 and _filled(rows[0]) > 1)):  # narrower than its rows
        return named, True
    gaps = [i for i in range(1, min(len(rows), 8)) if sample[i][0] > sample[i - 1][0] + 1]
    gap = gaps[0] if may_skip and len(gaps) == 1 else 0  # below notes that are as wide as the table
    if gap > index and (named == gap or (len(rows) - gap > 20 and _starts_with_a_header(rows[gap:]))):
        return gap, True
    if len(rows) == 1:
        raise file_error(name, "it is empty but for one row. Export it again.")
    has_header = _starts_with_a_header(rows[index:])
    if has_header is None:
        problem = f"{listed(_trimmed(rows[index]))} could be a header or data. Set header=true or header=false."
        raise file_error(name, problem, sample[index][0])
    return index, has_header


def lay_out(name: str, grid: Callable[[], Iterator[Row]], options: Reading, facts: dict[str, str]) -> Table:
    filled = (row for row in grid() if row[0] > (options.skip_rows or 0) and "".join(row[1]).strip())
    sample = list(islice(filled, 1000))
    if not sample:
        raise empty(name)
    index, has_header = _find(name, sample, options)
    first_row, first = sample[index]
    body = [_trimmed(cells) for _, cells in sample[index + has_header :]]
    if not body:
        raise file_error(name, "it has a header and no rows. Export it again.")
    names = [cell.strip() for cell in first] if has_header else []
    if len({cells[0] for cells in body if len(cells) == len(names) + 1 and cells[0].isdigit()}) == len(body) > 1:
        names.insert(0, "")  # R leaves the row numbers out of its header
    width = len(_trimmed(names)) or min(max(map(len, body)), mode(len(cells) for _, cells in sample[index:]))
    if len(names) > width and sum(len(cells) > width for cells in body) > len(body) / 2:
        width = len(names)  # columns that are in use, though their names are blank
    if width > MAX_COLUMNS:
        raise file_error(name, f"it has more than the limit of {MAX_COLUMNS:,} columns. Check separator.", first_row)

    def rows() -> Iterator[Row]:
        blanks = list[int]()  # a blank line is an empty cell only between the rows of a single column
        for number, cells in grid():
            if number >= first_row + has_header and cells:
                yield from ((blank, [""]) for blank in blanks)
                blanks.clear()
                kept = cells if len(cells) == width else _trimmed(cells)
                yield number, kept + [""] * (width - len(kept))
            elif number > first_row and width == 1:
                blanks.append(number)

    columns = ["".join(names[i : i + 1]) or str(i + 1) for i in range(width)]
    above = f"{name}: the table starts at row {first_row}; what is above it is ignored. skip_rows sets that."
    shown = facts | {"header": has_header, "first_row": first_row}
    header = _trimmed(first) if has_header else []
    return Table(name, columns, rows, shown, header, warnings=[above] if index else [], has_header=has_header)
