"""Loading a model with a head that fits the data."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification

from prefect_finetune.engine.heads import HeadedFiles
from prefect_finetune.engine.networks import Loading, fewest_tokens
from prefect_finetune.engine.objective import Objective
from prefect_finetune.engine.session import Session
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.texts import keep_text_as_text, tokenise
from prefect_finetune.errors import InputError
from prefect_finetune.kinds.classify import Classifying, Deciding
from prefect_finetune.kinds.classify.engine import labels
from prefect_finetune.kinds.classify.engine.losses import class_weights, problem_type
from prefect_finetune.kinds.classify.engine.objective import ClassifyObjective
from prefect_finetune.kinds.classify.engine.rows import Rows
from prefect_finetune.kinds.classify.glue import FIXED_TASKS
from prefect_finetune.spec.jobs import DataJob, EvaluateJob, PredictJob, TrainJob
from prefect_finetune.spec.parameters import Recipe, Scoring
from prefect_finetune.spec.references import DatasetInfo, ModelSource


class ClassifyFiles(HeadedFiles[Rows]):
    auto_class = AutoModelForSequenceClassification
    peft_task = "SEQ_CLS"
    purpose = "a text classifier"
    architecture = "ForSequenceClassification"

    def __init__(self, source: ModelSource, folder: Path, base: Path | None = None) -> None:
        super().__init__(source, folder, base)
        # Decoders find a row's last token by this id.
        self.config.pad_token_id = self.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        # Padding on the left shifts positions, so a row's output would depend on its neighbours' lengths.
        # Only models that read the last position (XLNet) need it.
        self.tokenizer.padding_side = "left" if getattr(self.config, "summary_type", None) == "last" else "right"
        keep_text_as_text(self.tokenizer)

    def length(self, asked: int | None, info: DatasetInfo) -> int:
        texts = len(info.text_columns)
        least = self.tokenizer.num_special_tokens_to_add(pair=texts > 1) + texts
        if asked and asked < least:
            raise InputError(f"max_length: {asked} leaves no room for text. Raise it to at least {least}.")
        return super().length(asked, info)

    def tokenise(self, file: Path, info: DatasetInfo, max_length: int, folder: Path) -> dict[str, int]:
        return tokenise(file, info.text_columns, self.tokenizer, max_length, folder)

    def rows(self, dataset: Path, tokens: Path, split: str, info: DatasetInfo) -> Rows:
        return Rows(dataset, tokens, split, info, self.tokenizer, fewest_tokens(self.config))

    def _widened(self, info: DatasetInfo, model_labels: list[str] | None) -> DatasetInfo:
        """A user's file need not hold every class that the model knows."""
        if info.task in FIXED_TASKS or not info.labels or not self.head_labels:
            return info
        if self.config.problem_type == "regression":
            raise self._refusal("gives a number, and the data was read as classes. Set kind=regression.")
        wider = labels.widen(info.labels, model_labels or self.head_labels)
        multi = info.multi_label or self.config.problem_type == "multi_label_classification"
        if multi != info.multi_label:
            raise self._refusal("gives each row several labels, and the data gives one. Set kind=multilabel.")
        # A binary F1 is that of one of two labels, which means nothing once labels have been added.
        metrics = [name for name in info.metrics if name != "f1" or wider == info.labels]
        return info.model_copy(update={"labels": wider, "metrics": metrics})

    def _own_schema(self, info: DatasetInfo) -> DatasetInfo:
        """Return the schema that the model's head gives, for rows without labels."""
        names = self.head_labels or []
        problem = self.config.problem_type
        multi = problem == "multi_label_classification"
        if problem == "regression" and len(names) > 1:
            raise self._refusal(f"gives {len(names)} numbers for a row, and only one can be read. Choose another.")
        return info.model_copy(update={"labels": names if multi or len(names) > 1 else None, "multi_label": multi})

    def _matched(self, job: DataJob) -> tuple[DatasetInfo, list[int]]:
        """Return the labels that the model as it is gives in this job, and its output for each."""
        given = job.options.part(Scoring).model_labels
        info = job.dataset.info
        if isinstance(job, EvaluateJob) and job.lacks_labels and info.labels and self.head_labels:
            self._widened(info, None)  # which refuses another form of labels
            names, outputs = labels.match_partly(self.head_labels, info.labels)
            metrics = [name for name in info.metrics if name != "f1"]
            return info.model_copy(update={"labels": names, "metrics": metrics}), outputs
        schema = self._own_schema(info) if isinstance(job, PredictJob) else self._widened(info, given)
        return schema, labels.require_match(self.source.name, self.head_labels, given, schema.labels)

    def require_fit(self, job: DataJob) -> None:
        if isinstance(job, TrainJob):
            return
        schema, _ = self._matched(job)
        if schema.labels is None and job.options.part(Deciding) != Deciding():
            raise self._refusal("gives a number, which has no confidence. Leave top_k and min_confidence out.")

    def for_running(self, job: DataJob, max_length: int, strategy: Strategy) -> ClassifyObjective:
        schema, outputs = self._matched(job)
        network, adapter = self.placed_network(strategy)
        stored = getattr(self.config, "thresholds", None)
        if schema.multi_label and stored:
            schema = schema.model_copy(update={"thresholds": [[*stored, 0.5][output] for output in outputs]})
        return ClassifyObjective(
            network=network,
            tokenizer=self.tokenizer,
            max_length=max_length,
            adapter=adapter,
            schema=schema,
            outputs=outputs,
            min_confidence=getattr(self.config, "min_confidence", None),
        )

    def rebuilt(self, model: Objective[Rows], recipe: Recipe, weights: dict[str, Any]) -> Objective[Rows]:
        if getattr(model.network.config, "averages_tokens", False):
            self.config.num_hidden_layers = model.network.config.num_hidden_layers
            self.config.averages_tokens = True
        return super().rebuilt(model, recipe, weights)

    def for_training(
        self, info: DatasetInfo, recipe: Recipe, rows: Rows, loading: Loading, session: Session
    ) -> ClassifyObjective:
        own = recipe.part(Classifying)
        old = self.head_labels
        kept = labels.match(old, info.labels) if old else None
        names = info.labels or ["score"]
        outputs = kept or list(range(len(names)))
        by_output = [name for _, name in sorted(zip(outputs, names, strict=True))]
        self.config.problem_type = problem_type(info)
        network, adapter = self.headed_network(by_output, bool(kept), recipe, loading)
        model = ClassifyObjective(
            network=network,
            tokenizer=self.tokenizer,
            max_length=self.length(recipe.max_length, info),
            adapter=adapter,
            schema=info,
            outputs=outputs,
            class_weights=class_weights(info, own.class_weights, rows.labels) if own.class_weights else None,
            label_smoothing=own.label_smoothing or 0,
        )
        if kept:
            session.note(f"Keeping the model's head, matched by name: {self.config.id2label}.")
        elif old:
            session.warn(f"The model's labels ({', '.join(old)}) are not the data's, so it gets a new head.")
        if info.task not in FIXED_TASKS and info.labels is None:
            model.standardise(rows.labels, head_is_trained=bool(kept))
        return model
