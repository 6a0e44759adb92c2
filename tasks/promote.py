"""The promote task: the gate, and what it tells people and automations."""

import logging
from collections.abc import Callable

from prefect.runtime import flow_run

from prefect_finetune.data.models import stored_model
from prefect_finetune.lineage.gate import Answer, Gate
from prefect_finetune.lineage.guard import Guard
from prefect_finetune.report.events import announce_tag, emit
from prefect_finetune.report.progress import log
from prefect_finetune.report.sections import describe_verdict
from prefect_finetune.run import Results, Run, ScoredRun
from prefect_finetune.spec.extras import Guarding
from prefect_finetune.spec.jobs import EvaluateJob
from prefect_finetune.spec.outcome import Promotion
from prefect_finetune.spec.records import Verdict
from prefect_finetune.store import Artifact
from prefect_finetune.tasks.base import step
from prefect_finetune.tasks.own_metrics import tried_metrics

Score = Callable[[Run[EvaluateJob]], None]
"""It scores a tag's holder, which is needed if the tag has moved since the run began."""


def _gate(run: ScoredRun, results: Results, score: Score) -> Gate:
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

    scores = results.cross_validation if run.decides_by_folds else results.evaluation
    assert scores
    model = store.load(f"models/{trained.id if trained else run.job.model.version}")
    evaluation = store.load(f"evaluations/{scores.id}")
    rules = run.parameters.part(Promotion)
    own = tried_metrics(run.parameters, run.job.dataset, store)
    guard = None
    if results.guard:
        guard = Guard(store.load(f"evaluations/{results.guard.id}"), run.parameters.part(Guarding).allowed_loss)
    return Gate(store, model, evaluation, rules, evaluation_of, own, guard)


def _emit(event: str, verdict: Verdict, model: Artifact) -> None:
    payload = verdict.model_dump(exclude={"changed_rows"}) | {"uri": model.uri, "run": flow_run.name}
    emit(f"model.{event}", "tag", verdict.tag, payload)


@step("propose")
def propose(run: ScoredRun, results: Results, score: Score) -> Verdict:
    """Say what the gate would decide, and move nothing."""
    gate = _gate(run, results, score)
    verdict = gate.proposal()
    if verdict.promoted:
        _emit("proposed", verdict, gate.model)
    return verdict


@step("promote")
def promote(run: ScoredRun, results: Results, score: Score, answer: Answer | None = None) -> Verdict:
    """Move a tag to the scored model if it beats the tag's holder."""
    gate = _gate(run, results, score)
    verdict = gate.decide(flow_run.name, answer)
    for warning in verdict.warnings:
        log(warning, logging.WARNING)
    log(f"Promotion: {describe_verdict(verdict)}", logging.WARNING if verdict.outcome == "undecided" else logging.INFO)
    if verdict.outcome != "unchanged":
        announce_tag(run.store.opened, verdict.tag)
        _emit(verdict.outcome, verdict, gate.model)
    return verdict
