"""TF-IDF on a model's own training rows: its predictions for the scored rows, and the labels that it disputes."""

from typing import Any

import numpy as np

from prefect_finetune.data.tables import dataset_of, read_columns
from prefect_finetune.formatting import shorten
from prefect_finetune.kinds.classify.metrics import one_hot
from prefect_finetune.scores.outcomes import Array
from prefect_finetune.spec.records import SuspectRow
from prefect_finetune.spec.references import DatasetInfo, Record
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import cached_note

_SUSPECTS = 15


class Tfidf(Record):
    guesses: dict[str, list[Any]]
    """By split, a label for each scored row."""
    suspects: list[SuspectRow]


def _guesses(info: DatasetInfo, scores: Array) -> list[Any]:
    names = info.labels
    if not names:
        return list(scores.tolist())
    if info.multi_label:
        return [sorted(names[index] for index in np.flatnonzero(row > 0)) for row in scores]
    return [names[index] for index in scores.argmax(axis=1)]


def _disagreement(info: DatasetInfo, scores: Array, targets: Array) -> Array:
    """Return how firmly each row's label is contradicted. From 1 on, it is worth a person's look."""
    if not info.labels:
        errors = np.abs(scores - targets)
        return np.asarray(errors / (3 * np.sqrt(np.mean(errors**2)) or 1))
    if info.multi_label:
        return np.asarray(2 * (scores * (1 - 2 * targets)).max(axis=1))
    return np.asarray(scores.max(axis=1) - (scores * targets).sum(axis=1))


def _shown(guess: Any) -> str:
    if isinstance(guess, list):
        return ", ".join(guess)
    return guess if isinstance(guess, str) else f"{guess:.4g}"


def _fit(store: Store, trained_on: Artifact, scored: Artifact, balanced: bool) -> Tfidf:
    from prefect_finetune.kinds.classify import tfidf  # scikit-learn is slow to load, and a cached run needs none

    info, scored_info = trained_on.as_dataset.info, scored.as_dataset.info
    *texts, labels = read_columns(store, trained_on, "train.parquet", [*info.text_columns, "label"])
    rows = tfidf.affordable_rows(texts, len(info.labels or [0]))
    *texts, labels = ([column[row] for row in rows] for column in (*texts, labels))
    if info.labels:
        sets = [label if info.multi_label else [label] for label in labels]
        targets = one_hot(sets, {index: index for index in range(len(info.labels))})
    else:
        targets = np.array(labels, float)
    scorer, unseen = tfidf.fit(texts, targets, balanced)

    guesses = {}
    for split in (name for name in scored_info.held_out if scored_info.splits[name].labelled):
        *others, _ = read_columns(store, scored, f"{split}.parquet", [*scored_info.text_columns, "label"])
        guesses[split] = _guesses(info, scorer(others))
    given = targets.toarray() if info.labels else targets
    doubts = _disagreement(info, unseen, given)
    suspects = [
        SuspectRow(
            split="train",
            position=rows[row],
            text=shorten(" || ".join(column[row] for column in texts), 300),
            label=_shown(_guesses(info, given[[row]])[0]),
            suggestion=_shown(_guesses(info, unseen[[row]])[0]),
            disputed_by="TF-IDF",
        )
        for row in np.argsort(-doubts, kind="stable")[:_SUSPECTS]
        if doubts[row] >= 1 and trained_on.id == scored.id
    ]
    return Tfidf(guesses=guesses, suspects=suspects)


def _form(info: DatasetInfo) -> tuple[int, bool, bool]:
    return len(info.text_columns), bool(info.labels), info.multi_label


def tfidf_of(store: Store, evaluation: Artifact) -> Tfidf | None:
    """It learns from the scored dataset's train split, or else from the one that the model was trained on."""
    scored, info = dataset_of(store, evaluation)
    model = store.peek(f"models/{evaluation.as_evaluation.model}")
    trained_on = scored if "train" in info.splits else model and store.peek(f"datasets/{model.as_model.dataset}")
    if not trained_on or _form(trained_on.as_dataset.info) != _form(info):
        return None
    balanced = bool(model and model.as_model.recipe.get("class_weights"))
    name = f"tfidf-{trained_on.id}{'-balanced' if balanced else ''}"
    return cached_note(store, scored.path, name, lambda: _fit(store, trained_on, scored, balanced), Tfidf)
