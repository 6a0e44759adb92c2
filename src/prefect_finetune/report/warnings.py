"""What a run says before its scores: that the rows were known, or that something simpler does better."""

from prefect_finetune.formatting import describe_interval
from prefect_finetune.lineage.abstention import abstention_of
from prefect_finetune.lineage.baselines import ScoredSplit, rival_scores, tfidf_scores
from prefect_finetune.lineage.gate import describe_leak
from prefect_finetune.lineage.rows import rows_trained_on
from prefect_finetune.spec.references import PROBE, Lead, direction
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import cached_note

_REMEDY = "Train for longer, change lr, or try another model."


def _leak(store: Store, model: Artifact, evaluation: Artifact) -> dict[str, str]:
    """A benchmark's rows are all scored, so warn if the model has learned over one in a hundred of them."""
    split = ScoredSplit(store, evaluation)
    if not (split.info.decision_split and split.kind.is_benchmark(split.info)):
        return {}
    rows = rows_trained_on(store, model, split.dataset, split.name)
    if not rows or len(rows) <= split.info.splits[split.name].rows / 100:
        return {}
    leak = describe_leak(f"model {model.id}", rows, split.info)
    remedy = f"Use other rows, such as those that it held out, with data=@{model.as_model.dataset}."
    return {"Trained on these rows": f"The {leak}, so the scores are too good. {remedy}"}


def loss_to(title: str, lead: Lead | None, metric: str) -> dict[str, str]:
    if not lead or lead.score is None or lead.difference is None or lead.interval is None:
        return {}
    if lead.difference * direction(metric) >= 0:
        return {}
    low, high = lead.interval
    doubt = ", though these rows cannot rule out chance" if low <= 0 <= high else ""
    scores = f"{metric} {lead.score + lead.difference:.3f} against {lead.score:.3f}"
    ends = f"95% interval of the difference {describe_interval(lead.interval, signed=True)}"
    return {f"Loses to {title}": f"This model loses to {title}{doubt}: {scores} ({ends}). {_REMEDY}"}


def _no_better_than_constant(split: ScoredSplit, metric: str) -> dict[str, str]:
    constant = split.constant(metric)
    if not constant:
        return {}
    metric = constant.outcomes.usable_metric(metric)
    own = split.outcomes(metric).score(metric)
    other = constant.outcomes.score(metric)
    if own is None or other is None or (own - other) * direction(metric) > 0:
        return {}
    problem = f"This model is no better than {constant.name}: {metric} {own:.3f} against {other:.3f}."
    return {"No better than a constant": f"{problem} {_REMEDY}"}


def _rivals(store: Store, evaluation: Artifact) -> dict[str, str]:
    split = ScoredSplit(store, evaluation)
    if not split.info.decision_split:
        return {}
    metric = split.info.metrics[0]
    over_tfidf = tfidf_scores(store, evaluation).get(split.name, {}).get(metric)
    warnings = _no_better_than_constant(split, metric) | loss_to(split.kind.tfidf_title, over_tfidf, metric)
    cheap = None if over_tfidf else split.cheap_baseline(metric)
    base = split.base(metric) if evaluation.as_evaluation.baseline else None
    over_probe = rival_scores(store, evaluation).get(PROBE, {}).get(split.name, {}).get(metric)
    if over_probe and max(over_probe.interval or [0]) < 0:  # a model that starts from it is often level with it
        warnings |= loss_to(f"the {PROBE}", over_probe, metric)
    model = store.peek(f"models/{evaluation.as_evaluation.model}")
    abstention = abstention_of(model, split) if model else None
    if abstention and abstention.fault:
        remedy = "Add rows, or lower target_accuracy."
        warnings["Misses its target accuracy"] = f"This model misses its target: {abstention.fault}. {remedy}"
    for rival in filter(None, [cheap, base]):
        warnings |= loss_to(rival.name, split.lead(metric, split.outcomes(metric), rival.outcomes), metric)
    return warnings


def warnings_of(store: Store, evaluation: Artifact) -> dict[str, str]:
    warnings = cached_note(store, evaluation.path, "rivals", lambda: _rivals(store, evaluation))
    if model := store.peek(f"models/{evaluation.as_evaluation.model}"):
        return cached_note(store, evaluation.path, "leak", lambda: _leak(store, model, evaluation)) | warnings
    return warnings
