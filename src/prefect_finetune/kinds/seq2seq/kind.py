"""Sequence to sequence, as the rest of the package sees it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from prefect_finetune.data.profile import Profile
from prefect_finetune.data.reader.table import Table
from prefect_finetune.data.summary import ParsedDataset
from prefect_finetune.data.tables import dataset_of, read_columns
from prefect_finetune.kinds.base import Kind
from prefect_finetune.kinds.sections import texts_section
from prefect_finetune.kinds.seq2seq import reading
from prefect_finetune.kinds.seq2seq.metrics import outcomes_of
from prefect_finetune.kinds.sizing import Allowance, BaseModel, UsualRecipe
from prefect_finetune.scores.outcomes import Outcomes, Outputs, Rival, WeightedMean
from prefect_finetune.spec.parameters import Generation, Predicting, Scoring
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.records import Choice, Section
from prefect_finetune.spec.references import DatasetInfo, DatasetSchema
from prefect_finetune.store import Artifact, Store

_ROWS_SHOWN = 16
_RECIPE = UsualRecipe(
    english=[BaseModel("google/flan-t5-base", 248e6, 124e6, 512), BaseModel("google/flan-t5-small", 77e6, 38e6, 512)],
    multilingual=[
        BaseModel("bigscience/mt0-base", 582e6, 195e6, 512),
        BaseModel("bigscience/mt0-small", 300e6, 86e6, 512),
    ],
    lr=3e-4,
    fewest_steps=300,
    epochs=(2, 10),
)
"""A token passes the encoder, or the decoder and the output layer, so half of those weights count as active."""


def _file(split: str, of_base: bool) -> str:
    return f"{'baseline' if of_base else 'predictions'}/{split}.parquet"


class Seq2SeqKind(Kind):
    export_format = None
    task = reading.PAIRS.task
    holds, inputs, column_titles = "sources with targets", "sources", ("Source", "Target")
    model_noun, pipeline = "a sequence-to-sequence model", "text2text-generation"
    predicting, scored_beside_base = Generation, True
    baseline_title, baseline_description = "base model", "the base model"

    def recognises(self, table: Table, options: Reading) -> bool:
        return reading.holds_pairs(table, options)

    def read(self, splits: dict[str, list[Table]], options: Reading, task: str | None, scratch: Path) -> ParsedDataset:
        return reading.read_pairs(splits, options, scratch)

    def read_inputs(self, tables: list[Table], options: Reading, scratch: Path) -> ParsedDataset:
        return reading.read_sources(tables, options, scratch)

    def label_type(self, schema: DatasetSchema) -> Any:
        return reading.LABEL

    def example(self, schema: DatasetSchema, texts: list[str], label: Any) -> dict[str, Any]:
        return {"texts": texts, "label": label}

    def read_by_a_model(self, texts: list[str], label: Any) -> list[str]:
        return [*texts, label]

    def advise(self, profile: Profile, allowance: Allowance, given: BaseModel | None) -> list[Choice]:
        return _RECIPE.advise(profile, allowance, given)

    def usual_values(self, profile: Profile, model: BaseModel, batch_size: int, lora: bool) -> dict[str, Any]:
        return _RECIPE.usual_values(profile, model, batch_size, lora)

    def runs(self, config: dict[str, Any], folder: Path) -> bool:
        endings = ("ForConditionalGeneration", "MTModel", "WithLMHeadModel", "EncoderDecoderModel")
        return any(name.endswith(endings) for name in config.get("architectures") or ())

    def generated_tokens(self, options: Scoring | Predicting, info: DatasetInfo) -> int:
        if isinstance(options, Predicting):
            return info.rows * options.samples * options.max_new_tokens
        return sum(info.splits[split].rows for split in info.held_out) * options.answer_tokens

    def training_metrics(self, info: DatasetInfo) -> list[str]:
        return ["loss"]

    def depends_on_tokenizer(self, metric: str) -> bool:
        return metric == "loss"

    def outputs(self, store: Store, evaluation: Artifact, split: str, of_baseline: bool = False) -> Outputs:
        columns = ["idx", "source", "label", "prediction"]
        return Outputs(*read_columns(store, evaluation, _file(split, of_baseline), columns))

    def outcomes(self, store: Store, evaluation: Artifact, split: str, metric: str, of_base: bool = False) -> Outcomes:
        if metric != "loss":
            return outcomes_of(self.outputs(store, evaluation, split, of_base), metric)
        columns = ["idx", "source", "tokens", "loss"]
        return WeightedMean(*read_columns(store, evaluation, _file(split, of_base), columns))

    def constant(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival | None:
        if metric == "loss":
            return None
        (dataset, info), own = dataset_of(store, evaluation), self.outputs(store, evaluation, split)
        targets = read_columns(store, dataset, "train.parquet", ["label"])[0] if "train" in info.splits else own.truth
        written = replace(own, guess=[mode(targets)] * len(own.rows))
        return Rival("always writing the most common target", outcomes_of(written, metric))

    def base(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival:
        return Rival("its base model", self.outcomes(store, evaluation, split, metric, of_base=True))

    def sections(self, store: Store, evaluation: Artifact) -> Iterable[Section]:
        for split in list(evaluation.details["metrics"])[:1]:
            own = self.outputs(store, evaluation, split)
            columns = {"source": own.texts, "after": own.guess, "target": own.truth}
            if split in evaluation.details["baseline"]:
                columns = {"source": own.texts, "before": self.outputs(store, evaluation, split, True).guess} | columns
            worst = np.argsort(outcomes_of(own, "rouge_l").guess, kind="stable").tolist()
            for key, title, places in (("answers", "The first", range(len(worst))), ("mistakes", "The worst", worst)):
                rows = {own.rows[n]: {name: each[n] for name, each in columns.items()} for n in places[:_ROWS_SHOWN]}
                yield texts_section(key, f"{title} outputs on {split}", rows)

    def usage(self) -> str:
        return f"from transformers import AutoModelForSeq2SeqLM\n{_usage('AutoModelForSeq2SeqLM')}"

    def adapter_usage(self, labels: list[str] | None) -> str:
        return f"from peft import AutoPeftModelForSeq2SeqLM\n{_usage('AutoPeftModelForSeq2SeqLM')}"


def _usage(loader: str) -> str:
    return (
        "from transformers import AutoTokenizer, GenerationConfig\n\n"
        f"model, tokenizer = {loader}.from_pretrained(PATH), AutoTokenizer.from_pretrained(PATH)\n"
        'inputs = tokenizer(tokenizer.init_kwargs["source_prefix"] + "A source", return_tensors="pt")\n'
        "outputs = model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(PATH))"
    )


KIND = Seq2SeqKind()
