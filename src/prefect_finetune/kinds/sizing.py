"""Choosing a base model, a length and a number of steps that fit the time there is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from prefect_finetune.data.profile import Profile
from prefect_finetune.formatting import counted
from prefect_finetune.spec.compute import Budget
from prefect_finetune.spec.fields import seconds_in
from prefect_finetune.spec.records import Choice

BATCH_SIZE = 16
_TRAINING_SHARE = 0.5
"""Of the time. The rest is for starting, scoring, and a machine that is slower than assumed."""
_EVALUATIONS = 6
_FEWEST_ROWS_TO_SET_ASIDE = 2000
LORA_FROM = 600e6
"""In active parameters."""
_USUAL_LORA_RATE = 2e-4
_HIGHEST_LORA_RATE = 1e-3
_SHORTEST_LENGTH = 128
"""Rows cost by their own length, so a higher limit costs nothing, and later rows may be longer."""
_USEFUL_STEPS = 300
"""On a GPU, a model is chosen if this many fit, so that more rows never bring a worse one."""
_MIB_BESIDE_WEIGHTS = 5 * 1024


class BaseModel(NamedTuple):
    name: str
    parameters: float
    active: float
    """Those that take part in every token's arithmetic."""
    longest: int


class Card(NamedTuple):
    """A GPU. The defaults stand for one of which nothing is known."""

    name: str = "GPU"
    memory_mib: int = 15 * 1024
    flops: float = 1.8e13

    def holds(self, model: BaseModel) -> bool:
        """A large model is trained by LoRA, with its weights in 16 bits."""
        return 2 * model.parameters / 2**20 + _MIB_BESIDE_WEIGHTS <= self.memory_mib


@dataclass(frozen=True)
class Allowance:
    """It assumes one card or two cores whatever the run has, so the choices do not depend on the number of GPUs."""

    card: Card | None
    seconds: float

    @classmethod
    def of(cls, budget: Budget, card: Card | None) -> Self:
        """The price is an assumed one, since the choices should not change with the market."""
        dollars_an_hour = max(1.5, card.flops / 3e13) if card else 0.1
        caps = []
        if budget.max_duration:
            caps.append(seconds_in(budget.max_duration))
        if budget.max_cost:
            caps.append(3600 * budget.max_cost / dollars_an_hour)
        return cls(card, min(caps, default=4 * 3600 if card else 1200))

    def steps(self, model: BaseModel, tokens_per_row: float, batch_size: int) -> int:
        """Return how many fit. A step costs its matrix products, and the optimizer's pass over every weight."""
        flops = 6 * model.active * batch_size * tokens_per_row * (1 + tokens_per_row / 1500)
        seconds = max(flops / self.card.flops, 0.04) if self.card else flops / 1.3e11 + model.parameters * 3e-9
        return max(1, int(self.seconds * _TRAINING_SHARE / seconds))

    def __str__(self) -> str:
        machine = f"one {self.card.name}" if self.card else "two cores"
        return f"{counted(math.ceil(self.seconds / 60), 'minute')} on {machine}"


def whole_length(profile: Profile, model: BaseModel) -> int:
    """Return a length at which no row should be cut, if the model can read that much."""
    return min(model.longest, max(_SHORTEST_LENGTH, 32 * math.ceil(1.25 * float(profile.tokens.max()) / 32)))


def rate(model: BaseModel, full_rate: float, lora: bool) -> float:
    """LoRA needs about ten times the rate of training all weights, and a large model needs the usual one."""
    if not lora:
        return full_rate
    return max(full_rate, _USUAL_LORA_RATE) if model.active >= LORA_FROM else min(10 * full_rate, _HIGHEST_LORA_RATE)


