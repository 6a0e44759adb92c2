"""Each query should pick its positive from all documents of the global batch, by their cosine."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast.states import token_states
from prefect_finetune.engine.objective import Objective, Share
from prefect_finetune.engine.session import Advance, uncounted
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import send
from prefect_finetune.kinds.embeddings.engine.modules import Modules
from prefect_finetune.kinds.embeddings.engine.rows import Texts
from prefect_finetune.kinds.embeddings.search import METRICS, POSITIVE, QUERY, Search, Similarity
from prefect_finetune.spec.references import Figures, ModelSource

_SHARPNESS = 20
"""Cosines are multiplied by it, as in sentence-transformers."""


def contrastive_loss(vectors: torch.Tensor, search: Search, batch: Indices) -> torch.Tensor:
    """The sum over the batch's queries. A query's other positives, and its own text, are no negatives."""
    asks = search.roles[batch] == QUERY
    truth = np.flatnonzero(search.roles[batch[~asks]] == POSITIVE)
    hidden = np.logical_or(*search.judge(batch[asks], batch[~asks]))
    hidden[np.arange(len(truth)), truth] = False
    queries, documents = (vectors[send(np.flatnonzero(side), vectors.device)] for side in (asks, ~asks))
    scores = (_SHARPNESS * queries @ documents.T).masked_fill(send(hidden, vectors.device), -torch.inf)
    return functional.cross_entropy(scores, send(truth, vectors.device), reduction="sum")


def mean_scores(found: dict[str, list[Any]]) -> Figures:
    return {"rows": len(found["rank"])} | {name: fmean(found[name]) if found[name] else None for name in METRICS}


@dataclass(kw_only=True)
class EmbeddingsObjective(Objective[Texts]):
    couples_rows = True

    modules: Modules
    batch_size: int = 0
    """Of training, so that held-out losses have as many negatives."""

    def _embed(self, module: Any, rows: Texts, batch: Indices, device: torch.device) -> torch.Tensor:
        lengths = rows.lengths[batch]
        pooling = self.modules.pooling
        states = token_states(module, rows.joined(batch), lengths, device).float()
        if pooling in ("cls", "lasttoken"):
            pooled = states[send(lengths.cumsum() - (lengths if pooling == "cls" else 1), device)]
        else:
            pooled = torch.segment_reduce(states, pooling, lengths=send(lengths, device), unsafe=True)
        return functional.normalize(pooled)

    def targets(self, rows: Texts, batch: Indices) -> int:
        return int((rows.search.roles[batch] == QUERY).sum())

    def loss(self, module: Any, rows: Texts, batch: Indices, device: torch.device) -> torch.Tensor:
        """Only for a trace of memory and the check of rounding, since some texts alone have no loss."""
        return self._embed(module, rows, batch, device).abs().sum()

    def step_losses(self, strategy: Strategy, rows: Texts, batch: Indices, own: Share) -> Iterator[torch.Tensor]:
        """Cached gradients: the loss is taken over all vectors first, and each micro-batch then gets its part.

        A rank's first micro-batch runs once. Any others run twice, with the same dropout.
        """
        batch = np.sort(batch)
        seeds = torch.randint(2**31, [len(own)]).tolist()
        places = [send(batch.searchsorted(micro_batch), strategy.device) for micro_batch, _ in own]

        def embed(index: int, module: Any) -> torch.Tensor:
            torch.manual_seed(seeds[index])
            with strategy.autocast():
                return self._embed(module, rows, own[index][0], strategy.device)

        with torch.no_grad():
            later = [embed(index, strategy.network) for index in range(1, len(own))]
        first = embed(0, strategy.module)
        table = first.new_zeros(len(batch), first.shape[1])
        for place, vectors, (_, counts) in zip(places, [first.detach(), *later], own, strict=True):
            table.index_add_(0, place, vectors, alpha=int(counts))
        table = strategy.accelerator.reduce(table, "sum").requires_grad_()
        loss = contrastive_loss(table, rows.search, batch)
        loss.backward()
        for index, place in enumerate(places):
            pull = ((embed(index, strategy.module) if index else first) * table.grad[place]).sum()
            yield pull - pull.detach() + loss.detach() * len(place) / len(batch)

    def vectors(
        self, strategy: Strategy, rows: Texts, sequences: Indices, advance: Advance = uncounted
    ) -> NDArray[np.float32]:
        def run(batch: Indices) -> Iterable[Any]:
            return self._embed(self.network, rows, batch, strategy.device).cpu().numpy()

        return np.stack(strategy.map_rows(run, sequences, rows.lengths, self.padded, advance))

    def score(self, strategy: Strategy, rows: Texts, some: Indices) -> Figures | None:
        entries = rows.sequences(some)
        vectors = self.vectors(strategy, rows, entries)
        shuffled = np.random.RandomState(0).permutation(some)
        loss = 0.0
        for part in np.split(shuffled, range(self.batch_size, len(some), self.batch_size)):
            batch = rows.sequences(part)
            loss += contrastive_loss(torch.from_numpy(vectors[entries.searchsorted(batch)]), rows.search, batch).item()
        found = rows.search.run(entries, cosines(vectors, entries))
        return mean_scores(found) | {"loss": loss / len(some)} if np.isfinite(vectors).all() else None

    def export(self, folder: Path, base: ModelSource) -> None:
        self.tokenizer.model_max_length = self.max_length
        super().export(folder, base)
        self.modules.write(folder, self.network.config.get_text_config().hidden_size, self.max_length)


def cosines(vectors: NDArray[Any], entries: Indices) -> Similarity:
    """`vectors` are those of `entries`, which are in ascending order."""
    return lambda queries, documents: (
        vectors[entries.searchsorted(queries)] @ vectors[entries.searchsorted(documents)].T
    )
