"""Each text's vector, and how a model and its base rank a held-out split's documents for each of its queries."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.running import EngineParts, Predictor, Scored, Scorer
from prefect_finetune.engine.session import Advance
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.kinds.embeddings import Embedding
from prefect_finetune.kinds.embeddings.engine.files import EmbeddingsFiles
from prefect_finetune.kinds.embeddings.engine.objective import EmbeddingsObjective, cosines, mean_scores
from prefect_finetune.kinds.embeddings.engine.rows import Texts
from prefect_finetune.kinds.embeddings.search import Search


class _Vectors(NamedTuple):
    entries: Indices
    """Of the split's search: its distinct queries and documents, in ascending order."""
    vectors: NDArray[np.float32]


class EmbeddingsScorer(Scorer[_Vectors]):
    model: EmbeddingsObjective

    def run_split(self, split: str, whose: str, advance: Advance) -> _Vectors:
        rows = self.splits[split]
        texts = len(rows.lengths)
        entries = np.union1d(*rows.search.distinct(np.arange(texts)))
        vectors = self.model.vectors(self.strategy, rows, entries, lambda done: advance(done * len(rows) // texts))
        if not np.isfinite(vectors).all():
            raise NonFiniteLoss.in_outputs(whose)
        return _Vectors(entries, vectors)

    def judge(self, split: str, given: _Vectors, base: _Vectors | None) -> Scored:
        stored = pq.read_table(self.inputs.dataset / f"{split}.parquet").to_pydict()
        search, texts = Search.of(stored["query"], stored["label"])
        found = search.run(given.entries, cosines(given.vectors, given.entries))
        _, corpus = search.distinct(given.entries)
        rows = search.rows[found["query"]]
        shown = {name: [texts[entry] for entry in found[name]] for name in ("query", "wanted", "found")}
        columns = {"row": rows, "idx": [stored["idx"][row] for row in rows]} | found | shown
        return Scored(mean_scores(found) | {"documents": len(corpus)}, pa.table(columns))


class EmbeddingsPredictor(Predictor):
    model: EmbeddingsObjective
    rows: Texts

    @cached_property
    def _sequences(self) -> Indices:
        """A row's first sequence has the prompt of a query, and its last that of a document."""
        as_queries = self.options.part(Embedding).embed_as == "query"
        return self.rows.bounds[:-1] if as_queries else self.rows.bounds[1:] - 1

    @property
    def was_cut(self) -> NDArray[np.bool_]:
        return self.rows.was_cut[self._sequences]

    def __call__(self, rows: Indices) -> Any:
        sequences = self._sequences[rows]
        vectors = self.model.vectors(self.strategy, self.rows, sequences)
        if not np.isfinite(vectors).all():
            raise NonFiniteLoss.in_outputs()
        kept = [each if self.rows.has_text(n) else None for n, each in zip(sequences, vectors, strict=True)]
        return pa.table({"prediction": pa.array(kept, pa.list_(pa.float32()))})


ENGINE = EngineParts(EmbeddingsFiles, EmbeddingsScorer, EmbeddingsPredictor)
