"""A stored model, kept loaded in an engine process, that answers one text at a time."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prefect_finetune.client.location import engine_environment
from prefect_finetune.data.models import stored_model
from prefect_finetune.data.outputs import output_rows
from prefect_finetune.data.pinning import Access
from prefect_finetune.data.writing import write_dataset
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import counted
from prefect_finetune.kinds import kind_of, reader_of
from prefect_finetune.launch.engine import Engine, Listen, started_engine
from prefect_finetune.launch.hardware import local_gpus, local_hardware
from prefect_finetune.sources import pin_unlabelled
from prefect_finetune.spec.jobs import Answered, AskJob, Event, Written
from prefect_finetune.spec.parameters import Compute, Predicting, Sampling
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.references import PREDICTIONS_FILE, DatasetRef
from prefect_finetune.store import Artifact, Store


class LoadedModel:
    """Call it with a text, or with two for a model of pairs. It returns the row that predict/batch would write."""

    def __init__(self, store: Store, artifact: Artifact, engine: Engine, system: str | None) -> None:
        self.kind = kind_of(artifact.as_model.task)
        self.texts = artifact.as_model.texts or 1
        self.history: list[dict[str, Any]] = []
        """The rows so far. A language model reads them as the conversation, until the list is cleared."""
        self._store = store
        self._engine = engine
        self._listen = engine.listen
        self._system = system

    def __call__(self, *texts: str, on_text: Callable[[str], object] = lambda _: None) -> dict[str, Any]:
        """`on_text` gets each piece of a reply as it is written."""
        if len(texts) != self.texts or not all(map(str.strip, texts)):
            raise InputError(f"This model reads {counted(self.texts, 'text')} at a time, in quotes and not empty.")
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as folder:
            record = self.kind.question(texts, self.history, self._system)
            file = Path(scratch, "text.jsonl")
            file.write_text(json.dumps(record))
            columns = None if self.kind.is_conversational else list(record)
            data = pin_unlabelled(
                DataSource(data=str(file), text_columns=columns), Access(), self._store, reader_of(self.kind.inputs)
            )
            info, _ = write_dataset(*data.read(Path(scratch)), self.kind, Sampling(), Path(folder))
            self._send(DatasetRef(id=data.content, uri=folder, info=info), on_text)
            (row,) = output_rows(Path(folder, PREDICTIONS_FILE))
        if row["prediction"] is not None:
            self.history.append(row)
        return row

    def _send(self, dataset: DatasetRef, on_text: Callable[[str], object]) -> None:
        engine = self._engine
        answered = []

        def listen(event: Event) -> None:
            if isinstance(event, Written):
                on_text(event.text)
            elif isinstance(event, Answered):
                answered.append(event)
            else:
                self._listen(event)

        engine.listen = listen
        with suppress(BrokenPipeError):  # it has failed, and says why below
            print(dataset.model_dump_json(), file=engine.process.stdin, flush=True)
        engine.relay(lambda: not answered)
        if not answered:
            raise engine.error()


@contextmanager
def loaded(
    store: Store,
    artifact: Artifact,
    predicting: Predicting,
    *,
    as_base: bool = False,
    system: str | None = None,
    gpus: int | None = None,
    trust_remote_code: bool = False,
    listen: Listen = lambda _: None,
) -> Iterator[LoadedModel]:
    kind = kind_of(artifact.as_model.task)
    model = stored_model(artifact, trust_remote_code)
    kind.require_applicable(predicting, model.name)
    if predicting.samples > 1:
        raise InputError("samples: one answer is shown at a time. Change seed, or use predict/batch.")
    if system and not kind.is_conversational:
        raise InputError(f"--system: {kind.model_noun} has no system prompt. Leave it out.")
    if as_base and not (kind.scored_beside_base and model.base):
        raise InputError(f"--against: the base of {kind.model_noun} has no trained head. Name another stored model.")
    hardware = local_hardware(Compute(gpus=min(1, len(local_gpus()) if gpus is None else gpus)), emulated=False)
    job = AskJob(store=store.uri, model=model, predicting=predicting, as_base=as_base, hardware=hardware)
    with started_engine(job, listen, engine_environment(store)) as engine:
        yield LoadedModel(store, artifact, engine, system)
