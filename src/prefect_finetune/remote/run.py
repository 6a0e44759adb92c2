"""One run as its coordinator holds it."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.remote.retries import RetryPolicy
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.parameters import Budget
from prefect_finetune.spec.plans import Attempt, Spend
from prefect_finetune.spec.records import Advice
from prefect_finetune.targets.base import Target
from prefect_finetune.work import SelfTest, Work

W = TypeVar("W", bound=Work, covariant=True)
_LONGEST_RENT = "72h"


@dataclass(frozen=True)
class Run(Generic[W]):
    work: W
    parameters: Group
    target: Target
    store: FinetuneStore
    attempts: list[Attempt] = field(default_factory=list)
    """Filled in as they are made. All that a run does shares its caps."""
    advice: Advice | None = None
    """How finetune/auto came to these parameters."""
    is_recorded: bool = True
    """Whether the scores go into the model's lineage. A tag's holder may be scored on rows that it has learned."""

    @property
    def budget(self) -> Budget:
        asked = self.parameters.part(Budget)
        if self.target.rents_machines and not asked.max_duration:
            return asked.model_copy(update={"max_duration": _LONGEST_RENT})
        return asked

    @property
    def spend(self) -> Spend:
        return RetryPolicy(self.work.execution.compute, self.budget, [], attempts=self.attempts).spend

    @property
    def shows_offers(self) -> bool:
        """Whether the time and the cost are shown first. Nobody knows them for a recipe that auto has chosen."""
        return self.target.is_remote or bool(self.budget.confirm or self.advice) or isinstance(self.work, SelfTest)
