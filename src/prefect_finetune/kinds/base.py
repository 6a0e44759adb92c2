"""What the rest of the package asks of a kind of training."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from prefect_finetune.data.audit import cut_finding
from prefect_finetune.data.families import Content
from prefect_finetune.data.profile import Profile
from prefect_finetune.data.reader.table import Table
from prefect_finetune.data.summary import ParsedDataset
from prefect_finetune.data.tables import read_columns
from prefect_finetune.errors import InputError, suggest
from prefect_finetune.formatting import listed, quoted
from prefect_finetune.kinds.sizing import Allowance, BaseModel
from prefect_finetune.scores.outcomes import Outcomes, Outputs, Rival
from prefect_finetune.spec.fields import Group
from prefect_finetune.spec.parameters import Deciding, Embedding, Generation, Predicting, Recipe, Scoring
from prefect_finetune.spec.plans import Finding
from prefect_finetune.spec.reading import DataSource, Reading
from prefect_finetune.spec.records import Audit, Choice, Section, SuspectRow
from prefect_finetune.spec.references import DatasetInfo, DatasetRef, DatasetSchema, Figures
from prefect_finetune.spec.workload import Workload
from prefect_finetune.store import Artifact, Store


class Kind(ABC):
    task: ClassVar[str]
    """What its datasets record, and the name of its deployment."""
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
    predicting: ClassVar[type[Group] | None] = None
    """The parameters of predict/batch that are its own."""
    export_format: ClassVar[str | None] = "onnx"
    is_conversational: ClassVar[bool] = False
    scored_beside_base: ClassVar[bool] = False
    """Whether scoring a model takes its base too, which is then kept in the store."""
    predicts_from_trained_columns: ClassVar[bool] = True
    full_lr: ClassVar[float] = 5e-5
    """The highest usual rate for training all weights. LoRA needs more."""
    baseline_title: ClassVar[str]
    baseline_description: ClassVar[str]
    tfidf_title: ClassVar[str] = "TF-IDF"
    """Of the baseline that only counts words, if it has one."""

    @property
    def generates(self) -> bool:
        return self.predicting is Generation

    # Reading

    def named_task(self, source: DataSource, base_folder: Path) -> str | None:
        """Return the task with a fixed schema that the source holds, if it holds one."""
        return source.task

    @abstractmethod
    def recognises(self, table: Table, options: Reading) -> bool:
        """Whether a table is in one of this kind's layouts."""

    @abstractmethod
    def read(self, splits: dict[str, list[Table]], options: Reading, task: str | None, scratch: Path) -> ParsedDataset:
        """Turn records into rows. `task` is from `named_task`."""

    @abstractmethod
    def read_inputs(self, tables: list[Table], options: Reading, scratch: Path) -> ParsedDataset:
        """Turn records into rows to predict, one for each."""

    @abstractmethod
    def label_type(self, schema: DatasetSchema) -> Any:
        """Return the Arrow type of the stored `label` column."""

    def describe_reading(self, summary: dict[str, Any], task: str) -> str | None:
        """Return a line for the log about what was read."""
        text, label = (title.lower() for title in self.column_titles)
        return (
            f"Read {summary['rows']:,} {self.holds}: {text} from {listed(summary['text_columns'])}, "
            f"{label} from {quoted(summary['label_column'])}."
        )

    @abstractmethod
    def example(self, schema: DatasetSchema, texts: list[str], label: Any) -> dict[str, Any]:
        """Return a stored row as `inspect` shows it: `texts`, `label`, and whatever else it holds."""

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
        return False

    def with_metrics(self, info: DatasetInfo, audit: Audit) -> DatasetInfo:
        """Return the description with the metrics that suit these rows."""
        return info

    # Recipes

    def read_by_a_model(self, texts: list[str], label: Any) -> list[str]:
        """Return all the text that training reads of a stored row."""
        return texts

    @abstractmethod
    def advise(self, profile: Profile, allowance: Allowance, given: BaseModel | None) -> list[Choice]:
        """Choose a recipe for this data, and a base model unless one is given."""

    def usual_values(self, profile: Profile, model: BaseModel, batch_size: int, lora: bool) -> dict[str, Any]:
        """Return the `max_steps`, `lr` and `max_length` that `advise` would choose if time were no limit."""
        return {}

    # Checks

    @abstractmethod
    def runs(self, config: dict[str, Any], folder: Path) -> bool:
        """Whether the model with this config.json, in this folder, is one of this kind's."""

    def data_findings(self, audit: Audit, info: DatasetInfo) -> Iterable[Finding]:
        """Check the rows that a model is about to be trained on."""
        return []

    def length_findings(self, workload: Workload, info: DatasetInfo) -> Iterable[Finding]:
        """Say what `max_length` costs."""
        return [cut_finding(workload, info)]

    def require_recipe(self, recipe: Recipe, info: DatasetInfo) -> None:
        """Refuse a recipe that does not suit this data."""
        if recipe.keep_metric and recipe.keep_metric not in (known := self.training_metrics(info)):
            problem = f'keep_metric: "{recipe.keep_metric}" is not scored during training.'
            raise InputError(f"{problem} {suggest(recipe.keep_metric, known)}")

    def fewest_steps(self, recipe: Recipe, info: DatasetInfo) -> int:
        """Return the steps below which a pretrained model is unlikely to learn the task."""
        return 20

    def generated_tokens(self, options: Scoring | Predicting, info: DatasetInfo) -> int:
        """Return the most tokens that one model writes, for the estimate of time."""
        return 0

    # Predictions

    def require_applicable(self, options: Predicting, model: str) -> None:
        """Refuse a parameter that only another kind's models have."""
        for group in (each for each in (Generation, Deciding, Embedding) if each is not self.predicting):
            for name in options.part(group).model_dump(exclude_defaults=True):
                raise InputError(f'{name}: it does not apply to "{model}", which is {self.model_noun}. Leave it out.')

    def question(self, texts: Sequence[str], earlier: list[dict[str, Any]], system: str | None) -> dict[str, Any]:
        """Return a record to predict from, for texts that a person has typed after the `earlier` output rows."""
        return dict(zip(("text", "text_pair"), texts, strict=False))

    def describe_prediction(self, row: dict[str, Any], earlier: list[dict[str, Any]]) -> str:
        """Return an output row as a terminal shows it."""
        return str(row["prediction"] or "")

    # Scores

    def training_metrics(self, info: DatasetInfo) -> list[str]:
        """Return the metrics that are scored during training too, the main one first."""
        return list(dict.fromkeys([*info.metrics, "loss"]))

    def require_metric(self, metric: str, scoring: Scoring, info: DatasetInfo) -> None:  # noqa: B027
        """Refuse a metric that this scoring would not give."""

    def depends_on_base(self, metric: str) -> bool:
        """Whether the metric measures a model against its own base, and so cannot compare models of different ones."""
        return False

    def depends_on_tokenizer(self, metric: str) -> bool:
        return False

    @abstractmethod
    def outcomes(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Outcomes:
        """Read what a model gave for each scored row. Intervals, the gate and `compare` need nothing else."""

    def outcomes_per_byte(self, store: Store, evaluation: Artifact, split: str) -> Outcomes:
        """Read losses that do not depend on the tokenizer. They serve if two models weigh the rows differently."""
        raise InputError("the two were not scored on the same labels")

    def constant(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival | None:
        """Return what a model that ignores its input would score, if the metric has a score for that."""
        return None

    def base(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival | None:
        """Return the outcomes of the model's base, for a kind that scores it."""
        return None

    def cheap_baseline(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival | None:
        """Return the outcomes of what a team could use in place of fine-tuning."""
        found = self.tfidf(store, evaluation, split, metric)
        return Rival(self.tfidf_title, found) if found else None

    def outputs(self, store: Store, evaluation: Artifact, split: str, of_baseline: bool = False) -> Outputs:
        """Read each row's input, reference and output, for a user's own metric. The baseline is the base, if any."""
        if of_baseline and (constant := self.constant(store, evaluation, split, "")):
            return constant.outcomes
        return self.outcomes(store, evaluation, split, "")

    def example_outputs(self, store: Store, dataset: DatasetRef, count: int) -> Outputs:
        """Return what a perfect model would give for some rows, to try a user's own metric on."""
        info, artifact = dataset.info, store.load(f"datasets/{dataset.id}")
        columns = read_columns(store, artifact, f"{info.decision_split}.parquet", ["idx", *info.text_columns, "label"])
        rows, *stored = (each[:count] for each in columns)
        shown = [self.example(info, texts, label) for *texts, label in zip(*stored, strict=True)]
        labels = [each["label"] for each in shown]
        return Outputs(rows, [each["texts"][-1] for each in shown], labels, labels)

    def tfidf(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Outcomes | None:
        """Return the outcomes of a baseline that only counts words, where that is an alternative to fine-tuning."""
        return None

    # Reports

    def shown_metrics(self, figures: Figures) -> dict[str, int]:
        """Return the metrics to show of a split's figures, the main one first, each with the rows that it covers."""
        return {name: int(figures["rows"] or 0) for name, value in figures.items() if not isinstance(value, int)}

    @abstractmethod
    def sections(self, store: Store, evaluation: Artifact) -> Iterable[Section]:
        """Return what a report shows besides the scores."""

    def suspect_rows(self, store: Store, evaluation: Artifact) -> list[SuspectRow]:
        """Return the rows that are most likely to be mislabelled."""
        return []

    def result_fields(self, store: Store, evaluation: Artifact) -> dict[str, Any]:
        """Return what a run's JSON result holds besides the scores."""
        return {}

    def usage(self) -> str:
        """Return Python that loads one of its models from `PATH`."""
        return f'from transformers import pipeline\n\nmodel = pipeline("{self.pipeline}", model=PATH)'

    @abstractmethod
    def adapter_usage(self, labels: list[str] | None) -> str:
        """Return the same for one of its adapters."""

    def onnx_usage(self, store: Store, model: Artifact) -> str:
        """Return Python that turns an ONNX export's `outputs` for the tokenizer's `rows` into `predictions`."""
        raise NotImplementedError
