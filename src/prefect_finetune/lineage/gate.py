"""The gate: a tag moves to a model only if that model beats the tag's holder on rows that neither has learned."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from prefect_finetune.data.tables import dataset_of
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.formatting import describe_interval
from prefect_finetune.kinds import kind_of
from prefect_finetune.lineage.notes import add_notes
from prefect_finetune.lineage.rows import rows_trained_on
from prefect_finetune.scores.outcomes import Outcomes
from prefect_finetune.scores.own import Metric
from prefect_finetune.scores.resampling import difference
from prefect_finetune.spec.parameters import Promotion
from prefect_finetune.spec.records import ChangedRow, Verdict
from prefect_finetune.spec.references import DatasetInfo, direction
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.index import resolve
from prefect_finetune.store.tags import Tag, read_tag, replace_holder

_FEWEST_ROWS = 30
_SPLIT_REMEDY = (
    "Keep the same rows held out from run to run, with split_by=content, group_column, time_column or "
    "validation_data. To replace the current model now, score both on fresh rows with evaluate/model, or use `tag`"
)
_ROWS_SHOWN = 15
_CHARACTERS_SHOWN = 300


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
    if holder.manifest.kind != "model" or kind_of(holder.details["task"]).pipeline != kind.pipeline:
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


def paired(store: Store, first: Artifact, second: Artifact, metric: str) -> tuple[Outcomes, Outcomes, bool]:
    """Return two evaluations' outcomes on the rows that both scored, and whether those are per byte."""
    _, info = dataset_of(store, first)
    kind, split = kind_of(info.task), str(info.decision_split)
    own, other = (kind.outcomes(store, each, split, metric) for each in (first, second))
    if per_byte := own.only(set(other.rows)).truth != other.only(set(own.rows)).truth:
        own, other = (kind.outcomes_per_byte(store, each, split) for each in (first, second))
    return own.only(set(other.rows)), other.only(set(own.rows)), per_byte


def _changed_rows(own: Outcomes, other: Outcomes, gains: Any) -> list[ChangedRow]:
    order = np.argsort(-np.abs(gains), kind="stable")
    return [
        ChangedRow(
            idx=own.rows[row],
            better=better,
            text=own.texts[row][:_CHARACTERS_SHOWN],
            label=own.label(row),
            before=other.describe(other.guess[row]),
            after=own.describe(own.guess[row]),
        )
        for better in (False, True)
        for row in order[gains[order] > 0 if better else gains[order] < 0][:_ROWS_SHOWN]
    ]


def judge(metric: str, own: Outcomes, other: Outcomes, rules: Promotion, rival: str, unit: str = "") -> dict[str, Any]:
    """The fields of a verdict that follow from the rows."""
    if not own.is_defined(metric):
        return {"outcome": "rejected", "reason": f"its {metric} is undefined"}
    found, gains = (
        difference(metric, own, other, rules.promote_confidence),
        own.row_scores(metric) - other.row_scores(metric),
    )
    gap, promoted = found.candidate - found.rival, found.exceeds(rules.promote_margin)
    if promoted:
        finding = f"it is better than {rival}"
    elif found.exceeds(0):
        finding = f"it is better than {rival}, but not surely by the margin of {rules.promote_margin:g}"
    elif max(end * direction(metric) for end in found.interval) < 0:
        finding = f"it is worse than {rival}"
    else:
        finding = f"{len(own.rows):,} rows cannot tell it from {rival}"
    return {
        "outcome": "promoted" if promoted else "rejected",
        "promoted": promoted,
        "reason": f"{finding}: {metric}{unit} {found.candidate:.3f} against {found.rival:.3f}, a difference of "
        f"{gap:+.3f} ({100 * found.confidence:g}% interval {describe_interval(found.interval, signed=True)}, "
        f"p = {found.p_value:.2g})",
        "rows": len(own.rows),
        "candidate_score": found.candidate,
        "rival_score": found.rival,
        "difference": gap,
        "interval": list(found.interval),
        "p_value": found.p_value,
        "rows_better": int((gains > 0).sum()),
        "rows_worse": int((gains < 0).sum()),
        "changed_rows": _changed_rows(own, other, gains),
    }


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

    def _outcomes(self, evaluation: Artifact) -> Outcomes:
        if self._own:
            return self._own.outcomes(self._kind.outputs(self.store, evaluation, self.split))
        return self._kind.outcomes(self.store, evaluation, self.split, self.metric)

    def _paired(self, own: Outcomes, evaluation: Artifact) -> tuple[Outcomes, Outcomes, bool]:
        if not self._own:
            return paired(self.store, self.evaluation, evaluation, self.metric)
        other = self._outcomes(evaluation)
        return own.only(set(other.rows)), other.only(set(own.rows)), False

    def _baseline(self) -> tuple[Outcomes, str]:
        other, rival = self._kind.baseline(
            self.store, self.evaluation, self.split, self.info.metrics[0] if self._own else self.metric
        )
        if self._own:
            other = self._own.outcomes(self._kind.outputs(self.store, self.evaluation, self.split, of_baseline=True))
        return other, rival

    def _contest(self, holder: Artifact | None, score: Callable[[Artifact], Artifact]) -> dict[str, Any]:
        store, learned, warnings = self.store, set[int](), []
        for role, model in (("current model", holder), ("candidate", self.model)):
            rows = rows_trained_on(store, model, self.dataset, self.split) if model else set()
            if rows is None:
                return {"outcome": "undecided", "reason": f"the {describe_leak(role, rows, self.info)}. Use `tag`"}
            learned |= rows
            warnings += [f"The {describe_leak(role, rows, self.info)}, which are left out."] if rows else []

        own, per_byte = self._outcomes(self.evaluation), False
        scored = len(own.rows)
        if holder:
            evaluation, rival = score(holder), f"the current model, {holder.id}"
            try:
                own, other, per_byte = self._paired(own, evaluation)
            except InputError as error:
                return {"outcome": "undecided", "reason": str(error)}
        else:
            other, rival = self._baseline()
        if unpaired := scored - len(own.rows):
            warnings.append(f"{unpaired:,} of {scored:,} rows are left out, since not both scored them whole.")

        fair = set(own.rows) - learned
        found = {"warnings": warnings, "per_byte": per_byte, "rows_left_out": len(set(own.rows) & learned)}
        if len(fair) < min(_FEWEST_ROWS, scored / 2):
            remedy = _SPLIT_REMEDY if found["rows_left_out"] else "Raise max_length"
            reason = f"only {len(fair):,} of {scored:,} rows can compare it fairly with {rival}. {remedy}"
            return found | {"outcome": "undecided", "reason": reason}
        unit = " per byte" if per_byte else ""
        return found | judge(self.metric, own.only(fair), other.only(fair), self.rules, rival, unit)

    def _verdict(self, tag: Tag, score: Callable[[Artifact], Artifact]) -> Verdict:
        holder = holder_of(self.store, self.name, tag, self.info)
        found: dict[str, Any]
        if tag.artifact == self.model.path:
            found = {"outcome": "unchanged", "reason": "it holds the tag already"}
        elif tag.was_undone_from(self.model.path):  # or the next scheduled run would undo a person's undo
            found = {"outcome": "rejected", "reason": "its move was undone. `prefect-finetune tag` can reinstate it"}
        else:
            found = self._contest(holder, score)
        return Verdict(
            tag=self.name,
            candidate=self.model.id,
            holder=holder.id if holder else None,
            dataset=self.dataset.id,
            split=self.split,
            metric=self.metric,
            margin=self.rules.promote_margin,
            confidence=self.rules.promote_confidence,
            **found,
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
