"""The ask job: a model stays loaded, and predicts one row at a time as the predict job would."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from transformers import TextStreamer

from prefect_finetune.engine.inputs import Inputs, fetch_model, local_inputs, open_for, open_model
from prefect_finetune.engine.predict import assemble
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy, ranks
from prefect_finetune.keys import predict_key
from prefect_finetune.kinds import parts_of
from prefect_finetune.spec.jobs import Answered, AskJob, PredictJob, Written
from prefect_finetune.spec.references import INPUT_FILE, PREDICTIONS_FILE, DatasetRef
from prefect_finetune.store import open_store


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, session: Session) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._session = session

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._session.send(Written(text=text))


def _load(job: AskJob, inputs: Inputs) -> Strategy:
    files = inputs.files
    machine = ranks.claim_machine(job.hardware)
    files.require_fit(inputs.job)
    strategy = inputs.strategy(ranks.join(job.hardware), machine, precision=job.predicting.precision)
    strategy.packs = False  # a lone row has no padding
    base = job.model.base if job.as_base else None
    weights = open_model(base, inputs.job.dataset.info.task, inputs.session) if base else files
    network, _ = files.loaded = weights.placed_network(strategy)
    has_beams = network.config.is_encoder_decoder and (files.generation_config().num_beams or 1) > 1
    if files.has_language_head and not has_beams:
        network.generate = partial(network.generate, streamer=_Streamer(files.tokenizer, inputs.session))
    return strategy


def run(job: AskJob, session: Session) -> dict[str, Any]:
    store = open_store(job.store)
    opened = strategy = None
    base = job.model.base if job.as_base else None
    fetch_model(job.model, store, session, weights=not base)
    if base:
        fetch_model(base, store, session)
    for dataset in map(DatasetRef.model_validate_json, sys.stdin):
        key = predict_key(dataset.id, job.model, job.predicting)
        asked = PredictJob(key=key, dataset=dataset, **job.model_dump(exclude={"action", "as_base"}))
        opened = opened or open_for(asked, session)
        inputs = local_inputs(asked, *opened, session)
        strategy = strategy or _load(job, inputs)
        predictor = parts_of(dataset.info.task).load_engine().predictor(inputs, strategy)
        shards = Path(dataset.uri, "shards")
        shards.mkdir()
        pq.write_table(predictor(np.arange(1)), shards / "first")
        assemble(inputs.dataset / INPUT_FILE, shards, 1, base or job.model, inputs.dataset / PREDICTIONS_FILE, session)
        session.send(Answered())
    return {}
