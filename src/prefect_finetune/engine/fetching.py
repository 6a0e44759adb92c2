"""Bringing a job's models from the store to this machine. It needs no torch, so it can go on while that loads."""

from pathlib import Path

from prefect_finetune.engine.session import Session
from prefect_finetune.spec.jobs import DataJob
from prefect_finetune.spec.references import ModelSource, is_weights
from prefect_finetune.store import Store


def folder_of(model: ModelSource, session: Session) -> Path:
    return Path(model.folder or session.models / str(model.artifact))


def fetch_model(model: ModelSource, store: Store, session: Session, weights: bool = True) -> None:
    if model.artifact and not model.folder:
        artifact = store.load(model.artifact)
        names = [name for name in artifact.manifest.files if weights or not is_weights(name)]
        folder = folder_of(model, session)
        store.fetch(artifact, folder, [name for name in names if not (folder / name).exists()])
    if model.adapter and model.base:
        fetch_model(model.base, store, session, weights)


def scripts_folder(session: Session) -> Path:
    return session.folder / "scripts"


def fetch_models(job: DataJob, store: Store, session: Session, weights: bool = True) -> None:
    """Fetch all that a job needs but its rows."""
    for model in filter(None, [job.model, job.extras.teacher]):
        fetch_model(model, store, session, weights)
    if job.extras.rewards and job.extras.rewards.artifact:
        store.fetch(store.load(job.extras.rewards.artifact), scripts_folder(session))
