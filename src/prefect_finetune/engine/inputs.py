"""Bringing a job's dataset, tokens and model from the store to this machine, once for all its ranks."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from prefect_finetune.engine.fetching import fetch_models, folder_of, scripts_folder
from prefect_finetune.engine.files import ModelFiles
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy, strategy_for
from prefect_finetune.engine.strategy.ranks import claim_machine, join, least_machine
from prefect_finetune.engine.workload import COUNTS_FILE, measure
from prefect_finetune.errors import InputError, about
from prefect_finetune.keys import check_path, tokens_key
from prefect_finetune.kinds import parts_of
from prefect_finetune.planning.layout import choose_layout, leaner_layouts, with_fewer_exchanges
from prefect_finetune.planning.memory import Demand, Machine
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.jobs import DataJob, EvaluateJob, Fallbacks, PredictJob
from prefect_finetune.spec.parameters import Prompting, Recipe
from prefect_finetune.spec.references import DatasetInfo, DatasetRef, ModelSource
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import Artifact, Store, open_store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import look_up, point


def open_model(model: ModelSource, task: str, session: Session) -> ModelFiles[Any]:
    """Open a model that has been fetched, for the kind of training that has this task."""
    base = folder_of(model.base, session) if model.adapter and model.base else None
    return parts_of(task).load_engine().files(model, folder_of(model, session), base)


def open_for(job: DataJob, session: Session) -> tuple[ModelFiles[Any], int]:
    """The job's model as its parameters set it up, and the row length to use."""
    files = open_model(job.model, job.dataset.info.task, session)
    prompting = job.options.part(Prompting)
    own = parts_of(job.dataset.info.task).prompting or Group
    if foreign := prompting.model_dump(exclude_none=True).keys() - own.model_fields.keys():
        raise InputError(f"{min(foreign)}: it does not apply to {files.purpose}. Leave it out.")
    if teacher := job.extras.teacher:
        with about("teacher"):
            files.take_teacher(open_model(teacher, job.dataset.info.task, session))
    files.configure(prompting)
    return files, files.length(job.max_length, job.dataset.info)


def _tokenise(
    files: ModelFiles[Any], rows: Path, info: DatasetInfo, max_length: int, folder: Path
) -> dict[str, dict[str, int]]:
    counts = {split: files.tokenise(rows / f"{split}.parquet", info, max_length, folder) for split in info.splits}
    # Two datasets can have the same tokens and differ in what was cut, so the counts are part of the id.
    (folder / COUNTS_FILE).write_text(json.dumps(counts))
    return counts


def stored_tokens(
    store: Store, dataset: DatasetRef, files: ModelFiles[Any], max_length: int, session: Session
) -> Artifact:
    """A dataset is tokenised once per tokenizer and length."""
    key = tokens_key(dataset.id, files.identity, max_length)
    info = dataset.info
    if found := look_up(store, [key]).artifact:
        return found
    with store.backend.lock(key.digest, lambda: session.note("Another run is tokenising these rows.")):
        if found := look_up(store, [key]).artifact:
            return found
        rows = store.fetch(store.load(f"datasets/{dataset.id}"), session.folder / f"texts-{dataset.id}")
        folder = Path(tempfile.mkdtemp(dir=session.folder))
        session.note(f"Tokenising {sum(split.rows for split in info.splits.values()):,} rows.")
        counts = _tokenise(files, rows, info, max_length, folder)
        artifact = store.publish("encoding", files_in(folder), counts)
        point(store, key, artifact)
        return artifact


@dataclass(frozen=True)
class Inputs:
    job: DataJob
    session: Session
    dataset: Path
    tokens: Path
    files: ModelFiles[Any]
    max_length: int
    replay: "Inputs | None" = None

    @property
    def scripts(self) -> Path:
        """The folder with the code of the job's rewards."""
        return scripts_folder(self.session)

    def workload(self, recipe: Recipe | None) -> Workload:
        workload = measure(self.files, self.job.dataset.info, self.tokens, self.max_length, recipe)
        workload = self.files.with_its_own_work(workload, self.job)
        if self.replay and self.job.extras.replay:
            with about("replay_data"):
                return workload.with_replay(self.replay.workload(recipe), self.job.extras.replay.ratio)
        return workload

    def rows(self, split: str) -> Any:
        return self.files.rows(self.dataset, self.tokens, split, self.job.dataset.info)

    def strategy(
        self, accelerator: Accelerator, machine: Machine, recipe: Recipe | None = None, precision: str = "auto"
    ) -> Strategy:
        """The simplest that fits this machine. The launcher is told what to try if memory runs out even so."""
        job = self.job
        hardware = self.job.hardware
        workload = self.workload(recipe)
        if recipe:
            path = check_path(job.dataset.id, job.model, recipe.model_copy(update={"precision": precision}), job.extras)
            checked = Workload.model_validate(open_store(job.store).read_record(path) or workload)
            workload = workload.model_copy(update={"trace": checked.trace})
        demand = Demand(workload, recipe, precision, (recipe or job.model).quantize != "none")
        least = least_machine(machine)
        lean = choose_layout(demand, least, hardware.sharding, hardware.micro_batch_tokens)
        layout = lean if hardware.has_run_out else with_fewer_exchanges(lean, demand, least)
        strategy = strategy_for(accelerator, layout, recipe)
        strategy.fallbacks = [lean] if layout != lean else []
        strategy.fallbacks += leaner_layouts(lean, demand, machine, hardware.sharding)
        self.session.report(Fallbacks(layouts=strategy.fallbacks))
        return strategy


def with_rows(job: DataJob, store: Store, session: Session, fetches: bool = True) -> Inputs:
    """Open a job whose models have been fetched. Unless it `fetches` the rows, another process has to."""
    files, length = open_for(job, session)
    dataset = session.folder / f"dataset-{job.dataset.id}"
    tokens = session.folder / f"tokens-{job.dataset.id}"
    if fetches:
        store.fetch(store.load(f"datasets/{job.dataset.id}"), dataset)
        store.fetch(stored_tokens(store, job.dataset, files, length, session), tokens)
    replay = None
    if job.extras.replay:
        general = job.model_copy(update={"dataset": job.extras.replay.dataset, "extras": job.extras.for_scoring})
        with about("replay_data"):
            replay = with_rows(general, store, session, fetches)
    return Inputs(job, session, dataset, tokens, files, length, replay)


def fetch_inputs(job: DataJob, store: Store, session: Session, accelerator: Accelerator) -> Inputs:
    if accelerator.is_local_main_process:
        fetch_models(job, store, session)
    accelerator.wait_for_everyone()
    inputs = with_rows(job, store, session, fetches=accelerator.is_local_main_process)
    accelerator.wait_for_everyone()
    return inputs


def set_up_to_run(job: EvaluateJob | PredictJob, store: Store, session: Session) -> tuple[Inputs, Strategy]:
    machine = claim_machine(job.hardware)
    accelerator = join(job.hardware)
    inputs = fetch_inputs(job, store, session, accelerator)
    return inputs, inputs.strategy(accelerator, machine, precision=job.options.precision)


def local_inputs(job: DataJob, files: ModelFiles[Any], max_length: int, session: Session) -> Inputs:
    """The same for a dataset that is a folder on this machine, and leaves nothing in the store."""
    dataset = Path(job.dataset.uri)
    tokens = Path(tempfile.mkdtemp(dir=session.folder))
    _tokenise(files, dataset, job.dataset.info, max_length, tokens)
    return Inputs(job, session, dataset, tokens, files, max_length)
