"""The steps, for your own flows. Each has its deployment's defaults, cache and targets."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect.context import FlowRunContext

from prefect_finetune import tasks
from prefect_finetune.api.submitting import Submittable
from prefect_finetune.blocks import FinetuneStore
from prefect_finetune.coordinator.extras import rows_to_replay
from prefect_finetune.coordinator.preparing import pin, place, scoring_run, training_run
from prefect_finetune.errors import InputError
from prefect_finetune.flows import predict as predicting
from prefect_finetune.flows.evaluate import promote_if_asked, score
from prefect_finetune.flows.export import export_and_copy
from prefect_finetune.flows.finetune import train_and_score
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.rows import training_sets
from prefect_finetune.run import Run
from prefect_finetune.spec.compute import Budget, Compute, Sharding
from prefect_finetune.spec.exports import Exporting, ExportRef
from prefect_finetune.spec.extras import ExtraInputs
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.forms import EvaluateParameters, ExportParameters, PredictParameters
from prefect_finetune.spec.jobs import EvaluateJob
from prefect_finetune.spec.outcome import Promotion, Tracking
from prefect_finetune.spec.parameters import ModelChoice, Predicting, Recipe, Sampling, Scoring
from prefect_finetune.spec.reading import DataSource
from prefect_finetune.spec.records import Verdict
from prefect_finetune.spec.references import DatasetRef, EvaluationRef, ModelRef, ModelSource, PredictionsRef
from prefect_finetune.store.live_runs import mark_live
from prefect_finetune.tasks.predict import deliver

AnyModel = str | ModelChoice | ModelRef
"""A text is a Hub id, a folder, or @ and a stored model's id or tag."""


@contextmanager
def _store() -> Iterator[FinetuneStore]:
    if FlowRunContext.get() is None:
        raise InputError("These functions run Prefect tasks. Call them inside a function that has @flow.")
    store = FinetuneStore.current()
    with mark_live(store.opened):
        yield store


def _values(model: AnyModel, dataset: DatasetRef | None, *groups: Group | None) -> dict[str, Any]:
    """Return the parameters that were set. The others take the deployment's defaults."""
    if not isinstance(model, ModelChoice):
        model = ModelChoice(model=model if isinstance(model, str) else f"@{model.id}")
    chosen = (group.model_dump(exclude_unset=True) for group in (model, *groups) if group)
    return ({"data": f"@{dataset.id}"} if dataset else {}) | {
        name: value for values in chosen for name, value in values.items()
    }


def _without_learned_rows(
    dataset: DatasetRef, model: ModelSource, store: FinetuneStore, replayed: Sequence[DatasetRef] = ()
) -> DatasetRef:
    """Return the dataset, less any scored rows that the model has learned elsewhere, or will."""
    if not replayed and set(training_sets(store.opened, [model])) <= {dataset.id}:
        return dataset
    return tasks.download(DataSource(data=f"@{dataset.id}"), Sampling(), store, models=[model], learned=replayed)


@Submittable
def download(data: str | DataSource, sampling: Sampling | None = None, *, for_training: bool = True) -> DatasetRef:
    """Put a dataset in the store. Without `for_training`, no rows are held out and a lone file is scored whole."""
    source = DataSource.parse({"data": data}) if isinstance(data, str) else data
    with _store() as store:
        return tasks.download(source, sampling or Sampling(), store, for_training=for_training)


@Submittable
def fine_tune(
    dataset: DatasetRef,
    model: AnyModel,
    *settings: Recipe | ExtraInputs | Compute | Sharding | Budget | Tracking,
    refresh: bool = False,
) -> ModelRef:
    """Train a model. It is scored on the same machine, so `evaluate` on this dataset is then a cache hit."""
    p = kind_of(dataset.info.task).form.parse(_values(model, dataset, *settings) | {"refresh": refresh})
    with _store() as store:
        placed = place(p)
        base = pin(p, store)
        replayed = rows_to_replay(p, store)
        run = training_run(p, _without_learned_rows(dataset, base, store, replayed), base, placed, store, replayed)
        trained = train_and_score(run).model
    assert trained
    return trained


def _scoring_run(values: dict[str, Any], dataset: DatasetRef, store: FinetuneStore) -> Run[EvaluateJob]:
    p = EvaluateParameters.parse(values)
    placed = place(p)
    model = pin(p, store)
    return scoring_run(p, _without_learned_rows(dataset, model, store), model, placed, store)


@Submittable
def evaluate(
    model: AnyModel, dataset: DatasetRef, *settings: Scoring | ExtraInputs | Compute | Budget, refresh: bool = False
) -> EvaluationRef:
    """Score a model on a dataset's held-out splits."""
    with _store() as store:
        values = _values(model, dataset, *settings) | {"refresh": refresh}
        run = _scoring_run(values, dataset, store)
        evaluation = score(run).evaluation
    assert evaluation
    return evaluation.model_copy(update={"cached": not run.attempts})  # also if this very flow run made it


@Submittable
def promote(
    model: AnyModel, dataset: DatasetRef, to: str | Promotion, *settings: Scoring | ExtraInputs | Compute | Budget
) -> Verdict:
    """Move a tag to a stored model, if it beats the tag's current model on this dataset."""
    rules = Promotion.parse({"promote": to}) if isinstance(to, str) else to
    if not rules.promote:
        raise InputError("promote: name the tag to move.")
    with _store() as store:
        run = _scoring_run(_values(model, dataset, rules, *settings), dataset, store)
        verdict = promote_if_asked(run, score(run))
    assert verdict
    return verdict


@Submittable
def predict(
    model: AnyModel,
    data: str | DataSource | DatasetRef,
    *settings: Predicting | Compute | Budget,
    output: str | Path | None = None,
    overwrite: bool = False,
    refresh: bool = False,
) -> PredictionsRef:
    """Run a model over a file's rows. `output` is a file to write, here or on S3, or sql://BLOCK/TABLE."""
    if not isinstance(data, DataSource):
        data = DataSource.parse({"data": data if isinstance(data, str) else f"@{data.id}"})
    values = _values(model, None, data, *settings)
    values |= {"refresh": refresh, "output": output and str(output), "overwrite": overwrite}
    with _store() as store:
        run = predicting.prepare(PredictParameters.parse(values), store)
        made = predicting.predict_and_compare(run)
        if destination := predicting.destination(run.parameters, store):
            deliver(made, destination, store)
    return made


@Submittable
def export(
    model: AnyModel,
    *settings: Exporting,
    dataset: DatasetRef | None = None,
    output: str | Path | None = None,
    refresh: bool = False,
) -> ExportRef:
    """Convert a stored model to ONNX or GGUF, and score it in that runtime. `output` is a new or empty folder."""
    values = _values(model, dataset, *settings) | {"refresh": refresh, "output": output and str(output)}
    with _store() as store:
        return export_and_copy(ExportParameters.parse(values), store).export
