"""What a run's caps leave for its next attempt, and what to try after each failure. No I/O, for any target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from prefect_finetune.errors import FinetuneError, LimitReached, MachineLost, NoCapacity
from prefect_finetune.formatting import describe_dollars, describe_seconds, shorten
from prefect_finetune.spec.compute import Budget, Compute
from prefect_finetune.spec.fields import seconds_in
from prefect_finetune.spec.plans import Attempt, Offer, Quote, Spend, dollars_of, spend_of

LOSSES_WITHOUT_PROGRESS = 3
_TRIES_OF_THE_LAST_OFFER = 5
_PATIENCE_SECONDS = 1800


@dataclass(frozen=True)
class Retry:
    offer: Quote
    reason: str
    delay: float = 0


@dataclass
class RetryPolicy:
    compute: Compute
    budget: Budget
    offers: Sequence[Quote]
    capacity_seconds: float = 0
    first_progress: tuple[int, int] = (0, 0)
    """As an attempt's `progress`, before the first."""
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def spend(self) -> Spend:
        return spend_of(self.attempts, self.compute)

    def _limits(self, offer: Offer) -> dict[str, float]:
        limits = {}
        duration = self.budget.max_duration
        if duration:
            limits[f"max_duration={duration}"] = seconds_in(duration) - self.spend.machine_seconds
        cost = self.budget.max_cost
        if cost and offer.price:
            left = cost - (dollars_of(self.attempts, offer) or 0)
            limits[f"max_cost={cost:g}"] = left / (offer.price * offer.nodes) * 3600
        return limits

    def seconds_allowed(self, offer: Offer) -> float | None:
        """How long the next attempt may have a machine."""
        return min(self._limits(offer).values(), default=None)

    def patience(self, offer: Quote) -> float:
        """How long an attempt may queue, which is not long if another target's offer is still to be tried."""
        later = self.offers[self.offers.index(offer) :]
        return _PATIENCE_SECONDS if any(each.target != offer.target for each in later) else math.inf

    def after(self, error: FinetuneError, offer: Quote) -> Retry:
        """Return what follows an attempt on this offer which ended in `error`, or raise if the run should end."""
        if isinstance(error, LimitReached):
            raise self._limit_reached(offer) from None
        if isinstance(error, MachineLost):
            retry = Retry(offer, self._after_loss(error))
        elif isinstance(error, NoCapacity):
            retry = self._after_no_capacity(error, offer)
        else:
            raise error
        allowed = self.seconds_allowed(retry.offer)
        if allowed is not None and allowed <= 0:
            raise self._limit_reached(retry.offer) from None
        return retry

    def _limit_reached(self, offer: Offer) -> LimitReached:
        limits = self._limits(offer)
        first = min(limits, key=limits.__getitem__)
        spend = self.spend
        cost = "" if spend.estimated_dollars is None else f" and about {describe_dollars(spend.estimated_dollars)}"
        last = self.attempts[-1]
        remedy = "Raise it, and run again."
        if "model" in last.stored:
            remedy = "The model is stored. Run it again to score it."
        elif last.checkpoint_step:
            remedy = f"Run it again to continue from step {last.checkpoint_step:,}."
        return LimitReached(
            f"Stopped by {first} after {describe_seconds(spend.machine_seconds)}{cost}. {remedy}",
            limit=first.partition("=")[0],
        )

    def _after_loss(self, error: MachineLost) -> str:
        """Return where the next attempt takes up the work."""
        last = self.attempts[-1]
        is_scoring = "model" in last.stored
        progress = [self.first_progress, *(each.progress for each in self.attempts if each.ended == error.name)]
        if len(progress) > LOSSES_WITHOUT_PROGRESS and progress[-1] <= progress[-1 - LOSSES_WITHOUT_PROGRESS]:
            problem = "without a new checkpoint. Set spot=never or lower checkpoint_seconds"
            if is_scoring:
                problem = "while scoring. The model is stored, so set spot=never"
            raise MachineLost(
                f"{error} That is {LOSSES_WITHOUT_PROGRESS} losses in a row {problem}, and run again."
            ) from None
        if is_scoring:
            return "The model is stored, so only scoring is left."
        return f"Resuming from step {last.checkpoint_step:,}." if last.checkpoint_step else "Starting again."

    def _after_no_capacity(self, error: NoCapacity, offer: Quote) -> Retry:
        later = self.offers[self.offers.index(offer) + 1 :]
        if later:
            return Retry(later[0], f"Trying {later[0].name}.")
        # A refusal comes at once, and the last offer's machines may only be busy.
        refused = takewhile(lambda each: each.offer == offer and each.ended == error.name, reversed(self.attempts))
        delay = self.capacity_seconds / _TRIES_OF_THE_LAST_OFFER
        if sum(attempt.waited + delay for attempt in refused) < self.capacity_seconds:
            return Retry(offer, f"Trying again in {describe_seconds(delay)}.", delay)
        raise NoCapacity(
            f"No machine could be had: tried {shorten(', '.join(each.name for each in self.offers), 500)}. {error} "
            "Run again later, allow other machines, or run `prefect-finetune target check`."
        ) from None
