"""Embeddings for search, as the rest of the package sees them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from prefect_finetune.data.tables import dataset_of, read_columns
from prefect_finetune.formatting import quoted
from prefect_finetune.kinds.base import Kind, Reader, has_architecture, read_scored, texts_section
from prefect_finetune.kinds.embeddings import SearchPrompts, reading
from prefect_finetune.kinds.embeddings.search import Indices, Search, Similarity, at_random, bm25
from prefect_finetune.kinds.serving import MlflowModel, onnx_lines
from prefect_finetune.kinds.sizing import BaseModel, RecipeRules
from prefect_finetune.scores.outcomes import Outcomes, Outputs, Rival, WeightedMean
from prefect_finetune.spec.fields import Names, Text
from prefect_finetune.spec.forms import SizedParameters
from prefect_finetune.spec.parameters import Model
from prefect_finetune.spec.reading import ExamplesSource
from prefect_finetune.spec.records import Section
from prefect_finetune.spec.references import DatasetSchema
from prefect_finetune.store import Artifact, Store

_ROWS_SHOWN = 16
_RULES = RecipeRules(
    english=[
        BaseModel("sentence-transformers/all-mpnet-base-v2", 109e6, 85e6, 384),
        BaseModel("sentence-transformers/all-MiniLM-L6-v2", 23e6, 11e6, 256),
    ],
    multilingual=[BaseModel("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 118e6, 21e6, 512)],
    lr=5e-5,
    fewest_steps=100,
    epochs=(2, 5),
    batch_size=64,
)


class EmbeddingsParameters(SearchPrompts, SizedParameters, ExamplesSource):
    """Teach an embedding model to find each query's documents, and compare it with its base and with BM25."""

    reads = "embeddings"
    model: Model = "sentence-transformers/all-MiniLM-L6-v2"
    batch_size: int = Field(
        64,
        ge=2,
        description="Each step learns from this many rows, over all GPUs together. A row's negatives are the other "
        "rows' documents.",
    )
    text_columns: Names | None = Field(
        None,
        min_length=1,
        description="Join these columns to make the query. They are detected from the file unless you set them.",
    )
    label_column: Text | None = Field(
        None,
        description="Read the positives and then any negatives from these columns, as in good,bad, or give a column "
        "of labels. They are detected from the file unless you set them.",
    )


class EmbeddingsKind(Kind):
    forms: ClassVar = {"embeddings": EmbeddingsParameters}
    reader = Reader(reading.holds_queries, reading.read_queries, reading.read_texts)
    rules = _RULES
    holds = "queries with documents"
    column_titles = ("Query", "Positive")
    inputs = "texts to embed"
    model_noun = "an embedding model"
    pipeline = "sentence-similarity"
    library = "sentence-transformers"
    predicts_from_trained_columns = False  # they are the queries, and it is mostly documents that are embedded
    baseline_description = "BM25 and the base model"
    tfidf_title = "BM25"

    def label_type(self, schema: DatasetSchema) -> Any:
        return reading.LABEL

    def example(self, schema: DatasetSchema, texts: list[str], label: Any) -> dict[str, Any]:
        positive = label["positive"] or f"any text of the class {label['class']}"
        return {"texts": texts, "label": positive, "negatives": len(label["negatives"] or ())}

    def read_by_a_model(self, texts: list[str], label: Any) -> list[str]:
        return [*texts, label["positive"] or texts[0], *(label["negatives"] or ())]

    def runs(self, config: dict[str, Any], folder: Path) -> bool:
        return (folder / "modules.json").exists() and not has_architecture(config, ("Classification",))

    def outputs(self, store: Store, evaluation: Artifact, split: str, of_baseline: bool = False) -> Outputs:
        return Outputs(*read_scored(store, evaluation, split, ["idx", "query", "wanted", "found"], of_baseline))

    def outcomes(self, store: Store, evaluation: Artifact, split: str, metric: str, of_base: bool = False) -> Outcomes:
        rows, queries, scores = read_scored(store, evaluation, split, ["idx", "query", metric], of_base)
        return WeightedMean(rows, queries, [1] * len(rows), scores)

    def _ranked_by(
        self,
        store: Store,
        evaluation: Artifact,
        split: str,
        metric: str,
        ranker: Callable[[list[str], Indices], Similarity],
    ) -> Outcomes:
        stored = read_columns(store, dataset_of(store, evaluation)[0], f"{split}.parquet", ["query", "label"])
        search, texts = Search.of(*stored)
        entries = np.arange(len(texts))
        _, corpus = search.distinct(entries)
        found = search.run(entries, ranker(texts, corpus))
        own = self.outcomes(store, evaluation, split, metric)
        return WeightedMean(own.rows, own.texts, own.truth, found[metric])

    def constant(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival:
        return Rival("ranking at random", self._ranked_by(store, evaluation, split, metric, at_random))

    def tfidf(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Outcomes:
        return self._ranked_by(store, evaluation, split, metric, bm25)

    def _sections_of(self, store: Store, evaluation: Artifact, split: str) -> Iterable[Section]:
        lines = zip(*read_scored(store, evaluation, split, ["rank", "idx", "query", "wanted", "found"]), strict=True)
        rows = {
            row: {"query": query, "wanted": wanted, "its rank": f"{rank:,}", "found first": found}
            for rank, row, query, wanted, found in sorted(lines, reverse=True)[:_ROWS_SHOWN]
            if rank > 1
        }
        if rows:
            yield texts_section("mistakes", f"The queries of {split} whose documents rank lowest", rows)

    def describe_prediction(self, row: dict[str, Any], earlier: list[dict[str, Any]]) -> str:
        vector = row["prediction"]
        nearest = sorted(((float(np.dot(vector, each["prediction"])), each["text"]) for each in earlier), reverse=True)
        lines = [f"A vector of {len(vector):,} numbers: {', '.join(f'{value:.3f}' for value in vector[:5])}, ..."]
        return "\n".join([*lines, *(f"  cosine {cosine:.3f} with {quoted(text, 80)}" for cosine, text in nearest[:3])])

    def usage(self) -> str:
        return "from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer(PATH)"

    def adapter_usage(self, labels: list[str] | None) -> str:
        return self.usage()

    def serving_lines(self, store: Store, model: Artifact, is_adapter: bool) -> list[str]:
        return onnx_lines(
            model,
            "# Put the model's query or document prompt, if it has one, before each text.\n"
            "predictions = [vector.tolist() for vector in outputs]",
            output="sentence_embedding",
        )

    def mlflow_model(self, store: Store, model: Artifact) -> MlflowModel:
        script = Path(__file__).with_name("mlflow_model.py")
        return MlflowModel(script, {"prediction": list[float]}, {"embed_as": "document"}, ("sentence-transformers",))
