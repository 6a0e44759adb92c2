"""Classification and regression, as the rest of the package sees them."""

import json
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic import Field

from prefect_finetune.data import cards
from prefect_finetune.data.audit import overlap_findings
from prefect_finetune.data.summary import ParsedDataset, Summary
from prefect_finetune.data.tables import dataset_of, read_columns
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.formatting import listed, quoted, shorten
from prefect_finetune.kinds.base import Guesses, Kind, Reader, Splits, read_scored
from prefect_finetune.kinds.classify import Classifying, checks, reading
from prefect_finetune.kinds.classify.advice import RULES
from prefect_finetune.kinds.classify.baseline import (
    fitted_tfidf,
    probe_guesses,
    probe_suspects,
    teacher_guesses,
    tfidf_of,
)
from prefect_finetune.kinds.classify.glue import FIXED_TASKS
from prefect_finetune.kinds.classify.metrics import (
    BREAKDOWN_FILE,
    Breakdown,
    Classes,
    Numbers,
    outcomes_of,
    with_own_metrics,
)
from prefect_finetune.kinds.classify.report import breakdown_sections
from prefect_finetune.kinds.serving import MlflowModel, onnx_lines
from prefect_finetune.scores.outcomes import Array, Outcomes, Outputs, Rival
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.forms import FinetuneParameters, SizedParameters
from prefect_finetune.spec.parameters import Calibrating, Certainty, Epochs, LearningRate, Model, Recipe
from prefect_finetune.spec.plans import Finding
from prefect_finetune.spec.reading import GLUE_DATA, USUAL_GLUE_TASK, DataSource, GlueTask, Location, OwnSource, Reading
from prefect_finetune.spec.records import Audit, Section, SuspectRow
from prefect_finetune.spec.references import PROBE, TEACHER, DatasetInfo, DatasetSchema, Figures
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import read_json

_LABELS_SHOWN = 5

_SURE = 0.5
"""The confidence from which a model's other answer casts doubt on a label."""
_HAS_TEXT = 'has_text = [bool("".join(text)) for text in texts]'
_DECIDING = f"""{_HAS_TEXT}
answered = (confidences >= config.get("min_confidence", 0)) & has_text
predictions = [guess if is_answered else None for guess, is_answered in zip(guesses, answered)]"""
_READING_OUTPUTS = {
    "regression": f"""{_HAS_TEXT}
predictions = [value if known else None for value, known in zip(outputs[:, 0].tolist(), has_text)]""",
    "multi_label_classification": f"""chances = 1 / (1 + np.exp(-outputs))
chosen = chances > config.get("thresholds", 0.5)
guesses = [[config["id2label"][str(index)] for index in row.nonzero()[0]] for row in chosen]
confidences = np.where(chosen, chances, 1 - chances).prod(axis=1)
{_DECIDING}""",
    "single_label_classification": f"""guesses = [config["id2label"][str(index)] for index in outputs.argmax(axis=1)]
confidences = 1 / np.exp(outputs - outputs.max(axis=1, keepdims=True)).sum(axis=1)
{_DECIDING}""",
}


def _comparable(value: Any) -> Any:
    """Return classes as a sorted tuple of names, and a number as it is."""
    if isinstance(value, str):
        return (value,)
    return tuple(sorted(value)) if isinstance(value, list) else value


def _named(schema: DatasetSchema, label: Any) -> Any:
    if schema.labels is None or label is None:
        return label
    return [schema.labels[index] for index in label] if schema.multi_label else schema.labels[label]


def _scored_columns(info: DatasetInfo) -> list[str]:
    return ["idx", *info.text_columns, "label", "prediction"]


def _outcomes(info: DatasetInfo, columns: list[list[Any]]) -> Classes | Numbers:
    rows, *texts, truth, guess = columns
    joined = [" || ".join(parts) for parts in zip(*texts, strict=True)]
    return outcomes_of(info, rows, joined, list(map(_comparable, truth)), list(map(_comparable, guess)))


def _problem_type(store: Store, model: Artifact) -> str:
    return str(read_json(store, model, "config.json").get("problem_type"))


class GlueSource(Location):
    task: GlueTask = Field(USUAL_GLUE_TASK, description="Train on this GLUE task.")


class GlueParameters(Certainty, Calibrating, Classifying, FinetuneParameters, GlueSource):
    """Fine-tune a model on one of the nine GLUE tasks, and score it."""


class TextParameters(Certainty, Calibrating, Classifying, SizedParameters, OwnSource):
    """Fine-tune a classifier or a regressor on your own rows. `prefect-finetune inspect` shows how they are read."""


class DemoParameters(FinetuneParameters):
    """Teach a tiny model to route a bundled sample of model-labelled support tickets."""

    model: Model = "google/bert_uncased_L-2_H-128_A-2"
    epochs: Epochs = 10
    lr: LearningRate = 5e-4

    @property
    def source(self) -> None:
        return None


