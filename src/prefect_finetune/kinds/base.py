"""What the rest of the package asks of a kind of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from prefect_finetune.data.audit import cut_finding
from prefect_finetune.data.families import Content
from prefect_finetune.data.profile import Profile
from prefect_finetune.data.reader.table import Table
from prefect_finetune.data.summary import ParsedDataset, Summary
from prefect_finetune.data.tables import read_columns
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.formatting import bullets, listed, quoted, shorten, table
from prefect_finetune.kinds.parts import Parts
from prefect_finetune.kinds.serving import MlflowModel
from prefect_finetune.kinds.sizing import Allowance, BaseModel, RecipeRules
from prefect_finetune.scores.outcomes import Array, Outcomes, Outputs, Rival
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.forms import FinetuneParameters
from prefect_finetune.spec.parameters import Generation, Inference, Predicting, Recipe, Scoring
from prefect_finetune.spec.plans import Finding
from prefect_finetune.spec.reading import DataSource, Reading
from prefect_finetune.spec.records import Audit, Choice, Section, SuspectRow
from prefect_finetune.spec.references import DatasetInfo, DatasetRef, DatasetSchema, Figures
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import Artifact, Store

Splits = dict[str, list[Table]]
Places = Callable[[str, list[int]], list[dict[str, Any]]]
"""From a split and positions in it to each row's `file` and `line`, which are None where they are unknown."""


class Reader(NamedTuple):
    """How a kind reads files. The path is a folder to work in."""

    recognises: Callable[[Table, Reading], bool]
    """Whether a table is in one of its layouts."""
    read: Callable[[Splits, Reading, Path], ParsedDataset]
    """Turns records into rows."""
    read_inputs: Callable[[list[Table], Reading, Path], ParsedDataset]
    """Turns records into rows to predict, one for each."""


class Guesses(NamedTuple):
    """A classifier's likeliest answer for each row, whether or not it was sure enough to give it."""

    classes: list[str]
    confidences: Array

    def only(self, places: list[int]) -> "Guesses":
        return Guesses([self.classes[place] for place in places], self.confidences[places])


