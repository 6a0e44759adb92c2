"""Preference tuning, as the rest of the package sees it. Its models answer prompts as any language model does."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, field_validator

from prefect_finetune.data.audit import cut_finding, left_out_finding
from prefect_finetune.data.families import Content
from prefect_finetune.data.tables import dataset_of, read_columns
from prefect_finetune.kinds.base import Reader, read_scored, texts_section
from prefect_finetune.kinds.chat.advice import chat_rules
from prefect_finetune.kinds.chat.kind import ChatKind, InstructParameters, last_messages
from prefect_finetune.kinds.preference import USUAL_BETA, Beta, Preference, reading
from prefect_finetune.kinds.preference.metrics import pair_scores
from prefect_finetune.scores.outcomes import Outcomes, Rival, WeightedMean
from prefect_finetune.spec.fields import Text
from prefect_finetune.spec.plans import Finding
from prefect_finetune.spec.records import Audit, Section
from prefect_finetune.spec.references import DatasetInfo, DatasetSchema, Figures
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import Artifact, Store

_PAIRS_SHOWN = 16


class PreferenceParameters(Preference, InstructParameters):
    """Teach a causal language model to prefer the chosen answer of each pair to the rejected one, by DPO."""

    reads = "preference"
    lora_lr = 5e-5
    full_lr = 1e-6
    label_column: Text | None = Field(
        None,
        description="Read the better and the worse answer from these columns, as in good,bad. They are detected "
        "from the file unless you set them.",
    )
    lr: float | None = Field(
        None,
        gt=0,
        description="The learning rate rises to this value. The default is 5e-5 for LoRA, and 1e-6 for all weights.",
    )
    dropout: float | None = Field(
        0, ge=0, lt=1, description="Set every dropout layer to this rate. Dropout makes the rewards noisy."
    )
    beta: Beta = USUAL_BETA

    @field_validator("beta")
    @classmethod
    def _an_empty_box_is_the_default(cls, beta: float | None) -> float:
        return beta or USUAL_BETA


class PreferenceKind(ChatKind):
    forms: ClassVar = {"preference": PreferenceParameters}
    reader = Reader(reading.holds_pairs, reading.read_pairs, ChatKind.reader.read_inputs)
    rules = chat_rules(PreferenceParameters.lora_lr)
    holds = "preference pairs"
    full_lr = 5e-6

    def label_type(self, schema: DatasetSchema) -> Any:
        return reading.LABEL

    def example(self, schema: DatasetSchema, texts: list[str], label: Any) -> dict[str, Any]:
        return super().example(schema, texts, label["chosen"]) | {"rejected": label["rejected"]}

    def content(self, texts: list[str], label: Any) -> Content:
        return super().content(texts, label["chosen"])

    def read_by_a_model(self, texts: list[str], label: Any) -> list[str]:
        return super().read_by_a_model(texts, label["chosen"]) + super().read_by_a_model(texts, label["rejected"])

    def runs(self, config: dict[str, Any], folder: Path) -> bool:
        return False  # nothing in a configuration says how a language model was tuned

    def data_findings(self, audit: Audit, info: DatasetInfo) -> Iterable[Finding]:
        return []  # one prompt may well have several pairs

    def length_findings(self, workload: Workload, info: DatasetInfo) -> Iterable[Finding]:
        yield cut_finding(workload, info)
        if workload.left_out:
            yield left_out_finding("equal once cut", "pairs do not differ", workload, info)

    def depends_on_base(self, metric: str) -> bool:
        return metric in reading.PAIRS.metrics

    def depends_on_tokenizer(self, metric: str) -> bool:
        return False

    def constant(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival:
        return Rival("preferring neither answer", self.outcomes(store, evaluation, split, metric, of_base=True))

    def outcomes(self, store: Store, evaluation: Artifact, split: str, metric: str, of_base: bool = False) -> Outcomes:
        places, margins = read_scored(store, evaluation, split, ["row", "reward_margin"])
        scores = pair_scores(np.zeros(len(places)) if of_base else np.array(margins))[metric]
        return WeightedMean(*last_messages(store, evaluation, split, places), [1] * len(places), scores.tolist())

    def shown_metrics(self, figures: Figures) -> dict[str, int]:
        answered = {"answer_tokens": int(figures["answered_rows"] or 0)} if "answer_tokens" in figures else {}
        return super().shown_metrics(figures) | answered

    def _sections_of(self, store: Store, evaluation: Artifact, split: str) -> Iterable[Section]:
        yield from super()._sections_of(store, evaluation, split)
        places, margins = read_scored(store, evaluation, split, ["row", "reward_margin"])
        (labels,) = read_columns(store, dataset_of(store, evaluation)[0], f"{split}.parquet", ["label"])
        pairs = zip(margins, places, *last_messages(store, evaluation, split, places), strict=True)
        rows = {
            number: {"margin": f"{margin:.3f}", "prompt": prompt} | labels[place]
            for margin, place, number, prompt in sorted(pairs)[:_PAIRS_SHOWN]
            if margin < 0
        }
        if rows:
            yield texts_section("mistakes", f"Pairs of {split} whose rejected answer gained most", rows)
