"""A stored evaluation's rows beside those of its baselines, and the scores that are worked out from them on a CPU."""

from functools import cached_property

from prefect_finetune.data.tables import dataset_of, scored_families
from prefect_finetune.keys import digest
from prefect_finetune.kinds import kind_of
from prefect_finetune.scores.outcomes import Outcomes, Outputs, Rival, on_shared_rows
from prefect_finetune.scores.own import NO_OUTCOMES, Metric
from prefect_finetune.scores.resampling import Families, difference, interval
from prefect_finetune.spec.references import Lead, OwnScore, Rivals
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import cached_note


class ScoredSplit:
    """One split of an evaluation: by default, the one that decides between models."""

    def __init__(self, store: Store, evaluation: Artifact, name: str | None = None) -> None:
        self.store = store
        self.evaluation = evaluation
        self.dataset, self.info = dataset_of(store, evaluation)
        self.kind = kind_of(self.info.task)
        self.name = name or str(self.info.decision_split)

    @property
    def metrics(self) -> list[str]:
        """Those of the dataset's metrics that were scored."""
        figures = self.evaluation.as_evaluation.metrics[self.name]
        return [metric for metric in self.info.metrics if metric in figures]

    @cached_property
    def families(self) -> Families:
        return scored_families(self.store, self.dataset, self.name)

    def outcomes(self, metric: str) -> Outcomes:
        return self.kind.outcomes(self.store, self.evaluation, self.name, metric)

    def outcomes_per_byte(self) -> Outcomes:
        return self.kind.outcomes_per_byte(self.store, self.evaluation, self.name)

    def outputs(self, of_baseline: bool = False) -> Outputs:
        return self.kind.outputs(self.store, self.evaluation, self.name, of_baseline)

    def constant(self, metric: str) -> Rival | None:
        return self.kind.constant(self.store, self.evaluation, self.name, metric)

    def base(self, metric: str) -> Rival | None:
        return self.kind.base(self.store, self.evaluation, self.name, metric)

    def cheap_baseline(self, metric: str) -> Rival | None:
        return self.kind.cheap_baseline(self.store, self.evaluation, self.name, metric)

    def tfidf(self, metric: str) -> Outcomes | None:
        return self.kind.tfidf(self.store, self.evaluation, self.name, metric)

    def rivals(self) -> dict[str, Outcomes]:
        return self.kind.rivals(self.store, self.evaluation, self.name)

    def interval(self, metric: str, outcomes: Outcomes) -> list[float] | None:
        ends = interval(metric, outcomes, self.families)
        return list(ends) if ends else None

    def lead(self, metric: str, own: Outcomes, rival: Outcomes) -> Lead:
        own, rival = on_shared_rows(own, rival) if own.rows else (own, rival)
        if not (own.is_defined(metric) and rival.is_defined(metric)):
            return Lead(score=rival.score(metric), difference=None, interval=None)
        paired = difference(metric, own, rival, families=self.families)
        return Lead(score=rival.score(metric), difference=paired.gap, interval=list(paired.interval))


def scored_splits(store: Store, evaluation: Artifact) -> list[ScoredSplit]:
    return [ScoredSplit(store, evaluation, name) for name in evaluation.as_evaluation.metrics]


def tfidf_scores(store: Store, evaluation: Artifact) -> Rivals:
    def make() -> Rivals:
        leads = Rivals()
        for split in scored_splits(store, evaluation):
            for metric in split.metrics:
                if rival := split.tfidf(metric):
                    leads.setdefault(split.name, {})[metric] = split.lead(metric, split.outcomes(metric), rival)
        return leads

    return cached_note(store, evaluation.path, "tfidf", make, Rivals)


def known_tfidf(store: Store, evaluation: Artifact) -> Rivals:
    """Return TF-IDF's scores if a run has worked them out. A command that only reads trains nothing."""
    return cached_note(store, evaluation.path, "tfidf", Rivals, Rivals, write=False)


def rival_scores(store: Store, evaluation: Artifact) -> dict[str, Rivals]:
    """Return the same for the probe and the teacher, by their titles."""

    def make() -> dict[str, Rivals]:
        leads: dict[str, Rivals] = {}
        for split in scored_splits(store, evaluation):
            for title, rival in split.rivals().items():
                own = {metric: split.lead(metric, split.outcomes(metric), rival) for metric in split.metrics}
                leads.setdefault(title, {})[split.name] = own
        return leads

    return cached_note(store, evaluation.path, "leads", make, dict[str, Rivals])


def known_rivals(store: Store, evaluation: Artifact) -> dict[str, Rivals]:
    return cached_note(store, evaluation.path, "leads", dict, dict[str, Rivals], write=False)


def _own_baselines(split: ScoredSplit, metric: Metric, own: dict[str, Outcomes]) -> dict[str, Lead]:
    if not split.kind.scored_beside_base:
        tfidf = split.tfidf("")
        if not tfidf:
            return {}
        rivals = metric.named_outcomes(tfidf)
        return {name: split.lead(name, outcomes, rivals.get(name, NO_OUTCOMES)) for name, outcomes in own.items()}
    if split.name not in split.evaluation.as_evaluation.baseline:
        return {}
    base = metric.named_outcomes(split.outputs(of_baseline=True))
    return {name: Lead(score=base.get(name, NO_OUTCOMES).score(name)) for name in own}


def own_scores(store: Store, evaluation: Artifact, metric: Metric, refresh: bool) -> dict[str, dict[str, OwnScore]]:
    """Return each number of a user's own metric, by name and split. It is kept under the metric's source."""

    def make() -> dict[str, dict[str, OwnScore]]:
        scores: dict[str, dict[str, OwnScore]] = {}
        for split in scored_splits(store, evaluation):
            own = metric.named_outcomes(split.outputs())
            baselines = _own_baselines(split, metric, own)
            for name, outcomes in own.items():
                scores.setdefault(name, {})[split.name] = OwnScore(
                    rows=len(outcomes.rows),
                    score=outcomes.score(name),
                    baseline=baselines.get(name),
                    interval=split.interval(name, outcomes),
                )
        return scores

    name = f"metric-{digest([metric.name, metric.source])[:32]}"
    return cached_note(store, evaluation.path, name, make, dict[str, dict[str, OwnScore]], refresh=refresh)
