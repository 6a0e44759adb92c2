"""Running the engine's own jobs, one after another, within one set of ranks."""

import json
import random
import shutil
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import broadcast_object_list

from prefect_finetune.engine import train
from prefect_finetune.engine.inputs import Inputs
from prefect_finetune.engine.loop import Loop
from prefect_finetune.engine.selftest.families import LABELS, Family
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import ranks
from prefect_finetune.keys import digest, finetune_key
from prefect_finetune.spec.compute import Sharding
from prefect_finetune.spec.jobs import Event, SelfTestJob, TrainJob
from prefect_finetune.spec.manifests import DatasetDetails
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.references import DatasetInfo, DatasetRef, ModelSource
from prefect_finetune.store import Artifact, Store, open_store
from prefect_finetune.store.artifacts import files_in


class Skipped(Exception):
    """The machine cannot do what a check needs."""


class Failed(Exception):
    """A check came to its end, and found something wrong."""


def require_package(name: str) -> None:
    if find_spec(name) is None:
        raise Skipped(f"{name} is not installed")


def _rows(chat: bool, count: int, longest: int) -> dict[str, list[Any]]:
    chance = random.Random(0)

    def texts(most: int) -> list[str]:
        return [
            "".join(chance.choices(string.ascii_lowercase, k=chance.randint(most // 6, most))) for _ in range(count)
        ]

    if not chat:
        return {"text": texts(longest), "label": [chance.randrange(len(LABELS)) for _ in range(count)]}
    prompts = [json.dumps([{"role": "user", "content": text}]) for text in texts(longest // 2)]
    return {"prompt": prompts, "label": texts(longest // 2)}


class _InnerSession(Session):
    def defer_signals(self) -> None:
        """A self-test has nothing to save, so a signal may end it at once."""


@dataclass
class TrainingRun:
    """A training job that has been set up."""

    loop: Loop
    inputs: Inputs
    trained_parameters: int
    store: Store

    def finish(self) -> Artifact | None:
        """Train, and give the stored model to the first rank."""
        result = train.train_and_publish(self.loop, self.inputs, self.trained_parameters, self.store)
        return self.store.load(result.path) if result else None

    def take_steps(self) -> None:
        """Train, and store nothing."""
        self.loop.model.enable_packing(self.loop.strategy, [self.loop.train], self.loop.session)
        self.loop.run()


class Harness:
    """Every rank must call each method."""

    def __init__(self, job: SelfTestJob, session: Session) -> None:
        self.hardware = job.hardware
        self.quick = job.quick
        self.store = open_store(job.store)
        self.machine = ranks.claim_machine(job.hardware)
        ranks.join(job.hardware)
        self.ranks = PartialState()  # it outlasts each job's accelerator
        self.is_first = self.ranks.is_main_process
        self._folder = session.folder
        self._numbers = count()

    def session(self, listen: Callable[[Event], object] = lambda _: None) -> Session:
        folder = self._folder / f"job-{next(self._numbers)}"
        folder.mkdir(exist_ok=True)
        return _InnerSession(folder, listen, self.ranks.process_index, self.ranks.local_process_index)

    def _model(self, family: Family) -> ModelSource:
        version = digest(repr(family))[:20]
        folder = self._folder / version
        path = f"bases/{version}"
        if self.is_first and not folder.exists():
            family.save(folder)
            if self.hardware.nodes > 1:
                self.store.publish("base", files_in(folder), {}, path)
        self.ranks.wait_for_everyone()
        if self.ranks.is_local_main_process and not folder.exists():
            self.store.fetch(self.store.load(path), folder)
        self.ranks.wait_for_everyone()
        return ModelSource(origin="folder", name=family.model_type, version=version, folder=str(folder))

    def _dataset(self, chat: bool, rows: int, longest: int, splits: Iterable[str] = ("train",)) -> DatasetRef:
        info = DatasetInfo(
            task="instruct" if chat else "text",
            text_columns=["prompt" if chat else "text"],
            labels=None if chat else LABELS,
            metrics=[] if chat else ["accuracy"],
            splits={split: {"rows": rows, "labelled": rows} for split in splits},
        )
        dataset = None
        if self.is_first:
            folder = Path(self._folder, "rows")
            folder.mkdir()
            for split in splits:
                pq.write_table(pa.table(_rows(chat, rows, longest) | {"idx": range(rows)}), folder / f"{split}.parquet")
            artifact = self.store.publish("dataset", files_in(folder), DatasetDetails(info=info))
            dataset = DatasetRef(id=artifact.id, uri=artifact.uri, info=info)
            shutil.rmtree(folder)
        return DatasetRef.model_validate(broadcast_object_list([dataset])[0])

    def job(self, family: Family, rows: int = 64, longest: int = 48, tokens: int = 160, **values: Any) -> TrainJob:
        """`values` are of the recipe or the sharding. The small `tokens` gives each rank several micro-batches."""
        sharding = Sharding(**{name: values.pop(name) for name in Sharding.model_fields if name in values})
        usual = {"max_steps": 3, "lr": 1e-3, "batch_size": 7, "max_length": None, "dropout": 0, "precision": "fp32"}
        recipe = Recipe(**usual | values)
        model = self._model(family)
        dataset = self._dataset(family.chat, rows, longest)
        return TrainJob(
            store=self.store.uri,
            key=finetune_key(dataset.id, model, recipe),
            dataset=dataset,
            model=model,
            recipe=recipe,
            hardware=self.hardware.model_copy(update={"micro_batch_tokens": tokens, "sharding": sharding}),
        )

    def whole_job(self, family: Family, scored: bool, **values: Any) -> TrainJob:
        """The same for an engine of its own, which has only the store."""
        job = self.job(family, **values)
        path = f"bases/{job.model.version}"
        if self.is_first and self.hardware.nodes == 1:
            self.store.publish("base", files_in(Path(str(job.model.folder))), {}, path)
        model = job.model.model_copy(update={"artifact": path, "folder": None})
        dataset = self._dataset(family.chat, 16, 48, ["train", "validation"]) if scored else job.dataset
        return job.model_copy(update={"model": model, "dataset": dataset})

    def start(self, job: TrainJob, listen: Callable[[Event], object] = lambda _: None) -> TrainingRun:
        AcceleratorState._reset_state()  # it would hold every job to the first one's precision
        return TrainingRun(*train.set_up(job, self.store, self.session(listen)), self.store)
