"""What a linear model on the frozen base has made of a dataset. Training finds it, and reports read it."""

from prefect_finetune.keys import digest
from prefect_finetune.spec.references import DatasetSchema, Record


class Probe(Record):
    guesses: dict[str, list[int]]
    """By split, a class for each labelled row. A training row's comes from a fit without its fold."""
    doubts: list[float]
    """For each training row, how much likelier that guess is than its label."""


def is_one_class_of_a_text(schema: DatasetSchema) -> bool:
    return bool(schema.labels) and not schema.multi_label and len(schema.text_columns) == 1


def note_name(base_version: str) -> str:
    return f"probe-{digest(base_version)[:32]}"
