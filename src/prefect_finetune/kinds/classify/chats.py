"""A log of chats whose answers are labels, such as that of a language model which has been classifying."""

from collections.abc import Iterator
from typing import Any

from prefect_finetune.data.reader.records import with_records
from prefect_finetune.data.reader.table import Table, file_error
from prefect_finetune.errors import InputError
from prefect_finetune.kinds.chat.calls import text_of
from prefect_finetune.kinds.chat.messages import ANSWER, find_layout, with_whole_objects
from prefect_finetune.kinds.chat.tools import BadRow
from prefect_finetune.spec.reading import Reading


def as_labelled(table: Table, options: Reading) -> Table:
    """Make the last answer a row's label, and the user's message before it the text. Other tables stay as they are."""
    if options.text_columns or options.label_column or not options.kind:
        return table
    whole = with_whole_objects(table, options)
    layout = find_layout(whole, options)
    if layout is None or layout.is_plain_text or layout.answer is not None:  # that is a column of labels already
        return table

    def records() -> Iterator[tuple[int, Any]]:
        for row, cells in whole.rows():
            try:
                messages = layout.read(cells, set())
            except (BadRow, InputError) as error:
                table.faults[row] = file_error(table.name, str(error), row)
                continue
            answers = [place for place, message in enumerate(messages) if message["role"] == ANSWER]
            end = answers[-1] if answers else len(messages)
            asked = [text_of(message) for message in messages[:end] if message["role"] == "user"]
            yield row, {"text": asked[-1] if asked else "", "label": text_of(messages[end]) if answers else ""}

    return with_records(table, records)
