"""Prefect tasks, one to a file. Each computes a key, works unless the store has the result, and returns a reference."""

from prefect_finetune.tasks.check import check
from prefect_finetune.tasks.cross_validate import cross_validate
from prefect_finetune.tasks.download import download
from prefect_finetune.tasks.drift import look_for_drift
from prefect_finetune.tasks.evaluate import evaluate
from prefect_finetune.tasks.export import export
from prefect_finetune.tasks.fine_tune import fine_tune
from prefect_finetune.tasks.predict import predict
from prefect_finetune.tasks.promote import promote
from prefect_finetune.tasks.report import report
from prefect_finetune.tasks.review import review

__all__ = [
    "check",
    "cross_validate",
    "download",
    "evaluate",
    "export",
    "fine_tune",
    "look_for_drift",
    "predict",
    "promote",
    "report",
    "review",
]
