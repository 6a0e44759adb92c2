"""The gate: a tag moves only to a model that beats its holder and a constant, on rows that neither has learned."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from prefect_finetune.errors import InputError, suggest
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.abstention import abstention_of, decisions_of, measure_abstention
from prefect_finetune.lineage.baselines import ScoredSplit
from prefect_finetune.lineage.guard import Guard
from prefect_finetune.lineage.labels import LabelChanges, label_changes
from prefect_finetune.lineage.notes import add_notes
from prefect_finetune.lineage.rows import rows_trained_on
from prefect_finetune.lineage.verdicts import Contest
from prefect_finetune.scores.abstention import COVERAGE
from prefect_finetune.scores.outcomes import Outcomes, Rival, on_shared_rows
from prefect_finetune.scores.own import Metric
from prefect_finetune.spec.folds import CROSS_VALIDATION
from prefect_finetune.spec.outcome import Promotion
from prefect_finetune.spec.records import Ruling, Verdict
from prefect_finetune.spec.references import PROBE, DatasetInfo
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import resolve
from prefect_finetune.store.tags import Tag, note_refusal, read_tag, replace_holder

_FEWEST_ROWS = 30
_SPLIT_REMEDY = (
    "Keep the same rows held out from run to run, by leaving split_by=order and split_seed as they were. "
    "To replace the current model now, score both on fresh rows with evaluate/model, or use `tag`"
)


def choose_metric(parameter: str, asked: str | None, info: DatasetInfo, own: Iterable[str] = ()) -> str:
    """`own` names the further metrics that may decide."""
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
    own, other = on_shared_rows(first.outcomes(metric), other)
    per_byte = own.truth != other.truth
    if per_byte:
        own, other = on_shared_rows(first.outcomes_per_byte(), second.outcomes_per_byte())
    return own, other, per_byte


class Answer(NamedTuple):
    """A person's, to the proposal to replace this holder."""

    holder: str | None
    approves: bool


class _Undecided(Exception):
    pass


