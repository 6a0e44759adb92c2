"""Rewards: metrics that score a model's samples while it trains."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prefect_finetune.errors import InputError, suggest
from prefect_finetune.formatting import listed
from prefect_finetune.scores.outcomes import Array, Outputs
from prefect_finetune.scores.own import BUILT_IN, Metric, built_in_name, load_metric
from prefect_finetune.spec.extras import Rewards

TRIAL_ROWS = 8
_PARAMETER = "rewards"
_STRAY_ANSWERS = ["", "I am not sure {what} you mean."]
"""A model that has yet to learn writes such things, so a reward must survive them."""


class Task(NamedTuple):
    prompt: str
    """The last message."""
    reference: str | None


class Reply(NamedTuple):
    text: str
    conclusion: str
    """What follows the reasoning, if there is any."""


def load_reward(name: str, folder: Path) -> Metric:
    if not (built_in_name(name) or ":" in name):
        raise InputError(f'rewards: "{name}" is not built in, nor FILE.py:FUNCTION. {suggest(name, BUILT_IN)}')
    return load_metric(name, folder, None, _PARAMETER)


class Rewarder:
    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = metrics

    @classmethod
    def load(cls, rewards: Rewards, folder: Path) -> "Rewarder":
        """`folder` holds the files of their artifact."""
        return cls([load_reward(name, folder / str(number)) for number, name in enumerate(rewards.names)])

    def parts(self, task: Task, replies: Sequence[Reply]) -> dict[str, Array]:
        """Return each named reward of the replies, and NaN where it gives none. Higher is better."""
        count = len(replies)
        parts: dict[str, Array] = {}
        for metric in self._metrics:
            texts = [each.conclusion if metric.is_built_in else each.text for each in replies]
            outputs = Outputs(list(range(count)), [task.prompt] * count, [task.reference] * count, texts)
            for name, values in metric.row_scores(outputs).items():
                if name in parts:
                    raise InputError(f'rewards: two of them are called "{name}". Rename one.')
                if np.isinf(values).any():
                    raise InputError(f"rewards: {name} gave an infinite number. Give a finite one, or None.")
                parts[name] = values
        return parts

    def try_on(self, tasks: Sequence[Task]) -> None:
        """Raise what these rows would raise in training."""
        for task in tasks:
            texts = [task.reference or task.prompt, *_STRAY_ANSWERS]
            self.parts(task, [Reply(text, text) for text in texts])

    def require_references(self, has_references: bool) -> None:
        needing = [each.name for each in self._metrics if each.is_built_in and each.name != "valid_json"]
        if needing and not has_references:
            raise InputError(
                f"rewards: there are no references, which {listed(needing)} would compare the answers with. "
                "Set label_column to their column, or give a reward that needs none."
            )


def total(parts: dict[str, Array], count: int) -> Array:
    """Return the sum for each reply, which is NaN only if it has no reward at all."""
    values = np.array(list(parts.values())).reshape(-1, count)
    return np.where(np.isnan(values).all(axis=0), np.nan, np.nansum(values, axis=0))
