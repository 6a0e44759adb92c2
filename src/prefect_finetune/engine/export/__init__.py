"""The export job: convert a model, and run the original and the export over the same rows, each in its own runtime.

A format's module leaves the export in `files`, and what each form gave for the rows in `original` and `export`.
"""

from collections.abc import Iterable
from pathlib import Path

from prefect_finetune.engine.fetching import folder_of
from prefect_finetune.engine.session import Session
from prefect_finetune.spec.exports import Exported
from prefect_finetune.spec.jobs import ExportJob
from prefect_finetune.spec.references import is_weights


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def run(job: ExportJob, session: Session) -> Exported:
    # Each format needs packages of its own.
    if job.exporting.format == "gguf":
        from prefect_finetune.engine.export.gguf import export
    else:
        from prefect_finetune.engine.export.onnx import export

    found = export(job, session)
    models = filter(None, [job.model, job.model.base if job.model.adapter else None])
    weights = [file for model in models for file in folder_of(model, session).iterdir() if is_weights(file.name)]
    original = found.original.model_copy(update={"bytes": _size(weights)})
    exported = found.export.model_copy(update={"bytes": _size(Path(job.folder).glob("files/model.*"))})
    return found.model_copy(update={"original": original, "export": exported})
