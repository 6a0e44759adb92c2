"""Answering multiple-choice questions: a model chooses the answer that it finds likeliest for its length."""

import numpy as np

from prefect_finetune.engine.strategy import Strategy
from prefect_finetune.errors import InputError
from prefect_finetune.kinds.chat.calls import Message
from prefect_finetune.kinds.chat.engine.objective import ChatObjective
from prefect_finetune.kinds.chat.engine.rows import Conversations


def choose(model: ChatObjective, strategy: Strategy, questions: list[list[Message]]) -> list[bool]:
    """Return whether it chooses each one's right answer. Every rank must call this."""
    options = [(asked, choice) for asked, _ in questions for choice in asked["choices"]]
    rows = Conversations.of_answers(model.chat, ([asked, {"role": "assistant", "content": c}] for asked, c in options))
    if rows.lengths.max() > model.limit:
        raise InputError(f"data: a question with one of its choices is over {model.limit:,} tokens long. Shorten it.")
    sums = model.row_losses(strategy, rows, np.arange(len(rows))).sums
    per_character = sums / [len(choice) for _, choice in options]
    ends = np.cumsum([len(asked["choices"]) for asked, _ in questions])
    return [
        asked["choices"][losses.argmin()] == right["content"]
        for (asked, right), losses in zip(questions, np.split(per_character, ends[:-1]), strict=True)
    ]
