"""The gate: a tag moves only to a model that beats its holder and a constant, on rows that neither has learned."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType

from prefect_finetune.errors import InputError, suggest
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.baselines import ScoredSplit
from prefect_finetune.lineage.notes import add_notes
from prefect_finetune.lineage.rows import rows_trained_on
from prefect_finetune.lineage.verdicts import Contest
from prefect_finetune.scores.outcomes import Outcomes, Rival
from prefect_finetune.scores.own import Metric
from prefect_finetune.spec.parameters import Promotion
from prefect_finetune.spec.records import Ruling, Verdict
from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import resolve
from prefect_finetune.store.tags import Tag, note_refusal, read_tag, replace_holder

_FEWEST_ROWS = 30
_SPLIT_REMEDY = (
    "Keep the same rows held out from run to run, by leaving split_by=order and split_seed as they were. "
    "To replace the current model now, score both on fresh rows with evaluate/model, or use `tag`"
)


def choose_metric(parameter: str, asked: str | None, info: DatasetInfo, own: Iterable[str] = ()) -> str:
    """`own` names the user's further metrics."""
    if not info.decision_split:
        raise InputError("data: it has no labelled rows to compare models on. Set validation_data.")
    metric = (asked or "").rpartition(":")[2] or info.metrics[0]
    known = [*info.metrics, *own]
    if metric not in known:
        raise InputError(f'{parameter}: "{metric}" is not a metric of this data. {suggest(metric, known)}')
    return metric


def holder_of(store: Store, name: str, tag: Tag, info: DatasetInfo) -> Artifact | None:
    if tag.artifact is None:
        return None
    holder = resolve(store, tag.artifact.partition("/")[2])
    kind = kind_of(info.task)
    if holder.type != "model" or kind_of(holder.as_model.task).pipeline != kind.pipeline:
        raise InputError(
            f'promote: "{name}" stands for {holder.path}, which is not {kind.model_noun}. Choose another tag.'
        )
    texts = holder.as_model.texts
    if texts not in (None, len(info.text_columns)):
        raise InputError(f'promote: "{name}" stands for a model of {texts} texts a row. Choose another tag.')
    return holder


def describe_leak(role: str, rows: set[int] | None, info: DatasetInfo) -> str:
    """Say what `rows_trained_on` found in the split that decides."""
    if rows is None:
        return f"{role}'s training data is gone, so it may have been trained on these rows"
    split = str(info.decision_split)
    return f"{role} was trained on {len(rows):,} of the {info.splits[split].rows:,} rows of {split}"


def _base_of(split: ScoredSplit) -> str | None:
    model = split.store.peek(f"models/{split.evaluation.as_evaluation.model}")
    return model.as_model.base_model if model else None


def _on_shared_rows(own: Outcomes, other: Outcomes) -> tuple[Outcomes, Outcomes]:
    return own.only(set(other.rows)), other.only(set(own.rows))


def paired(first: ScoredSplit, second: ScoredSplit, metric: str) -> tuple[Outcomes, Outcomes, bool]:
    """Return two evaluations' outcomes on the rows that both scored, and whether those are per byte."""
    other = second.outcomes(metric)
    if first.kind.depends_on_base(metric) and _base_of(first) != _base_of(second):
        is_trained_from_second = _base_of(first) == second.evaluation.as_evaluation.model
        base = first.base(metric) if is_trained_from_second else None
        if not base:
            raise InputError(
                f"the two have different bases, and {metric} measures each against its own. "
                "Set promote_metric to a metric of their answers, such as judge, or use `tag`"
            )
        other = base.outcomes
    own, other = _on_shared_rows(first.outcomes(metric), other)
    per_byte = own.truth != other.truth
    if per_byte:
        own, other = _on_shared_rows(first.outcomes_per_byte(), second.outcomes_per_byte())
    return own, other, per_byte


class _Undecided(Exception):
    pass