class ClassifyKind(Kind):
    forms: ClassVar = {"glue": GlueParameters, "demo": DemoParameters, "text": TextParameters}
    reader = Reader(reading.holds_labels, reading.read_labelled, reading.read_texts)
    rules = RULES
    holds = "labelled texts"
    column_titles = ("Text", "Label")
    inputs = "texts"
    model_noun = "a classifier"
    pipeline = "text-classification"
    shows_loss = False
    gives_classes = True
    baseline_title = "constant"
    baseline_description = "TF-IDF, and always giving the most common training label or the mean"

    def named_task(self, source: DataSource, base_folder: Path) -> str | None:
        """With no task named, only GLUE itself is taken for GLUE."""
        if source.task or source.subset or source.text_columns or source.label_column:
            return source.task
        folder = base_folder / Path(source.data).expanduser()
        is_glue = source.data == GLUE_DATA or (cards.has_configs(folder) and (folder / USUAL_GLUE_TASK).is_dir())
        return USUAL_GLUE_TASK if is_glue else None

    def read(self, splits: Splits, options: Reading, task: str | None, scratch: Path) -> ParsedDataset:
        return reading.read_labelled(splits, options, scratch, FIXED_TASKS[task] if task else None)

    def label_type(self, schema: DatasetSchema) -> Any:
        return reading.label_type(schema)

    def describe_reading(self, summary: Summary, task: str) -> str | None:
        if task in FIXED_TASKS:
            return None
        classes = f", {len(summary.labels):,} classes" if summary.labels else ""
        return (
            f"Read {summary.rows:,} rows: text from {listed(summary.text_columns)}, "
            f"labels from {quoted(summary.label_column)} ({summary.kind}{classes})."
        )

    def example(self, schema: DatasetSchema, texts: list[str], label: Any) -> dict[str, Any]:
        return {"texts": texts, "label": _named(schema, label)}

    def with_metrics(self, info: DatasetInfo, audit: Audit) -> DatasetInfo:
        is_scored = any(split.labelled for split in info.splits.values())
        return with_own_metrics(info, audit) if is_scored and not self.is_benchmark(info) else info

    def runs(self, config: dict[str, Any], folder: Path) -> bool:
        return True

    def data_findings(self, audit: Audit, info: DatasetInfo) -> Iterable[Finding]:
        yield from checks.data_findings(audit, info)
        if self.is_benchmark(info):
            yield from overlap_findings(audit, info)

    def require_recipe(self, recipe: Recipe, info: DatasetInfo) -> None:
        super().require_recipe(recipe, info)
        own = recipe.part(Classifying)
        for name, value in (*own, *recipe.part(Calibrating), *recipe.part(Certainty)):
            if value and not info.labels:
                raise InputError(f"{name}: it applies to classes, and these labels are numbers. Leave it out.")
        if own.head == "probe" and (recipe.lora_rank or info.multi_label):
            raise InputError("head: probe needs one class for each row, and lora_rank=0. Leave it out.")
        names = info.labels or []
        if own.class_weights and own.class_weights.startswith("{"):
            for name in json.loads(own.class_weights):
                if name not in names:
                    raise InputError(f"class_weights: there is no class {quoted(name)}. {suggest(name, names[:100])}")

    def fewest_steps(self, recipe: Recipe, info: DatasetInfo) -> int:
        """A new head's weights move by about `lr` a step, and have further to go with more classes."""
        if recipe.part(Classifying).head == "probe":
            return 1
        return max(20, round(0.002 * math.log2(max(2, len(info.labels or ()))) / recipe.lr))

    def favoured_metrics(self, parameters: Group) -> list[str]:
        """Whoever weighs classes cares about the rare ones, which accuracy overlooks."""
        return ["macro_f1"] if parameters.part(Classifying).class_weights else []

    def outcomes(
        self, store: Store, evaluation: Artifact, split: str, metric: str, of_base: bool = False
    ) -> Classes | Numbers:
        _, info = dataset_of(store, evaluation)
        return _outcomes(info, read_scored(store, evaluation, split, _scored_columns(info)))

    def confidences(self, store: Store, evaluation: Artifact, split: str) -> Array:
        confidences, _ = read_scored(store, evaluation, split, ["confidence", "label"])
        return np.array(confidences)

    def score_predictions(self, info: DatasetInfo, predictions: Any) -> tuple[Figures, Figures]:
        own = _outcomes(info, [predictions[name].to_pylist() for name in _scored_columns(info)])
        constant = own.constant(own.truth)
        figures: Figures = {"rows": len(own.rows)} | {name: own.score(name) for name in info.metrics}
        return figures, {name: constant.score(name) for name in info.metrics}

    def constant(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival:
        dataset, info = dataset_of(store, evaluation)
        own = self.outcomes(store, evaluation, split, metric)
        labels = own.truth
        if "train" in info.splits:
            (stored,) = read_columns(store, dataset, "train.parquet", ["label"])
            labels = [_comparable(_named(info, label)) for label in stored]
        return Rival("always giving the " + ("most common label" if info.labels else "mean"), own.constant(labels))

    def _perfect_outputs(
        self, info: DatasetInfo, rows: list[int], texts: list[list[str]], labels: list[Any]
    ) -> Outputs:
        named = list(map(_comparable, labels))
        return outcomes_of(info, rows, list(map(" || ".join, texts)), named, named)

    def fit_baselines(self, store: Store, dataset: Artifact, recipe: Recipe) -> None:
        fitted_tfidf(store, dataset, dataset, recipe.model_dump())

    def tfidf(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Outcomes | None:
        found = tfidf_of(store, evaluation)
        if not found:
            return None
        return replace(self.outcomes(store, evaluation, split, ""), guess=list(map(_comparable, found.guesses[split])))

    def rivals(self, store: Store, evaluation: Artifact, split: str) -> dict[str, Outcomes]:
        own = self.outcomes(store, evaluation, split, "")
        guesses: dict[str, list[Any]] = {
            PROBE: probe_guesses(store, evaluation, split),
            TEACHER: teacher_guesses(store, evaluation, split, own.rows),
        }
        return {name: replace(own, guess=list(map(_comparable, each))) for name, each in guesses.items() if each}

    def suspect_rows(self, store: Store, evaluation: Artifact) -> list[SuspectRow]:
        """Scored rows that the model surely answers otherwise, and training rows that a baseline does."""
        dataset = dataset_of(store, evaluation)[0]
        suspects = []
        for split, breakdown in read_json(store, evaluation, BREAKDOWN_FILE).items():
            (numbers,) = read_columns(store, dataset, f"{split}.parquet", ["idx"])
            suspects += [
                SuspectRow(
                    split=split,
                    position=numbers.index(each.idx),
                    text=shorten(" || ".join(each.texts), 300),
                    label=each.label,
                    suggestion=each.prediction,
                    disputed_by="the model",
                )
                for each in Breakdown.model_validate(breakdown).mistakes
                if (each.confidence or 0) >= _SURE
            ]
        tfidf = tfidf_of(store, evaluation)
        by_probe = probe_suspects(store, evaluation)
        listed_already = {each.position for each in by_probe}
        by_tfidf = [each for each in (tfidf.suspects if tfidf else []) if each.position not in listed_already]
        return [*suspects, *by_probe, *by_tfidf]

    def _sections_of(self, store: Store, evaluation: Artifact, split: str) -> Iterable[Section]:
        return breakdown_sections(split, Breakdown.model_validate(read_json(store, evaluation, BREAKDOWN_FILE)[split]))

    def result_fields(self, store: Store, evaluation: Artifact) -> dict[str, Any]:
        splits = read_json(store, evaluation, BREAKDOWN_FILE)
        coverage = {split: breakdown.get("coverage", []) for split, breakdown in splits.items()}
        return {"per_class": {split: each["per_class"] for split, each in splits.items()}, "coverage": coverage}

    def guesses(self, predictions: Any) -> Guesses | None:
        if "confidence" not in predictions.column_names:
            return None
        given = predictions["prediction"].to_pylist()
        columns = [name for name in predictions.column_names if name.startswith("p(")]
        has_sets = pa.types.is_list(predictions["prediction"].type)
        if None in given:
            names = np.array([name[2:-1] for name in columns])
            chances = np.nan_to_num(np.column_stack([predictions[name].to_numpy() for name in columns]))
            likeliest = [names[row > 0.5] if has_sets else names[row.argmax()] for row in chances]
            given = [other if own is None else own for own, other in zip(given, likeliest, strict=True)]
        classes = ["|".join(sorted(each)) if has_sets else str(each) for each in given]
        return Guesses(classes, predictions["confidence"].to_numpy().astype(float))

    def describe_prediction(self, row: dict[str, Any], earlier: list[dict[str, Any]]) -> str:
        if row.get("reason") == "no_text":
            return "There is no text, and so no answer."
        chances = sorted(((value, name[2:-1]) for name, value in row.items() if name.startswith("p(")), reverse=True)
        if not chances:
            return f"{row['prediction']:.4g}"
        given = row["prediction"] if isinstance(row["prediction"], list) else [row["prediction"]]
        shown = chances[: max(_LABELS_SHOWN, len(given))]
        lines = [f"{'*' if name in given else ' '} {chance:6.1%}  {name}" for chance, name in shown]
        return "\n".join([*lines, *(["It is too unsure, and gives no answer."] if row["prediction"] is None else [])])

    def adapter_usage(self, labels: list[str] | None) -> str:
        loader = "AutoPeftModelForSequenceClassification"
        return f"from peft import {loader}\n\nmodel = {loader}.from_pretrained(PATH, num_labels={len(labels or [0])})"

    def serving_lines(self, store: Store, model: Artifact, is_adapter: bool) -> list[str]:
        reading = _READING_OUTPUTS[_problem_type(store, model)]
        return onnx_lines(model, f"outputs = np.stack(outputs)\n{reading}", strips=True)

    def mlflow_model(self, store: Store, model: Artifact) -> MlflowModel:
        script = Path(__file__).with_name("mlflow_model.py")
        problem = _problem_type(store, model)
        if problem == "regression":
            return MlflowModel(script, {"prediction": float, "reason": str})
        if problem == "multi_label_classification":
            return MlflowModel(script, {"prediction": list[str], "confidence": float, "reason": str})
        return MlflowModel(script, {"prediction": str, "confidence": float, "reason": str})
