"""The promote task: the gate, and what it tells people and automations."""

import logging
from collections.abc import Callable
from typing import Any

from prefect.client.schemas.objects import FlowRun, State
from prefect.events import emit_event
from prefect.runtime import flow_run

from prefect_finetune.blocks.store import FinetuneStore
from prefect_finetune.lineage.gate import Gate
from prefect_finetune.lineage.markdown import bullets, table
from prefect_finetune.spec.parameters import Promotion
from prefect_finetune.spec.verdicts import Verdict
from prefect_finetune.store import Artifact
from prefect_finetune.tasks.exhibits import Exhibit
from prefect_finetune.tasks.monitor import say
from prefect_finetune.tasks.states import step
from prefect_finetune.tasks.summary import describe_verdict

EVENTS = "prefect-finetune"


@step("promote")
def promote(
    model_id: str, evaluation_id: str, rules: Promotion, score: Callable[[Artifact], Artifact], store: FinetuneStore
) -> Verdict:
    """Move a tag to a model if it beats the tag's holder, whose evaluation `score` gives."""
    model, evaluation = store.opened.load(f"models/{model_id}"), store.opened.load(f"evaluations/{evaluation_id}")
    verdict = Gate(store.opened, model, evaluation, rules).decide(score, flow_run.name)
    for warning in verdict.warnings:
        say(warning, logging.WARNING)
    say(f"Promotion: {describe_verdict(verdict)}")
    if verdict.outcome != "unchanged":
        resource = {"prefect.resource.id": f"{EVENTS}.tag.{verdict.tag}", "prefect.resource.name": verdict.tag}
        payload = verdict.model_dump(exclude={"changed_rows"}) | {"uri": model.uri, "run": flow_run.name}
        emit_event(f"{EVENTS}.model.{verdict.outcome}", resource, payload=payload)
    return verdict


def announce_failure(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    """A hook of every flow, so that a refused parameter and a crash are announced too."""
    resource = {"prefect.resource.id": f"{EVENTS}.run.{flow_run.id}", "prefect.resource.name": flow_run.name}
    payload = {"run": flow_run.name, "message": state.message, "tag": flow_run.parameters.get("promote")}
    emit_event(f"{EVENTS}.run.failed", resource, payload=payload)


def verdict_exhibit(verdict: Verdict) -> Exhibit:
    facts = {"Decision": describe_verdict(verdict)} | {"Warning": " ".join(verdict.warnings)}
    if verdict.rows:
        counts = f"{verdict.rows_better:,} got better and {verdict.rows_worse:,} worse"
        facts["Rows"] = f"of {verdict.rows:,} in {verdict.split}, {counts}"
    rows = [
        {"row": str(row.idx), "change": "better" if row.better else "worse"}
        | ({} if row.label is None else {"label": row.label})
        | {"before": row.before, "after": row.after, "text": row.text}
        for row in verdict.changed_rows
    ]
    text = f"{bullets({title: fact for title, fact in facts.items() if fact})}\n\n{table(rows)}"
    return Exhibit(
        key="promotion", description=f"The gate of {verdict.tag}: {verdict.outcome}", kind="markdown", data=text
    )
