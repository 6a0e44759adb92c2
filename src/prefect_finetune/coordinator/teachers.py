"""Asking a stored or Hub model for labels. It runs as predict/batch does, on the rows that it has not answered yet."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prefect_finetune.data.choices import Choices
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import listed
from prefect_finetune.kinds.base import Kind
from prefect_finetune.spec.plans import Spend
from prefect_finetune.store.replies import Replies, Reply

Row = tuple[str, ...]
Predict = Callable[[dict[str, Any]], tuple[Any, Spend]]
"""From further parameters of predict/batch to the model's own columns, and what they have cost."""
_REPLY_TOKENS = 32


@dataclass(frozen=True)
class Method:
    """How one sort of model is made to choose."""

    question: Any
    """What its replies depend on, besides the model and the row."""
    inputs: Callable[[Row], list[Row]]
    replies: Callable[[Any], list[str]]
    """From the model's columns to one reply for each row."""
    parameters: dict[str, Any]


def own_labels(config: dict[str, Any]) -> list[str]:
    return [str(name) for name in config.get("id2label", {}).values()]


def _predictions(columns: Any) -> list[str]:
    return [each if isinstance(each, str) else "" for each in columns["prediction"].to_pylist()]


def method_for(kind: Kind, config: dict[str, Any], choices: Choices) -> Method:
    if kind.generates:
        return Method(
            question=choices.instructions,
            inputs=lambda row: [("{}\n\nText: {}".format(choices.instructions, "\n".join(row)),)],
            replies=_predictions,
            parameters={"max_new_tokens": _REPLY_TOKENS},
        )
    labels = own_labels(config)
    if not kind.gives_classes or config.get("problem_type") not in (None, "single_label_classification"):
        raise InputError("teacher: it cannot choose one label. Give a classifier, a language model or llm://BLOCK.")
    if set(choices.names) <= set(map(choices.spelled_as, labels)):
        return Method(None, lambda row: [row], _predictions, {"min_confidence": 0})
    entailment = next((name for name in labels if name.lower().startswith("entail")), None)
    if not entailment:
        raise InputError(
            f"labels: the teacher knows only {listed(labels)}. Choose from those, or give a zero-shot teacher, such as "
            "facebook/bart-large-mnli."
        )

    def most_entailed(columns: Any) -> list[str]:
        chances = np.array(columns[f"p({entailment})"]).reshape(-1, len(choices.names))
        return [choices.names[place] for place in chances.argmax(axis=1)]

    return Method(
        question=[choices.names, choices.hypotheses],
        inputs=lambda row: [("\n".join(row), hypothesis) for hypothesis in choices.hypotheses],
        replies=most_entailed,
        parameters={},
    )


def ask_model(method: Method, rows: list[Row], replies: Replies, predict: Predict) -> tuple[list[Reply | None], int]:
    """Return each row's reply, and how many rows had to be asked."""
    missing = [row for row in dict.fromkeys(rows) if not replies.get(row)]
    if missing:
        records = [
            dict(zip(("text", "text_pair"), texts, strict=False)) for row in missing for texts in method.inputs(row)
        ]
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "questions.jsonl")
            file.write_text("".join(f"{json.dumps(record)}\n" for record in records))
            columns, spend = predict({"data": str(file), "text_columns": list(records[0]), **method.parameters})
        dollars = None if spend.estimated_dollars is None else spend.estimated_dollars / len(missing)
        for row, text in zip(missing, method.replies(columns), strict=True):
            replies.add(row, Reply(text=text, seconds=spend.machine_seconds / len(missing), dollars=dollars))
        replies.save()
    return [replies.get(row) for row in rows], len(missing)
