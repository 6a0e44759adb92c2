"""Label Studio's tasks, which hold each annotator's results beside the data."""

from collections.abc import Iterator
from typing import Any

from prefect_finetune.data.reader.records import with_records
from prefect_finetune.data.reader.table import Table, as_cell

_ANSWERS = ("choices", "rating", "number")


def annotations_in(items: list[Any]) -> list[list[Any]]:
    """Return the results of each annotator of a task, the ground truth first."""
    kept = [each for each in items if isinstance(each, dict) and not each.get("was_cancelled")]
    results = (each.get("result") or [] for each in sorted(kept, key=lambda each: not each.get("ground_truth")))
    return [each if isinstance(each, list) else [each] for each in results]


def value_of(result: Any) -> dict[str, Any]:
    value = result.get("value") if isinstance(result, dict) else None
    return value if isinstance(value, dict) else {}


def _annotations(task: dict[str, Any]) -> list[list[Any]]:
    items = task.get("annotations")
    return annotations_in(items) if isinstance(items, list) and isinstance(task.get("data"), dict) else []


def _answers(task: dict[str, Any]) -> dict[str, Any]:
    """Return what was chosen for the whole text, by the name of each question."""
    answers = {}
    for result in next(iter(_annotations(task)), []):
        value = value_of(result)
        for key in _ANSWERS:
            if key in value and "start" not in value:
                answers[as_cell(result.get("from_name")) or "label"] = value[key]
    return answers


def with_answers(table: Table) -> Table:
    """Give each question of an export a column, beside those of its data. Any other table stays as it is."""
    tasks = table.objects
    if not (tasks and "annotations" in table.columns):
        return table
    answers = [pair for _, task in tasks() for pair in _answers(task).items()]
    if not answers:
        return table
    takes_several = {name for name, value in answers if isinstance(value, list) and len(value) > 1}
    warning = f"{table.name}: of a task's several annotations, the ground truth or else the first is read."
    if warning not in table.warnings and any(_annotations(task)[1:] for _, task in tasks()):
        table.warnings.append(warning)

    def records() -> Iterator[tuple[int, Any]]:
        for row, task in tasks():
            data = task.get("data")
            record = dict(data) if isinstance(data, dict) else {}
            for name, value in _answers(task).items():
                is_single = isinstance(value, list) and name not in takes_several
                record[name] = next(iter(value), None) if is_single else value
            yield row, record

    made = with_records(table, records)
    made.likely_labels = list(dict.fromkeys(name for name, _ in answers))
    return made