class Kind(ABC):
    forms: ClassVar[dict[str, type[FinetuneParameters]]]
    """By deployment. One has the name of its task."""
    reader: ClassVar[Reader]
    rules: ClassVar[RecipeRules]
    holds: ClassVar[str]
    """What its datasets hold, in the plural."""
    column_titles: ClassVar[tuple[str, str]]
    """Of what a model reads, and of what it should give."""
    inputs: ClassVar[str]
    """What its models predict from, in the plural."""
    model_noun: ClassVar[str]
    """With its article."""
    pipeline: ClassVar[str]
    """The Hub's tag for its models. Kinds with the same one can score each other's models."""
    library: ClassVar[str] = "transformers"
    architectures: ClassVar[tuple[str, ...]] = ()
    """How the classes of its networks end, in transformers."""
    generates: ClassVar[bool] = False
    """Whether its models write text, and so take the parameters of `Generation`."""
    gives_classes: ClassVar[bool] = False
    """Whether its models may give a whole row a class, with a confidence."""
    export_format: ClassVar[str | None] = "onnx"
    is_conversational: ClassVar[bool] = False
    predicts_from_trained_columns: ClassVar[bool] = True
    full_lr: ClassVar[float] = 5e-5
    """The highest usual rate for training all weights. LoRA needs more."""
    shows_loss: ClassVar[bool] = True
    curve_metric: ClassVar[str | None] = "loss"
    """What the loss of a step is called among the scores. None if it says nothing of how training goes."""
    judged_by: ClassVar[str | None] = None
    """The parameter of `Judging` without which its rows can be neither learned nor scored."""
    baseline_title: ClassVar[str] = "base model"
    baseline_description: ClassVar[str] = "the base model"
    tfidf_title: ClassVar[str] = "TF-IDF"
    """Of the baseline that only counts words, if it has one."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.task = parts.task
        self.scored_beside_base = parts.scored_beside_base
        self.form = self.forms[parts.task]

    # Reading
    def named_task(self, source: DataSource, base_folder: Path) -> str | None:
        """Return the task with a fixed schema that the source holds, if it holds one."""
        return source.task

    def read(self, splits: Splits, options: Reading, task: str | None, scratch: Path) -> ParsedDataset:
        """`task` is from `named_task`."""
        return self.reader.read(splits, options, scratch)

    def label_type(self, schema: DatasetSchema) -> Any:
        """Return the Arrow type of the stored `label` column."""
        return pa.large_string()

    def describe_reading(self, summary: Summary, task: str) -> str | None:
        """Return a line for the log about what was read."""
        text, label = (title.lower() for title in self.column_titles)
        return (
            f"Read {summary.rows:,} {self.holds}: {text} from {listed(summary.text_columns)}, "
            f"{label} from {quoted(summary.label_column)}."
        )

    def example(self, schema: DatasetSchema, texts: list[str], label: Any) -> dict[str, Any]:
        """Return a stored row as `inspect` shows it: `texts`, `label`, and whatever else it holds."""
        return {"texts": texts, "label": label}

    def describe_label(self, label: Any) -> Any:
        """Return a label of `example` for a cell of a table."""
        return label

    def classes_of(self, schema: DatasetSchema, label: Any) -> list[int]:
        """Return the places in `schema.labels` of the classes that a stored label holds."""
        return list(label) if schema.multi_label else [label]

    def content(self, texts: list[str], label: Any) -> Content:
        """Return what tells whether two stored rows are of one family."""
        return Content(texts, texts)

    def is_benchmark(self, schema: DatasetSchema) -> bool:
        """Whether the splits are published ones, which are scored as they are."""
        return schema.task in self.parts.fixed_tasks

    def with_metrics(self, info: DatasetInfo, audit: Audit) -> DatasetInfo:
        """Return the description with the metrics that suit these rows."""
        return info

    # Recipes

    def read_by_a_model(self, texts: list[str], label: Any) -> list[str]:
        """Return all the text that training reads of a stored row."""
        return texts

    def advise(self, profile: Profile, allowance: Allowance, given: BaseModel | None) -> list[Choice]:
        return self.rules.advise(profile, allowance, given)

    def usual_values(self, profile: Profile, model: BaseModel, batch_size: int, lora: bool) -> dict[str, float]:
        return self.rules.usual_values(profile, model, batch_size, lora)

    # Checks

    def runs(self, config: dict[str, Any], folder: Path) -> bool:
        """Whether the model with this config.json, in this folder, is one of this kind's."""
        return has_architecture(config, self.architectures)

    def data_findings(self, audit: Audit, info: DatasetInfo) -> Iterable[Finding]:
        """Check the rows that a model is about to be trained on."""
        return []

    def length_findings(self, workload: Workload, info: DatasetInfo) -> Iterable[Finding]:
        """Say what `max_length` costs."""
        return [cut_finding(workload, info)]

    def require_recipe(self, recipe: Recipe, info: DatasetInfo) -> None:
        """Refuse a recipe that does not suit this data."""
        known = self.training_metrics(info)
        if recipe.keep_metric and recipe.keep_metric not in known:
            problem = f'keep_metric: "{recipe.keep_metric}" is not scored during training.'
            raise InputError(f"{problem} {suggest(recipe.keep_metric, known)}")

    def fewest_steps(self, recipe: Recipe, info: DatasetInfo) -> int:
        """Return the steps below which a pretrained model is unlikely to learn the task."""
        return 20

    def remedy_for_few_steps(self, recipe: Recipe) -> str:
        return "Raise epochs or lr."

    def generated_tokens(self, options: Scoring | Predicting, info: DatasetInfo) -> int:
        """Return the most tokens that one model writes, for the estimate of time."""
        if not self.generates:
            return 0
        if isinstance(options, Predicting):
            return info.rows * options.samples * options.max_new_tokens
        return self._scored_answers(options, info) * options.answer_tokens

    def _scored_answers(self, scoring: Scoring, info: DatasetInfo) -> int:
        return sum(info.splits[split].rows for split in info.held_out)

    # Predictions

    def require_applicable(self, options: Predicting, model: str) -> None:
        """Refuse a parameter that only another kind's models have."""
        groups = [Inference, self.parts.predicting, Generation if self.generates else None]
        for name in options.model_dump(exclude_defaults=True):
            if not any(name in group.model_fields for group in groups if group):
                raise InputError(f'{name}: it does not apply to "{model}", which is {self.model_noun}. Leave it out.')

    def question(self, texts: Sequence[str], earlier: list[dict[str, Any]], system: str | None) -> dict[str, Any]:
        """Return a record to predict from, for texts that a person has typed after the `earlier` output rows."""
        return dict(zip(("text", "text_pair"), texts, strict=False))

    def as_stored(self, texts: list[str]) -> list[str]:
        """Return a row's texts as its reader would store them to be predicted."""
        return [text.strip() for text in texts]

    def guesses(self, predictions: Any) -> Guesses | None:
        """Read an Arrow table of a model's own columns, if they hold classes."""
        return None

    def describe_prediction(self, row: dict[str, Any], earlier: list[dict[str, Any]]) -> str:
        """Return an output row as a terminal shows it."""
        return str(row["prediction"] or "")

    # Scores

    def training_metrics(self, info: DatasetInfo) -> list[str]:
        """Return the metrics that are scored during training too, the main one first."""
        return list(dict.fromkeys([*info.metrics, "loss"]))

    def require_metric(self, metric: str, scoring: Scoring, info: DatasetInfo) -> None:  # noqa: B027
        """Refuse a metric that this scoring would not give."""

    def favoured_metrics(self, parameters: Group) -> list[str]:
        """Return the metrics that these parameters show their user to care about, besides the main one."""
        return []

    def depends_on_base(self, metric: str) -> bool:
        """Whether the metric measures a model against its own base, and so cannot compare models of different ones."""
        return False

    def depends_on_tokenizer(self, metric: str) -> bool:
        return False

    @abstractmethod
    def outcomes(self, store: Store, evaluation: Artifact, split: str, metric: str, of_base: bool = False) -> Outcomes:
        """Read what a model gave for each scored row. Intervals, the gate and `compare` need nothing else."""

    def outcomes_per_byte(self, store: Store, evaluation: Artifact, split: str) -> Outcomes:
        """Read losses that do not depend on the tokenizer. They serve if two models weigh the rows differently."""
        raise InputError("the two were not scored on the same labels")

    def constant(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival | None:
        """Return what a model that ignores its input would score, if the metric has a score for that."""
        return None

    def base(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival | None:
        """Return the outcomes of the model's base, for a kind that scores it."""
        if not self.scored_beside_base:
            return None
        return Rival("its base model", self.outcomes(store, evaluation, split, metric, of_base=True))

    def cheap_baseline(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival | None:
        """Return the outcomes of what a team could use in place of fine-tuning."""
        found = self.tfidf(store, evaluation, split, metric)
        return Rival(self.tfidf_title, found) if found else None

    def outputs(self, store: Store, evaluation: Artifact, split: str, of_baseline: bool = False) -> Outputs:
        """Read each row's input, reference and output, for a user's own metric. The baseline is the base, if any."""
        constant = self.constant(store, evaluation, split, "") if of_baseline else None
        return constant.outcomes if constant else self.outcomes(store, evaluation, split, "")

    def example_outputs(self, store: Store, dataset: DatasetRef, count: int) -> Outputs:
        """Return what a perfect model would give for some rows, to try a user's own metric on."""
        info = dataset.info
        artifact = store.load(f"datasets/{dataset.id}")
        columns = read_columns(store, artifact, f"{info.decision_split}.parquet", ["idx", *info.text_columns, "label"])
        rows, *stored = (each[:count] for each in columns)
        shown = [self.example(info, texts, label) for *texts, label in zip(*stored, strict=True)]
        return self._perfect_outputs(info, rows, [each["texts"] for each in shown], [each["label"] for each in shown])

    def _perfect_outputs(
        self, info: DatasetInfo, rows: list[int], texts: list[list[str]], labels: list[Any]
    ) -> Outputs:
        return Outputs(rows, [each[-1] for each in texts], labels, labels)

    def fit_baselines(self, store: Store, dataset: Artifact, recipe: Recipe) -> None:
        """Cache whatever its baselines can work out before there is a model."""
        return

    def tfidf(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Outcomes | None:
        """Return the outcomes of a baseline that only counts words, where that is an alternative to fine-tuning."""
        return None

    def rivals(self, store: Store, evaluation: Artifact, split: str) -> dict[str, Outcomes]:
        """Return the outcomes of further alternatives by their titles, as far as runs have found them."""
        return {}

    def confidences(self, store: Store, evaluation: Artifact, split: str) -> Array:
        """Return how sure the model was of each row of `outcomes`. A kind that takes `Certainty` must have this."""
        raise NotImplementedError

    def score_predictions(self, info: DatasetInfo, predictions: Any) -> tuple[Figures, Figures]:
        """Return the figures of an Arrow table of predictions, and the constant's. Likewise."""
        raise NotImplementedError

    # Reports

    def shown_metrics(self, figures: Figures) -> dict[str, int]:
        """Return the metrics to show of a split's figures, the main one first, each with the rows that it covers."""
        metrics = [name for name, value in figures.items() if not isinstance(value, int)]
        return {name: int(figures["rows"] or 0) for name in metrics if self.shows_loss or name != "loss"}

    def sections(self, store: Store, evaluation: Artifact) -> Iterable[Section]:
        """Return what a report shows besides the scores, which is about the first scored split."""
        split = next(iter(evaluation.as_evaluation.metrics), None)
        return self._sections_of(store, evaluation, split) if split else []

    @abstractmethod
    def _sections_of(self, store: Store, evaluation: Artifact, split: str) -> Iterable[Section]: ...

    def placed_sections(self, store: Store, evaluation: Artifact, places: Places) -> Iterable[Section]:
        """Return further sections, which say where rows are in the user's files."""
        return []

    def suspect_rows(self, store: Store, evaluation: Artifact) -> list[SuspectRow]:
        """Return the rows that are most likely to be mislabelled."""
        return []

    def result_fields(self, store: Store, evaluation: Artifact) -> dict[str, Any]:
        """Return what a run's JSON result holds besides the scores."""
        return {}

    # Serving

    def usage(self) -> str:
        """Return Python that loads one of its models from `PATH`."""
        return f'from transformers import pipeline\n\nmodel = pipeline("{self.pipeline}", model=PATH)'

    @abstractmethod
    def adapter_usage(self, labels: list[str] | None) -> str:
        """Return the same for one of its adapters."""

    @abstractmethod
    def serving_lines(self, store: Store, model: Artifact, is_adapter: bool) -> list[str]:
        """Return the paragraphs of the last section of a model's card."""

    @abstractmethod
    def mlflow_model(self, store: Store, model: Artifact) -> MlflowModel:
        """Return how MLflow serves a model."""


def has_architecture(config: dict[str, Any], endings: tuple[str, ...]) -> bool:
    return any(name.endswith(endings) for name in config.get("architectures") or ())


def read_scored(
    store: Store, evaluation: Artifact, split: str, columns: list[str], of_base: bool = False
) -> list[list[Any]]:
    """Read columns of what a model, or its base, gave for a split's rows."""
    return read_columns(store, evaluation, f"{'baseline' if of_base else 'predictions'}/{split}.parquet", columns)


def texts_section(key: str, description: str, rows: dict[int, dict[str, str]]) -> Section:
    """Show how each row's texts start in a table, since the UI does not wrap cells, and then show them whole."""

    def cells(texts: dict[str, str], most: int) -> dict[str, str]:
        return {name: shorten(text, most) for name, text in texts.items()}

    starts = table([{"row": str(number)} | cells(texts, 60) for number, texts in rows.items()])
    whole = (f"#### Row {number}\n\n{bullets(cells(texts, 1000))}" for number, texts in rows.items())
    text = "\n\n".join([starts, *whole])
    return Section(key=key, description=description, format="markdown", data=text, holds_rows=True)
