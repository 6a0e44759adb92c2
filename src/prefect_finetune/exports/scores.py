"""An export beside its model: the rows that both are run over, their paired scores, and the decision."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from prefect_finetune.errors import DamagedArtifact, ExportRefused, InputError
from prefect_finetune.formatting import describe_interval
from prefect_finetune.kinds import kind_of, reader_of
from prefect_finetune.scores.resampling import difference
from prefect_finetune.spec.exports import RUNTIMES, Exported, Exporting, ExportScores
from prefect_finetune.spec.manifests import DatasetDetails, EvaluationDetails
from prefect_finetune.spec.references import DatasetRef, Figures, Split, direction
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import fetched, files_in


def held_out_rows(store: Store, dataset_id: str, count: int, scratch: Store) -> DatasetRef:
    """Put a sample of a dataset's scored rows into a store on this machine."""
    try:
        dataset = store.load(f"datasets/{dataset_id}")
    except DamagedArtifact as error:
        raise DamagedArtifact(f"An export is scored on its model's rows, and {error}. Download them again.") from None
    info = dataset.as_dataset.info
    if audit := dataset.as_dataset.audit:  # a dataset of an earlier version may name other metrics
        info = kind_of(info.task).with_metrics(info, audit)
    split = info.decision_split
    if not split:
        raise InputError("model: its data has no labelled held-out rows to score an export on. Train with some.")
    name = f"{split}.parquet"
    with fetched(store, dataset, name) as file:
        table = pq.read_table(file)
        rows = table.filter(table["label"].is_valid())
        rows = rows.take(np.sort(np.random.RandomState(0).permutation(len(rows))[:count]))
        pq.write_table(rows, file)
        info = info.model_copy(update={"splits": {split: Split(rows=len(rows), labelled=len(rows))}})
        sample = scratch.publish("dataset", {name: file}, DatasetDetails(info=info))
    return DatasetRef(id=sample.id, uri=sample.uri, info=info)


def _as_evaluation(scratch: Store, rows: DatasetRef, folder: Path, scores: Figures) -> Artifact:
    details = EvaluationDetails(
        dataset=rows.id,
        model=folder.name,
        task=rows.info.task,
        metrics=dict.fromkeys(rows.info.splits, scores),
        baseline={},
        predictions=dict.fromkeys(rows.info.splits, rows.info.rows),
        precision="fp32",
    )
    return scratch.publish("evaluation", files_in(folder), details)


def paired_scores(
    scratch: Store, rows: DatasetRef, folder: Path, found: Exported, min_confidence: float | None = None
) -> ExportScores:
    """`folder` and `found` are what the export job left and returned."""
    split = str(rows.info.decision_split)
    kind = kind_of(rows.info.task)
    metrics = rows.info.metrics
    if kind.export_format == "gguf":  # whatever the model was trained for, the job took the loss of answers
        kind = reader_of(kind.inputs)
        metrics = ["loss"]
    export = _as_evaluation(scratch, rows, folder / "export", found.export.scores)
    original = _as_evaluation(scratch, rows, folder / "original", found.original.scores)

    differences = {}
    for metric in metrics:
        own, other = (kind.outcomes(scratch, each, split, metric) for each in (export, original))
        if own.is_defined(metric) and other.is_defined(metric):
            paired = difference(metric, own, other)
            differences[metric] = {"difference": paired.candidate - paired.rival, "interval": list(paired.interval)}
        else:
            differences[metric] = {"difference": None, "interval": None}
    own, other = (kind.outcomes(scratch, each, split, metrics[0]) for each in (export, original))
    changed = own.differs_from(other, metrics[0])
    coverage = None
    if min_confidence is not None:
        answers, answered = (kind.confidences(scratch, each, split) >= min_confidence for each in (export, original))
        changed = (answers != answered) | (changed & answers)
        coverage = {"original": answered.mean(), "export": answers.mean()}
    return ExportScores(
        split=split,
        rows=len(own.rows),
        original=found.original,
        export=found.export,
        differences=differences,
        unit=float(np.std(own.truth)) if metrics[0] == "rmse" else 1,
        rows_changed=int(changed.sum()) if found.rows_changed is None else found.rows_changed,
        coverage=coverage,
        rows_with_tools=found.rows_with_tools,
    )


def require_faithful(scores: ExportScores, options: Exporting) -> None:
    """Refuse an export that scores worse than allowed, or that differs from its model in more than rounding."""
    (metric, paired), *_ = scores.differences.items()
    own = scores.export.scores[metric]
    other = scores.original.scores[metric]
    runtime = RUNTIMES[str(options.format)]
    changed = f"{scores.rows_changed:,} of {scores.rows:,} rows"
    remedy = "Serve what `pull --merge` writes instead."
    if options.quantize != "none":
        remedy = "Quantise it less or not at all, or raise max_loss."
    if own is None and other is not None:
        problem = f"its {metric} is undefined, and the model's is {other:.3f}"
    elif -direction(metric) * (paired["difference"] or 0) > options.allowed_loss * scores.unit + 1e-12:
        problem = (
            f"its {metric} is {own:.3f} against the model's {other:.3f} on {scores.rows:,} rows, a difference of "
            f"{paired['difference']:+.3f} (95% interval {describe_interval(paired['interval'], signed=True)}), "
            f"and max_loss is {options.allowed_loss:g}"
            + ("" if scores.unit == 1 else f" of the labels' standard deviation, {scores.unit:.4g}")
        )
    # A model that has learned little scores much the same when it is broken, so these two look at the rows.
    elif options.format == "gguf" and scores.rows_changed - scores.rows_with_tools > scores.rows / 2:
        problem = f"{changed} get other prompt tokens than in training"
        remedy = "Upgrade llama.cpp, or use vLLM."
    elif options.format == "onnx" and options.quantize == "none" and scores.rows_changed > scores.rows / 50 + 1:
        problem = f"{changed} come out otherwise than with the model, which rounding does not explain"
    else:
        return
    raise ExportRefused(f"The export is refused: in {runtime}, {problem}. {remedy}")
