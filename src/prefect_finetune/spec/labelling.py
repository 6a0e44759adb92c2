"""What is kept about a dataset that a teacher has labelled."""

from pydantic import Field

from prefect_finetune.formatting import describe_dollars, describe_figures
from prefect_finetune.spec.references import Figures, Record


class Labelling(Record):
    teacher: str
    rows: int
    """Of the data, with a text."""
    model_labelled: int
    labelled_by_people: int
    unusable: int
    """Rows without a person's label for which the teacher gave none of the labels. They are left out."""
    asked: int
    """The texts that this run put to the teacher. The other answers were cached."""
    labels: dict[str, int]
    """The model-labelled rows of each class."""
    teacher_scores: Figures = Field(default_factory=dict)
    """On the rows that people have labelled."""
    seconds_per_row: float | None = None
    dollars_per_row: float | None = None
    """Over all its answers for these rows, whichever run paid for them."""
    output: str | None = None
    guesses: list[str | None] = Field(default_factory=list, exclude_if=lambda guesses: not guesses)
    """The teacher's answer for each row that people have labelled, by its `idx`."""

    def facts(self) -> dict[str, str]:
        unusable = f", and {self.unusable:,} got no usable answer" if self.unusable else ""
        scores = {name: value for name, value in self.teacher_scores.items() if name != "rows"}
        parts = [f"{describe_figures(scores)} on people's labels"] if scores else []
        if self.seconds_per_row:
            parts.append(f"{self.seconds_per_row:.3g} s a row")
        if self.dollars_per_row is not None:
            parts.append(f"{describe_dollars(1000 * self.dollars_per_row)} for 1,000 rows")
        labels = f"{self.model_labelled:,} rows are model-labelled, people labelled {self.labelled_by_people:,}"
        return {"Labels": labels + unusable, "Teacher": f"{self.teacher}: {'; '.join(parts)}"}


def labelling_path(dataset_id: str) -> str:
    return f"notes/datasets/{dataset_id}/labelling.json"
