"""A stored model that is kept loaded in an engine process, for `try` and `serve`."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prefect_finetune.client.location import engine_environment
from prefect_finetune.data.models import stored_model
from prefect_finetune.data.reader.records import table_of
from prefect_finetune.data.reader.table import as_cell
from prefect_finetune.data.summary import ParsedDataset
from prefect_finetune.data.tables import output_rows, read_rows, stored_schema, write_rows
from prefect_finetune.errors import InputError
from prefect_finetune.formatting import counted, listed
from prefect_finetune.kinds import kind_of, reader_of
from prefect_finetune.launch.engine import Engine, Listen, started_engine
from prefect_finetune.launch.hardware import local_gpus, local_hardware
from prefect_finetune.lineage.columns import trained_columns
from prefect_finetune.spec.compute import Compute
from prefect_finetune.spec.jobs import Answered, AskJob, Event, Question, Written
from prefect_finetune.spec.parameters import Predicting
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.references import (
    PREDICTIONS_FILE,
    DatasetInfo,
    DatasetRef,
    ModelSource,
    Split,
    free_names,
)
from prefect_finetune.store import Artifact, Store

Record = dict[str, Any]
_ONLY_IF_NEEDED = ("reason", "cut", "tool_calls")
"""A batch has these columns only if one of its rows needs them."""


class LoadedModel:
    """Call it with a text, or with two for a model of pairs. It returns the row that predict/batch would write."""

    def __init__(self, store: Store, artifact: Artifact, job: AskJob, engine: Engine, system: str | None) -> None:
        answering: ModelSource = job.model.base if job.as_base and job.model.base else job.model
        self.id = answering.name if answering.origin == "hub" else answering.version[:20]
        self.kind = kind_of(artifact.as_model.task)
        self.texts = artifact.as_model.texts or 1
        self.history: list[Record] = []
        """The rows so far. A language model reads them as the conversation, until the list is cleared."""
        self._predicting = job.predicting
        asked = job.predicting.model_dump().get("min_confidence")
        self._abstains = bool(artifact.as_model.min_confidence if asked is None else asked)
        self._engine = engine
        self._listen = engine.listen
        self._system = system
        self._example = self.kind.question(["a"] * self.texts, [], None)
        self._trained_columns = trained_columns(store, job.model)
        with self._read(self._example, list(self._example)) as example:
            self._schema = example.schema
            self._label_type = example.label_type

    @property
    def is_alive(self) -> bool:
        return self._engine.process.poll() is None

    def __call__(self, *texts: str, on_text: Callable[[str], object] = lambda _: None) -> Record:
        """`on_text` gets each piece of a reply as it is written."""
        if len(texts) != self.texts:
            raise InputError(f"This model reads {counted(self.texts, 'text')} at a time, in quotes.")
        record = self.kind.question(texts, self.history, self._system)
        outputs, _ = self.run([self.texts_of(record)], self._predicting, on_text)
        (row,) = self.joined([record], outputs)
        if row["prediction"] is not None:
            self.history.append(row)
        return row

    def warm_up(self) -> None:
        """The weights are loaded for the first row."""
        brief = {"max_new_tokens": 1} if self.kind.generates else {}
        self.run([self.texts_of(self._example)], self._predicting.model_copy(update=brief))

    @contextmanager
    def _read(self, record: Record, columns: list[str] | None) -> Iterator[ParsedDataset]:
        table = table_of("the request", lambda: iter([(1, record)]), {"format": "JSON"})
        options = Reading(text_columns=columns)
        with tempfile.TemporaryDirectory() as scratch:
            yield reader_of(self.kind.inputs).reader.read_inputs([table], options, Path(scratch))

    def texts_of(self, record: Record) -> list[str]:
        """Return what the model reads of a record. No other record has a say in that."""
        trained = self._trained_columns
        present = trained if trained and set(trained) <= record.keys() else None
        if self.kind.is_conversational:
            return self._conversation_of(record, present)
        names = present or list(self._example)
        if not set(names) <= record.keys():
            raise InputError(
                f"A row needs {listed(trained or names)}, and one has {listed(list(record)) or 'no keys'}."
            )
        if any(isinstance(record[name], dict | list) for name in names):
            raise InputError(f"{listed(names)} must hold text, and not a list or an object.")
        texts = self.kind.as_stored([as_cell(record[name]) for name in names])
        return texts if len(texts) == self.texts else ["\n\n".join(filter(None, texts))]

    def _conversation_of(self, record: Record, columns: list[str] | None) -> list[str]:
        if not any(as_cell(value).strip() for value in record.values()):
            return ["[]"]
        with self._read(record, columns) as rows:
            ((*texts, _, _),) = read_rows(rows.files["test"])
        return texts

    def run(
        self, inputs: list[list[str]], predicting: Predicting, on_text: Callable[[str], object] | None = None
    ) -> tuple[list[Record], list[tuple[int, int]]]:
        """Return the model's own columns for each input, and the tokens that a language model has read and written."""
        with tempfile.TemporaryDirectory() as folder:
            rows = ((*texts, None, place) for place, texts in enumerate(inputs))
            write_rows(Path(folder, "test.parquet"), stored_schema(self._schema.text_columns, self._label_type), rows)
            info = DatasetInfo(**dict(self._schema), splits={"test": Split(rows=len(inputs), labelled=0)})
            dataset = DatasetRef(id="asked", uri=folder, info=info)
            answered = self._send(Question(dataset=dataset, predicting=predicting, streams=bool(on_text)), on_text)
            return list(output_rows(Path(folder, PREDICTIONS_FILE))), answered.tokens

    def joined(self, records: list[Record], outputs: list[Record]) -> list[Record]:
        """Return the rows that predict/batch would write for a file of just these records."""
        is_needed = {name: any(each.get(name) for each in outputs) for name in _ONLY_IF_NEEDED}
        is_needed["reason"] |= self._abstains
        is_needed["tool_calls"] = any(each.get("tool_calls") is not None for each in outputs)
        own = [name for name in outputs[0] if is_needed.get(name, True)]
        names = free_names([*own, "model_id"], list({name: None for record in records for name in record}))
        return [
            record | dict(zip(names, [*map(output.get, own), self.id], strict=True))
            for record, output in zip(records, outputs, strict=True)
        ]

    def _send(self, question: Question, on_text: Callable[[str], object] | None) -> Answered:
        engine = self._engine
        answers: list[Answered] = []

        def listen(event: Event) -> None:
            if isinstance(event, Written) and on_text:
                on_text(event.text)
            elif isinstance(event, Answered):
                answers.append(event)
            else:
                self._listen(event)

        engine.listen = listen
        with suppress(BrokenPipeError):  # it has failed, and says why below
            print(question.model_dump_json(), file=engine.process.stdin, flush=True)
        engine.relay(lambda: not answers)
        if not answers:
            raise engine.error()
        if answers[0].failure:
            raise answers[0].failure.error
        return answers[0]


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
        raise InputError("samples: one answer is given at a time. Change seed, or use predict/batch.")
    if system and not kind.is_conversational:
        raise InputError(f"--system: {kind.model_noun} has no system prompt. Leave it out.")
    if as_base and not (kind.scored_beside_base and model.base):
        raise InputError(f"--against: the base of {kind.model_noun} has no trained head. Name another stored model.")
    hardware = local_hardware(Compute(gpus=min(1, len(local_gpus()) if gpus is None else gpus)), emulated=False)
    job = AskJob(store=store.uri, model=model, predicting=predicting, as_base=as_base, hardware=hardware)
    with started_engine(job, listen, engine_environment(store)) as engine:
        yield LoadedModel(store, artifact, job, engine, system)
