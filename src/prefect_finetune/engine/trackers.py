"""Logging to accelerate's trackers. One thread does it all, so that a slow server costs no GPU time."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prefect_finetune.engine.session import Session
from prefect_finetune.errors import InputError
from prefect_finetune.spec.jobs import TrainJob
from prefect_finetune.spec.records import EpochRecord, StepRecord
from prefect_finetune.store import Store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import file_name


class Trackers:
    """A tracker that cannot start fails the job. One that fails later is dropped, with a warning."""

    def __init__(self, job: TrainJob, store: Store, session: Session) -> None:
        self._job = job
        self._store = store
        self._session = session
        self._name = job.flow_run or job.key.digest
        self._folder = session.folder / "tensorboard"
        self._active: dict[str, Any] = {}
        self._thread = ThreadPoolExecutor(1)  # MLflow keeps its current run by thread
        if session.rank == 0 and job.tracking.track:
            job.tracking.require_usable()
            for name in dict.fromkeys(job.tracking.track):
                self._thread.submit(self._start, name).result()

    def _new(self, name: str) -> Any:
        from accelerate import tracking

        options = self._job.tracking
        if name == "mlflow":
            if options.mlflow_uri:
                os.environ["MLFLOW_TRACKING_URI"] = options.mlflow_uri
            return tracking.MLflowTracker(options.track_project, run_name=self._name)
        if name == "wandb":
            return tracking.WandBTracker(options.track_project, name=self._name)
        return tracking.TensorBoardTracker(f"{options.track_project}/{file_name(self._name)}", self._folder)

    def _start(self, name: str) -> None:
        job = self._job
        settings = job.recipe.model_dump() | {"model": job.model.name, "revision": job.model.version}
        settings["dataset"] = job.dataset.id
        try:
            tracker = self._new(name)
            tracker.start()
            tracker.store_init_configuration(
                {
                    key: ",".join(each) if isinstance(each, list) else each
                    for key, each in settings.items()
                    if each is not None
                }
            )
        except Exception as error:
            raise InputError(f"track: {name} could not start ({error}). Check its address and credentials.") from error
        self._active[name] = tracker

    def _each(self, act: Callable[[str, Any], object]) -> None:
        def guarded() -> None:
            for name, tracker in list(self._active.items()):
                try:
                    act(name, tracker)
                except Exception as error:
                    del self._active[name]
                    self._session.warn(f"track: {name} failed ({error}), so training goes on without it.")

        if self._active:
            self._thread.submit(guarded)

    def log(self, record: StepRecord | EpochRecord) -> None:
        if isinstance(record, StepRecord):
            figures = record.model_dump(exclude={"step", "figures"}) | record.figures
            values = {f"train/{name}": value for name, value in figures.items()}
        else:
            values = {f"{split}/{name}": value for split, each in record.scores.items() for name, value in each.items()}
        defined = {name: value for name, value in values.items() if value is not None}
        self._each(lambda _, tracker: tracker.log(defined, step=record.step))

    def keep(self) -> None:
        """TensorBoard writes files, and this machine's disk goes away with it."""

        def upload(name: str, _: Any) -> None:
            if name == "tensorboard":
                for path, file in files_in(self._folder).items():
                    self._store.backend.upload(file, f"tensorboard/{path}")

        self._each(upload)

    def finish(self, model_id: str | None) -> None:
        """Close the trackers' runs. Without a model, they are marked as failed."""

        def end(name: str, tracker: Any) -> None:
            if name == "mlflow":
                import mlflow

                mlflow.set_tags({"model_id": model_id} if model_id else {})
                mlflow.end_run("FINISHED" if model_id else "FAILED")
            elif name == "wandb":
                tracker.tracker.summary["model_id"] = model_id
                tracker.tracker.finish(exit_code=int(not model_id))
            else:
                tracker.finish()

        self._each(end)
        self.keep()
        self._thread.shutdown()
