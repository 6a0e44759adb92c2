"""Which columns hold the text and the label: as the user says, by their names, or by their content if that is safe."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import mean

from prefect_finetune.data import names
from prefect_finetune.data.names import is_number, plain, words
from prefect_finetune.data.reader.table import OR_TRANSFORM, Table, file_error
from prefect_finetune.data.summary import Tally, data_rows
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.spec.reading import Reading

_SAMPLE_ROWS = 2000
_DATE_OR_LINK = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b.{0,25}|\w{3},? \w{3} \d.* \d{4}|https?://\S+|\S+@\S+\.\w+"
)


@dataclass
class ChosenColumns:
    texts: list[int]
    labels: list[int]
    """One column, several of marks or of names, or none in a file without labels."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Profile:
    filled: float
    distinct: int
    variety: float
    words: float
    numeric: bool
    binary: bool
    incidental: bool
    """Row numbers, ids, dates, links, what the rows are split by, or our own notes."""


def _profile(name: str, cells: list[str], is_apart: bool) -> _Profile:
    values = [cell.strip() for cell in cells if cell.strip()] or [""]
    counts = Counter(values)
    whole = sorted(int(value) for value in counts if value.isdecimal() and len(value) < 19)
    rising = list(map(str, whole))
    counter = len(values) > 2 and values in (rising, rising[::-1])
    dates = sum(bool(_DATE_OR_LINK.fullmatch(value[:300])) for value in values) > 0.9 * len(values)
    return _Profile(
        filled=sum(map(bool, values)) / len(cells),
        distinct=len(counts),
        variety=len(counts) / len(values),
        words=mean(map(words, values)),
        numeric=sum(map(is_number, values)) >= 0.8 * len(values),
        binary=set(counts) == {"0", "1"},
        incidental=is_apart or counter or dates or names.names_an_identifier(name),
    )


class _Chooser:
    def __init__(self, table: Table, split_columns: Iterable[str | None] = ()) -> None:
        self.table = table
        self.split_columns = split_columns
        self.names = [plain(name) if table.has_header else "" for name in table.columns]
        self.warnings: list[str] = []

    @cached_property
    def profiles(self) -> list[_Profile]:
        """Each column's profile, from rows all over the file, which may be sorted by label."""
        sample = []
        stride = 1
        for index, (_, cells) in enumerate(data_rows(self.table, Tally())):
            if index % stride == 0:
                sample.append([cell[:500] for cell in cells])
                if len(sample) >= 2 * _SAMPLE_ROWS:
                    sample = sample[::2]
                    stride = stride * 2
        apart = {self.find(name) for name in self.split_columns if name}
        ours = {*names.REVIEW_COLUMNS, names.LABELLED_BY}
        if ours & set(self.table.columns) - {"suggestion", "confidence"}:  # a user's own file may have those two
            apart |= {index for index, name in enumerate(self.table.columns) if name in ours}
        columns = enumerate(self.table.columns)
        return [_profile(name, [row[i] for row in sample] or [""], i in apart) for i, name in columns]

    def shown(self, indexes: list[int]) -> str:
        return listed([self.table.columns[index] for index in indexes])

    def problem(self, cause: str, option: str) -> InputError:
        columns = self.table.columns
        have = f"it has {len(columns)} unnamed columns"
        if self.table.has_header:
            have = f"its columns are {listed(columns, 30)}"
        hint = ", or set separator" if len(columns) == 1 else ""
        return file_error(
            self.table.name, f"{cause}; {have}. Set {option} to a name or a position from 1{hint}. {OR_TRANSFORM}"
        )

    def find(self, wanted: str) -> int | None:
        columns = self.table.columns
        if self.table.has_header:
            exact = [i for i, name in enumerate(columns) if name == wanted]
            found = exact or [i for i, name in enumerate(self.names) if name and name == plain(wanted)]
            if len(found) > 1:
                raise self.problem(f"{len(found)} columns are named {quoted(wanted)}", "the column")
            if found:
                return found[0]
        return int(wanted) - 1 if wanted.isdecimal() and 1 <= int(wanted) <= len(columns) else None

    def require(self, option: str, wanted: list[str], joiner: str) -> list[int]:
        if len(wanted) > 1 and not all(map(str.isdecimal, wanted)):
            whole = self.find(joiner.join(wanted))  # one name may hold the list's separator
            if whole is not None:
                return [whole]
        return [self._require_one(option, name) for name in wanted]

    def _require_one(self, option: str, name: str) -> int:
        index = self.find(name)
        if index is not None:
            return index
        cause = f"{option} names {quoted(name)}, and there is no such column"
        if self.table.has_header and not name.isdecimal():
            raise file_error(self.table.name, f"{cause}. {suggest(name, self.table.columns[:50])}")
        raise self.problem(cause, option)

    def named(self, choices: set[str], taken: list[int]) -> list[int]:
        return [index for index, name in enumerate(self.names) if name in choices and index not in taken]

    def label_by_name(self, taken: list[int]) -> list[int]:
        annotated = self.named(set(map(plain, self.table.likely_labels)), taken)
        if len(annotated) > 1:
            raise self.problem(f"{self.shown(annotated)} could each be the label", "label_column")
        if annotated:
            return annotated
        for name in names.SURE_LABEL:
            found = self.named({name}, taken)
            if len(found) > 1 and name != "labels":  # Jira gives each of a row's labels a column of that name
                raise self.problem(f'{len(found)} columns are named "{name}"', "label_column")
            if found:
                return found
        return []

    def texts(self, taken: list[int]) -> list[int]:
        for pair in names.PAIRS:
            if [len(self.named({name}, taken)) for name in pair] == [1, 1]:
                return [self.named({name}, taken)[0] for name in pair]
        sure = self.named(names.SURE_TEXT, taken)
        if len(sure) == 1:
            return sure
        free = [i for i, p in enumerate(self.profiles) if i not in taken and p.filled >= 0.3]
        free = [i for i in free if not (self.profiles[i].incidental or self.profiles[i].numeric)]
        unlike_labels = [i for i in free if self.names[i] not in names.LABEL_NAMES]
        prose = [i for i in unlike_labels if self.profiles[i].words >= 3 and self.profiles[i].variety > 0.3]
        found = sorted({*prose, *self.named(names.TEXT_NAMES, taken)} & set(free))
        if len(found) > 1:  # a "subject" or a "title" of a few fixed values is not the text
            found = [i for i in found if self.profiles[i].variety > 0.3] or found
        found = found or [i for i in unlike_labels if self.profiles[i].words >= 5]
        if not found:
            most = max((self.profiles[i].distinct for i in unlike_labels), default=0)
            found = [i for i in unlike_labels if self.profiles[i].distinct > most / 2]
        if len(found) == 2 and self.table.has_header and len({self.names[i][:-1] for i in found}) == 1:
            return found
        if len(found) != 1:
            cause = f"{self.shown(found)} could each be the text" if found else "no column holds text"
            raise self.problem(cause, "text_columns")
        return found

    def label(self, texts: list[int]) -> list[int]:
        free = [i for i, profile in enumerate(self.profiles) if i not in texts and profile.filled]
        likely = [i for i in self.named(names.LIKELY_LABEL, texts) if i in free]
        likely = likely or [i for i in free if self.names[i].endswith(names.LABEL_ENDINGS)]
        free = [i for i in free if not self.profiles[i].incidental]
        if len(free) > 1:
            usable = [(i, self.profiles[i]) for i in free]
            free = [i for i, p in usable if p.filled > 0.5 and p.distinct > 1 and (p.numeric or p.variety <= 0.75)]
        binary = [i for i in free if self.profiles[i].binary]
        only_number = not self.table.has_header and binary == [i for i in free if self.profiles[i].numeric]
        found = likely or (binary if binary and only_number else free)
        if len(found) > 1:
            raise self.problem(f"{self.shown(found)} could each be the label", "label_column")
        others = [i for i in free if i not in found]
        if found and others:
            self.warnings.append(
                f"{self.table.name}: column {self.shown(found)} is taken for the label, rather than "
                f"{self.shown(others)}. If that is wrong, set label_column."
            )
        return found


