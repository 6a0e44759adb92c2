"""The recipe that `finetune/auto` gives a classifier or a regressor."""

import math
from statistics import median_low

import numpy as np

from prefect_finetune.data.profile import Profile
from prefect_finetune.formatting import counted
from prefect_finetune.kinds.classify.checks import IMBALANCE
from prefect_finetune.kinds.classify.probe import is_one_class_of_a_text
from prefect_finetune.kinds.sizing import LORA_FROM, Allowance, BaseModel, RecipeRules, rate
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

_RATES = {15e6: 2e-4, 40e6: 1.5e-4, 150e6: 5e-5}
"""Of small models, by the most active parameters that each is for."""
_TRAVEL = 0.015
"""The rate times the steps that a new head needs, for each doubling of the classes."""
_SIGHTINGS = 100
"""How often training should meet the rarest class of imbalanced data."""
_FEW_ROWS = 32
"""For each class."""


def _usual_class(profile: Profile) -> int:
    """Return the rows of the median class."""
    return median_low([count for count in profile.audit.classes.get("train", ()) if count] or [profile.rows])


def _rare_rows(profile: Profile) -> int | None:
    """Return the rows of the rarest class, if it is far rarer than the others."""
    counts = [count for count in profile.audit.classes.get("train", ()) if count]
    most = profile.rows if profile.info.multi_label else max(counts, default=0)
    return min(counts) if counts and most > IMBALANCE * min(counts) else None


class _ClassifyRules(RecipeRules):
    def models(self, profile: Profile, allowance: Allowance) -> tuple[list[BaseModel], str]:
        models, suits = super().models(profile, allowance)
        rows_per_class = profile.rows / (len(profile.info.labels or ()) or 2)
        if not profile.is_english and rows_per_class >= 500:
            return [_XLM_ROBERTA, *models], suits
        if profile.is_english and np.quantile(profile.tokens, 0.75) > _MPNET.longest:
            return [_MODERNBERT, *models], "long English text"
        return models, suits

    def full_rate(self, model: BaseModel) -> float:
        return next((lr for most, lr in _RATES.items() if model.active <= most), self.lr)

    def steps(self, profile: Profile, model: BaseModel, batch_size: int) -> int:
        classes = max(2, len(profile.info.labels or ()))
        usual_rate = rate(model, self.full_rate(model), lora=model.active >= LORA_FROM)
        for_the_head = round(_TRAVEL * math.log2(classes) / usual_rate)
        steps = self._within_epochs(for_the_head, profile, batch_size)
        if rare := _rare_rows(profile):
            epochs = math.ceil(_SIGHTINGS / max(rare, 10))
            return max(steps, epochs * math.ceil(profile.rows / batch_size))
        return steps

    def advise(self, profile: Profile, allowance: Allowance, given: BaseModel | None) -> list[Choice]:
        rows = _usual_class(profile)
        if rows <= _FEW_ROWS and is_one_class_of_a_text(profile.info) and not (given and given.active >= LORA_FROM):
            reason = f"A class has about {counted(rows, 'row')}, which is too few to teach a random head."
            choices = _FEW_LABELS.advise(profile, allowance, given)
            choices.append(Choice(name="head", value="probe", reason=reason))
        else:
            choices = super().advise(profile, allowance, given)
        if rare := _rare_rows(profile):
            reason = f"The rarest class has {rare:,} of {profile.rows:,} rows, and would otherwise be ignored."
            choices.append(Choice(name="class_weights", value="sqrt", reason=reason))
        return choices


class _FewLabelRules(RecipeRules):
    def full_rate(self, model: BaseModel) -> float:
        return self.lr if model.active <= 40e6 else self.lr / 3


# These take the averaging layer, and so start as good as their probe.
_FEW_LABELS = _FewLabelRules(
    english=_SMALL_ENGLISH,
    multilingual=_SMALL_MULTILINGUAL,
    lr=1e-4,
    fewest_steps=0,
    epochs=(6, 6),
    shortest=128,
)
RULES = _ClassifyRules(
    english=[_MPNET, *_SMALL_ENGLISH],
    multilingual=_SMALL_MULTILINGUAL,
    lr=2e-5,
    fewest_steps=0,
    epochs=(4, 25),
    shortest=128,
)
