"""A model and then its base on the bundled general prompts."""

from typing import NamedTuple

import numpy as np
import torch

from prefect_finetune.engine.batches import split_batch
from prefect_finetune.engine.fast.loss import token_divergences
from prefect_finetune.engine.sampling import Prompt
from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.kinds.chat.calls import Message
from prefect_finetune.kinds.chat.engine.files import ChatFiles
from prefect_finetune.kinds.chat.engine.generation import answer
from prefect_finetune.kinds.chat.engine.objective import ChatObjective
from prefect_finetune.kinds.chat.engine.packing import logits_for
from prefect_finetune.kinds.chat.engine.rows import Conversations
from prefect_finetune.kinds.chat.general import PROMPTS, General, GeneralAnswers, Moved
from prefect_finetune.spec.parameters import Generation
from prefect_finetune.spec.records import Forgetting

_NEW_TOKENS = 24


class _Given(NamedTuple):
    logits: torch.Tensor
    """[answer tokens, vocabulary], on the CPU."""
    texts: list[str]


def _messages(general: General) -> list[Message]:
    return [{"role": "user", "content": general.prompt}, {"role": "assistant", "content": general.answer}]


class GeneralPrompts:
    def __init__(self, files: ChatFiles, writes: bool) -> None:
        rows = Conversations.of_answers(files.chat, map(_messages, PROMPTS))
        is_readable = (rows.lengths <= files.limit) & (rows.highest_id < files.vocabulary)
        self._rows = rows
        self._kept = np.flatnonzero(is_readable)
        self.prompts = [PROMPTS[place] for place in self._kept]
        self._asked = [Prompt(files.chat.prompt(_messages(each)[:1])) for each in self.prompts] if writes else []
        self._given: list[_Given] = []

    @torch.no_grad()
    def run(self, model: ChatObjective, strategy: Strategy) -> None:
        """Every rank must call this, and computes all the logits, which are too few to share out."""
        if not self.prompts:
            return
        model.network.eval()
        parts = []
        (batches,) = split_batch(self._kept, self._rows.lengths, 1, strategy.layout.micro_batch_tokens)
        # Padded, since the trial of packing has only shown that it suits rows as long as the dataset's.
        with model.unpacked(), strategy.autocast():
            for batch in batches:
                ids, _, wanted = self._rows.marked(batch, strategy.device, "scored")
                parts.append(logits_for(model.network, ids, wanted, is_padded=True).cpu())
        written = answer(model, strategy, self._asked, Generation(max_new_tokens=_NEW_TOKENS))
        self._given.append(_Given(torch.cat(parts), [each.text for each in written]))

    def compare(self) -> Moved:
        own, base = self._given
        answers = [
            GeneralAnswers(
                idx=number,
                prompt=general.prompt,
                reference=general.answer,
                answer=text,
                base_answer=base_text,
                is_right=general.is_answered_by(text),
                base_is_right=general.is_answered_by(base_text),
            )
            for number, (general, text, base_text) in enumerate(zip(self.prompts, own.texts, base.texts, strict=False))
        ]
        summary = Forgetting(
            prompts=len(self.prompts),
            kl=float(token_divergences(base.logits, own.logits).mean()),
            right=sum(each.is_right for each in answers) if answers else None,
            base_right=sum(each.base_is_right for each in answers) if answers else None,
        )
        return Moved(summary=summary, answers=answers)
