"""The evaluate job: score a model as it is stored, and keep what it gave for every row."""

import json
from typing import Any

from prefect_finetune.engine.inputs import fetch_inputs
from prefect_finetune.engine.objectives import part_of
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import ranks
from prefect_finetune.spec.jobs import EvaluateJob
from prefect_finetune.store import open_store
from prefect_finetune.store.artifacts import files_in
from prefect_finetune.store.index import point


def run(job: EvaluateJob, session: Session) -> dict[str, Any]:
    store, machine, accelerator = open_store(job.store), ranks.claim_machine(job.hardware), ranks.join(job.hardware)
    inputs = fetch_inputs(job, store, session, accelerator)
    strategy, output = inputs.strategy(accelerator, machine, precision=job.scoring.precision), session.folder / "scores"
    (output / "predictions").mkdir(parents=True, exist_ok=True)
    details = part_of(job.dataset.info.task, "evaluation").evaluate(job, inputs, strategy, session, output)
    if not accelerator.is_main_process:
        return {}

    details |= {"precision": strategy.layout.precision, "dataset": job.dataset.id, "model": job.model.version}
    (output / "metrics.json").write_text(json.dumps(details, indent=1))
    details |= {"task": job.dataset.info.task, "caveats": session.caveats}
    artifact = store.publish("evaluation", files_in(output), details)
    point(store, job.key, artifact, job.run_id)
    return {"path": artifact.path}
