"""Everything that the command does, for your own flows and scripts."""

from prefect_finetune.api.runs import plan, run, sweep
from prefect_finetune.api.steps import download, evaluate, export, fine_tune, predict, promote
from prefect_finetune.api.stored import (
    compare,
    delete_tag,
    gc,
    inspect,
    ls,
    pull,
    push,
    register,
    save_report,
    serve,
    show,
    tag,
    try_model,
    undo_tag,
    verify,
)
from prefect_finetune.report.sweep import SweepResult
from prefect_finetune.spec.compute import Budget, Compute, Sharding
from prefect_finetune.spec.exports import Exporting, ExportRef
from prefect_finetune.spec.extras import ExtraInputs
from prefect_finetune.spec.outcome import Promotion, Tracking
from prefect_finetune.spec.parameters import ModelChoice, Predicting, Recipe, Sampling, Scoring
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.records import Verdict
from prefect_finetune.spec.references import DatasetRef, EvaluationRef, ModelRef, PredictionsRef

__all__ = [
    "Budget",
    "Compute",
    "DataSource",
    "DatasetRef",
    "EvaluationRef",
    "ExportRef",
    "Exporting",
    "ExtraInputs",
    "ModelChoice",
    "ModelRef",
    "Predicting",
    "PredictionsRef",
    "Promotion",
    "Recipe",
    "Sampling",
    "Scoring",
    "Sharding",
    "SweepResult",
    "Tracking",
    "Verdict",
    "compare",
    "delete_tag",
    "download",
    "evaluate",
    "export",
    "fine_tune",
    "gc",
    "inspect",
    "ls",
    "plan",
    "predict",
    "promote",
    "pull",
    "push",
    "register",
    "run",
    "save_report",
    "serve",
    "show",
    "sweep",
    "tag",
    "try_model",
    "undo_tag",
    "verify",
]
