"""The review task: a sheet of rows for a person to label."""

from collections import Counter

import pyarrow as pa

from prefect_finetune.data.names import REVIEW_COLUMNS
from prefect_finetune.data.outputs import Destination
from prefect_finetune.errors import InputError
from prefect_finetune.lineage.batches import Batch, texts_in
from prefect_finetune.lineage.columns import trained_columns, trained_label_column
from prefect_finetune.lineage.review import pick_rows
from prefect_finetune.run import Run
from prefect_finetune.spec.jobs import PredictJob
from prefect_finetune.spec.records import Review
from prefect_finetune.spec.references import PredictionsRef
from prefect_finetune.tasks.base import step
from prefect_finetune.tasks.predict import write_table


@step("review")
def review(run: Run[PredictJob], predictions: PredictionsRef, rows: int, output: Destination) -> Review:
    """The sheet has the column names of the model's own data, so that the two can be trained on together."""
    store = run.store.opened
    model = store.load(f"models/{run.job.model.version}")
    dataset = store.load(f"datasets/{model.as_model.dataset}")
    info = dataset.as_dataset.info
    splits = [name for name, split in info.splits.items() if split.labelled]
    labelled = Batch([row for split in splits for row in texts_in(store, dataset, split)])
    batch = Batch.predicted(store, store.load(f"predictions/{predictions.id}"))
    picked = pick_rows(batch, labelled, rows)
    if not picked:
        raise InputError("data: every row is in the model's own data, so there is none to review. Give other rows.")

    chosen = batch.only(list(picked))
    assert chosen.guesses
    names = [*(trained_columns(store, run.job.model) or ()), trained_label_column(store, model) or "label"]
    if len(names) != len(info.text_columns) + 1 or any(name.isdecimal() or name in REVIEW_COLUMNS for name in names):
        names = [*run.job.dataset.info.text_columns, "label"]
    to_fill = [*map(list, zip(*chosen.texts, strict=True)), pa.nulls(len(picked), pa.string())]
    confidences = chosen.guesses.confidences.round(3)
    beside = [chosen.guesses.classes, confidences, list(picked.values()), [place + 1 for place in picked]]
    write_table(pa.table([*to_fill, *beside], names=[*names, *REVIEW_COLUMNS]), output)
    return Review(rows=len(picked), output=output.place, picked_as=Counter(picked.values()))
