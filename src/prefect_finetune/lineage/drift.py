"""A batch beside the rows that its model was scored on."""

import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from prefect_finetune.data.similarity import distances, sample, vectors_of
from prefect_finetune.data.tables import read_table
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.batches import Batch, distinct_rows, texts_in
from prefect_finetune.lineage.notes import evaluations_of, read_notes
from prefect_finetune.scores.outcomes import Array
from prefect_finetune.scores.shifts import shift_in_classes, shift_in_values
from prefect_finetune.spec.folds import CROSS_VALIDATION, folds_of, is_too_small_to_decide
from prefect_finetune.spec.references import Drift
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import cached_note

_MOST_ROWS = 2000
_NO_FOLD = -1


def _sample_of(batch: Batch) -> list[int]:
    distinct = distinct_rows(batch.texts)
    return [distinct[place] for place in sample(len(distinct), _MOST_ROWS)]


def _distances(known: Batch, rows: Batch) -> Array:
    return distances(vectors_of(rows.joined), known.joined)


def compare_batches(trained: Batch, scored: Batch, new: Batch, folds: NDArray[np.int64] | None = None) -> Drift:
    """With `folds`, the scored rows start with the trained ones, and each is measured against the other folds."""
    fold_of = np.full(len(scored.texts), _NO_FOLD)
    if folds is not None:
        fold_of[: len(folds)] = folds
    places = np.array(_sample_of(scored))
    before = []
    for fold in np.unique(fold_of[places]):
        known = trained if folds is None else trained.only(np.flatnonzero(folds != fold).tolist())
        before.append(_distances(known, scored.only(places[fold_of[places] == fold].tolist())))

    scored = scored.only(places.tolist())
    new = new.only(_sample_of(new))
    shifts = {"distance": shift_in_values(np.concatenate(before), _distances(trained, new), higher_is_worse=True)}
    if scored.guesses and new.guesses:
        shifts["class_mix"] = shift_in_classes(scored.guesses.classes, new.guesses.classes)
        confidences = (scored.guesses.confidences, new.guesses.confidences)
        shifts["confidence"] = shift_in_values(*confidences, higher_is_worse=False)
    detected = any(each.detected for each in shifts.values())
    return Drift(detected=detected, rows=len(new.texts), scored_rows=len(scored.texts), **shifts)


def _scored_batch(store: Store, dataset: Artifact, split: str, evaluation: Artifact | None) -> Batch:
    kind = kind_of(dataset.as_dataset.info.task)
    guesses = None
    if evaluation and kind.gives_classes:
        guesses = kind.guesses(read_table(store, evaluation, f"predictions/{split}.parquet"))
    return Batch(texts_in(store, dataset, split), guesses)


def _measure(store: Store, model: Artifact, dataset: Artifact, predictions: Artifact) -> Drift:
    info = dataset.as_dataset.info
    trained = Batch(texts_in(store, dataset, "train"))
    new = Batch.predicted(store, predictions)
    evaluations = evaluations_of(store, model, read_notes(store, model.path))
    folded = next((each for each in evaluations if CROSS_VALIDATION in each.as_evaluation.metrics), None)
    if not (folded and is_too_small_to_decide(info)):
        own = next((each for each in evaluations if each.dataset_id == dataset.id), None)
        return compare_batches(trained, _scored_batch(store, dataset, str(info.decision_split), own), new)
    all_rows = store.load(f"datasets/{folded.dataset_id}")
    with tempfile.TemporaryDirectory() as folder:
        folds = folds_of(store.fetch(dataset, Path(folder)), info)
    return compare_batches(trained, _scored_batch(store, all_rows, CROSS_VALIDATION, folded), new, folds)


def drift_of(store: Store, predictions: Artifact) -> Drift | None:
    """None unless the model is a stored one whose scored rows are still there, and it predicts from rows like them."""
    model = store.peek(f"models/{predictions.as_predictions.model}")
    dataset = model and store.peek(f"datasets/{model.as_model.dataset}")
    if not (model and dataset and dataset.as_dataset.info.decision_split):
        return None
    if not kind_of(model.as_model.task).predicts_from_trained_columns:
        return None
    return cached_note(store, predictions.path, "drift", lambda: _measure(store, model, dataset, predictions), Drift)
