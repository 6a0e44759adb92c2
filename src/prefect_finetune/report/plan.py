"""A run's plan and its attempts in words, for the terminal and the UI alike."""

from collections import Counter

from prefect.artifacts import create_markdown_artifact

from prefect_finetune.formatting import (
    bullets,
    counted,
    describe_dollars,
    describe_mib,
    describe_seconds,
    literal,
    table,
)
from prefect_finetune.spec.plans import Attempt, Layout, Plan, Quote, describe_parts, describe_rejected

_SHOWN_OF_A_CLOUD = 4


def describe_quote(quote: Quote) -> str:
    return (
        f"{quote.name}, price per hour {describe_dollars(quote.price)}, estimated time "
        f"{describe_seconds(quote.estimated_seconds)}, estimated total {describe_dollars(quote.estimated_dollars)}"
    )


def attempt_rows(attempts: list[Attempt]) -> list[dict[str, str]]:
    return [
        {
            "attempt": str(number),
            "machine": attempt.offer.name,
            "per hour": describe_dollars(attempt.offer.price),
            "waited": describe_seconds(attempt.waited),
            "ran": describe_seconds(attempt.seconds),
            "ended": attempt.ended,
            "reason": attempt.reason,
        }
        for number, attempt in enumerate(attempts, start=1)
    ]


def plan_facts(plan: Plan) -> dict[str, str]:
    lines = {"Target": f"{plan.target}, " + (counted(plan.gpus, "GPU") if plan.gpus else "no GPU")}
    if plan.nodes > 1:
        lines["Target"] += f" on each of {plan.nodes} nodes"
    if plan.cached:
        lines["Cached"] = ", ".join(f"{name} {'yes' if hit else 'no'}" for name, hit in plan.cached.items())
    if not plan.has_work:
        return lines | {"Work": "none, so no machine would start"}
    if plan.steps is None:
        return lines
    resumed = f", from the checkpoint of step {plan.resumes_from_step:,}" if plan.resumes_from_step else ""
    lines["Work"] = f"{counted(plan.steps, 'step')}{resumed}, then scoring" if plan.steps else "scoring"
    if "predictions" in plan.cached:
        lines["Work"] = "predicting" + (
            f", after {plan.resumes_from_row:,} finished rows" if plan.resumes_from_row else ""
        )
    if memory := plan.memory:
        where = "on each GPU" if plan.gpus else "in each process"
        lines["Layout"] = str(plan.offers[0].layout)
        lines["Memory"] = f"about {describe_mib(memory.total_mib)} {where}: {describe_parts(memory)}"
        lines["RAM"] = f"about {describe_mib(memory.ram_mib)} on a machine"
        lines["Disk"] = f"about {describe_mib(plan.offers[0].disk_needed_mib)} on a machine"
        if plan.steps:
            lines["Checkpoint"] = f"about {describe_seconds(plan.offers[0].save_seconds)} to write and upload"
    if plan.offers and plan.offers[0].egress_price is not None:
        first = plan.offers[0]
        lines["Transfer"] = (
            f"about {describe_mib(first.transfer_mib)} leaves the store, at an egress_price of "
            f"${first.egress_price:g} a GB: {describe_dollars(first.transfer_dollars)}"
        )
    return lines


def _strategy(layout: Layout) -> str:
    return layout.strategy if layout.offload == "none" else f"{layout.strategy} + offload"


def _shown(plan: Plan) -> list[Quote]:
    """A catalogue has hundreds of offers, so the table has the first few of each cloud."""
    seen: Counter[tuple[str | None, str | None]] = Counter()
    shown = []
    for offer in plan.offers:
        seen[offer.target, offer.cloud] += 1
        if offer.zones or seen[offer.target, offer.cloud] <= _SHOWN_OF_A_CLOUD or not offer.qualifier:
            shown.append(offer)
    return shown


def offer_rows(plan: Plan) -> list[dict[str, str]]:
    rows = [
        {
            "target": offer.target or "",
            "cloud": offer.cloud or "" if offer.qualifier else "",
            "region": offer.region or "" if offer.qualifier else "",
            "instance": (f"{offer.nodes} x " if offer.nodes > 1 else "")
            + offer.instance
            + (" (idle)" if offer.warm else ""),
            "est. total": describe_dollars(offer.estimated_dollars),
            "est. time": describe_seconds(offer.estimated_seconds),
            "per hour": describe_dollars(offer.price),
            "spot": "yes" if offer.spot else "no",
            "GPUs": f"{offer.gpus} x {offer.gpu} {describe_mib(offer.gpu_memory_mib)}".strip() if offer.gpu else "",
            "vCPUs": str(offer.vcpus or ""),
            "RAM": describe_mib(offer.memory_mib),
            "strategy": _strategy(offer.layout) if offer.layout else "",
            "zones": ",".join([*offer.zones[:1], *(zone[-1] for zone in offer.zones[1:])]),
            "estimate from": offer.basis,
        }
        for offer in _shown(plan)
    ]
    unused = [name for name in ("target", "cloud", "region", "zones") if not any(row[name] for row in rows)]
    return [{name: cell for name, cell in row.items() if name not in unused} for row in rows]


def plan_notes(plan: Plan) -> list[str]:
    unpriced = {offer.unpriced_because for offer in plan.offers if offer.price is None and offer.zones}
    more = len(plan.offers) - len(_shown(plan))
    return [
        *plan.notes,
        *([f"`plan --json` has {counted(more, 'more offer')}."] if more else []),
        *(f"A price is unknown: {cause}." for cause in unpriced),
        *(f"{line}." for line in describe_rejected(plan, "Not ")),
        *(f"{found.check} ({found.status}): {found.message}" for found in plan.findings if found.status != "ok"),
    ]


def cost_markdown(plan: Plan) -> str:
    """Return what a person needs to approve a plan, short enough for a dialog on a small screen."""
    first = plan.offers[0]
    total = describe_dollars(first.estimated_dollars)
    price = describe_dollars(first.price)
    lines = {"Estimated total": total, "Estimated time": describe_seconds(first.estimated_seconds)}
    machine = f"{first.name}, price per hour {price}"
    return f"{bullets(lines | {'Machine': machine})}\n\nThe run's plan artifact has the details and the other offers."


def _narrow(row: dict[str, str]) -> dict[str, str]:
    """The UI lets a wide table run over the text beside it, so all but the figures share a cell."""
    figures = {name: row[name] for name in ("instance", "est. total", "est. time", "per hour")}
    return figures | {
        "details": "; ".join(f"{name}: {cell}" for name, cell in row.items() if cell and name not in figures)
    }


def plan_markdown(plan: Plan) -> str:
    notes = "\n".join(f"- {literal(note)}" for note in plan_notes(plan))
    return "\n\n".join(filter(None, [bullets(plan_facts(plan)), table(list(map(_narrow, offer_rows(plan)))), notes]))


def publish_plan(plan: Plan, with_offers: bool) -> None:
    if plan.checks:
        rows = [found.model_dump() for found in plan.checks]
        concerns = ", ".join(dict.fromkeys(found.check for found in plan.checks if found.status != "ok"))
        description = f"Look at: {concerns}" if concerns else "The data and the model are in order"
        create_markdown_artifact(table(rows), key="checks", description=description)
    if with_offers:
        create_markdown_artifact(plan_markdown(plan), key="plan", description="Made before any machine started")
