"""The export job: convert a model, and run the original and the export over the same rows, each in its own runtime.

A format's module leaves the export in `files`, and what each form gave for the rows in `original` and `export`.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

from prefect_finetune.engine.inputs import folder_of
from prefect_finetune.engine.session import Session
from prefect_finetune.spec.jobs import ExportJob
from prefect_finetune.spec.references import is_weights


def run(job: ExportJob, session: Session) -> dict[str, Any]:
    found: dict[str, Any] = import_module(f"{__name__}.{job.exporting.format}").export(job, session)
    models = filter(None, [job.model, job.model.base if job.model.adapter else None])
    weights = [file for model in models for file in folder_of(model, session).iterdir() if is_weights(file.name)]
    for name, files in {"original": weights, "export": Path(job.folder).glob("files/model.*")}.items():
        found[name]["bytes"] = sum(file.stat().st_size for file in files)
    return found
