"""Cross-validation in the store: all labelled rows as one split, and an evaluation of them from the folds' answers."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prefect_finetune.data.families import families
from prefect_finetune.data.tables import families_file, read_table
from prefect_finetune.data.writing import contents
from prefect_finetune.errors import InputError
from prefect_finetune.keys import folds_key
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.baselines import ScoredSplit
from prefect_finetune.spec.folds import ANSWERS_FILE, CROSS_VALIDATION, FOLDS, folds_of
from prefect_finetune.spec.groups import GROUPS_FILE
from prefect_finetune.spec.manifests import DatasetDetails
from prefect_finetune.spec.references import DATASET_FILE, DatasetRef, Split
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import look_up, point

_ROWS_FILE = f"{CROSS_VALIDATION}.parquet"
_PREDICTED = ["label", "prediction", "confidence"]


def _labelled(table: pa.Table) -> pa.Table:
    return table.filter(table["label"].is_valid())


def is_split_by_time(store: Store, dataset: DatasetRef) -> bool:
    artifact = store.load(f"datasets/{dataset.id}")
    return GROUPS_FILE in artifact.manifest.files and "time" in read_table(store, artifact, GROUPS_FILE).column_names


def _publish_rows(store: Store, dataset: Artifact) -> Artifact:
    info = dataset.as_dataset.info
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as output:
        source = store.fetch(dataset, Path(scratch))
        if len(set(folds_of(source, info))) < FOLDS:
            raise InputError(f"cross_validate: the training rows make fewer than {FOLDS} groups. Set it to false.")
        splits = filter(None, ["train", info.decision_split])
        rows = _labelled(pa.concat_tables(pq.read_table(source / f"{split}.parquet") for split in splits))
        rows = rows.drop_columns("idx").append_column("idx", pa.array(np.arange(len(rows))))
        folder = Path(output)
        pq.write_table(rows, folder / _ROWS_FILE)
        family = families(contents(folder / _ROWS_FILE, kind_of(info.task)))
        pq.write_table(pa.table({"family": family}), folder / families_file(CROSS_VALIDATION))
        info = info.model_copy(update={"splits": {CROSS_VALIDATION: Split(rows=len(rows), labelled=len(rows))}})
        (folder / DATASET_FILE).write_text(info.model_dump_json(indent=1), encoding="utf-8")
        details = DatasetDetails(info=info, source=f"all labelled rows of dataset {dataset.id}")
        return store.publish("dataset", files_in(folder), details)


def cross_validated_rows(store: Store, dataset: DatasetRef) -> DatasetRef:
    key = folds_key(dataset.id)
    rows = look_up(store, [key]).artifact
    if rows is None:
        if is_split_by_time(store, dataset):
            raise InputError("cross_validate: with time_column, a fold would learn from later rows. Leave it out.")
        rows = _publish_rows(store, store.load(f"datasets/{dataset.id}"))
        point(store, key, rows)
    return DatasetRef(id=rows.id, uri=rows.uri, cached=True, info=rows.as_dataset.info)


def publish_cross_validation(store: Store, rows: DatasetRef, folds: list[Artifact], evaluation: Artifact) -> Artifact:
    """The folds' models have answered the training rows, and `evaluation` has the stored model's held-out rows."""
    answers = pa.concat_tables(read_table(store, fold, ANSWERS_FILE) for fold in folds).sort_by("position")
    parts = [answers.select(_PREDICTED)]
    held_out = ScoredSplit(store, evaluation)
    if held_out.info.decision_split:
        scored = _labelled(read_table(store, evaluation, f"predictions/{held_out.name}.parquet"))
        parts.append(scored.select(_PREDICTED).cast(parts[0].schema))
    table = read_table(store, store.load(f"datasets/{rows.id}"), _ROWS_FILE).drop_columns("label")
    for name, column in zip(_PREDICTED, pa.concat_tables(parts).columns, strict=True):
        table = table.append_column(name, column)

    kind = kind_of(rows.info.task)
    metrics, baseline = kind.score_predictions(rows.info, table)
    changes = {"dataset": rows.id, "predictions": {CROSS_VALIDATION: len(table)}}
    changes |= {"metrics": {CROSS_VALIDATION: metrics}, "baseline": {CROSS_VALIDATION: baseline}}
    details = evaluation.as_evaluation.model_copy(update=changes)
    with tempfile.TemporaryDirectory() as output:
        folder = Path(output)
        (folder / "predictions").mkdir()
        pq.write_table(table, folder / "predictions" / _ROWS_FILE)
        (folder / "metrics.json").write_text(details.model_dump_json(indent=1))
        return store.publish("evaluation", files_in(folder), details)
