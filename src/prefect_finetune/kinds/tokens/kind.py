"""Marking entities, as the rest of the package sees it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from prefect_finetune.data.audit import concern
from prefect_finetune.data.tables import dataset_of, read_columns
from prefect_finetune.formatting import describe_figure, listed, table
from prefect_finetune.kinds.base import Kind, Places, Reader, read_scored, texts_section
from prefect_finetune.kinds.serving import MlflowModel, onnx_lines
from prefect_finetune.kinds.sizing import BaseModel, RecipeRules
from prefect_finetune.kinds.tokens import TagNames, reading
from prefect_finetune.kinds.tokens.metrics import Entities
from prefect_finetune.scores.outcomes import Rival
from prefect_finetune.spec.fields import Names, Text
from prefect_finetune.spec.forms import SizedParameters
from prefect_finetune.spec.parameters import Recipe
from prefect_finetune.spec.plans import Finding
from prefect_finetune.spec.reading import ExamplesSource
from prefect_finetune.spec.records import Audit, Section
from prefect_finetune.spec.references import DatasetInfo, DatasetSchema
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import Artifact, Store

_ROWS_SHOWN = 16
_FEWEST_ENTITIES = 10
_RULES = RecipeRules(
    english=[
        BaseModel("FacebookAI/roberta-base", 125e6, 85e6, 512),
        BaseModel("distilbert/distilbert-base-uncased", 66e6, 43e6, 512),
    ],
    multilingual=[
        BaseModel("FacebookAI/xlm-roberta-base", 278e6, 85e6, 512),
        BaseModel("distilbert/distilbert-base-multilingual-cased", 135e6, 43e6, 512),
    ],
    lr=5e-5,
    fewest_steps=500,
    epochs=(3, 15),
)


class TokensParameters(SizedParameters, TagNames, ExamplesSource):
    """Teach a model to mark entities in a text, from tagged tokens or from character spans."""

    reads = "tokens"
    max_length: int | None = Field(
        None,
        ge=4,
        description="A longer text is read in overlapping windows of this size. By default, it follows from the data.",
    )
    text_columns: Names | None = Field(
        None,
        min_length=1,
        description="Read the tokens or the text from this column. It is detected from the file unless you set it.",
    )
    label_column: Text | None = Field(
        None, description="Read the tags or the spans from this column. It is detected from the file unless you set it."
    )


class TokensKind(Kind):
    forms: ClassVar = {"tokens": TokensParameters}
    reader = Reader(reading.holds_entities, reading.read_entities, reading.read_texts)
    rules = _RULES
    holds = "texts with entities"
    column_titles = ("Text", "Entities")
    inputs = "texts to mark"
    model_noun = "an entity tagger"
    pipeline = "token-classification"
    architectures = ("ForTokenClassification",)
    shows_loss = False
    baseline_title = "dictionary"
    baseline_description = "a dictionary of the training rows' entities"

    def label_type(self, schema: DatasetSchema) -> Any:
        return reading.LABEL

    def example(self, schema: DatasetSchema, texts: list[str], label: Any) -> dict[str, Any]:
        return {"texts": texts, "label": [each | {"text": texts[0][each["start"] : each["end"]]} for each in label]}

    def describe_label(self, label: Any) -> str:
        return ", ".join(f"{each['text']} ({each['label']})" for each in label)

    def classes_of(self, schema: DatasetSchema, label: Any) -> list[int]:
        return [(schema.labels or []).index(each["label"]) for each in label]

    def data_findings(self, audit: Audit, info: DatasetInfo) -> Iterable[Finding]:
        counts = zip(info.labels or (), audit.classes["train"], strict=True)
        if rare := [name for name, count in counts if count < _FEWEST_ENTITIES]:
            problem = f"The training rows have fewer than {_FEWEST_ENTITIES} entities of {listed(rare)}."
            yield concern("rare types", problem, remedy="Mark more of them, or check their spelling.")

    def length_findings(self, workload: Workload, info: DatasetInfo) -> Iterable[Finding]:
        rows = f"{sum(workload.cut.values()):,} of {info.rows:,} rows"
        yield concern("length", f"{rows} are read in overlapping windows of {workload.max_length:,} tokens.", False)

    def fewest_steps(self, recipe: Recipe, info: DatasetInfo) -> int:
        """Until then, a model tends to mark nothing."""
        return max(20, round(0.003 / recipe.lr))

    def outcomes(self, store: Store, evaluation: Artifact, split: str, metric: str, of_base: bool = False) -> Entities:
        _, info = dataset_of(store, evaluation)
        marks = "dictionary" if of_base else "prediction"
        return Entities.of(*read_scored(store, evaluation, split, ["idx", *info.text_columns, "label", marks]))

    def constant(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival:
        own = self.outcomes(store, evaluation, split, metric)
        return Rival("marking nothing", replace(own, guess=[()] * len(own.rows)))

    def cheap_baseline(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival | None:
        if not evaluation.as_evaluation.baseline:
            return None
        return Rival("a dictionary", self.outcomes(store, evaluation, split, metric, of_base=True))

    def _sections_of(self, store: Store, evaluation: Artifact, split: str) -> Iterable[Section]:
        own = self.outcomes(store, evaluation, split, "")
        types = [
            {"type": label} | {name: describe_figure(value) for name, value in figures.items()}
            for label, figures in own.by_type().items()
        ]
        yield Section(key="per-class", description=f"By type, on {split}", format="markdown", data=table(types))

    def placed_sections(self, store: Store, evaluation: Artifact, places: Places) -> Iterable[Section]:
        split = next(iter(evaluation.as_evaluation.metrics), None)
        if split is None:
            return
        own = self.outcomes(store, evaluation, split, "")
        worst = np.argsort(own.row_scores(""), kind="stable")[:_ROWS_SHOWN]
        wrong = [row for row in worst if own.truth[row] != own.guess[row]]
        if not wrong:
            return
        (numbers,) = read_columns(store, dataset_of(store, evaluation)[0], f"{split}.parquet", ["idx"])
        rows = {}
        for row, place in zip(wrong, places(split, [numbers.index(own.rows[row]) for row in wrong]), strict=True):
            where = {"where": f"{Path(place['file']).name}, line {place['line']:,}"} if place["file"] else {}
            rows[own.rows[row]] = where | {
                "missed": own.describe(sorted({*own.truth[row]} - {*own.guess[row]})),
                "made up": own.describe(sorted({*own.guess[row]} - {*own.truth[row]})),
                "text": own.texts[row],
            }
        yield texts_section("mistakes", f"The rows of {split} with most mistakes", rows)

    def result_fields(self, store: Store, evaluation: Artifact) -> dict[str, Any]:
        splits = evaluation.as_evaluation.metrics
        return {"per_class": {split: self.outcomes(store, evaluation, split, "").by_type() for split in splits}}

    def as_stored(self, texts: list[str]) -> list[str]:
        return texts  # offsets count the user's own characters

    def describe_prediction(self, row: dict[str, Any], earlier: list[dict[str, Any]]) -> str:
        text: str = row["text"]
        for span in reversed(row["prediction"]):
            text = "{}[{text} | {label} {confidence:.0%}]{}".format(text[: span["start"]], text[span["end"] :], **span)
        return text if row["prediction"] else "It marks no entity."

    def usage(self) -> str:
        return super().usage().removesuffix(")") + ', aggregation_strategy="first")'

    def adapter_usage(self, labels: list[str] | None) -> str:
        loader = "AutoPeftModelForTokenClassification"
        count = 1 + 2 * len(labels or ())
        return f"from peft import {loader}\n\nmodel = {loader}.from_pretrained(PATH, num_labels={count})"

    def serving_lines(self, store: Store, model: Artifact, is_adapter: bool) -> list[str]:
        return onnx_lines(
            model,
            "# Each word's offset in its text, and the tag of its first token. Split a text that would be cut.\n"
            "predictions = [\n"
            '    [(row.word_to_chars(word), config["id2label"][str(logits[row.word_to_tokens(word)[0]].argmax())])\n'
            "     for word in dict.fromkeys(row.word_ids) if word is not None]\n"
            "    for row, logits in zip(rows, outputs)\n"
            "]",
        )

    def mlflow_model(self, store: Store, model: Artifact) -> MlflowModel:
        return MlflowModel(Path(__file__).with_name("mlflow_model.py"))
