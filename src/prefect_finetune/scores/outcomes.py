"""What a model gave for each scored row, read back from its evaluation."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import pyarrow.parquet as pq

from prefect_finetune.scores.rouge import rouge_l
from prefect_finetune.spec.references import ANSWERS_FILE, DatasetInfo, Objective
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import fetched, read_json


@dataclass(frozen=True)
class Outcomes:
    """Classes are tuples of names. For a language model, `truth` is a row's weight and `guess` its figure."""

    objective: Objective
    rows: list[int]
    texts: list[str]
    truth: list[Any]
    guess: list[Any]

    def constant(self, labels: list[Any]) -> Self:
        """Those of always giving the most common of these labels, or their mean."""
        answer = (
            fmean(labels)
            if self.objective.labels is None
            else max(sorted(set(labels)), key=Counter(labels).__getitem__)
        )
        return replace(self, guess=[answer] * len(self.rows))


def _columns(store: Store, artifact: Artifact, name: str, columns: list[str]) -> dict[str, list[Any]]:
    with fetched(store, artifact, name) as file:
        table = pq.read_table(file, columns=columns)
    return dict((table.filter(table["label"].is_valid()) if "label" in columns else table).to_pydict())


def _comparable(value: Any) -> Any:
    return tuple(sorted(value)) if isinstance(value, list) else (value,) if isinstance(value, str) else value


def dataset_of(store: Store, evaluation: Artifact) -> tuple[Artifact, DatasetInfo]:
    dataset = store.load(f"datasets/{evaluation.details['dataset']}")
    return dataset, DatasetInfo.model_validate(dataset.details["info"])


def read_outcomes(store: Store, evaluation: Artifact, split: str, metric: str, of_base: bool = False) -> Outcomes:
    """`of_base`: those of a language model's base, which is scored beside it."""
    dataset, info = dataset_of(store, evaluation)
    if not info.is_chat:
        names = ["idx", *info.text_columns, "label", "prediction"]
        rows, *texts, truth, guess = _columns(store, evaluation, f"predictions/{split}.parquet", names).values()
        joined = [" || ".join(parts) for parts in zip(*texts, strict=True)]
        return Outcomes(info, rows, joined, list(map(_comparable, truth)), list(map(_comparable, guess)))
    if metric == "rouge_l":
        answers = read_json(store, evaluation, ANSWERS_FILE)[split]
        overlap = [rouge_l(each["base_answer" if of_base else "answer"], each["reference"]) for each in answers]
        rows, prompts = ([each[name] for each in answers] for name in ("idx", "prompt"))
        return Outcomes(info, rows, prompts, [1] * len(rows), overlap)
    file = f"{'baseline' if of_base else 'predictions'}/{split}.parquet"
    places, tokens, losses = _columns(store, evaluation, file, ["row", "tokens", "loss"]).values()
    numbers, prompts = _columns(store, dataset, f"{split}.parquet", ["idx", "prompt"]).values()
    questions = [json.loads(prompts[place])[-1]["content"] for place in places]
    return Outcomes(info, [numbers[place] for place in places], questions, tokens, losses)


def training_labels(store: Store, dataset: Artifact, info: DatasetInfo) -> list[Any]:
    labels, names = _columns(store, dataset, "train.parquet", ["label"])["label"], info.labels
    if names is None:
        return labels
    return [tuple(sorted(names[index] for index in (each if info.multi_label else [each]))) for each in labels]