class Gate:
    def __init__(
        self,
        store: Store,
        model: Artifact,
        evaluation: Artifact,
        rules: Promotion,
        score: Callable[[Artifact], Artifact],
        own_metrics: Mapping[str, Metric] = MappingProxyType({}),
        guard: Guard | None = None,
    ) -> None:
        """`score` gives a holder's evaluation on the same dataset."""
        self.store = store
        self.model = model
        self.rules = rules
        self.name = str(rules.promote)
        self.split = ScoredSplit(store, evaluation)
        info = self.split.info
        self._score = score
        self._guard = guard
        self._target = model.as_model.target_accuracy
        further = [*own_metrics, *([COVERAGE] if self._target else [])]
        self.metric = choose_metric("promote_metric", rules.promote_metric, info, further)
        self._own_metric = own_metrics.get(self.metric)
        self._usual_metric = self.metric if self.metric in info.metrics else info.metrics[0]

    def proposal(self) -> Verdict:
        return self._verdict(read_tag(self.store, self.name))

    def decide(self, by: str | None = None, answer: Answer | None = None) -> Verdict:
        """Move the tag, or note why not. If the tag moves meanwhile, all is done again."""
        while True:
            tag = read_tag(self.store, self.name)
            verdict = self._verdict(tag)
            if verdict.promoted and self.rules.confirm_promotion:
                verdict = _as_answered(verdict, answer)
            if verdict.promoted and not replace_holder(self.store, self.name, tag, self.model.path, by, verdict):
                continue
            if verdict.outcome in ("rejected", "undecided"):
                note_refusal(self.store, self.name, self.model.path, by, verdict)
            if verdict.outcome != "unchanged":
                add_notes(self.store, self.model.path, verdict=verdict)
            return verdict

    def _verdict(self, tag: Tag) -> Verdict:
        holder = holder_of(self.store, self.name, tag, self.split.info)
        changes = self._changes(holder) if holder else LabelChanges()
        ruling = self._ruling(tag, holder)
        if str(changes) and not ruling.promoted:
            stale = "The current model still answers with its old classes. `tag` replaces it without a test."
            ruling = ruling.model_copy(update={"warnings": [*ruling.warnings, stale]})
        return Verdict(
            **dict(ruling),
            tag=self.name,
            candidate=self.model.id,
            holder=holder.id if holder else None,
            dataset=self.split.dataset.id,
            split=self.split.name,
            margin=self.rules.promote_margin,
            confidence=self.rules.promote_confidence,
            added_labels=changes.added,
            dropped_labels=changes.dropped,
            renamed_labels=changes.renamed,
        )

    def _changes(self, holder: Artifact) -> LabelChanges:
        return label_changes(self.store, holder, self.split.info, self.rules.renamed_labels)

    def _ruling(self, tag: Tag, holder: Artifact | None) -> Ruling:
        if tag.artifact == self.model.path:
            return Ruling(outcome="unchanged", metric=self.metric, reason="it holds the tag already")
        if tag.was_undone_from(self.model.path):  # or the next scheduled run would undo a person's undo
            reason = "its move was undone. `prefect-finetune tag` can reinstate it"
            return Ruling(outcome="rejected", metric=self.metric, reason=reason)
        try:
            return self._ruling_on_rows(holder)
        except _Undecided as reason:
            return Ruling(outcome="undecided", metric=self.metric, reason=str(reason))

    def _ruling_on_rows(self, holder: Artifact | None) -> Ruling:
        learned, warnings = self._learned(holder)
        own = self._outcomes()
        contest = self._against_holder(holder, own, learned) if holder else self._for_first_model(own)
        rows = set(contest.own.rows)
        scored = len(own.rows) if holder else len(rows)
        if scored > len(rows):
            warnings.append(
                f"{scored - len(rows):,} of {scored:,} rows are left out, since not both scored them whole."
            )

        fair = len(rows - learned)
        remarks = {"warnings": warnings, "per_byte": contest.per_byte, "rows_left_out": len(rows & learned)}
        if fair < min(_FEWEST_ROWS, (scored - self._cross_validated_rows()) / 2):
            remedy = _SPLIT_REMEDY if rows & learned else "Raise max_length"
            reason = f"only {fair:,} of {scored:,} rows can compare it fairly with {contest.rival.name}. {remedy}"
            return Ruling(outcome="undecided", metric=self.metric, reason=reason).model_copy(update=remarks)
        ruling = contest.without(learned).ruling(self.rules.promote_margin)
        objection = self._objection(bool(holder), learned) if ruling.promoted else None
        if objection:
            return objection.model_copy(update=remarks | {"per_byte": False})
        return ruling.model_copy(update=remarks)

    def _cross_validated_rows(self) -> int:
        """Return how many of the split's rows are training rows, which a holder is expected to know."""
        if self.split.name != CROSS_VALIDATION:
            return 0
        return self.store.load(f"datasets/{self.model.as_model.dataset}").as_dataset.info.splits["train"].rows

    def _learned(self, holder: Artifact | None) -> tuple[set[int], list[str]]:
        """Return the rows that either model was trained on, and what to say of them."""
        candidate: Artifact | None = self.model
        if self.split.name == CROSS_VALIDATION:  # the folds' models knew only what their base did
            candidate = self.store.peek(f"models/{self.model.as_model.base_model}")
        learned: set[int] = set()
        warnings = []
        for role, model in (("current model", holder), ("candidate", candidate)):
            rows = rows_trained_on(self.store, model, self.split.dataset, self.split.name) if model else set()
            if rows is None:
                raise _Undecided(f"the {describe_leak(role, rows, self.split.info)}. Use `tag`")
            if rows:
                learned |= rows
                warnings.append(f"The {describe_leak(role, rows, self.split.info)}, which are left out.")
        return learned, warnings

    def _outcomes(self) -> Outcomes:
        if self._own_metric:
            return self._own_metric.outcomes(self.split.outputs())
        if self.metric == COVERAGE:
            return decisions_of(self.model, self.split).coverage
        return self.split.outcomes(self.metric)

    def _contest(self, metric: str, own: Outcomes, rival: Rival, per_byte: bool = False) -> Contest:
        return Contest(metric, own, rival, self.rules.promote_confidence, self.split.families, per_byte)

    def _against_holder(self, holder: Artifact, own: Outcomes, learned: set[int]) -> Contest:
        theirs = ScoredSplit(self.store, self._score(holder))
        changes = self._changes(holder)
        per_byte = False
        try:
            if self._own_metric:
                outputs = theirs.outputs().relabelled(lambda label: changes.today(label) or label)
                own, other = on_shared_rows(own, self._own_metric.outcomes(outputs))
            elif self.metric == COVERAGE:
                other = self._coverage_of(holder, theirs, learned)
            else:
                own, other, per_byte = paired(self.split, theirs, self.metric)
                other = other.relabelled(changes.today)
        except InputError as error:
            raise _Undecided(str(error)) from None
        return self._contest(self.metric, own, Rival(f"the current model, {holder.id}", other), per_byte)

    def _coverage_of(self, holder: Artifact, theirs: ScoredSplit, learned: set[int]) -> Outcomes:
        """A holder keeps its own threshold only if that is for the same accuracy, and still gives it."""
        assert self._target
        decisions = decisions_of(holder, theirs)
        decisions = replace(decisions, outcomes=decisions.outcomes.relabelled(self._changes(holder).today))
        fair = decisions.only(set(decisions.outcomes.rows) - learned)
        if holder.as_model.target_accuracy != self._target:
            fair = replace(fair, min_confidence=0).held_to(self._target)
        elif measure_abstention(fair, self._target, theirs).misses_target:
            fair = fair.held_to(self._target)
        return replace(decisions, min_confidence=fair.min_confidence).coverage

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
            own, other = on_shared_rows(own, self._own_metric.outcomes(self.split.outputs(of_baseline=True)))
            if other.is_defined(self.metric):
                return self._contest(self.metric, own, Rival(contest.rival.name, other))
        return contest

    def _objection(self, has_holder: bool, learned: set[int]) -> Ruling | None:
        """Return the ruling on a model that has won its contest and is still no good."""
        if contest := self._against_constant():
            ruling = contest.without(learned).ruling()
            if ruling.outcome == "rejected":
                return ruling
        harm = self._guard.harm(self.store, self.rules.promote_confidence) if self._guard else None
        if harm:
            return Ruling(outcome="rejected", metric=self.metric, reason=harm)
        abstention = abstention_of(self.model, self.split)
        if abstention and abstention.fault:
            return Ruling(outcome="rejected", metric=self.metric, reason=abstention.fault)
        for rival in filter(None, [self.split.base(self._usual_metric)] if has_holder else self._cheap_rivals()):
            contest = self._against(rival).without(learned)
            if contest.is_clearly_lost:
                return contest.ruling()
        return None

    def _cheap_rivals(self) -> list[Rival | None]:
        probe = self.split.rivals().get(PROBE)
        return [self.split.cheap_baseline(self._usual_metric), Rival(f"the {PROBE}", probe) if probe else None]


def _as_answered(verdict: Verdict, answer: Answer | None) -> Verdict:
    if answer is None or answer.holder != verdict.holder:
        outcome = {"outcome": "undecided", "reason": "the tag has moved since anyone was asked. Run again"}
    elif answer.approves:
        return verdict.model_copy(update={"reason": f"{verdict.reason}, and a person approved"})
    else:
        outcome = {"outcome": "rejected", "reason": f"a person declined, though {verdict.reason}"}
    return verdict.model_copy(update={"promoted": False, **outcome})
