"""Multiple-choice questions. A model is given the question alone, and the right choice is its answer."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from string import ascii_uppercase

from prefect_finetune.data.examples import as_list, asked_columns, columns_called, joined
from prefect_finetune.data.names import plain
from prefect_finetune.data.reader.table import OR_TRANSFORM, Table, as_cell, file_error
from prefect_finetune.data.summary import RowLog, Tally, data_rows
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.spec.reading import Reading

_QUESTIONS = ("question", "prompt", "goal", "query", "instruction", "ctx")
_LISTS = ("choices", "choicestext", "options", "endings")
_ONE_CHOICE = re.compile(r"[a-h]|(choice|option|sol)[a-h0-9]")
_ANSWERS = ("answer", "answerkey", "label", "gold", "correct")
_DRESSED_NAME = re.compile(r"\(?([a-h]|\d)(?:[).]|\.0+)")
"""Such as (b), b. or 2.0."""
_SAMPLE_ROWS = 500

Naming = Callable[[list[str]], list[str]]
"""From a row's choices to what its answer would call each."""
_NAMINGS: dict[str, Naming] = {
    "the right choice itself": lambda choices: choices,
    "its place from 0": lambda choices: [str(place) for place in range(len(choices))],
    "its place from 1": lambda choices: [str(place + 1) for place in range(len(choices))],
    "its letter": lambda choices: list(ascii_uppercase[: len(choices)]),
}


@dataclass(frozen=True)
class Layout:
    question: list[int]
    choices: list[int]
    """One column of lists, or one for each choice."""
    answer: int
    naming: Naming = list

    def choices_in(self, cells: list[str]) -> list[str]:
        if len(self.choices) == 1:
            return [as_cell(each).strip() for each in as_list(cells[self.choices[0]]) or ()]
        given = [cells[index].strip() for index in self.choices]
        while given and not given[-1]:
            given.pop()
        return given

    def right_choice(self, cells: list[str]) -> str | None:
        choices = self.choices_in(cells)
        names = [name.casefold() for name in self.naming(choices)]
        answer = cells[self.answer].strip().casefold()
        dressed = _DRESSED_NAME.fullmatch(answer)
        if dressed and answer not in names:
            answer = dressed[1]
        return choices[names.index(answer)] if answer in names else None


def _with_naming(table: Table, layout: Layout) -> Layout | None:
    """Find the one way in which the answers name their choices."""
    sample = [cells for _, cells in islice(data_rows(table, Tally()), _SAMPLE_ROWS)]
    readings = {name: list(map(replace(layout, naming=each).right_choice, sample)) for name, each in _NAMINGS.items()}
    fits = {name: sum(map(bool, reading)) for name, reading in readings.items()}
    best = [name for name in fits if fits[name] == max(fits.values()) > 0.9 * len(sample)]
    if any(readings[name] != readings[best[0]] for name in best):
        problem = f"{quoted(table.columns[layout.answer])} could hold {' or '.join(best)}."
        raise file_error(table.name, f"{problem} Write the answers as letters, from A. {OR_TRANSFORM}")
    return replace(layout, naming=_NAMINGS[best[0]]) if best else None


def choice_columns(table: Table) -> list[int]:
    """Return one column of lists, or else one for each choice, in the order of their names."""
    single = {plain(name): index for index, name in enumerate(table.columns) if _ONE_CHOICE.fullmatch(plain(name))}
    return columns_called(table, _LISTS)[:1] or [single[name] for name in sorted(single) if len(single) > 1]


def _require_no_gap(table: Table, choices: list[int]) -> None:
    marks = "".join(plain(table.columns[index])[-1] for index in choices)
    if len(choices) > 1 and not any(order.startswith(marks) for order in ("abcdefgh", "0123456789", "123456789")):
        shown = listed([table.columns[index] for index in choices])
        raise file_error(table.name, f"a column is missing among its choices, {shown}. Add it, or rename them.")


def find_layout(table: Table, options: Reading) -> Layout | None:
    """Choices that the user has made part of the prompt are ordinary text."""
    question, answer = asked_columns(table, options)
    question = question or columns_called(table, _QUESTIONS)[:1]
    answer = answer or columns_called(table, _ANSWERS)[:1]
    choices = choice_columns(table)
    if not (question and answer and choices) or set(choices) & {*question, *answer}:
        return None
    layout = _with_naming(table, Layout(question, choices, answer[0]))
    if options.text_columns and not layout:
        return None
    _require_no_gap(table, choices)
    if not layout:
        raise file_error(
            table.name,
            f"{quoted(table.columns[answer[0]])} does not name a row's choices, by their text, letter or place. "
            f"Correct it, or set text_columns to {quoted(table.columns[question[0]])} to leave the choices out.",
        )
    return layout


def _require_layout(table: Table, options: Reading) -> Layout:
    layout = find_layout(table, options)
    if not layout:
        problem = f"its columns ({listed(table.columns, 30)}) hold no answered questions with choices."
        raise file_error(table.name, f"{problem} Give it the first file's layout.")
    return layout


def columns(table: Table, options: Reading) -> tuple[list[int], list[int]]:
    layout = _require_layout(table, options)
    return layout.question, [layout.answer]


def rows(table: Table, options: Reading, log: RowLog) -> Iterator[tuple[int, str, str]]:
    layout = _require_layout(table, options)
    for row, cells in log.rows(table, [*layout.question, *layout.choices, layout.answer]):
        question = joined(cells, layout.question)
        choices = list(dict.fromkeys(layout.choices_in(cells)))
        right = layout.right_choice(cells)
        if not question:
            log.skipped.add("has no question", table.name, row)
        elif len(choices) < 2 or not all(choices):
            log.skipped.add("has an empty choice, or only one", table.name, row)
        elif not right:
            log.skipped.add("has an answer that is none of its choices", table.name, row)
        else:
            yield (
                row,
                json.dumps([{"role": "user", "content": question, "choices": choices}], ensure_ascii=False),
                right,
            )
