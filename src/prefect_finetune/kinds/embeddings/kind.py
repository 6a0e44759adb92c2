"""Embeddings for search, as the rest of the package sees them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from prefect_finetune.data.profile import Profile
from prefect_finetune.data.reader.table import Table
from prefect_finetune.data.summary import ParsedDataset
from prefect_finetune.data.tables import dataset_of, read_columns
from prefect_finetune.formatting import quoted
from prefect_finetune.kinds.base import Kind
from prefect_finetune.kinds.embeddings import reading
from prefect_finetune.kinds.sections import texts_section
from prefect_finetune.kinds.sizing import Allowance, BaseModel, UsualRecipe
from prefect_finetune.scores.outcomes import Outcomes, Outputs, Rival, WeightedMean
from prefect_finetune.spec.parameters import Embedding
from prefect_finetune.spec.reading import Reading
from prefect_finetune.spec.records import Choice, Section
from prefect_finetune.spec.references import DatasetSchema
from prefect_finetune.store import Artifact, Store
from prefect_finetune.store.artifacts import read_json

_POOLING = {"cls_token": "each[0]", "mean_tokens": "each.mean(0)", "max_tokens": "each.max(0)", "lasttoken": "each[-1]"}

_ROWS_SHOWN = 16
_RECIPE = UsualRecipe(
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


_Scorer = Callable[[list[str], Any], Callable[[Any, Any], Any]]
"""From all texts and the places of the corpus, to a function that scores [queries, documents]."""


def _at_random(texts: list[str], corpus: Any) -> Callable[[Any, Any], Any]:
    chance = np.random.RandomState(0)
    return lambda queries, documents: chance.random_sample((len(queries), len(documents)))


def _read(store: Store, evaluation: Artifact, split: str, columns: list[str], of_base: bool = False) -> list[list[Any]]:
    return read_columns(store, evaluation, f"{'baseline' if of_base else 'predictions'}/{split}.parquet", columns)


class EmbeddingsKind(Kind):
    task = reading.QUERIES.task
    holds, inputs, column_titles = "queries with documents", "texts to embed", ("Query", "Positive")
    model_noun, pipeline = "an embedding model", "sentence-similarity"
    library = "sentence-transformers"
    predicting, scored_beside_base = Embedding, True
    predicts_from_trained_columns = False  # they are the queries, and it is mostly documents that are embedded
    baseline_title, baseline_description, tfidf_title = "base model", "BM25 and the base model", "BM25"

    def recognises(self, table: Table, options: Reading) -> bool:
        return reading.holds_queries(table, options)

    def read(self, splits: dict[str, list[Table]], options: Reading, task: str | None, scratch: Path) -> ParsedDataset:
        return reading.read_queries(splits, options, scratch)

    def read_inputs(self, tables: list[Table], options: Reading, scratch: Path) -> ParsedDataset:
        return reading.read_texts(tables, options, scratch)

    def label_type(self, schema: DatasetSchema) -> Any:
        return reading.LABEL

    def example(self, schema: DatasetSchema, texts: list[str], label: Any) -> dict[str, Any]:
        positive = label["positive"] or f"any text of the class {label['class']}"
        return {"texts": texts, "label": positive, "negatives": len(label["negatives"] or ())}

    def read_by_a_model(self, texts: list[str], label: Any) -> list[str]:
        return [*texts, label["positive"] or texts[0], *(label["negatives"] or ())]

    def advise(self, profile: Profile, allowance: Allowance, given: BaseModel | None) -> list[Choice]:
        return _RECIPE.advise(profile, allowance, given)

    def usual_values(self, profile: Profile, model: BaseModel, batch_size: int, lora: bool) -> dict[str, Any]:
        return _RECIPE.usual_values(profile, model, batch_size, lora)

    def runs(self, config: dict[str, Any], folder: Path) -> bool:
        has_head = any(name.endswith("Classification") for name in config.get("architectures") or ())
        return (folder / "modules.json").exists() and not has_head

    def outputs(self, store: Store, evaluation: Artifact, split: str, of_baseline: bool = False) -> Outputs:
        return Outputs(*_read(store, evaluation, split, ["idx", "query", "wanted", "found"], of_baseline))

    def outcomes(self, store: Store, evaluation: Artifact, split: str, metric: str, of_base: bool = False) -> Outcomes:
        rows, queries, scores = _read(store, evaluation, split, ["idx", "query", metric], of_base)
        return WeightedMean(rows, queries, [1] * len(rows), scores)

    def base(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival:
        return Rival("its base model", self.outcomes(store, evaluation, split, metric, of_base=True))

    def _ranked_by(self, store: Store, evaluation: Artifact, split: str, metric: str, scorer: _Scorer) -> Outcomes:
        from prefect_finetune.kinds.embeddings.search import Search  # SciPy is slow to load

        stored = read_columns(store, dataset_of(store, evaluation)[0], f"{split}.parquet", ["query", "label"])
        search, texts = Search.of(*stored)
        found = search.run(entries := np.arange(len(texts)), scorer(texts, search.distinct(entries)[1]))
        own = self.outcomes(store, evaluation, split, metric)
        return WeightedMean(own.rows, own.texts, own.truth, found[metric])

    def constant(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Rival:
        return Rival("ranking at random", self._ranked_by(store, evaluation, split, metric, _at_random))

    def tfidf(self, store: Store, evaluation: Artifact, split: str, metric: str) -> Outcomes:
        from prefect_finetune.kinds.embeddings.bm25 import bm25

        return self._ranked_by(store, evaluation, split, metric, bm25)

    def sections(self, store: Store, evaluation: Artifact) -> Iterable[Section]:
        for split in list(evaluation.details["metrics"])[:1]:
            lines = zip(*_read(store, evaluation, split, ["rank", "idx", "query", "wanted", "found"]), strict=True)
            if rows := {
                row: {"query": query, "wanted": wanted, "its rank": f"{rank:,}", "found first": found}
                for rank, row, query, wanted, found in sorted(lines, reverse=True)[:_ROWS_SHOWN]
                if rank > 1
            }:
                yield texts_section("mistakes", f"The queries of {split} whose documents rank lowest", rows)

    def describe_prediction(self, row: dict[str, Any], earlier: list[dict[str, Any]]) -> str:
        vector = row["prediction"]
        nearest = sorted(((float(np.dot(vector, each["prediction"])), each["text"]) for each in earlier), reverse=True)
        lines = [f"A vector of {len(vector):,} numbers: {', '.join(f'{value:.3f}' for value in vector[:5])}, ..."]
        return "\n".join([*lines, *(f"  cosine {cosine:.3f} with {quoted(text, 80)}" for cosine, text in nearest[:3])])

    def onnx_usage(self, store: Store, model: Artifact) -> str:
        modes = read_json(store, model, "1_Pooling/config.json")
        return (
            "# Put the model's query or document prompt, if it has one, before each text.\n"
            "states = [each[np.array(row.attention_mask) == 1] for row, each in zip(rows, outputs)]\n"
            f"vectors = np.stack([{next(code for name, code in _POOLING.items() if modes[f'pooling_mode_{name}'])} "
            "for each in states])\n"
            "predictions = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).tolist()"
        )

    def usage(self) -> str:
        return "from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer(PATH)"

    def adapter_usage(self, labels: list[str] | None) -> str:
        return self.usage()


KIND = EmbeddingsKind()