def named_columns(table: Table, option: str, wanted: list[str]) -> list[int]:
    """The columns that an option names."""
    return _Chooser(table).require(option, wanted, "," if option == "label_column" else " ")


def choose_columns(table: Table, options: Reading, needs_label: bool = True) -> ChosenColumns:
    chooser = _Chooser(table, [options.group_column, options.time_column])
    texts = chooser.require("text_columns", options.text_columns, " ") if options.text_columns else []
    if len(texts) > 2:
        raise chooser.problem("a model reads one text or a pair, and more are named", "text_columns")
    if options.label_column:
        labels = chooser.require("label_column", [name.strip() for name in options.label_column.split(",")], ",")
    else:
        labels = chooser.label_by_name(texts)
    texts = texts or chooser.texts(labels)
    if len({*texts, *labels}) < len(texts) + len(labels):
        raise chooser.problem("one column is named twice", "text_columns or label_column")
    labels = labels or (chooser.label(texts) if needs_label else [])
    if needs_label and not labels:
        raise chooser.problem("no column holds labels", "label_column")
    return ChosenColumns(texts, labels, chooser.warnings)


def follow_columns(table: Table, first: Table, choice: ChosenColumns, needs_label: bool) -> ChosenColumns:
    """The columns of another file of the same dataset."""
    if table.columns == first.columns or (not table.has_header and len(table.columns) == len(first.columns)):
        return ChosenColumns(choice.texts, choice.labels)
    chooser = _Chooser(table)
    if first.has_header and table.has_header:
        found = {index: chooser.find(first.columns[index]) for index in choice.texts + choice.labels}
        places = {index: place for index, place in found.items() if place is not None}
        has_texts = places.keys() >= set(choice.texts)
        has_labels = places.keys() >= set(choice.labels)
        if not has_texts or (needs_label and not has_labels):
            absent = listed([first.columns[index] for index in found if index not in places])
            raise file_error(table.name, f"it has no column {absent}, which {first.name} has. Name them alike.")
        labels = [places[index] for index in choice.labels] if has_labels else []
        return ChosenColumns([places[index] for index in choice.texts], labels)
    own = choose_columns(table, Reading(), needs_label)
    if len(own.texts) != len(choice.texts):
        raise file_error(table.name, f"its text columns do not match those of {first.name}. Give both the same header.")
    return own
