"""Labelled texts: classes, sets of classes, or numbers."""

import json
import math
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from prefect_finetune.kinds.classify.glue import FIXED_TASKS
from prefect_finetune.kinds.parts import Engine, KindClass, Parts
from prefect_finetune.spec.fields import Group


def _class_weights(text: str) -> str:
    """Return `balanced`, `sqrt`, or the weights as JSON with sorted names."""
    rule = text.strip().lower()
    if rule in ("balanced", "sqrt"):
        return rule
    try:
        pairs = json.loads(text).items() if text.startswith("{") else (each.rsplit("=", 1) for each in text.split(","))
        weights = {name.strip(): float(weight) for name, weight in pairs}
    except (TypeError, ValueError):
        weights = {}
    if not weights or not all(0 < weight < math.inf for weight in weights.values()):
        raise ValueError("give balanced, sqrt, or positive weights such as spam=5,ham=1")
    return json.dumps(weights, sort_keys=True, ensure_ascii=False)


ClassWeights = Annotated[
    str,
    BeforeValidator(lambda value: json.dumps(value) if isinstance(value, dict) else value),
    AfterValidator(_class_weights),
]


class Classifying(Group):
    label_smoothing: float | None = Field(
        None, ge=0, lt=1, description="Spread this share of each label over all classes, such as 0.1."
    )
    class_weights: ClassWeights | None = Field(
        None,
        description="With balanced, every class counts equally in the loss, and sqrt goes halfway there. You can "
        "also give weights, as in spam=5,ham=1.",
    )
    head: Literal["random", "probe"] | None = Field(
        None,
        description="With probe, the head starts as a linear model that is fitted on the frozen base, which suits few "
        "rows for each class. By default, a new head starts at random.",
    )


class Deciding(Group):
    """What a classifier answers."""

    top_k: int | None = Field(None, ge=1, description="Add columns for this many of a classifier's likeliest labels.")
    min_confidence: float | None = Field(
        None,
        ge=0,
        le=1,
        description="A classifier gives no prediction for a row where its confidence is below this. The default is the "
        "model's own threshold, if it has one.",
    )


def _kind() -> KindClass:
    from prefect_finetune.kinds.classify.kind import ClassifyKind

    return ClassifyKind


def _engine() -> Engine:
    from prefect_finetune.kinds.classify.engine.running import ENGINE

    return ENGINE


PARTS = Parts(
    task="text",
    variants=("classification", "multilabel", "regression"),
    fixed_tasks=tuple(FIXED_TASKS),
    recipe=Classifying,
    predicting=Deciding,
    load_kind=_kind,
    load_engine=_engine,
)
