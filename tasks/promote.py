"""The promote task: the gate, and what it tells people and automations."""

import logging
from collections.abc import Callable

from prefect.events import emit_event
from prefect.runtime import flow_run

from prefect_finetune.data.models import stored_model
from prefect_finetune.lineage.gate import Gate
from prefect_finetune.report.progress import log
from prefect_finetune.report.sections import describe_verdict
from prefect_finetune.report.tag_page import renew_tag_page
from prefect_finetune.run import Results, Run, ScoredRun
from prefect_finetune.spec.jobs import EvaluateJob
from prefect_finetune.spec.parameters import Promotion
from prefect_finetune.spec.records import Verdict
from prefect_finetune.store import Artifact
from prefect_finetune.tasks.base import step
from prefect_finetune.tasks.own_metrics import own_metrics

EVENTS = "prefect-finetune"


@step("promote")
def promote(run: ScoredRun, results: Results, score: Callable[[Run[EvaluateJob]], None]) -> Verdict:
    """Move a tag to the scored model if it beats the tag's holder, which is scored first if the tag has moved."""
    store = run.store.opened
    trained = results.model

    def evaluation_of(holder: Artifact) -> Artifact:
        source = stored_model(holder, run.job.model.trust_remote_code)
        scoring = run.scoring_of_holder(source, trained.training.max_length if trained else None)
        if not scoring.cached():
            score(scoring)
        evaluation = scoring.cached()
        assert evaluation
        return evaluation

    assert results.evaluation
    model = store.load(f"models/{trained.id if trained else run.job.model.version}")
    evaluation = store.load(f"evaluations/{results.evaluation.id}")
    gate = Gate(store, model, evaluation, run.parameters.part(Promotion), own_metrics(run.parameters, store))
    verdict = gate.decide(evaluation_of, flow_run.name)
    for warning in verdict.warnings:
        log(warning, logging.WARNING)
    log(f"Promotion: {describe_verdict(verdict)}", logging.WARNING if verdict.outcome == "undecided" else logging.INFO)
    if verdict.outcome != "unchanged":
        renew_tag_page(store, verdict.tag)
        resource = {"prefect.resource.id": f"{EVENTS}.tag.{verdict.tag}", "prefect.resource.name": verdict.tag}
        payload = verdict.model_dump(exclude={"changed_rows"}) | {"uri": model.uri, "run": flow_run.name}
        emit_event(f"{EVENTS}.model.{verdict.outcome}", resource, payload=payload)
    return verdict
