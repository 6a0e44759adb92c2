"""Which of a target's machines fit a job and its budget."""

import math
from typing import Any

from prefect_finetune.formatting import describe_dollars, describe_seconds
from prefect_finetune.launch.cuda import OTHER_BUILD, is_before_turing
from prefect_finetune.planning.memory import Machine
from prefect_finetune.spec.compute import Budget, Compute
from prefect_finetune.spec.jobs import Execution
from prefect_finetune.spec.plans import Offer, Quote, is_gpu

_WITHOUT_BF16 = ("T4", "T4g", "RTX 2080", "GTX")


def machine_of(offer: Offer, execution: Execution, deepspeed: bool) -> Machine:
    """The offer as the engine will find it. A rehearsal is sized for real GPUs where the offer has them."""
    compute = execution.compute
    on_gpus = bool(compute.gpus) and bool(offer.gpu or not execution.rehearsal)
    gpu = offer.gpu or compute.gpu_type or ""
    old = is_before_turing(gpu) or any(is_gpu(name, gpu) for name in _WITHOUT_BF16)
    bf16 = not old if on_gpus else offer.cpu_bf16
    ram = offer.ram_mib(compute.gpus or 0)
    return Machine(
        compute.ranks, on_gpus, bf16, offer.gpu_memory_mib, ram, deepspeed, compute.nodes, execution.rehearsal
    )


def rejection_reason(offer: Offer, compute: Compute, budget: Budget) -> str | None:
    """Why the offer will not do, or None if it will."""
    gpus = compute.gpus or 0
    if offer.obstacle:
        return offer.obstacle
    if offer.gpus is not None and offer.gpus < gpus:
        return f"it has {offer.gpus} of the {gpus} GPUs asked for"
    if offer.most_nodes is not None and offer.most_nodes < compute.nodes:
        return f"the target has {offer.most_nodes} of the {compute.nodes} nodes asked for"
    if compute.gpu_type and offer.gpu and not (offer.scheduler_names_gpus or is_gpu(compute.gpu_type, offer.gpu)):
        return f"its GPU is {offer.gpu} and gpu_type is {compute.gpu_type}"
    if budget.spot != "auto" and offer.spot is not (budget.spot == "only"):
        market = {True: "spot", False: "not spot", None: "not known to be spot or not"}[offer.spot]
        return f"it is {market} and spot is {budget.spot}"
    return _price_problem(offer, budget)


def _price_problem(offer: Offer, budget: Budget) -> str | None:
    if not (budget.max_cost or budget.max_price):
        return None
    cap = "max_cost" if budget.max_cost else "max_price"
    if offer.price is None:
        return f"{cap} cannot be checked, as its price is unknown: {offer.unpriced_because}"
    if offer.may_cost_more:
        return f"{cap} would not bind, as it may cost more than its price: {offer.may_cost_more}"
    if budget.max_price and offer.price > budget.max_price:
        return f"it costs {describe_dollars(offer.price)} an hour and max_price is {budget.max_price:g}"
    idle = offer.dollars(offer.idle_seconds) or 0
    if budget.max_cost and idle >= budget.max_cost:
        return f"its idle time alone costs {describe_dollars(idle)} and max_cost is {budget.max_cost:g}"
    return None


def quote(offer: Offer, seconds: float | None, basis: str, **known: Any) -> Quote:
    made = Quote(**dict(offer), estimated_seconds=None if seconds is None else round(seconds), basis=basis, **known)
    rent = None if seconds is None else offer.dollars(seconds + offer.idle_seconds)
    if rent is None:
        return made
    return made.model_copy(update={"estimated_dollars": round(rent + made.transfer_dollars, 4)})


def cheapest_first(quotes: list[Quote]) -> list[Quote]:
    """Sort one target's offers by the hourly price, which is a fact, and those of several by the estimated total.

    A target's idle machines come before those that it would have to rent. Unknown prices come last.
    """

    def rank(quote: Quote) -> tuple[float, ...]:
        price = math.inf if quote.price is None else quote.price
        if quote.target:
            unestimated = math.inf if price else quote.transfer_dollars
            total = unestimated if quote.estimated_dollars is None else quote.estimated_dollars
            return total, price, quote.estimated_seconds or math.inf
        return not quote.warm, price, quote.estimated_dollars or 0, quote.gpus or 0, quote.vcpus or 0, not quote.spot

    return sorted(quotes, key=rank)


def offer_notes(first: Quote, compute: Compute, budget: Budget, max_seconds: float | None) -> list[str]:
    """What a person might not expect of the offer that will be tried first."""
    gpus = compute.gpus or 0
    notes = []
    if first.warm:
        notes.append(f"{first.instance} is idle and already paid for, so it is used before another is rented.")
    if first.may_cost_more:
        notes.append(f"It may cost more: {first.may_cost_more}. With max_price or max_cost it is passed over.")
    if first.idle_seconds and (first.gpus or 0) > gpus:
        notes.append(f"gpus={gpus} rents {first.instance}, a {first.gpus}-GPU machine: all of it is paid for.")
    if first.idle_seconds:
        extras = "Disks, addresses and traffic" if first.egress_price is None else "Disks, addresses and uploads"
        notes.append(
            f"The total includes {first.idle_seconds / 60:.0f} machine-minutes of booting and of idling "
            f"before scale-in. {extras} are not included."
        )
    if gpus and compute.gpu_type and not first.gpu:
        notes.append("This machine's GPU is not known yet, so gpu_type is checked when the job starts.")
    if gpus and not first.gpu_memory_mib:
        notes.append("This machine's GPU memory is not known yet, so whether the job fits is checked when it starts.")
    if gpus and is_before_turing(first.gpu or compute.gpu_type or ""):
        notes.append(f"torch's default build does not support this GPU. For its machine or image, {OTHER_BUILD}.")
    if first.notice_seconds and (first.save_seconds or 0) > first.notice_seconds:
        notes.append(
            f"This machine gives {describe_seconds(first.notice_seconds)} of notice, which is too short for a "
            "checkpoint. If it is taken away, the run resumes from the last one on the timer."
        )
    over_cost = budget.max_cost and (first.estimated_dollars or 0) > budget.max_cost
    if over_cost or (max_seconds and (first.estimated_seconds or 0) > max_seconds):
        cap = "max_cost" if over_cost else "max_duration"
        notes.append(f"The estimate is over {cap}: expect a checkpoint and a stop. A later run continues from there.")
    return notes
