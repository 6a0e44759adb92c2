"""The cross-entropy of target tokens, each with the same weight, and the writing of targets."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import LogitsProcessorList

from prefect_finetune.engine.batches import Indices
from prefect_finetune.engine.fast.loss import token_losses
from prefect_finetune.engine.fast.states import logits_at, padded
from prefect_finetune.engine.objective import Objective, speed_up_on_cpu
from prefect_finetune.engine.sampling import Prompt, Sampler
from prefect_finetune.engine.session import Advance, Session, uncounted
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import NonFiniteLoss
from prefect_finetune.kinds.seq2seq.engine.rows import Pairs
from prefect_finetune.spec.parameters import Generation
from prefect_finetune.spec.references import Figures, ModelSource


@dataclass(kw_only=True)
class Seq2SeqObjective(Objective[Pairs]):
    generation_config: Any
    limit: int

    def enable_packing(self, strategy: Strategy, rows: Iterable[Pairs], session: Session) -> None:
        """No such model can be packed, so there is nothing to warn of."""
        speed_up_on_cpu(self.network, strategy)

    def _padded(self, rows: list[Any], device: torch.device) -> tuple[torch.Tensor, ...]:
        return padded(np.concatenate(rows), np.array(list(map(len, rows))), self.tokenizer.pad_token_id, device)

    def _token_losses(self, module: Any, rows: Pairs, batch: Indices, device: torch.device) -> torch.Tensor:
        sources, mask, _ = self._padded([rows.source(row) for row in batch], device)
        labels, _, cells = self._padded([rows.target(row) for row in batch], device)
        if shift := getattr(self.network, "prepare_decoder_input_ids_from_labels", None):
            before = shift(labels=labels)
        else:
            before = functional.pad(labels[:, :-1], (1, 0), value=self.network.config.decoder_start_token_id)
        logits = logits_at(module, cells, input_ids=sources, attention_mask=mask, decoder_input_ids=before)
        return token_losses(logits, labels.flatten()[cells])

    def targets(self, rows: Pairs, batch: Indices) -> int:
        return int(rows.target_lengths(batch).sum())

    def loss(self, module: Any, rows: Pairs, batch: Indices, device: torch.device) -> torch.Tensor:
        return self._token_losses(module, rows, batch, device).sum()

    def row_losses(self, strategy: Strategy, rows: Pairs, some: Indices) -> list[float]:
        """Each is summed over the row's target."""

        def losses(batch: Indices) -> list[float]:
            found = self._token_losses(self.network, rows, batch, strategy.device).cpu().double()
            return [each.sum().item() for each in found.split(rows.target_lengths(batch).tolist())]

        return strategy.map_rows(losses, some, rows.lengths, padded=True)

    def score(self, strategy: Strategy, rows: Pairs, some: Indices) -> Figures | None:
        loss = sum(self.row_losses(strategy, rows, some)) / self.targets(rows, some)
        return {"rows": len(some), "loss": loss} if math.isfinite(loss) else None

    def write(
        self,
        strategy: Strategy,
        prompts: list[Prompt],
        options: Generation,
        advance: Advance = uncounted,
    ) -> list[tuple[str, str]]:
        """Return each text, and why it ended. At temperature 0, the model's own settings apply, such as its beams."""
        settings = copy.deepcopy(self.generation_config)
        count = min(options.max_new_tokens, self.limit - 1)
        settings.update(max_length=count + 1, max_new_tokens=None, do_sample=False, num_return_sequences=1)
        if options.temperature:
            settings.update(num_beams=1, early_stopping=False, length_penalty=1.0)
        beams = settings.num_beams or 1
        self.network.generation_config = settings

        def texts(batch: Indices) -> Iterable[tuple[str, str]]:
            sources, mask, _ = self._padded([prompts[index].tokens for index in batch], strategy.device)
            sampler = Sampler([prompts[index] for index in batch], options, strategy.device)
            written = self.network.generate(
                input_ids=sources,
                attention_mask=mask,
                logits_processor=LogitsProcessorList([sampler] if beams == 1 else []),
                synced_gpus=strategy.layout.splits_weights,
            )[:, 1:].cpu()
            if not sampler.finite:
                raise NonFiniteLoss.in_outputs()
            # Not the last place, where some models are made to write their end token.
            ended = np.isin(written[:, : count - bool(settings.forced_eos_token_id)], settings.eos_token_id).any(axis=1)
            found = self.tokenizer.batch_decode(written, skip_special_tokens=True)
            return zip(map(str.strip, found), np.where(ended, "stop", "length").tolist(), strict=True)

        lengths = np.array([(len(prompt.tokens) + count) * beams for prompt in prompts], dtype=np.int64)
        return strategy.map_rows(texts, np.arange(len(prompts)), lengths, padded=True, advance=advance)

    def export(self, folder: Path, base: ModelSource) -> None:
        # The base's lengths were for its own targets.
        self.generation_config.update(min_length=None, max_length=min(self.max_length, 512), _from_model_config=False)
        self.network.generation_config = self.generation_config
        self.tokenizer.model_max_length = self.max_length
        super().export(folder, base)
        self.generation_config.save_pretrained(folder)
