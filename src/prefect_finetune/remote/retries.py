"""A run's attempts: what they have cost, and what to try after each kind of failure. No I/O, for any target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from prefect_finetune.errors import FinetuneError, LimitReached, MachineLost, NoCapacity, OutOfMemory, TooLarge
from prefect_finetune.formatting import describe_dollars, describe_seconds, shorten
from prefect_finetune.spec.fields import seconds_in
from prefect_finetune.spec.parameters import Budget, Compute
from prefect_finetune.spec.plans import Attempt, Offer, Quote, Spend

LOSSES_WITHOUT_PROGRESS = 3
_TRIES_OF_THE_LAST_OFFER = 5
_PATIENCE_SECONDS = 1800


@dataclass(frozen=True)
class NextAttempt:
    offer: Offer
    micro_batch_tokens: int
    delay: float = 0
    reason: str = ""


def _transfer_dollars(offer: Offer) -> float:
    return offer.transfer_dollars if isinstance(offer, Quote) else 0


@dataclass
class RetryPolicy:
    compute: Compute
    budget: Budget
    offers: Sequence[Offer]
    capacity_seconds: float = 0
    first_progress: tuple[int, int] = (0, 0)
    """As an attempt's `progress`, before the first."""
    longest_row: int | None = None
    """Without it, running out of memory ends the run."""
    batch_size: int | None = None
    attempts: list[Attempt] = field(default_factory=list)

    def _dollars(self, upcoming: Offer | None = None) -> float | None:
        """Each kind of machine that ran is charged its idle time once, and again after each loss of it.

        Every attempt reads the store afresh.
        """
        costs, warm = [], None
        for attempt in self.attempts:
            if attempt.seconds:
                idle = 0 if attempt.offer == warm else attempt.offer.idle_seconds
                costs += [attempt.offer.dollars(attempt.seconds + idle), _transfer_dollars(attempt.offer)]
                warm = None if attempt.ended == MachineLost.__name__ else attempt.offer
        if upcoming:
            costs += [0 if upcoming == warm else upcoming.dollars(upcoming.idle_seconds), _transfer_dollars(upcoming)]
        return None if None in costs else math.fsum(cost or 0 for cost in costs)

    @property
    def spend(self) -> Spend:
        seconds, dollars = math.fsum(attempt.seconds for attempt in self.attempts), self._dollars()
        compute = self.compute
        return Spend(
            machine_seconds=round(seconds, 1),
            gpu_seconds=round(seconds * (compute.gpus or 0) * compute.nodes, 1),
            estimated_dollars=None if dollars is None else round(dollars, 4),
        )

    def _limits(self, offer: Offer) -> dict[str, float]:
        limits = {}
        if duration := self.budget.max_duration:
            limits[f"max_duration={duration}"] = seconds_in(duration) - self.spend.machine_seconds
        if (cost := self.budget.max_cost) and offer.price:
            limits[f"max_cost={cost:g}"] = (cost - (self._dollars(offer) or 0)) / (offer.price * offer.nodes) * 3600
        return limits

    def seconds_allowed(self, offer: Offer) -> float | None:
        """How long the next attempt may have a machine."""
        return min(self._limits(offer).values(), default=None)

    def patience(self, offer: Offer) -> float:
        """How long an attempt may queue, which is not long if another target's offer is still to be tried."""
        later = self.offers[self.offers.index(offer) :]
        return _PATIENCE_SECONDS if any(each.target != offer.target for each in later) else math.inf

    def first(self) -> NextAttempt:
        return NextAttempt(self.offers[0], self.compute.micro_batch_tokens)

    def after(self, error: FinetuneError) -> NextAttempt:
        """Return the attempt that follows one which ended in `error`, or raise if the run should end."""
        last = self.attempts[-1]
        again = NextAttempt(last.offer, last.micro_batch_tokens)
        if isinstance(error, LimitReached):
            raise self._limit_reached(last.offer) from None
        if isinstance(error, TooLarge):
            raise OutOfMemory(str(error)) from None
        if isinstance(error, MachineLost):
            upcoming = self._after_loss(again, error)
        elif isinstance(error, NoCapacity):
            upcoming = self._after_no_capacity(again, error)
        elif isinstance(error, OutOfMemory) and self.longest_row:
            upcoming = self._after_out_of_memory(self.longest_row, again, error)
        else:
            raise error
        if (allowed := self.seconds_allowed(upcoming.offer)) is not None and allowed <= 0:
            raise self._limit_reached(upcoming.offer) from None
        return upcoming

    def _limit_reached(self, offer: Offer) -> LimitReached:
        limits, spend, last = self._limits(offer), self.spend, self.attempts[-1]
        cost = "" if spend.estimated_dollars is None else f" and about {describe_dollars(spend.estimated_dollars)}"
        first = min(limits, key=limits.__getitem__)
        remedy = "Raise it, and run again."
        if "model" in last.stored:
            remedy = "The model is stored. Run it again to score it."
        elif last.checkpoint_step:
            remedy = f"Run it again to continue from step {last.checkpoint_step:,}."
        return LimitReached(
            f"Stopped by {first} after {describe_seconds(spend.machine_seconds)}{cost}. {remedy}",
            limit=first.partition("=")[0],
        )

    def _after_loss(self, again: NextAttempt, error: MachineLost) -> NextAttempt:
        last = self.attempts[-1]
        is_scoring = "model" in last.stored
        progress = [self.first_progress, *(each.progress for each in self.attempts if each.ended == error.kind)]
        if len(progress) > LOSSES_WITHOUT_PROGRESS and progress[-1] <= progress[-1 - LOSSES_WITHOUT_PROGRESS]:
            problem = "without a new checkpoint. Set spot=never or lower checkpoint_seconds"
            if is_scoring:
                problem = "while scoring. The model is stored, so set spot=never"
            raise MachineLost(
                f"{error} That is {LOSSES_WITHOUT_PROGRESS} losses in a row {problem}, and run again."
            ) from None
        if is_scoring:
            return replace(again, reason="The model is stored, so only scoring is left.")
        step = last.checkpoint_step
        return replace(again, reason=f"Resuming from step {step:,}." if step else "Starting again.")

    def _after_no_capacity(self, again: NextAttempt, error: NoCapacity) -> NextAttempt:
        if later := self.offers[self.offers.index(again.offer) + 1 :]:
            return replace(again, offer=later[0], reason=f"Trying {later[0].name}.")
        # A refusal comes at once, and the last offer's machines may only be busy.
        refused = list(takewhile(lambda a: (a.offer, a.ended) == (again.offer, error.kind), reversed(self.attempts)))
        delay = self.capacity_seconds / _TRIES_OF_THE_LAST_OFFER
        if sum(attempt.waited + delay for attempt in refused) < self.capacity_seconds:
            return replace(again, delay=delay, reason=f"Trying again in {describe_seconds(delay)}.")
        raise NoCapacity(
            f"No machine could be had: tried {shorten(', '.join(offer.name for offer in self.offers), 500)}. {error} "
            "Run again later, allow other machines, or run `prefect-finetune target check`."
        ) from None

    def _after_out_of_memory(self, row: int, again: NextAttempt, error: OutOfMemory) -> NextAttempt:
        # A budget above what one rank's share of a batch can hold would be halved to no effect.
        share = math.ceil(self.batch_size / self.compute.ranks) * row if self.batch_size else math.inf
        if isinstance(again.offer, Quote) and again.offer.layout:  # the engine may have chosen less than it was allowed
            share = min(share, again.offer.layout.micro_batch_tokens)
        if again.micro_batch_tokens <= row:
            raise OutOfMemory(
                f"{error} Even {again.micro_batch_tokens:,} tokens at a time do not fit. "
                "Lower max_length, set gradient_checkpointing=true or strategy=fsdp, "
                "or choose a smaller model or a machine with more memory."
            ) from None
        tokens = max(row, int(min(again.micro_batch_tokens, share)) // 2)
        return replace(again, micro_batch_tokens=tokens, reason=f"Trying micro_batch_tokens={tokens}, same batch.")