class Gate:
    def __init__(
        self,
        store: Store,
        model: Artifact,
        evaluation: Artifact,
        rules: Promotion,
        own_metrics: Mapping[str, Metric] = MappingProxyType({}),
    ) -> None:
        self.store = store
        self.model = model
        self.rules = rules
        self.name = str(rules.promote)
        self.split = ScoredSplit(store, evaluation)
        self.metric = choose_metric("promote_metric", rules.promote_metric, self.split.info, own_metrics)
        self._own_metric = own_metrics.get(self.metric)
        self._usual_metric = self.split.info.metrics[0] if self._own_metric else self.metric

    def decide(self, score: Callable[[Artifact], Artifact], by: str | None = None) -> Verdict:
        """`score` gives a holder's evaluation on the same dataset. If the tag moves meanwhile, all is done again."""
        while True:
            tag = read_tag(self.store, self.name)
            holder = holder_of(self.store, self.name, tag, self.split.info)
            verdict = Verdict(
                **dict(self._ruling(tag, holder, score)),
                tag=self.name,
                candidate=self.model.id,
                holder=holder.id if holder else None,
                dataset=self.split.dataset.id,
                split=self.split.name,
                margin=self.rules.promote_margin,
                confidence=self.rules.promote_confidence,
            )
            if verdict.promoted and not replace_holder(self.store, self.name, tag, self.model.path, by, verdict):
                continue
            if verdict.outcome in ("rejected", "undecided"):
                note_refusal(self.store, self.name, self.model.path, by, verdict)
            if verdict.outcome != "unchanged":
                add_notes(self.store, self.model.path, verdict=verdict)
            return verdict

    def _ruling(self, tag: Tag, holder: Artifact | None, score: Callable[[Artifact], Artifact]) -> Ruling:
        if tag.artifact == self.model.path:
            return Ruling(outcome="unchanged", metric=self.metric, reason="it holds the tag already")
        if tag.was_undone_from(self.model.path):  # or the next scheduled run would undo a person's undo
            reason = "its move was undone. `prefect-finetune tag` can reinstate it"
            return Ruling(outcome="rejected", metric=self.metric, reason=reason)
        try:
            return self._ruling_on_rows(holder, score)
        except _Undecided as reason:
            return Ruling(outcome="undecided", metric=self.metric, reason=str(reason))

    def _ruling_on_rows(self, holder: Artifact | None, score: Callable[[Artifact], Artifact]) -> Ruling:
        learned, warnings = self._learned(holder)
        own = self._outcomes(self.split)
        contest = self._against_holder(holder, own, score(holder)) if holder else self._for_first_model(own)
        rows = set(contest.own.rows)
        scored = len(own.rows) if holder else len(rows)
        if scored > len(rows):
            warnings.append(
                f"{scored - len(rows):,} of {scored:,} rows are left out, since not both scored them whole."
            )

        fair = len(rows - learned)
        remarks = {"warnings": warnings, "per_byte": contest.per_byte, "rows_left_out": len(rows & learned)}
        if fair < min(_FEWEST_ROWS, scored / 2):
            remedy = _SPLIT_REMEDY if rows & learned else "Raise max_length"
            reason = f"only {fair:,} of {scored:,} rows can compare it fairly with {contest.rival.name}. {remedy}"
            return Ruling(outcome="undecided", metric=self.metric, reason=reason).model_copy(update=remarks)
        ruling = contest.without(learned).ruling(self.rules.promote_margin)
        objection = self._objection(bool(holder), learned) if ruling.promoted else None
        if objection:
            return objection.model_copy(update=remarks | {"per_byte": False})
        return ruling.model_copy(update=remarks)

    def _learned(self, holder: Artifact | None) -> tuple[set[int], list[str]]:
        """Return the rows that either model was trained on, and what to say of them."""
        learned: set[int] = set()
        warnings = []
        for role, model in (("current model", holder), ("candidate", self.model)):
            rows = rows_trained_on(self.store, model, self.split.dataset, self.split.name) if model else set()
            if rows is None:
                raise _Undecided(f"the {describe_leak(role, rows, self.split.info)}. Use `tag`")
            if rows:
                learned |= rows
                warnings.append(f"The {describe_leak(role, rows, self.split.info)}, which are left out.")
        return learned, warnings

    def _outcomes(self, split: ScoredSplit) -> Outcomes:
        return self._own_metric.outcomes(split.outputs()) if self._own_metric else split.outcomes(self.metric)

    def _contest(self, metric: str, own: Outcomes, rival: Rival, per_byte: bool = False) -> Contest:
        return Contest(metric, own, rival, self.rules.promote_confidence, self.split.families, per_byte)

    def _against_holder(self, holder: Artifact, own: Outcomes, evaluation: Artifact) -> Contest:
        theirs = ScoredSplit(self.store, evaluation)
        per_byte = False
        try:
            if self._own_metric:
                own, other = _on_shared_rows(own, self._outcomes(theirs))
            else:
                own, other, per_byte = paired(self.split, theirs, self.metric)
        except InputError as error:
            raise _Undecided(str(error)) from None
        return self._contest(self.metric, own, Rival(f"the current model, {holder.id}", other), per_byte)

    def _against_constant(self) -> Contest | None:
        constant = self.split.constant(self._usual_metric)
        if not constant:
            return None
        metric = constant.outcomes.usable_metric(self._usual_metric)
        return self._contest(metric, self.split.outcomes(metric), constant)

    def _against(self, rival: Rival) -> Contest:
        return self._contest(self._usual_metric, self.split.outcomes(self._usual_metric), rival)

    def _for_first_model(self, own: Outcomes) -> Contest:
        """It must beat its base or, where that is not scored, the constant."""
        base = self.split.base(self._usual_metric)
        contest = self._against(base) if base else self._against_constant()
        assert contest
        if self._own_metric:
            other = self._own_metric.outcomes(self.split.outputs(of_baseline=True))
            if other.is_defined(self.metric):
                return self._contest(self.metric, own, Rival(contest.rival.name, other))
        return contest

    def _objection(self, has_holder: bool, learned: set[int]) -> Ruling | None:
        """Return the ruling on a model that has won its contest and is still no good."""
        if contest := self._against_constant():
            ruling = contest.without(learned).ruling()
            if ruling.outcome == "rejected":
                return ruling
        rival = self.split.base(self._usual_metric) if has_holder else self.split.cheap_baseline(self._usual_metric)
        if not rival:
            return None
        contest = self._against(rival).without(learned)
        return contest.ruling() if contest.is_clearly_lost else None
