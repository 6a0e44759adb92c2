"""Scores that are worked out on a CPU from a stored evaluation: TF-IDF's, and a user's own metrics."""

from typing import Any

from prefect_finetune.data.tables import dataset_of, scored_families
from prefect_finetune.keys import digest
from prefect_finetune.kinds import kind_of
from prefect_finetune.scores.outcomes import Outcomes
from prefect_finetune.scores.own import Metric
from prefect_finetune.scores.resampling import Families, difference, interval
from prefect_finetune.spec.references import Rivals
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import cached_note


def beside(metric: str, own: Outcomes, rival: Outcomes, families: Families) -> dict[str, Any]:
    found = (
        difference(metric, own, rival, families=families)
        if own.is_defined(metric) and rival.is_defined(metric)
        else None
    )
    return {
        "score": rival.score(metric),
        "difference": found.candidate - found.rival if found else None,
        "interval": list(found.interval) if found else None,
    }


def tfidf_scores(store: Store, evaluation: Artifact) -> Rivals:
    def make() -> Rivals:
        dataset, info = dataset_of(store, evaluation)
        kind, made = kind_of(info.task), Rivals()
        for split, figures in evaluation.details["metrics"].items():
            for metric in (each for each in info.metrics if each in figures):
                if rival := kind.tfidf(store, evaluation, split, metric):
                    own = kind.outcomes(store, evaluation, split, metric)
                    made.setdefault(split, {})[metric] = beside(
                        metric, own, rival, scored_families(store, dataset, split)
                    )
        return made

    found: Rivals = cached_note(store, evaluation.path, "tfidf", make)
    return found


def known_tfidf(store: Store, evaluation: Artifact) -> Rivals:
    """Return TF-IDF's scores if a run has worked them out. A command that only reads trains nothing."""
    found: Rivals = cached_note(store, evaluation.path, "tfidf", dict, write=False)
    return found


def own_scores(store: Store, evaluation: Artifact, metric: Metric, refresh: bool) -> dict[str, dict[str, Any]]:
    """Return each split's `rows`, `score`, `interval` and `baseline`. They are kept under the metric's source."""

    def of_split(split: str) -> dict[str, Any]:
        dataset, info = dataset_of(store, evaluation)
        kind, families = kind_of(info.task), scored_families(store, dataset, split)
        own, rival = metric.outcomes(kind.outputs(store, evaluation, split)), None
        if not kind.scored_beside_base and (other := kind.tfidf(store, evaluation, split, "")):
            rival = beside(metric.name, own, metric.outcomes(other), families)
        elif kind.scored_beside_base and split in evaluation.details["baseline"]:
            rival = {"score": metric.outcomes(kind.outputs(store, evaluation, split, True)).score(metric.name)}
        ends = interval(metric.name, own, families)
        return {
            "rows": len(own.rows),
            "score": own.score(metric.name),
            "interval": ends and list(ends),
            "baseline": rival,
        }

    def make() -> dict[str, dict[str, Any]]:
        return {split: of_split(split) for split in evaluation.details["metrics"]}

    name = f"metric-{digest([metric.name, metric.source])[:32]}"
    found: dict[str, dict[str, Any]] = cached_note(store, evaluation.path, name, make, refresh=refresh)
    return found
