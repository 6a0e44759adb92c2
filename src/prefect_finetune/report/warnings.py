"""What a run says before its scores: that training diverged, that the rows were known, or that TF-IDF did better."""

from statistics import median

from prefect_finetune.data.tables import dataset_of
from prefect_finetune.formatting import describe_interval
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.gate import describe_leak
from prefect_finetune.lineage.rows import rows_trained_on
from prefect_finetune.spec.references import TRAINING_FILE, DatasetInfo, Rivals, direction
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import read_json


def divergence(store: Store, model: Artifact, info: DatasetInfo) -> dict[str, str]:
    steps = read_json(store, model, TRAINING_FILE)["history"]["steps"][: model.details["training"].get("kept_step")]
    losses = [step["loss"] for step in steps if step["loss"] is not None]
    if not losses or not kind_of(info.task).has_diverged(
        losses[0], last := median(losses[len(losses) * 2 // 3 :]), info
    ):
        return {}
    return {
        "Diverged": f"Training diverged: the loss rose from {losses[0]:,.2f} to {last:,.2f}. "
        f"Do not use this model; lower lr (it is {model.details['recipe']['lr']:g}) and train again."
    }


def leak(store: Store, model: Artifact, evaluation: Artifact) -> dict[str, str]:
    """Warn if a stored model has learned over one in a hundred of the scored rows. Many datasets repeat a few."""
    dataset, info = dataset_of(store, evaluation)
    rows = rows_trained_on(store, model, dataset, split := str(info.decision_split))
    if not rows or len(rows) <= info.splits[split].rows / 100:
        return {}
    return {
        "Trained on these rows": f"The {describe_leak(f'model {model.id}', rows, info)}, so the scores are too good. "
        f"Use other rows, such as those that it held out, with data=@{model.details['dataset']}."
    }


def loss_to_tfidf(title: str, tfidf: Rivals, split: str, metric: str) -> dict[str, str]:
    rival = tfidf.get(split, {}).get(metric, {})
    if (gap := rival.get("difference") or 0) * direction(metric) >= 0:
        return {}
    low, high = rival["interval"]
    doubt = ", though these rows cannot rule out chance" if low <= 0 <= high else ""
    return {
        f"Loses to {title}": f"This model loses to {title}{doubt}: {metric} "
        f"{rival['score'] + gap:.3f} against {rival['score']:.3f} (95% interval of the difference "
        f"{describe_interval(rival['interval'], signed=True)}). Train for longer, raise lr, or try another model."
    }
