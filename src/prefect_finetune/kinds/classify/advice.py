"""The recipe that `finetune/auto` gives a classifier or a regressor."""

import math
from functools import partial
from typing import Any

import numpy as np

from prefect_finetune.data.profile import Profile
from prefect_finetune.kinds.classify.checks import IMBALANCE
from prefect_finetune.kinds.sizing import (
    BATCH_SIZE,
    LORA_FROM,
    Allowance,
    BaseModel,
    method_choices,
    model_choice,
    rate,
    size_run,
    whole_length,
)
from prefect_finetune.spec.records import Choice

# The best of each list comes first. Models that were trained to embed sentences learn from few rows.
_SMALL_ENGLISH = [
    BaseModel("sentence-transformers/all-MiniLM-L12-v2", 33e6, 21e6, 512),
    BaseModel("sentence-transformers/all-MiniLM-L6-v2", 23e6, 11e6, 512),
]
_SMALL_MULTILINGUAL = [BaseModel("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 118e6, 21e6, 512)]
_MPNET = BaseModel("sentence-transformers/all-mpnet-base-v2", 109e6, 85e6, 512)
_MODERNBERT = BaseModel("answerdotai/ModernBERT-base", 149e6, 110e6, 4096)
_XLM_ROBERTA = BaseModel("FacebookAI/xlm-roberta-base", 278e6, 85e6, 512)

_RATES = {15e6: 2e-4, 40e6: 1.5e-4, 150e6: 5e-5, math.inf: 2e-5}
"""By the most active parameters that each is for."""
_TRAVEL = 0.015
"""The rate times the steps that a new head needs, for each doubling of the classes."""
_FEWEST_EPOCHS, _MOST_EPOCHS = 4, 25
_SIGHTINGS = 100
"""How often training should meet the rarest class of imbalanced data."""


def _full_rate(model: BaseModel) -> float:
    return next(lr for most, lr in _RATES.items() if model.active <= most)


def _models(profile: Profile) -> tuple[list[BaseModel], str]:
    rows_per_class = profile.rows / len(profile.info.labels or "ab")
    if not profile.is_english:
        return [*([_XLM_ROBERTA] if rows_per_class >= 500 else []), *_SMALL_MULTILINGUAL], "text that is not English"
    if np.quantile(profile.tokens, 0.75) > _MPNET.longest:
        return [_MODERNBERT, _MPNET, *_SMALL_ENGLISH], "long English text"
    return [_MPNET, *_SMALL_ENGLISH], "English text"


def _rare_rows(profile: Profile) -> int | None:
    """Return the rows of the rarest class, if it is far rarer than the others."""
    counts = [count for count in profile.audit.classes.get("train", ()) if count]
    most = profile.rows if profile.info.multi_label else max(counts, default=0)
    return min(counts) if counts and most > IMBALANCE * min(counts) else None


def _for_rare_classes(profile: Profile) -> list[Choice]:
    if not (rare := _rare_rows(profile)):
        return []
    reason = f"The rarest class has {rare:,} of {profile.rows:,} rows, and would otherwise be ignored."
    return [Choice(name="class_weights", value="sqrt", reason=reason)]


def _steps(profile: Profile, model: BaseModel, batch_size: int = BATCH_SIZE) -> int:
    epoch, classes = math.ceil(profile.rows / batch_size), max(2, len(profile.info.labels or ()))
    usual_rate = rate(model, _full_rate(model), lora=model.active >= LORA_FROM)
    for_the_head = round(_TRAVEL * math.log2(classes) / usual_rate)
    for_the_rare = math.ceil(_SIGHTINGS / max(rare, 10)) * epoch if (rare := _rare_rows(profile)) else 0
    return max(_FEWEST_EPOCHS * epoch, for_the_rare, min(for_the_head, _MOST_EPOCHS * epoch))


def usual_values(profile: Profile, model: BaseModel, batch_size: int, lora: bool) -> dict[str, Any]:
    return {
        "max_steps": _steps(profile, model, batch_size),
        "lr": rate(model, _full_rate(model), lora),
        "max_length": whole_length(profile, model),
    }


def advise(profile: Profile, allowance: Allowance, given: BaseModel | None) -> list[Choice]:
    models, suits = _models(profile)
    model, sizes = size_run(profile, allowance, [given] if given else models, partial(_steps, profile), shortest=128)
    return [
        *([] if given else [model_choice(model, suits, allowance)]),
        *method_choices(model, _full_rate(model)),
        *sizes,
        *_for_rare_classes(profile),
    ]