def size_run(
    profile: Profile,
    allowance: Allowance,
    models: list[BaseModel],
    wanted: Callable[[BaseModel], int],
    shortest: int,
    batch_size: int,
) -> tuple[BaseModel, list[Choice]]:
    """Take the first model that fits, or else the last. To save time, cut rows to `shortest`, and then drop steps."""

    scoring = (profile.info.rows - profile.rows) / batch_size / 3  # in steps, whose backward pass is two thirds

    def affordable(model: BaseModel, length: int) -> int:
        steps = allowance.steps(model, float(profile.tokens.clip(max=length).mean()), batch_size)
        return max(math.ceil(steps / 2), round(steps - 2 * scoring))  # after the last step, and once stored

    def fits(model: BaseModel) -> bool:
        length = whole_length(profile, model)
        if not allowance.card:
            return affordable(model, length) >= wanted(model)
        steps = allowance.steps(model, float(profile.tokens.clip(max=length).mean()), batch_size)
        return allowance.card.holds(model) and steps >= _USEFUL_STEPS

    model = next(filter(fits, models), models[-1])
    length = whole_length(profile, model)
    enough = min(wanted(model), _USEFUL_STEPS) if allowance.card else wanted(model)
    while length > shortest and affordable(model, length) < enough:
        length = max(shortest, length - 32)
    steps = min(wanted(model), affordable(model, length))

    whole = (profile.tokens <= length).mean()
    epochs = steps / math.ceil(profile.rows / batch_size)
    cause = ""
    if length < whole_length(profile, model):
        cause = f"; more would not fit {allowance}"
    elif length == model.longest:
        cause = "; the model reads no more"
    why = f"as many as fit {allowance}" if steps < wanted(model) else "enough for data of this size"
    keeps_best = profile.rows >= _FEWEST_ROWS_TO_SET_ASIDE and epochs > 1
    evaluations = _EVALUATIONS if keeps_best else min(_EVALUATIONS, math.ceil(0.1 * steps / scoring))
    every = math.ceil(steps / evaluations)
    choices = [
        Choice(name="max_length", value=length, reason=f"About {whole:.0%} of the rows fit whole{cause}."),
        Choice(name="max_steps", value=steps, reason=f"That is {epochs:.2g} passes over {profile.rows:,} rows, {why}."),
        Choice(
            name="eval_steps", value=every, reason=f"There is time for {counted(evaluations, 'evaluation')} on the way."
        ),
    ]
    if keeps_best:
        choices.append(
            Choice(name="keep", value="best", reason="There are enough rows to set some aside for choosing.")
        )
    return model, choices


@dataclass(frozen=True, kw_only=True)
class RecipeRules:
    """The rules by which a kind's recipe follows from its data. The best of each list of models comes first."""

    english: list[BaseModel]
    multilingual: list[BaseModel]
    lr: float
    fewest_steps: int
    epochs: tuple[int, int]
    """The fewest and the most."""
    batch_size: int = BATCH_SIZE
    shortest: int = 512
    """Rows are cut no further than this to save time."""

    def models(self, profile: Profile, allowance: Allowance) -> tuple[list[BaseModel], str]:
        """Return the models to choose from, and the text that they are for."""
        return (self.english, "English text") if profile.is_english else (self.multilingual, "text that is not English")

    def full_rate(self, model: BaseModel) -> float:
        """Return the rate for training all weights."""
        return self.lr

    def steps(self, profile: Profile, model: BaseModel, batch_size: int) -> int:
        return self._within_epochs(self.fewest_steps, profile, batch_size)

    def _within_epochs(self, steps: int, profile: Profile, batch_size: int) -> int:
        fewest, most = (count * math.ceil(profile.rows / batch_size) for count in self.epochs)
        return max(fewest, min(steps, most))

    def method(self, model: BaseModel) -> list[Choice]:
        size = f"{model.parameters / 1e6:,.0f} million parameters"
        is_large = model.active >= LORA_FROM
        method = "would need much memory without LoRA" if is_large else "is small enough to train whole"
        suits = "LoRA" if is_large else "a model of this size"
        return [
            Choice(name="lora_rank", value=16 if is_large else 0, reason=f"A model of {size} {method}."),
            Choice(name="lr", value=rate(model, self.full_rate(model), is_large), reason=f"It suits {suits}."),
        ]

    def usual_values(self, profile: Profile, model: BaseModel, batch_size: int, lora: bool) -> dict[str, float]:
        """Return what `advise` would choose if time were no limit."""
        return {
            "max_steps": self.steps(profile, model, batch_size),
            "lr": rate(model, self.full_rate(model), lora),
            "max_length": whole_length(profile, model),
        }

    def advise(self, profile: Profile, allowance: Allowance, given: BaseModel | None) -> list[Choice]:
        """Choose a recipe for this data, and a base model unless one is given."""
        models, suits = self.models(profile, allowance)
        wanted = partial(self.steps, profile, batch_size=self.batch_size)
        model, sizes = size_run(
            profile, allowance, [given] if given else models, wanted, self.shortest, self.batch_size
        )
        choices = [*self.method(model), *sizes]
        if given:
            return choices
        reason = f"Of the models for {suits}, it is the best for {allowance}."
        return [Choice(name="model", value=model.name, reason=reason), *choices]
