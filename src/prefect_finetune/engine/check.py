"""The check job: what would fail on a GPU machine fails here first, on a CPU and without weights."""

from typing import Any

from prefect_finetune.engine.inputs import fetch_model, open_for, stored_tokens
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.trace import build_fake, trace
from prefect_finetune.engine.workload import measure
from prefect_finetune.spec.jobs import CheckJob, TrainJob
from prefect_finetune.store import open_store


def run(check: CheckJob, session: Session) -> dict[str, Any]:
    job, store, info = check.job, open_store(check.store), check.job.dataset.info
    recipe = job.recipe if isinstance(job, TrainJob) else None
    fetch_model(job.model, store, session, weights=False)
    files, max_length = open_for(job, session)
    if recipe and job.model.adapter:
        files.treat_as_merged()
    if check.size_only:
        active = files.skeleton.num_parameters(exclude_embeddings=True)
        return {"parameters": files.skeleton.num_parameters(), "active": active, "longest": max_length}
    files.require_fit(job)
    tokens = store.fetch(stored_tokens(store, job.dataset, files, max_length, session), session.folder / "tokens")
    workload = measure(files, info, tokens, max_length, recipe).model_dump()
    if not recipe:
        return workload

    dataset = store.fetch(store.load(f"datasets/{job.dataset.id}"), session.folder / "dataset", ["train.parquet"])
    rows, recipe = files.rows(dataset, tokens, "train", info), recipe.as_traced()
    quiet = Session(session.folder, lambda _: None)  # training says these things itself
    model = build_fake(files, info, recipe, rows, quiet)
    try:
        return workload | {"trace": trace(model, rows, recipe.precision, quiet).model_dump(mode="json")}
    except Exception as error:  # no reason to refuse: a sound network may need values, as some mixtures do
        return workload | {"untraced_because": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
