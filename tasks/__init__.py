"""Prefect tasks. Each computes a key, does its work unless the store has it, and returns a small reference."""

from prefect_finetune.tasks.download import download
from prefect_finetune.tasks.evaluate import evaluate
from prefect_finetune.tasks.finetune import fine_tune
from prefect_finetune.tasks.predict import predict

__all__ = ["download", "evaluate", "fine_tune", "predict"]
