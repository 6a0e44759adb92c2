"""The cross-entropy of each word's tag, and the entities that the likeliest tags spell."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast.states import token_states
from prefect_finetune.engine.heads import HeadedObjective
from prefect_finetune.engine.session import Advance, uncounted
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.engine.strategy.ranks import send
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.kinds.tokens.engine.rows import Windows
from prefect_finetune.kinds.tokens.metrics import Entities, Span
from prefect_finetune.kinds.tokens.tags import Tag, entities_of
from prefect_finetune.spec.references import Figures


@dataclass(kw_only=True)
class TokensObjective(HeadedObjective[Windows]):
    tags: list[Tag]
    """What each of the network's outputs means."""
    outputs: Indices | None = None
    """In training, the network's output for each of the rows' tags."""

    def _logits(self, module: Any, rows: Windows, batch: Indices, device: torch.device) -> torch.Tensor:
        logits = token_states(module, rows.joined(batch), rows.lengths[batch], device)
        return logits.index_select(0, send(rows.tagged(batch), device)).float()

    def _truth(self, rows: Windows, batch: Indices) -> Indices:
        assert self.outputs is not None
        return self.outputs[rows.joined(batch, "tags.int")[rows.tagged(batch)]]

    def targets(self, rows: Windows, batch: Indices) -> int:
        return max(1, len(rows.tagged(batch)))

    def loss(self, module: Any, rows: Windows, batch: Indices, device: torch.device) -> torch.Tensor:
        truth = send(self._truth(rows, batch), device)
        return functional.cross_entropy(self._logits(module, rows, batch, device), truth, reduction="sum")

    def _log_probs(self, strategy: Strategy, rows: Windows, some: Indices, advance: Advance) -> Any:
        """[words, tags] for these rows."""

        def run(batch: Indices) -> Iterable[Any]:
            found = self._logits(self.network, rows, batch, strategy.device).log_softmax(1).cpu().numpy()
            return np.split(found, np.cumsum([len(rows.tagged(window[None])) for window in batch])[:-1])

        return np.concatenate(strategy.map_rows(run, rows.sequences(some), rows.lengths, self.padded, advance))

    def _entities(self, rows: Windows, some: Indices, log_probs: Any) -> list[list[Span]]:
        def spans(text: str, words: list[list[int]], own: Any) -> Iterable[Span]:
            tags = [self.tags[output] for output in own.argmax(axis=1)]
            chances = np.exp(own.max(axis=1))
            for first, after, label in entities_of(tags, list(pairwise(range(len(words) + 1)))):
                start = words[first][0]
                end = words[after - 1][1]
                confidence = float(chances[first:after].mean())
                yield {"start": start, "end": end, "label": label, "text": text[start:end], "confidence": confidence}

        words = list(map(rows.words, some.tolist()))
        parts = np.split(log_probs, np.cumsum(list(map(len, words)))[:-1])
        return list(map(list, map(spans, rows.texts(some), words, parts)))

    def mark(self, strategy: Strategy, rows: Windows, some: Indices, advance: Advance = uncounted) -> list[list[Span]]:
        log_probs = self._log_probs(strategy, rows, some, advance)
        if np.isnan(log_probs).any():
            raise NonFiniteLoss.in_outputs()
        return self._entities(rows, some, log_probs)

    def score(self, strategy: Strategy, rows: Windows, some: Indices) -> Figures | None:
        log_probs = self._log_probs(strategy, rows, some, uncounted)
        truth = self._truth(rows, rows.sequences(some))
        loss = -float(log_probs[np.arange(len(truth)), truth].mean())
        if not math.isfinite(loss):
            return None
        found = Entities.of(some.tolist(), rows.texts(some), rows.truth(some), self._entities(rows, some, log_probs))
        return found.figures() | {"loss": loss}
