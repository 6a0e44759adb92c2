"""Sequence to sequence, as the rest of the package sees it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from prefect_finetune.data.tables import dataset_of, read_columns
from prefect_finetune.kinds.base import Kind, Reader, read_scored, texts_section
from prefect_finetune.kinds.seq2seq import Prefixing, reading
from prefect_finetune.kinds.seq2seq.metrics import outcomes_of
from prefect_finetune.kinds.serving import MlflowModel
from prefect_finetune.kinds.sizing import BaseModel, RecipeRules
from prefect_finetune.scores.outcomes import Outcomes, Outputs, Rival, WeightedMean
from prefect_finetune.spec.fields import Names, Text
from prefect_finetune.spec.forms import SizedParameters
from prefect_finetune.spec.parameters import Model
from prefect_finetune.spec.reading import ExamplesSource
from prefect_finetune.spec.records import Section
from prefect_finetune.spec.references import DatasetInfo
from prefect_finetune.store import Artifact, Store

_ROWS_SHOWN = 16
_RULES = RecipeRules(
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


class Seq2SeqParameters(Prefixing, SizedParameters, ExamplesSource):
    """Teach an encoder-decoder model, such as T5 or BART, to summarise, translate or rewrite a text."""

    reads = "seq2seq"
    model: Model = "google/flan-t5-small"
    max_length: int | None = Field(
        None,
        ge=4,
        description="Cut sources and targets to this many tokens each. By default, they stay whole if they can.",
    )
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        description="A scored output ends after this many tokens. The default is the longest target, or 128.",
    )
    text_columns: Names | None = Field(
        None,
        min_length=1,
        description="Join these columns to make the source. They are detected from the file unless you set them.",
    )
    label_column: Text | None = Field(
        None,
        description="Read the targets from this column, or several references from several. It is detected from the "
        "file unless you set it.",
    )


class Seq2SeqKind(Kind):
    forms: ClassVar = {"seq2seq": Seq2SeqParameters}
    reader = Reader(reading.holds_pairs, reading.read_pairs, reading.read_sources)
    rules = _RULES
    holds = "sources with targets"
    column_titles = ("Source", "Target")
    inputs = "sources"
    model_noun = "a sequence-to-sequence model"
    pipeline = "text2text-generation"
    architectures = ("ForConditionalGeneration", "MTModel", "WithLMHeadModel", "EncoderDecoderModel")
    generates = True
    export_format = None

    def read_by_a_model(self, texts: list[str], label: Any) -> list[str]:
        return [*texts, label]

    def training_metrics(self, info: DatasetInfo) -> list[str]:
        return ["loss"]

    def depends_on_tokenizer(self, metric: str) -> bool:
        return metric == "loss"

    def outputs(self, store: Store, evaluation: Artifact, split: str, of_baseline: bool = False) -> Outputs:
        return Outputs(*read_scored(store, evaluation, split, ["idx", "source", "label", "prediction"], of_baseline))

    def outcomes(self, store: Store, evaluation: Artifact, split: str, metric: str, of_base: bool = False) -> Outcomes:
        if metric != "loss":
            _, info = dataset_of(store, evaluation)
            return outcomes_of(self.outputs(store, evaluation, split, of_base), metric, info.multi_label)
        return WeightedMean(*read_scored(store, evaluation, split, ["idx", "source", "tokens", "loss"], of_base))

    def constant(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival | None:
        if metric == "loss":
            return None
        dataset, info = dataset_of(store, evaluation)
        own = self.outputs(store, evaluation, split)
        targets = read_columns(store, dataset, "train.parquet", ["label"])[0] if "train" in info.splits else own.truth
        written = replace(own, guess=[mode(targets)] * len(own.rows))
        return Rival("always writing the most common target", outcomes_of(written, metric, info.multi_label))

    def _sections_of(self, store: Store, evaluation: Artifact, split: str) -> Iterable[Section]:
        own = self.outputs(store, evaluation, split)
        columns = {"source": own.texts}
        if split in evaluation.as_evaluation.baseline:
            columns["before"] = self.outputs(store, evaluation, split, of_baseline=True).guess
        columns |= {"after": own.guess, "target": own.truth}
        worst = np.argsort(self.outcomes(store, evaluation, split, "rouge_l").guess, kind="stable").tolist()
        for key, title, places in (("answers", "The first", range(len(worst))), ("mistakes", "The worst", worst)):
            rows = {own.rows[n]: {name: each[n] for name, each in columns.items()} for n in places[:_ROWS_SHOWN]}
            yield texts_section(key, f"{title} outputs on {split}", rows)

    def usage(self) -> str:
        return f"from transformers import AutoModelForSeq2SeqLM\n{_usage('AutoModelForSeq2SeqLM')}"

    def adapter_usage(self, labels: list[str] | None) -> str:
        return f"from peft import AutoPeftModelForSeq2SeqLM\n{_usage('AutoPeftModelForSeq2SeqLM')}"

    def serving_lines(self, store: Store, model: Artifact, is_adapter: bool) -> list[str]:
        return [
            "vLLM, llama.cpp and Ollama are not made for encoder-decoder models. MLflow serves this one:",
            f"```sh\nprefect-finetune register {model.id} --name NAME --alias live\n"
            "mlflow models serve -m models:/NAME@live\n```",
        ]

    def mlflow_model(self, store: Store, model: Artifact) -> MlflowModel:
        return MlflowModel(Path(__file__).with_name("mlflow_model.py"), defaults={"max_new_tokens": 256})


def _usage(loader: str) -> str:
    return (
        "from transformers import AutoTokenizer, GenerationConfig\n\n"
        f"model, tokenizer = {loader}.from_pretrained(PATH), AutoTokenizer.from_pretrained(PATH)\n"
        'inputs = tokenizer(tokenizer.init_kwargs["source_prefix"] + "A source", return_tensors="pt")\n'
        "outputs = model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(PATH))"
    )
