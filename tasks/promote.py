"""The promote task: the gate, and what it tells people and automations."""

import logging
from collections.abc import Callable

from prefect.events import emit_event
from prefect.runtime import flow_run

from prefect_finetune.data.models import stored_model
from prefect_finetune.lineage.gate import Gate
from prefect_finetune.remote.run import Run
from prefect_finetune.report.progress import log
from prefect_finetune.report.sections import describe_verdict
from prefect_finetune.spec.parameters import Promotion
from prefect_finetune.spec.records import Verdict
from prefect_finetune.store import Artifact
from prefect_finetune.tasks.base import step
from prefect_finetune.tasks.own_metrics import own_metrics
from prefect_finetune.work import Evaluate, Results, ScoredWork

EVENTS = "prefect-finetune"


@step("promote")
def promote(run: Run[ScoredWork], results: Results, score_on_target: Callable[[Run[Evaluate]], object]) -> Verdict:
    """Move a tag to the scored model if it beats the tag's holder, which is scored first if the tag has moved."""
    work, store, trained = run.work, run.store.opened, results.model

    def evaluation_of(holder: Artifact) -> Artifact:
        source = stored_model(holder, work.model.trust_remote_code)
        scoring = work.scoring_of(source, trained.training.max_length if trained else None)
        while not (found := scoring.cached(store)):
            score_on_target(Run(scoring, run.parameters, run.target, run.store, run.attempts, is_recorded=False))
        return found

    assert results.evaluation
    model = store.load(f"models/{trained.id if trained else work.model.version}")
    evaluation = store.load(f"evaluations/{results.evaluation.id}")
    gate = Gate(store, model, evaluation, run.parameters.part(Promotion), own_metrics(run.parameters, store))
    verdict = gate.decide(evaluation_of, flow_run.name)
    for warning in verdict.warnings:
        log(warning, logging.WARNING)
    log(f"Promotion: {describe_verdict(verdict)}", logging.WARNING if verdict.outcome == "undecided" else logging.INFO)
    if verdict.outcome != "unchanged":
        resource = {"prefect.resource.id": f"{EVENTS}.tag.{verdict.tag}", "prefect.resource.name": verdict.tag}
        payload = verdict.model_dump(exclude={"changed_rows"}) | {"uri": model.uri, "run": flow_run.name}
        emit_event(f"{EVENTS}.model.{verdict.outcome}", resource, payload=payload)
    return verdict
