"""The evaluate job: score a model as it is stored, and keep what it gave for every row."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from prefect_finetune.engine.fetching import fetch_model
from prefect_finetune.engine.inputs import Inputs, open_model, set_up_to_run
from prefect_finetune.engine.objective import Objective
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.kinds import parts_of
from prefect_finetune.spec.jobs import EvaluateJob
from prefect_finetune.spec.manifests import EvaluationDetails
from prefect_finetune.spec.results import Stored
from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import point

_SUMMARY = ("metrics", "baseline", "predictions", "precision", "dataset", "model")
"""The details that are in a file too, and so in the evaluation's id."""


@contextmanager
def _base_of(model: Objective[Any], inputs: Inputs, strategy: Strategy) -> Iterator[None]:
    """Make the model compute as its base does. One without an adapter stays so, since its weights are dropped."""
    if model.adapter:
        with model.adapter.disable_adapter():
            yield
        return
    job = inputs.job
    assert job.model.base
    model.network = strategy.network = strategy.module = None
    gc.collect()  # there may be room for only one of the two
    if strategy.accelerator.is_local_main_process:
        fetch_model(job.model.base, open_store(job.store), inputs.session)
    strategy.accelerator.wait_for_everyone()
    base = job.model.base.model_copy(update={"trust_remote_code": job.model.trust_remote_code})
    model.network, _ = open_model(base, job.dataset.info.task, inputs.session).placed_network(strategy)
    yield


def _keep(table: Any, folder: Path, split: str) -> None:
    if table is not None:
        folder.mkdir(exist_ok=True)
        pq.write_table(table, folder / f"{split}.parquet")


def evaluate(inputs: Inputs, strategy: Strategy, output: Path) -> EvaluationDetails | None:
    """Score every held-out split with the model, and with its baseline. The first rank writes and gets the result."""
    job = inputs.job
    parts = parts_of(job.dataset.info.task)
    scorer = parts.load_engine().scorer(inputs, strategy)
    has_base = parts.scored_beside_base and job.model.base is not None
    total = scorer.amount * (2 if has_base else 1)
    advance = inputs.session.counting(total)
    own = scorer.run("The model", advance)
    base = {}
    if has_base:
        with _base_of(scorer.model, inputs, strategy):
            base = scorer.run("The base model", advance)
    advance(total)
    if not strategy.accelerator.is_main_process:
        return None

    output.mkdir(exist_ok=True)
    metrics = {}
    baseline = {}
    for split, given in own.items():
        metrics[split], table, baseline[split] = scorer.judge(split, given, base.get(split))
        _keep(table, output / "predictions", split)
        if has_base:
            baseline[split], table, _ = scorer.judge(split, base[split], base[split])
            _keep(table, output / "baseline", split)
    scorer.write_extras(own, base, output)
    return EvaluationDetails(
        dataset=job.dataset.id,
        model=job.model.version,
        task=job.dataset.info.task,
        metrics={split: figures for split, figures in metrics.items() if figures},
        baseline={split: figures for split, figures in baseline.items() if figures},
        predictions={split: len(rows) for split, rows in scorer.splits.items()},
        precision=strategy.layout.precision,
        caveats=inputs.session.caveats,
    )


def run(job: EvaluateJob, session: Session) -> Stored | None:
    store = open_store(job.store)
    inputs, strategy = set_up_to_run(job, store, session)
    output = session.folder / "scores"
    details = evaluate(inputs, strategy, output)
    if details is None:
        return None
    summary = {name: getattr(details, name) for name in _SUMMARY}
    (output / "metrics.json").write_text(json.dumps(summary, indent=1))
    artifact = store.publish("evaluation", files_in(output), details)
    point(store, job.key, artifact, job.run_id)
    return Stored(path=artifact.path, id=artifact.id)
