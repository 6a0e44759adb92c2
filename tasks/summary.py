"""A run's plan and result in words, for the terminal and the UI alike."""

from collections import Counter
from typing import Any

from prefect_finetune.lineage.markdown import bullets, literal, table
from prefect_finetune.sizing.layout import describe_parts
from prefect_finetune.spec.figures import score_table
from prefect_finetune.spec.plans import (
    Attempt,
    Plan,
    Quote,
    Spend,
    describe_dollars,
    describe_mib,
    describe_seconds,
    describe_spend,
)
from prefect_finetune.spec.references import INSTRUCT, Training
from prefect_finetune.spec.verdicts import Verdict


def score_rows(result: dict[str, Any]) -> list[dict[str, str]]:
    return score_table(result, chat=result["dataset"]["task"] == INSTRUCT) if "metrics" in result else []


def describe_verdict(verdict: Verdict) -> str:
    action = {"promoted": "moves to", "rejected": "does not move to", "unchanged": "stays with"}[verdict.outcome]
    return f"{verdict.tag} {action} {verdict.candidate}, since {verdict.reason}."


def _sweep_facts(result: dict[str, Any]) -> dict[str, str]:
    counts = Counter(trial["status"] for trial in result["trials"])
    lines = {"Run": result["run"], "Trials": ", ".join(f"{count} {status}" for status, count in counts.items())}
    lines["Used"] = describe_spend(Spend.model_validate(result["spend"]))
    return lines | {name.title(): result[name] for name in ("tag", "best", "report") if result.get(name)}


def facts(result: dict[str, Any]) -> dict[str, str]:
    def cached(reference: dict[str, Any]) -> str:
        return " (cached)" if reference["cached"] else ""

    if "trials" in result:
        return _sweep_facts(result)
    dataset = result["dataset"]
    sizes = ", ".join(f"{rows:,} {split}" for split, rows in dataset["rows"].items())
    lines = {"Run": result["run"], "Dataset": f"{dataset['id']}{cached(dataset)}: {dataset['task']}, {sizes}"}
    if "tag" in result:
        lines["Tag"] = result["tag"]
    if changes := result.get("changes"):
        lines["Changed"] = "; ".join(changes.values())
    if "promotion" in result:
        lines["Promotion"] = describe_verdict(Verdict.model_validate(result["promotion"]))
    if "training" in result:
        training = Training.model_validate(result["training"])
        resumed = f", resumed from step {training.resumed_from_step:,}" if training.resumed_from_step else ""
        duration = describe_seconds(training.seconds)
        lines["Training"] = (
            f"{training.steps:,} steps in {duration} on {training.hardware}{resumed}{cached(result['model'])}"
        )
        if training.peak_memory_mib:
            estimate = describe_mib(training.estimated_memory_mib)
            lines["Memory"] = (
                f"{describe_mib(training.peak_memory_mib)} at most (estimated: {estimate}), {training.strategy}"
            )
    attempts = result.get("attempts", [])
    if len(attempts) > 1 or any(attempt["flow_run"] for attempt in attempts):
        lines["Used"] = describe_spend(Spend.model_validate(result["spend"]), len(attempts))
    if evaluation := result.get("evaluation"):
        unscored = [split for split in evaluation["rows"] if split not in result["metrics"]]
        note = f" ({', '.join(unscored)}: no labels, so no score)" if unscored else ""
        lines["Predictions"] = f"{evaluation['uri']}/predictions{cached(evaluation)}{note}"
    if made := result.get("predictions"):
        empty = f", none for {made['unanswered']:,} of the input's" * bool(made["unanswered"])
        lines["Predictions"] = f"{made['uri']}{cached(made)}: {made['rows']:,} rows{empty}"
        lines |= {"Output": made["output"]} if made["output"] else {}
    elif "model" in result:
        lines["Model"] = result["model"]["uri"]
    elif not evaluation:
        lines["Files"] = dataset["uri"]
    return lines | {"Report": result["report"]}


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
    lines = {"Target": f"{plan.target}, " + (f"{plan.gpus} GPU{'s' * (plan.gpus > 1)}" if plan.gpus else "no GPU")}
    lines["Target"] += f" on each of {plan.nodes} nodes" * (plan.nodes > 1)
    lines["Cached"] = ", ".join(f"{name} {'yes' if hit else 'no'}" for name, hit in plan.cached.items())
    if not plan.has_work:
        return lines | {"Work": "none, so no machine would start"}
    if plan.steps is None:
        return lines
    resumed = f", from the checkpoint of step {plan.resumes_from_step:,}" if plan.resumes_from_step else ""
    lines["Work"] = f"{plan.steps:,} steps{resumed}, then scoring" if plan.steps else "scoring"
    if "predictions" in plan.cached:
        lines["Work"] = "predicting" + (
            f", after {plan.resumes_from_row:,} finished rows" if plan.resumes_from_row else ""
        )
    if memory := plan.memory:
        where = "on each GPU" if plan.gpus else "in each process"
        lines["Layout"] = str(plan.offers[0].layout)
        lines["Memory"] = f"about {describe_mib(memory.total_mib)} {where}: {describe_parts(memory)}"
        lines["RAM"] = f"about {describe_mib(memory.ram_mib)} on a machine"
    return lines


def offer_rows(plan: Plan) -> list[dict[str, str]]:
    return [
        {
            "instance": offer.name.removesuffix(" (spot)"),
            "zones": ",".join([*offer.zones[:1], *(zone[-1] for zone in offer.zones[1:])]),
            "GPUs": f"{offer.gpus} x {offer.gpu} {describe_mib(offer.gpu_memory_mib)}".strip() if offer.gpu else "",
            "vCPUs": str(offer.vcpus or ""),
            "RAM": describe_mib(offer.memory_mib),
            "strategy": offer.layout.strategy + " + offload" * (offer.layout.offload != "none") if offer.layout else "",
            "spot": "yes" if offer.spot else "no",
            "per hour": describe_dollars(offer.price),
            "est. time": describe_seconds(offer.estimated_seconds),
            "est. total": describe_dollars(offer.estimated_dollars),
            "estimate from": offer.basis,
        }
        for offer in plan.offers
    ]


def plan_notes(plan: Plan) -> list[str]:
    unpriced = {offer.unpriced_because for offer in plan.offers if offer.price is None and offer.zones}
    return [
        *plan.notes,
        *(f"A price is unknown: {cause}." for cause in unpriced),
        *(f"Not {name}: {reason}." for name, reason in plan.rejected.items()),
        *(f"{found.check} ({found.status}): {found.message}" for found in plan.findings if found.status != "ok"),
    ]


def plan_markdown(plan: Plan) -> str:
    notes = "\n".join(f"- {literal(note)}" for note in plan_notes(plan))
    return "\n\n".join(filter(None, [bullets(plan_facts(plan)), table(offer_rows(plan)), notes]))
