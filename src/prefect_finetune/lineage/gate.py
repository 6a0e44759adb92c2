"""The gate: a tag moves only to a model that beats its holder and a constant, on rows that neither has learned."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from prefect_finetune.data.tables import dataset_of, scored_families
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.notes import add_notes
from prefect_finetune.lineage.rows import rows_trained_on
from prefect_finetune.lineage.verdicts import judge
from prefect_finetune.scores.outcomes import Outcomes, Rival
from prefect_finetune.scores.own import Metric
from prefect_finetune.spec.parameters import Promotion
from prefect_finetune.spec.records import Verdict
from prefect_finetune.spec.references import DatasetInfo, direction
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import resolve
from prefect_finetune.store.tags import Tag, read_tag, replace_holder

_FEWEST_ROWS = 30
_SPLIT_REMEDY = (
    "Keep the same rows held out from run to run, by leaving split_by=order and split_seed as they were. "
    "To replace the current model now, score both on fresh rows with evaluate/model, or use `tag`"
)


def choose_metric(parameter: str, asked: str | None, info: DatasetInfo, own: Iterable[str] = ()) -> str:
    """`own` names the user's further metrics."""
    if not info.decision_split:
        raise InputError("data: it has no labelled rows to compare models on. Set validation_data.")
    asked, known = asked and asked.rpartition(":")[2], [*info.metrics, *own]
    if asked and asked not in known:
        raise InputError(f'{parameter}: "{asked}" is not a metric of this data. {suggest(asked, known)}')
    return asked or info.metrics[0]


def holder_of(store: Store, name: str, tag: Tag, info: DatasetInfo) -> Artifact | None:
    if tag.artifact is None:
        return None
    holder = resolve(store, tag.artifact.partition("/")[2])
    kind = kind_of(info.task)
    if holder.type != "model" or kind_of(holder.details["task"]).pipeline != kind.pipeline:
        raise InputError(
            f'promote: "{name}" stands for {holder.path}, which is not {kind.model_noun}. Choose another tag.'
        )
    if (texts := holder.details.get("texts")) not in (None, len(info.text_columns)):
        raise InputError(f'promote: "{name}" stands for a model of {texts} texts a row. Choose another tag.')
    return holder


def describe_leak(role: str, rows: set[int] | None, info: DatasetInfo) -> str:
    """Say what `rows_trained_on` found in the split that decides."""
    if rows is None:
        return f"{role}'s training data is gone, so it may have been trained on these rows"
    split = str(info.decision_split)
    return f"{role} was trained on {len(rows):,} of the {info.splits[split].rows:,} rows of {split}"


def _base_of(store: Store, evaluation: Artifact) -> str | None:
    model = store.peek(f"models/{evaluation.details['model']}")
    return model.details["base_model"] if model else None


def paired(store: Store, first: Artifact, second: Artifact, metric: str) -> tuple[Outcomes, Outcomes, bool]:
    """Return two evaluations' outcomes on the rows that both scored, and whether those are per byte."""
    _, info = dataset_of(store, first)
    kind, split = kind_of(info.task), str(info.decision_split)
    own, other = (kind.outcomes(store, each, split, metric) for each in (first, second))
    if kind.depends_on_base(metric) and _base_of(store, first) != _base_of(store, second):
        if _base_of(store, first) != second.details["model"] or not (base := kind.base(store, first, split, metric)):
            raise InputError(
                f"the two have different bases, and {metric} measures each against its own. "
                "Set promote_metric to a metric of their answers, such as judge, or use `tag`"
            )
        other = base.outcomes  # the first was trained from the second
    if per_byte := own.only(set(other.rows)).truth != other.only(set(own.rows)).truth:
        own, other = (kind.outcomes_per_byte(store, each, split) for each in (first, second))
    return own.only(set(other.rows)), other.only(set(own.rows)), per_byte


