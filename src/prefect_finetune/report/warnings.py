"""What a run says before its scores: that the rows were known, or that something simpler does better."""

from typing import Any

from prefect_finetune.data.tables import dataset_of, scored_families
from prefect_finetune.formatting import describe_interval
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.baselines import beside
from prefect_finetune.lineage.gate import describe_leak
from prefect_finetune.lineage.rows import rows_trained_on
from prefect_finetune.spec.references import direction
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import cached_note

_REMEDY = "Train for longer, change lr, or try another model."


def _leak(store: Store, model: Artifact, evaluation: Artifact) -> dict[str, str]:
    """A benchmark's rows are all scored, so warn if the model has learned over one in a hundred of them."""
    dataset, info = dataset_of(store, evaluation)
    if not (kind_of(info.task).is_benchmark(info) and (split := info.decision_split)):
        return {}
    rows = rows_trained_on(store, model, dataset, split)
    if not rows or len(rows) <= info.splits[split].rows / 100:
        return {}
    return {
        "Trained on these rows": f"The {describe_leak(f'model {model.id}', rows, info)}, so the scores are too good. "
        f"Use other rows, such as those that it held out, with data=@{model.details['dataset']}."
    }


def loss_to(title: str, rival: dict[str, Any], metric: str) -> dict[str, str]:
    """`rival` has its `score`, and the model's `difference` from it with its `interval`."""
    if (gap := rival.get("difference") or 0) * direction(metric) >= 0:
        return {}
    low, high = rival["interval"]
    doubt = ", though these rows cannot rule out chance" if low <= 0 <= high else ""
    return {
        f"Loses to {title}": f"This model loses to {title}{doubt}: {metric} "
        f"{rival['score'] + gap:.3f} against {rival['score']:.3f} (95% interval of the difference "
        f"{describe_interval(rival['interval'], signed=True)}). {_REMEDY}"
    }


def _no_better_than_constant(store: Store, evaluation: Artifact, split: str, metric: str) -> dict[str, str]:
    kind = kind_of(dataset_of(store, evaluation)[1].task)
    if not (constant := kind.constant(store, evaluation, split, metric)):
        return {}
    metric = constant.outcomes.usable_metric(metric)
    own, other = kind.outcomes(store, evaluation, split, metric).score(metric), constant.outcomes.score(metric)
    if own is None or other is None or (own - other) * direction(metric) > 0:
        return {}
    problem = f"This model is no better than {constant.name}: {metric} {own:.3f} against {other:.3f}."
    return {"No better than a constant": f"{problem} {_REMEDY}"}


def _rivals(store: Store, evaluation: Artifact) -> dict[str, str]:
    dataset, info = dataset_of(store, evaluation)
    if not (split := info.decision_split):
        return {}
    kind, metric = kind_of(info.task), info.metrics[0]
    found = _no_better_than_constant(store, evaluation, split, metric)
    base = kind.base(store, evaluation, split, metric) if evaluation.details["baseline"] else None
    for rival in filter(None, [kind.cheap_baseline(store, evaluation, split, metric), base]):
        own = kind.outcomes(store, evaluation, split, metric)
        found |= loss_to(
            rival.name, beside(metric, own, rival.outcomes, scored_families(store, dataset, split)), metric
        )
    return found


def warnings_of(store: Store, evaluation: Artifact) -> dict[str, str]:
    found: dict[str, str] = cached_note(store, evaluation.path, "rivals", lambda: _rivals(store, evaluation))
    if model := store.peek(f"models/{evaluation.details['model']}"):
        found = cached_note(store, evaluation.path, "leak", lambda: _leak(store, model, evaluation)) | found
    return found
