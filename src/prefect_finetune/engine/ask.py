"""The ask job: a model stays loaded, and predicts one small batch after another as the predict job would."""

import shutil
import sys
from functools import partial
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from transformers import TextStreamer

from prefect_finetune.engine.fetching import fetch_model
from prefect_finetune.engine.files import ModelFiles
from prefect_finetune.engine.inputs import Inputs, local_inputs, open_for, open_model
from prefect_finetune.engine.predict import with_cut_marked
from prefect_finetune.engine.running import Writer
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy, ranks
from prefect_finetune.errors import InputError, NonFiniteLoss
from prefect_finetune.keys import predict_key
from prefect_finetune.kinds import parts_of
from prefect_finetune.spec.jobs import Answered, AskJob, Failure, PredictJob, Question, Written
from prefect_finetune.spec.references import PREDICTIONS_FILE
from prefect_finetune.store import open_store


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, session: Session) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._session = session

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._session.send(Written(text=text))


class _Model:
    """It is opened and loaded for the first question, which shows the form of its rows."""

    def __init__(self, job: AskJob, session: Session) -> None:
        self._job = job
        self._session = session
        self._base = job.model.base if job.as_base else None
        self._opened: tuple[ModelFiles[Any], int] | None = None
        self._strategy: Strategy | None = None
        store = open_store(job.store)
        fetch_model(job.model, store, session, weights=not self._base)
        if self._base:
            fetch_model(self._base, store, session)

    def _load(self, inputs: Inputs) -> Strategy:
        job = self._job
        files = inputs.files
        machine = ranks.claim_machine(job.hardware)
        files.require_fit(inputs.job)
        strategy = inputs.strategy(ranks.join(job.hardware), machine, precision=job.predicting.precision)
        strategy.packs = False  # its trial would be repeated for every batch
        weights = open_model(self._base, inputs.job.dataset.info.task, inputs.session) if self._base else files
        files.loaded = weights.placed_network(strategy)
        return strategy

    def _stream(self, files: ModelFiles[Any], is_wanted: bool) -> None:
        assert files.loaded
        network, _ = files.loaded
        vars(network).pop("generate", None)
        if is_wanted and files.has_language_head:
            has_beams = network.config.is_encoder_decoder and (files.generation_config().num_beams or 1) > 1
            if not has_beams:
                network.generate = partial(network.generate, streamer=_Streamer(files.tokenizer, self._session))

    def answer(self, question: Question) -> Answered:
        job = self._job
        dataset = question.dataset
        key = predict_key(dataset.id, job.model, question.predicting)
        shared = {"store": job.store, "model": job.model, "hardware": job.hardware}
        asked = PredictJob(**shared, key=key, dataset=dataset, predicting=question.predicting)
        self._opened = self._opened or open_for(asked, self._session)
        inputs = local_inputs(asked, *self._opened, self._session)
        try:
            self._strategy = self._strategy or self._load(inputs)
            self._stream(inputs.files, question.streams)
            predictor = parts_of(dataset.info.task).load_engine().predictor(inputs, self._strategy)
            rows = np.arange(dataset.info.rows)
            pq.write_table(with_cut_marked(predictor, rows), inputs.dataset / PREDICTIONS_FILE)
            return Answered(tokens=predictor.tokens if isinstance(predictor, Writer) else [])
        finally:
            shutil.rmtree(inputs.tokens)


def run(job: AskJob, session: Session) -> None:
    model = _Model(job, session)
    for line in sys.stdin:
        try:
            session.send(model.answer(Question.model_validate_json(line)))
        except (InputError, NonFiniteLoss) as error:  # which other rows need not meet
            session.send(Answered(failure=Failure.of(error)))