class _Contest(NamedTuple):
    metric: str
    own: Outcomes
    rival: Rival
    per_byte: bool = False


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
        self.store, self.model, self.evaluation, self.rules = store, model, evaluation, rules
        self.dataset, self.info = dataset_of(store, evaluation)
        self.name, self.split = str(rules.promote), str(self.info.decision_split)
        self.metric = choose_metric("promote_metric", rules.promote_metric, self.info, own_metrics)
        self._kind, self._own = kind_of(self.info.task), own_metrics.get(self.metric)
        self._families = scored_families(store, self.dataset, self.split)
        self._usual_metric = self.info.metrics[0] if self._own else self.metric

    def _outcomes(self, evaluation: Artifact) -> Outcomes:
        if self._own:
            return self._own.outcomes(self._kind.outputs(self.store, evaluation, self.split))
        return self._kind.outcomes(self.store, evaluation, self.split, self.metric)

    def _paired(self, own: Outcomes, evaluation: Artifact) -> tuple[Outcomes, Outcomes, bool]:
        if not self._own:
            return paired(self.store, self.evaluation, evaluation, self.metric)
        other = self._outcomes(evaluation)
        return own.only(set(other.rows)), other.only(set(own.rows)), False

    def _learned(self, holder: Artifact | None) -> tuple[set[int], list[str]]:
        """Return the rows that either model was trained on, and what to say of them."""
        learned, warnings = set[int](), []
        for role, model in (("current model", holder), ("candidate", self.model)):
            rows = rows_trained_on(self.store, model, self.dataset, self.split) if model else set()
            if rows is None:
                raise _Undecided(f"the {describe_leak(role, rows, self.info)}. Use `tag`")
            learned |= rows
            warnings += [f"The {describe_leak(role, rows, self.info)}, which are left out."] if rows else []
        return learned, warnings

    def _against_holder(self, holder: Artifact, own: Outcomes, score: Callable[[Artifact], Artifact]) -> _Contest:
        evaluation = score(holder)
        try:
            own, other, per_byte = self._paired(own, evaluation)
        except InputError as error:
            raise _Undecided(str(error)) from None
        return _Contest(self.metric, own, Rival(f"the current model, {holder.id}", other), per_byte)

    def _against_constant(self, metric: str) -> _Contest | None:
        if not (constant := self._kind.constant(self.store, self.evaluation, self.split, metric)):
            return None
        metric = constant.outcomes.usable_metric(metric)
        return _Contest(metric, self._kind.outcomes(self.store, self.evaluation, self.split, metric), constant)

    def _for_first_model(self, own: Outcomes) -> _Contest:
        """It must beat its base or, where that is not scored, the constant."""
        base = self._kind.base(self.store, self.evaluation, self.split, self._usual_metric)
        usual = self._kind.outcomes(self.store, self.evaluation, self.split, self._usual_metric)
        contest = _Contest(self._usual_metric, usual, base) if base else self._against_constant(self._usual_metric)
        assert contest
        if self._own:
            other = self._own.outcomes(self._kind.outputs(self.store, self.evaluation, self.split, of_baseline=True))
            if other.is_defined(self.metric):
                return _Contest(self.metric, own, Rival(contest.rival.name, other))
        return contest

    def _judged(self, contest: _Contest, learned: set[int], rules: Promotion) -> dict[str, Any]:
        fair = set(contest.own.rows) - learned
        own, other = contest.own.only(fair), contest.rival.outcomes.only(fair)
        unit = " per byte" if contest.per_byte else ""
        found = judge(contest.metric, own, other, rules, contest.rival.name, unit, self._families)
        return found | {"metric": contest.metric}

    def _objection(self, has_holder: bool, learned: set[int]) -> dict[str, Any] | None:
        """Return the verdict on a model that has won its contest and is still no good."""
        rules, metric = self.rules.model_copy(update={"promote_margin": 0}), self._usual_metric
        constant = self._against_constant(metric)
        if constant and (found := self._judged(constant, learned, rules))["outcome"] == "rejected":
            return found
        find_rival = self._kind.base if has_holder else self._kind.cheap_baseline
        if not (rival := find_rival(self.store, self.evaluation, self.split, metric)):
            return None
        own = self._kind.outcomes(self.store, self.evaluation, self.split, metric)
        found = self._judged(_Contest(metric, own, rival), learned, rules)
        is_worse = "interval" in found and max(end * direction(metric) for end in found["interval"]) < 0
        return found if is_worse else None

    def _contest(self, holder: Artifact | None, score: Callable[[Artifact], Artifact]) -> dict[str, Any]:
        learned, warnings = self._learned(holder)
        own = self._outcomes(self.evaluation)
        contest = self._against_holder(holder, own, score) if holder else self._for_first_model(own)
        scored, rows = len(own.rows if holder else contest.own.rows), set(contest.own.rows)
        if unpaired := scored - len(rows):
            warnings.append(f"{unpaired:,} of {scored:,} rows are left out, since not both scored them whole.")

        found = {"warnings": warnings, "per_byte": contest.per_byte, "rows_left_out": len(rows & learned)}
        if (fair := len(rows - learned)) < min(_FEWEST_ROWS, scored / 2):
            remedy = _SPLIT_REMEDY if found["rows_left_out"] else "Raise max_length"
            reason = f"only {fair:,} of {scored:,} rows can compare it fairly with {contest.rival.name}. {remedy}"
            return found | {"outcome": "undecided", "reason": reason}
        verdict = self._judged(contest, learned, self.rules)
        if verdict["outcome"] == "promoted" and (objection := self._objection(bool(holder), learned)):
            return found | objection | {"per_byte": False}
        return found | verdict

    def _verdict(self, tag: Tag, score: Callable[[Artifact], Artifact]) -> Verdict:
        holder = holder_of(self.store, self.name, tag, self.info)
        found: dict[str, Any]
        if tag.artifact == self.model.path:
            found = {"outcome": "unchanged", "reason": "it holds the tag already"}
        elif tag.was_undone_from(self.model.path):  # or the next scheduled run would undo a person's undo
            found = {"outcome": "rejected", "reason": "its move was undone. `prefect-finetune tag` can reinstate it"}
        else:
            try:
                found = self._contest(holder, score)
            except _Undecided as reason:
                found = {"outcome": "undecided", "reason": str(reason)}
        return Verdict(
            tag=self.name,
            candidate=self.model.id,
            holder=holder.id if holder else None,
            dataset=self.dataset.id,
            split=self.split,
            margin=self.rules.promote_margin,
            confidence=self.rules.promote_confidence,
            **{"metric": self.metric} | found,
        )

    def decide(self, score: Callable[[Artifact], Artifact], by: str | None = None) -> Verdict:
        """`score` gives a holder's evaluation on the same dataset. If the tag moves meanwhile, all is done again."""
        while True:
            verdict = self._verdict(tag := read_tag(self.store, self.name), score)
            kept = verdict.model_dump(exclude={"changed_rows"})
            if not verdict.promoted or replace_holder(self.store, self.name, tag, self.model.path, by, kept):
                if verdict.outcome != "unchanged":
                    add_notes(self.store, self.model.path, verdict=kept)
                return verdict
