"""What a job may need besides its model and its rows: a teacher, reward functions, and general rows."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from prefect_finetune.spec.fields import Group, Names, Text
from prefect_finetune.spec.references import DatasetRef, ModelSource, Record

USUAL_GUARD_MARGIN = 0.02
USUAL_REPLAY_FRACTION = 0.25
REWARDS = (
    "An answer's reward is the sum of these: exact_match, last_number, valid_json, json_fields, chrf, or your own "
    "as FILE.py:FUNCTION."
)
TEACHER = "The teacher is a Hub id, a folder or a stored model (@TAG), and has the same tokenizer as the model."


def _some(names: list[str]) -> list[str]:
    if not names:
        raise ValueError("it names no reward")
    return names


RewardNames = Annotated[Names, AfterValidator(_some)]


class Guarding(Group):
    guard_data: Text | None = Field(
        None,
        description="Also score a language model and its base on these chats or multiple-choice questions. A model "
        "that got worse there is not promoted.",
    )
    guard_margin: float | None = Field(
        None, ge=0, description="A model may lose this much loss or accuracy on guard_data. The default is 0.02."
    )

    @model_validator(mode="after")
    def _a_margin_needs_rows(self) -> Self:
        if self.guard_margin is not None and not self.guard_data:
            raise ValueError("guard_margin: it applies to guard_data. Set that, or leave it out.")
        return self

    @property
    def allowed_loss(self) -> float:
        return USUAL_GUARD_MARGIN if self.guard_margin is None else self.guard_margin


class Replaying(Group):
    replay_data: Text | None = Field(
        None, description="Every step also learns some of these general chats, so that the model forgets less."
    )
    replay_fraction: float | None = Field(
        None, gt=0, le=0.9, description="They make up this share of a step's rows and of its loss. The default is 0.25."
    )

    @model_validator(mode="after")
    def _a_fraction_needs_rows(self) -> Self:
        if self.replay_fraction and not self.replay_data:
            raise ValueError("replay_fraction: it applies to replay_data. Set that, or leave it out.")
        return self


class Judging(Group):
    """What scores the answers to prompts."""

    rewards: RewardNames | None = Field(None, description=REWARDS)
    teacher: Text | None = Field(None, description=TEACHER)


class ExtraInputs(Replaying, Guarding, Judging):
    """These are names. Keys hold the content that they stand for."""


class Rewards(Record):
    names: list[str]
    """As `metrics` takes them. The file of the nth is in the folder n of `artifact`."""
    version: str
    """A digest of their code."""
    artifact: str | None = None


class Replay(Record):
    dataset: DatasetRef
    fraction: float

    @property
    def ratio(self) -> float:
        """Its rows for each of the task's."""
        return self.fraction / (1 - self.fraction)


class Extras(Record):
    teacher: ModelSource | None = None
    rewards: Rewards | None = None
    replay: Replay | None = None

    @property
    def identity(self) -> dict[str, Any]:
        """What keys and a model's id hold of them."""
        named: dict[str, Any] = {}
        if self.teacher:
            named["teacher"] = self.teacher.version
        if self.rewards:
            named["rewards"] = self.rewards.version
        if self.replay:
            named |= {"replay": self.replay.dataset.id, "replay_fraction": self.replay.fraction}
        return named

    @property
    def described(self) -> dict[str, str]:
        """As a report names them."""
        lines = {}
        if self.teacher:
            lines["Teacher"] = self.teacher.name
        if self.rewards:
            lines["Rewards"] = ", ".join(name.rpartition(":")[2] for name in self.rewards.names)
        if self.replay:
            lines["Replayed"] = f"{self.replay.dataset.source}, as {self.replay.fraction:.0%} of each step"
        return lines

    @property
    def artifacts(self) -> list[str]:
        paths = [self.teacher and self.teacher.artifact, self.rewards and self.rewards.artifact]
        return [path for path in paths if isinstance(path, str)]

    def with_teacher(self, locate: Callable[[ModelSource], ModelSource]) -> Self:
        """Return them with the teacher's files where `locate` puts them."""
        return self.model_copy(update={"teacher": locate(self.teacher)}) if self.teacher else self

    @property
    def for_scoring(self) -> Self:
        return self.model_copy(update={"replay": None})


NO_EXTRAS = Extras()
