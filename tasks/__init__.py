"""Prefect tasks, one to a file. Each computes a key, works unless the store has the result, and returns a reference."""

from prefect_finetune.tasks.check import check
from prefect_finetune.tasks.download import download
from prefect_finetune.tasks.evaluate import evaluate
from prefect_finetune.tasks.export import export
from prefect_finetune.tasks.fine_tune import fine_tune
from prefect_finetune.tasks.predict import predict
from prefect_finetune.tasks.promote import promote
from prefect_finetune.tasks.report import report

__all__ = ["check", "download", "evaluate", "export", "fine_tune", "predict", "promote", "report"]
