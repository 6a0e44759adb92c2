"""A classifier's baselines: their predictions for the scored rows, and the labels that they dispute."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from prefect_finetune.data.tables import dataset_of, read_columns
from prefect_finetune.formatting import shorten
from prefect_finetune.kinds.classify.metrics import one_hot
from prefect_finetune.kinds.classify.probe import Probe, note_name
from prefect_finetune.scores.outcomes import Array
from prefect_finetune.spec.folds import CROSS_VALIDATION, folds_of
from prefect_finetune.spec.labelling import Labelling, labelling_path
from prefect_finetune.spec.records import SuspectRow
from prefect_finetune.spec.references import DatasetInfo, Record
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import cached_note

_SUSPECTS = 15
_PROBES_DOUBT = 0.1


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
    with tempfile.TemporaryDirectory() as folder:
        folds = folds_of(store.fetch(trained_on, Path(folder)), info)
    scorer, unseen = tfidf.fit(texts, targets, balanced, folds[rows])

    guesses = {}
    for split in (name for name in scored_info.held_out if scored_info.splits[name].labelled):
        *others, _ = read_columns(store, scored, f"{split}.parquet", [*scored_info.text_columns, "label"])
        scores = scorer(others)
        if split == CROSS_VALIDATION:
            scores[rows] = unseen
        guesses[split] = _guesses(info, scores)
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


def fitted_tfidf(store: Store, trained_on: Artifact, scored: Artifact, recipe: dict[str, Any]) -> Tfidf:
    """It weighs the classes if the model's recipe does."""
    balanced = bool(recipe.get("class_weights"))
    name = f"tfidf-{trained_on.id}{'-balanced' if balanced else ''}"
    return cached_note(store, scored.path, name, lambda: _fit(store, trained_on, scored, balanced), Tfidf)


def tfidf_of(store: Store, evaluation: Artifact) -> Tfidf | None:
    """It learns from the scored dataset's train split, or else from the one that the model was trained on."""
    scored, info = dataset_of(store, evaluation)
    model = store.peek(f"models/{evaluation.as_evaluation.model}")
    trained_on = scored if "train" in info.splits else model and store.peek(f"datasets/{model.as_model.dataset}")
    if not trained_on or _form(trained_on.as_dataset.info) != _form(info):
        return None
    return fitted_tfidf(store, trained_on, scored, model.as_model.recipe if model else {})


def _probe_of(store: Store, evaluation: Artifact, split: str | None = None) -> tuple[Artifact, Probe] | None:
    """Return the dataset that the model was trained on and its probe, if those are the rows that were scored."""
    model = store.peek(f"models/{evaluation.as_evaluation.model}")
    dataset = model and store.peek(f"datasets/{model.as_model.dataset}")
    if not (model and dataset and (dataset.id == evaluation.dataset_id or split == CROSS_VALIDATION)):
        return None
    name = note_name(model.as_model.base_model)
    probe: Probe | None = cached_note(store, dataset.path, name, lambda: None, Probe, write=False)
    return (dataset, probe) if probe else None


def probe_guesses(store: Store, evaluation: Artifact, split: str) -> list[str]:
    found = _probe_of(store, evaluation, split)
    if not found:
        return []
    dataset, probe = found
    info = dataset.as_dataset.info
    splits = filter(None, ["train", info.decision_split]) if split == CROSS_VALIDATION else [split]
    return [(info.labels or [])[guess] for each in splits for guess in probe.guesses[each]]


def probe_suspects(store: Store, evaluation: Artifact) -> list[SuspectRow]:
    found = _probe_of(store, evaluation)
    if not found:
        return []
    dataset, probe = found
    info = dataset.as_dataset.info
    names = info.labels or []
    texts, labels = read_columns(store, dataset, "train.parquet", [*info.text_columns, "label"])
    return [
        SuspectRow(
            split="train",
            position=row,
            text=shorten(texts[row], 300),
            label=names[labels[row]],
            suggestion=names[probe.guesses["train"][row]],
            disputed_by="the probe",
        )
        for row in np.argsort(probe.doubts, kind="stable")[::-1][:_SUSPECTS].tolist()
        if probe.doubts[row] >= _PROBES_DOUBT
    ]


def teacher_guesses(store: Store, evaluation: Artifact, split: str, rows: list[int]) -> list[list[str]]:
    """A row to which the teacher gave no usable answer has no class, and so counts as wrong."""
    labelling = store.read_as(labelling_path(str(evaluation.dataset_id)), Labelling)
    if not (labelling and labelling.guesses and split == "validation"):
        return []
    return [list(filter(None, [labelling.guesses[row]])) for row in rows]
